"""Reading text that is already tokenised: raw `.bin` files and NumPy arrays."""

import io
import math
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from nas.data.readers import extension, opened
from nas.data.tokenizer import token_dtype
from nas.errors import BadInput, unknown

ID_ENDINGS = (".bin", ".npy")
_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
_BLOCK = 2**22


def read_ids(path: Path, dtype: str | None, vocab: int) -> Iterator[tuple[bytes, int]]:
    """Yield a file's ids in pieces, as `token_dtype` bytes, each with the number of bytes read so far."""
    if dtype is not None and dtype not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    with opened(path) as (file, position):
        stored, expected = (
            _npy_header(file, path, dtype) if extension(path) == ".npy" else (_raw_dtype(path, dtype), None)
        )
        count = 0
        while block := file.read(_BLOCK):
            if len(block) % stored.itemsize:
                raise BadInput(f"{path} ends in the middle of a {stored.name}; check dtype, or copy it again")
            ids = np.frombuffer(block, stored)
            if expected is None and count == 0 and len(ids) > 1000 and ids.any() and not ids[1::2].any():
                raise BadInput(
                    f"{path}: every second id is 0, so its ids are wider than {dtype}; check dtype"
                )
            if ids.min() < 0 or ids.max() >= vocab:
                at = int(np.argmax((ids < 0) | (ids >= vocab)))
                raise BadInput(
                    f"{path}, token {count + at + 1:,}: id {ids[at]} is outside the vocabulary of {vocab:,}; "
                    "check tokenizer and dtype"
                )
            count += len(ids)
            yield ids.astype(token_dtype(vocab)).tobytes(), position()
        if expected not in (None, count):
            raise BadInput(f"{path} holds {count:,} ids where its header says {expected:,}; copy it again")


def _raw_dtype(path: Path, dtype: str | None) -> np.dtype[Any]:
    if dtype is None:
        raise BadInput(f'{path} does not say how wide its ids are; set dtype, such as "uint16" or "uint32"')
    return np.dtype(dtype).newbyteorder("<")


def _npy_header(file: io.BufferedIOBase, path: Path, dtype: str | None) -> tuple[np.dtype[Any], int]:
    npy = np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, stored = read(file)
    except (ValueError, SyntaxError, TokenError):
        raise BadInput(
            f"{path} is not a NumPy array; write it with numpy.save, or call raw ids .bin"
        ) from None
    if stored.kind not in "iu":
        raise BadInput(f"{path} holds {stored.name} values; token ids must be an array of integers")
    if by_column:
        raise BadInput(f"{path} is stored column by column; save numpy.ascontiguousarray(ids) instead")
    if dtype not in (None, stored.name):
        raise BadInput(f"{path} holds {stored.name}, but dtype is {dtype}; change dtype or leave it out")
    return stored, math.prod(shape)
