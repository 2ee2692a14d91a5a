"""The folder of tokenised corpora. An entry appears whole or not at all, and is never changed after."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from nas.data.corpus import TRAIN, VALIDATION, Corpus, token_dtype
from nas.errors import NasError

_MANIFEST = "corpus.json"


def cache_dir() -> Path:
    """`NAS_CACHE`, or else the user's cache folder. Anything in it can be deleted while no search runs."""
    return Path(os.environ.get("NAS_CACHE") or user_cache_path("aspect-nas")).expanduser().absolute()


def cached(key: str, build: Callable[[Path], Corpus]) -> Corpus:
    """The entry under `key`. If there is none, one process has `build` fill a folder while others wait."""
    folder = cache_dir() / "corpora" / key
    if corpus := _load(folder):
        return corpus
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if corpus := _load(folder):
                return corpus
            for leftover in (folder, partial):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir()
            try:
                corpus = build(partial)
                _publish(corpus, folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise NasError(
            f"cannot write the tokens to {folder.parent}: {error.strerror or error}; "
            "make room there, or set NAS_CACHE to another folder"
        ) from None
    return replace(corpus, folder=folder)


def _publish(corpus: Corpus, folder: Path) -> None:
    facts = {name: value for name, value in asdict(corpus).items() if name != "folder"}
    (corpus.folder / _MANIFEST).write_text(json.dumps(facts), encoding="utf-8")
    for path in corpus.folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    corpus.folder.rename(folder)


def _load(folder: Path) -> Corpus | None:
    """The entry, unless it is missing or something has cut it short."""
    try:
        facts = json.loads((folder / _MANIFEST).read_bytes())
        corpus = Corpus(folder, **facts | {"notes": tuple(facts["notes"])})
        sizes = [(folder / name).stat().st_size for name in (TRAIN, VALIDATION)]
    except (OSError, ValueError):
        return None
    width = token_dtype(corpus.vocab).itemsize
    return corpus if sizes == [corpus.train_tokens * width, corpus.validation_tokens * width] else None


_PREFIX, _LOCK = "nas-", "in-use"
# A lock file is there a moment before it is held.
_SETTLED_SECONDS = 10


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    for lock in parent.glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError):  # held, or another user's
            if time.time() - lock.stat().st_mtime > _SETTLED_SECONDS:
                with FileLock(lock, timeout=0):
                    shutil.rmtree(lock.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with FileLock(folder / _LOCK):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
