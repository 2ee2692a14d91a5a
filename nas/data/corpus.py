"""A tokenised corpus, and how it is built from a path: read, split, tokenise and cache."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from nas.arguments import checked
from nas.data.cache import cache_dir, ensure_entry
from nas.data.compression import extension
from nas.data.files import find_files, stamp, standard_library
from nas.data.readers import JSON_LINES, PARQUET, Notes, TextReader
from nas.data.selection import NOT_TEXT, Selection
from nas.data.special_tokens import SpecialTokens
from nas.data.split import MIN_LENGTH, split
from nas.data.token_ids import ID_ENDINGS, companions, read_ids
from nas.data.tokenizer import (
    Choice,
    byte_tokenizer_json,
    encode,
    load,
    loses_text,
    special_tokens,
    token_dtype,
    train_bpe,
    vocab_size,
)
from nas.errors import BadInput, NasError
from nas.hashing import digest
from nas.text import NotText

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Tokens = npt.NDArray[np.unsignedinteger[Any]]
Pieces = Iterable[tuple[bytes, int]]

TRAIN, VALIDATION, TOKENIZER = "train.bin", "validation.bin", "tokenizer.json"
_MANIFEST, _SPECIAL_TOKENS = "corpus.json", "special_tokens.json"
# Raise this when the same files would give other tokens, so that older cache entries are not reused.
_FORMAT = 3


@dataclass(frozen=True)
class Corpus:
    """A handle on training and validation tokens, small enough to send to every worker."""

    folder: Path
    fingerprint: str
    vocab: int
    train_tokens: int
    validation_tokens: int
    bytes_per_token: float | None
    notes: tuple[str, ...] = ()

    @property
    def train(self) -> Tokens:
        """The training ids, mapped from disk."""
        return self._map(TRAIN, self.train_tokens)

    @property
    def validation(self) -> Tokens:
        """The held-out ids, mapped from disk."""
        return self._map(VALIDATION, self.validation_tokens)

    def tokenizer_json(self) -> str | None:
        """The tokenizer in the `tokenizers` library's format; None for ids that came without one."""
        file = self.folder / TOKENIZER
        return file.read_text(encoding="utf-8") if file.exists() else None

    def special_tokens(self) -> SpecialTokens:
        """What the tokenizer declares, such as `{"eos_token": "</s>"}`. It is no part of the fingerprint."""
        file = self.folder / _SPECIAL_TOKENS
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def _map(self, name: str, tokens: int) -> Tokens:
        try:
            return np.memmap(self.folder / name, token_dtype(self.vocab), mode="r", shape=(tokens,))
        except (OSError, ValueError) as error:
            raise NasError(
                f"cannot read the tokens in {self.folder} ({error}); run again to rebuild them"
            ) from None


