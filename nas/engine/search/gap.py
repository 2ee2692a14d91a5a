"""The gap as a derived metric: a search's proxy runs, and what the estimator makes of them."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from nas.engine.fidelity import Fidelity
from nas.engine.measure.request import BoundObjective
from nas.engine.plan.full_size import planned_run
from nas.engine.plan.plan import Plan
from nas.errors import BadInput, NotFound
from nas.metric_names import MetricName
from nas.plugins.metric import Metric, Outcome
from nas.sampler import Forecast
from nas.scaling import knobs
from nas.scaling.estimator import Gap, LossEstimator
from nas.scaling.evidence import ProxyRun, raw_gap
from nas.settings import LONG_CONTEXT
from nas.shape import Shape
from nas.shape.shrinking import Shrinking
from nas.store import SearchRecord, Store, TrialRecord
from nas.units import format_count

_SAMPLES = 12
_NARROWED = 0.9
_DISAGREEMENT = "The proxies and the prior disagree; the gap weighs each by how far it can be trusted."
_DIVERGED = "A run ended far above comparable ones, as if it had diverged, and is left out of the gap."


def _finished_runs(trial: TrialRecord, metric: Metric, size: Fidelity) -> Iterator[ProxyRun]:
    """The trial's runs of this metric, at any length. Only a value above zero can be a loss."""
    for reading in trial.readings:
        loss = reading.outcome.value or 0
        if (
            reading.metric == metric.name
            and reading.ok
            and loss > 0
            and reading.outcome.source != "predicted"
        ):
            fidelity = replace(size, tokens=reading.tokens or size.tokens)
            yield planned_run(metric, fidelity, trial.shape, reading.seed)._replace(loss=loss)


class ProxyRuns:
    """The runs of a search's own measure of quality, at every size."""

    def __init__(self, plan: Plan, search: SearchRecord) -> None:
        assert plan.full_size is not None
        self._before, self._search, quality = plan.full_size.estimator, search, plan.full_size.quality
        steps = [step for step in plan.steps if step.metric.role == "quality"]
        self.objectives: Sequence[BoundObjective] = [quality, *steps] if quality else []
        self._count, self._estimator = 0, self._before
        self._revealed: float | None = None

    def of(self, trial: TrialRecord) -> list[ProxyRun]:
        return [
            run
            for objective in self.objectives
            for run in _finished_runs(trial, objective.metric, objective.full_fidelity)
        ]

    @property
    def estimator(self) -> LossEstimator:
        """The estimator with all runs so far."""
        names, trials = {objective.name for objective in self.objectives}, self._search.trials
        count = sum(reading.metric in names for trial in trials for reading in trial.readings)
        if count != self._count:
            runs = (run for trial in trials for run in self.of(trial))
            self._count, self._estimator = count, self._before.with_runs(runs)
        return self._estimator

    def predict(self, shapes: Sequence[Shape]) -> Forecast:
        """Each gap, with its uncertainty split into what this search's runs could remove and the rest."""
        mean, sd = self.estimator.predict(shapes)
        if self._revealed is None:
            self._revealed = self._share_revealed(shapes[-_SAMPLES:])
        return Forecast(mean, self._revealed * sd, math.sqrt(1 - self._revealed**2) * sd)

    def _share_revealed(self, shapes: Sequence[Shape]) -> float:
        trained = [self._before.target.baseline, *shapes]
        planned = [
            planned_run(objective.metric, objective.full_fidelity, shape, seed=0)
            for objective in self.objectives
            for shape in trained
        ]
        before, after = (np.square(self._before.expected_sd(shapes, runs)).sum() for runs in ([], planned))
        return math.sqrt(max(1 - after / before, 0)) if before else 0.0


class GapMetric:
    """Every trial has a gap from the start, and each run can move them all."""

    def __init__(self, plan: Plan, search: SearchRecord, runs: ProxyRuns) -> None:
        assert plan.full_size is not None and plan.full_size.metric is not None
        self._plan, self._search, self._runs = plan, search, runs
        self._metric = plan.full_size.metric
        self._computed_for: tuple[LossEstimator, int] | None = None
        # A new trial's first readings call for its gap.
        self.inputs: Collection[str] = [objective.name for objective in plan.all_objectives]

    @property
    def stale(self) -> bool:
        return self._computed_for != (self._runs.estimator, len(self._search.trials))

    def compute(self) -> tuple[Metric, dict[int, Outcome]]:
        estimator, trials = self._runs.estimator, self._search.trials
        self._computed_for = estimator, len(trials)
        own = {trial.id: self._runs.of(trial) for trial in trials}
        stable = {id: [run for run in runs if run not in estimator.diverged] for id, runs in own.items()}
        baseline = [run for trial in trials if trial.baseline for run in stable[trial.id]]
        gaps = estimator.gaps([trial.shape for trial in trials])
        unshown = estimator.unshown_knobs()
        outcomes = {
            trial.id: _outcome(
                gap, raw_gap(stable[trial.id], baseline), unshown, stable[trial.id] != own[trial.id]
            )
            for trial, gap in zip(trials, gaps, strict=True)
        }
        return replace(self._metric, notes=list(self._notes(estimator))), outcomes

    def _notes(self, estimator: LossEstimator) -> Iterator[str]:
        name, quality = self._metric.name, self._runs.objectives[:1]
        if not estimator.runs:
            unusable = quality and self._search.has_values(quality[0].name)
            cause = f"{quality[0].name} gave no loss above zero" if unusable else "No proxy was trained"
            yield f"{cause}, so {name} comes from the prior alone."
        elif not _narrowed(estimator, [trial.shape for trial in self._search.trials]):
            size = format_count(max(run.proxy.params.total for run in estimator.runs))
            yield (
                f"Proxies of up to {size} parameters say little about these shapes at full size, so {name} "
                "rests on the prior. Larger ones, from more --compute, would count for more."
            )
        if searches := self._plan.spec.prior.searches:
            names = ", ".join(map(repr, searches))
            yield f"{name} also draws on the runs of {names}, which the prior and proxy figures leave out."
        yield from estimator.range_notes()


