"""Each part's own figures, against its module. A new kind of part is tested once `random_shape` draws it."""

import pytest
import torch
from served import perturbed
from shapes import random_shape, with_random_parts
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nas.errors import BadInput
from nas.model import Decoder, KVCache
from nas.model.kernels import attend_with_sinks
from nas.model.roles import Role, parameter_roles
from nas.shape import Layer, Shape, hf_config
from nas.shape.parts.feed_forward import FeedForwardPart

SEEDS = range(20)


def count(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("shape", [*map(random_shape, SEEDS), *map(with_random_parts, SEEDS)])
def test_a_part_counts_the_parameters_of_its_module(shape):
    for block, layer, site in zip(Decoder(shape).blocks, shape.layers, shape.sites, strict=True):
        assert count(block.attention) == layer.attention.params(site) + layer.attention.norm_params(site)
        assert count(block.ff) == layer.feed_forward.params(site)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_parts_count_the_flops_of_a_decoding_step(seed):
    shape = random_shape(seed)
    model, cache = Decoder(shape).eval(), KVCache(shape, batch=1, context=9)
    cache.length = 8
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 1, dtype=torch.long), cache)
    assert counter.get_total_flops() == shape.flops_per_token(9)


@pytest.mark.parametrize("seed", SEEDS)
def test_latent_and_shared_layers_decode_from_a_cache_of_the_counted_size(seed):
    shape = with_random_parts(seed)
    model, cache, tokens = perturbed(shape), KVCache(shape, 2, 13), torch.randint(shape.vocab, (2, 13))
    stepped = torch.cat([model(piece, cache) for piece in tokens.split([1, 3, 1, 6, 1, 1], 1)], 1)
    torch.testing.assert_close(stepped, model(tokens), atol=1e-4, rtol=1e-4)
    assert cache.nbytes == shape.kv_bytes(13, 2, "float32")
    for layer, held in zip(shape.layers, cache.layers, strict=True):
        if layer.kv_rank:
            size = (2, 1, layer.cached_tokens(13), layer.kv_rank + layer.rope_dim)
            assert [tensor.shape for tensor in held.tensors] == [size]


def test_a_latent_step_never_expands_its_cache():
    layer = Layer(32, 8, 4, kv_rank=6, rope_dim=2)
    shape, flops = Shape(vocab=9, d_model=32, layers=(layer,)), []
    for context in (10, 110):
        model, cache = Decoder(shape).eval(), KVCache(shape, 1, context)
        cache.length = context - 1
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, 1, dtype=torch.long), cache)
        flops.append(counter.get_total_flops())
    assert flops[1] - flops[0] == 100 * 4 * 4 * (6 + 2)  # tokens, heads, two products, and what is cached


@pytest.mark.parametrize("count", [1, 7])
def test_a_sink_takes_its_share_of_the_attention(count):
    q, k, v = torch.randn(2, 4, count, 6), torch.randn(2, 2, 7, 6), torch.randn(2, 2, 7, 6)
    sinks = torch.randn(4)
    scores = (q @ k.repeat_interleave(2, 1).mT / 6**0.5).exp() * torch.ones(count, 7).tril(7 - count)
    wanted = scores / (scores.sum(-1, keepdim=True) + sinks.exp()[:, None, None]) @ v.repeat_interleave(2, 1)
    torch.testing.assert_close(attend_with_sinks(q, k, v, None, sinks), wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_reads_the_active_weights_for_one_token_and_all_for_many(seed):
    shape = random_shape(seed)
    every = shape.params.non_embedding + shape.d_model * shape.vocab
    assert shape.weight_bytes_read(1, "float8") == pytest.approx(every - shape.params.idle)
    assert shape.weight_bytes_read(1000, "float32") == pytest.approx(4 * every)


@pytest.mark.parametrize(
    ("devices", "shard", "even"),
    [
        (1, (30, 8, 4), True),
        (2, (15, 4, 2), True),
        (3, (10, 4, 2), False),
        (4, (8, 2, 1), False),
        (8, (4, 1, 1), False),
    ],
)
def test_a_shard_has_whole_heads(devices, shard, even):
    layer = Layer(64, 30, 8, 4)
    assert layer.sharded(devices) == Layer(64, *shard, head_dim=8)
    assert layer.divides_by(devices) == even


@pytest.mark.parametrize("seed", SEEDS)
def test_declared_rows_cover_their_matrices(seed):
    model = Decoder(random_shape(seed))
    joined = {name: role for name, role in parameter_roles(model).items() if role.rows}
    assert len(joined) >= 2 * model.shape.depth
    for name, role in joined.items():
        assert sum(role.rows) == model.get_parameter(name).size(-2), name


def test_modules_declare_their_roles_and_added_parameters_get_the_default():
    layer = Layer(8, 6, 2, 1, experts=3)
    model = Decoder(Shape(vocab=9, d_model=8, tied=True, layers=(layer,)))
    model.probe = torch.nn.Linear(8, 2)
    model.blocks[0].adapter = torch.nn.Linear(8, 2, bias=False)
    assert parameter_roles(model) == {
        "embedding.weight": Role("embedding"),
        "blocks.0.attention_norm.weight": Role("gain"),
        "blocks.0.attention.qkv.weight": Role("input", (8, 4, 4), query_key_rows=12),
        "blocks.0.attention.out.weight": Role("output"),
        "blocks.0.ff_norm.weight": Role("gain"),
        "blocks.0.ff.router.weight": Role("router"),
        "blocks.0.ff.up": Role("input", (6, 6)),
        "blocks.0.ff.down": Role("output"),
        "norm.weight": Role("tied_gain"),
        "blocks.0.adapter.weight": Role("input"),
        "probe.weight": Role("embedding"),
        "probe.bias": Role("bias"),
    }


def test_a_part_that_no_exported_model_implements_is_refused():
    class OtherPart(FeedForwardPart):
        pass

    layer = Layer(8, 6, 2)
    vars(layer)["feed_forward"] = OtherPart(6)
    shape = Shape(vocab=9, d_model=8, layers=(layer,))
    assert not shape.stock
    with pytest.raises(BadInput, match="no transformers model implements"):
        hf_config(shape)


def test_the_repr_of_a_layer_is_the_one_in_stored_fingerprints():
    sizes = "width=8, d_ff=6, heads=2, kv_heads=2, head_dim=4, experts=1, active_experts=1, window=None"
    assert repr(Layer(8, 6, 2)) == f"Layer({sizes})"


@pytest.mark.parametrize("seed", range(4))
def test_latent_and_shared_layers_train_in_mixed_precision(seed):
    shape = with_random_parts(seed)
    model, tokens = perturbed(shape).requires_grad_(), torch.randint(shape.vocab, (2, 9))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(tokens).float().logsumexp(-1).mean()
    loss.backward()
    assert loss.item() == pytest.approx(model(tokens).logsumexp(-1).mean().item(), rel=0.02)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
