"""An export's special tokens are those that the tokenizer declares, wherever it does."""

import json
from pathlib import Path

import pytest
from corpora import prose, save
from huggingface_hub.errors import EntryNotFoundError
from searching import cli, toy_spec
from shapes import uniform
from tokenizers import Tokenizer, processors

import nas
from nas.data import prepare
from nas.data.tokenizer import Choice, byte_tokenizer_json
from nas.export import write_model

IDS = {"<|endoftext|>": 256, "[go]": 257, "[stop]": 258, "[fill]": 259}
TEMPLATE = processors.TemplateProcessing("[go] $A [stop]", special_tokens=[("[go]", 257), ("[stop]", 258)])


def tokenizer_folder(path, processor=None, padding=False, **files):
    tokenizer = Tokenizer.from_str(byte_tokenizer_json())
    tokenizer.add_special_tokens(list(IDS))
    if processor:
        tokenizer.post_processor = processor
    if padding:
        tokenizer.enable_padding(pad_id=259, pad_token="[fill]")
    for name, content in files.items():
        save(Path(path, f"{name}.json"), json.dumps(content))
    return save(Path(path, "tokenizer.json"), tokenizer.to_str()).parent


@pytest.fixture
def text(here):
    return save(here / "text.txt", prose(60_000))


def ids_in(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    return [config.get(f"{role}_token_id") for role in ("bos", "eos", "pad")]


@pytest.mark.parametrize(
    ("declarations", "expected", "said"),
    [
        ({"processor": TEMPLATE, "padding": True}, [257, 258, 259], "eos_token '[stop]' (id 258)"),
        (
            {"processor": processors.Sequence([processors.ByteLevel(), TEMPLATE])},
            [257, 258, None],
            "declares:",
        ),
        (
            {"processor": processors.BertProcessing(("[stop]", 258), ("[go]", 257))},
            [257, 258, None],
            "declares:",
        ),
        ({"processor": TEMPLATE, "tokenizer_config": {"eos_token": "[fill]"}}, [257, 259, None], "declares:"),
        ({"special_tokens_map": {"eos_token": {"content": "[stop]"}}}, [None, 258, None], "declares:"),
        ({"config": {"eos_token_id": [258, 259], "bos_token_id": 1}}, [None, 258, None], "declares:"),
        ({"tokenizer_config": {"eos_token": None, "pad_token": "[fill]"}}, [None, None, 259], "declares:"),
        ({"tokenizer_config": {"eos_token": "[gone]"}}, [None] * 3, "'[gone]' is not in the vocabulary"),
        ({"config": ["not a model's"]}, [None, 256, None], "guessed from its spelling"),
    ],
)
def test_declarations_reach_both_configs(text, declarations, expected, said):
    transformers = pytest.importorskip("transformers")
    corpus = prepare(text, str(tokenizer_folder("tok", **declarations)))
    tokens = {"tokenizer_json": corpus.tokenizer_json(), "special_tokens": corpus.special_tokens()}
    exported = write_model(uniform(vocab=260), "model", config_only=True, **tokens)
    loaded = transformers.AutoTokenizer.from_pretrained("model")
    assert ids_in("model") == [loaded.bos_token_id, loaded.eos_token_id, loaded.pad_token_id] == expected
    assert len(loaded) == 260 and said in " ".join(exported.notes)
    assert loaded.encode("ab") == Tokenizer.from_str(corpus.tokenizer_json()).encode("ab").ids


@pytest.mark.parametrize("newer", [{}, {"added_tokens_decoder": {}}])
def test_of_two_files_the_one_that_transformers_takes_wins(text, newer):
    transformers = pytest.importorskip("transformers")
    config = {"eos_token": "[stop]"} | newer
    tokenizer_folder("tok", tokenizer_config=config, special_tokens_map={"eos_token": "[fill]"})
    expected = transformers.PreTrainedTokenizerFast.from_pretrained("tok").eos_token
    assert prepare(text, "tok").special_tokens() == {"eos_token": expected}


def test_a_changed_declaration_is_read_again_and_changes_no_fingerprint(text):
    plain = prepare(text, str(tokenizer_folder("tok")))
    save(Path("tok/tokenizer_config.json"), '{"eos_token": "[stop]"}')
    declared = prepare(text, "tok")
    assert (plain.special_tokens(), declared.special_tokens()) == ({}, {"eos_token": "[stop]"})
    assert plain.fingerprint == declared.fingerprint


@pytest.mark.parametrize("content", ["[]", "{", '{"eos_token": 2}'])
def test_a_damaged_declaration_is_named(text, content):
    save(tokenizer_folder("tok") / "tokenizer_config.json", content)
    with pytest.raises(nas.BadInput, match=r"tok/tokenizer_config\.json"):
        prepare(text, "tok")


def test_a_repositorys_declarations_are_fetched(text, monkeypatch):
    folder = tokenizer_folder("hub", tokenizer_config={"eos_token": "[stop]"})

    def download(_, name):
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return folder / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert prepare(text, "someone/model").special_tokens() == {"eos_token": "[stop]"}


def test_a_stored_search_exports_without_the_tokenizers_folder(text, inline):
    folder = tokenizer_folder("tok", padding=True, tokenizer_config={"eos_token": "[stop]"})
    nas.search(toy_spec(data={"path": "text.txt", "tokenizer": "tok"}, run={"trials": 1}), progress=False)
    folder.rename("gone")
    assert "eos_token '[stop]'" in cli("export", "toy", "--to", "model").stdout
    assert ids_in("model") == [None, 258, 259]


@pytest.mark.parametrize("name", ["tok", "./tok", "tok/", "../project/tok", "tok/tokenizer.json"])
def test_a_relative_folder_starts_at_the_spec(text, name):
    tokenizer_folder("project/tok")
    spec = f'objectives = ["params"]\n[data]\npath = "../text.txt"\ntokenizer = "{name}"'
    spec += '\n[space]\nkind = "aspect"\ndepth = 2\nff_ratio = 3\n[budget]\ntolerance = 0.5'
    result = cli("search", save(Path("project/spec.toml"), spec), "--dry-run", "--format", "json")
    assert json.loads(result.stdout)["baseline"]["vocab"] == 260


def test_what_a_name_stands_for(here):
    for folder in ("bytes", "owner/model"):
        tokenizer_folder(folder)
    save(Path("gpt2/notes.txt"), "")
    save(Path("old/vocab.json"), "{}")
    kinds = {
        "bytes": "bytes",
        "owner/model": "file",
        "gpt2": "hub",
        "old": "file",
        "./no": "file",
        "no": "hub",
    }
    assert {name: Choice.parse(name, here).kind for name in kinds} == kinds
    assert Choice.parse("owner/model", here / "gpt2").kind == "hub"
