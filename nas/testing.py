"""For plug-in authors: check an objective or a space in one call, as a search would use it."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from nas.arguments import checked
from nas.engine.measure.candidate import LiveCandidate
from nas.engine.measure.request import Request
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.plan import make_plan
from nas.plugins import Budget, Candidate, Measurement, Objective, Space, draw_shapes
from nas.plugins.metric import Outcome
from nas.plugins.objectives import Function
from nas.plugins.pickling import PickledPlugin
from nas.plugins.registry import collecting, define
from nas.plugins.spaces import resolve_knobs
from nas.shape import Layer, Shape
from nas.spec import Spec, validate

__all__ = ["SHAPES", "candidate", "check_objective", "check_space"]

# A uniform shape, and one whose widths vary, which is what objectives most often get wrong.
SHAPES = (
    Shape(vocab=256, d_model=32, layers=(Layer(32, 64, 2),) * 2),
    Shape(vocab=256, d_model=32, layers=(Layer(48, 96, 3), Layer(16, 32, 1), Layer(48, 96, 3))),
)
_SPEC = {"proxy": {"tokens": 8192, "rungs": 1}, "serving": {"context": 64}}


@checked
def candidate(
    objective: Objective | Function,
    shape: Shape = SHAPES[0],
    *,
    options: Mapping[str, Any] | None = None,
    **spec: Any,
) -> Candidate:
    """A real Candidate to call the objective with, in this process. `spec` takes a spec's tables."""
    folder = Path(tempfile.mkdtemp(prefix="nas-"))
    made = LiveCandidate(_request(_marked(objective), shape, options, spec, folder / "files"))
    weakref.finalize(made, shutil.rmtree, folder, ignore_errors=True)
    return made


@checked
def check_objective(
    objective: Objective | Function, *, options: Mapping[str, Any] | None = None, **spec: Any
) -> list[Measurement]:
    """Measure `SHAPES` in another process. Raises AssertionError for what a search would not take.

    An objective that is marked exact must also give the same value twice.
    """
    objective, results = _marked(objective), []
    with tempfile.TemporaryDirectory() as folder, closing(Sandbox()) as sandbox:
        for shape in SHAPES:
            request = _request(objective, shape, options, spec, Path(folder) / "files")
            outcome = sandbox.measure(request)
            if outcome.state == "failed":
                raise AssertionError(
                    f"{objective.name} failed on widths {shape.widths}: {outcome.traceback or outcome.error}"
                )
            if (
                outcome.source == "exact"
                and (again := sandbox.measure(replace(request, seed=1)).value) != outcome.value
            ):
                raise AssertionError(
                    f"{objective.name} is exact, but gave {outcome.value} and {again}; set noisy=True"
                )
            if outcome.value is not None:
                results.append(_measurement(outcome, outcome.value))
    if not results:
        raise AssertionError(f"{objective.name} finds every test shape infeasible: {outcome.error}")
    return results


@checked
def check_space(space: Space | type[Space], budget: Budget | int = 1_000_000, count: int = 20) -> list[Shape]:
    """Draw shapes. Raises AssertionError if none meets the budget, or if the same knobs give two."""
    space = space() if isinstance(space, type) else space
    budget = Budget(budget) if isinstance(budget, int) else budget
    if not (drawn := draw_shapes(space, budget, count)):
        knobs = {name: str(knob) for name, knob in resolve_knobs(space, budget).items()}
        raise AssertionError(
            f"no values of {knobs} give a shape of {budget.least:,.0f} to {budget.params:,} parameters"
        )
    copy = PickledPlugin.pack(space, module=type(space).__module__).open()
    for values, shape in drawn:
        if copy.build(dict(values), budget) != shape:
            raise AssertionError(f"build gave two different shapes for {values}; it must not be random")
    return [draw.shape for draw in drawn]


def _marked(objective: Objective | Function) -> Objective:
    if not isinstance(objective, Objective):
        raise AssertionError(f"{objective!r} is not an objective; mark it with @nas.objective")
    return objective


def _request(
    objective: Objective,
    shape: Shape,
    options: Mapping[str, Any] | None,
    spec: Mapping[str, Any],
    files: Path,
) -> Request:
    validate(Spec, spec)  # so that what is merged next are tables
    tables = {name: _SPEC.get(name, {}) | spec.get(name, {}) for name in _SPEC}
    stated = validate(Spec, {**spec, **tables, "objective": {objective.name: dict(options or {})}})
    with collecting():
        define("objective", objective.name, objective)
        plan = make_plan(stated, Path.cwd(), only=[objective.name], reference=SHAPES[0], local=True)
    plan = replace(plan, context=replace(plan.context, files=files))
    return plan.request(plan.objectives[objective.name], shape, stated.seed)


def _measurement(outcome: Outcome, value: float) -> Measurement:
    fields = ("samples", "source", "details", "metrics", "reference", "warnings")
    return Measurement(value, **{name: getattr(outcome, name) for name in fields})
