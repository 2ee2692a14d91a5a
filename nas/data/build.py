"""From a path to a corpus: read, split, tokenise, and keep the result."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nas.data.cache import cached
from nas.data.corpus import TOKENIZER, TRAIN, VALIDATION, Corpus, token_dtype
from nas.data.documents import JSON_LINES, PARQUET, read_documents
from nas.data.files import extension, find, stamp, standard_library
from nas.data.ids import IDS, read_ids
from nas.data.notes import Notes
from nas.data.split import MIN_LENGTH, split
from nas.data.tokenizer import Choice, byte_tokenizer_json, encode, load, loses_text, train_bpe, vocab_size
from nas.errors import BadInput
from nas.hashing import digest

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Raise this when the same files would give other tokens, so that older cache entries are passed over.
_FORMAT = 1

Pieces = Iterable[tuple[bytes, int]]


def prepare(
    path: str | Path | None,
    tokenizer: str = "bytes",
    *,
    field: str = "text",
    dtype: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Corpus:
    """The corpus in a file or folder, or the built-in one for None, from the cache if it is there.

    `field` names the text in JSON Lines and Parquet, and `dtype` the ids in a raw `.bin`. `progress` is given
    the work done and the whole of it, scaled to the files' bytes; it is not called if there is nothing to do.
    """
    path = None if path is None else Path(path)
    choice, notes = Choice.parse(tokenizer), Notes()
    name = "Python's standard library" if path is None else str(path)
    files = standard_library() if path is None else find(path, notes)
    if choice.kind == "file":
        files = [file for file in files if file.absolute() != Path(choice.name).absolute()]
    stamps = [digest(stamp(file)) for file in files]
    ids = _id_files(files, name, choice, dtype, notes)
    if field != "text" and not {*JSON_LINES, *PARQUET, ".json"} & set(map(extension, files)):
        raise BadInput(
            f"field is {field!r}, but {name} has no .jsonl or .parquet file; convert it, or drop field"
        )
    source = stamp(Path(choice.name)) if choice.kind == "file" else choice.name
    key = digest([_FORMAT, source, field, dtype, stamps])

    def build(folder: Path) -> Corpus:
        job = _Job(name, ids or files, choice, folder, notes, progress or (lambda done, total: None))
        return job.from_ids(dtype) if ids else job.from_text(field, alone=files == [path])

    return cached(key, build)


def _id_files(files: list[Path], name: str, choice: Choice, dtype: str | None, notes: Notes) -> list[Path]:
    """The files of token ids, if they are the corpus. Beside text, a `.bin` is just a stray binary."""
    ids = [file for file in files if extension(file) in IDS]
    others = [file for file in files if extension(file) not in IDS]
    if dtype is None and choice.kind != "ids":
        # With a tokenizer that could have made the ids, the larger part of the folder is the corpus.
        enough_text = _size(ids) if choice.kind in ("file", "hub") else MIN_LENGTH / 4
        if not ids or _size(others) >= enough_text:
            return []
    elif not ids:
        setting = "dtype" if dtype else f"tokenizer {choice.name}"
        raise BadInput(f"{setting} is for token ids, but {name} has no .bin or .npy file; leave it out")
    if choice.kind == "bpe" or (choice.kind == "bytes" and dtype != "uint8"):
        raise BadInput(
            f"{ids[0]} is not text. If it holds token ids, set tokenizer to the one that made them (a "
            "tokenizer.json or a Hugging Face name), or to ids:SIZE with the size of its vocabulary"
        )
    for file in others:
        notes.add("Skipped, as not token ids", file)
    return ids


@dataclass
class _Job:
    """Fills one cache folder. Every step streams from one file to the next, which keeps memory bounded."""

    name: str
    files: list[Path]
    choice: Choice
    folder: Path
    notes: Notes
    progress: Callable[[int, int], None]
    _done: int = 0

    def from_text(self, field: str, *, alone: bool) -> Corpus:
        tokenizer = self._given_tokenizer()
        share = 1.0 if self.choice.kind == "bytes" else 0.05
        self._divide(lambda file: read_documents(file, field, self.notes, alone=alone), None, share)
        text_bytes = (self.folder / VALIDATION).stat().st_size
        if self.choice.kind == "bpe":
            tokenizer = train_bpe(self.folder / TRAIN, self.choice.size)
            if (reached := vocab_size(tokenizer)) < self.choice.size:
                self.notes.add(
                    f"The text was enough for only {reached:,} of the {self.choice.size:,} BPE tokens"
                )
        if tokenizer:
            self._encode(tokenizer, VALIDATION, share, share)
            self._encode(tokenizer, TRAIN, share, 1.0)
        return self._finish(tokenizer, text_bytes)

    def from_ids(self, dtype: str | None) -> Corpus:
        tokenizer = self._given_tokenizer()
        vocab = vocab_size(tokenizer) if tokenizer else self.choice.size
        self._divide(lambda file: read_ids(file, dtype, vocab), token_dtype(vocab).itemsize, 1.0)
        ids = np.fromfile(self.folder / VALIDATION, token_dtype(vocab))
        if tokenizer is None:
            return self._finish(None, len(ids) if self.choice.kind == "bytes" else None)
        parts = np.array_split(ids, 1 + len(ids) // 2**16)
        return self._finish(tokenizer, sum(len(tokenizer.decode(part.tolist()).encode()) for part in parts))

    def _given_tokenizer(self) -> "Tokenizer | None":
        return load(self.choice) if self.choice.kind in ("file", "hub") else None

    def _divide(self, read: Callable[[Path], Pieces], width: int | None, share: float) -> None:
        """Write the training and validation parts, as text or as ids of `width` bytes."""
        whole, done = self.folder / "whole", 0
        with whole.open("wb") as out:
            for file in self.files:
                for piece, position in read(file):
                    out.write(piece)
                    self._report(share / 2 * (done + position) / self._total)
                done += file.stat().st_size
        size = whole.stat().st_size
        if (length := size // (width or 1)) < MIN_LENGTH:
            unit = "tokens" if width else "bytes of text"
            problem = (
                f"{self.name} has {length:,} {unit}, and a corpus needs at least {MIN_LENGTH:,}; add more."
            )
            raise BadInput(" ".join([problem, *self.notes.sentences()]))
        parts = split(
            whole,
            self.folder / TRAIN,
            self.folder / VALIDATION,
            width,
            lambda at: self._report(share * (1 + at) / 2),
        )
        whole.unlink()
        if parts is None:
            raise BadInput(
                f"{self.name} repeats itself so much that any validation text would also be training text; "
                "remove the copies, or add other text"
            )
        if parts.removed > 0.03 * size:
            self.notes.add(
                f"The corpus repeats itself: {parts.removed / size:.0%} of it was left out of training "
                f"for sharing {parts.run} {'tokens' if width else 'bytes'} in a row with the validation text"
            )

    def _encode(self, tokenizer: "Tokenizer", part: str, start: float, end: float) -> None:
        text = (self.folder / part).rename(self.folder / "text")
        size = text.stat().st_size
        with (self.folder / part).open("wb") as out:
            for piece, done in encode(tokenizer, text):
                out.write(piece)
                self._report(start + (end - start) * done / size)
            if not out.tell():
                raise BadInput(f"tokenizer {self.choice.name} finds no tokens in {self.name}; choose another")
        if loses_text(tokenizer, text):
            self.notes.add(
                "The tokenizer does not keep the text exactly, so bits per byte will look too good"
            )
        text.unlink()

    def _finish(self, tokenizer: "Tokenizer | None", text_bytes: int | None) -> Corpus:
        if tokenizer:
            # What the ids stand for, which unlike the JSON is the same in every version of the library.
            vocab, meaning = vocab_size(tokenizer), digest(tokenizer.get_vocab())
            (self.folder / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
        else:
            vocab, meaning = self.choice.size, self.choice.name
            if self.choice.kind == "bytes":
                (self.folder / TOKENIZER).write_text(byte_tokenizer_json(), encoding="utf-8")
        parts = [self.folder / TRAIN, self.folder / VALIDATION]
        train, validation = (part.stat().st_size // token_dtype(vocab).itemsize for part in parts)
        fingerprint = digest([meaning, *map(_sha256, parts)])
        self._report(1.0)
        bytes_per_token = text_bytes / validation if text_bytes else None
        return Corpus(
            self.folder, fingerprint, vocab, train, validation, bytes_per_token, self.notes.sentences()
        )

    @cached_property
    def _total(self) -> int:
        return max(1, _size(self.files))

    def _report(self, share: float) -> None:
        # The split may start over, but a progress bar should not.
        self._done = max(self._done, int(min(share, 1.0) * self._total))
        self.progress(self._done, self._total)


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