@checked
def prepare(
    path: str | Path | None,
    tokenizer: str | Choice = "bytes",
    *,
    field: str = "text",
    dtype: str | None = None,
    encoding: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Corpus:
    """The corpus in a file, a folder or a pattern's files, or the built-in one for None. It is cached.

    `field` names the text in JSON Lines and Parquet, and `dtype` the ids in a raw `.bin`. `encoding` is that
    of all text files; by default each file's is detected. `progress` is called with the work done and the
    total, scaled to the files' bytes, unless the corpus is cached.
    """
    path = None if path is None else Path(path)
    choice = tokenizer if isinstance(tokenizer, Choice) else Choice.parse(tokenizer)
    notes = Notes()
    name = "Python's standard library" if path is None else str(path)
    files = standard_library() if path is None else find_files(path)
    if choice.kind == "file":
        files = [file for file in files if file.absolute() != Path(choice.name).absolute()]
    single_file = files == [path]
    beside = [other for file in files if extension(file) in ID_ENDINGS for other in companions(file)]
    stamps = [digest(stamp(file)) for file in (*files, *beside)]
    source = choice.stamps()
    folder = cache_dir() / "corpora" / digest([_FORMAT, source, field, dtype, encoding, single_file, stamps])

    def build(partial: Path) -> None:
        selection = Selection(name, files, single_file, notes)
        selection.choose(choice, field, dtype)
        if field != "text" and not {*JSON_LINES, *PARQUET, ".json"} & set(map(extension, files)):
            raise BadInput(
                f"field is {field!r}, but {name} has no .jsonl or .parquet file; convert it, or drop field"
            )
        if encoding is not None:
            _check_encoding(encoding, name, selection.files or files)
        builder = _Builder(name, selection, choice, partial, notes, progress or (lambda done, total: None))
        if selection.is_ids:
            builder.from_ids(dtype)
        else:
            builder.from_text(TextReader(field, encoding, single_file, notes))

    try:
        ensure_entry(folder, _is_complete, build)
        return _load(folder)
    except OSError as error:
        raise NasError(
            f"cannot write the tokens to {folder.parent}: {error.strerror or error}; "
            "make room there, or set NAS_CACHE to another folder"
        ) from None


def _check_encoding(encoding: str, name: str, files: list[Path]) -> None:
    try:
        b"text".decode(encoding, errors="replace")
    except (LookupError, ValueError):
        raise BadInput(
            f"unknown encoding {encoding!r}; use a name that Python knows, such as utf-8, cp1250 or shift_jis"
        ) from None
    if all(extension(file) in (*ID_ENDINGS, *PARQUET) for file in files):
        raise BadInput(f"encoding is for text, but {name} has no plain text or JSON Lines; leave it out")


def _load(folder: Path) -> Corpus:
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    return Corpus(folder, **manifest | {"notes": tuple(manifest["notes"])})


def _is_complete(folder: Path) -> bool:
    """Whether a cache entry exists, and none of its files was truncated."""
    try:
        corpus = _load(folder)
        sizes = [(folder / name).stat().st_size for name in (TRAIN, VALIDATION)]
    except (OSError, ValueError):
        return False
    width = token_dtype(corpus.vocab).itemsize
    return sizes == [corpus.train_tokens * width, corpus.validation_tokens * width]


@dataclass
class _Builder:
    """Fills one cache folder. Every step streams from one file to the next, which keeps memory bounded."""

    name: str
    selection: Selection
    choice: Choice
    folder: Path
    notes: Notes
    progress: Callable[[int, int], None]
    _done: int = 0

    def __post_init__(self) -> None:
        self._total = max(1, self.selection.size(self.selection.files))

    def from_text(self, reader: TextReader) -> None:
        tokenizer = self._given_tokenizer()
        share = 1.0 if self.choice.kind == "bytes" else 0.05
        self._split(reader.read, None, share)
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
        self._finish(tokenizer, text_bytes)

    def from_ids(self, dtype: str | None) -> None:
        tokenizer = self._given_tokenizer()
        vocab = vocab_size(tokenizer) if tokenizer else self.choice.size
        self._split(lambda file: read_ids(file, dtype, vocab, self.notes), token_dtype(vocab).itemsize, 1.0)
        ids = np.fromfile(self.folder / VALIDATION, token_dtype(vocab))
        if tokenizer is None:
            text_bytes = len(ids) if self.choice.kind == "bytes" else None
        else:
            parts = np.array_split(ids, 1 + len(ids) // 2**16)
            text_bytes = sum(len(tokenizer.decode(part.tolist()).encode()) for part in parts)
        self._finish(tokenizer, text_bytes)

    def _given_tokenizer(self) -> "Tokenizer | None":
        if self.choice.kind not in ("file", "hub"):
            return None
        tokenizer = load(self.choice)
        (self.folder / _SPECIAL_TOKENS).write_text(json.dumps(special_tokens(self.choice)), encoding="utf-8")
        return tokenizer

    def _split(self, read: Callable[[Path], Pieces], width: int | None, share: float) -> None:
        """Write the training and validation parts, as text or as ids of `width` bytes.

        This step takes up `share` of the progress bar.
        """
        whole, done = self.folder / "whole", 0
        with whole.open("wb") as out:
            for file in self.selection.files:
                try:
                    for piece, position in read(file):
                        out.write(piece)
                        self._report(share / 2 * (done + position) / self._total)
                except NotText:
                    if self.selection.single_file:
                        raise
                    self.selection.skip(file, NOT_TEXT)
                done += file.stat().st_size
        size = whole.stat().st_size
        self._require_enough(size // (width or 1), "tokens" if width else "bytes of text")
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

    def _require_enough(self, length: int, unit: str) -> None:
        skipped = self.selection.problem()
        if length < MIN_LENGTH:
            problem = f"{self.name} has {length:,} {unit}, and a corpus needs at least {MIN_LENGTH:,}"
            if skipped:
                raise BadInput(f"{problem}. {skipped}")
            raise BadInput(" ".join([f"{problem}; add more.", *self.notes.sentences()]))
        if skipped:
            raise BadInput(skipped)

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

    def _finish(self, tokenizer: "Tokenizer | None", text_bytes: int | None) -> None:
        """Write the tokenizer and the manifest. `text_bytes` is the size of the validation text."""
        if tokenizer:
            # The vocabulary is hashed, not the JSON, which differs between versions of the library.
            vocab, meaning = vocab_size(tokenizer), digest(tokenizer.get_vocab())
            (self.folder / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
        else:
            vocab, meaning = self.choice.size, self.choice.name
            if self.choice.kind == "bytes":
                (self.folder / TOKENIZER).write_text(byte_tokenizer_json(), encoding="utf-8")
        parts = [self.folder / TRAIN, self.folder / VALIDATION]
        train, validation = (part.stat().st_size // token_dtype(vocab).itemsize for part in parts)
        manifest = {
            "fingerprint": digest([meaning, *map(_sha256, parts)]),
            "vocab": vocab,
            "train_tokens": train,
            "validation_tokens": validation,
            "bytes_per_token": text_bytes / validation if text_bytes else None,
            "notes": self.notes.sentences(),
        }
        (self.folder / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")
        self._report(1.0)

    def _report(self, share: float) -> None:
        # The split may start over, but a progress bar should not.
        self._done = max(self._done, int(min(share, 1.0) * self._total))
        self.progress(self._done, self._total)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
