"""What a search would cost, for `--dry-run`."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from nas.engine.fidelity import Fidelity
from nas.engine.measure.sandbox import Sandbox
from nas.engine.plan.candidate_filter import CandidateFilter
from nas.engine.plan.full_size import detectable_gaps, sample_shapes
from nas.engine.plan.plan import Plan, make_plan
from nas.engine.plan.planner import expected_front, timing_count, trials_by_rung
from nas.engine.plan.resources import BASE_MEMORY, WORKER_MEMORY
from nas.engine.plan.shortfalls import shortfalls, text_needs
from nas.engine.plan.speed import Speed, measured_slowdown
from nas.units import format_duration

# Shapes are counted up to this many: of a space, which must solve for each, and of a list.
_MAX_COUNTED, _MAX_LISTED = 100, 2_000
_SAMPLES = 8
_CORPUS_SIZES = ("train_tokens", "validation_tokens", "vocab")


class _Runs(NamedTuple):
    """So many runs at one fidelity, whose proxy is `size` times the search's own."""

    number: int
    fidelity: Fidelity
    size: float = 1.0


def estimate_cost(plan: Plan) -> dict[str, Any]:
    with closing(Sandbox()) as sandbox:
        candidates = CandidateFilter(plan, sandbox)
        most = _MAX_LISTED if plan.space.listed else _MAX_COUNTED
        shapes = [draw.shape for draw in candidates.draw(most, most_screened=most)]
        all_counted = candidates.exhausted
        candidates.require_any()
    space, capacity, corpus = plan.space, plan.capacity, plan.context.corpus
    trials = candidates.possible_trials(shapes, plan.trials)
    runs, rate = _runs_by_phase(plan, trials), _tokens_per_second(plan)
    cost = _cost(plan, trials, runs, rate)
    detectable, prior_alone = _detectable_gaps(plan, trials)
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
            *shortfalls(plan),
            *_overruns(plan, cost),
        ],
        "plan": plan.proxy_plan and plan.proxy_plan.to_dict(),
        "detectable_gap": detectable,
        "prior_gap": prior_alone,
        "baseline": space.baseline and space.baseline.to_dict(),
        "proxy": plan.rungs[-1].shrinking and plan.reference_proxy.to_dict(),
        "samples": [shape.to_dict() for shape in shapes[:_SAMPLES]],
        "trials": trials,
        "rungs": [rung.tokens for rung in plan.rungs] if any(runs.values()) else [],
        "workers": capacity.workers,
        "memory": _memory(plan),
        "tokens_per_second": rate,
        "phases": _phases(plan, runs, rate),
        "cost": cost,
        "text": text_needs(plan),
        "with_enough_text": _with_enough_text(plan, trials),
        "not_estimated": [
            name
            for name, objective in plan.objectives.items()
            if objective.metric.cost != "instant"
            and not objective.trains
            and not (plan.workers and objective.metric.cost == "timed" and objective.needs != "shape")
        ],
    }


def work_by_phase(plan: Plan, trials: int) -> list[float]:
    """In proportion: the work of searching, of confirming the front, and of any ladder."""
    runs = _runs_by_phase(plan, trials)
    if runs["searching"]:
        return [phase["tokens"] for phase in _phases(plan, runs, None).values()]
    repeated = any(objective.metric.repeats > 1 for objective in plan.objectives.values())
    return [max(trials, 1), timing_count(plan.spec, trials) - trials if repeated and trials else 0]


def _with_enough_text(plan: Plan, trials: int) -> dict[str, Any] | None:
    """The plan for a pool that the spec describes, if the text that is here holds it back."""
    if not (plan.spec.run.hardware and plan.proxy_plan and plan.proxy_plan.text_wanted):
        return None
    plan = make_plan(plan.spec, plan.context.folder, dry_run=True, enough_text=True)
    assert plan.proxy_plan is not None
    cost = _cost(plan, trials, _runs_by_phase(plan, trials), _tokens_per_second(plan))
    return {"plan": plan.proxy_plan.to_dict(), "cost": cost, "memory": _memory(plan)}


def _memory(plan: Plan) -> dict[str, Any]:
    capacity, gpu = plan.capacity, plan.workers and plan.workers.gpu
    on_host = capacity.tensor_memory if plan.context.proxy.device == "cpu" else 0
    return {
        "host": BASE_MEMORY + capacity.workers * (WORKER_MEMORY + on_host),
        "job": capacity.tensor_memory,
        "gpu": gpu.memory if gpu else None,
        "of_training": any(objective.needs == "trained" for objective in plan.all_objectives),
    }


def _detectable_gaps(plan: Plan, trials: int) -> tuple[float | None, float | None]:
    if plan.proxy_plan is not None:
        return plan.proxy_plan.detectable_gap, plan.proxy_plan.prior_gap
    if plan.full_size is None:
        return None, None
    samples = sample_shapes(plan.space, plan.context.folder)
    return detectable_gaps(plan.full_size, plan.space, samples, trials, plan.steps)


