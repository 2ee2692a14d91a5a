"""llama.cpp gives a text the same tokens as the tokenizer that was exported."""

import json
import random
from pathlib import Path

import llama_cpp
import pytest
from shapes import uniform
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import nas
from nas.data.tokenizer import byte_tokenizer_json, train_bpe
from nas.export import write_model
from nas.export.gguf_tokenizer import SPLITS, splitter

PIECES = [
    "It's",
    "I'LL",
    "camelCase",
    "HTTPServer",
    " ",
    "  ",
    "\n",
    "\t",
    "12345",
    "7",
    "/",
    "!\n",
    "(a.b)",
    ",",
]
PIECES += [" the", " cat", "naïve", "日本語", "🙂", "$3.50", "\r\n"]


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(count)]


def byte_level(pre_tokenizer, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(texts(0, 2000), trainer)
    return tokenizer


def sentencepiece(prefix):
    """As Llama 2's and Gemma's are: spaces are a letter, and unknown characters become bytes."""
    trained = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=300, show_progress=False)
    trained.train_from_iterator([text.replace(" ", "▁").replace("🙂", "") for text in texts(0, 500)], trainer)
    model = json.loads(trained.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab, merges = {token: id for id, token in enumerate(tokens)}, list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    spaces = normalizers.Replace(" ", "▁")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces]) if prefix else spaces
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def exported(tokenizer, path, **options):
    shape = uniform(1, vocab=tokenizer.get_vocab_size() + 5)
    done = write_model(
        shape, path / "model.gguf", tokenizer_json=tokenizer.to_str(), format="gguf", **options
    )
    return llama_cpp.Llama(str(done.file), vocab_only=True, verbose=False), done.notes


def assert_same_tokens(tokenizer, model):
    for text in texts(1, 300):
        assert model.tokenize(text.encode(), special=True) == tokenizer.encode(text).ids, text


@pytest.mark.parametrize("name", [*SPLITS, "dbrx"])
def test_each_way_of_splitting_words_is_recognised(name, tmp_path):
    whole_words = name in ("llama-bpe", "tekken")
    tokenizer = byte_level(splitter("llama-bpe" if name == "dbrx" else name), ignore_merges=whole_words)
    model, _ = exported(tokenizer, tmp_path)
    assert model.metadata["tokenizer.ggml.pre"] == name
    assert_same_tokens(tokenizer, model)


def test_smollms_own_form_is_recognised_with_its_special_tokens(tmp_path):
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer = byte_level(
        pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    )
    tokenizer.add_tokens(["<tool>"])
    model, _ = exported(tokenizer, tmp_path, special_tokens={"bos_token": "<s>", "eos_token": "</s>"})
    assert (model.metadata["tokenizer.ggml.pre"], model.token_bos(), model.token_eos()) == ("smollm", 0, 1)
    assert model.tokenize(b"<s>a<tool></s>", special=True) == tokenizer.encode("<s>a<tool></s>").ids


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_tokenizer(prefix, tmp_path):
    tokenizer = sentencepiece(prefix)
    model, _ = exported(tokenizer, tmp_path)
    assert (model.token_bos(), model.token_eos()) == (1, 2)
    assert_same_tokens(tokenizer, model)


@pytest.mark.parametrize("kind", ["bytes", "bpe"])
def test_a_searchs_own_tokenizer_ends_only_at_the_zero_byte(kind, here):
    Path("text").write_text("".join(texts(0, 2000)))
    tokenizer = Tokenizer.from_str(byte_tokenizer_json()) if kind == "bytes" else train_bpe(Path("text"), 400)
    model, _ = exported(tokenizer, here)
    assert [model.token_eos()] == tokenizer.encode("\0").ids
    assert_same_tokens(tokenizer, model)
    write_model(uniform(2, 32, vocab=400), here / "onnx", tokenizer_json=tokenizer.to_str(), format="onnx")
    end = json.loads((here / "onnx/genai_config.json").read_text())["model"]["eos_token_id"]
    assert tokenizer.decode([end]) == "\0"


def test_an_unknown_split_is_noted_and_another_kind_of_tokenizer_is_refused(tmp_path):
    _, notes = exported(byte_level(pre_tokenizers.ByteLevel(use_regex=False)), tmp_path)
    assert any("give some texts other tokens" in note for note in notes)
    with pytest.raises(nas.BadInput, match=r"WordPiece .* choose another with --tokenizer"):
        exported(Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1})), tmp_path / "other")


def test_a_normaliser_is_noted_and_a_fallback_without_byte_tokens_is_refused(tmp_path):
    tokenizer = byte_level(splitter("qwen2"))
    tokenizer.normalizer = normalizers.NFC()
    assert any("does not normalise" in note for note in exported(tokenizer, tmp_path / "a")[1])
    assert not any("does not normalise" in note for note in exported(sentencepiece(True), tmp_path / "b")[1])
    with pytest.raises(nas.BadInput, match="a token for every byte"):
        exported(Tokenizer(models.BPE({"a": 0, "b": 1}, [], byte_fallback=True)), tmp_path / "c")
