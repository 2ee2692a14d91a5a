"""Reading text that is already tokenised: the shards of Megatron, llm.c and nanoGPT, and NumPy arrays."""

import io
import math
import pickletools
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import numpy.typing as npt

from nas.data.compression import extension, opened, unpacked
from nas.data.files import companion
from nas.data.pointers import read_pointer
from nas.data.readers import Notes
from nas.data.tokenizer import token_dtype
from nas.errors import BadInput, unknown

ID_ENDINGS = (".bin", ".npy")
_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
_BLOCK = 2**22

# Megatron's codes, which its forks and LitGPT share. Versions differ on which of 6 and 7 is the wider float.
_TYPE_CODES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f8", "<u2", "<u4", "<u8"), 1))
_MEGATRON, _OLD_MEGATRON = b"MMIDIDX\x00\x00", b"TNTIDX\x00\x00"
_LITGPT = struct.Struct("<7sQBQ")
# llm.c's header starts with a magic number, a version and the count of ids. The rest is padding.
_LLMC = struct.Struct("<256i")
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_NANOGPT = ("train.bin", "val.bin")


@dataclass(frozen=True)
class _Layout:
    """The type of a file's ids and, if known, their count. `source` names what states them, in a message."""

    dtype: np.dtype[Any]
    count: int | None = None
    source: str | None = None


def index_of(shard: Path) -> Path | None:
    """The Megatron index beside a shard, if there is one."""
    return companion(shard, ".idx") if extension(shard) == ".bin" else None


def companions(shard: Path) -> list[Path]:
    """The other files that bear on how a shard is read."""
    return [file for file in (index_of(shard), _nanogpt_meta(shard)) if file]


def read_ids(path: Path, dtype: str | None, vocab: int, notes: Notes) -> Iterator[tuple[bytes, int]]:
    """Yield a file's ids in pieces, as `token_dtype` bytes, each with the number of bytes read so far."""
    if dtype is not None and dtype not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    with opened(path) as (file, position):
        layout = _header(file, path) or _index(path, dtype) or _raw(path, dtype, vocab, notes)
        _check_type(layout, path, dtype, vocab, notes)
        stored, count = layout.dtype, 0
        while block := file.read(_BLOCK):
            if len(block) % stored.itemsize:
                fix = "copy it again" if layout.source else "check dtype, or copy it again"
                raise BadInput(f"{path} ends in the middle of a {stored.name}; {fix}")
            ids = np.frombuffer(block, stored)
            if count == 0 and layout.source is None:
                _check_width(ids, path)
            valid = (ids >= 0) & (ids < vocab)
            if stored.kind == "f":
                valid &= ids == np.floor(ids)
            if not valid.all():
                at = int(np.argmin(valid))
                raise BadInput(
                    f"{path}, token {count + at + 1:,}: id {ids[at]} is outside the vocabulary of {vocab:,}; "
                    f"check tokenizer{'' if layout.source else ' and dtype'}"
                )
            count += len(ids)
            yield ids.astype(token_dtype(vocab)).tobytes(), position()
    if layout.count not in (None, count):
        raise BadInput(
            f"{path} holds {count:,} ids where {layout.source} says {layout.count:,}; copy it again"
        )
    if (meta := _nanogpt_meta(path)) and (stated := _vocab_size(meta)) not in (None, vocab):
        notes.add(f"The tokenizer has {vocab:,} tokens, but meta.pkl says that the ids are of {stated:,}")


def _check_type(layout: _Layout, path: Path, dtype: str | None, vocab: int, notes: Notes) -> None:
    """Refuse a `dtype` that contradicts the file, and a type that is too narrow for the vocabulary."""
    stored = layout.dtype
    if dtype not in (None, stored.name):
        # The other sign of the same width reads the same ids, if it can hold them.
        same_width = stored.kind != "f" and np.dtype(dtype).itemsize == stored.itemsize
        if not same_width or _capacity(np.dtype(dtype)) < vocab:
            raise BadInput(
                f"{path} holds {stored.name}, but dtype is {dtype}; "
                f"leave dtype out, as {layout.source} gives the type"
            )
        notes.add(f"Read as {stored.name}, as the file says, though dtype is {dtype}", path)
    if (capacity := _capacity(stored)) < vocab:
        cause = f"{layout.source} says {stored.name}, which" if layout.source else f"dtype {stored.name}"
        raise BadInput(
            f"{path}: {cause} cannot hold the vocabulary of {vocab:,}, only {capacity:,} ids; "
            f"check tokenizer{', or write the ids again in a wider type' if layout.source else ' and dtype'}"
        )


def _capacity(dtype: np.dtype[Any]) -> int:
    return int(2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max + 1)


def _check_width(ids: npt.NDArray[Any], path: Path) -> None:
    """Refuse a type that the bytes speak against, where the file states none."""
    wider = f"so its ids are wider than {ids.dtype.name}; check dtype"
    # A wider id falls apart into its low half and a high half that is zero or nearly so.
    for low, high in ((ids[0::2], ids[1::2]), (ids[1::2], ids[0::2])):
        if np.count_nonzero(low) > 32 and not high.any():
            raise BadInput(f"{path}: every second id is 0, {wider}")
        if np.count_nonzero(low > 255) > 32 and 0 <= high.min() <= high.max() < 16:
            raise BadInput(f"{path}: every second id is at most {high.max()}, {wider} and tokenizer")
    if ids.itemsize > 1 and len(ids) > 4096 and ids.view(np.uint8).min() >= ord("\t"):
        raise BadInput(f"{path} looks like text, not {ids.dtype.name} ids; check dtype, or call it .txt")


