import numpy as np
import pytest
from corpora import prose, save
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from nas.data import prepare
from nas.errors import BadInput

GPT2 = "openai-community/gpt2"


@pytest.fixture
def text(tmp_path):
    return save(tmp_path / "a.txt", prose(100_000) + "def f():\n\n    return  '天😀'\t\n" + prose(9000, 1))


def assert_encodes(corpus, text):
    """The corpus is what its tokenizer makes of each side in one piece."""
    tokenizer, plain = Tokenizer.from_str(corpus.tokenizer_json()), prepare(text)
    for ids, side in ((corpus.train, plain.train), (corpus.validation, plain.validation)):
        assert ids.tolist() == tokenizer.encode(side.tobytes().decode()).ids
        assert tokenizer.decode(ids.tolist()).encode() == side.tobytes()
    assert corpus.bytes_per_token == plain.validation_tokens / corpus.validation_tokens
    assert corpus.vocab == tokenizer.get_vocab_size()


def test_the_byte_tokenizer_gives_bytes(text):
    corpus = prepare(text)
    assert_encodes(corpus, text)
    sample = "".join(
        map(chr, [*range(0x800), *range(0xE000, 0x110000, 0x1000), *range(0x800, 0xD800, 0x800)])
    )
    assert Tokenizer.from_str(corpus.tokenizer_json()).encode(sample).ids == list(sample.encode())
    assert corpus.vocab == 256


def test_bpe_keeps_the_text_and_is_the_same_every_time(text, tmp_path):
    corpus = prepare(text, "bpe:400")
    assert_encodes(corpus, text)
    assert (corpus.vocab, corpus.notes) == (400, ())
    assert corpus.bytes_per_token > 2
    again = prepare(save(tmp_path / "b.txt", text.read_bytes()), "bpe:400")
    assert again.fingerprint == corpus.fingerprint != prepare(text, "bpe:401").fingerprint


def test_bpe_never_sees_validation_text(tmp_path):
    text = prose(50_000)
    held_out = prepare(save(tmp_path / "a.txt", text)).validation.tobytes().decode()
    for line in held_out.splitlines():
        text = text.replace(line, line.replace("ka", "QZ"))
    corpus = prepare(save(tmp_path / "b.txt", text), "bpe:100k")
    tokenizer = Tokenizer.from_str(corpus.tokenizer_json())
    assert tokenizer.decode(corpus.validation.tolist()).count("QZ") > 20
    assert not any("QZ" in token for token in tokenizer.get_vocab())
    assert f"only {corpus.vocab:,} of the 100,000" in corpus.notes[0]


def test_a_saved_tokenizer_neither_truncates_nor_pads_nor_drops_merges(text, tmp_path):
    trained = prepare(text, "bpe:400")
    tokenizer = Tokenizer.from_str(trained.tokenizer_json())
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=10_000)
    tokenizer.model.dropout = 0.5
    file = save(tmp_path / "model" / "tokenizer.json", tokenizer.to_str().encode("utf-16"))
    assert prepare(text, str(file)).fingerprint == trained.fingerprint
    assert prepare(text, str(file.parent)).fingerprint == trained.fingerprint
    save(file, prepare(text, "bpe:300").tokenizer_json())
    assert prepare(text, str(file)).vocab == 300


def test_token_ids_take_their_vocabulary_from_the_tokenizer_beside_them(text, tmp_path):
    trained = prepare(text, "bpe:400")
    file = save(tmp_path / "ids" / "tokenizer.json", trained.tokenizer_json())
    np.save(tmp_path / "ids" / "a.npy", trained.train)
    corpus = prepare(tmp_path / "ids", str(file))
    assert (corpus.vocab, corpus.tokenizer_json()) == (400, trained.tokenizer_json())
    assert corpus.train_tokens + corpus.validation_tokens == trained.train_tokens
    assert corpus.bytes_per_token == pytest.approx(trained.bytes_per_token, rel=0.05)


def test_tokenizers_that_lose_text(text, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "ka": 1, "lo": 70_000}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.normalizer = normalizers.Lowercase()
    corpus = prepare(text, str(save(tmp_path / "words.json", tokenizer.to_str())))
    assert (corpus.vocab, corpus.train.max()) == (70_001, 70_000)
    assert "does not keep the text" in corpus.notes[0]
    tokenizer.model = models.WordLevel({"ka": 0, "lo": 1})
    with pytest.raises(BadInput, match="cannot encode"):
        prepare(text, str(save(tmp_path / "strict.json", tokenizer.to_str())))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("byte", "unknown tokenizer 'byte'; use bytes, bpe:SIZE"),
        ("bpe", "unknown tokenizer"),
        ("", "unknown tokenizer"),
        ("bpe:many", "cannot read 'many'"),
        ("bpe:256", "from 257 to"),
        ("ids:1B", "from 2 to"),
        ("{}/absent.json", "absent.json does not exist"),
        ("{}/a.txt", "a.txt is not a tokenizer.json"),
        ("nobody/nothing", "cannot fetch tokenizer.json for 'nobody/nothing'"),
    ],
)
def test_bad_tokenizers(text, monkeypatch, name, message):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BadInput, match=message):
        prepare(text, name.format(text.parent))


def test_a_hugging_face_name(text):
    try:
        get_hf_file_metadata(hf_hub_url(GPT2, "tokenizer.json"), timeout=3)
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {type(error).__name__}")
    corpus = prepare(text, GPT2)
    assert_encodes(corpus, text)
    assert corpus.vocab == 50257
