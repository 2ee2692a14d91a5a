"""Keeping a search's Tally up to date, at a cost that does not grow with the search."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from typing import Any

from nas.pareto.estimate import Noise, relative, squares
from nas.store.columns import final_values
from nas.store.records import SearchRecord, Tally, TrialRecord

FEW_TRIALS, MOST_WARNINGS = 8, 10


class Tallier:
    """To change a trial, count it with -1 before and with 1 after."""

    def __init__(self, search: SearchRecord) -> None:
        self._search = search
        self._counts: Counter[str] = Counter()
        self._measured: Counter[str] = Counter()
        self._measurements = self._reused = self._largest_proxy = 0
        self._baseline: int | None = None
        self._kv_ratios: set[int] = set()
        self._proxies: dict[str, int] = {}
        self._twins: dict[str, set[int]] = {}
        self._fields: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._squares: dict[str, tuple[float, int]] = {}
        self._references: defaultdict[str, _Spread] = defaultdict(_Spread)
        # For each metric and for each text: the trials concerned, with their first error.
        self._failures: defaultdict[str, dict[int, str | None]] = defaultdict(dict)
        self._warnings: dict[str, dict[int, str | None]] = {}
        for trial in search.trials:
            self.count(trial, 1)

    def count(self, trial: TrialRecord, sign: int) -> None:
        self._counts[trial.state] += sign
        self._measurements += sign * len(trial.readings)
        self._baseline = trial.id if trial.baseline else self._baseline
        for reading in trial.readings:
            outcome = reading.outcome
            self._reused += sign * reading.reused
            if reading.ok:
                self._fields[reading.metric].update(dict.fromkeys(outcome.metrics))
            if outcome.reference:
                self._references[reading.metric].count(outcome.reference, sign)
            if outcome.source == "proxy":
                proxy = self._search.scaled(trial.shape) or trial.shape
                self._largest_proxy = max(self._largest_proxy, proxy.params.non_embedding)
                if (first := self._proxies.setdefault(proxy.id, trial.id)) != trial.id:
                    self._twins.setdefault(proxy.id, {first}).add(trial.id)
                self._kv_ratios.add(trial.shape.layers[0].heads // trial.shape.layers[0].kv_heads)
            if not reading.ok and trial.state == "infeasible":  # that is a result, not a gap
                self._failures[reading.metric].pop(trial.id, None)
            elif not reading.ok:
                self._failures[reading.metric].setdefault(trial.id, outcome.error)
            for text in outcome.warnings:
                if text in self._warnings or len(self._warnings) < MOST_WARNINGS:
                    self._warnings.setdefault(text, {})[trial.id] = text
        for name, values in final_values(self._search, trial).items():
            self._measured[name] += sign * (trial.state == "complete")
            if len(values) > 1:
                total, dof = self._squares.get(name, (0.0, 0))
                own = squares(relative(values) if name in self._references else values)
                self._squares[name] = total + sign * own, dof + sign * (len(values) - 1)

    def tally(self) -> Tally:
        return Tally(
            counts={state: count for state, count in self._counts.items() if count},
            measurements=self._measurements,
            reused=self._reused,
            baseline=self._baseline,
            valued=list(self._fields),
            fields={name: list(fields) for name, fields in self._fields.items() if fields},
            measured=dict(self._measured),
            squares=dict(self._squares),
            references={name: spread.summary() for name, spread in self._references.items()},
            failures={name: _group(trials) for name, trials in self._failures.items() if trials},
            warnings={text: _group(trials) for text, trials in self._warnings.items()},
            largest_proxy=self._largest_proxy,
            kv_ratios=sorted(self._kv_ratios),
            twins=sorted(map(sorted, self._twins.values()))[:MOST_WARNINGS],
        )


def _group(trials: dict[int, str | None]) -> dict[str, Any]:
    ids = sorted(trials) if len(trials) <= FEW_TRIALS else []
    return {"count": len(trials), "ids": ids, "text": trials[ids[0]] if ids else next(iter(trials.values()))}


class _Spread:
    def __init__(self) -> None:
        self._sorted: list[float] = []
        self._sum = self._squares = 0.0

    def count(self, value: float, sign: int) -> None:
        if sign > 0:
            insort(self._sorted, value)
        else:
            del self._sorted[bisect_left(self._sorted, value)]
        self._sum += sign * value
        self._squares += sign * value * value

    def summary(self) -> tuple[float, float, int]:
        values, count = self._sorted, len(self._sorted)
        mean = self._sum / count
        spread = Noise.of_squares(self._squares - count * mean * mean, count - 1).sd / mean
        return (values[count // 2] + values[(count - 1) // 2]) / 2, spread, count
