import gzip
import io
import json
import lzma
import os

import numpy as np
import pyarrow
import pytest
from corpora import packed, prose, save
from pyarrow import parquet

from nas.data import prepare
from nas.errors import BadInput

DOCUMENTS = [prose(3000, seed) for seed in range(8)]
TEXT = "\n".join(DOCUMENTS)
LINES = "".join(
    json.dumps({"id": n, "body": body}, ensure_ascii=False) + "\n" for n, body in enumerate(DOCUMENTS)
)
IDS = np.random.default_rng(0).integers(1000, size=30_000)
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x04\x00\x00\x00size"


def table(**columns):
    file = io.BytesIO()
    parquet.write_table(pyarrow.table(columns), file, row_group_size=3)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def by_name(value):
    return value[:24] if isinstance(value, str) and value.isprintable() else ""


@pytest.fixture
def expected(tmp_path_factory):
    return prepare(save(tmp_path_factory.mktemp("plain") / "plain.txt", TEXT)).fingerprint


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mark.txt", TEXT.encode("utf-8-sig")),
        ("notepad.txt", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("unmarked.txt", TEXT.encode("utf-16-be")),
        ("western.txt", TEXT.encode("cp1252")),
        ("blank-ends", f"\n\n{TEXT}\n\n\n"),
        ("packed.txt.gz", gzip.compress(TEXT.encode("utf-16"))),
        ("a.jsonl", LINES),
        ("a.jsonl.zst", packed(LINES, "zstd")),
        ("frames.jsonl.zstd", packed(LINES[:999], "zstd") + packed(LINES[999:], "zstd")),
        ("pzstd.jsonl.zst", SKIPPABLE_FRAME + packed(LINES, "zstd") + SKIPPABLE_FRAME),
        ("no-ending", packed(TEXT, "zstd")),
        ("a.txt.bz2", packed(TEXT[:999], "bz2") + packed(TEXT[999:], "bz2")),
        ("a.json.xz", lzma.compress(LINES.encode())),
        ("a.txt.lz4", packed(TEXT, "lz4")),
        ("a.parquet.zst", packed(table(body=DOCUMENTS), "zstd")),
        ("A.JSONL", LINES.replace("\n", "\r\n \r\n").encode("utf-16")),
        ("crlf-inside.ndjson", LINES.replace("\\n", "\\r\\n").rstrip()),
        ("a.json.gz", gzip.compress(LINES.encode())),
        ("a.parquet", table(id=range(8), body=DOCUMENTS)),
        ("categories.parquet", table(body=pyarrow.array(DOCUMENTS).dictionary_encode())),
        ("a.parquet.gz", gzip.compress(table(body=DOCUMENTS))),
    ],
    ids=by_name,
)
def test_the_same_text_gives_the_same_corpus_in_any_form(tmp_path, expected, name, content):
    field = "body" if "json" in name.lower() or "parquet" in name else "text"
    assert prepare(save(tmp_path / name, content), field=field).fingerprint == expected


def test_a_folder_is_read_in_order_without_its_clutter(tmp_path, expected):
    root = tmp_path / "corpus"
    for n, document in enumerate(DOCUMENTS[:6]):
        save(root / f"part{n // 2}" / f"{n}.txt", document.encode("cp1252" if n == 3 else "utf-8"))
    save(root / "x.json", json.dumps({"text": DOCUMENTS[6]}) + '\n{"text": null}')
    save(root / "y.parquet", table(text=DOCUMENTS[7:]))
    save(root / "empty.txt", "")
    save(root / ".git" / "HEAD", "ref: refs/heads/main")
    save(root / "model.bin", np.random.default_rng(0).bytes(10_000))
    (root / "part0" / "circle").symlink_to(root)
    (root / "gone").symlink_to(root / "nowhere")
    os.mkfifo(root / "pipe")
    corpus = prepare(root)
    assert corpus.fingerprint == expected
    assert set(corpus.notes) == {
        "Skipped, as broken links or special files: gone, pipe.",
        "Skipped, as not text: model.bin.",
        "Not UTF-8, so read as Windows-1252 (if that is wrong, set data.encoding): 3.txt.",
        "Skipped the records whose 'text' is null in: x.json.",
    }


SENTENCES = {
    "Windows-1250": "Zażółć gęślą jaźń, bo wieczorem pójdę nad rzekę łowić ryby",
    "Windows-1251": "Вечером пойдём ловить рыбу",
    "CP932": "夕方になったら川へ魚を釣りに行きます",
    "GB18030": "傍晚我们去河边钓鱼然后回家吃饭",
}


def with_sentence(sentence):
    return TEXT.replace("é", "e").replace(".\n", f". {sentence}\n")


