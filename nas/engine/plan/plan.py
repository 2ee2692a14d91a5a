"""Checking a spec against the plug-ins, the data and the machine. Nothing is stored or trained here."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from nas import data
from nas.engine.events import Notify, Progress
from nas.engine.measure.checkpoints import Checkpoints, checkpoint_location
from nas.engine.measure.request import BoundObjective, Request, RunContext
from nas.engine.plan.objectives import Chosen, choose, make_instrument, pin, plan_steps
from nas.engine.plan.resources import Capacity, Pool, make_capacity
from nas.engine.plan.space import SearchSpace, make_domain
from nas.engine.plan.timings import Timings, as_timed, read_timings
from nas.errors import BadInput, NotHere, about, unknown
from nas.metric_names import MetricName
from nas.pareto.where import SHAPE_FACTS, Condition, measured, parse_conditions
from nas.plugins.registry import Registry
from nas.settings import Proxy
from nas.shape import Shape
from nas.spec import Spec
from nas.spec.schema import DataSpec

BYTE_VOCAB = 256
RUNG_FACTOR = 4
DEFAULT_RUNGS = 3
# Shorter runs than this say too little about the final loss to be worth a rung.
LEAST_RUNG_BATCHES = 32


@dataclass(frozen=True)
class Plan:
    """A spec with every default worked out.

    `timings` are those carried over from other devices, and `steps` what the ladder measures.
    """

    spec: Spec
    domain: SearchSpace
    setting: RunContext
    instruments: Mapping[str, BoundObjective]
    limits: Sequence[Condition]
    rungs: Sequence[int]
    capacity: Capacity
    checkpoints: str | None
    timings: Mapping[str, Timings] = field(default_factory=dict)
    steps: Sequence[BoundObjective] = ()

    @property
    def criteria(self) -> list[str]:
        """The values that decide whether a trial is on the front."""
        names = [*self.spec.objectives, *(limit.name for limit in self.limits)]
        parsed = map(MetricName.parse, names)
        return list(dict.fromkeys(str(name) for name in parsed if name.base in self.instruments))

    @property
    def trials(self) -> int:
        return self.spec.run.trials or self.domain.usual_trials

    def instrument(self, name: str) -> BoundObjective:
        return self.instruments[MetricName.parse(name).base]

    def cost(self, name: str) -> str:
        known = MetricName.parse(name).base in self.instruments
        return self.instrument(name).metric.cost if known else "instant"

    def unit(self, name: str) -> str:
        parsed = MetricName.parse(name)
        return self.instrument(name).metric.unit_of(parsed.field) if parsed.base in self.instruments else ""

    def of_cost(self, cost: str) -> list[BoundObjective]:
        return [each for each in self.instruments.values() if each.metric.cost == cost]

    def request(
        self,
        instrument: BoundObjective,
        shape: Shape,
        tokens: int | None,
        seed: int,
        limit: float | None = None,
    ) -> Request:
        setting, rule = self.setting_of(instrument), instrument.shrinking
        if rule is not None and not instrument.fidelity:  # a cost, of the model that this step trains
            served = replace(rule, positions=shape.positions)
            shape, setting = served(shape), replace(setting, reference=served(setting.reference))
        return Request(setting, instrument, shape, tokens, seed, limit)

    def setting_of(self, instrument: BoundObjective) -> RunContext:
        if instrument.shrinking is None:
            return self.setting
        tokens = instrument.metric.tokens or self.setting.tokens
        return replace(self.setting, shrinking=instrument.shrinking, tokens=tokens)

    @property
    def everything(self) -> list[BoundObjective]:
        return [*self.instruments.values(), *self.steps]

    @property
    def inputs(self) -> dict[str, Any]:
        """What, besides the spec and the objectives, a resumed search must find unchanged, or find again."""
        corpus, baseline = self.setting.corpus, self.domain.baseline
        return {
            "data": corpus and corpus.fingerprint,
            "space": self.domain.fingerprint,
            "baseline": baseline and baseline.id,
            "baseline_objection": self.domain.baseline_objection,
            "training": self.setting.training_conditions,
            "reference": self.setting.reference.to_dict(),
            "shrinking": self.setting.shrinking and asdict(self.setting.shrinking),
            "checkpoints": self.checkpoints,
        }


def make_plan(
    spec: Spec,
    folder: Path,
    notify: Notify = lambda _: None,
    *,
    only: Sequence[str] | None = None,
    reference: Shape | None = None,
    local: bool = False,
) -> Plan:
    """Raises BadInput for whatever would stop the search.

    With `only`, just those metrics are planned. With `local`, it is for this machine, whatever the pool.
    """
    checkpoints = checkpoint_location(spec.run.checkpoints, folder)
    pool = Pool(spec.run, checkpoints, local)
    registry = Registry.of(spec.plugins, folder)
    with about("limits"):
        limits = parse_conditions(spec.limits) if only is None else []
    chosen = choose(spec, registry, only or _names(spec, registry, limits))

    expensive = any(each.objective.expensive for each in chosen)
    with about("data"):
        corpus = (
            load_corpus(spec.data, folder, notify) if needs_corpus(spec, chosen, only, reference) else None
        )
    vocab = corpus.vocab if corpus else BYTE_VOCAB if spec.data.tokenizer == "bytes" else None
    domain = (
        make_domain(spec, folder, registry, vocab or BYTE_VOCAB)
        if reference is None
        else SearchSpace.around(reference)
    )
    if pool.address:
        notify(Progress("Looking at the cluster"))
    elif checkpoints and not local:
        with Checkpoints(checkpoints).marked():
            pass
    proxy = _proxy(spec, expensive, pool)
    setting = RunContext(folder, proxy, spec.proxy.tokens, corpus, vocab, domain.reference)
    if spec.proxy.params is not None and expensive:
        with about("proxy.params"):
            setting = replace(setting, shrinking=setting.shrinking_to(spec.proxy.params))

    instruments, timings = {}, {}
    for each in chosen:
        path = folder / each.serving.timings if each.serving.timings else None
        instrument = make_instrument(
            spec,
            registry,
            replace(each, serving=as_timed(path, each.serving)) if path else each,
            setting,
            pool,
        )
        if path and each.cost == "timed":
            timings[instrument.name] = found = read_timings(path, instrument)
            instrument = replace(instrument, metric=found.metric)
        instruments[instrument.name] = instrument
    _check_contexts(setting, list(instruments.values()))
    steps = (
        plan_steps(spec, registry, chosen, setting, partial(make_instrument, spec, registry, pool=pool))
        if only is None
        else []
    )
    capacity = make_capacity(spec, setting, [*instruments.values(), *steps], pool)
    rungs = _rungs(spec, proxy, domain, chosen)
    plan = Plan(spec, domain, setting, instruments, limits, rungs, capacity, checkpoints, timings, steps)
    with about("limits"):
        for limit in limits:
            limit.threshold(plan.unit(limit.name))
    return plan


def _names(spec: Spec, registry: Registry, limits: Sequence[Condition]) -> list[str]:
    """Everything to measure. What is only limited is tracked too."""
    known = {*registry.names("objective"), *spec.objective}
    limited = measured(limits)
    for key, names in (("objectives", spec.objectives), ("track", spec.track), ("limits", limited)):
        with about(key):
            for objective in (MetricName.parse(name).objective for name in names):
                if objective not in known:
                    raise unknown("objective", objective, {*known, *(SHAPE_FACTS if key == "limits" else ())})
    for name, table in spec.objective.items():
        with about(f"objective.{name}"):
            registry.find("objective", table.use or name)
    return [*spec.objectives, *spec.track, *limited]


def _proxy(spec: Spec, expensive: bool, pool: Pool) -> Proxy:
    given, gpus = spec.proxy, spec.run.gpus_per_trial
    batch_tokens = given.batch_tokens or max(Proxy.batch_tokens, 4 * given.context)
    if batch_tokens < given.context:
        raise BadInput(f"proxy.batch_tokens: a batch holds at least one context, so {given.context} tokens")
    if gpus and not (pool.address or pool.has_gpus({}, "training")):
        raise NotHere(
            "run.gpus_per_trial: PyTorch finds no GPU on this machine; remove the key to use the CPU"
        )
    on_gpu = expensive and (pool.has_gpus(pin(spec.run.node), "training") if gpus is None else gpus > 0)
    return Proxy(
        context=given.context,
        batch_tokens=batch_tokens,
        recipe=given.recipe,
        equal=given.equal,
        lr_scale=given.lr_scale,
        device="cuda" if on_gpu else "cpu",
        threads=spec.run.cpus_per_trial,
    )


def _rungs(spec: Spec, proxy: Proxy, domain: SearchSpace, chosen: Sequence[Chosen]) -> list[int]:
    searched = {MetricName.parse(name).base for name in spec.objectives}
    ladder = [spec.proxy.tokens // RUNG_FACTOR**down for down in range(spec.proxy.rungs or DEFAULT_RUNGS)][
        ::-1
    ]
    if not any(each.objective.fidelity and str(each.name) in searched for each in chosen):
        return ladder[-1:]
    if spec.proxy.rungs is not None:
        if not ladder[0]:
            raise BadInput(
                f"proxy.rungs: {spec.proxy.tokens} tokens are too few for {spec.proxy.rungs} rungs"
            )
        return ladder
    if domain.listed or spec.run.confirm == "all":  # each shape is wanted in full, even a poor one
        return ladder[-1:]
    return [each for each in ladder if each >= LEAST_RUNG_BATCHES * proxy.batch_tokens] or ladder[-1:]


def _check_contexts(setting: RunContext, instruments: Sequence[BoundObjective]) -> None:
    positions, corpus, context = setting.reference.positions, setting.corpus, setting.proxy.context
    for each in instruments:
        if (
            each.needs == "trained"
            and corpus
            and min(corpus.train_tokens, corpus.validation_tokens) <= context
        ):
            raise BadInput(
                f"data: the corpus is too small for proxy.context = {context}: {corpus.validation_tokens:,} "
                "tokens are held out; use more text or a shorter context"
            )
        key, needed = ("proxy", context) if each.needs == "trained" else ("serving", each.serving.context)
        if each.needs != "shape" and 0 < positions < needed:
            raise BadInput(f"{key}.context: the model has only {positions} positions; raise model.positions")


def needs_corpus(
    spec: Spec, chosen: Sequence[Chosen], only: Sequence[str] | None, reference: Shape | None
) -> bool:
    """A search checks any data that it names. A device that only times shapes need not have them."""
    if any(each.objective.needs == "trained" for each in chosen):
        return True
    if only is None or any(each.objective.expensive for each in chosen):
        return spec.data != DataSpec()
    return reference is None and spec.data.tokenizer != "bytes" and not (spec.model.vocab or spec.baseline)


def tokenizer_name(spec: DataSpec, folder: Path) -> str:
    return (
        str(folder / Path(spec.tokenizer).expanduser())
        if spec.tokenizer.endswith(".json")
        else spec.tokenizer
    )


def load_corpus(spec: DataSpec, folder: Path, notify: Notify) -> data.Corpus:
    path = None if spec.path is None else folder / Path(spec.path).expanduser()
    tokenizer = tokenizer_name(spec, folder)

    def progress(done: int, total: int) -> None:
        notify(Progress("Tokenising", done, total))

    return data.prepare(
        path, tokenizer, field=spec.field, dtype=spec.dtype, encoding=spec.encoding, progress=progress
    )