def _runs_by_phase(plan: Plan, trials: int) -> dict[str, list[_Runs]]:
    expensive = plan.of_cost("expensive")
    if not any(objective.trains or objective.needs == "trained" for objective in expensive):
        return {"searching": [], "confirming": []}
    reaching = trials_by_rung(trials, len(plan.rungs))
    front = min(reaching[-1], expected_front(plan.spec, trials))
    repeated = reaching[-1] if plan.spec.run.confirm == "all" else front
    repeats = repeated * (max(objective.metric.repeats for objective in expensive) - 1)
    phases = {
        "searching": list(map(_Runs, reaching, plan.rungs)),
        "confirming": [_Runs(min(repeats, plan.max_repeats(trials)), plan.rungs[-1])],
    }
    if (ladder := plan.spec.ladder) is not None:
        # The search's own runs are reused.
        done = {(objective.metric.setup, objective.metric.tokens) for objective in expensive}
        steps = [step for step in plan.steps if step.metric.role == "quality"]
        count, own = min(front + ladder.runners_up, reaching[-1]) * ladder.seeds, plan.reference_proxy
        phases["ladder"] = [
            _Runs(count, fidelity, params / own.params.total)
            for params, step in zip(ladder.params, steps, strict=True)
            for fidelity in step.fidelities
            if (step.metric.setup, fidelity.tokens) not in done
        ]
    return phases


def _run_seconds(plan: Plan, runs: _Runs, rate: float | None) -> float:
    """The compute of one of them. Without a model of the workers' speed, it follows from the `rate`."""
    fidelity = runs.fidelity
    if plan.workers is None:
        return runs.size * fidelity.tokens / rate if rate else 0.0
    return plan.run_seconds(plan.context.reference, fidelity)


def _phases(plan: Plan, runs: dict[str, list[_Runs]], rate: float | None) -> dict[str, dict[str, Any]]:
    """In tokens of the search's own proxy, and in seconds if the pool were always full."""
    return {
        name: {
            "tokens": round(sum(some.number * some.size * some.fidelity.tokens for some in phase)),
            "seconds": rate
            and sum(some.number * _run_seconds(plan, some, rate) for some in phase) / plan.compute_rate,
        }
        for name, phase in runs.items()
    }


def _cost(plan: Plan, trials: int, runs: dict[str, list[_Runs]], rate: float | None) -> dict[str, Any] | None:
    """The compute in seconds, and the wall time if each kind of run waits for the kind before."""
    if rate is None:
        return None
    workers, chosen = plan.workers, plan.proxy_plan
    # Each part is the seconds of some work, and those of its longest run.
    parts = [
        (some.number * (seconds := _run_seconds(plan, some, rate)), seconds)
        for name, phase in runs.items()
        for some in phase
        if chosen is None or name != "confirming"
    ]
    if chosen is not None:
        parts.append((chosen.split.get("repeats", 0), _run_seconds(plan, runs["confirming"][0], rate)))
    if chosen is not None and chosen.steps:
        largest = _Runs(1, plan.steps[len(chosen.steps) - 1].full_fidelity)
        parts.append((chosen.split.get("larger runs", 0), _run_seconds(plan, largest, rate)))
    if workers is not None:
        parts.append((workers.timing * timing_count(plan.spec, trials), workers.timing))
    seconds = sum(total for total, _ in parts) if chosen is None else sum(chosen.split.values())
    wall = sum(_wall_seconds(total, longest, plan.compute_rate) for total, longest in parts if total)
    cost = {"seconds": seconds, "allowed": chosen.compute if chosen else plan.spec.run.compute, "wall": wall}
    if workers is None or (gpu := workers.gpu) is None:
        return cost
    speed, tokens = workers.speed(plan.context.proxy), plan.rungs[-1].tokens
    # The GPUs that a second of compute takes.
    taken = max(
        objective.resources.get("GPU", 0) / objective.charge for objective in plan.of_cost("expensive")
    )
    return cost | {
        "hardware": gpu.hardware.name,
        "gpus": math.ceil(plan.compute_rate * taken),
        "gpu_hours": seconds * taken / 3600,
        "mode": None if workers.own_trainer else speed.mode(plan.reference_proxy, tokens),
    }


def _wall_seconds(total: float, longest: float, at_once: float) -> float:
    """The last runs leave some workers idle."""
    return total if at_once <= 1 else longest * math.ceil(round(total / longest / at_once, 6))


def _overruns(plan: Plan, cost: dict[str, Any] | None) -> Iterator[str]:
    """An automatic plan says so itself."""
    run = plan.spec.run
    for key, limit, needed in (("compute", run.compute, "seconds"), ("time", run.time, "wall")):
        if cost and limit and cost[needed] > limit and plan.proxy_plan is None:
            yield (
                f"The runs would take about {format_duration(cost[needed])}, and run.{key} is "
                f"{format_duration(limit)}, so the search will end early."
            )


def _tokens_per_second(plan: Plan) -> float | None:
    """The built-in trainer's speed on the reference's proxy, from the plan or from this machine's speed."""
    proxy, shape, tokens = plan.context.proxy, plan.reference_proxy, plan.rungs[-1].tokens
    uses_trainer = any(objective.needs == "trained" for objective in plan.objectives.values())
    if plan.workers is None and (plan.capacity.address or proxy.device != "cpu" or not uses_trainer):
        return None
    if plan.workers:
        return tokens / plan.run_seconds(plan.context.reference, plan.rungs[-1])
    return tokens / Speed(proxy, measured_slowdown(proxy.device)).seconds(shape, tokens)