@pytest.mark.parametrize(("encoding", "sentence"), SENTENCES.items(), ids=SENTENCES)
def test_a_code_page_is_detected_and_named_or_else_given(tmp_path, encoding, sentence):
    original = prepare(save(tmp_path / "utf8.txt", with_sentence(sentence)))
    path = save(tmp_path / "a.txt", with_sentence(sentence).encode(encoding))
    detected, given = prepare(path), prepare(path, encoding=encoding)
    assert detected.fingerprint == given.fingerprint == original.fingerprint
    assert detected.notes == (
        f"Not UTF-8, so read as {encoding} (if that is wrong, set data.encoding): a.txt.",
    )
    assert given.notes == original.notes == ()


def test_a_given_encoding_overrides_detection(tmp_path):
    path = save(tmp_path / "a.txt", TEXT.encode("cp1252"))
    assert "tй".encode() in prepare(path, encoding="cp1251").train.tobytes()
    unmarked = save(tmp_path / "b.txt", TEXT.encode("utf-32-le"))
    assert prepare(unmarked, encoding="utf-32-le").fingerprint == prepare(path).fingerprint


def test_a_folder_with_a_given_encoding_notes_the_files_that_do_not_fit(tmp_path):
    files = {
        "a.txt": TEXT.encode("cp1250"),
        "b.txt": "plain",
        "c.md": "café",
        "d.pdf": b"%PDF-1.4\n%\xe2\xe3\n",
    }
    for name, content in files.items():
        save(tmp_path / "corpus" / name, content)
    assert prepare(tmp_path / "corpus", encoding="cp1250").notes == (
        "Valid UTF-8, but read as cp1250 because of data.encoding: c.md.",
        "Skipped, as not text: d.pdf.",
    )


@pytest.mark.parametrize(
    ("name", "content", "encoding", "message"),
    [
        ("a.txt", TEXT, "polish", "unknown encoding 'polish'"),
        ("a.txt", TEXT, "base64", "unknown encoding 'base64'"),
        ("a.txt", TEXT.encode("cp1250"), "utf-8", "line 1: byte 0xE9 is not valid UTF-8.*data.encoding"),
        ("a.txt", TEXT.encode("utf-16"), "cp1250", "line 1: a NUL byte.*data.encoding"),
        ("a.txt", TEXT.encode("cp1250"), "utf-16", "a.txt.* not valid (utf|UTF)-16.*data.encoding"),
        ("a.parquet", table(text=DOCUMENTS), "cp1250", "encoding is for text"),
    ],
    ids=by_name,
)
def test_an_unknown_or_wrong_encoding_is_refused(tmp_path, name, content, encoding, message):
    with pytest.raises(BadInput, match=message):
        prepare(save(tmp_path / name, content), encoding=encoding)


def test_json_that_holds_no_records_is_text_in_a_folder(tmp_path):
    save(tmp_path / "code" / "main.py", TEXT)
    save(tmp_path / "code" / "package.json", '{\n  "name": "example"\n}')
    corpus = prepare(tmp_path / "code")
    assert b'{\n  "name": "example"\n}' in corpus.train.tobytes()
    assert corpus.notes == ("Read as plain text, markup and all: package.json.",)


def test_half_an_emoji_is_replaced(tmp_path):
    corpus = prepare(save(tmp_path / "a.jsonl", '{"body": "cut \\ud83d"}\n' + LINES), field="body")
    assert corpus.train.tobytes().decode().startswith("cut \ufffd\n\n")
    assert "surrogate" in corpus.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("small.txt", "tiny", "6 bytes of text, and a corpus needs at least 10,000"),
        ("empty.txt", "", "0 bytes of text"),
        ("same.txt", "over and over\n" * 5000, "repeats itself"),
        ("photo.jpg", b"\xff\xd8\xff\xe0\x00\x10JFIF\x00", "holds binary data"),
        ("cut.txt.gz", gzip.compress(TEXT.encode())[:-500], "unfinished gzip"),
        ("cut.txt.zst", packed(TEXT, "zstd")[:-1], "unfinished zstd"),
        ("cut-frame.txt.zst", (packed(TEXT, "zstd") * 2)[:-500], "unfinished zstd"),
        ("cut.txt.bz2", packed(TEXT, "bz2")[:-500], "unfinished bz2"),
        ("cut.txt.xz", lzma.compress(TEXT.encode())[:-500], "unfinished xz"),
        ("long.txt.zst", b"\x28\xb5\x2f\xfd\x00\xa8\x09\x00\x00a", "zstd -d --long=31"),
        ("bad.txt", TEXT.encode() + b"\xe9\n", f"line {len(TEXT.splitlines()) + 1}: byte 0xE9"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"Text": "b"}', "line 2: unknown field 'text'; did you mean 'Text'"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: 'text' holds list"),
        ("a.jsonl", '{"a":' * 100_000, "line 1: too deeply nested"),
        ("a.jsonl", '{"text": "' + "a" * 2**24, "line 1 is over the limit"),
        ("a.json", '[{"text": "a"}]', "line 1: a JSON array"),
        ("a.jsonl", '"a"', "line 1: not a JSON object"),
        ("a.parquet", table(body=["a"], id=[1]), "unknown field 'text'; choose from body, id"),
        ("a.parquet", table(text=[None, 1]), "row 2: 'text' holds int"),
        ("a.parquet", table(text=DOCUMENTS)[:-9], "cannot be read as Parquet"),
    ],
    ids=by_name,
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        prepare(save(tmp_path / name, content))


