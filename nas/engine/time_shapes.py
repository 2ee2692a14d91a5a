"""`nas time`: timing a sample of a space on this device, with no Ray and no database."""

import itertools
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from nas.engine.events import Notify, Progress
from nas.engine.measure.request import within
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.full_size import without_gap
from nas.engine.plan.objectives import ObjectiveBinder, built_in_names, cost_of
from nas.engine.plan.plan import make_plan
from nas.engine.plan.resources import Pool
from nas.engine.plan.serving import serving_of
from nas.engine.plan.timings import TIMINGS_FILE, write_timings
from nas.errors import BadInput, NasError
from nas.metric_names import MetricName
from nas.pareto.where import measured, parse_conditions
from nas.plugins import draw_shapes
from nas.plugins.metric import Outcome
from nas.plugins.registry import Registry
from nas.spec.schema import RunSpec, Spec

PASSES = 2
_THIS_DEVICE = {"timings": None, "node": None, "calibration": None}


def time_sample(spec: Spec, folder: Path, profile: str | None, count: int, to: Path, notify: Notify) -> int:
    """Time the baseline and `count` drawn shapes, and write the file. Returns how many shapes it holds."""
    read = [serving.timings for serving in (spec.serving, *spec.profile.values())]
    TIMINGS_FILE.check(to, inputs=[folder / path for path in read if path])
    if hardware := serving_of(spec, profile).hardware:
        table = f"profile.{profile}" if profile else "serving"
        raise BadInput(f"{table}: timings on {hardware} are predicted; to time this device, remove hardware")
    spec = spec.model_copy(
        update={
            "serving": spec.serving.model_copy(update=_THIS_DEVICE),
            "profile": {name: table.model_copy(update=_THIS_DEVICE) for name, table in spec.profile.items()},
            "run": RunSpec(),  # the spec's are the pool's settings, not this device's
        }
    )
    plan = make_plan(spec, folder, only=_timed_names(spec, folder, profile), local=True)
    with within(folder):
        drawn = draw_shapes(plan.space.plugin.open(), plan.space.budget, count, spec.seed)
    knobs = dict.fromkeys([plan.space.reference]) | {draw.shape: draw.values for draw in drawn}
    results: dict[str, dict[str, list[Outcome]]] = {shape.id: {} for shape in knobs}
    work = list(itertools.product(range(PASSES), knobs, plan.objectives.items()))

    with tempfile.TemporaryDirectory() as files, closing(Sandbox()) as sandbox:
        plan = replace(plan, context=replace(plan.context, files=Path(files)))
        for done, (repeat, shape, (name, objective)) in enumerate(work, 1):
            outcome = sandbox.measure(plan.request(objective, shape, spec.seed + repeat))
            problem = None if outcome.state == "ok" else f"{name} of shape {shape.id}: {outcome.error}"
            if problem is None:
                results[shape.id].setdefault(MetricName.parse(name).objective, []).append(outcome)
            elif shape is plan.space.reference:
                raise NasError(f"{problem}\n{outcome.traceback or ''}".rstrip())
            notify(Progress("Timing", done, len(work), line=problem))
    timed = [(shape, values, results[shape.id]) for shape, values in knobs.items() if results[shape.id]]
    write_timings(to, [objective.metric for objective in plan.objectives.values()], timed)
    return len(timed)


def _timed_names(spec: Spec, folder: Path, profile: str | None) -> list[str]:
    """The spec's metrics that run on this profile's device, or else the built-in timing."""
    names = [*spec.objectives, *spec.track, *measured(parse_conditions(spec.limits))]
    registry = Registry.of(spec.plugins, folder)
    names = [name for name in without_gap(spec, registry, names) if MetricName.parse(name).profile == profile]
    binder = ObjectiveBinder(spec, registry, Pool(spec.run, local=True), names)
    timed = [name for name, objective in binder.declared.items() if cost_of(objective) == "timed"]
    return [str(name._replace(profile=profile)) for name in timed or built_in_names("timing")]
