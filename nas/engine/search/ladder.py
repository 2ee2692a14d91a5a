"""Training the front and the runners-up at several sizes and lengths, to predict their loss at full size."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from nas.engine.plan.plan import Plan
from nas.engine.search.stages import Work
from nas.errors import BadInput
from nas.metric_names import TARGET
from nas.pareto.dominance import ranked
from nas.pareto.estimate import NORMAL_REACH
from nas.plugins.outcome import Outcome
from nas.scaling import Point, Target, extrapolate_ladder
from nas.store import Reading, SearchWriter, TrialRecord

_NO_PREDICTION = "No loss is predicted at full size: "
_SHORT = "The ladder was cut short, after "


class Ladder:
    """Its members are those of the moment when it is made."""

    def __init__(self, plan: Plan, writer: SearchWriter) -> None:
        assert plan.spec.ladder is not None
        self._plan, self._writer, self._members = (
            plan,
            writer,
            _members(writer, plan.spec.ladder.runners_up),
        )
        # Small sizes come first, so that a ladder which runs out of time is still one for all.
        self._work = [
            Work(trial, each, tokens, plan.spec.seed + repeat)
            for each in plan.steps
            for repeat in range(each.metric.repeats)
            for tokens in (plan.spec.ladder.tokens if each.fidelity else [each.metric.tokens])
            for trial in self._members
        ]

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        """A longer run waits for the shorter one, from whose checkpoint it goes on. Timings go together."""

        def run(work: Work) -> tuple[int, str, int]:
            return work.trial.id, work.instrument.name, work.seed

        taken = set(map(run, busy))
        left = [work for work in self._work if not work.done and run(work) not in taken]
        if timings := [work for work in left if work.instrument.metric.cost == "timed"]:
            return timings
        return left[:1]

    def progress(self) -> tuple[int, int]:
        runs = [work for work in self._work if work.tokens]
        return sum(work.done for work in runs), len(runs)

    def predict(self) -> None:
        """Store each member's loss at full size and `budget.tokens`, in place of any earlier prediction."""
        plan, writer, tokens = self._plan, self._writer, self._plan.spec.budget.tokens
        assert tokens is not None and plan.spec.ladder is not None
        loss = plan.instruments["loss"].metric
        conditions = loss.conditions | {"tokens": tokens, "ladder": plan.spec.ladder.given()}
        conditions.pop("shrinking", None)
        metric = replace(
            loss,
            name=TARGET,
            kind="derived",
            conditions=conditions,
            tokens=None,
            noisy=False,
            repeats=1,
            fields={},
        )
        writer.define(metric, {})
        notes = [each for each in writer.search.notes if not each.startswith((_NO_PREDICTION, _SHORT))]
        done, total = self.progress()
        if done < total:
            again = f"`nas resume --trials {writer.search.trials_wanted}` renews the time, and takes the rest"
            notes.append(f"{_SHORT}{done} of its {total} runs. {again}.")

        points = {trial.id: self._points(trial) for trial in self._members}
        climbed = [trial for trial in self._members if len({each.params for each in points[trial.id]}) > 1]
        targets = {trial.id: Target(trial.shape.params.non_embedding, tokens) for trial in climbed}
        try:
            if not climbed:
                raise BadInput("no shape was trained at two sizes")
            reference = max(climbed, key=lambda trial: trial.baseline)
            found = extrapolate_ladder((each for id in targets for each in points[id]), targets, reference.id)
        except BadInput as error:
            writer.update(notes=[*notes, f"{_NO_PREDICTION}{error}."])
            return
        writer.update(notes=notes)
        for trial in climbed:
            each = found.candidates[trial.id]
            own = (each.change_high - each.change_low) / 2 / NORMAL_REACH
            outcome = Outcome(
                "ok",
                each.loss,
                source="predicted",
                warnings=found.warnings,
                interval=[each.low, each.high, own],
            )
            writer.record(
                trial, [Reading(TARGET, None, plan.spec.seed, outcome)], lambda it: (it.state, it.reason)
            )

    def _points(self, trial: TrialRecord) -> list[Point[int]]:
        """Its runs on the ladder, and the search's own. One that is both counts once."""
        losses = [self._plan.instruments["loss"], *(each for each in self._plan.steps if each.fidelity)]
        sizes = {
            each.name: self._plan.setting_of(each).proxy_shape(trial.shape).params.non_embedding
            for each in losses
        }
        runs = {
            (sizes[each.metric], each.tokens, each.seed): each.outcome.value
            for each in trial.readings
            if each.metric in sizes
        }
        return [
            Point(trial.id, size, tokens, loss) for (size, tokens, _), loss in runs.items() if tokens and loss
        ]


def _members(writer: SearchWriter, runners_up: int) -> list[TrialRecord]:
    """The front, the baseline, and those of the next-best fronts that have the least loss."""
    search, table = writer.search, writer.table()
    (rows,) = table.eligible([*(objectives := table.estimator.objectives), "loss"]).nonzero()
    ranks = ranked(table.points(rows, objectives), runners_up + 1)
    order = np.lexsort((table.points(rows, ["loss"])[:, 0], ranks))
    behind = [search.trials[rows[at]] for at in order if ranks[at] > 1]
    ids = search.front | set([each.id for each in behind if not each.baseline][:runners_up])
    return [each for each in search.trials if each.id in ids or (each.baseline and each.state == "complete")]
