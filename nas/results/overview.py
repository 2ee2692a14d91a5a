"""Describing a search: its summary, a trial's raw measurements, and all that the dashboard shows."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, with_config

from nas import serialization
from nas.pareto.dominance import hypervolume, undominated
from nas.results import schemas
from nas.results.front import Answer, Key
from nas.results.query import Query
from nas.results.types import Trial, Trials
from nas.shape import hf_config
from nas.store import Estimator, SearchRecord, Snapshot, TrialRecord, columns
from nas.store.records import TrialState

# Beside the fronts and the baseline, an overview has evenly spread trials, and failed or infeasible ones.
MOST_OTHERS, MOST_ENDED = 400, 100
MOST_CURVES, MOST_STEPS = 200, 60
# With fewer complete trials, any knob explains most of an objective by chance.
LEAST_FOR_IMPORTANCE = 6


@with_config(serialization.ALL_FIELDS)
@dataclass(frozen=True)
class Overview:
    """What the dashboard and the report show of a search."""

    summary: schemas.Search
    trials: Trials
    configs: Annotated[dict[str, dict[str, Any]], Field(description="By trial, its Hugging Face config.")]
    curves: Annotated[
        dict[str, list[list[int | float]]], Field(description="By trial, tokens and training loss.")
    ]
    importance: Annotated[
        dict[str, dict[str, float]], Field(description="By objective and knob, the variance explained.")
    ]
    hypervolume: list[dict[str, int | float]]
    rule: Annotated[
        dict[str, Any] | None,
        Field(description="What the page needs to recommend a shape as the commands do."),
    ] = None


def summary(search: SearchRecord) -> schemas.Search:
    estimator, stats = Estimator(search), search.stats
    progress = dict(search.progress or {})
    # A released client refuses further keys in `progress`.
    share, left = progress.pop("share", None), progress.pop("seconds_left", None)
    return schemas.Search(
        name=search.name,
        state=search.state,
        spec=search.spec.to_dict(),
        counts={state: stats.counts.get(state, 0) for state in get_args(TrialState)},
        reason=search.reason,
        created=search.created.isoformat(timespec="seconds"),
        trials_wanted=search.trials_wanted or search.spec.run.trials,
        active=search.active,
        progress=progress or None,
        share_done=share,
        seconds_left=left,
        job=_job(search),
        revision=search.revision,
        front=sorted(search.front),
        measurements=stats.measurements,
        reused=stats.reused,
        seconds=search.spent_before[0] + search.seconds,
        compute_seconds=search.spent_before[1] + search.compute,
        data_fingerprint=search.inputs.get("data"),
        metrics={
            name: asdict(metric) | {"noise": noise.sd if (noise := estimator.noise(name)).dof else None}
            for name, metric in search.metrics.items()
        },
        environment=search.environment,
    )


def _job(search: SearchRecord) -> schemas.Job | None:
    if (job := search.job) is None:
        return None
    described = schemas.Job(kind=job.kind, state="done", error=job.error, exit_status=job.exit_status)
    if job.pending:
        described["state"] = "running" if search.held else "queued"
    elif job.error is not None:
        described["state"] = "failed"
    return described


def measurements(snapshot: Snapshot, id: int) -> list[dict[str, Any]]:
    readings = snapshot.trial(id).readings
    return [
        {"metric": reading.metric, "tokens": reading.tokens, "seed": reading.seed, "reused": reading.reused}
        | asdict(replace(reading.outcome, details=details))
        | {"conditions": snapshot.search.metrics[reading.metric].conditions}
        for reading, details in zip(readings, snapshot.details(readings), strict=True)
    ]


def overview(snapshot: Snapshot) -> Overview:
    search, answer = snapshot.search, Answer([snapshot], Query())
    front = [key.id for key in answer.shown]
    stock = sorted(search.stock_front)[:MOST_OTHERS]
    count = search.stats.trials
    others = np.linspace(1, count, min(count, MOST_OTHERS)).round().astype(int).tolist()
    ended = snapshot.ids(0, MOST_ENDED, ["failed"]) + snapshot.ids(0, MOST_ENDED, ["infeasible"])
    baseline = [search.stats.baseline] if search.stats.baseline else []
    keys = [Key(0, id) for id in dict.fromkeys([*baseline, *front, *stock, *others, *ended])]
    trials = answer.trials(sorted(keys))
    sampled, context = set(others), search.spec.serving.resolve(gpu=False).context
    complete = [
        trial for trial in trials if trial.state == "complete" and trial.knobs and trial.id in sampled
    ]
    return Overview(
        summary=summary(search),
        trials=trials,
        configs={
            str(trial.id): hf_config(trial.shape, context, search.config_for(trial.shape)) for trial in trials
        },
        curves=_curves(snapshot, [trial.record for trial in answer.load(keys[:MOST_CURVES])]),
        importance={name: _importance(complete, name) for name in answer.names},
        hypervolume=_hypervolume_history(snapshot, answer.names) if front else [],
        rule={
            "axes": [axis._asdict() for axis in answer.axes],
            "matches_baseline": answer.baseline_to_match is not None,
        },
    )


def _curves(snapshot: Snapshot, records: Sequence[TrialRecord]) -> dict[str, Any]:
    """By trial, the learning curve of its longest run, preferring the search's own quality metric."""
    metrics = snapshot.search.metrics.values()
    quality = {metric.name for metric in metrics if metric.role == "quality" and metric.kind == "direct"}
    longest = {}
    for record in records:
        if runs := [reading for reading in record.readings if reading.ok and reading.tokens]:
            longest[str(record.id)] = max(runs, key=lambda run: (run.metric in quality, run.tokens))
    curves = [details.get("curve") for details in snapshot.details(list(longest.values()))]
    return {id: curve for id, curve in zip(longest, curves, strict=True) if _is_curve(curve)}


