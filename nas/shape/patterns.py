"""Patterns over a model's layers: which are local or global, and which are dense or routed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from nas.arguments import checked
from nas.errors import BadInput
from nas.shape.layer import Layer


def _global_layers(depth: int, share: float) -> list[bool]:
    """Which layers are global, in the repeating pattern with about this share of them.

    Each period has one layer of the rarer kind, and ends in a global one. If the share is above zero and
    no period ends within the depth, the last layer is global.
    """
    if not 0 <= share <= 1:
        raise BadInput(f"the share of global layers must be from 0 to 1, not {share:g}")
    if share in (0, 1):
        return [share == 1] * depth
    period = round(min(1 / min(share, 1 - share), depth + 1))
    if share > 0.5:
        return [index % period > 0 for index in range(depth)]
    return [(index + 1) % min(period, depth) == 0 for index in range(depth)]


@checked
def global_share(layers: Sequence[Layer]) -> float:
    """The share that gives these layers' pattern, or else the share of them that are global."""
    pattern = [layer.window is None for layer in layers]
    first = pattern.index(True) + 1 if any(pattern) else 0
    periodic = first > 1 and pattern == _global_layers(len(layers), 1 / first)
    return 1 / first if periodic else sum(pattern) / len(layers)


@checked
def patterned(
    layers: Sequence[Layer], window: int | None = None, global_share: float = 0.25, dense_layers: int = 0
) -> tuple[Layer, ...]:
    """The layers with a `window` in all but the global ones, and no experts in the first `dense_layers`.

    A dense layer has the d_ff of all the experts that a token would go through.
    """
    is_global = _global_layers(len(layers), global_share if window else 1)
    return tuple(
        _variant(layer, None if is_global[index] else window, index < dense_layers)
        for index, layer in enumerate(layers)
    )


@lru_cache(maxsize=4096)
def _variant(layer: Layer, window: int | None, dense: bool) -> Layer:
    if dense:
        layer = replace(layer, d_ff=layer.active_d_ff, experts=1, active_experts=1, shared_d_ff=0)
    return replace(layer, window=window)
