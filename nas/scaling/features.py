"""Shapes as the few numbers that the prior and the estimator see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from nas.errors import BadInput
from nas.scaling.solver import Array
from nas.shape import Shape
from nas.shape.parts.hybrid import NOT_SEARCHABLE
from nas.shape.shrinking import DEPTH_POWER

# The power of a size factor that widths take, given that of depth.
WIDTH_POWER = (1 - DEPTH_POWER) / 2


@dataclass(frozen=True)
class Features:
    """Arrays with a row for each shape. All are logarithms, but for `tied` and those after it.

    Attributes:
        size: The non-embedding parameters that a token goes through.
        sparsity: All non-embedding parameters over those.
        width: The mean over layers.
        embedding: The embedding's width, as far as any layer uses it, over that mean.
        ff_ratio: The parameters of the feed-forward networks that a token goes through, over attention's.
        kv_ratio: Query heads per KV head, or what a latent saves of the cache in their place.
        hidden_context: The context over the part of it that a layer attends to.
        schedule: How widths vary (their spread, tilt and curvature), and the tilt of d_ff.
        options: Whether the shape has each of the choices that are either on or off.
        latent: The share of the layers that have latent attention.
        unrouted: With experts, the share of the active d_ff that is shared experts or dense layers.
    """

    depth: Array
    size: Array
    sparsity: Array
    width: Array
    embedding: Array
    vocab: Array
    ff_ratio: Array
    kv_ratio: Array
    head_dim: Array
    hidden_context: Array
    tied: Array
    schedule: Array
    options: Array
    latent: Array
    unrouted: Array

    @classmethod
    def of(cls, shapes: Sequence[Shape], context: int) -> "Features":
        rows = np.reshape([_row(shape, context) for shape in shapes], (len(shapes), 21))
        return cls(*[*rows.T[:11], rows[:, 11:15], rows[:, 15:19], *rows.T[19:]])

    @classmethod
    def joined(cls, parts: Sequence["Features"]) -> "Features":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.depth)

    @property
    def aspect(self) -> Array:
        """The logarithm of width over depth, up to a constant, if d_ff and heads were the same in all."""
        return np.asarray(self.size / 2 - 1.5 * self.depth)

    def scaled(self, log_factor: Array | float) -> "Features":
        """With the size multiplied, by the rule that makes proxies, but without its rounding."""
        return replace(
            self,
            depth=self.depth + DEPTH_POWER * log_factor,
            size=self.size + log_factor,
            width=self.width + WIDTH_POWER * log_factor,
            head_dim=self.head_dim + WIDTH_POWER / 2 * log_factor,
        )


@lru_cache(maxsize=8192)
def _row(shape: Shape, context: int) -> tuple[float, ...]:
    if shape.hybrid:
        raise BadInput(f"cannot predict this shape's loss: {NOT_SEARCHABLE}")
    params, depth = shape.params, shape.depth
    routed = sum(layer.d_ff * layer.active_experts for layer in shape.layers if layer.experts > 1)
    active = params.non_embedding - params.idle
    sizes = [
        (
            layer.width,
            layer.active_d_ff / layer.width,
            layer.attention.compression,
            layer.head_dim,
            context / layer.attention.cached_tokens(context),
        )
        for layer in shape.layers
    ]
    logs = np.log(sizes)
    means = logs.mean(axis=0)
    widths, ff_ratios = (logs - means)[:, :2].T
    place = np.linspace(-1, 1, depth)
    return (
        math.log(depth),
        math.log(active),
        math.log(params.non_embedding / active),
        math.log(shape.mean_width),
        math.log(min(shape.d_model, max(shape.widths)) / shape.mean_width),
        math.log(shape.vocab),
        math.log((params.feed_forward - params.idle) / params.attention),
        *means[2:],
        shape.tied,
        math.sqrt(widths @ widths / depth),
        2 * widths @ place / depth,
        3 * widths @ place**2 / depth,
        ff_ratios @ place / depth,
        shape.family == "gpt2",
        shape.qk_norm,
        shape.qkv_bias,
        shape.resize == "pad" and len(set(shape.widths)) > 1,
        sum(layer.kv_rank is not None for layer in shape.layers) / depth,
        1 - routed / sum(layer.active_d_ff for layer in shape.layers) if routed else 0,
    )
