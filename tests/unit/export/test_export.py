"""Exports, as transformers loads and runs them."""

import json
from dataclasses import replace

import pytest
import torch
from shapes import random_shape, uniform, varying

from nas.export import Card, write_model
from nas.model import Decoder
from nas.shape import Layer, Shape, load_shape

transformers = pytest.importorskip("transformers")


def stack(*layers, **fields):
    return Shape(vocab=40, d_model=32, layers=layers, **fields)


DENSE = Layer(32, 48, 4, 2)
ROUTED = replace(DENSE, experts=4, active_experts=2)
STOCK = {
    "llama": stack(DENSE, DENSE, rope_base=500.0),
    "gpt2": uniform(vocab=40, family="gpt2", tied=True, positions=24),
    "mistral": stack(*[Layer(32, 48, 6, 2, 4, window=5)] * 2, tied=True),
    "mixtral": stack(ROUTED, ROUTED),
    "qwen2": stack(*[replace(DENSE, head_dim=6, window=5)] * 2, qkv_bias=True),
    "qwen3": stack(DENSE, DENSE, qk_norm=True, tied=True),
    "qwen3_moe": stack(ROUTED, ROUTED, qk_norm=True),
}
CUSTOM = {
    "hourglass": varying(vocab=40),
    "padded gpt2": varying(vocab=40, family="gpt2", positions=24, resize="pad", tied=True),
    "varying experts": stack(replace(ROUTED, width=48), replace(DENSE, width=16), ROUTED),
    "two windows": stack(replace(DENSE, window=3), DENSE, replace(DENSE, window=6)),
}
SHAPES = STOCK | CUSTOM


