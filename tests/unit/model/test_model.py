import pytest
import torch
from shapes import random_shape, varying
from torch.utils.flop_counter import FlopCounterMode

from nas.errors import BadInput
from nas.model import Decoder, KVCache, grouped
from nas.model.feed_forward import Experts
from nas.shape.parts.base import Site
from nas.shape.parts.experts import ExpertsPart

SEEDS = range(40)


def build(seed):
    torch.manual_seed(seed)
    shape = random_shape(seed)
    return Decoder(shape).double(), torch.randint(shape.vocab, (3, 14))


@pytest.mark.parametrize("seed", SEEDS)
def test_counts_equal_the_module(seed):
    model, _ = build(seed)
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    outer = sum(size for name, size in sizes.items() if name.startswith(("embedding", "positions", "head")))
    assert model.shape.params.total == sum(sizes.values())
    assert model.shape.params.non_embedding == sum(sizes.values()) - outer


@pytest.mark.parametrize("seed", SEEDS)
def test_no_weight_is_dead(seed):
    model, _ = build(seed)
    logits = model(torch.randint(model.shape.vocab, (64, 24)))
    (logits * torch.randn_like(logits)).sum().backward()
    for name, weight in model.named_parameters():
        if not name.endswith("qkv.bias"):  # a key's bias shifts all scores alike, in stock models too
            assert weight.grad.count_nonzero() == weight.numel(), name


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("chunks", [[1] * 14, [8, 1, 1, 4], [2, 2, 7, 3]])
def test_cached_decoding_equals_the_full_pass(seed, chunks):
    model, tokens = build(seed)
    cache = KVCache(model.shape, 3, 14, torch.float64)
    with torch.no_grad():
        pieces = [model(chunk, cache) for chunk in tokens.split(chunks, 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), model(tokens), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_is_causal(seed):
    model, tokens = build(seed)
    changed = tokens.clone()
    changed[:, 9] = (changed[:, 9] + 1) % model.shape.vocab
    before, after = model(tokens), model(changed)
    torch.testing.assert_close(before[:, :9], after[:, :9])
    assert not torch.allclose(before[:, 10], after[:, 10])


@pytest.mark.parametrize("resize", ["carry", "pad"])
def test_coordinates_beyond_a_narrow_layer(resize):
    narrow = Decoder(varying((48, 16, 48), resize=resize)).blocks[1]
    stream = torch.randn(2, 5, 48)
    out = narrow(stream)
    assert not torch.allclose(out[..., :16], stream[..., :16])
    assert torch.equal(out[..., :16], narrow(stream[..., :16].contiguous()))
    assert torch.equal(out[..., 16:], stream[..., 16:] if resize == "carry" else stream[..., :0])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cache_allocates_what_the_shape_counts(seed, dtype):
    shape = random_shape(seed)
    assert KVCache(shape, 3, 17, getattr(torch, dtype)).nbytes == shape.kv_bytes(17, 3, dtype)


def test_a_full_cache_refuses_more():
    model, tokens = build(0)
    with pytest.raises(BadInput, match="holds 10 tokens"):
        model(tokens, KVCache(model.shape, 3, 10))


@pytest.mark.parametrize("count", [1, 9, 100])
@pytest.mark.parametrize("favoured", [4, 2], ids=["even", "two experts take all"])
def test_all_ways_of_running_experts_agree(count, favoured):
    experts = Experts(ExpertsPart(7, experts=4, active_experts=2), Site(16, reads=16, writes=12))
    x, chosen = torch.randn(count, 16), torch.rand(count, favoured).topk(2).indices
    with torch.no_grad():
        expected = experts._dispatched(x, chosen)
        torch.testing.assert_close(experts._gathered(x, chosen), expected)
        torch.testing.assert_close(experts._grouped(x, chosen), expected)


def test_a_grouped_product_does_the_flops_that_it_declares(monkeypatch):
    inputs = torch.randn(10, 16), torch.randn(4, 8, 16), torch.tensor([3, 3, 9, 10], dtype=torch.int32)
    for product in (grouped.grouped_linear, grouped.multiply_groups):
        with FlopCounterMode(display=False) as counter:
            expected = product(*inputs)
        assert counter.get_total_flops() == 2 * 10 * 16 * 8
    monkeypatch.setattr(grouped, "has_grouped_kernel", lambda *_: True)
    torch.testing.assert_close(grouped.multiply_groups(*inputs), expected)


def test_the_balancing_loss_grows_with_imbalance():
    experts = Experts(ExpertsPart(8, experts=4, active_experts=1), Site(16, reads=16, writes=16))
    experts(torch.randn(8, 64, 16))
    assert experts.imbalance.item() == pytest.approx(1, abs=0.1)
    experts.router.weight.data[0] = 5
    experts(torch.rand(8, 64, 16))
    assert experts.imbalance.item() == pytest.approx(4, abs=0.1)
