"""Opening a file that may be compressed. Its first bytes tell how, whatever its name."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nas.errors import BadInput
from nas.text import unreadable

COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".lz4")

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # pzstd starts with a skippable frame
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)"
)
_BLOCK = 2**20


def unpacked(path: Path) -> Path:
    """The path without the ending of its compression: `a.jsonl` for `a.jsonl.zst`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def extension(path: Path) -> str:
    """The ending that tells a file's format: `.jsonl` for `A.JSONL.gz`."""
    return unpacked(path).suffix.lower()


@contextmanager
def opened(path: Path) -> Iterator[tuple[io.BufferedIOBase, Callable[[], int]]]:
    """Open a file as a seekable stream of its unpacked bytes. Also gives a function for the bytes read."""
    try:
        with path.open("rb") as file:
            magic = _MAGIC.match(file.peek())
            if magic is None:
                yield file, file.tell
            else:
                with io.BufferedReader(_Unpacker(file, str(magic.lastgroup), path)) as stream:
                    yield stream, file.tell
    except OSError as error:
        raise unreadable(path, error) from None


class _Unpacker(io.RawIOBase):
    """Unpacks every frame of a file in turn. It seeks by reading on, from the start if need be."""

    def __init__(self, file: io.BufferedReader, codec: str, path: Path) -> None:
        self._file, self._codec, self._path = file, codec, path
        self._rewind()

    def _rewind(self) -> None:
        self._file.seek(0)
        self._position = 0
        self._stream: Any
        self._errors: tuple[type[Exception], ...] = (OSError, EOFError, zlib.error)
        if self._codec == "gzip":
            self._stream = gzip.GzipFile(fileobj=self._file)
        elif self._codec == "xz":
            import lzma  # some builds of Python lack it

            self._stream = lzma.LZMAFile(self._file)  # noqa: SIM115
            self._errors += (lzma.LZMAError,)
        else:
            import pyarrow

            # Arrow closes the file that it is given, so it gets a second handle on this one.
            handle = io.FileIO(self._file.fileno(), closefd=False)
            handle.seek(0)
            self._stream = pyarrow.CompressedInputStream(handle, self._codec)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except self._errors as error:
            if "too much memory" in str(error):
                raise BadInput(
                    f"{self._path} was packed with a window over the limit of 128 MiB; "
                    "unpack it with `zstd -d --long=31`"
                ) from None
            raise BadInput(
                f"{self._path} is a damaged or unfinished {self._codec} file ({error}); copy it again"
            ) from None
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.read(_BLOCK):
            pass
        target = offset if whence == io.SEEK_SET else self._position + offset
        if target < self._position:
            self._rewind()
        while self._position < target and self.read(min(_BLOCK, target - self._position)):
            pass
        return self._position
