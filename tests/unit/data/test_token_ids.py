import pickle
import random
import struct

import numpy as np
import pytest
from corpora import lfs_pointer, packed, prose, save

from nas.data import prepare
from nas.errors import BadInput

IDS = np.random.default_rng(0).integers(100, size=12_000)
WIDE = np.random.default_rng(0).integers(128_256, size=12_000)


def raw(dtype, ids=IDS):
    return ids.astype(dtype).tobytes()


def index(code, width, count=12_000, documents=True):
    """Megatron's index of three sequences in one document."""
    lengths = np.array([5, 100, count - 105])
    offsets = width * (np.cumsum(lengths) - lengths)
    head = b"MMIDIDX\x00\x00" + struct.pack("<QBQ", 1, code, 3)
    body = raw("<i4", lengths) + raw("<i8", offsets)
    return head + struct.pack("<Q", 2) + body + struct.pack("<2q", 0, 3) if documents else head + body


def llmc(magic, version, count=12_000):
    return struct.pack("<3i", magic, version, count).ljust(1024, b"\x00")


def folder(root, files):
    for name, content in files.items():
        save(root / "shards" / name, content)
    return root / "shards"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("ids") / "a.npy"
    np.save(path, IDS)
    return prepare(path, "ids:100").fingerprint


CODES = [(1, "u1"), (2, "i1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2"), (9, "<u4"), (10, "<u8")]
CODES += [(code, dtype) for code in (6, 7) for dtype in ("<f4", "<f8")]
FORMS = {
    **{
        f"megatron-{code}-{dtype}": {"a.bin": raw(dtype), "a.idx": index(code, np.dtype(dtype).itemsize)}
        for code, dtype in CODES
    },
    "no-documents": {"a.bin": raw("<i4"), "a.idx": index(4, 4, documents=False)},
    "lazy": {"a.bin": raw("<i4"), "a.idx": b"TNTIDX\x00\x00" + struct.pack("<5Q", 1, 4, 4, 1, 1)},
    "compressed": {"a.bin.zst": packed(raw("<i4"), "zstd"), "a.idx.zst": packed(index(4, 4), "zstd")},
    "sample-order": {
        "a.bin": raw("<u2"),
        "a.idx": index(8, 2),
        "a_train_indexmap_10ns_2048sl_1234s_shuffle_idx.npy": bytes(50_000),
        "cache/0f3a-GPTDataset-train-sample_index.npy": bytes(50_000),
    },
    "gpt-2": {"a.bin": llmc(20240520, 1) + raw("<u2")},
    "llama-3": {"train.bin": llmc(20240801, 7) + raw("<u4")},
    "two-shards": {
        f"{n}.bin": llmc(20240520, 1, 6000) + raw("<u2", half) for n, half in enumerate(np.split(IDS, 2))
    },
    "litgpt": {"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, 12_000) + raw("<u2")},
    "nanogpt": {
        "train.bin": raw("<u2", IDS[:11_000]),
        "val.bin": raw("<u2", IDS[11_000:]),
        "input.txt": prose(60_000),
        "meta.pkl": pickle.dumps({"vocab_size": 100}),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_shards_are_read_without_a_dtype(tmp_path, expected, form):
    assert prepare(folder(tmp_path, FORMS[form]), "ids:100").fingerprint == expected


@pytest.mark.parametrize("name", ["", "web.v1.bin", "web.v1.idx", "web.v1", "web*", "*.idx"])
def test_any_name_for_a_megatron_shard(tmp_path, name):
    shards = folder(tmp_path, {"web.v1.bin": raw("<i4", WIDE), "web.v1.idx": index(4, 4)})
    corpus = prepare(shards / name, "ids:128256")
    assert (corpus.train_tokens + corpus.validation_tokens, corpus.notes) == (12_000, ())
    assert np.array_equal(corpus.train[:100], WIDE[:100])


def test_a_dtype_that_reads_the_same_ids_is_accepted(tmp_path, expected):
    shards = folder(tmp_path, FORMS["megatron-4-<i4"])
    same, unsigned = (prepare(shards, "ids:100", dtype=dtype) for dtype in ("int32", "uint32"))
    assert same.fingerprint == unsigned.fingerprint == expected
    assert unsigned.notes == ("Read as int32, as the file says, though dtype is uint32: a.bin.",)


def test_a_changed_index_is_noticed(tmp_path):
    shard = folder(tmp_path, FORMS["megatron-4-<i4"]) / "a.bin"
    prepare(shard, "ids:100")
    save(shard.with_suffix(".idx"), index(8, 2))
    with pytest.raises(BadInput, match="copy both again"):
        prepare(shard, "ids:100")


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_meta_pkl_is_compared_but_never_run(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    meta = pickle.dumps({"vocab_size": 100, "itos": Trap()}, protocol)
    corpus = prepare(folder(tmp_path, {"train.bin": raw("<u2"), "meta.pkl": meta}) / "train.bin", "ids:50257")
    assert corpus.notes == (
        "Read as uint16, as nanoGPT writes them (if that is wrong, set data.dtype): train.bin.",
        "The tokenizer has 50,257 tokens, but meta.pkl says that the ids are of 100.",
    )
    assert not (tmp_path / "ran").exists()


REFUSED = {
    "holds int32, but dtype is uint16.*a.idx": (FORMS["megatron-4-<i4"], 128_256, "uint16"),
    "holds uint16, but dtype is uint32.*header": (FORMS["gpt-2"], 100, "uint32"),
    "holds uint16, but dtype is int16": (FORMS["gpt-2"], 50_257, "int16"),
    "dtype uint16 cannot hold the vocabulary of 128,256": ({"a.bin": raw("<u2")}, 128_256, "uint16"),
    "dtype int16 cannot hold": ({"a.bin": raw("<u2")}, 50_257, "int16"),
    "its header says uint16, which cannot hold": (FORMS["gpt-2"], 65_537, None),
    "every second id is 0": ({"train.bin": raw("<u4")}, 100, None),
    "id is 0, so its ids are wider": ({"a.bin": raw(">u4")}, 2**16, "uint16"),
    "every second id is at most 1": ({"a.bin": raw("<u4", WIDE)}, 2**16, "uint16"),
    "looks like text": ({"a.bin": prose(30_000).encode()[:25_000]}, 2**16, "uint16"),
    "set dtype, such as": ({"train.bin": raw("<u4", WIDE)}, 128_256, None),
    "47,996 bytes, but a.idx says 12,000 ids": ({"a.bin": raw("<i4")[4:], "a.idx": index(4, 4)}, 100, None),
    "unfinished Megatron index": ({"a.bin": raw("<i4"), "a.idx": index(4, 4)[:40]}, 100, "int32"),
    "unknown type 77": ({"a.bin": raw("<i4"), "a.idx": index(77, 4)}, 100, None),
    "not a Megatron index; set dtype": ({"a.bin": raw("<i4"), "a.idx": "0 5 105"}, 100, None),
    "a.idx is a Git LFS pointer": ({"a.bin": raw("<i4"), "a.idx": lfs_pointer(90)}, 100, "int32"),
    "id 0.5 is outside": ({"a.bin": raw("<f8", IDS * 0 + 0.5), "a.idx": index(6, 8)}, 100, None),
    "11,999 ids where its header says 12,000": ({"a.bin": llmc(20240520, 1) + raw("<u2")[2:]}, 100, None),
    "magic 20240522, version 1": ({"a.bin": llmc(20240522, 1) + raw("<u2")}, 2**16, "uint16"),
    "magic 20240520, version 2": ({"a.bin": llmc(20240520, 2) + raw("<u2")}, 2**16, "uint16"),
    "an archive": ({"model.bin": b"PK\x03\x04" + raw("<u2")}, 2**16, "uint16"),
    "Most of .*not token ids: b.pt": ({**FORMS["gpt-2"], "b.pt": bytes(100_000)}, 100, None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_ids_are_not_read_against_the_evidence(tmp_path, message):
    files, vocab, dtype = REFUSED[message]
    with pytest.raises(BadInput, match=message):
        prepare(folder(tmp_path, files), f"ids:{vocab}", dtype=dtype)


def test_a_damaged_header_gives_the_right_ids_or_a_message(tmp_path, expected):
    rng = random.Random(0)
    for n in range(60):
        form, name, size = rng.choice([("megatron-4-<i4", "a.idx", 60), ("gpt-2", "a.bin", 12)])
        content = bytearray(FORMS[form][name])
        content[rng.randrange(size)] = rng.randrange(256)
        try:
            corpus = prepare(folder(tmp_path / str(n), FORMS[form] | {name: bytes(content)}), "ids:100")
        except BadInput:
            continue
        assert corpus.fingerprint == expected
