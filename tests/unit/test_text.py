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
@pytest.mark.parametrize("sample", ["a = 1", "Привет, мир\n" * 50, "天地玄黄宇宙洪荒日月盈昃\n" * 50])
def test_utf16_without_a_mark_in_any_script(save, sample, encoding):
    assert read_text(save(sample.encode(encoding))) == sample


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_into_a_file_decides_its_encoding(save, encoding):
    sample = "plain line\n" * 200_000 + "café\n"
    assert read_text(save(sample.encode(encoding))) == sample


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *(
            (name, "Windows-1252")
            for name in [
                "café",
                "Läufe",
                "señor",
                "naïve",
                "à la",
                "größe",
                "Søren",
                "5 €",
                "it\u2019s",
                "£5",
            ]
        ),
        ("Zażółć gęślą jaźń", "Windows-1250"),
        ("Příliš žluťoučký kůň", "Windows-1250"),
        ("Привет всем, добрый день", "Windows-1251"),
        ("小さいモデル", "CP932"),
    ],
)
def test_a_code_page_is_read_with_a_warning_that_names_it(save, caplog, name, encoding):
    sample = f'name = "{name}"\nobjectives = ["loss", "latency"]\n'
    assert read_text(save(sample.encode(encoding))) == sample
    assert f"sample.txt is not UTF-8, so it was read as {encoding}" in caplog.text


@pytest.mark.parametrize(
    "sample",
    [
        "",
        "\x1b[31mred\x1b[0m\n" * 50,
        "# -*- coding: koi8-r -*-\n",
        '<meta charset="windows-1252">café',
        "a+b +AGE- ~{x~}",
        "plain line\n" * 1000 + "\x00" * 100 + "é",
    ],
    ids=range(6),
)
def test_utf8_is_not_mistaken_for_anything_else(save, caplog, sample):
    assert read_text(save(sample)) == sample
    assert not caplog.text


def test_a_coloured_log_in_a_code_page_is_text(save):
    sample = "\x1b[1mcafé\x1b[0m\n" * 50
    assert read_text(save(sample.encode("cp1252"))) == sample


@seeded
@given(st.lists(st.tuples(st.integers(0, 70), st.text("éż€я漢😀", max_size=90))), st.integers(1, 9))
def test_utf8_is_recognised_wherever_its_sample_is_cut(parts, excerpts):
    data = "".join("a" * gap + word for gap, word in parts).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_BLOCK", excerpts * text._EXCERPT)
        assert text.detect_encoding(io.BytesIO(data)) == ("ascii" if data.isascii() else "utf-8")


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
        (bytes(range(256)) * 9, "binary data"),
        ("café\n".encode() * 200 + b"\xff\n", "line 201: byte 0xFF is not valid UTF-8"),
        (b"caf\xe9\n" * 300 + b"\x81\n", "line 301: byte 0x81 is not valid Windows-1252"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: .* not valid UTF-16"),
        ("\ufeff".encode("utf-16-be") + b"\x00a\x00\n" * 300_000 + b"\xdc\x00", "line 300001: byte 0xDC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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
        ('{"a": {"b": 1},\n"b": 2,\n"\\u0061" : 3}', "the key 'a' appears twice"),
        ('{"a": 1,\n}', "line [12]: .*remove the comma"),
        ('{\n// why\n"a": 1}', "line 2: .*no comments"),
        ("```json\n{}\n```", "line 1: .*Markdown fence"),
        ("{'a': 1}", "line 1: .*double quotes"),
        ('{"a": 1\n"b": 2}', "line 2: .*expecting ','"),
        ('{"a":[' * 50 + "[]" + "]}" * 50, "nested more than 100 levels"),
        ("[" * 100_000, "nested more than 100 levels"),
        ("1" * 10_000, "thousands of digits"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_names_the_line_and_cause(save, data, message):
    with pytest.raises(BadInput, match=f"sample.txt.*{message}"):
        read_json(save(data))


def test_json_may_be_nested_up_to_the_limit():
    assert text.parse_json('{"a": [1]}', "body", depth=2) == {"a": [1]}
