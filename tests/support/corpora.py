"""Small corpora for tests."""

import random


def prose(size, seed=0):
    """About `size` bytes of lines that share their words, but no long run."""
    rng = random.Random(seed)
    syllables = ["ka", "lo", "mi", "ren", "su", "té", "vo", "an", "el", "dor"]
    lines = (
        " ".join("".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(11))
        for _ in range(size // 63)
    )
    return ".\n".join(lines) + ".\n"


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
