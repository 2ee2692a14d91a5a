"""The ladder: training the best shapes at several sizes and lengths, to predict their loss at full size."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from nas.engine.plan.plan import Plan
from nas.engine.search.dispatcher import Work
from nas.engine.search.gap import ProxyRuns
from nas.errors import BadInput, command_line
from nas.metric_names import TARGET_PROFILE, MetricName
from nas.pareto.dominance import ranked
from nas.plugins.metric import Metric, Outcome
from nas.scaling import Point, Target, extrapolate_ladder
from nas.store import SearchWriter, TrialRecord


class Ladder:
    """Schedules the ladder's measurements, and is the derived metric that is extrapolated from them.

    Its members are fixed at first use, which must come after the front is confirmed.
    """

    phase = "Training the ladder"

    def __init__(self, plan: Plan, writer: SearchWriter, runs: ProxyRuns) -> None:
        assert plan.spec.ladder is not None and plan.spec.budget.tokens is not None
        self._plan, self._writer, self._runs = plan, writer, runs
        self._spec, self._target_tokens = plan.spec.ladder, plan.spec.budget.tokens
        self._steps = [step for step in plan.steps if step.metric.role == "quality"]
        self._quality = plan.objectives[MetricName.parse(self._steps[0].name).objective]
        self.inputs: Collection[str] = [step.name for step in self._steps]

    @cached_property
    def _members(self) -> list[TrialRecord]:
        """The front, the baseline, and the runners-up: the best in quality on the next-best fronts."""
        search, table, quality = self._writer.search, self._writer.table(), self._quality.name
        objectives = table.estimator.objectives
        (rows,) = table.eligible([*objectives, quality]).nonzero()
        ranks = ranked(table.points(rows, objectives), self._spec.runners_up + 1)
        order = np.lexsort((table.points(rows, [quality])[:, 0], ranks))
        behind = [search.trials[rows[index]] for index in order if ranks[index] > 1]
        runners_up = [trial.id for trial in behind if not trial.baseline][: self._spec.runners_up]
        return [
            trial
            for trial in search.trials
            if trial.id in {*search.front, *runners_up} or (trial.baseline and trial.state == "complete")
        ]

    @cached_property
    def _work(self) -> list[Work]:
        """Small sizes come first, so that a ladder which runs out of time still covers every member."""
        return [
            Work(trial, step, fidelity, self._plan.spec.seed + repeat)
            for step in self._plan.steps
            for repeat in range(step.metric.repeats)
            for fidelity in step.fidelities
            for trial in self._members
        ]

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        """A longer run waits for the shorter one, whose checkpoint it continues. Timings go together."""

        def run_of(work: Work) -> tuple[int, str, int]:
            return work.trial.id, work.objective.name, work.seed

        running = set(map(run_of, busy))
        pending = [work for work in self._work if not work.done and run_of(work) not in running]
        return [work for work in pending if work.objective.metric.cost == "timed"] or pending[:1]

    def progress(self) -> tuple[int, int]:
        runs = [work for work in self._work if work.tokens]
        return sum(work.done for work in runs), len(runs)

    def compute(self) -> tuple[Metric, dict[int, Outcome]]:
        """Each member's quality at full size, after `budget.tokens`."""
        notes, outcomes = [], {}
        done, total = self.progress()
        if done < total:
            search = self._writer.search
            resume = command_line("resume", search.name, "--trials", str(search.trials_wanted))
            notes.append(
                f"The ladder was cut short, after {done} of its {total} runs. "
                f"`{resume}` renews the time, and takes the rest."
            )
        try:
            outcomes = self._extrapolate()
        except BadInput as error:
            notes.append(f"No {self._quality.name} is predicted at full size: {error}.")

        conditions = self._quality.metric.conditions | {
            "tokens": self._target_tokens,
            "serving_context": self._runs.estimator.target.context,
            "ladder": self._spec.given(),
        }
        conditions.pop("shrinking", None)
        metric = replace(
            self._quality.metric,
            name=str(MetricName(self._quality.name, profile=TARGET_PROFILE)),
            kind="derived",
            conditions=conditions,
            tokens=None,
            noisy=False,
            repeats=1,
            fields={},
            notes=notes,
        )
        return metric, outcomes

    def _extrapolate(self) -> dict[int, Outcome]:
        """The ladder's curves give the level of the loss, and the estimator each member's gap from it."""
        points = {trial.id: self._points(trial) for trial in self._members}
        usable = [trial for trial in self._members if len({point.params for point in points[trial.id]}) > 1]
        if not usable:
            raise BadInput("no shape was trained at two sizes")
        targets = {
            trial.id: Target(trial.shape.params.non_embedding, self._target_tokens) for trial in usable
        }
        reference = max(usable, key=lambda trial: trial.baseline)
        result = extrapolate_ladder((point for id in targets for point in points[id]), targets)
        level, estimator = result.candidates[reference.id], self._runs.estimator
        gaps = estimator.against(reference.shape).gaps([trial.shape for trial in usable])
        outcomes = {}
        for trial, gap in zip(usable, gaps, strict=True):
            loss = level.loss * (1 + gap.value / 100)
            below = math.hypot(math.log(level.loss / level.low), (gap.value - gap.low) / 100)
            above = math.hypot(math.log(level.high / level.loss), (gap.high - gap.value) / 100)
            interval = [loss * math.exp(-below), loss * math.exp(above), level.loss * gap.sd / 100]
            outcomes[trial.id] = Outcome(
                "ok", loss, source="predicted", warnings=result.warnings, interval=interval
            )
        return outcomes

    def _points(self, trial: TrialRecord) -> list[Point[int]]:
        """The trial's runs on the ladder and in the search itself. A run that is both counts once."""
        sizes = {
            objective.name: objective.full_fidelity.proxy_shape(trial.shape).params.non_embedding
            for objective in (self._quality, *self._steps)
        }
        runs = {
            (sizes[reading.metric], reading.tokens, reading.seed): reading.outcome.value
            for reading in trial.readings
            if reading.metric in sizes
        }
        return [
            Point(trial.id, size, tokens, loss) for (size, tokens, _), loss in runs.items() if tokens and loss
        ]
