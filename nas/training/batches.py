"""How many windows each step takes. Nothing here loads PyTorch.

The batch starts small and doubles twice. Early in a run, more steps teach more than larger ones do,
and it is only once a model is past its first steep fall that its loss says much about its shape.
"""

from collections.abc import Mapping

from nas.settings import Proxy

# So many steps at a quarter of the batch, and so many at half.
RAMP = ((256, 4), (384, 2))


def batch_rows(proxy: Proxy, divisor: int = 1) -> int:
    return max(1, proxy.batch_tokens // proxy.context // divisor)


def phases(proxy: Proxy, steps: int) -> list[tuple[int, int]]:
    """The first `steps` steps, as (how many steps, rows in each) for each size of batch."""
    found = []
    for length, divisor in RAMP:
        found.append((min(steps, length), batch_rows(proxy, divisor)))
        steps = max(0, steps - length)
    return [*found, (steps, batch_rows(proxy))]


def rows_in(proxy: Proxy, steps: int) -> int:
    """How many windows the first `steps` steps take."""
    return sum(count * rows for count, rows in phases(proxy, steps))


def steps_within(proxy: Proxy, budget: float, costs: Mapping[int, float]) -> int:
    """The number of steps, at least one, that comes closest to `budget`. `costs` are a step's, by rows."""
    steps = 0
    for length, divisor in RAMP:
        cost = costs[batch_rows(proxy, divisor)]
        if budget <= length * cost:
            return max(1, steps + round(budget / cost))
        steps, budget = steps + length, budget - length * cost
    return steps + round(budget / costs[batch_rows(proxy)])
