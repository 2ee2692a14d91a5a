"""Each part's own figures, against its module. A new kind of part is tested once `random_shape` draws it."""

import pytest
import torch
from shapes import random_shape
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nas.errors import BadInput
from nas.model import Decoder, KVCache
from nas.model.roles import Role, parameter_roles
from nas.shape import Layer, Shape, hf_config
from nas.shape.parts.feed_forward import FeedForwardPart

SEEDS = range(20)


def count(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_part_counts_the_parameters_of_its_module(seed):
    shape = random_shape(seed)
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