def _raw(path: Path, dtype: str | None, vocab: int, notes: Notes) -> _Layout:
    if dtype is None and unpacked(path).name in _NANOGPT and vocab <= 2**16:
        notes.add("Read as uint16, as nanoGPT writes them (if that is wrong, set data.dtype)", path)
        dtype = "uint16"
    if dtype is None:
        raise BadInput(f'{path} does not say how wide its ids are; set dtype, such as "uint16" or "uint32"')
    return _Layout(np.dtype(dtype).newbyteorder("<"))


def _header(file: io.BufferedIOBase, path: Path) -> _Layout | None:
    """What the file's header says, if it has one. The file is left at its first id."""
    head = file.read(_LLMC.size)
    file.seek(0)
    if extension(path) == ".npy" or head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_header(file, path)
    if head.startswith(b"LITPKDS") and len(head) >= _LITGPT.size:
        _, _, code, count = _LITGPT.unpack(file.read(_LITGPT.size))
        return _Layout(_coded_type(code, path), count, "its header")
    if head.startswith((b"PK\x03\x04", _MEGATRON)):
        raise BadInput(f"{path} is an archive or an index, not token ids; pick the shards by a pattern")
    magic, version, count, *rest = _LLMC.unpack(head.ljust(_LLMC.size, b"\x00"))
    if (magic, version) in _LLMC_TYPES:
        file.read(_LLMC.size)
        return _Layout(np.dtype(_LLMC_TYPES[magic, version]), count, "its header")
    # Forks of llm.c, and its files of weights and of test questions, have other numbers in the same header.
    if len(head) == _LLMC.size and magic > 2**24 and 0 <= version < 100 and count and not any(rest[16:]):
        raise BadInput(
            f"{path} has a header like llm.c's, but of an unknown kind (magic {magic}, version {version}). "
            f"If it holds ids, remove its first {_LLMC.size:,} bytes; if not, pick the shards by a pattern"
        )
    return None


def _npy_header(file: io.BufferedIOBase, path: Path) -> _Layout:
    npy = np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, stored = read(file)
    except BadInput:
        raise
    except (ValueError, SyntaxError, TokenError):
        raise BadInput(
            f"{path} is not a NumPy array; write it with numpy.save, or call raw ids .bin"
        ) from None
    if stored.kind not in "iu":
        raise BadInput(f"{path} holds {stored.name} values; token ids must be an array of integers")
    if by_column:
        raise BadInput(f"{path} is stored column by column; save numpy.ascontiguousarray(ids) instead")
    return _Layout(stored, math.prod(shape), "its header")


def _index(shard: Path, dtype: str | None) -> _Layout | None:
    """What the Megatron index beside a shard says, if there is one."""
    if (index := index_of(shard)) is None:
        return None
    if pointer := read_pointer(index):
        raise BadInput(str(pointer))
    damaged = BadInput(f"{index} is a damaged or unfinished Megatron index; copy it again")
    with opened(index) as (file, _):
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        head = file.read(26)
        if head.startswith(_OLD_MEGATRON) and len(head) == 26:
            return _Layout(_coded_type(head[16], index), None, index.name)
        if not _MEGATRON.startswith(head[: len(_MEGATRON)]):
            if dtype is None:
                raise BadInput(f"{index} is not a Megatron index; set dtype to the type of {shard.name}")
            return None
        if len(head) < 26:
            raise damaged
        version, code, sequences = struct.unpack_from("<QBQ", head, len(_MEGATRON))
        # Each sequence has a length and an offset. The first versions have no count of documents before them.
        start = len(head) if size == len(head) + 12 * sequences else len(head) + 8
        if version != 1 or size < start + 12 * sequences:
            raise damaged
        file.seek(start)
        count = 0
        for left in range(4 * sequences, 0, -_BLOCK):
            count += int(np.frombuffer(file.read(min(left, _BLOCK)), "<i4").sum(dtype=np.int64))
    stored, actual = _coded_type(code, index), shard.stat().st_size
    if stored.kind == "f" and actual == 4 * count:
        stored = np.dtype("<f4")
    # A compressed shard's size is known only once it is read.
    if unpacked(shard) == shard and actual != count * stored.itemsize:
        raise BadInput(
            f"{shard} has {actual:,} bytes, but {index.name} says {count:,} ids of {stored.name}, which take "
            f"{count * stored.itemsize:,}; copy both again"
        )
    return _Layout(stored, count, index.name)


def _coded_type(code: int, path: Path) -> np.dtype[Any]:
    if code not in _TYPE_CODES:
        raise BadInput(f"{path} gives its ids the unknown type {code}; copy it again")
    return np.dtype(_TYPE_CODES[code])


def _nanogpt_meta(shard: Path) -> Path | None:
    meta = shard.with_name("meta.pkl")
    return meta if unpacked(shard).name in _NANOGPT and meta.is_file() else None


def _vocab_size(meta: Path) -> int | None:
    """The size at the start of `meta.pkl`. Unpickling could run code, so this only lists its opcodes."""
    with opened(meta) as (file, _):
        head = file.read(256)
    with suppress(ValueError):
        opcodes = pickletools.genops(head)
        values = (value for opcode, value, _ in opcodes if value is not None and "PUT" not in opcode.name)
        for value in values:
            if value == "vocab_size":
                return next((size for size in islice(values, 1) if isinstance(size, int)), None)
    return None