def _narrowed(estimator: LossEstimator, shapes: Sequence[Shape]) -> bool:
    """Whether the runs have made any of these gaps notably surer than the prior alone."""
    before = LossEstimator(*estimator.target, estimator.prior).expected_sd(shapes, [])
    return not before.any() or bool((estimator.expected_sd(shapes, []) < _NARROWED * before).any())


def _outcome(gap: Gap, raw: tuple[float, float] | None, unshown: Collection[str], diverged: bool) -> Outcome:
    """`raw` is the proxies' own gap with the margin of their seed noise."""
    values, warnings = {"prior": gap.prior}, [_DIVERGED] if diverged else []
    if raw is not None:
        values["proxy"], margin = raw
        if (
            not gap.prior_low <= values["proxy"] <= gap.prior_high
            and abs(values["proxy"] - gap.prior) > margin
        ):
            warnings.append(_DISAGREEMENT)
    if gap.extra_tokens is not None:
        values["extra_tokens"] = 100 * gap.extra_tokens
    for knob in gap.uncovered:
        evidence = "only proxies speak for that"
        if knob in unshown:
            cause = _WHY_UNSHOWN[knobs.KNOBS[knob].needs] if raw else "no proxy shows it"
            evidence = f"{cause}, so a wide prior speaks for that"
        warnings.append(f"No published runs show the effect of {knob}; {evidence}.")
    interval = [gap.low, gap.high, gap.sd]
    return Outcome("ok", gap.value, source="predicted", metrics=values, warnings=warnings, interval=interval)


_WHY_UNSHOWN: dict[str | None, str] = {
    "context": f"the proxies' context is under {LONG_CONTEXT}, too short to show it",
    "vocabulary": "the proxies' embeddings are too unlike the real ones to show it",
}


def with_earlier_runs(plan: Plan, store: Store) -> Plan:
    """The plan, with an estimator that knows the runs of the searches in `prior.searches`."""
    if plan.full_size is None:
        return plan
    estimator = plan.full_size.estimator
    for name in plan.spec.prior.searches:
        try:
            runs = list(_runs_of_search(store.load(name), estimator.target.baseline))
        except NotFound as error:
            raise BadInput(f"prior.searches: {error}") from None
        if not runs:
            raise BadInput(f"prior.searches: {name!r} has no loss of a proxy that was trained for set tokens")
        estimator = estimator.with_runs(runs)
    return replace(plan, full_size=replace(plan.full_size, estimator=estimator))


def _runs_of_search(search: SearchRecord, baseline: Shape) -> Iterator[ProxyRun]:
    """Its runs as proxies of shapes of the baseline's size, whatever size it searched itself."""
    spec = search.spec.as_planned(search.inputs)
    if not search.inputs or spec.proxy.equal != "tokens":
        return
    reference, min_depth = Shape.from_dict(search.inputs["reference"]), search.inputs.get("min_depth", 1)
    vocab = (search.inputs["shrinking"] or {}).get("vocab", reference.vocab)
    ratio = reference.params.non_embedding / baseline.params.non_embedding
    for metric in search.metrics.values():
        own = metric.kind == "step" or not MetricName.parse(metric.name).profile
        is_loss = own and metric.role == "quality" and metric.goal == "min" and metric.by_tokens
        if not is_loss or search.faults(metric.revised(reference, spec.contexts, min_depth), search.trials):
            continue
        factor = metric.conditions.get("training", metric.conditions).get("shrinking", 1.0)
        shrinking = Shrinking(factor, vocab, spec.proxy.context, min_depth)
        size = Fidelity(spec.proxy.tokens, vocab, spec.contexts, shrinking)
        for trial in search.trials:
            yield from (run._replace(factor=factor * ratio) for run in _finished_runs(trial, metric, size))
