"""Checking a spec against the plug-ins, the data and the hardware. Nothing is stored or trained here."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nas import data
from nas.data.tokenizer import Choice
from nas.engine.events import Notify, Progress
from nas.engine.fidelity import Fidelity, make_ladder, make_rungs
from nas.engine.measure.checkpoints import Checkpoints, checkpoint_location
from nas.engine.measure.request import BoundObjective, Request, RunContext, preload_torch
from nas.engine.plan.full_size import (
    FullSize,
    detectable_gaps,
    load_prior,
    make_full_size,
    require_target,
    sample_shapes,
    without_gap,
)
from nas.engine.plan.objectives import ObjectiveBinder
from nas.engine.plan.planner import Planner, is_automatic, max_repeats
from nas.engine.plan.proxy_plan import ProxyPlan
from nas.engine.plan.resources import (
    Capacity,
    Pool,
    make_capacity,
    pool_hardware,
    training_device,
    with_gpu_share,
)
from nas.engine.plan.serving import require_installed, require_known_runtime, serving_of, space_runtimes
from nas.engine.plan.space import SearchSpace, make_space
from nas.engine.plan.speed import Speed
from nas.engine.plan.timings import Timings, drawn_with_parts, read_timings, with_timed_device
from nas.engine.plan.workers import Workers
from nas.errors import BadInput, NotHere, about, unknown
from nas.metric_names import MetricName
from nas.pareto.where import SHAPE_FACTS, Condition, measured, names_in, parse_conditions
from nas.plugins import Objective
from nas.plugins.fingerprint import file_fingerprint
from nas.plugins.gap import gap_name
from nas.plugins.metric import Cost, Metric
from nas.plugins.registry import Registry
from nas.scaling.prior import Prior
from nas.settings import GPU_RUNTIME, GRAPH_NEEDS_A_GPU, Proxy
from nas.shape import Shape
from nas.shape.shrinking import MIN_DEPTH
from nas.spec import Spec
from nas.spec.schema import DataSpec, ProxySpec
from nas.text import expand_home

BYTE_VOCAB = 256


@dataclass(frozen=True)
class Plan:
    """A spec with every default worked out.

    Attributes:
        spec: As the user stated it. `context.proxy` and `rungs` say what is trained.
        objectives: All that is measured to be searched, tracked or limited, by the metric's name.
        rungs: The fidelities that a trial is promoted through. The last is the search's own.
        steps: What is measured at each size of the ladder, or at each larger size of an automatic plan.
        timings: By metric, those that come from a file of another device.
        checkpoints: Where they are kept, if not beside the database.
        prior: What is known of the loss before any training.
        law: The fingerprint of the user's own law, if the prior has one.
        full_size: Set if the gap is named, or there is a ladder.
        proxy_plan: Set if the proxies were planned automatically.
        workers: Set if a new search was planned automatically, or trains on GPUs.
        gpu_runtime: The serving runtime on a GPU, where the spec names none.
    """

    spec: Spec
    space: SearchSpace
    context: RunContext
    objectives: Mapping[str, BoundObjective]
    limits: Sequence[Condition]
    rungs: Sequence[Fidelity]
    steps: Sequence[BoundObjective]
    timings: Mapping[str, Timings]
    capacity: Capacity
    checkpoints: str | None
    prior: Prior
    law: str | None
    full_size: FullSize | None
    proxy_plan: ProxyPlan | None
    workers: Workers | None
    gpu_runtime: str

    @property
    def criteria(self) -> list[str]:
        """The values that decide whether a trial is on the front."""
        names = map(MetricName.parse, [*self.spec.objectives, *names_in(self.limits)])
        known = (str(name) for name in names if name.base in self.objectives or self.is_gap(name.base))
        return list(dict.fromkeys(known))

    @property
    def trials(self) -> int:
        return self.spec.run.trials or (
            self.proxy_plan.trials if self.proxy_plan else self.space.default_trials
        )

    @property
    def all_objectives(self) -> list[BoundObjective]:
        return [*self.objectives.values(), *self.steps]

    @property
    def compute_rate(self) -> float:
        """The most seconds of compute that the pool spends in a second."""
        return self.capacity.workers * min((objective.charge for objective in self.all_objectives), default=1)

    @property
    def reference_proxy(self) -> Shape:
        return self.rungs[-1].proxy_shape(self.context.reference)

    @property
    def inputs(self) -> dict[str, Any]:
        """What, besides the spec and the objectives, a resumed search must find unchanged, or find again."""
        corpus, baseline, fidelity = self.context.corpus, self.space.baseline, self.rungs[-1]
        return {
            "data": corpus and corpus.fingerprint,
            "special_tokens": corpus.special_tokens() if corpus else {},
            "space": self.space.fingerprint,
            "baseline": baseline and baseline.id,
            "baseline_objection": self.space.baseline_objection,
            "keeps_parts": self.space.budget.keeps_parts,
            "configs": self.space.configs if self.space.budget.keeps_parts else {},
            "notes": self.space.notes,
            "training": self.context.training_conditions(fidelity),
            "reference": self.context.reference.to_dict(),
            "shrinking": fidelity.shrinking and asdict(fidelity.shrinking),
            "min_depth": fidelity.min_depth,
            "checkpoints": self.checkpoints,
            "law": self.law,
            "proxy_plan": self.proxy_plan and self.proxy_plan.to_dict(),
            "gpu_runtime": self.gpu_runtime,
            "gpu_shares": {
                objective.name: objective.charge for objective in self.all_objectives if objective.charge < 1
            },
        }

    def objective_of(self, name: str) -> BoundObjective | None:
        """The objective that gives this value, or None if it is a fact of the shape, or the gap."""
        return self.objectives.get(MetricName.parse(name).base)

    def metric_of(self, name: str) -> Metric | None:
        """The metric that holds this value, or None if it is a fact of the shape."""
        gap = self.full_size.metric if self.full_size else None
        if gap is not None and gap.name == MetricName.parse(name).base:
            return gap
        return objective.metric if (objective := self.objective_of(name)) else None

    def is_gap(self, name: str) -> bool:
        """Whether it is the gap at full size, or one of the gap's further values."""
        return (metric := self.metric_of(name)) is not None and metric.is_gap

    def cost(self, name: str) -> Cost:
        return metric.cost if (metric := self.metric_of(name)) else "instant"

    def unit(self, name: str) -> str:
        return metric.unit_of(MetricName.parse(name).field) if (metric := self.metric_of(name)) else ""

    def of_cost(self, cost: Cost) -> list[BoundObjective]:
        return [objective for objective in self.objectives.values() if objective.metric.cost == cost]

    def run_seconds(self, shape: Shape, fidelity: Fidelity) -> float:
        """The compute that the built-in trainer is expected to take for this shape's proxy."""
        if self.proxy_plan:
            speed = self.proxy_plan.speed
        else:
            speed = self.workers.speed(self.context.proxy) if self.workers else Speed(self.context.proxy)
        return speed.seconds(fidelity.proxy_shape(shape), fidelity.tokens)

    def max_repeats(self, trials: int) -> int:
        """The most training runs to spend on further seeds."""
        return max_repeats(self.spec, trials)

    def request(
        self,
        objective: BoundObjective,
        shape: Shape,
        seed: int,
        fidelity: Fidelity | None = None,
        deadline: float | None = None,
    ) -> Request:
        """By default, at the objective's full fidelity."""
        context, fidelity = self.context, fidelity or objective.full_fidelity
        if objective.metric.kind == "step" and not objective.trains:
            # A ladder's costs are those of the proxy that it trains, with the target's positions and windows.
            assert fidelity.shrinking is not None
            shrink = replace(fidelity.shrinking, positions=shape.positions)
            shape, context = shrink(shape), replace(context, reference=shrink(context.reference))
        return Request(context, objective, shape, fidelity, seed, deadline)


