"""Reading text and JSON files, whatever their encoding and line endings."""

import codecs
import io
import json
import logging
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nas.arguments import checked
from nas.errors import BadInput

__all__ = ["read_json", "read_text"]

logger = logging.getLogger(__name__)

# UTF-32 needs its byte-order mark: without one it looks like an array of integers.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "iso8859-2", "koi8-r")
_EAST_ASIAN = ("big5", "cp932", "cp949", "euc-jp", "gb18030")
# Weights on chardet's scores. A word or two fits many code pages, and Windows-1252 is by far the most common.
# Text in a script other than Latin wins by a wide margin.
_PRIOR: dict[str | None, float] = {
    "Windows-1252": 4,
    "Windows-1250": 2.5,
    "Windows-1254": 2.5,
    "ISO-8859-2": 2.4,
}

_BLOCK = 2**20
_HEAD = 2**13
_EXCERPT = 32
_EVIDENCE = 256  # non-ASCII bytes in a sample
_NON_ASCII = re.compile(rb"[\x80-\xff]")
# These are common in logs, but chardet takes them for a sign of binary data.
_BLANK_TERMINAL_CODES = bytes.maketrans(b"\a\b\x1a\x1b", b"    ")
_MOST_BYTES = 16 * 2**20
_MAX_DEPTH = 100


class NotText(BadInput):
    """A file holds binary data."""


@checked
def read_text(path: Path, limit: int = _MOST_BYTES) -> str:
    """A small file's text, with `\\n` for every line ending. If it is not Unicode, a warning is logged."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > limit:
        raise BadInput(f"{path} is over the limit of {limit:,} bytes; check that it is the file you meant")
    stream = io.BytesIO(data)
    encoding = require_text(stream, detect_encoding(stream), path)
    text = "".join(decode(stream, encoding, path))
    if encoding.lower() not in _UNICODE:
        logger.warning(
            "%s is not UTF-8, so it was read as %s; if that is wrong, save it as UTF-8", path, encoding
        )
    return text


@checked
def read_json(path: Path, limit: int = _MOST_BYTES) -> Any:
    """A small JSON file's value."""
    return parse_json(read_text(path, limit), path)


def parse_json(text: str, path: Path | str, depth: int = _MAX_DEPTH, first_line: int = 1) -> Any:
    """Parse JSON that has no repeated key and at most `depth` levels. Errors name `path`."""
    if not text.strip():
        raise BadInput(f"{path} is empty; it should hold JSON")
    too_deep = BadInput(f"{path}: nested more than {depth} levels deep; flatten it")
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {first_line + error.lineno - 1}: {json_problem(error)}") from None
    except RecursionError:
        raise too_deep from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except ValueError:
        raise BadInput(f"{path} holds a number with thousands of digits; shorten it") from None
    if _is_deeper(value, depth):
        raise too_deep
    return value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise BadInput(f"the key {key[:80]!r} appears twice; keep one")
        table[key] = value
    return table


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)


def json_problem(error: json.JSONDecodeError) -> str:
    """Describe a syntax error, with the fix for the usual mistakes in hand-written JSON."""
    before, after = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        cause = "JSON has no comments; remove it"
    elif re.match(r",\s*[]}]", before + after) or re.match(r",\s*[]}]", after):
        cause = "remove the comma after the last item"
    elif after.startswith("```"):
        cause = "remove the Markdown fence"
    elif after.startswith(tuple("'\u2018\u2019\u201c\u201d")):
        cause = 'use plain double quotes (")'
    else:
        cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
    return f"not valid JSON at column {error.colno}: {cause}"


def expand_home(path: str | os.PathLike[str]) -> Path:
    """The path with a leading `~` or `~user` replaced by that home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise BadInput(f"{path}: there is no such home folder; write the path in full") from None


def unreadable(path: Path, error: OSError) -> BadInput:
    """The error for a file that the system would not open or read."""
    if isinstance(error, FileNotFoundError):
        return BadInput(f"{path} does not exist; check the path")
    if isinstance(error, IsADirectoryError):
        return BadInput(f"{path} is a folder; name a file in it")
    return BadInput(f"cannot read {path}: {error.strerror or error}")


def detect_encoding(file: io.BufferedIOBase) -> str | None:
    """The likeliest encoding of a seekable file, which is then rewound; None for binary data."""
    import chardet  # imported here, so that the model and the trainer need only PyTorch

    guesses = chardet.detect_all(
        _sample(file),
        ignore_threshold=True,
        include_encodings=_UNICODE + _CODE_PAGES + _EAST_ASIAN,
        empty_input_encoding="ascii",
    )
    file.seek(0)
    return max(guesses, key=lambda guess: guess["confidence"] * _PRIOR.get(guess["encoding"], 1))["encoding"]


def _sample(file: io.BufferedIOBase) -> bytes:
    """Excerpts around a file's first non-ASCII bytes, however far in they are, in bounded memory."""
    block = file.read(_BLOCK)
    # UTF-16 and binary formats are recognised by how they start.
    if b"\x00" in block[:_HEAD] or block.startswith(b"%PDF-"):
        return block[:_HEAD]
    excerpts, wanted = [], _EVIDENCE
    while block and wanted:
        matches = () if block.isascii() else _NON_ASCII.finditer(block)
        found = [match.start() for match in islice(matches, wanted)]
        # The next byte may be the second half of a character.
        starts = {position - position % _EXCERPT for at in found for position in (at, at + 1)}
        excerpts += [block[start : start + _EXCERPT] for start in sorted(starts)]
        wanted -= len(found)
        block = file.read(_BLOCK)
    return b"".join(excerpts).translate(_BLANK_TERMINAL_CODES)


def require_text(file: io.BufferedIOBase, encoding: str | None, path: Path) -> str:
    """Return `encoding`, or raise NotText if there is none or the start of the file has a NUL in it."""
    if encoding is None:
        raise NotText(f"{path} holds binary data, not text; save it as plain text in UTF-8")
    head = file.read(_HEAD).decode(encoding, errors="replace")
    file.seek(0)
    if "\x00" in head:
        line = head.count("\n", 0, head.index("\x00")) + 1
        raise NotText(f"{path}, line {line}: a NUL byte, as in binary data; if this is text, remove it")
    return encoding


def decode(
    file: io.BufferedIOBase, encoding: str, path: Path, fix: str = "save the file as UTF-8"
) -> Iterator[str]:
    """A file's text in blocks of bounded size, with `\\n` for every line ending and no byte-order marks."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, more = 1, True
    while more:
        more = bool(block := file.read(_BLOCK))
        _, state = decoder.getstate()
        try:
            text = decoder.decode(block, final=not more)
        except UnicodeDecodeError as error:
            decoder.setstate((b"", state))
            line += decoder.decode(error.object[: error.start], final=True).count("\n")
            byte, name = error.object[error.start], encoding.replace("utf", "UTF")
            raise BadInput(
                f"{path}, line {line}: byte 0x{byte:02X} is not valid {name}; mend that line, or {fix}"
            ) from None
        except UnicodeError as error:  # such as "utf-16" for a file without a byte-order mark
            raise BadInput(f"{path} is not valid {encoding} ({error}); {fix}") from None
        line += text.count("\n")
        # Files that were concatenated have byte-order marks in the middle too.
        yield text.replace("\ufeff", "")