def _is_curve(points: Any) -> bool:
    """Whether this is a list of pairs of numbers. A plug-in's details can hold anything."""
    if not isinstance(points, list) or not 0 < len(points) <= 10_000:
        return False
    return all(isinstance(point, list) and len(point) == 2 and _are_numbers(point) for point in points)


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _importance(trials: Sequence[Trial], name: str) -> dict[str, float]:
    """For each knob that varied, the share of the objective's variance that it explains by itself.

    That is the adjusted R squared of a parabola in the knob's rank, or of a mean for each choice.
    """
    trials = [trial for trial in trials if name in trial.metrics]
    values = np.array([trial.metrics[name].value for trial in trials])
    if len(trials) < LEAST_FOR_IMPORTANCE or not np.ptp(values):
        return {}
    shares = {}
    for knob in trials[0].knobs or ():
        design = _design_matrix([(trial.knobs or {}).get(knob) for trial in trials])
        if 1 < design.shape[1] <= len(values) / 2:
            residuals = values - design @ np.linalg.lstsq(design, values)[0]
            unexplained = residuals @ residuals / (len(values) - design.shape[1])
            shares[knob] = max(0.0, float(1 - unexplained / values.var(ddof=1)))
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _design_matrix(settings: Sequence[Any]) -> NDArray[np.float64]:
    numeric = _are_numbers(settings)
    choices, indices = np.unique(settings if numeric else list(map(str, settings)), return_inverse=True)
    if numeric and len(choices) > 3:
        return np.vander(indices / len(choices), 3).astype(float)
    return np.asarray(indices[:, None] == np.arange(len(choices)), float)


def _hypervolume_history(snapshot: Snapshot, names: Sequence[str]) -> list[dict[str, float]]:
    """The share of the final hypervolume that had been found, as the trials were completed."""
    rows = snapshot.table.rows_by_completion(names)
    completed = snapshot.table.column(columns.COMPLETED)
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
