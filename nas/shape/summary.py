"""A shape in a few characters, for tables and progress lines."""

from collections.abc import Iterable

from nas.shape.shape import Shape


def summary(shape: Shape) -> str:
    """Such as `4 x 64, d_ff 168`, or `5 x 48-16-48, d_ff 44..136`: the widths at the ends and the turn."""
    return ", ".join(features(shape))


def features(shape: Shape, heads: bool = False) -> list[str]:
    """The parts of the summary. The heads are among them if some share a KV head, or with `heads`."""
    first, last = shape.widths[0], shape.widths[-1]
    turns = [
        width
        for width in (max(shape.widths), min(shape.widths))
        if not min(first, last) <= width <= max(first, last)
    ]
    widths = [first] if len(set(shape.widths)) == 1 else [first, *sorted(turns, key=shape.widths.index), last]
    layer, routed = shape.layers[0], [layer for layer in shape.layers if layer.experts > 1]
    local = [layer.window for layer in shape.layers if layer.window]
    words = [
        f"{shape.depth} x {'-'.join(map(str, widths))}",
        f"d_ff {size_range(layer.d_ff for layer in routed or shape.layers)}",
        layer.attention.summary() or (None if shape.hybrid else _heads(shape, heads)),
        f"window {size_range(local)} in {len(local)} of {shape.depth}" if local else None,
        routed[0].feed_forward.summary() if routed else None,
        f"{shape.depth - len(routed)} dense" if 0 < len(routed) < shape.depth and not shape.hybrid else None,
        "hybrid" if shape.hybrid else None,
        "tied" if shape.tied else None,
        "padded" if shape.resize == "pad" else None,
    ]
    return list(filter(None, words))


def _heads(shape: Shape, always: bool) -> str | None:
    def counted(name: str, noun: str) -> str:
        count = size_range(getattr(layer, name) for layer in shape.layers)
        return f"{count} {noun}{'' if count == '1' else 's'}"

    if any(layer.kv_heads < layer.heads for layer in shape.layers):
        return f"{counted('heads', 'head')}, {counted('kv_heads', 'KV head')}"
    return counted("heads", "head") if always else None


def size_range(values: Iterable[int | None]) -> str:
    """Such as `64`, or `44..136` if they differ. Empty if all are None."""
    sizes = sorted(set(filter(None, values)))
    return f"{sizes[0]}..{sizes[-1]}" if len(sizes) > 1 else "".join(map(str, sizes))
