"""Making Trials out of stored records, for one set of objectives and conditions."""

from collections.abc import Mapping, Sequence
from itertools import compress

from nas.pareto.estimate import Difference, Estimate, tied
from nas.pareto.where import Condition
from nas.results.types import Trial
from nas.store import Estimator, TrialRecord


class Entry:
    """A trial of one of the searches that are asked about, with its estimates."""

    def __init__(self, estimator: Estimator, record: TrialRecord) -> None:
        self.estimator, self.record = estimator, record
        self.key = (estimator.search.name, record.id)
        found = ((name, estimator.estimate(record, name)) for name in estimator.names)
        self.metrics = {name: each for name, each in found if each is not None}

    def confirmed(self, names: Sequence[str]) -> bool:
        """Whether it is complete, and each noisy value has been repeated as often as the spec asks."""
        for name in names:
            metric, estimate = self.estimator.metric(name), self.metrics.get(name)
            if metric.noisy and (estimate is None or estimate.n < max(metric.repeats, 2)):
                return False
        return self.record.state == "complete"


class Presenter:
    """Ties are with the members of `front`. `ranks` are by search and trial."""

    def __init__(
        self,
        objectives: Sequence[str],
        where: Sequence[Condition],
        front: Sequence[Entry],
        baseline: Entry | None,
        ranks: Mapping[tuple[str, int], int],
    ) -> None:
        self._objectives, self._where, self._front, self._ranks = objectives, where, front, ranks
        self._baseline = baseline if baseline and baseline.record.state == "complete" else None

    def trials(self, entries: Sequence[Entry]) -> list[Trial]:
        ties: dict[tuple[str, int], dict[str, list[int | str]]] = {each.key: {} for each in entries}
        changes: dict[tuple[str, int], dict[str, Difference]] = {each.key: {} for each in entries}
        metrics = (metric for entry in entries for metric in entry.estimator.search.metrics.values())
        derived = [metric.name for metric in metrics if metric.kind == "derived"]
        for name in dict.fromkeys([*self._objectives, *derived]):
            having = [each for each in entries if each.record.state == "complete" and name in each.metrics]
            for entry, others in self._ties(
                name, [each for each in having if each.metrics[name].low is not None]
            ):
                ties[entry.key][name] = others
            for entry, change in self._against_baseline(name, having):
                changes[entry.key][name] = change
        return [self._trial(each, ties[each.key], changes[each.key]) for each in entries]

    def _trial(self, entry: Entry, ties: dict[str, list[int | str]], changes: dict[str, Difference]) -> Trial:
        record, estimator = entry.record, entry.estimator
        conditions = [*estimator.limits, *self._where]
        return Trial(
            id=record.id,
            state=record.state,
            reason=record.reason,
            shape=record.shape,
            metrics=entry.metrics,
            knobs=record.values,
            baseline=record.baseline,
            search=entry.key[0],
            eligible=entry.key in self._ranks or self._eligible(entry, conditions),
            rank=self._ranks.get(entry.key),
            confirmed=entry.confirmed(self._objectives),
            ties=ties,
            borderline=[str(each) for each in conditions if straddles(entry.metrics.get(each.name), each)],
            against_baseline=changes,
            proxy_shape=estimator.search.scaled(record.shape),
            failures=[
                {
                    "metric": each.metric,
                    "seed": each.seed,
                    "error": each.outcome.error,
                    "traceback": each.outcome.traceback,
                }
                for each in record.readings
                if not each.ok
            ],
        )

    def _eligible(self, entry: Entry, conditions: Sequence[Condition]) -> bool:
        record, estimator = entry.record, entry.estimator
        if record.state != "complete" or (record.baseline and estimator.search.inputs["baseline_objection"]):
            return False
        named = [*self._objectives, *(each.name for each in conditions)]
        known = all(estimator.mean(record, name) is not None for name in named)
        return known and not estimator.broken(record, conditions)

    def _ties(self, name: str, entries: Sequence[Entry]) -> list[tuple[Entry, list[int | str]]]:
        front = [each for each in self._front if name in each.metrics]
        keys = [each.key for each in front]
        labels: dict[str, list[int | str]] = {
            ours: [id if search == ours else f"{search}:{id}" for search, id in keys]
            for ours in {each.key[0] for each in entries}
        }
        pairs = tied([each.metrics[name] for each in entries], [each.metrics[name] for each in front])
        found = (
            (entry, [label for label in compress(labels[entry.key[0]], row) if label != entry.record.id])
            for entry, row in zip(entries, pairs.tolist(), strict=True)
        )
        return [(entry, others) for entry, others in found if others]

    def _against_baseline(self, name: str, entries: Sequence[Entry]) -> list[tuple[Entry, Difference]]:
        if self._baseline is None or (theirs := self._baseline.metrics.get(name)) is None:
            return []
        goal, others = (
            self._baseline.estimator.goal(name),
            (each for each in entries if each.key != self._baseline.key),
        )
        return [(each, each.metrics[name].against(theirs, goal)) for each in others]


def straddles(estimate: Estimate | None, condition: Condition) -> bool:
    if estimate is None or estimate.low is None or estimate.high is None:
        return False
    return estimate.low < condition.threshold(estimate.unit) < estimate.high