def make_plan(
    spec: Spec,
    folder: Path,
    notify: Notify = lambda _: None,
    *,
    only: Sequence[str] | None = None,
    reference: Shape | None = None,
    local: bool = False,
    inputs: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    enough_text: bool = False,
) -> Plan:
    """Raises BadInput for whatever would stop the search.

    Args:
        only: Plan just these metrics, with no limits and no ladder.
        reference: Plan for measuring shapes that are already known, with no space.
        local: Plan for this machine, whatever pool the spec names.
        inputs: Those of a search that has been planned before, and keeps its proxies.
        dry_run: Plan for the pool that `run.hardware` describes, if it is set.
        enough_text: Choose the proxies as if the corpus had no end.
    """
    preload_torch()
    stated, is_new = spec, not inputs and only is None
    # A search that is stored without this key was timed eagerly.
    gpu_runtime = inputs.get("gpu_runtime", "eager") if inputs else GPU_RUNTIME
    spec = spec.model_copy(update={"serving": spec.serving.with_gpu_runtime(gpu_runtime)})
    checkpoints = checkpoint_location(spec.run.checkpoints, folder)
    pool = Pool(spec.run, checkpoints, local)
    hardware = pool_hardware(spec.run, folder) if is_new else None
    if hardware and dry_run:
        pool.describe(spec.run, hardware)
    registry = Registry.of(spec.plugins, folder)
    with about("limits"):
        limits = parse_conditions(spec.limits) if only is None else []
    names = list(only or _metric_names(spec, registry, limits))
    measured_names = without_gap(spec, registry, names)
    gap = gap_name() if measured_names != names else None
    binder = _make_binder(spec, registry, pool, measured_names, gap, searching=only is None)
    timing_runtimes = binder.timing_runtimes(folder)
    for runtime in () if pool.described else timing_runtimes.values():
        require_installed(runtime, folder)
    runtimes = [] if reference else space_runtimes(spec, registry, pool, folder, strict=only is None)
    law = folder / expand_home(spec.prior.law) if spec.prior.law and only is None else None
    prior = load_prior(law, spec.prior.published)
    expensive = any(objective.expensive for objective in binder.declared.values())

    corpus, vocab = None, BYTE_VOCAB if spec.data.tokenizer == "bytes" else None
    if _needs_corpus(spec, binder.declared.values(), searching=only is None, has_space=reference is None):
        with about("data"):
            corpus = _load_corpus(spec.data, folder, notify)
        vocab = corpus.vocab
    if reference is None:
        # A search goes on in the space that it began in.
        keeps_parts = inputs.get("keeps_parts", False) if inputs else drawn_with_parts(spec, folder)
        space = make_space(spec, folder, registry, vocab or BYTE_VOCAB, runtimes, keeps_parts)
        if expensive or gap:  # before proxies are planned
            space.require_buildable()
    else:
        space = SearchSpace.around(reference)
    if pool.address:
        notify(Progress("Looking at the cluster"))
    elif checkpoints and not (local or pool.described):
        with Checkpoints(checkpoints).marked():  # raises if it cannot be written
            pass

    # A search goes on under the rule for proxies that it started with. The first rule allowed one layer.
    min_depth = inputs.get("min_depth", 1) if inputs else MIN_DEPTH
    device = training_device(spec.run, expensive, pool, notify)
    rung_count = 1 if gap else _rung_count(spec, space, binder.declared)
    if expensive and spec.proxy.mode == "graph" and device == "cpu":
        raise NotHere(f"proxy.mode: {GRAPH_NEEDS_A_GPU}")
    if gap:
        require_target(spec, space, gap)
    trains = any(map(_trains_proxy, binder.declared.values()))
    samples, workers, shares = None, None, (inputs or {}).get("gpu_shares", {})
    automatic = is_new and trains and is_automatic(spec, space.reference, gap is not None)
    if automatic or (is_new and trains and device == "cuda"):
        workers = Workers.of(spec, binder, space.reference, device, pool, timing_runtimes, hardware)
    if automatic and workers:
        samples = sample_shapes(space, folder)
        text = None if enough_text else corpus
        planner = Planner(spec, space, samples, text, vocab, workers, rung_count, gap is not None)
        inputs = {"proxy_plan": planner.plan().to_dict()}

    planned, proxy_plan = spec.as_planned(inputs or {}), None
    settings = _proxy_settings(planned.proxy, device, spec.run.cpus_per_trial)
    if inputs and inputs.get("proxy_plan"):
        proxy_plan = ProxyPlan.from_dict(inputs["proxy_plan"], settings)
    context = RunContext(folder, settings, corpus, space.reference)
    fidelity = Fidelity(planned.proxy.tokens, vocab, planned.contexts, min_depth=min_depth)
    if planned.proxy.params is not None and expensive:
        with about("proxy.params"):
            fidelity = fidelity.resized(planned.proxy.params, space.reference)
    rungs = make_rungs(fidelity, rung_count, settings.batch_tokens)
    objectives, timings = _bind_objectives(spec, binder, context, rungs)
    if any(objective.needs != "shape" for objective in objectives.values()):
        space.require_buildable()
    _check_context_lengths(context, objectives.values())
    steps = _bind_steps(spec, binder, context, fidelity, proxy_plan) if only is None else []
    if workers:
        shares = workers.gpu_shares([*objectives.values(), *steps], context)
    objectives = {name: with_gpu_share(objective, shares) for name, objective in objectives.items()}
    steps = [with_gpu_share(step, shares) for step in steps]

    capacity = make_capacity(spec.run, context, [*objectives.values(), *steps], pool)
    full_size = None
    if gap or steps:
        evidence = MetricName.parse(steps[0].name).objective if steps else binder.quality
        full_size = make_full_size(spec, space, prior, objectives[str(evidence)] if evidence else None, gap)
        if proxy_plan is not None and samples is not None:
            expected = steps[: len(steps) - len(proxy_plan.larger_steps)]
            detectable, prior_alone = detectable_gaps(full_size, space, samples, proxy_plan.trials, expected)
            proxy_plan = replace(proxy_plan, detectable_gap=detectable, prior_gap=prior_alone)
    plan = Plan(
        spec=stated,
        space=space,
        context=context,
        objectives=objectives,
        limits=limits,
        rungs=rungs,
        steps=steps,
        timings=timings,
        capacity=capacity,
        checkpoints=checkpoints,
        prior=prior,
        law=file_fingerprint(law) if law else None,
        full_size=full_size,
        proxy_plan=proxy_plan,
        workers=workers,
        gpu_runtime=gpu_runtime,
    )
    with about("limits"):
        for limit in limits:
            limit.limit(plan.unit)  # raises if the units do not match
            if limit.relative and space.baseline is None:
                raise BadInput(
                    f"{limit} needs a baseline, and the {spec.space.kind} space has none of its own; "
                    "name one with baseline (--baseline)"
                )
    return plan


