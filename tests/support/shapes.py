"""Shapes for tests: fixed small ones, and random ones that use every feature."""

import random
from dataclasses import replace

from nas.shape import Layer, Shape


def uniform(depth=2, width=32, d_ff=64, heads=2, vocab=256, **fields):
    return Shape(vocab=vocab, d_model=width, layers=(Layer(width, d_ff, heads),) * depth, **fields)


def varying(widths=(48, 16, 48), d_model=32, vocab=256, **fields):
    layers = tuple(Layer(width, 2 * width, width // 16) for width in widths)
    return Shape(vocab=vocab, d_model=d_model, layers=layers, **fields)


def random_shape(seed):
    rng = random.Random(seed)
    family = rng.choice(["llama", "llama", "gpt2"])
    layers = []
    for _ in range(rng.randint(1, 5)):
        kv_heads = rng.randint(1, 2)
        experts = rng.choice([1, 1, 3]) if family == "llama" else 1
        layers.append(
            Layer(
                width=rng.choice([8, 12, 16, 24, 40]),
                d_ff=rng.randint(3, 30),
                heads=kv_heads * rng.randint(1, 3),
                kv_heads=kv_heads,
                head_dim=rng.choice([4, 6, 8]),
                experts=experts,
                active_experts=min(experts, 2),
                window=rng.choice([None, None, 5]),
            )
        )
    d_model = rng.choice([8, 16, 24])
    can_pad = min(layers[0].width, layers[-1].width) >= d_model
    extras = {"qkv_bias": rng.random() < 0.3, "qk_norm": rng.random() < 0.3}
    return Shape(
        family=family,
        vocab=rng.randint(11, 30),
        d_model=d_model,
        tied=rng.random() < 0.5,
        layers=tuple(layers),
        resize=rng.choice(["carry", "pad"]) if can_pad else "carry",
        **(extras if family == "llama" else {"positions": 24}),
    )


def with_random_parts(seed):
    """A random llama shape in which some layers have latent attention or shared experts."""
    rng = random.Random(seed)
    shape = next(shape for step in range(99) if (shape := random_shape(100 * seed + step)).family == "llama")
    layers = []
    for layer in shape.layers:
        if layer.experts > 1:
            layer = replace(layer, shared_d_ff=rng.choice([0, 5, layer.d_ff]))
        if rng.random() < 0.7:
            latent = {"kv_rank": rng.randint(2, 9), "q_rank": rng.choice([None, 7]), "kv_heads": layer.heads}
            layer = replace(layer, **latent, rope_dim=rng.choice([2, 4]), v_dim=rng.choice([3, 6, 16]))
        layers.append(layer)
    return replace(shape, layers=tuple(layers))
