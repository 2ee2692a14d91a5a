"""Reading plain text, JSON Lines and Parquet into one stream of UTF-8."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from nas.data.files import extension, opened
from nas.data.notes import Notes
from nas.errors import BadInput, unknown
from nas.text import FALLBACK, NotText, decode, detect, json_problem

JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
PARQUET = (".parquet", ".pq")
_SEPARATOR = b"\n\n"
_MAX_RECORD = 16 * 2**20
_BATCH = 2**20
_ROWS = 32
_SURROGATE = re.compile("[\ud800-\udfff]")
_ONE_A_LINE = 'each line should be one object, like {"text": "..."}'


def read_documents(path: Path, field: str, notes: Notes, *, alone: bool) -> Iterator[tuple[bytes, int]]:
    """A file's documents, each followed by a blank line, in pieces. With each comes how far the file is read.

    A file that is not `alone` was merely found in a folder, and is skipped if it is not text.
    """
    try:
        with opened(path) as (file, position):
            for piece in _read(file, path, field, notes, alone):
                yield piece, position()
    except NotText as error:
        if alone:
            raise NotText(
                f"{error}. A corpus can also be .jsonl, .parquet, .bin or .npy, and gzipped"
            ) from None
        notes.add("Skipped, as not text", path)


def _read(file: io.BufferedIOBase, path: Path, field: str, notes: Notes, alone: bool) -> Iterator[bytes]:
    ending = extension(path)
    if ending in PARQUET:
        return _records(_parquet(file, path, field), path, field, notes)
    encoding = detect(file, path)
    if encoding == FALLBACK:
        notes.add(f"Not UTF-8, so read as {FALLBACK}", path)
    # Published data sets often call JSON Lines `.json`, but in a folder of source code that is just a file.
    if ending in JSON_LINES or (
        ending == ".json" and (alone or _starts_with_record(file, encoding, path, field))
    ):
        return _records(_json_lines(decode(file, encoding, path), path, field), path, field, notes)
    if ending in (".json", ".csv", ".tsv"):
        notes.add("Read as plain text, markup and all", path)
    return _document(decode(file, encoding, path))


def _document(blocks: Iterable[str]) -> Iterator[bytes]:
    """Blank lines at either end are dropped: whether an editor left a last one should not matter."""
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
                f"{path}, line {number} is over the limit of {_MAX_RECORD:,} characters; {_ONE_A_LINE}"
            )
    if rest.strip():
        yield number, rest


def _json_lines(blocks: Iterable[str], path: Path, field: str) -> Iterator[tuple[str, object]]:
    # Not strict, so that a tab typed inside a string is a tab.
    parse = json.JSONDecoder(strict=False).decode
    for number, line in _lines(blocks, path):
        if line.startswith("["):
            raise BadInput(f"{path}, line {number}: a JSON array, not JSON Lines; {_ONE_A_LINE}")
        try:
            record = parse(line)
        except json.JSONDecodeError as error:
            raise BadInput(f"{path}, line {number}: {json_problem(error)}; {_ONE_A_LINE}") from None
        except (RecursionError, ValueError):
            raise BadInput(f"{path}, line {number}: too deeply nested, or a number is too long") from None
        if not isinstance(record, dict):
            raise BadInput(f"{path}, line {number}: not a JSON object; {_ONE_A_LINE}")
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