def _metric_names(spec: Spec, registry: Registry, limits: Sequence[Condition]) -> list[str]:
    """Everything that is named. A metric that is only limited is tracked too."""
    known = {*registry.names("objective"), *spec.objective, gap_name()}
    limited = measured(limits)
    for key, names in (("objectives", spec.objectives), ("track", spec.track), ("limits", limited)):
        with about(key):
            for objective in (MetricName.parse(name).objective for name in names):
                if objective not in known:
                    raise unknown("objective", objective, {*known, *(SHAPE_FACTS if key == "limits" else ())})
    for name, table in spec.objective.items():
        with about(f"objective.{name}"):
            registry.find("objective", table.use or name)
    for profile in [None, *spec.profile]:
        require_known_runtime(spec, registry, profile)
    return [*spec.objectives, *spec.track, *limited]


def _make_binder(
    spec: Spec, registry: Registry, pool: Pool, names: Sequence[str], gap: str | None, searching: bool
) -> ObjectiveBinder:
    """For the named objectives and, if the gap is named too, for the one that is its evidence."""
    if gap and not searching:
        raise BadInput(
            f"{gap} is predicted while a search runs, and cannot be added later. Start a search that names "
            "it, with a baseline and budget.tokens; it reuses whatever was measured in the same way"
        )
    binder = ObjectiveBinder(spec, registry, pool, names)
    if spec.proxy.plan == "none":
        if trained := [name for name, objective in binder.declared.items() if _trains_proxy(objective)]:
            raise BadInput(
                f'proxy.plan: "none" trains nothing, and {trained[0]} needs a trained proxy. Remove one of '
                f"them; {gap_name()} can be predicted without training"
            )
    elif gap:
        if spec.proxy.equal != "tokens":
            raise BadInput(f'{gap}: it is predicted at equal tokens, so proxy.equal must be "tokens"')
        binder.track_quality()
    return binder


