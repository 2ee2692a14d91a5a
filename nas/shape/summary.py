"""A shape in a few characters, for tables and progress lines."""

from collections.abc import Iterable

from nas.shape.shape import Shape


def summary(shape: Shape) -> str:
    """Such as `4 x 64, d_ff 168`, or `5 x 48-16-48, d_ff 44..136`: the widths at the ends and the turn."""
    first, last = shape.widths[0], shape.widths[-1]
    turns = [
        width
        for width in (max(shape.widths), min(shape.widths))
        if not min(first, last) <= width <= max(first, last)
    ]
    widths = [first] if len(set(shape.widths)) == 1 else [first, *sorted(turns, key=shape.widths.index), last]
    text = f"{shape.depth} x {'-'.join(map(str, widths))}, d_ff {_span(layer.d_ff for layer in shape.layers)}"
    layer = shape.layers[0]
    if layer.kv_heads < layer.heads:
        text += f", {layer.heads // layer.kv_heads} heads a KV head"
    if layer.experts > 1:
        text += f", {layer.active_experts} of {layer.experts} experts"
    return text + ", tied" * shape.tied + ", padded" * (shape.resize == "pad")


def _span(values: Iterable[int]) -> str:
    sizes = sorted(set(values))
    return str(sizes[0]) if len(sizes) == 1 else f"{sizes[0]}..{sizes[-1]}"
