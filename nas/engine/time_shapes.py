"""Timing a sample of a space on this device, with no Ray and no database, for a search elsewhere."""

import os
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from nas.engine.events import Notify, Progress
from nas.engine.measure.request import within
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.objectives import choose
from nas.engine.plan.plan import make_plan
from nas.engine.plan.timings import write_timings
from nas.errors import BadInput, NasError
from nas.metric_names import MetricName
from nas.pareto.where import measured, parse_conditions
from nas.plugins import draw_shapes
from nas.plugins.outcome import Outcome
from nas.plugins.registry import Registry
from nas.spec import Spec

PASSES = 2
_HERE = {"timings": None, "node": None}


def survey(spec: Spec, folder: Path, profile: str | None, count: int, to: Path, notify: Notify) -> int:
    """Time the baseline and `count` drawn shapes, write the file, and say how many it holds."""
    if to.exists() or not (to.parent.is_dir() and os.access(to.parent, os.W_OK)):
        why = "exists already" if to.exists() else "is in no folder that exists and can be written"
        raise BadInput(f"{to} {why}; name a new file")
    spec = spec.model_copy(
        update={
            "serving": spec.serving.model_copy(update=_HERE),
            "profile": {name: each.model_copy(update=_HERE) for name, each in spec.profile.items()},
            "run": type(spec.run)(),  # the pool's settings, not this device's
        }
    )
    plan = make_plan(spec, folder, only=_timed_names(spec, folder, profile), local=True)
    with within(folder):
        drawn = draw_shapes(plan.domain.space.open(), plan.domain.budget, count, spec.seed)
    knobs = dict.fromkeys([plan.domain.reference]) | {draw.shape: draw.values for draw in drawn}
    results: dict[str, dict[str, list[Outcome]]] = {shape.id: {} for shape in knobs}
    work = [
        (turn, shape, each) for turn in range(PASSES) for shape in knobs for each in plan.instruments.values()
    ]

    with tempfile.TemporaryDirectory() as files, closing(Sandbox()) as sandbox:
        plan = replace(plan, setting=replace(plan.setting, files=Path(files)))
        for done, (turn, shape, each) in enumerate(work, 1):
            outcome = sandbox.measure(plan.request(each, shape, None, spec.seed + turn))
            problem = None if outcome.state == "ok" else f"{each.name} of shape {shape.id}: {outcome.error}"
            if problem is None:
                results[shape.id].setdefault(MetricName.parse(each.name).objective, []).append(outcome)
            elif shape is plan.domain.reference:
                raise NasError(f"{problem}\n{outcome.traceback or ''}".rstrip())
            notify(Progress("Timing", done, len(work), line=problem))
    timed = [(shape, values, results[shape.id]) for shape, values in knobs.items() if results[shape.id]]
    write_timings(to, [each.metric for each in plan.instruments.values()], timed)
    return len(timed)


def _timed_names(spec: Spec, folder: Path, profile: str | None) -> list[str]:
    """The spec's metrics that run on this profile's device; latency if it names none."""
    limited = measured(parse_conditions(spec.limits))
    names = [
        name
        for name in (*spec.objectives, *spec.track, *limited)
        if MetricName.parse(name).profile == profile
    ]
    chosen = choose(spec, Registry.of(spec.plugins, folder), names)
    return [str(each.name) for each in chosen if each.cost == "timed"] or [
        str(MetricName("latency", None, profile))
    ]