def _trains_proxy(objective: Objective) -> bool:
    """Whether it takes a proxy that is trained for `proxy.tokens`."""
    return objective.fidelity or objective.needs == "trained"


def _needs_corpus(spec: Spec, objectives: Collection[Objective], searching: bool, has_space: bool) -> bool:
    """A search checks any data that it names. A device that only times shapes need not have the data."""
    if any(objective.needs == "trained" for objective in objectives):
        return True
    if searching or any(objective.expensive for objective in objectives):
        return spec.data != DataSpec()
    vocab_known = spec.data.tokenizer == "bytes" or spec.model.vocab or spec.baseline
    return has_space and not vocab_known


def _load_corpus(spec: DataSpec, folder: Path, notify: Notify) -> data.Corpus:
    path = None if spec.path is None else folder / expand_home(spec.path)
    tokenizer = Choice.parse(spec.tokenizer, folder)
    if tokenizer.kind == "file" and Path(tokenizer.name).name != Path(spec.tokenizer).name:
        notify(Progress("Tokenising", line=f"The tokenizer is {tokenizer.name}"))

    def progress(done: int, total: int) -> None:
        notify(Progress("Tokenising", done, total))

    return data.prepare(
        path, tokenizer, field=spec.field, dtype=spec.dtype, encoding=spec.encoding, progress=progress
    )


