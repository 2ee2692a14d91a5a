import codecs
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nas import text
from nas.errors import BadInput
from nas.text import read_json, read_text

SAMPLE = "name = \u201ccafé\u201d\n\nprice = 5 €\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
seeded = settings(derandomize=True, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "sample.txt"

    def write(data):
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return write


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_way_of_saving_reads_the_same(save, encoding, ending):
    assert read_text(save(SAMPLE.replace("\n", ending).encode(encoding))) == SAMPLE


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("sample", ["{}", "Привет, мир\n" * 50, "天地玄黄宇宙洪荒日月盈昃\n" * 50])
def test_utf16_without_a_mark_in_any_script(save, sample, encoding):
    assert read_text(save(sample.encode(encoding))) == sample


def test_an_accent_far_into_a_file_decides_its_encoding(save):
    sample = "plain line\n" * 200_000 + "café\n"
    assert read_text(save(sample.encode("cp1252"))) == sample


@seeded
@given(st.text("ab \né€😀"), st.sampled_from(["UTF-8", "UTF-16LE", "UTF-32BE"]), st.integers(1, 7))
def test_blocks_may_end_anywhere(sample, encoding, block):
    file = io.BytesIO(sample.replace("\n", "\r\n").encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK", block)
        assert "".join(text.decode(file, encoding, Path("sample"))) == sample


@seeded
@given(st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, b'{"a":']), st.binary())
def test_any_bytes_are_read_or_refused_by_name(save, start, data):
    for read in (read_text, read_json):
        try:
            read(save(start + data))
        except BadInput as error:
            assert "sample.txt" in str(error)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR", "binary data"),
        (b"plain text\n" * 9 + b"\x00", "line 10: a NUL byte"),
        (b"%PDF-1.4\n1 0 obj\n", "binary data"),
        ("é\né\né".encode() + b"\xff\n", "line 3: byte 0xFF is not valid UTF-8"),
        (b"caf\xe9\n\x81\n", "line 2: byte 0x81 is not valid Windows-1252"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: .* not valid UTF-16LE"),
        ("Привет всем, добрый день".encode("cp1251"), "save it as UTF-8"),
    ],
)
def test_undecodable_files_name_the_line_and_cause(save, data, message):
    with pytest.raises(BadInput, match=f"sample.txt.*{message}"):
        read_text(save(data))


def test_files_that_cannot_be_read(save, tmp_path):
    with pytest.raises(BadInput, match="absent does not exist"):
        read_text(tmp_path / "absent")
    with pytest.raises(BadInput, match="is a folder"):
        read_text(tmp_path)
    with pytest.raises(BadInput, match="over the limit of 4 bytes"):
        read_text(save("12345"), limit=4)
    assert read_text(save("1234"), limit=4) == "1234"


words = st.text('a"\\[]{}:, é', max_size=4)
values = st.recursive(words | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(words, inner))


@seeded
@given(values)
def test_json_comes_back_whatever_its_strings_hold(save, value):
    assert read_json(save(json.dumps(value, indent=1).encode("utf-16"))) == value


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "is empty"),
        ('{"a": {"b": 1},\n"b": 2,\n"\\u0061" : 3}', "line 3: the key 'a' appears twice"),
        ('{"a": 1,\n}', "line [12]: .*remove the comma"),
        ('{\n// why\n"a": 1}', "line 2: .*no comments"),
        ("```json\n{}\n```", "line 1: .*Markdown fence"),
        ("{'a': 1}", "line 1: .*double quotes"),
        ('{"a": 1\n"b": 2}', "line 2: .*expecting ','"),
        ("[" * 100_000, "nested more than 100 levels"),
        ("1" * 10_000, "thousands of digits"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_names_the_line_and_cause(save, data, message):
    with pytest.raises(BadInput, match=f"sample.txt.*{message}"):
        read_json(save(data))
