"""Holding out validation passages, and keeping them and their copies out of training.

Stored losses are only comparable while this rule stays the same: changing it changes every fingerprint.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt

MIN_LENGTH = 10_000
_SHARE = 0.05
_MAX_HELD_OUT = 4 * 2**20
_PASSAGES = 128
_MIN_PASSAGE = 512
_BLOCK = 2**20
_WORD = 8
_REACH = 256
_GOLDEN = (5**0.5 - 1) / 2
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# (divisor of the number of passages, length of a run that counts as a copy), tried in order until half the
# corpus is left for training. Much-repeated text needs fewer passages; templated text needs a longer run.
_ATTEMPTS = ((1, 80), (4, 80), (16, 80), (64, 80), (1, 320))


@dataclass(frozen=True)
class Split:
    """The two parts share no `run` consecutive bytes or ids. To ensure that, `removed` bytes were dropped."""

    run: int
    removed: int


def split(
    whole: Path, train: Path, validation: Path, width: int | None, progress: Callable[[float], None]
) -> Split | None:
    """Divide a file of UTF-8 text, or of token ids that are `width` bytes each; None if it is all copies."""
    size = whole.stat().st_size
    with whole.open("rb") as file:
        source = _Source(file, size, width)
        for thinning, run in _ATTEMPTS:
            passages = source.passages(thinning)
            held_out = b"".join(source.read(*passage) for passage in passages)
            index = _Index(held_out, run * (width or 1))
            edges = [0, *(edge for passage in passages for edge in passage), size]
            with train.open("wb") as out:
                for gap in zip(edges[::2], edges[1::2], strict=True):
                    for start, end in source.blocks(*gap):
                        out.writelines(source.without_copies(start, end, index))
                        progress(end / size)
                kept = out.tell()
            if kept >= size / 2:
                validation.write_bytes(held_out)
                return Split(run, size - kept - len(held_out))
    return None


class _Index:
    """Finds the runs that a block shares with the held-out text.

    The held-out text is hashed at every byte offset, so the far larger training text need only be hashed at
    every eighth: a shared run holds a whole window that starts at one of those.
    """

    def __init__(self, held_out: bytes, run: int) -> None:
        self.run = run
        self.window = run - _WORD
        self._known = np.concatenate([self._hash(held_out[offset:]) for offset in range(_WORD)])
        self._known.sort()
        # A table of leading bits spares most windows the binary search.
        bits = min(len(self._known).bit_length() + 4, 26)
        self._shift = np.uint64(64 - bits)
        self._likely = np.zeros(2**bits, bool)
        self._likely[self._known >> self._shift] = True

    def shared(self, block: bytes) -> list[tuple[int, int]]:
        hashes = self._hash(block)
        suspects = np.flatnonzero(self._likely[hashes >> self._shift])
        nearest = self._known.take(self._known.searchsorted(hashes[suspects]), mode="clip")
        starts = suspects[nearest == hashes[suspects]] * _WORD
        if not len(starts):
            return []
        apart = np.diff(starts) > self.window
        firsts, lasts = starts[np.r_[True, apart]], starts[np.r_[apart, True]]
        return list(zip(firsts.tolist(), (lasts + self.window).tolist(), strict=True))

    def _hash(self, data: bytes) -> npt.NDArray[np.uint64]:
        words = np.frombuffer(data, "<u8", len(data) // _WORD) * _MULTIPLIER
        words ^= words >> np.uint64(29)
        length = self.window // _WORD
        hashes = np.zeros(max(0, len(words) - length + 1), np.uint64)
        for offset in range(length):
            hashes += words[offset : offset + len(hashes)]
            hashes *= _MULTIPLIER
        return hashes


@dataclass(frozen=True)
class _Source:
    """The whole corpus, read a piece at a time: mapping it would count against the process's memory."""

    file: BinaryIO
    size: int
    width: int | None

    def read(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        return self.file.read(end - start)

    def passages(self, thinning: int) -> list[tuple[int, int]]:
        """One passage from each equal section. Golden-ratio offsets avoid lining up with periodic data."""
        wanted = min(int(self.size * _SHARE), _MAX_HELD_OUT)
        length = max(wanted // _PASSAGES, _MIN_PASSAGE * (self.width or 1))
        count = max(2, wanted // length // thinning)
        stretch = self.size // count
        starts = (n * stretch + int((n + 1) * _GOLDEN % 1 * (stretch - length)) for n in range(count))
        return [(self._after(start), self._after(start + length)) for start in starts]

    def blocks(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        return pairwise(
            [start, *(min(self._after(at), end) for at in range(start + _BLOCK, end, _BLOCK)), end]
        )

    def without_copies(self, start: int, end: int, index: _Index) -> Iterator[bytes]:
        # The margins show the runs that cross from one block to the next.
        origin = max(0, start - index.run)
        block = self.read(origin, end + index.run)
        at, stop = start - origin, end - origin
        for first, last in index.shared(block):
            if last > at and first < stop:
                yield block[at : self._start(block, first)]
                at = self._end(block, last)
        yield block[at:stop]

    def _after(self, position: int) -> int:
        """The first boundary of an id, a line or a character at or after `position`."""
        if self.width:
            return position + -position % self.width
        origin = max(0, position - 1)
        return origin + self._end(self.read(origin, position + _REACH), position - origin)

    def _start(self, block: bytes, at: int) -> int:
        """The start of the line if that is near, or else of the character."""
        if self.width:
            return at
        if (found := block.rfind(b"\n", max(0, at - _REACH), at)) >= 0:
            return found + 1
        while at > 0 and block[at] & 0xC0 == 0x80:
            at -= 1
        return at

    def _end(self, block: bytes, at: int) -> int:
        """The end of the line if that is near, or else of the character."""
        if self.width or at == 0:
            return at
        if (found := block.find(b"\n", at - 1, at + _REACH)) >= 0:
            return found + 1
        while at < len(block) and block[at] & 0xC0 == 0x80:
            at += 1
        return at
