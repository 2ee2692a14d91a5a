"""Which files make up a corpus, and how each is opened."""

import gzip
import io
import os
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nas.data.cache import cache_dir
from nas.data.notes import Notes
from nas.errors import BadInput
from nas.text import unreadable

_MAX_FILES = 200_000
_GZIP = b"\x1f\x8b\x08"
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_GENERATED = ("encodings", "pydoc_data", "config-", "_sysconfigdata", "__pycache__")


def standard_library() -> list[Path]:
    """The running Python's own source, without tests, installed packages and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    files = _walk(root, lambda name: name in _NOT_LIBRARY or name.startswith(_GENERATED))
    return [file for file in files if file.suffix == ".py" and file.is_file()]


def find(path: Path, notes: Notes) -> list[Path]:
    """The file itself, or all that are in the folder and not hidden, in the order of their names."""
    try:
        path.stat()
        if path.is_file():
            return [path]
        if not path.is_dir():
            raise BadInput(f"{path} is a pipe or a device; save the corpus to a file first")
        files = []
        for file in _walk(path, lambda name: name.startswith(".")):
            if file.is_file():
                files.append(file)
            else:
                notes.add("Skipped, as broken links or special files", file)
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from None
    return files


def stamp(path: Path) -> list[object]:
    """What changes when a file does. The inode's own time catches a copy that kept the old modified time."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def extension(path: Path) -> str:
    """The ending that tells a file's format: `.jsonl` for `A.JSONL.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: Path) -> Iterator[tuple[io.BufferedIOBase, Callable[[], int]]]:
    """A file's content, unpacked if it is gzipped, and a function that tells how much of the file is read."""
    try:
        with path.open("rb") as file:
            yield (gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file), file.tell
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BadInput(f"{path} is a damaged or unfinished gzip file ({error}); copy it again") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _walk(root: Path, skip: Callable[[str], bool]) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found: list[Path] = []
    # Links can lead in a circle, and the cache may lie inside the corpus.
    seen = {(cache_dir() / "corpora").resolve()}
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not skip(name))
        found += [Path(folder, name) for name in names if not skip(name)]
        if len(found) > _MAX_FILES:
            raise BadInput(
                f"{root} holds more than {_MAX_FILES:,} files; name a smaller folder, or use JSON Lines"
            )
    return sorted(found, key=lambda file: file.parts)
