"""The training runs of stored searches, as rows for a fit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.scaling.runs import Rows, load_rows
from nas.shape import Shape

# The conditions under which losses are on one scale. Sizes, lengths and batches may differ.
_SHARED = ("data", "vocab", "context", "recipe", "recipe_version", "options")


@runtime_checkable
class Stored(Protocol):
    """What a fit reads of a `nas.Search`, which is on a floor above."""

    name: str

    def summary(self) -> dict[str, Any]: ...
    def trials(self) -> Iterable[Any]: ...
    def measurements(self, id: int) -> list[dict[str, Any]]: ...


def runs_of(searches: Sequence[Stored]) -> Rows:
    """A row for each rung, seed and ladder step. A measurement that searches share counts once."""
    _require_alike([search.summary() for search in searches])
    rows: dict[object, dict[str, Any]] = {}
    for search in searches:
        for trial in search.trials():
            for each in filter(_is_run, search.measurements(trial.id)):
                row = _proxy(each, trial.shape)
                row |= {"tokens": _tokens(each, search.name), "loss": each["value"]}
                place = f"{search.name}:{trial.id}" if len(searches) > 1 else trial.id
                rows.setdefault((*row.values(), each["seed"]), row | {"trial": place})
    origin = f"the search{'es' * (len(searches) > 1)} {', '.join(repr(each.name) for each in searches)}"
    if not rows:
        raise BadInput(f"{origin}: no training run has finished; fit the law once some have")
    found = load_rows(rows.values(), need_loss=True, origin=origin)
    return replace(found, unit="trial", places=[row["trial"] for row in found.rows])


def _is_run(measurement: Mapping[str, Any]) -> bool:
    trained = measurement["state"] == "ok" and measurement["source"] != "predicted"
    name = MetricName.parse(measurement["metric"])
    return trained and name.objective == "loss" and (name.profile is None or name.on_step)


def _proxy(measurement: Mapping[str, Any], shape: Shape) -> dict[str, Any]:
    """The model that was trained, which may be smaller than the trial's, or have another vocabulary."""
    if measurement["source"] == "proxy" and "proxy" in measurement["details"]:
        return dict(measurement["details"]["proxy"])
    return {"depth": shape.depth, "width": shape.mean_width, "params": shape.params.total}


def _tokens(measurement: Mapping[str, Any], search: str) -> float:
    """Those really trained on: at equal FLOPs or time, each shape has its own count."""
    if isinstance(tokens := measurement["details"].get("tokens"), int | float):
        return tokens
    if measurement["tokens"] is None or measurement["conditions"].get("equal", "tokens") != "tokens":
        raise BadInput(
            f"the loss of {search!r} does not say how many tokens it trained on; have its objective return "
            'them in its details, as "tokens"'
        )
    return float(measurement["tokens"])


def _require_alike(summaries: Sequence[Mapping[str, Any]]) -> None:
    for summary in summaries:
        if "loss" not in summary["metrics"]:
            raise BadInput(f"the search {summary['name']!r} has measured no loss, so there is nothing to fit")
        if differences := list(_differences(summaries[0]["metrics"]["loss"], summary["metrics"]["loss"])):
            raise BadInput(
                f"the losses of {summaries[0]['name']!r} and {summary['name']!r} differ in "
                f"{' and '.join(differences)}, so one law cannot hold both; fit them apart"
            )


def _differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    yield from (key for key in ("objective", "version") if ours[key] != theirs[key])
    yield from (key for key in _SHARED if ours["conditions"].get(key) != theirs["conditions"].get(key))
