"""Decoding files as people save them: byte-order marks, CRLF, UTF-16 and Windows-1252."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nas.errors import BadInput

__all__ = ["read_json", "read_text"]

FALLBACK = "Windows-1252"
_BLOCK = 2**20
_SAMPLE = 2**13
_MAX_DEPTH = 100

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32LE"),
    (codecs.BOM_UTF32_BE, "UTF-32BE"),
    (codecs.BOM_UTF16_LE, "UTF-16LE"),
    (codecs.BOM_UTF16_BE, "UTF-16BE"),
    (codecs.BOM_UTF8, "UTF-8"),
)
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_FOREIGN_WORD = re.compile(rb"[\x80-\xff]{4,}")
_JSON_TOKEN = re.compile(r"""[][{}]|"(?:[^"\\]++|\\.)*+(?:"(?P<colon>\s*+:)?)?""")
_ASCII = bytes(range(128))


class NotText(BadInput):
    """A file holds binary data."""


def read_text(path: Path, limit: int = 16 * 2**20) -> str:
    """A small file's text, with `\\n` for every line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > limit:
        raise BadInput(f"{path} is over the limit of {limit:,} bytes; check that it is the file you meant")
    stream = io.BytesIO(data)
    return "".join(decode(stream, detect(stream, path), path))


def read_json(path: Path) -> Any:
    """A small JSON file's value."""
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path | str, depth: int = _MAX_DEPTH) -> Any:
    """A repeated key is refused: the parser would silently keep the last. Errors name `path`."""
    if not text.strip():
        raise BadInput(f"{path} is empty; it should hold JSON")
    try:
        _check_structure(text, path, depth)
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}: {json_problem(error)}") from None
    except BadInput:
        raise
    except ValueError:
        raise BadInput(f"{path} holds a number with thousands of digits; shorten it") from None


def json_problem(error: json.JSONDecodeError) -> str:
    """Why text is not JSON, with the cure for the usual slips of those who write it by hand."""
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


def unreadable(path: Path, error: OSError) -> BadInput:
    """The error for a file that the system would not open or read."""
    if isinstance(error, FileNotFoundError):
        return BadInput(f"{path} does not exist; check the path")
    if path.is_dir():
        return BadInput(f"{path} is a folder; name a file in it")
    return BadInput(f"cannot read {path}: {error.strerror or error}")


def detect(file: io.BufferedIOBase, path: Path) -> str:
    """The encoding of a seekable file, which is read to its end if need be, and then rewound."""
    head = file.read(_SAMPLE)
    file.seek(0)
    declared = next((name for mark, name in _MARKS if head.startswith(mark)), None) or _unmarked_utf16(head)
    sample = head.decode(declared or "latin-1", errors="replace")
    # A PDF can start with pages of ASCII.
    if len(_CONTROL.findall(sample)) > len(sample) / 50 or sample.startswith("%PDF-"):
        raise NotText(f"{path} holds binary data, not text; save it as plain text in UTF-8")
    if "\x00" in sample:
        line = sample.count("\n", 0, sample.index("\x00")) + 1
        raise NotText(f"{path}, line {line}: a NUL byte, as in binary data; if this is text, remove it")
    return declared or ("UTF-8" if _is_utf8(file, path) else FALLBACK)


def decode(file: io.BufferedIOBase, encoding: str, path: Path) -> Iterator[str]:
    """A file's text in blocks of bounded size, with `\\n` for every line ending and no byte-order marks."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, more = 1, True
    while more:
        more = bool(block := file.read(_BLOCK))
        try:
            text = decoder.decode(block, final=not more)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding).count("\n")
            raise BadInput(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not valid {encoding}; "
                "mend that line, or save the file as UTF-8"
            ) from None
        line += text.count("\n")
        # Files that were joined end to end have marks in the middle too.
        yield text.replace("\ufeff", "")


def _check_structure(text: str, path: Path | str, depth: int) -> None:
    open_keys: list[set[str]] = []
    for token in _JSON_TOKEN.finditer(text):
        problem = None
        if token[0] in "[{":
            open_keys.append(set())
            if len(open_keys) > depth:
                problem = f"nested more than {depth} levels deep; flatten it"
        elif token[0] in "]}":
            del open_keys[-1:]
        elif token["colon"] and open_keys:
            key = json.JSONDecoder().raw_decode(text, token.start())[0]
            if key in open_keys[-1]:
                problem = f"the key {key[:80]!r} appears twice; keep one"
            open_keys[-1].add(key)
        if problem:
            line = text.count("\n", 0, token.start()) + 1
            raise BadInput(f"{path}, line {line}: {problem}")


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces and line breaks put zeros in UTF-16's high bytes, and text has hardly any in its low bytes."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(4 * min(even, odd), len(head) / 100):
        return None
    name = "UTF-16LE" if odd > even else "UTF-16BE"
    return name if len(head) < 200 or re.search("[ \r\n]", head.decode(name, errors="replace")) else None


def _is_utf8(file: io.BufferedIOBase, path: Path) -> bool:
    """Whether most bytes beyond ASCII form UTF-8. A damaged file counts, so that `decode` names the line."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    high = valid = in_words = 0
    while block := file.read(_BLOCK):
        kept = len(decoder.decode(block).encode().translate(None, _ASCII))
        found = len(block.translate(None, _ASCII))
        if found - kept > 3:
            in_words += sum(map(len, _FOREIGN_WORD.findall(block)))
        high, valid = high + found, valid + kept
    file.seek(0)
    if 2 * valid >= high:
        return True
    # Western languages have an accent here and there. Whole words of such bytes are another script.
    if 2 * in_words > high:
        raise BadInput(f"{path} is not in UTF-8, UTF-16 or {FALLBACK}; save it as UTF-8")
    return False
