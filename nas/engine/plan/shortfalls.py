"""What a plan lacks in text, memory or batch. A search says it at its start, and so does a dry run."""

from collections.abc import Iterator
from dataclasses import replace

from nas.engine.plan.plan import Plan
from nas.engine.plan.planner import usual_batch
from nas.units import format_count, format_quantity

_WORTH_SAYING = 1.5  # times as fast


def text_needs(plan: Plan) -> dict[str, int] | None:
    """In tokens: what the longest run reads, what the compute could use, and what the corpus has."""
    chosen, corpus = plan.proxy_plan, plan.context.corpus
    unplanned = len(chosen.larger_steps) if chosen else 0
    objectives = plan.all_objectives[: len(plan.all_objectives) - unplanned]
    trained = [objective for objective in objectives if objective.trains or objective.needs == "trained"]
    if corpus is None or not trained:
        return None
    needed = max(objective.full_fidelity.tokens for objective in trained)
    wanted = max(needed, (chosen and chosen.text_wanted) or 0)
    return {"needed": needed, "wanted": wanted, "available": corpus.train_tokens}


def shortfalls(plan: Plan) -> Iterator[str]:
    """Where the text, the memory or the batch is too small for the runs that the spec asks for."""
    text, proxy = text_needs(plan), plan.context.proxy
    said = plan.proxy_plan is not None and plan.spec.ladder is None
    if text and text["needed"] > text["available"] and not said:
        yield (
            f"A run of {format_count(text['needed'])} tokens reads the corpus, of "
            f"{format_count(text['available'])}, {text['needed'] / text['available']:,.1f} times, "
            "which favours shapes that memorise. Give more text (--data), or train on fewer tokens."
        )
    memory, needed = plan.capacity.environment["memory"], plan.capacity.tensor_memory
    trains = any(objective.needs == "trained" for objective in plan.all_objectives)
    if trains and proxy.device == "cpu" and needed > memory:
        yield (
            f"A trial takes about {format_quantity(needed, 'bytes')}, and the machine has "
            f"{format_quantity(memory, 'bytes')}, so the system may kill it. Lower proxy.batch_tokens."
        )
    yield from _idle_gpu(plan)


def _idle_gpu(plan: Plan) -> Iterator[str]:
    """The default batch suits a CPU. A manual plan has `workers` only if it trains on GPUs."""
    proxy, workers, last = plan.context.proxy, plan.workers, plan.rungs[-1]
    if workers is None or workers.own_trainer or plan.proxy_plan or plan.spec.proxy.batch_tokens:
        return
    large = replace(proxy, batch_tokens=max(proxy.batch_tokens, usual_batch(last.tokens, "cuda")))
    now, then = (
        workers.speed(settings).seconds(plan.reference_proxy, last.tokens) for settings in (proxy, large)
    )
    if now > _WORTH_SAYING * then:
        yield (
            f"A batch of {proxy.batch_tokens:,} tokens leaves much of the GPU idle. With proxy.plan = "
            f'"auto", which chooses the batch and its learning rates, runs would be {now / then:.1f} times '
            "as fast."
        )
