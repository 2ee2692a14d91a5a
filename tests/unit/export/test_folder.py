"""What an export holds besides the model, and what it leaves behind when it fails."""

import errno
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from shapes import uniform, varying
from tokenizers import Tokenizer

from nas.data.tokenizer import byte_tokenizer_json
from nas.errors import BadInput, NasError
from nas.export import Card, Row, write_model
from nas.model import Decoder
from nas.shape import PRESETS, Layer, Shape, load_shape

TEXT = "Naïve  spaces , cafe\u0301\n漢字 <s>"


def export(folder, shape=None, **options):
    defaults = {"context": 64, "tokenizer_json": byte_tokenizer_json(), "card": Card("Test")}
    return write_model(shape or uniform(), folder, **defaults | options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    "shape",
    [
        uniform(),
        uniform(family="gpt2"),
        uniform(qk_norm=True),
        varying(),
        Shape(vocab=256, d_model=32, layers=(Layer(32, 8, 2, experts=2),)),
        Shape(vocab=256, d_model=32, layers=(Layer(32, 8, 2, window=4),)),
    ],
    ids=lambda shape: str(shape.stock_type),
)
def test_the_tokenizer_loads_and_gives_the_bytes(shape, tmp_path):
    transformers = pytest.importorskip("transformers")
    assert export(tmp_path, shape).tokenizer
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    assert len(tokenizer) == 256
    assert tokenizer(TEXT).data == {
        "input_ids": list(TEXT.encode()),
        "attention_mask": [1] * len(TEXT.encode()),
    }
    assert tokenizer.decode(list(TEXT.encode())) == TEXT


def test_a_qwen2_export_says_how_to_get_its_tokenizer_unchanged(tmp_path):
    transformers = pytest.importorskip("transformers")
    assert "PreTrainedTokenizerFast" in export(tmp_path, uniform(qkv_bias=True)).notes[-1]
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path)) == 256
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(TEXT) == list(TEXT.encode())


def test_an_end_token_reaches_both_configs(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = Tokenizer.from_str(byte_tokenizer_json())
    tokenizer.add_special_tokens(["<|endoftext|>"])
    export(tmp_path, uniform(vocab=257), tokenizer_json=tokenizer.to_str())
    for loader in (transformers.AutoTokenizer, transformers.AutoConfig):
        assert loader.from_pretrained(tmp_path).eos_token_id == 256


@pytest.mark.parametrize(
    ("vocab", "given", "included", "remark"),
    [
        (100, True, False, "left out"),
        (1000, True, True, "room for 1,000"),
        (256, False, False, "No tokenizer"),
    ],
)
def test_a_tokenizer_that_does_not_match_is_on_the_card(vocab, given, included, remark, tmp_path):
    done = export(tmp_path, uniform(vocab=vocab), tokenizer_json=byte_tokenizer_json() if given else None)
    assert done.tokenizer == (tmp_path / "tokenizer.json").exists() == included
    assert remark in done.notes[-1]
    assert remark in (tmp_path / "README.md").read_text()


def test_a_huge_shape_gets_only_its_config(tmp_path):
    done = export(tmp_path, PRESETS["llama-3.1-405b"], tokenizer_json=None)
    assert (done.weights, names(tmp_path)) == (None, ["README.md", "config.json"])
    assert "No weights are included above 2B parameters" in (tmp_path / "README.md").read_text()
    assert load_shape(tmp_path) == PRESETS["llama-3.1-405b"]


def test_the_card_shows_measurements(tmp_path):
    rows = [Row("loss", 1.52, "nats", "proxy", 1.51, 1.53, {"tokens": 4096}), Row("kv_cache", 2**20, "bytes")]
    export(tmp_path, card=Card("Test", rows))
    card = (tmp_path / "README.md").read_text()
    assert "| loss | 1.52 nats | 1.51 nats to 1.53 nats | proxy | tokens = 4096 |" in card
    assert "| kv_cache | 1 MiB |  | measured |  |" in card


@pytest.mark.parametrize(
    "text", ["<b>a</b> | *b* _c_ `d` [e](f) &amp; ~~g~~ \\", "# a\n\n---\n> b", "1. a", "- a", "---", "__a__"]
)
def test_text_on_the_card_stays_text(text, tmp_path):
    export(tmp_path, card=Card(text, [Row(text, 1)], [text]), config_only=True)
    tokens = MarkdownIt("js-default", {"html": True}).parse((tmp_path / "README.md").read_text())
    runs = [[(child.type, child.content) for child in token.children or []] for token in tokens]
    assert runs.count([("text", " ".join(text.split()))]) == 3


@pytest.mark.parametrize("target", [".", "mine.txt"])
def test_nothing_is_overwritten(target, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(BadInput, match="not an empty folder"):
        export(tmp_path / target)
    assert names(tmp_path) == ["mine.txt"]
    assert (tmp_path / "mine.txt").read_text() == "mine"


def test_the_working_directory_can_be_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(Path())
    expected = ["README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert names(Path()) == expected
    assert len({path.stat().st_mode for path in Path().iterdir()}) == 1


@pytest.mark.parametrize("target", [".", "new"])
@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(errno.ENOSPC, "No space"), NasError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_nothing(target, failure, seen, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise failure

    monkeypatch.setattr("nas.export.folder.save_file", fail)
    with pytest.raises(seen):
        export(tmp_path / target)
    assert names(tmp_path) == []


def test_a_full_disk_is_refused_before_any_weight_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=2**30))
    with pytest.raises(NasError, match=r"need 5\.803 GiB, and the disk has 1 GiB"):
        export(tmp_path, PRESETS["gpt2-xl"])
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"weights": Decoder(uniform(d_ff=32)).state_dict()}, r"another shape: for blocks\.0\.ff\.up"),
        ({"weights": Decoder(uniform(depth=3)).state_dict()}, r"another shape: for blocks\.2"),
        ({"weights": Decoder(uniform(tied=True)).state_dict()}, r"another shape: for head"),
        ({"weights": {}, "config_only": True}, "one or the other"),
        ({"tokenizer_json": "{}"}, "not a valid tokenizer"),
        ({"context": 0}, "context must be"),
    ],
)
def test_bad_input_writes_nothing(options, reason, tmp_path):
    with pytest.raises(BadInput, match=reason):
        export(tmp_path / "new", **options)
    assert names(tmp_path) == []


def test_writing_needs_no_transformers_and_repeats_exactly(tmp_path):
    script = (
        "import sys; sys.modules['transformers'] = None\n"
        "from nas.export import Card, write_model; from nas.shape import load_shape\n"
        "write_model(load_shape('first'), 'second', context=64, tokenizer_json=None, card=Card('Test'))"
    )
    export(tmp_path / "first", varying(), tokenizer_json=None)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    first, second = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("first", "second"))
    assert first == second
    assert "modeling_aspect.py" in first
