"""What a running search tells whoever is watching."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nas.shape.summary import summary
from nas.store import Estimator, Reading, SearchRecord, TrialRecord
from nas.units import format_count, format_quantity


@dataclass(frozen=True)
class Progress:
    """`done` of `total` steps of the phase, jobs `running`, and the size of the `front`. `line` is news."""

    phase: str
    done: int = 0
    total: int = 0
    running: int = 0
    front: int = 0
    line: str | None = None


Notify = Callable[[Progress], None]
_LENGTHS = {"tokens": "tokens", "flops": "tokens' FLOPs", "time": "tokens' time"}


def describe(search: SearchRecord, trial: TrialRecord, readings: Sequence[Reading]) -> str | None:
    """A line about new readings, if they are worth one."""
    start = f"trial {trial.id}  {summary(trial.shape)}"
    if trial.state in ("failed", "infeasible"):
        return f"{start}  {trial.state}: {trial.reason}"
    if bad := [each for each in readings if not each.ok]:
        return f"{start}  {bad[0].metric} {bad[0].outcome.state}: {bad[0].outcome.error}"
    if not (trained := [each for each in readings if each.tokens is not None]):
        return None
    estimator, first = Estimator(search), trained[0]
    values = (
        f"{each.metric} {format_quantity(estimator.value_of(each, each.metric), estimator.unit(each.metric))}"
        for each in trained
    )
    seed = f", seed {first.seed}" * (first.seed != search.spec.seed)
    unit = _LENGTHS[search.spec.proxy.equal]
    length = f" at {format_count(first.tokens or 0)} {unit}" * search.metrics[first.metric].by_tokens
    return f"{start}  {', '.join(values)}{length}{seed}{' (reused)' * first.reused}"
