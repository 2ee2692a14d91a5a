"""Where trained proxies and objectives' working folders are kept: in a folder, or under an S3 URL.

The layout is SEARCH/SHAPE/RUN/..., and any of it can be deleted. Importing this loads no PyTorch.
"""

import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nas.errors import BadInput, NotHere
from nas.hashing import digest
from nas.shape import Shape
from nas.text import expand_home

if TYPE_CHECKING:
    from nas.model import Decoder

_S3 = "s3://"
_BLOCK_BYTES = 16 * 2**20

logger = logging.getLogger(__name__)


class TrainedProxy(NamedTuple):
    model: "Decoder"
    report: dict[str, Any]


def proxy_folder(shape: Shape, seed: int) -> str:
    return f"{shape.id}/proxy-{seed}"


def weights_file(shape: Shape, conditions: Mapping[str, Any], tokens: int, seed: int) -> str:
    return f"{proxy_folder(shape, seed)}/{digest([conditions, tokens, seed])}.safetensors"


def checkpoint_file(shape: Shape, conditions: Mapping[str, Any], seed: int) -> str:
    return f"{proxy_folder(shape, seed)}/checkpoint-{digest(conditions)}.pt"


def copies(files: Path, name: str) -> list[Path]:
    """The files that hold this run: first in the search's own folder, then in those of other searches."""
    return sorted(files.parent.glob(f"*/{name}"), key=lambda path: path != files / name)


def load_proxy(*paths: Path) -> TrainedProxy | None:
    """The proxy in the first of these files that is intact."""
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file

    from nas.model import Decoder

    for path in paths:
        with suppress(OSError, SafetensorError):  # missing, or truncated
            with safe_open(path, "pt") as file:
                metadata = {key: json.loads(text) for key, text in file.metadata().items()}
            model = Decoder(Shape.from_dict(metadata["shape"]))
            model.load_state_dict(load_file(path))
            return TrainedProxy(model.eval(), metadata["report"])
    return None


def save_proxy(path: Path, proxy: TrainedProxy) -> bool:
    """False if it could not be written: a full disk costs the weights, but not the run's result."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    metadata = {"shape": json.dumps(proxy.model.shape.to_dict()), "report": json.dumps(proxy.report)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(proxy.model.state_dict(), partial, metadata)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        logger.warning("could not keep the trained proxy in %s: %s", path.parent, error)
        partial.unlink(missing_ok=True)
        return False
    return True


def checkpoint_location(given: str | None, folder: Path) -> str | None:
    """An absolute path or an S3 URL, from the environment or else the spec."""
    if own := os.environ.get("NAS_CHECKPOINTS", "").strip():
        given, folder = own, Path.cwd()
    if given is None:
        return None
    if "://" not in given:
        return os.path.normpath(folder / expand_home(given))
    if not given.startswith(_S3) or not given.removeprefix(_S3)[:1].isalnum() or {"?", "@"} & set(given):
        raise BadInput(
            "run.checkpoints: give a folder, or s3://BUCKET/PREFIX with the keys and any "
            "AWS_ENDPOINT_URL in the environment"
        )
    return given.rstrip("/")


class Checkpoints:
    """A folder or an S3 prefix, whose files are named by relative paths. Its methods raise OSError."""

    def __init__(self, location: str) -> None:
        self._location = location
        self.folder = None if location.startswith(_S3) else Path(location)

    def __str__(self) -> str:
        return self._location

    def __truediv__(self, name: str) -> "Checkpoints":
        return Checkpoints(f"{self._location}/{name}")

    @property
    def parent(self) -> "Checkpoints":
        return Checkpoints(self._location.rpartition("/")[0])

    @cached_property
    def _system(self) -> Any:
        from pyarrow import fs

        if self.folder is not None:
            return fs.LocalFileSystem()
        return fs.S3FileSystem(
            region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
            endpoint_override=os.environ.get("AWS_ENDPOINT_URL"),
            connect_timeout=10,
            request_timeout=60,
        )

    def _path(self, name: str) -> str:
        return f"{self._location.removeprefix(_S3)}/{name}".rstrip("/")

    def _entries(self, folder: str, recursive: bool) -> Any:
        from pyarrow.fs import FileSelector

        selector = FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
        return self._system.get_file_info(selector)

    def names(self) -> list[str]:
        """The files and folders at the top level."""
        return [entry.base_name for entry in self._entries("", recursive=False)]

    def files(self, folder: str) -> list[str]:
        found = (entry.path for entry in self._entries(folder, recursive=True) if entry.is_file)
        return [path[len(self._path("")) + 1 :] for path in found if ".." not in path.split("/")]

    def fetch(self, name: str, to: Path) -> None:
        with self._system.open_input_stream(self._path(name), compression=None) as source:
            to.parent.mkdir(parents=True, exist_ok=True)
            with to.open("wb") as target:
                shutil.copyfileobj(source, target, _BLOCK_BYTES)

    def store(self, file: Path, name: str) -> None:
        with file.open("rb") as source, self._system.open_output_stream(self._path(name), None) as target:
            shutil.copyfileobj(source, target, _BLOCK_BYTES)

    def has(self, name: str) -> bool:
        if self.folder is not None:
            return (self.folder / name).is_file()
        return bool(self._system.get_file_info(self._path(name)).is_file)

    def copy(self, source: str, name: str) -> None:
        """In a folder it is a hard link if possible, which suits files that are only ever replaced whole."""
        if self.folder is None:
            self._system.copy_file(self._path(source), self._path(name))
            return
        (target := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            target.hardlink_to(self.folder / source)
        except OSError:
            shutil.copyfile(self.folder / source, target)

    def remove(self, name: str = "") -> None:
        """Remove a file or a folder, if it is there."""
        with suppress(FileNotFoundError):
            if self._system.get_file_info(self._path(name)).is_file:
                self._system.delete_file(self._path(name))
            else:
                self._system.delete_dir(self._path(name))

    @contextmanager
    def marked(self) -> Iterator[str]:
        """Write a marker file for the duration of the block. Raises NotHere if it cannot be written."""
        mark = f"check-{uuid.uuid4().hex}"
        try:
            if self.folder is not None:
                self.folder.mkdir(parents=True, exist_ok=True)
            self._system.open_output_stream(self._path(mark)).close()
        except (OSError, ValueError) as error:
            raise NotHere(f"run.checkpoints: cannot write to {self}: {error}") from None
        try:
            yield mark
        finally:
            with suppress(OSError):
                self.remove(mark)

    def check_shared(self, mark: str) -> str | None:
        """Why this machine cannot share the location with the one that wrote the marker, if it cannot."""
        try:
            if not self._system.get_file_info(self._path(mark)).is_file:
                return f"does not see the driver's files in {self}; name a shared folder, or an S3 URL"
            with self.marked():
                return None
        except (OSError, NotHere) as error:
            return f"cannot use {self}: {error}"