@pytest.fixture(scope="module", autouse=True)
def private_module_cache(tmp_path_factory):
    """transformers copies the modelling file to a folder in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("modules")
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))
        patch.syspath_prepend(folder)
        yield


def load(folder, **options):
    custom = (folder / "modeling_aspect.py").exists()
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=custom, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model


def export(shape, folder, **options):
    return write_model(shape, folder, context=24, tokenizer_json=None, card=Card("Test"), **options)


def pair(shape, folder):
    """Our model and its export, with norms and biases moved off the values that would hide a mix-up."""
    torch.manual_seed(0)
    ours = Decoder(shape).eval()
    with torch.no_grad():
        for weight in ours.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    export(shape, folder, weights=ours.state_dict())
    return ours, load(folder), torch.randint(shape.vocab, (2, 12))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", SHAPES)
def test_logits_equal_ours(name, tmp_path):
    ours, theirs, tokens = pair(SHAPES[name], tmp_path)
    assert theirs.config.model_type == (name if name in STOCK else "aspect")
    assert load_shape(tmp_path) == SHAPES[name]
    assert_close(theirs(tokens).logits, ours(tokens))


@pytest.mark.parametrize("seed", range(20))
def test_any_shape_has_our_logits_and_count(seed, tmp_path):
    ours, theirs, tokens = pair(random_shape(seed), tmp_path)
    assert theirs.num_parameters() == ours.shape.params.total
    assert_close(theirs(tokens).logits, ours(tokens))


@pytest.mark.parametrize(
    ("name", "cache"), [*((name, "dynamic") for name in SHAPES), *((name, "static") for name in CUSTOM)]
)
def test_generating_from_a_padded_batch_follows_our_model(name, cache, tmp_path):
    ours, theirs, tokens = pair(SHAPES[name], tmp_path)
    mask = torch.ones_like(tokens)
    mask[1, :4] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "cache_implementation": cache}
    out = theirs.generate(tokens, attention_mask=mask, max_new_tokens=6, pad_token_id=0, **options)
    for row, start in enumerate((0, 4)):
        expected = ours(out.sequences[row : row + 1, start:-1])[0, -6:]
        assert_close(torch.stack(out.logits, 1)[row], expected)


def test_beam_search_gives_the_same_with_and_without_a_cache(tmp_path):
    _, theirs, tokens = pair(CUSTOM["two windows"], tmp_path)
    runs = [theirs.generate(tokens, max_new_tokens=5, num_beams=3, use_cache=use) for use in (True, False)]
    assert torch.equal(*runs)


@pytest.mark.parametrize("name", SHAPES)
def test_fresh_weights_start_at_chance_and_train(name, tmp_path):
    assert export(SHAPES[name], tmp_path).weights == "fresh"
    model = load(tmp_path).train()
    tokens = torch.arange(24).reshape(2, 12)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    first = model(tokens, labels=tokens).loss
    first.backward()
    assert all(weight.grad.any() for weight in model.parameters())
    optimizer.step()
    assert first.item() == pytest.approx(torch.tensor(40.0).log().item(), abs=0.15)
    assert model(tokens, labels=tokens).loss < first - 0.05


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_loss_and_gradients_equal_ours(checkpointing, tmp_path):
    ours, theirs, tokens = pair(CUSTOM["varying experts"], tmp_path)
    if checkpointing:
        theirs.activation_checkpointing_enable()
    calls = []
    theirs.model.blocks[0].attention.register_forward_hook(lambda *_: calls.append(1))
    logits = ours.train()(tokens)[:, :-1]
    expected = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]) + 0.01 * ours.take_imbalance()
    loss = theirs.train()(tokens, labels=tokens).loss
    (loss + expected).backward()
    assert len(calls) == (2 if checkpointing else 1)
    torch.testing.assert_close(loss, expected)
    for name, weight in theirs.model.named_parameters():
        torch.testing.assert_close(weight.grad, ours.get_parameter(name).grad)


def test_padding_changes_neither_loss(tmp_path):
    _, theirs, tokens = pair(CUSTOM["varying experts"], tmp_path)
    mask = (torch.arange(12) < 7).long().expand(2, -1)
    padded = theirs.train()(tokens, mask, labels=tokens.masked_fill(mask == 0, -100))
    plain = theirs(tokens[:, :7], labels=tokens[:, :7])
    torch.testing.assert_close((padded.loss, padded.aux_loss), (plain.loss, plain.aux_loss))


def test_packed_sequences_do_not_see_each_other(tmp_path):
    ours, theirs, tokens = pair(CUSTOM["two windows"], tmp_path)
    packed = theirs.train()(tokens.reshape(1, -1), position_ids=torch.arange(12).repeat(2)[None]).logits
    assert_close(packed.reshape(2, 12, -1), ours(tokens))


@pytest.mark.parametrize("name", ["padded gpt2", "varying experts"])
def test_a_custom_model_is_saved_and_loaded_again(name, tmp_path):
    ours, theirs, tokens = pair(CUSTOM[name], tmp_path / "first")
    theirs.save_pretrained(tmp_path / "second")
    assert load_shape(tmp_path / "second") == CUSTOM[name]
    assert_close(load(tmp_path / "second", attn_implementation="eager")(tokens).logits, ours(tokens))


@pytest.mark.parametrize("name", ["padded gpt2", "varying experts"])
def test_a_custom_model_runs_in_bfloat16(name, tmp_path):
    export(CUSTOM[name], tmp_path)
    tokens = torch.arange(24).reshape(2, 12)
    model = load(tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(tokens, labels=tokens).loss
    pure = load(tmp_path, dtype=torch.bfloat16)(tokens, labels=tokens).loss
    assert [mixed.item(), pure.item()] == pytest.approx(
        [model(tokens, labels=tokens).loss.item()] * 2, abs=0.02
    )


@pytest.mark.parametrize("name", ["llama", "padded gpt2", "varying experts"])
def test_a_folder_without_weights_loads_as_its_card_says(name, tmp_path, monkeypatch):
    assert export(SHAPES[name], tmp_path, config_only=True).weights is None
    assert not list(tmp_path.glob("*.safetensors"))
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec((tmp_path / "README.md").read_text().split("```python")[1].split("```")[0], scope)
    assert scope["model"].num_parameters() == SHAPES[name].params.total
    assert scope["model"](torch.arange(12)[None]).logits.std().item() == pytest.approx(0.11, abs=0.06)


def test_shards_load_as_one_model(tmp_path, monkeypatch):
    monkeypatch.setattr("nas.export.folder.SHARD_BYTES", 30_000)
    ours, theirs, tokens = pair(STOCK["mixtral"], tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 4
    assert index["metadata"]["total_size"] == 4 * ours.shape.params.total
    assert_close(theirs(tokens).logits, ours(tokens))
