"""What one trial's family of shapes saves over another's at the same loss, from their ladders."""

from itertools import count

from nas.client.results import Trial
from nas.errors import BadInput
from nas.scaling import Rung, Savings, savings_at_equal_loss

_COSTS = ("flops", "kv_cache", "latency")


def savings(ours: Trial, theirs: Trial, loss: float | None) -> Savings:
    if ours.id == theirs.id:
        raise BadInput(
            f"trial {ours.id} would be compared with itself; name another with --trial or --against"
        )
    return savings_at_equal_loss(_ladder(ours), _ladder(theirs), loss)


def _ladder(trial: Trial) -> list[Rung]:
    """A rung for each size, at the longest length."""
    rungs = []
    for step in count(1):
        loss = trial.metrics.get(f"loss@step{step}")
        if loss is None or loss.conditions["tokens"] != trial.metrics["loss@step1"].conditions["tokens"]:
            break
        costs = {name: each.value for name in _COSTS if (each := trial.metrics.get(f"{name}@step{step}"))}
        rungs.append(Rung([loss.value], costs))
    if len(rungs) < 2:
        raise BadInput(
            f"trial {trial.id} was not trained on a ladder; only the front, the runners-up and the baseline "
            "of a search with a [ladder] table are"
        )
    return rungs
