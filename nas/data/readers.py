"""Reading plain text, JSON Lines and Parquet as one stream of UTF-8."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nas.data.compression import extension, opened
from nas.errors import BadInput, unknown
from nas.text import NotText, decode, detect_encoding, json_problem, require_text

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
PARQUET = (".parquet", ".pq")

_SET_ENCODING = "set data.encoding to the file's encoding"
_SEPARATOR = b"\n\n"
_MAX_RECORD = 16 * 2**20
_BATCH = 2**20
_ROWS = 32
_SURROGATE = re.compile("[\ud800-\udfff]")
_ONE_PER_LINE = 'each line should be one object, like {"text": "..."}'
_NAMES_SHOWN = 3


class Notes:
    """Remarks for the user on how a corpus was read. Files with the same remark share one sentence."""

    def __init__(self) -> None:
        self._files: dict[str, dict[Path, None]] = {}

    def add(self, remark: str, file: Path | None = None) -> None:
        files = self._files.setdefault(remark, {})
        if file is not None:
            files[file] = None

    def sentences(self) -> tuple[str, ...]:
        return tuple(_sentence(remark, list(files)) for remark, files in self._files.items())


def _sentence(remark: str, files: list[Path]) -> str:
    if not files:
        return f"{remark}."
    # A file's name need not be valid Unicode, and notes get printed and stored.
    names = ", ".join(file.name.encode(errors="replace").decode() for file in files[:_NAMES_SHOWN])
    more = f" and {len(files) - _NAMES_SHOWN:,} more" if len(files) > _NAMES_SHOWN else ""
    return f"{remark}: {names}{more}."


def holds_records(path: Path, field: str) -> bool:
    """Whether a `.json` file is JSON Lines with text in `field`."""
    with opened(path) as (file, _):
        encoding = detect_encoding(file)
        return encoding is not None and _starts_with_record(file, encoding, path, field)


@dataclass(frozen=True)
class TextReader:
    """Reads the documents of text files.

    `encoding` is None to detect each file's. `single_file` is true if the user named the file itself.
    """

    field: str
    encoding: str | None
    single_file: bool
    notes: Notes

    def read(self, path: Path) -> Iterator[tuple[bytes, int]]:
        """Yield the documents, each followed by a blank line, in pieces, with the bytes read so far.

        Raises NotText, before the first piece, for binary data.
        """
        try:
            with opened(path) as (file, position):
                for piece in self._pieces(file, path):
                    yield piece, position()
        except NotText as error:
            raise NotText(
                f"{error}, or {_SET_ENCODING}. A corpus can also be .jsonl, .parquet, .bin or .npy, "
                "and compressed"
            ) from None

    def _pieces(self, file: io.BufferedIOBase, path: Path) -> Iterator[bytes]:
        ending, field = extension(path), self.field
        if ending in PARQUET:
            return _records(_parquet(file, path, field), path, field, self.notes)
        encoding = self._encoding(file, path)
        blocks = decode(file, encoding, path, _SET_ENCODING)
        # Published data sets often call JSON Lines `.json`, but among source code that is plain text.
        if ending in JSON_LINES or (
            ending == ".json" and (self.single_file or _starts_with_record(file, encoding, path, field))
        ):
            return _records(_json_lines(blocks, path, field), path, field, self.notes)
        if ending in (".json", ".csv", ".tsv"):
            self.notes.add("Read as plain text, markup and all", path)
        return _document(blocks)

    def _encoding(self, file: io.BufferedIOBase, path: Path) -> str:
        detected = detect_encoding(file)
        # Whatever the setting, the binary files in a folder are skipped.
        if self.encoding is None or not (detected or self.single_file):
            encoding = require_text(file, detected, path)
            if encoding != "ascii" and not _is_utf8(encoding):
                self.notes.add(
                    f"Not UTF-8, so read as {encoding} (if that is wrong, set data.encoding)", path
                )
            return encoding
        if detected and _is_utf8(detected) and not _is_utf8(self.encoding):
            self.notes.add(f"Valid UTF-8, but read as {self.encoding} because of data.encoding", path)
        return require_text(file, self.encoding, path)


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def _document(blocks: Iterable[str]) -> Iterator[bytes]:
    """Plain text as one document. Blank lines at either end are dropped, as editors differ in them."""
    started, blank = False, 0
    for block in blocks:
        if body := (block if started else block.lstrip("\n")).rstrip("\n"):
            yield from (b"\n" * min(_BATCH, left) for left in range(blank, 0, -_BATCH))
            yield body.encode()
            started, blank = True, len(block) - len(block.rstrip("\n"))
        elif started:
            blank += len(block)
    if started:
        yield _SEPARATOR


def _records(values: Iterable[tuple[str, object]], path: Path, field: str, notes: Notes) -> Iterator[bytes]:
    batch = bytearray()
    for place, value in values:
        if value is None:
            notes.add(f"Skipped the records whose {field!r} is null in", path)
            continue
        if not isinstance(value, str):
            raise BadInput(
                f"{path}, {place}: {field!r} holds {type(value).__name__}, not text; set field to another"
            )
        if text := value.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").strip("\n"):
            try:
                batch += text.encode()
            except UnicodeEncodeError:
                notes.add("Replaced halves of surrogate pairs with U+FFFD in", path)
                batch += _SURROGATE.sub("\ufffd", text).encode()
            batch += _SEPARATOR
        if len(batch) > _BATCH:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)


def _lines(blocks: Iterable[str], path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    number, rest = 1, ""
    for block in blocks:
        *lines, rest = (rest + block).split("\n")
        for line in lines:
            if line.strip():
                yield number, line
            number += 1
        if len(rest) > _MAX_RECORD:
            raise BadInput(
                f"{path}, line {number} is over the limit of {_MAX_RECORD:,} characters; {_ONE_PER_LINE}"
            )
    if rest.strip():
        yield number, rest


def _json_lines(blocks: Iterable[str], path: Path, field: str) -> Iterator[tuple[str, object]]:
    # Not strict, so that a tab typed inside a string is a tab.
    parse = json.JSONDecoder(strict=False).decode
    for number, line in _lines(blocks, path):
        if line.startswith("["):
            raise BadInput(f"{path}, line {number}: a JSON array, not JSON Lines; {_ONE_PER_LINE}")
        try:
            record = parse(line)
        except json.JSONDecodeError as error:
            raise BadInput(f"{path}, line {number}: {json_problem(error)}; {_ONE_PER_LINE}") from None
        except (RecursionError, ValueError):
            raise BadInput(f"{path}, line {number}: too deeply nested, or a number is too long") from None
        if not isinstance(record, dict):
            raise BadInput(f"{path}, line {number}: not a JSON object; {_ONE_PER_LINE}")
        if field not in record:
            raise BadInput(f"{path}, line {number}: {unknown('field', field, record)}")
        yield f"line {number}", record[field]


def _starts_with_record(file: io.BufferedIOBase, encoding: str, path: Path, field: str) -> bool:
    try:
        return any(
            isinstance(value, str)
            for _, value in islice(_json_lines(decode(file, encoding, path), path, field), 1)
        )
    except BadInput:
        return False
    finally:
        file.seek(0)


def _parquet(file: io.BufferedIOBase, path: Path, field: str) -> Iterator[tuple[str, object]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        # With a buffer and no read-ahead, a row group of any size streams a page at a time.
        table = ParquetFile(file, buffer_size=_BATCH, pre_buffer=False)
        if field not in table.schema_arrow.names:
            raise BadInput(f"{path}: {unknown('field', field, table.schema_arrow.names)}")
        batches = table.iter_batches(batch_size=_ROWS, columns=[field], use_threads=False)
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        yield from ((f"row {row}", value) for row, value in enumerate(values, 1))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise BadInput(f"{path} cannot be read as Parquet ({cause}); copy or export it again") from None