def test_paths_that_hold_no_corpus(tmp_path):
    with pytest.raises(BadInput, match="absent does not exist"):
        prepare(tmp_path / "absent")
    with pytest.raises(BadInput, match=r"at least 10,000.*Skipped, as not text: a\.png"):
        prepare(save(tmp_path / "images" / "a.png", bytes(50_000)).parent)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BadInput, match="is a pipe"):
        prepare(tmp_path / "pipe")


@pytest.mark.parametrize("setting", [{"field": "body"}, {"dtype": "uint16"}, {"tokenizer": "ids:100"}])
def test_settings_that_would_do_nothing_are_refused(tmp_path, setting):
    with pytest.raises(BadInput, match=f"^{next(iter(setting))} .*a.txt has no "):
        prepare(save(tmp_path / "a.txt", TEXT), **setting)


def test_token_ids_are_the_same_in_any_form(tmp_path):
    corpus = prepare(save(tmp_path / "a.bin", IDS.astype("<u2").tobytes()), "ids:1000", dtype="uint16")
    assert (corpus.vocab, corpus.bytes_per_token, corpus.tokenizer_json()) == (1000, None, None)
    assert np.array_equal(np.sort(np.r_[corpus.train, corpus.validation]), np.sort(IDS))
    assert np.array_equal(corpus.train[:1000], IDS[:1000])
    for n, shard in enumerate(np.split(IDS, 3)):
        save(tmp_path / "shards" / f"{n}.npy", npy(shard))
    save(tmp_path / "shards" / "README.md", TEXT)
    others = [
        prepare(
            save(tmp_path / "b.bin.gz", gzip.compress(IDS.astype("<i4").tobytes())), "ids:1k", dtype="int32"
        ),
        prepare(save(tmp_path / "rows.npy", npy(IDS.astype(">u4").reshape(-1, 100))), "ids:1000"),
        prepare(tmp_path / "shards", "ids:1000"),
    ]
    assert {other.fingerprint for other in others} == {corpus.fingerprint}
    assert others[-1].notes == ("Skipped, as not token ids: README.md.",)


@pytest.mark.parametrize(
    ("name", "content", "tokenizer", "dtype", "message"),
    [
        ("a.npy", npy(IDS), "bytes", None, "set tokenizer to the one that made them"),
        ("a.npy", npy(IDS), "bpe:1000", None, "set tokenizer to the one that made them"),
        ("a.npy", npy(np.array([1, 2, 9])), "ids:9", None, "token 3: id 9 is outside the vocabulary of 9"),
        ("a.npy", npy(np.array([1, -100])), "ids:9", None, "token 2: id -100"),
        ("a.npy", npy(IDS / 2), "ids:1000", None, "float64 values"),
        ("a.npy", npy(np.array([[1], [2, 3]], object)), "ids:1000", None, "object values"),
        ("a.npy", npy(IDS.reshape(100, -1).T), "ids:1000", None, "column by column"),
        ("a.npy", npy(IDS)[:-80], "ids:1000", None, "29,990 ids where its header says 30,000"),
        ("a.npy", npy(IDS), "ids:1000", "uint16", "holds int64, but dtype is uint16"),
        ("a.npy", npy(IDS[:50]), "ids:1000", None, "has 50 tokens"),
        ("a.npy", "words", "ids:1000", None, "not a NumPy array"),
        ("a.bin", IDS.tobytes(), "ids:1000", None, "set dtype"),
        ("a.bin", IDS.astype("<u4").tobytes(), "ids:1000", "uint16", "wider than uint16"),
        ("a.bin", b"abc", "ids:1000", "uint16", "ends in the middle"),
    ],
    ids=by_name,
)
def test_token_ids_are_never_guessed_at(tmp_path, name, content, tokenizer, dtype, message):
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        prepare(save(tmp_path / name, content), tokenizer, dtype=dtype)
