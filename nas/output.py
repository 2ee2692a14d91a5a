"""Writing the files that users ask for: whole or not at all, and only over a file of the same kind."""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nas.errors import BadInput
from nas.settings import PathLike

_HEAD_BYTES = 2048
_SQLITE = b"SQLite format 3\0"


@dataclass(frozen=True)
class OutputKind:
    """A kind of file. Only one whose start matches `signature` is replaced; without a signature, none is."""

    name: str
    signature: bytes | None = None

    def check(self, to: PathLike, inputs: Iterable[Path] = ()) -> None:
        """Raise BadInput if `write` would refuse. Call it before any long work whose result goes there."""
        path = Path(to)
        with _writing(path):
            if problem := self._objection(path, inputs):
                raise BadInput(f"{path} {problem}; name another file")

    def write(self, to: PathLike, text: str) -> None:
        self.check(to)
        with _writing(path := Path(to)):
            if path.exists() and not path.is_file():  # such as /dev/stdout
                path.write_text(text, encoding="utf-8")
                return
            with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())

    def _objection(self, path: Path, inputs: Iterable[Path]) -> str | None:
        if path.is_dir():
            return "is a folder"
        if path.exists() and not path.is_file():
            return None
        real = Path(os.path.realpath(path))
        if not (real.parent.is_dir() and os.access(real.parent, os.W_OK)):
            return "is in no folder that exists and can be written"
        # SQLite's other files come and go, and may be empty while they are in use.
        if _head(real.with_name(re.sub(r"-(wal|shm|journal)$", "", real.name))).startswith(_SQLITE):
            return "is a database, or part of one, and is left as it is"
        if not real.exists():
            return None
        if any(given.exists() and real.samefile(given) for given in inputs):
            return "is an input, and is left as it is"
        if not os.access(real, os.W_OK):
            return "is read-only"
        if (head := _head(real)) and self.signature is None:
            return f"exists already, and {self.name} replaces nothing, as it may hold your edits"
        if head and not re.match(self.signature or b"", head):
            return f"exists already and is not {self.name}, so it is left as it is"
        return None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path`, or of what it links to, if the block succeeds."""
    real = Path(os.path.realpath(path))
    partial = real.with_name(f".partial-{uuid.uuid4().hex[:8]}")
    try:
        yield partial
        if real.exists():
            shutil.copymode(real, partial)
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror or error}") from None
