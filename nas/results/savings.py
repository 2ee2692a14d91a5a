"""What one trial's family of shapes saves over another's at the same loss, from their ladders."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.results.types import Trial
from nas.scaling import Savings, Size, savings_at_equal_loss

_COSTS = ("flops", "kv_cache", "latency")

# By length, and then by step: each seed's loss.
Runs = Mapping[int, Mapping[str, list[float]]]


def savings(
    ours: Trial, theirs: Trial, measurements: Callable[[int], Sequence[Mapping[str, Any]]], loss: float | None
) -> Savings:
    """Both are taken at one length: the longest of those at which they have the most sizes."""
    runs = [_runs(each, measurements(each.id)) for each in (ours, theirs)]
    sizes, tokens = max((min(len(each.get(tokens, ())) for each in runs), tokens) for tokens in runs[0])
    if sizes < 2:
        raise BadInput(f"trials {ours.id} and {theirs.id} have no length at which both finished two sizes")
    family, reference = (
        [Size(losses, _costs(trial, step)) for step, losses in each[tokens].items()]
        for trial, each in zip((ours, theirs), runs, strict=True)
    )
    return savings_at_equal_loss(family, reference, loss)


def _runs(trial: Trial, measurements: Sequence[Mapping[str, Any]]) -> Runs:
    runs: defaultdict[int, dict[str, list[float]]] = defaultdict(dict)
    for each in measurements:
        name = MetricName.parse(each["metric"])
        if name.objective == "loss" and name.on_step and each["state"] == "ok":
            runs[each["tokens"]].setdefault(str(name.profile), []).append(each["value"])
    if not runs:
        raise BadInput(
            f"trial {trial.id} was not trained on a ladder; only the front, the runners-up and the baseline "
            "of a search with a [ladder] table are"
        )
    return runs


def _costs(trial: Trial, step: str) -> dict[str, float]:
    return {name: each.value for name in _COSTS if (each := trial.metrics.get(f"{name}@{step}"))}
