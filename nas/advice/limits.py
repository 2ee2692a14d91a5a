"""The values that advice can give a shape at once, and the conditions on them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nas.advice.stack import Stack
from nas.errors import BadInput, NoMatch, unknown
from nas.pareto.where import SHAPE_FACTS, Condition, names_in
from nas.plugins.gap import GAP_UNIT, gap_name
from nas.plugins.registry import built_ins
from nas.scaling.estimator import LossEstimator
from nas.shape import Shape
from nas.shape.summary import summary
from nas.units import format_quantity


class _Value(NamedTuple):
    of: Callable[[Shape], float]
    unit: str = ""


class Limits:
    """Raises BadInput for a condition on anything that would have to be measured."""

    def __init__(self, conditions: Sequence[Condition], stack: Stack, baseline: Shape | None) -> None:
        serving, model = stack.table, stack.model
        self.model, context = model, serving["context"]
        self._values = {name: _Value(fact) for name, fact in SHAPE_FACTS.items()}
        self._values["flops"] = _Value(lambda shape: shape.flops_per_token(context), "FLOPs")
        if model is None:
            sizes = context, serving["batch"], serving["kv_dtype"]
            self._values["kv_cache"] = _Value(lambda shape: shape.kv_bytes(*sizes), "bytes")
        else:
            self._values["kv_cache"] = _Value(model.runtime.cache_bytes, "bytes")
            self._values["weight_memory"] = _Value(model.runtime.weight_bytes, "bytes")
        self._gaps: dict[Shape, float] = {}
        if baseline is not None:
            self._gaps[baseline] = 0.0
            self._values[gap_name()] = _Value(self._gaps.__getitem__, GAP_UNIT)
        self._values |= {
            name: self._predicted(name) for name in names_in(conditions) if name not in self._values
        }
        if baseline is None and (relative := next((one for one in conditions if one.relative), None)):
            raise BadInput(f"{relative} needs a baseline; name one with --baseline")
        self._limits = [
            condition.limit(
                lambda name: self._values[name].unit,
                lambda name: self.value(name, baseline) if baseline else None,
            )
            for condition in conditions
        ]

    def value(self, name: str, shape: Shape) -> float:
        return self._values[name].of(shape)

    def costs(self, shape: Shape) -> list[float]:
        """What the front has beside the loss."""
        return [self.value("kv_cache", shape), *([self.model.latency(shape).value] if self.model else [])]

    def meeting(
        self, shapes: Sequence[Shape], baseline: Shape | None, estimator: LossEstimator
    ) -> list[Shape]:
        """Those that fit and meet the conditions. Raises NoMatch, with the nearest miss, if none does."""
        model = self.model
        if model is not None:
            if not (fitting := [shape for shape in shapes if model.objection(shape) is None]):
                smallest = min(shapes, key=lambda shape: model.memory(shape).value)
                raise NoMatch(
                    f"No shape fits. The smallest is {summary(smallest)}, and {model.objection(smallest)}."
                )
            shapes = [*fitting, baseline] if baseline and not model.objection(baseline) else fitting
        shapes = list(dict.fromkeys(shapes))
        if gap_name() in names_in(self._limits):
            self._gaps.update(zip(shapes, estimator.mean(shapes).tolist(), strict=True))
        misses = {shape: self._worst_miss(shape) for shape in shapes}
        if not (kept := [shape for shape in shapes if misses[shape][0] <= 0]):
            nearest = min(shapes, key=misses.__getitem__)
            missed = self._limits[misses[nearest][1]]
            value = format_quantity(self._total(missed, nearest), missed.unit)
            value += f" against {format_quantity(missed.threshold, missed.unit)}" if missed.relative else ""
            hint = "more heads per KV head, a shorter context or " if missed.name == "kv_cache" else ""
            raise NoMatch(
                f"No shape that advice tries meets {missed}. The nearest is {summary(nearest)}, with "
                f"{missed.name} {value}. Try {hint}a larger tolerance, or a search."
            )
        # Of shapes that differ in depth alone, the deepest uses the budget. With latency, each has its place.
        by_layer = {shape.layers[0]: shape for shape in sorted(kept, key=lambda shape: shape.depth)}
        return kept if model else list(by_layer.values())

    def _worst_miss(self, shape: Shape) -> tuple[float, int]:
        shortfalls = (limit.shortfall(self._total(limit, shape)) for limit in self._limits)
        return max(((shortfall, index) for index, shortfall in enumerate(shortfalls)), default=(0, 0))

    def _total(self, condition: Condition, shape: Shape) -> float:
        return float(condition.total(lambda name: self.value(name, shape)))

    def _predicted(self, name: str) -> _Value:
        objectives = built_ins("objective")
        if name not in (*objectives, gap_name()):
            raise unknown(
                "name", name, {*self._values, *(key for key in objectives if objectives[key].prediction)}
            )
        method = name in objectives and objectives[name].prediction
        if not (method and self.model):
            other = "--hardware" if method else "--baseline" if name == gap_name() else None
            raise BadInput(
                f"advice measures nothing, so it cannot tell {name}{f' without {other}' if other else ''}; "
                "add that condition to the limits of the spec that it prints"
            )
        predict = getattr(self.model, method)
        return _Value(lambda shape: float(predict(shape).value), objectives[name].unit)