def _proxy_settings(given: ProxySpec, device: str, threads: int) -> Proxy:
    batch_tokens = given.batch_tokens or max(Proxy.batch_tokens, 4 * given.context)
    if batch_tokens < given.context:
        raise BadInput(f"proxy.batch_tokens: a batch holds at least one context, so {given.context} tokens")
    return Proxy(
        context=given.context,
        batch_tokens=batch_tokens,
        recipe=given.recipe,
        equal=given.equal,
        lr_scale=given.lr_scale,
        device=device,
        threads=threads,
        mode=given.mode or Proxy.mode,
    )


def _rung_count(spec: Spec, space: SearchSpace, declared: Mapping[MetricName, Objective]) -> int | None:
    """None leaves it to the length of the run."""
    searched = {MetricName.parse(name).base for name in spec.objectives}
    if not any(objective.fidelity and name.base in searched for name, objective in declared.items()):
        return 1
    every_shape_in_full = space.listed or spec.run.confirm == "all"
    return spec.proxy.rungs or (1 if every_shape_in_full else None)


def _bind_objectives(
    spec: Spec, binder: ObjectiveBinder, context: RunContext, rungs: Sequence[Fidelity]
) -> tuple[dict[str, BoundObjective], dict[str, Timings]]:
    """The objectives, and the timings of those that `serving.timings` reads from a file."""
    objectives, timings = {}, {}
    for name in binder.declared:
        serving = serving_of(spec, name.profile)
        path = context.folder / serving.timings if serving.timings and not serving.hardware else None
        objective = binder.bind(name, with_timed_device(path, serving) if path else serving, context, rungs)
        if path and objective.metric.cost == "timed":
            timings[objective.name] = read_timings(path, objective)
            objective = replace(objective, metric=timings[objective.name].metric)
        objectives[objective.name] = objective
    return objectives, timings


def _bind_steps(
    spec: Spec, binder: ObjectiveBinder, context: RunContext, fidelity: Fidelity, proxy_plan: ProxyPlan | None
) -> list[BoundObjective]:
    """Those of the user's ladder, or else of the automatic plan. The first is always the quality."""
    reference = context.reference
    if spec.ladder is not None:
        return binder.bind_ladder(context, make_ladder(spec.ladder, fidelity, reference))
    if not (steps := [*proxy_plan.steps, *proxy_plan.larger_steps] if proxy_plan else []):
        return []
    return binder.bind_quality_steps(context, [step.fidelities(fidelity, reference) for step in steps])


def _check_context_lengths(context: RunContext, objectives: Iterable[BoundObjective]) -> None:
    positions, corpus, length = context.reference.positions, context.corpus, context.proxy.context
    for objective in objectives:
        trained = objective.needs == "trained"
        if trained and corpus and min(corpus.train_tokens, corpus.validation_tokens) <= length:
            raise BadInput(
                f"data: the corpus is too small for proxy.context = {length}: {corpus.validation_tokens:,} "
                "tokens are held out; use more text or a shorter context"
            )
        key, needed = ("proxy", length) if trained else ("serving", objective.serving.context)
        if objective.needs != "shape" and 0 < positions < needed:
            raise BadInput(f"{key}.context: the model has only {positions} positions; raise model.positions")
