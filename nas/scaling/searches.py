"""The training runs of stored searches, as rows for a fit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.plugins.revisions import faults, proxy_revisions
from nas.scaling.form import VARIABLES
from nas.scaling.runs import Rows, load_rows
from nas.shape import Shape
from nas.spec.schema import STORED, Spec

# Losses are on one scale if these conditions are equal. Sizes, lengths and batches may differ.
_SHARED = ("data", "vocab", "context", "recipe", "recipe_version", "options")


@runtime_checkable
class StoredSearch(Protocol):
    """The part of `nas.Search` that a fit reads. That class is in a higher layer."""

    name: str

    def summary(self) -> dict[str, Any]: ...
    def trials(self) -> Iterable[Any]: ...
    def measurements(self, id: int) -> list[dict[str, Any]]: ...


def runs_of(searches: Sequence[StoredSearch]) -> Rows:
    """Return a row for each rung, seed and ladder step. A measurement that searches share counts once."""
    summaries = [search.summary() for search in searches]
    _require_comparable(summaries)
    several = len(searches) > 1
    rows: dict[object, dict[str, Any]] = {}
    for search, summary in zip(searches, summaries, strict=True):
        metrics = [_quality_metric(summary)["name"]]
        metrics += [name for name, metric in summary["metrics"].items() if _is_quality(metric, "step")]
        trials = list(search.trials())
        if several:
            _require_right(summary, (trial.shape for trial in trials))
        for trial in trials:
            place = f"{search.name}:{trial.id}" if several else trial.id
            for run in search.measurements(trial.id):
                if run["metric"] in metrics and run["state"] == "ok" and run["source"] != "predicted":
                    row = _trained_model(run, trial.shape)
                    row |= {"tokens": _trained_tokens(run, search.name), "loss": run["value"]}
                    rows.setdefault((*row.values(), run["seed"]), row | {"trial": place})
    names = ", ".join(repr(search.name) for search in searches)
    origin = f"the searches {names}" if several else f"the search {names}"
    if not rows:
        raise BadInput(f"{origin}: no training run has finished; fit the law once some have")
    columns = {name: name for name in (*VARIABLES, "loss")}
    found = load_rows(rows.values(), need_loss=True, columns=columns, origin=origin)
    return replace(found, unit="trial", places=[row["trial"] for row in found.rows])


def _is_quality(metric: Mapping[str, Any], kind: str) -> bool:
    return (metric["role"], metric["kind"]) == ("quality", kind)


def _quality_metric(summary: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the definition of the search's own measure of quality, under no serving profile."""
    for name, metric in summary["metrics"].items():
        if _is_quality(metric, "direct") and not MetricName.parse(name).profile:
            return dict(metric)
    raise BadInput(f"the search {summary['name']!r} has measured no loss, so there is nothing to fit")


def _trained_model(run: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
    """Describe the model that was trained: a proxy may be smaller, or have another vocabulary."""
    if run["source"] == "proxy" and "proxy" in run["details"]:
        return dict(run["details"]["proxy"])
    return {"depth": shape.depth, "width": shape.mean_width, "params": shape.params.total}


def _trained_tokens(run: Mapping[str, Any], search: str) -> float:
    """Return the tokens that the run really saw. At equal FLOPs or time, they differ by shape."""
    if isinstance(tokens := run["details"].get("tokens"), int | float):
        return tokens
    if run["tokens"] is None or run["conditions"].get("equal", "tokens") != "tokens":
        raise BadInput(
            f"the loss of {search!r} does not say how many tokens it trained on; have its objective return "
            'them in its details, as "tokens"'
        )
    return float(run["tokens"])


def _require_comparable(summaries: Sequence[Mapping[str, Any]]) -> None:
    first = _quality_metric(summaries[0])
    for summary in summaries[1:]:
        other = _quality_metric(summary)
        differences = [key for key in ("objective", "version") if first[key] != other[key]]
        differences += [
            key for key in _SHARED if first["conditions"].get(key) != other["conditions"].get(key)
        ]
        if differences:
            raise BadInput(
                f"the losses of {summaries[0]['name']!r} and {summary['name']!r} differ in "
                f"{' and '.join(differences)}, so one law cannot hold both; fit them apart"
            )


def _require_right(summary: Mapping[str, Any], shapes: Iterable[Shape]) -> None:
    """Refuse a search that was stored without revisions, if its losses needed them."""
    metric = _quality_metric(summary)
    if metric.get("revisions"):
        return
    contexts = Spec.model_validate(summary["spec"], context=STORED).contexts
    current = proxy_revisions(metric["conditions"], contexts)
    if wrong := faults({}, current, shapes):
        raise BadInput(f"{summary['name']!r} is from a version in which {wrong[0]}; leave it out")
