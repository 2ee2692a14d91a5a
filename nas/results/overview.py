"""All that the dashboard and the report show of a search, as one JSON object."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nas.pareto.dominance import hypervolume, undominated
from nas.results.front import Answer, summary
from nas.results.query import Query
from nas.results.types import Trial
from nas.shape import hf_config
from nas.store import Snapshot, columns

# Beside the fronts and the baseline: so many other trials, spread evenly, and so many that ended badly.
MOST_OTHERS, MOST_ENDED = 400, 100
MOST_CURVES, MOST_STEPS = 200, 60
# With fewer complete trials, any knob explains most of an objective by chance.
LEAST_FOR_IMPORTANCE = 6


def overview(snapshot: Snapshot) -> dict[str, Any]:
    """`trials` is a page of trials, as `nas trials` prints it. The OpenAPI document describes the rest."""
    answer, count = Answer([snapshot], Query()), snapshot.search.stats.trials
    front = [id for _, id in answer.shown]
    stock = sorted(snapshot.search.stock_front)[:MOST_OTHERS]
    others = np.linspace(1, count, min(count, MOST_OTHERS)).round().astype(int).tolist()
    ended = snapshot.ids(0, MOST_ENDED, ["failed"]) + snapshot.ids(0, MOST_ENDED, ["infeasible"])
    ids = list(
        dict.fromkeys([*filter(None, [snapshot.search.stats.baseline]), *front, *stock, *others, *ended])
    )
    trials = answer.among(sorted(ids))
    sampled, context = set(others), snapshot.search.spec.serving.resolve(gpu=False).context
    complete = [each for each in trials if each.state == "complete" and each.knobs and each.id in sampled]
    return {
        "summary": summary(snapshot.search),
        "trials": trials.to_dict(),
        "configs": {str(each.id): hf_config(each.shape, context) for each in trials},
        "curves": _curves(snapshot, answer, ids[:MOST_CURVES]),
        "importance": {name: _importance(complete, name) for name in answer.names},
        "hypervolume": _growth(snapshot, answer.names) if front else [],
    }


def _curves(snapshot: Snapshot, answer: Answer, ids: Sequence[int]) -> dict[str, Any]:
    """By trial, the learning curve of its longest run, preferring the search's own quality metric."""
    metrics = snapshot.search.metrics.values()
    quality = {metric.name for metric in metrics if metric.role == "quality" and metric.kind == "direct"}
    longest = {}
    for entry in answer.entries([(0, id) for id in ids]):
        if runs := [each for each in entry.record.readings if each.ok and each.tokens]:
            longest[entry.record.id] = max(runs, key=lambda each: (each.metric in quality, each.tokens))
    details = zip(longest, snapshot.details(list(longest.values())), strict=True)
    return {str(id): each["curve"] for id, each in details if _is_curve(each.get("curve"))}


def _is_curve(points: Any) -> bool:
    """A plug-in's details can hold anything."""
    if not isinstance(points, list) or not 0 < len(points) <= 10_000:
        return False
    return all(
        isinstance(each, list) and [type(part) in (int, float) for part in each] == [True] * 2
        for each in points
    )


def _importance(trials: Sequence[Trial], name: str) -> dict[str, float]:
    """For each knob that varied, the share of the objective's variance that it explains by itself.

    That is the adjusted R squared of a parabola in the knob's rank, or of a mean for each choice.
    """
    trials = [each for each in trials if name in each.metrics]
    values = np.array([each.metrics[name].value for each in trials])
    if len(trials) < LEAST_FOR_IMPORTANCE or not np.ptp(values):
        return {}
    shares = {}
    for knob in trials[0].knobs or ():
        design = _design([(each.knobs or {}).get(knob) for each in trials])
        if 1 < design.shape[1] <= len(values) / 2:
            residuals = values - design @ np.linalg.lstsq(design, values)[0]
            unexplained = residuals @ residuals / (len(values) - design.shape[1])
            shares[knob] = max(0.0, float(1 - unexplained / values.var(ddof=1)))
    return dict(sorted(shares.items(), key=lambda each: -each[1]))


def _design(settings: Sequence[Any]) -> NDArray[np.float64]:
    numeric = all(type(each) in (int, float) for each in settings)
    choices, indices = np.unique(settings if numeric else list(map(str, settings)), return_inverse=True)
    if numeric and len(choices) > 3:
        return np.vander(indices / len(choices), 3).astype(float)
    return np.asarray(indices[:, None] == np.arange(len(choices)), float)


def _growth(snapshot: Snapshot, names: Sequence[str]) -> list[dict[str, float]]:
    """The share of today's hypervolume that had been found, as the trials were completed."""
    (rows,) = snapshot.table.eligible(names).nonzero()
    completed = snapshot.table.column(columns.COMPLETED)
    rows = rows[np.argsort(completed[rows], kind="stable")]
    points = snapshot.table.points(rows, names)
    final = points[undominated(points)]
    low, span = final.min(0), np.ptp(final, axis=0)
    span = np.where(span > 0, span, np.ptp(points, axis=0))
    front, start, steps = points[:0], 0, []
    for end in np.unique(np.linspace(1, len(rows), min(len(rows), MOST_STEPS)).round().astype(int)).tolist():
        front, start = np.vstack([front, points[start:end]]), end
        front = front[undominated(front)]
        seconds = max(0.0, float(completed[rows[end - 1]]) - snapshot.search.created.timestamp())
        steps.append({"seconds": seconds, "trials": end, "share": hypervolume(front, low, span)})
    return [step | {"share": step["share"] / steps[-1]["share"]} for step in steps]
