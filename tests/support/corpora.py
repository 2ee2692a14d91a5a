"""Small corpora for tests."""

import random
from types import SimpleNamespace

import numpy as np


def prose(size, seed=0):
    """About `size` bytes of lines that share their words, but no long run."""
    rng = random.Random(seed)
    syllables = ["ka", "lo", "mi", "ren", "su", "té", "vo", "an", "el", "dor"]
    lines = (
        " ".join("".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(11))
        for _ in range(size // 63)
    )
    return ".\n".join(lines) + ".\n"


def packed(content, codec):
    import pyarrow

    sink = pyarrow.BufferOutputStream()
    with pyarrow.CompressedOutputStream(sink, codec) as out:
        out.write(content.encode() if isinstance(content, str) else content)
    return sink.getvalue().to_pybytes()


def lfs_pointer(size):
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{size:064x}\nsize {size}\n"


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def counting(vocab=16, train=22_000, validation=2_000):
    """Each token is one or two more than the last, so that no model can do better than ln 2."""
    text = (np.random.default_rng(0).integers(1, 3, train + validation).cumsum() % vocab).astype(np.uint8)
    return SimpleNamespace(
        train=text[:train], validation=text[train:], vocab=vocab, bytes_per_token=2.0, fingerprint="counting"
    )
