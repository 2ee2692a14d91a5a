"""Finding the files that a corpus's path names: a file, a folder, a pattern or a Megatron prefix."""

import math
import os
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from nas.data.cache import cache_dir
from nas.data.compression import COMPRESSED, extension, unpacked
from nas.errors import BadInput
from nas.text import unreadable

_MAX_FILES = 200_000
_MAX_ALTERNATIVES = 100
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_GENERATED = ("encodings", "pydoc_data", "config-", "_sysconfigdata", "__pycache__")
_WILDCARD = re.compile(r"[*?[{]")
_BRACES = re.compile(r"\{([^{},]*,[^{}]*)\}")


def standard_library() -> list[Path]:
    """The running Python's own source, without tests, installed packages and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    files = _files([root], root, lambda name: name in _NOT_LIBRARY or name.startswith(_GENERATED))
    return [file for file in files if file.suffix == ".py" and file.is_file()]


def find_files(path: Path) -> list[Path]:
    """The files that `path` names, and all but the hidden ones in its folders, in the order of their names.

    Broken links and special files are among them.
    """
    return _files(expand(path), path, _is_hidden)


def expand(path: Path) -> list[Path]:
    """The files and folders that `path` names. A name that exists is never taken for a pattern."""
    try:
        if os.path.lexists(path):
            named = [path]
        elif shard := with_ending(path, ".bin"):
            named = [shard]
        else:
            named = _matches(path)
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from None
    # A Megatron index stands for its shard.
    return [(extension(match) == ".idx" and companion(match, ".bin")) or match for match in named]


def with_ending(prefix: Path, ending: str) -> Path | None:
    """The file whose name is `prefix` and `ending`, compressed or not, if there is one."""
    names = (f"{prefix}{ending}{compression}" for compression in ("", *COMPRESSED))
    return next((Path(name) for name in names if os.path.lexists(name)), None)


def companion(file: Path, ending: str) -> Path | None:
    """The file beside this one that differs only in its ending, if there is one."""
    return with_ending(unpacked(file).with_suffix(""), ending)


def stamp(path: Path) -> list[object]:
    """A file's path, size and times. The ctime reveals a change that kept the old mtime."""
    try:
        status = path.stat() if path.exists() else path.lstat()
    except OSError as error:
        raise unreadable(path, error) from None
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _matches(pattern: Path) -> list[Path]:
    """Unlike `glob`, this ends on links that lead in a circle, and never leaves the folder it starts in."""
    start = next((folder for folder in pattern.parents if os.path.lexists(folder)), pattern.parent)
    parts = pattern.parts[len(start.parts) :]
    if not any(map(_WILDCARD.search, parts)):
        pattern.stat()  # raises, with the system's reason
    if ".." in parts:
        raise BadInput(f"{pattern}: a pattern may have .. only before its first wildcard")
    found = [start]
    for part in parts:
        folders = [path for path in found if path.is_dir()]
        if part == "**":
            found = [folder for folder, _ in _walk(folders, _is_hidden)]
        else:
            alternatives = _alternatives(part)
            found = [
                path
                for folder in folders
                for path in sorted(folder.iterdir())
                if _is_hidden(part) or not _is_hidden(path.name)
                if any(fnmatchcase(path.name, alternative) for alternative in alternatives)
            ]
        _check_count(found, pattern)
    if not found:
        raise BadInput(f"{pattern} matches no file; check the pattern, in which **/ stands for any folders")
    return found


def _alternatives(part: str) -> list[str]:
    """`*.md` and `*.py` for `*.{md,py}`."""
    pieces = [piece.split(",") if n % 2 else [piece] for n, piece in enumerate(_BRACES.split(part))]
    if math.prod(map(len, pieces)) > _MAX_ALTERNATIVES:
        raise BadInput(f"the braces in a pattern may give at most {_MAX_ALTERNATIVES} names; use * instead")
    return ["".join(choice) for choice in product(*pieces)]


def _files(named: Sequence[Path], path: Path, skip: Callable[[str], bool]) -> list[Path]:
    try:
        found = [match for match in named if not match.is_dir()]
        for folder, names in _walk([match for match in named if match.is_dir()], skip):
            found += [folder / name for name in names]
            _check_count(found, path)
    except OSError as error:
        raise unreadable(Path(error.filename or path), error) from None
    return sorted(set(found), key=lambda file: file.parts)


def _walk(roots: Sequence[Path], skip: Callable[[str], bool]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with the names of its files."""

    def fail(error: OSError) -> None:
        raise error

    # Links can lead in a circle, and the cache may lie inside the corpus.
    seen = {(cache_dir() / "corpora").resolve()}
    for root in roots:
        for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
            if (real := Path(folder).resolve()) in seen:
                folders.clear()
                continue
            seen.add(real)
            # In a Hugging Face cache, the blobs are the snapshots' files again, without their names.
            in_hub_cache = {"blobs", "snapshots"} <= set(folders)
            folders[:] = ["snapshots"] if in_hub_cache else sorted(name for name in folders if not skip(name))
            yield Path(folder), [name for name in names if not skip(name)]


def _check_count(found: Sequence[Path], path: Path) -> None:
    if len(found) > _MAX_FILES:
        raise BadInput(
            f"{path} holds more than {_MAX_FILES:,} files; name a smaller folder, or use JSON Lines"
        )
