"""The knobs for a layer's parts: windows, latent attention and experts. Their defaults are the baseline's."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from nas import BadInput, Budget, Choice, Knob, Layer, Range
from nas.shape import global_share

PART_SIZES = ("window", "kv_rank", "q_rank", "shared_experts", "dense_layers")  # for each, 0 means none
_USUAL_GLOBAL_SHARE = 0.25
# How far the heads may move from `attention_ratio`, so that they divide the width.
_HEAD_SLACK = 1.25


@lru_cache(maxsize=64)  # every draw asks
def followed_layer(budget: Budget) -> Layer | None:
    """The baseline's last layer, as a routed model's first may be dense. None if its parts are not kept."""
    baseline = budget.baseline
    if baseline is None or not budget.keeps_parts or (budget.stock_only and not baseline.stock):
        return None
    return baseline.layers[-1] if baseline.untyped().family == budget.model["family"] else None


def typed_routed_layer(budget: Budget) -> Layer | None:
    """That layer, if it has experts and a `model_type`. Other baselines may be compared with dense shapes."""
    layer, baseline = followed_layer(budget), budget.baseline
    return layer if layer and layer.experts > 1 and baseline and baseline.model_type else None


def attention_knobs(budget: Budget) -> dict[str, Knob]:
    """Each is used if the spec sets it, or if the baseline has that part."""
    layer = followed_layer(budget)
    layers = budget.baseline.layers if budget.baseline and layer else ()
    window = next((layer.window for layer in layers if layer.window), 0)
    ratio = layer.heads * layer.head_dim / layer.width if layer else 1.0
    knobs = {
        "window": _size_knob(budget, "window", window),
        "kv_rank": _size_knob(budget, "kv_rank", layer.kv_rank if layer else 0),
        "q_rank": _size_knob(budget, "q_rank", layer.q_rank if layer else 0),
    }
    for name, needed in (("global_share", "window"), ("q_rank", "kv_rank")):
        if name in budget.knobs and not _is_used(budget, knobs, needed):
            raise BadInput(f"space.{name} does nothing without space.{needed}; set that too")
    if "kv_rank" in budget.knobs and budget.model["family"] != "llama":
        raise BadInput('space.kv_rank: latent attention needs model.family = "llama"')
    ranks, ratios = budget.knobs.get("kv_rank", knobs["kv_rank"]), budget.knobs.get("kv_ratio", Choice([1]))
    if 0 not in ranks and ratios != Choice([1]):
        raise BadInput(
            "space.kv_ratio does nothing with latent attention; remove it, or add 0 to space.kv_rank"
        )
    if {"heads", "attention_ratio"} <= budget.knobs.keys():
        raise BadInput("space.heads and space.attention_ratio are both set; keep one")
    share = global_share(layers) if window else _USUAL_GLOBAL_SHARE
    return knobs | {
        "global_share": Choice([share], optional=not _is_used(budget, knobs, "window")),
        "attention_ratio": Choice([ratio], optional=ratio == 1 or "heads" in budget.knobs),
    }


def expert_knobs(budget: Budget, layer: Layer | None) -> dict[str, Knob]:
    """Fixed at those of `layer`, the baseline's. Without one, those that go with `experts` are optional."""
    shared = round(layer.shared_d_ff / layer.d_ff) if layer else 0
    layers = budget.baseline.layers if budget.baseline and layer else ()
    dense = next((index for index, layer in enumerate(layers) if layer.experts > 1), 0)
    return {
        "experts": Choice([layer.experts] if layer else [4, 8, 16]),
        "active_experts": Choice([layer.active_experts if layer else 2]),
        "shared_experts": Choice([shared], optional=not shared),
        "dense_layers": Choice([dense], optional=not dense),
    }


def expert_ff_ratios(layer: Layer | None) -> Range:
    """Together, the experts that a token goes through have 0.5 to 8 times the width."""
    count = layer.active_d_ff / layer.d_ff if layer else 2
    return Range(0.5 / count, 8 / count, log=True)


def _size_knob(budget: Budget, name: str, own: int | None) -> Knob:
    """A stated range takes its scale from this one, and a stated choice may be 0."""
    if isinstance(stated := budget.knobs.get(name), Range):
        if stated.low <= 0:
            raise BadInput(
                f"space.{name}: a range starts above zero; to try none, write {{choices = [0, ...]}}"
            )
        return Range(1, 2, log=True)
    return Choice([own or 0], optional=not own)


def _is_used(budget: Budget, knobs: dict[str, Knob], name: str) -> bool:
    return name in budget.knobs or not knobs[name].optional


@dataclass(frozen=True)
class Heads:
    """How a layer's attention follows from its width. `like` is the baseline's layer, for its proportions."""

    kv_ratio: int
    tensor_parallel: int
    head_dim: int | None
    heads: int | None
    attention_ratio: float | None
    kv_rank: int
    q_rank: int
    like: Layer | None

    @property
    def group(self) -> int:
        """What the number of heads must divide by."""
        return (1 if self.kv_rank else self.kv_ratio) * self.tensor_parallel

    @property
    def width_step(self) -> int:
        if self.head_dim is None:
            return 2 * (self.heads or 1)
        if not self.attention_ratio:
            return self.head_dim * self.group
        return self.group if self._divide_width else 1

    @property
    def _divide_width(self) -> bool:
        """Several classes require that, so it holds unless the baseline shows that its own does not."""
        return self.like is None or self.like.width % self.like.heads == 0

    def count(self, width: int) -> int:
        if self.head_dim is None or not self.attention_ratio:
            return self.heads or width // (self.head_dim or 1)
        groups, wanted = width // self.group, self.attention_ratio * width / self.head_dim / self.group
        if not self._divide_width:
            return self.group * max(1, round(wanted))
        near = range(max(1, int(wanted / 2)), min(groups, math.ceil(2 * wanted)) + 1)
        divisors = (count for count in near if groups % count == 0)
        return self.group * min(divisors, key=lambda count: abs(math.log(count / wanted)), default=1)

    def suits(self, width: int) -> bool:
        if self.head_dim is None or not self.attention_ratio:
            return True
        ratio = self.count(width) * self.head_dim / width / self.attention_ratio
        return max(ratio, 1 / ratio) <= _HEAD_SLACK

    def sizes(self, width: int) -> dict[str, Any]:
        """The fields of a Layer."""
        heads = self.count(width)
        sizes = {"heads": heads, "head_dim": self.head_dim or width // heads}
        if not self.kv_rank:
            return sizes | {"kv_heads": heads // self.kv_ratio}
        sizes |= {"kv_rank": self.kv_rank} | ({"q_rank": self.q_rank} if self.q_rank else {})
        if self.like and self.like.rope_dim and self.like.v_dim:
            scale = Fraction(sizes["head_dim"], self.like.head_dim)
            sizes["rope_dim"] = 2 * max(1, round(self.like.rope_dim * scale / 2))
            sizes["v_dim"] = max(1, round(self.like.v_dim * scale))
        return sizes
