"""Bringing the tokens and the user's files to a cluster's nodes, through Ray's object store.

A node unpacks them once, into its cache. Files keep their paths there, under a root folder.
"""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from nas.data.cache import cache_dir
from nas.engine.request import Instrument, Request, Setting
from nas.errors import NasError
from nas.hashing import digest
from nas.plugins.fingerprint import file_fingerprint
from nas.plugins.parcel import under

_CHUNK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Crate:
    """A folder of a node's cache. For each of its files: the mode, the size and the chunks."""

    place: str
    files: Mapping[str, tuple[int, int, Sequence[Any]]]

    @classmethod
    def pack(cls, place: str, files: Mapping[str, Path]) -> "Crate":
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
class Cargo:
    corpus: Crate | None
    files: Crate

    @classmethod
    def pack(cls, setting: Setting, instruments: Iterable[Instrument]) -> "Cargo":
        working = [each for each in instruments if each.resources]
        corpus = setting.corpus if any(each.needs in ("trained", "export") for each in working) else None
        tokens = None
        if corpus is not None:
            files = {path.name: path for path in corpus.folder.iterdir()}
            tokens = Crate.pack(f"corpora/{corpus.folder.name}", files)
        paths = sorted({path for each in working for path in _users_files(each, setting.folder)})
        key = digest([[str(path), file_fingerprint(path)] for path in paths])
        return cls(tokens, Crate.pack(f"plugins/{key}", {str(under(Path(), path)): path for path in paths}))

    def deliver(self, request: Request) -> Request:
        """The request with this node's paths."""
        setting, instrument, root = request.setting, request.instrument, self.files.unpack()
        (folder := under(root, setting.folder)).mkdir(parents=True, exist_ok=True)
        if setting.corpus and self.corpus and instrument.needs in ("trained", "export"):
            setting = replace(setting, corpus=replace(setting.corpus, folder=self.corpus.unpack()))
        instrument = replace(instrument, parcel=replace(instrument.parcel, root=root))
        return replace(request, setting=replace(setting, folder=folder), instrument=instrument)


def _users_files(instrument: Instrument, folder: Path) -> Iterator[Path]:
    """The inputs that it names by relative paths, and the Python files that its plug-in may import."""
    for name in instrument.metric.version.get("inputs", ()):
        if not Path(name).is_absolute():
            path = Path(os.path.normpath(folder / name))
            yield from (each for each in [path, *path.rglob("*")] if each.is_file())
    homes = {Path(each.path).parent for each in instrument.parcel.files}
    if isinstance(instrument.parcel.content, bytes):  # from a script or a notebook
        homes.add(Path(instrument.parcel.import_path[0]))
    for home in homes - {Path(sys.prefix, "bin")}:
        yield from filter(Path.is_file, home.glob("*.py"))
        for package in home.glob("*/__init__.py"):
            yield from filter(Path.is_file, package.parent.rglob("*.py"))
