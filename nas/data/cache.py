"""The cache folder: entries that appear whole or not at all, and scratch folders."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_SCRATCH_PREFIX, _SCRATCH_LOCK = "nas-", "in-use"
# A lock file exists for a moment before it is held.
_MIN_LOCK_AGE_SECONDS = 10


def cache_dir() -> Path:
    """`NAS_CACHE`, or else the user's cache folder. Anything in it can be deleted while no search runs."""
    return Path(os.environ.get("NAS_CACHE") or user_cache_path("aspect-nas")).expanduser().absolute()


def ensure_entry(folder: Path, is_complete: Callable[[Path], bool], build: Callable[[Path], None]) -> None:
    """Unless `folder` is complete, have `build` fill it. Other processes wait for that one build."""
    if is_complete(folder):
        return
    partial = folder.with_suffix(".partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if is_complete(folder):
            return
        for leftover in (folder, partial):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial)
            for path in partial.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`. Those that killed processes left there are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_SCRATCH_PREFIX}*/{_SCRATCH_LOCK}"):
        with suppress(OSError):  # held, or another user's
            if time.time() - lock.stat().st_mtime > _MIN_LOCK_AGE_SECONDS:
                with FileLock(lock, timeout=0):
                    shutil.rmtree(lock.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
    try:
        with FileLock(folder / _SCRATCH_LOCK):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
