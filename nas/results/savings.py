"""What one trial's family of shapes saves over another's at the same loss, from their ladders."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.results.types import Trial
from nas.scaling import Savings, Size, savings_at_equal_loss

# By length, and then by step: each seed's loss.
Runs = Mapping[int, Mapping[str, list[float]]]


def savings(
    ours: Trial,
    theirs: Trial,
    definitions: Mapping[str, Mapping[str, Any]],
    measurements: Callable[[int], Sequence[Mapping[str, Any]]],
    loss: float | None,
) -> Savings:
    """Both are taken at one length: the longest of those at which they have the most sizes."""
    steps = {name: metric["role"] for name, metric in definitions.items() if metric["kind"] == "step"}
    quality = [name for name, role in steps.items() if role == "quality"]
    costs = [MetricName.parse(name) for name, role in steps.items() if role != "quality"]
    runs = [_runs(trial, quality, measurements(trial.id)) for trial in (ours, theirs)]
    sizes, tokens = max((min(len(own.get(tokens, ())) for own in runs), tokens) for tokens in runs[0])
    if sizes < 2:
        raise BadInput(f"trials {ours.id} and {theirs.id} have no length at which both finished two sizes")
    family, reference = (
        [Size(losses, _costs(trial, costs, step)) for step, losses in own[tokens].items()]
        for trial, own in zip((ours, theirs), runs, strict=True)
    )
    return savings_at_equal_loss(family, reference, loss)


def _runs(trial: Trial, quality: Sequence[str], measurements: Sequence[Mapping[str, Any]]) -> Runs:
    runs: defaultdict[int, dict[str, list[float]]] = defaultdict(dict)
    for run in measurements:
        if run["metric"] in quality and run["state"] == "ok":
            step = str(MetricName.parse(run["metric"]).profile)
            runs[run["tokens"]].setdefault(step, []).append(run["value"])
    if not runs:
        raise BadInput(
            f"trial {trial.id} was not trained on a ladder; only the front, the runners-up and the baseline "
            "of a search with a [ladder] table are"
        )
    return runs


def _costs(trial: Trial, names: Sequence[MetricName], step: str) -> dict[str, float]:
    known = [name for name in names if name.profile == step and name.base in trial.metrics]
    return {name.objective: trial.metrics[name.base].value for name in known}
