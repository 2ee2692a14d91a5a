"""What a search would cost, for `--dry-run`."""

from contextlib import closing
from typing import Any

from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.candidate_filter import CandidateFilter
from nas.engine.plan.full_size import detectable_gaps, sample_shapes
from nas.engine.plan.plan import Plan
from nas.engine.plan.planner import expected_front, trials_by_rung
from nas.engine.plan.resources import BASE_MEMORY, WORKER_MEMORY

_MAX_COUNTED = 2_000
_SAMPLES = 8
_CORPUS_SIZES = ("train_tokens", "validation_tokens", "vocab")
# Beyond this many FLOPs per step, timing a few steps on a CPU takes too long.
_QUICK_FLOPS = 2e11


def estimate_cost(plan: Plan) -> dict[str, Any]:
    with closing(Sandbox()) as sandbox:
        candidates = CandidateFilter(plan, sandbox)
        shapes = [draw.shape for draw in candidates.draw(_MAX_COUNTED)]
        all_counted = candidates.exhausted
    if not shapes:
        candidates.require_any()
    space, capacity, corpus = plan.space, plan.capacity, plan.context.corpus
    trials = candidates.possible_trials(shapes, plan.trials)
    rate = _tokens_per_second(plan)
    tokens = _tokens_by_phase(plan, trials)
    detectable, prior_alone = _detectable_gaps(plan, trials)
    on_host = capacity.tensor_memory if plan.context.proxy.device == "cpu" else 0
    return {
        "space": {
            "kind": plan.spec.space.kind,
            "shapes": len(shapes),
            "all_counted": all_counted,
            "knobs": {name: str(knob) for name, knob in space.knobs.items() if not space.listed},
        },
        "corpus": corpus and {key: getattr(corpus, key) for key in _CORPUS_SIZES},
        "notes": [
            *space.notes,
            *(corpus.notes if corpus else ()),
            *(plan.proxy_plan.notes if plan.proxy_plan else ()),
        ],
        "plan": plan.proxy_plan and plan.proxy_plan.to_dict(),
        "detectable_gap": detectable,
        "prior_gap": prior_alone,
        "baseline": space.baseline and space.baseline.to_dict(),
        "proxy": plan.rungs[-1].shrinking and plan.reference_proxy.to_dict(),
        "samples": [shape.to_dict() for shape in shapes[:_SAMPLES]],
        "trials": trials,
        "rungs": [rung.tokens for rung in plan.rungs] if any(tokens.values()) else [],
        "workers": capacity.workers,
        "memory": {
            "host": BASE_MEMORY + capacity.workers * (WORKER_MEMORY + on_host),
            "job": capacity.tensor_memory,
        },
        "tokens_per_second": rate,
        "phases": {
            name: {"tokens": count, "seconds": rate and count / rate / capacity.workers}
            for name, count in tokens.items()
        },
        "not_estimated": [
            name
            for name, objective in plan.objectives.items()
            if objective.metric.cost != "instant"
            and not objective.trains
            and not (plan.proxy_plan and objective.metric.cost == "timed" and objective.needs != "shape")
        ],
    }


def _detectable_gaps(plan: Plan, trials: int) -> tuple[float | None, float | None]:
    if plan.proxy_plan is not None:
        return plan.proxy_plan.detectable_gap, plan.proxy_plan.prior_gap
    if plan.full_size is None:
        return None, None
    samples = sample_shapes(plan.space, plan.context.folder)
    return detectable_gaps(plan.full_size, plan.space, samples, trials, plan.steps)


def _tokens_by_phase(plan: Plan, trials: int) -> dict[str, int]:
    expensive = plan.of_cost("expensive")
    if not any(objective.trains or objective.needs == "trained" for objective in expensive):
        return {"searching": 0, "confirming": 0}
    reaching = trials_by_rung(trials, len(plan.rungs))
    front = min(reaching[-1], expected_front(plan.spec, trials))
    repeated = reaching[-1] if plan.spec.run.confirm == "all" else front
    repeats = repeated * (max(objective.metric.repeats for objective in expensive) - 1)
    phases = {
        "searching": sum(count * rung.tokens for count, rung in zip(reaching, plan.rungs, strict=True)),
        "confirming": min(repeats, plan.max_repeats(trials)) * plan.rungs[-1].tokens,
    }
    if (ladder := plan.spec.ladder) is not None:
        # Counted in tokens of the search's own proxy. The search's own runs are reused.
        own_params = plan.reference_proxy.params.total
        done = {(objective.metric.setup, objective.metric.tokens) for objective in expensive}
        steps = [step for step in plan.steps if step.metric.role == "quality"]
        per_member = sum(
            params / own_params * fidelity.tokens
            for params, step in zip(ladder.params, steps, strict=True)
            for fidelity in step.fidelities
            if (step.metric.setup, fidelity.tokens) not in done
        )
        members = min(front + ladder.runners_up, reaching[-1])
        phases["ladder"] = round(members * ladder.seeds * per_member)
    return phases


def _tokens_per_second(plan: Plan) -> float | None:
    """The built-in trainer's speed on the reference's proxy, from a few steps or from the plan."""
    proxy, shape = plan.context.proxy, plan.reference_proxy
    if plan.proxy_plan is not None:
        return plan.rungs[-1].tokens / plan.proxy_plan.seconds(shape, plan.rungs[-1].tokens)
    step_flops = 3 * shape.flops_per_token(proxy.context) * proxy.batch_tokens
    too_slow = proxy.device == "cpu" and step_flops > _QUICK_FLOPS
    uses_trainer = any(objective.needs == "trained" for objective in plan.objectives.values())
    if too_slow or plan.capacity.address or not uses_trainer:
        return None
    from nas.training import new_model, training_throughput

    return training_throughput(new_model(shape, proxy, plan.spec.seed), proxy)
