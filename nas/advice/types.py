"""What advice consists of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nas.hardware.figures import Prediction
from nas.scaling.estimator import Gap
from nas.scaling.law import Law
from nas.shape import Shape


@dataclass(frozen=True)
class Suggestion:
    """A shape, its exact costs, and how it would be served.

    `gap` has its predicted loss in % above the baseline's, or with no baseline above the best shape's: a
    `value`, its `low` and `high`, and the share of `extra_tokens` that would close it. `change`, `low` and
    `high` are always against the best shape, and are shares. `serving` is None if there is no hardware.
    A known model has its `name`.
    """

    shape: Shape
    change: float
    low: float
    high: float
    kv_cache: int
    flops: int
    nearest: str
    gap: Gap
    baseline: bool = False
    serving: Prediction | None = None
    name: str | None = None

    @property
    def extra_tokens(self) -> float | None:
        """The further tokens that would close the gap, in %. None if over 100 times would be needed."""
        return None if self.gap.extra_tokens is None else 100 * self.gap.extra_tokens

    def to_row(self) -> dict[str, Any]:
        sizes = {"depth": self.shape.depth, "width": self.shape.d_model, "params": self.shape.params.total}
        change = {"loss_change": self.change, "loss_change_low": self.low, "loss_change_high": self.high}
        costs = {"kv_cache": self.kv_cache, "flops": self.flops, "nearest": self.nearest}
        gap = {"loss_gap": self.gap.value, "loss_gap_low": self.gap.low, "loss_gap_high": self.gap.high}
        more = {"loss_gap.extra_tokens": self.extra_tokens, "baseline": self.baseline}
        layer = {name: getattr(self.shape.layers[-1], name) for name in _LAYER_SIZES}
        served = self.serving.to_row() if self.serving else {}
        return sizes | change | {"loss_source": "predicted"} | costs | gap | more | layer | served

    def to_dict(self) -> dict[str, Any]:
        predicted: dict[str, dict[str, Any]] = {
            "loss_change": {"value": self.change, "unit": "share", "low": self.low, "high": self.high},
            "loss_gap": {"value": self.gap.value, "unit": "%", "low": self.gap.low, "high": self.gap.high},
        }
        if self.extra_tokens is not None:
            predicted["loss_gap.extra_tokens"] = {"value": self.extra_tokens, "unit": "%"}
        if self.serving is not None:
            predicted["latency"] = self.serving.latency.to_dict()
        return {
            "depth": self.shape.depth,
            "width": self.shape.d_model,
            "params": self.shape.params.to_dict(),
            "metrics": {
                **{name: metric | {"source": "predicted"} for name, metric in predicted.items()},
                "kv_cache": {"value": self.kv_cache, "unit": "bytes", "source": "exact"},
                "flops": {"value": self.flops, "unit": "FLOPs", "source": "exact"},
            },
            "serving": self.serving and self.serving.to_dict(),
            "nearest": self.nearest,
            "baseline": self.baseline,
            "name": self.name,
            "shape": self.shape.to_dict(),
        }


_LAYER_SIZES = ("d_ff", "heads", "kv_heads", "experts", "active_experts")


@dataclass(frozen=True)
class Advice:
    """`front` starts with the least loss, `fixed` are the knobs that its shapes share, and `spec` is TOML.

    `recommended` may be the baseline, and `reason` says why in a sentence. `unsettled` are the knobs that
    vary on the front, and whose effect on the loss only a search can show. With hardware, `known` are
    well-known models of about this size, as if they were trained like the front.

    `prior` has the `range` of the runs behind the predictions, and their `credit`. `law` is the user's own,
    or else `Law.default()`, which is fitted on the same published runs as the prior.
    """

    front: Sequence[Suggestion]
    conditions: Mapping[str, Any]
    fixed: Mapping[str, Any]
    law: Law
    warnings: Sequence[str]
    spec: str
    baseline: Suggestion | None
    prior: Mapping[str, Any]
    recommended: Suggestion | None = None
    reason: str = ""
    unsettled: Sequence[str] = ()
    known: Sequence[Suggestion] = ()

    @property
    def rows(self) -> list[Suggestion]:
        """The front and the baseline, the least loss first."""
        others = [suggestion for suggestion in self.front if not suggestion.baseline]
        return sorted([*filter(None, [self.baseline]), *others], key=lambda row: row.gap.value)

    def to_dict(self) -> dict[str, Any]:
        """What `nas advise` prints as JSON."""
        front = [suggestion.to_dict() for suggestion in self.front]
        known = [suggestion.to_dict() for suggestion in self.known]
        single = {name: row.to_dict() for name, row in vars(self).items() if isinstance(row, Suggestion)}
        return vars(self) | single | {"front": front, "known": known, "law": self.law.summary()}
