"""What one trial saves over another at equal loss: at full size, and at the sizes of a ladder."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.pareto.gap import difference, gaps_among
from nas.results.schemas import Definitions
from nas.results.types import Trial
from nas.scaling.prior import Prior
from nas.scaling.savings import (
    FullSizeSavings,
    Savings,
    Size,
    savings_at_equal_loss,
    savings_at_full_size,
)
from nas.settings import Serving

Measurements = Callable[[int], Sequence[Mapping[str, Any]]]
# By training length, and then by ladder step: each seed's loss.
Runs = Mapping[int, Mapping[str, list[float]]]


def savings(
    ours: Trial, theirs: Trial, definitions: Definitions, measurements: Measurements, loss: float | None
) -> Savings:
    """Both answers, or the one that can be given. `loss` is the one to compare the ladders at."""
    kinds = {(metric["kind"], metric["role"] == "quality") for metric in definitions.values()}
    has_ladder = ("step", False) in kinds  # an automatic plan has steps too, but no costs at their sizes
    if not has_ladder and loss is not None:
        raise BadInput("loss: only a search with a [ladder] can be compared at a given loss; leave it out")
    try:
        full_size = _at_full_size(ours, theirs, definitions)
    except BadInput as error:
        if not has_ladder:
            raise
        found = _on_ladder(ours, theirs, definitions, measurements, loss)
        return replace(found, warnings=[*found.warnings, f"Nothing is given at full size: {error}."])

    warnings = []
    if has_ladder:
        try:
            return replace(_on_ladder(ours, theirs, definitions, measurements, loss), full_size=full_size)
        except BadInput as error:
            if loss is not None:
                raise
            warnings.append(f"Nothing is given at the ladder's sizes: {error}.")
    return Savings(None, None, full_size.costs, warnings, full_size)


def _at_full_size(ours: Trial, theirs: Trial, definitions: Definitions) -> FullSizeSavings:
    name, gap = _gap(ours, theirs, definitions)
    conditions = definitions[name]["conditions"]
    found = savings_at_full_size(
        ours.shape,
        theirs.shape,
        gap,
        conditions["tokens"],
        _serving(definitions, conditions),
        _caches(ours, theirs, definitions),
    )
    if conditions.get("prior") in (None, Prior.default().fingerprint):
        return found
    note = "The gap is the search's own, but how loss falls with size is taken from the published runs."
    return replace(found, warnings=[*found.warnings, note])


def _gap(ours: Trial, theirs: Trial, definitions: Definitions) -> tuple[str, tuple[float, float, float]]:
    """A metric that predicts both at full size, and by it our loss in % above theirs, with its interval."""
    derived = [name for name, metric in definitions.items() if metric["kind"] == "derived"]
    if not derived:
        raise BadInput(
            "this search predicts no loss at full size; set budget.tokens, and search or track loss_gap"
        )
    gaps = gaps_among(ours.metrics)
    for name in sorted(derived, key=lambda name: name not in gaps):
        if name in ours.metrics and name in theirs.metrics:
            found = difference(ours.metrics[name], theirs.metrics[name], "min")
            assert found.low is not None and found.high is not None
            # A gap is in % above the baseline, so 100 more is the loss in % of the baseline's.
            level = theirs.metrics[name].value + (100 if name in gaps else 0)
            return name, (100 * found.change / level, 100 * found.low / level, 100 * found.high / level)
    lacking = theirs if derived[0] in ours.metrics else ours
    raise BadInput(f"trial {lacking.id} has no {derived[0]}; choose a trial that has one")


def _serving(definitions: Definitions, predicted_at: Mapping[str, Any]) -> Serving:
    """The settings that the search counted its own sizes at, if it counted any."""
    settings = {"context": predicted_at.get("context", Serving.context)}
    for name, metric in definitions.items():
        if metric["role"] == "size" and (metric["kind"] == "step" or not MetricName.parse(name).profile):
            settings |= metric["conditions"]
    return Serving(**{key: settings[key] for key in ("context", "batch", "kv_dtype") if key in settings})


def _caches(ours: Trial, theirs: Trial, definitions: Definitions) -> tuple[float, float] | None:
    """The sizes that the search's runtime gave, as it may pad a cache."""
    for name, metric in definitions.items():
        is_cache = (metric["role"], metric["unit"], MetricName.parse(name).profile) == ("size", "bytes", None)
        if is_cache and name in ours.metrics and name in theirs.metrics:
            return ours.metrics[name].value, theirs.metrics[name].value
    return None


def _on_ladder(
    ours: Trial, theirs: Trial, definitions: Definitions, measurements: Measurements, loss: float | None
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
