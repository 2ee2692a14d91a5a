"""Files on a cluster's nodes: the corpus and the user's code, and checkpoints that are mirrored to S3.

The first two travel through Ray's object store. A node unpacks them once, into its cache, where files
keep their paths under a root folder.
"""

import logging
import os
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from nas.data.cache import cache_dir
from nas.engine.measure.checkpoints import Checkpoints
from nas.engine.measure.request import BoundObjective, Request, RunContext
from nas.errors import NasError
from nas.hashing import digest
from nas.plugins.fingerprint import file_fingerprint
from nas.plugins.pickling import under

_CHUNK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class PackedFolder:
    """A folder of a node's cache. For each of its files: the mode, the size and the chunks."""

    place: str
    files: Mapping[str, tuple[int, int, Sequence[Any]]]

    @classmethod
    def pack(cls, place: str, files: Mapping[str, Path]) -> "PackedFolder":
        def put(path: Path) -> tuple[int, int, list[Any]]:
            with path.open("rb") as file:
                chunks = [ray.put(chunk) for chunk in iter(lambda: file.read(_CHUNK_BYTES), b"")]
                return path.stat().st_mode, file.tell(), chunks

        try:
            return cls(place, {name: put(path) for name, path in files.items()})
        except OSError as error:
            raise NasError(f"cannot send {error.filename} to the cluster: {error.strerror}") from None

    def unpack(self) -> Path:
        folder = cache_dir() / self.place
        partial = folder.with_suffix(".partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not self._is_at(folder):
                    for leftover in (folder, partial):
                        shutil.rmtree(leftover, ignore_errors=True)
                    self._write(partial)
                    partial.rename(folder)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise NasError(
                f"the node {os.uname().nodename} cannot write to {folder.parent}: {error.strerror}; "
                "make room there, or start it with another NAS_CACHE"
            ) from None
        return folder

    def _is_at(self, folder: Path) -> bool:
        return folder.is_dir() and all(
            (folder / name).is_file() and (folder / name).stat().st_size == size
            for name, (_, size, _) in self.files.items()
        )

    def _write(self, folder: Path) -> None:
        folder.mkdir()
        for name, (mode, _, chunks) in self.files.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(ray.get(chunk) for chunk in chunks)
                file.flush()
                os.fsync(file.fileno())
            path.chmod(mode)


@dataclass(frozen=True)
class FileBundle:
    """All that a search's measurements read from the driver's disk."""

    corpus: PackedFolder | None
    files: PackedFolder

    @classmethod
    def pack(cls, context: RunContext, objectives: Iterable[BoundObjective]) -> "FileBundle":
        on_workers = [objective for objective in objectives if objective.resources]
        corpus = None
        if context.corpus is not None and any(map(_reads_corpus, on_workers)):
            files = {path.name: path for path in context.corpus.folder.iterdir()}
            corpus = PackedFolder.pack(f"corpora/{context.corpus.folder.name}", files)
        paths = sorted({path for objective in on_workers for path in _user_files(objective, context.folder)})
        key = digest([[str(path), file_fingerprint(path)] for path in paths])
        files = {str(under(Path(), path)): path for path in paths}
        return cls(corpus, PackedFolder.pack(f"plugins/{key}", files))

    def localise(self, request: Request) -> Request:
        """Unpack the files on this node, and return the request with their paths here."""
        context, objective, root = request.context, request.objective, self.files.unpack()
        (folder := under(root, context.folder)).mkdir(parents=True, exist_ok=True)
        if context.corpus and self.corpus and _reads_corpus(objective):
            context = replace(context, corpus=replace(context.corpus, folder=self.corpus.unpack()))
        runtime = objective.runtime and replace(objective.runtime, root=root)
        objective = replace(objective, plugin=replace(objective.plugin, root=root), runtime=runtime)
        return replace(request, context=replace(context, folder=folder), objective=objective)


def _reads_corpus(objective: BoundObjective) -> bool:
    return objective.needs in ("trained", "export")


def _user_files(objective: BoundObjective, folder: Path) -> Iterator[Path]:
    """The inputs that it names by relative paths, and the Python files that its plug-ins may import."""
    for name in objective.metric.version.get("inputs", ()):
        if not Path(name).is_absolute():
            path = Path(os.path.normpath(folder / name))
            yield from filter(Path.is_file, [path, *path.rglob("*")])
    homes: set[Path] = set()
    for plugin in filter(None, [objective.plugin, objective.runtime]):
        homes |= {Path(file.path).parent for file in plugin.files}
        if isinstance(plugin.content, bytes):  # from a script or a notebook
            homes.add(Path(plugin.import_path[0]))
    for home in homes - {Path(sys.prefix, "bin")}:
        yield from filter(Path.is_file, home.glob("*.py"))
        for package in home.glob("*/__init__.py"):
            yield from filter(Path.is_file, package.parent.rglob("*.py"))


POLL_SECONDS = 2.0

logger = logging.getLogger(__name__)

# By a file's path: its size, and when it last changed.
Listing = dict[str, tuple[int, int]]


@contextmanager
def mirrored(bucket: Checkpoints, folders: Sequence[str], local: Path) -> Iterator[None]:
    """Fetch the folders, and store what changes in them, both during the block and after it.

    If the bucket fails, checkpoints are lost, but the measurement goes on.
    """
    try:
        for name in (name for folder in folders for name in bucket.files(folder)):
            bucket.fetch(name, local / name)
    except OSError as error:
        logger.warning("could not fetch a checkpoint from %s, so the run starts anew: %s", bucket, error)
        for name in _listing(local):  # half of a checkpoint is worse than none
            (local / name).unlink()
    stored, over = _listing(local), threading.Event()

    def store(before: Listing | None) -> Listing:
        """A file that has changed since the listing `before` is still being written, and is skipped."""
        now = _listing(local)
        earlier = now if before is None else before
        settled = (name for name in now if stored.get(name) != now[name] == earlier.get(name))
        try:
            for name in sorted(settled, key=lambda name: now[name][1]):  # oldest first, as they were written
                bucket.store(local / name, name)
                stored[name] = now[name]
            # An old checkpoint stays until the one that replaces it is there.
            for name in stored.keys() - now.keys() if now.items() <= stored.items() else ():
                bucket.remove(name)
                del stored[name]
        except OSError as error:
            logger.warning("could not store a checkpoint in %s: %s", bucket, error)
        return now

    def watch() -> None:
        seen = _listing(local)
        while not over.wait(POLL_SECONDS):
            seen = store(seen)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        store(None)


def _listing(folder: Path) -> Listing:
    found = {}
    for path in folder.rglob("*"):
        with suppress(OSError):  # it has just been moved
            if path.is_file() and path.suffix != ".partial":
                facts = path.stat()
                found[path.relative_to(folder).as_posix()] = facts.st_size, facts.st_mtime_ns
    return found
