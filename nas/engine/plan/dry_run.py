"""What a search would cost, for `--dry-run`."""

import math
from contextlib import closing
from typing import Any

from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.candidates import CandidateFilter
from nas.engine.plan.plan import Plan
from nas.engine.plan.resources import BASE_MEMORY, WORKER_MEMORY
from nas.engine.search.confirm import repeat_cap

_COUNTED = 2_000
_SAMPLES = 8
# Beyond this many FLOPs a step, timing a few steps on a CPU is no longer a quick look.
_QUICK_FLOPS = 2e11
# The share of a rung's trials that go on, for want of results to tell.
_PROMOTED = 0.5


def forecast(plan: Plan) -> dict[str, Any]:
    with closing(Sandbox()) as sandbox:
        screen = CandidateFilter(plan, sandbox)
        shapes = [draw.shape for draw in screen.more(_COUNTED)]
        all_counted = screen.ran_out
    if not shapes:
        screen.require_any()
    domain, capacity = plan.domain, plan.capacity
    trials = screen.most_trials(shapes, plan.trials)
    rate = _tokens_per_second(plan)
    tokens = _tokens(plan, trials)
    on_host = capacity.job_memory if plan.setting.proxy.device == "cpu" else 0
    return {
        "space": {
            "kind": plan.spec.space.kind,
            "shapes": len(shapes),
            "all_counted": all_counted,
            "knobs": {name: str(knob) for name, knob in domain.knobs.items() if not domain.listed},
        },
        "baseline": domain.baseline and domain.baseline.to_dict(),
        "proxy": plan.setting.shrinking and plan.setting.proxy_shape(plan.setting.reference).to_dict(),
        "samples": [shape.to_dict() for shape in shapes[:_SAMPLES]],
        "trials": trials,
        "rungs": list(plan.rungs) if any(tokens.values()) else [],
        "workers": capacity.workers,
        "memory": {
            "host": BASE_MEMORY + capacity.workers * (WORKER_MEMORY + on_host),
            "job": capacity.job_memory,
        },
        "tokens_per_second": rate,
        "phases": {
            name: {"tokens": count, "seconds": rate and count / rate / capacity.workers}
            for name, count in tokens.items()
        },
        "not_estimated": [
            each.name
            for each in plan.instruments.values()
            if each.metric.cost != "instant" and not each.fidelity
        ],
    }


def _tokens(plan: Plan, trials: int) -> dict[str, int]:
    expensive = plan.of_cost("expensive")
    if not any(each.fidelity or each.needs == "trained" for each in expensive):
        return {"searching": 0, "confirming": 0}
    reaching = [math.ceil(trials * _PROMOTED**rung) for rung in range(len(plan.rungs))]
    # Of n random points in k dimensions, about 1 + ln(n)^(k-1) / (k-1)! are on the front.
    others = len(plan.spec.objectives) - 1
    front = min(reaching[-1], round(1 + math.log(trials) ** others / math.factorial(others)) + 1)
    repeated = reaching[-1] if plan.spec.run.confirm == "all" else front
    repeats = repeated * (max(each.metric.repeats for each in expensive) - 1)
    phases = {
        "searching": sum(count * tokens for count, tokens in zip(reaching, plan.rungs, strict=True)),
        "confirming": min(repeats, repeat_cap(plan, trials)) * plan.rungs[-1],
    }
    if (ladder := plan.spec.ladder) is not None:  # in tokens of the search's own proxy
        own = plan.setting.proxy_shape(plan.setting.reference).params.total
        loss, steps = plan.instruments["loss"].metric, (each.metric for each in plan.steps if each.fidelity)
        runs = (
            params / own * tokens
            for params, step in zip(ladder.params, steps, strict=True)
            for tokens in ladder.tokens
            if (step.setup, tokens) != (loss.setup, loss.tokens)  # the search's own runs serve
        )
        members = min(front + ladder.runners_up, reaching[-1])
        phases["ladder"] = round(members * ladder.seeds * sum(runs))
    return phases


def _tokens_per_second(plan: Plan) -> float | None:
    """The built-in trainer's speed on the reference shape, from a few steps."""
    proxy, shape = plan.setting.proxy, plan.setting.proxy_shape(plan.setting.reference)
    slow = (
        proxy.device == "cpu" and 3 * shape.flops_per_token(proxy.context) * proxy.batch_tokens > _QUICK_FLOPS
    )
    if (
        slow
        or plan.capacity.address
        or not any(each.needs == "trained" for each in plan.instruments.values())
    ):
        return None
    from nas.training import new_model, training_throughput

    return training_throughput(new_model(shape, proxy, plan.spec.seed), proxy)
