"""From a path to a corpus: read, split, tokenise, and keep the result."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from nas.data.cache import cached
from nas.data.corpus import TRAIN, VALIDATION, Corpus
from nas.data.files import standard_library, walk
from nas.data.split import MIN_LENGTH, split
from nas.errors import BadInput
from nas.text import NotText, read_text
from nas.units import digest


def prepare(
    path: Path | None,
    tokenizer: str = "bytes",
    *,
    field: str = "text",
    dtype: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Corpus:
    """The corpus in a file or folder, or the built-in one for None."""
    if tokenizer != "bytes":
        raise BadInput(f"unknown tokenizer {tokenizer!r}; use bytes")
    if path is not None and not path.exists():
        raise BadInput(f"{path} does not exist; check the path")
    files = standard_library() if path is None else walk(path, lambda name: name[0] == ".") or [path]

    def build(folder: Path) -> Corpus:
        whole, notes = folder / "whole", []
        with whole.open("wb") as out:
            for file in files:
                try:
                    if text := read_text(file).strip("\n"):
                        out.write(text.encode() + b"\n\n")
                except NotText:
                    notes.append(f"Skipped {file}: it is not text.")
        if whole.stat().st_size < MIN_LENGTH:
            raise BadInput(f"{path} is too small; a corpus needs {MIN_LENGTH:,} bytes of text")
        parts = [folder / TRAIN, folder / VALIDATION]
        split(whole, parts[0], parts[1], None, lambda _: None)
        whole.unlink()
        fingerprint = digest(["bytes", *(hashlib.sha256(part.read_bytes()).hexdigest() for part in parts)])
        return Corpus(
            folder, fingerprint, 256, parts[0].stat().st_size, parts[1].stat().st_size, 1.0, tuple(notes)
        )

    return cached(digest([[str(f.absolute()), f.stat().st_size, f.stat().st_mtime_ns] for f in files]), build)
