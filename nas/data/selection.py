"""Deciding which of the files found are the corpus, and refusing one that is only leftovers."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from nas.data.compression import extension, opened, unpacked
from nas.data.pointers import read_pointer
from nas.data.readers import JSON_LINES, PARQUET, Notes, holds_records
from nas.data.split import MIN_LENGTH
from nas.data.token_ids import ID_ENDINGS, index_of
from nas.data.tokenizer import Choice
from nas.errors import BadInput
from nas.units import format_quantity

NOT_TEXT = "Skipped, as not text"

# Data sets come in these too, but they cannot be read.
_OTHER_SHARDS = (
    *(".arrow", ".feather", ".orc", ".avro", ".mds", ".tfrecord", ".h5", ".hdf5", ".npz", ".pt", ".ds"),
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".br"),
)
_SHARDS = (*JSON_LINES, *PARQUET, *ID_ENDINGS, *_OTHER_SHARDS)
_TEXT_SHARD = re.compile(
    r"(.*[-_.])?(part|shard|chunk|train|val|valid|validation|test|corpus|data|input)([-_.]?\d.*)?"
    r"\.(txt|csv|tsv|raw|tokens)"
)
_METADATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|datasheet|data(set)?[-_]?card)"
    r"([-_][\w-]+)?(\.[a-z]{2}(?=\.))?(\.(md|txt|rst|html|cff|bib))?"
    r"|(meta|_?metadata|manifest|checksums?|(md5|sha\d+)sums?)(\.(txt|csv|tsv|pkl|jsonl?))?"
    r"|(tokenizer|vocab)\.json|merges\.txt|_success|.*\.(md5|sha\d+|crc|dvc)"
    # Megatron keeps the order of its samples beside the shards, as arrays of integers.
    r"|.*(_indexmap_.*_idx|-(document|sample|shuffle)_index)\.npy"
)
_SETTINGS = (".json", ".yaml", ".yml", ".toml")
_MAX_SETTINGS = 2**20
_SCRIPTS = (".py", ".sh")
_MAX_SCRIPTS = 3
# A larger file may be data, whatever its name.
_MAX_METADATA = 2**24
_HEAD = 2**13


class Selection:
    """The files to read, and an account of the bytes that could not be.

    Attributes:
        files: Those that are still part of the corpus.
        single_file: Whether the user named the one file itself. What a folder may skip is then an error.
        is_ids: Whether the files hold token ids, not text.
    """

    def __init__(self, name: str, found: list[Path], single_file: bool, notes: Notes) -> None:
        self.name, self.single_file, self.notes = name, single_file, notes
        self.is_ids = False
        self._sizes: dict[Path, int] = {}
        self._skipped: dict[Path, int] = {}
        self._reasons = Notes()
        for file in found:
            self._admit(file)
        if problem := self.problem():
            raise BadInput(problem)

    @property
    def files(self) -> list[Path]:
        return list(self._sizes)

    def size(self, files: Iterable[Path]) -> int:
        return sum(self._sizes[file] for file in files)

    def choose(self, choice: Choice, field: str, dtype: str | None) -> None:
        """Keep either the token ids or the text, without the files that only describe a data set."""
        metadata = self._metadata(field)
        data = [file for file in self.files if file not in metadata]
        ids = [file for file in data if extension(file) in ID_ENDINGS]
        indexes = set(map(index_of, ids))
        others = [file for file in data if extension(file) not in ID_ENDINGS and file not in indexes]
        self.is_ids = self._are_ids_meant(ids, others, choice, dtype)
        if self.is_ids:
            # The text that the ids were made from is no loss, but another binary file may be.
            lost = {
                file for file in others if extension(file) not in (*JSON_LINES, *PARQUET) and _is_binary(file)
            }
            for file in sorted(set(self.files) - set(ids)):
                if file in indexes:
                    del self._sizes[file]
                else:
                    self.skip(file, "Skipped, as not token ids", lost=file in lost)
        else:
            for file in sorted(metadata):
                self.skip(file, "Skipped, as the data set's metadata", lost=self._sizes[file] > _MAX_METADATA)
            # Small 16-bit ids would pass for UTF-16.
            for file in filter(_is_binary, ids):
                self.skip(file, NOT_TEXT)

    def skip(self, file: Path, reason: str, lost: bool = True) -> None:
        """Leave a file out, with a note. Unless it is `lost`, its bytes do not count against the corpus."""
        size = self._sizes.pop(file)
        self.notes.add(reason, file)
        if lost and file.suffix != ".pyc":  # its source is read
            self._skipped[file] = size
            self._reasons.add(reason, file)

    def problem(self) -> str | None:
        """If most of the bytes were skipped: which files, why, and how to go on."""
        skipped, kept = sum(self._skipped.values()), self.size(self._sizes)
        if skipped <= kept:
            return None
        amounts = " of ".join(format_quantity(size, "bytes") for size in (skipped, skipped + kept))
        sentences = [f"Most of {self.name} cannot be read ({amounts}).", *self._reasons.sentences()]
        if not self.is_ids and any(extension(file) in ID_ENDINGS for file in self._skipped):
            sentences.append("For token ids, set tokenizer to the one that made them, or to ids:SIZE.")
        if any(extension(file) in _OTHER_SHARDS for file in self._skipped):
            sentences.append("Unpack archives, and convert other formats to JSON Lines or Parquet.")
        if kept:
            sentences.append(f"To read only the rest, move these away or give a pattern{self._example()}.")
        return " ".join(sentences)

    def _example(self) -> str:
        """A pattern for the largest kind of file that can be read, if one tells it from the skipped."""
        sizes: Counter[str] = Counter()
        for file, size in self._sizes.items():
            sizes[file.suffix] += size
        [(ending, _)] = sizes.most_common(1)
        if not ending or not Path(self.name).is_dir() or any(file.suffix == ending for file in self._skipped):
            return " as the path"
        return f" as the path, such as '{Path(self.name, '**', f'*{ending}')}'"

    def _admit(self, file: Path) -> None:
        if pointer := read_pointer(file):
            if self.single_file or (pointer.size is None and not _is_metadata(file)):
                raise BadInput(str(pointer))
            self._sizes[file] = pointer.size or 0
            self.skip(file, f"Skipped, as each is a {pointer.kind} ({pointer.remedy})")
        elif file.is_file():
            self._sizes[file] = file.stat().st_size
        elif not self.single_file:
            self._sizes[file] = 0
            self.skip(file, "Skipped, as broken links or special files")
        elif file.exists():
            raise BadInput(f"{file} is a pipe or a device; save the corpus to a file first")
        else:
            raise BadInput(f"{file} is a link to {file.readlink()}, which does not exist; check the path")

    def _metadata(self, field: str) -> set[Path]:
        """A data set's card, licence and so on. Among Markdown or source files they are text like any other.

        The files are a data set if shards make up most of their other bytes, read or not.
        """
        named = set(filter(_is_metadata, self._sizes))
        rest = {file: size for file, size in (self._sizes | self._skipped).items() if file not in named}
        shards = {file for file in rest if self._is_shard(file, field)}
        small = [file for file in self._sizes if file not in shards and self._sizes[file] < _MAX_SETTINGS]
        settings = {file for file in small if extension(file) in _SETTINGS}
        plain = sum(size for file, size in rest.items() if file not in shards and file not in settings)
        if not shards or sum(rest[file] for file in shards) < plain:
            return set()
        # A published data set may come with the scripts that load or made it.
        scripts = {file for file in small if extension(file) in _SCRIPTS}
        return named | settings | (scripts if named and len(scripts) <= _MAX_SCRIPTS else set())

    def _is_shard(self, file: Path, field: str) -> bool:
        """Whether a file is of a kind that data sets come in."""
        if extension(file) in _SHARDS or unpacked(file) != file:
            return True
        if not file.is_file() or not file.stat().st_size:  # what a failed download leaves
            return True
        if extension(file) == ".json":
            return file in self._skipped or holds_records(file, field)
        return bool(_TEXT_SHARD.fullmatch(file.name.lower()))

    def _are_ids_meant(self, ids: list[Path], others: list[Path], choice: Choice, dtype: str | None) -> bool:
        """Beside text, a `.bin` is just a stray binary."""
        if dtype is None and choice.kind != "ids":
            # With a tokenizer that could have made the ids, the larger part of the folder is the corpus.
            enough_text = self.size(ids) if choice.kind in ("file", "hub") else MIN_LENGTH / 4
            if not ids or self.size(others) >= enough_text:
                return False
        elif not ids:
            setting = "dtype" if dtype else f"tokenizer {choice.name}"
            problem = f"{setting} is for token ids, but {self.name} has no .bin or .npy file; leave it out"
            raise BadInput(". ".join([problem, *self._reasons.sentences()]))
        if choice.kind == "bpe" or (choice.kind == "bytes" and dtype != "uint8"):
            raise BadInput(
                f"{ids[0]} is not text. If it holds token ids, set tokenizer to the one that made them (a "
                "tokenizer.json or a Hugging Face name), or to ids:SIZE with the size of its vocabulary"
            )
        return True


def _is_metadata(file: Path) -> bool:
    return bool(_METADATA.fullmatch(unpacked(file).name.lower()))


def _is_binary(path: Path) -> bool:
    with opened(path) as (file, _):
        return b"\x00" in file.read(_HEAD)
