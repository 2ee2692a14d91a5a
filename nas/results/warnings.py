"""The warnings that come with a front, and the reason why a front is empty."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nas.pareto.estimate import Estimate
from nas.pareto.where import Condition
from nas.store import Snapshot, columns
from nas.store.index import FEW_TRIALS
from nas.units import format_count

# At a shorter context, fewer KV heads cost a proxy next to nothing.
KV_CONTEXT = 512
# With fewer tokens per parameter, proxies ranked shapes poorly in the benchmark of fidelity.
LEAST_TOKENS_PER_PARAM = 5
# Warn if the real run's tokens per parameter differ from the proxy's by more than this factor.
MOST_TOKEN_RATIO = 5


def front_warnings(
    snapshot: Snapshot,
    objectives: Sequence[str],
    unconfirmed: Sequence[int],
    member: Mapping[str, Estimate] | None,
    warned: Mapping[int, Sequence[str]],
) -> list[str]:
    """`unconfirmed` are members of the front, and `member` has the estimates of its first one, if any.

    `warned` has each member's own warnings.
    """
    search = snapshot.search
    warnings = [*_wrong_values(snapshot), *_progress(snapshot, objectives)]
    if search.state == "finished" and unconfirmed:
        warnings.append(
            f"Not confirmed by repeats, and so perhaps on the front by luck: {_ids(unconfirmed)}."
        )
    if member is not None:
        warnings += [warning for name in objectives if (warning := _noise(snapshot, name, member[name]))]
    return [
        *warnings,
        *_proxy(snapshot, objectives),
        *(_about_trials(text, group, warned) for text, group in search.stats.warnings.items()),
        *search.notes,
        *(note for metric in search.metrics.values() for note in metric.notes),
    ]


def _ids(ids: Sequence[int]) -> str:
    if len(ids) > FEW_TRIALS:
        return f"{len(ids)} trials"
    return f"{'trials' if len(ids) > 1 else 'trial'} {', '.join(map(str, ids))}"


def _group(group: dict[str, Any]) -> str:
    return _ids(group["ids"] or range(group["count"]))


def _about_trials(text: str, group: dict[str, Any], warned: Mapping[int, Sequence[str]]) -> str:
    """If the trials are too many to name, those on the front are what a reader needs."""
    members = [] if group["ids"] else sorted(id for id, texts in warned.items() if text in texts)
    return (
        f"{text} ({_group(group)}; on the front, {_ids(members)})" if members else f"{text} ({_group(group)})"
    )


def _wrong_values(snapshot: Snapshot) -> Iterator[str]:
    names: defaultdict[str, list[str]] = defaultdict(list)
    for name, metric in snapshot.search.metrics.items():
        for fault in snapshot.faults(name) if metric.cost != "instant" else ():
            names[fault].append(name)
    for fault, metrics in names.items():
        yield (
            f"Some values of {', '.join(metrics[:3])} are wrong: in the version that measured them, {fault}. "
            "Search again under another name, which reuses the rest."
        )


def _progress(snapshot: Snapshot, objectives: Sequence[str]) -> Iterator[str]:
    search, stats = snapshot.search, snapshot.search.stats
    if search.state != "finished":
        yield f"The search is {search.state}, so this front is not final."
    elif search.reason:
        yield f"The search ended early: {search.reason}."
    if objection := search.inputs.get("baseline_objection"):
        yield f"The baseline is only for comparison, and cannot be on the front: {objection}."
    yield from search.inputs.get("notes", [])[:FEW_TRIALS]
    if stats.baseline and (baseline := snapshot.trial(stats.baseline)).state == "infeasible":
        yield f"The baseline is infeasible, so its costs are not compared: {baseline.reason}."
    for name in objectives:
        if stats.measured.get(name, 0) < stats.counts.get("complete", 0):
            lacking = np.flatnonzero(snapshot.table.measured([]) & ~snapshot.table.measured([name])) + 1
            ids = _ids(lacking.tolist())
            yield f"Left out for want of {name}: {ids}. {_why_missing(snapshot, name)}."
    for name, group in stats.failures.items():
        yield f"{name} failed on {_group(group)}: {group['text']}"


def _why_missing(snapshot: Snapshot, name: str) -> str:
    metric = snapshot.estimator.metric(name)
    if metric.kind == "direct":
        return "`nas evaluate --all` measures them"
    if metric.kind == "derived" and metric.fields:  # a gap; the ladder's prediction has no further values
        has_gap = snapshot.search.stats.measured.get(metric.name) == snapshot.search.stats.counts["complete"]
        return "They have a gap, but not this figure" if has_gap else "Their gap is not predicted yet"
    return (
        "They were not trained on the ladder"
        if snapshot.search.spec.ladder
        else "They were not trained at that size"
    )


def _noise(snapshot: Snapshot, name: str, estimate: Estimate) -> str | None:
    """A warning if the seed noise of this objective is unknown, or hides most differences."""
    stats, table, noise = snapshot.search.stats, snapshot.table, snapshot.estimator.noise(name)
    if stats.measured[name] < 2 or estimate.source != "proxy":
        return None
    if estimate.low is None and not noise.dof:
        return f"No shape was repeated, so the seed noise of {name} is unknown: differences may be luck."
    (rows,) = table.measured([name]).nonzero()
    values = table.points(rows, [name])[:, 0]
    runs = np.fmax(table.column(columns.repeats(name))[rows], 1)
    one_run = noise.margin if noise.dof else estimate.error.margin * estimate.n**0.5
    margins = one_run * np.sqrt(1 / runs + 1 / runs[values.argmin()])
    tied = np.count_nonzero(values - values.min() <= margins) - 1
    # Rungs stop the shapes that are clearly worse, so those count as told apart.
    others = len(rows) - 1 + stats.counts.get("stopped", 0)
    if tied <= others / 2:
        return None
    ties = f"{tied} of {others} tie with the best on {name}"
    if snapshot.estimator.metric(name).by_tokens:
        return f"The proxy was too short to tell the shapes apart: {ties}. Raise proxy.tokens or proxy.seeds."
    return f"Most shapes were not told apart: {ties}. Raise proxy.seeds, or change its options."


def _proxy(snapshot: Snapshot, objectives: Sequence[str]) -> Iterator[str]:
    """What is wrong with taking proxies at their word. A gap allows for all of it, so it needs none."""
    search = snapshot.search
    proxy, size = search.spec.as_planned(search.inputs).proxy, search.stats.largest_proxy
    ranked = [snapshot.estimator.metric(name) for name in objectives]
    by_proxy = [metric for metric in ranked if metric.cost == "expensive" and metric.kind != "derived"]
    derived = [metric for metric in search.metrics.values() if metric.kind == "derived"]
    if not size or (not by_proxy and any(metric.fields for metric in derived)):
        return
    if search.spec.budget.tokens and not derived and any(metric.role == "quality" for metric in by_proxy):
        yield "This front ranks the proxies' loss. For the loss at full size, search loss_gap in its place."
    trained = any(metric.by_tokens for metric in search.metrics.values())
    if trained and proxy.tokens < LEAST_TOKENS_PER_PARAM * size:
        yield (
            f"The proxy was too short: at {proxy.tokens / size:.2g} tokens per parameter, results are "
            "biased toward shallow shapes. Raise proxy.tokens to at least "
            f"{format_count(LEAST_TOKENS_PER_PARAM * size)}."
        )
    if trained and (tokens := search.spec.budget.tokens) is not None:
        factor = (search.inputs.get("shrinking") or {"factor": 1})["factor"]
        if not 1 / MOST_TOKEN_RATIO <= (times := tokens * factor / proxy.tokens) <= MOST_TOKEN_RATIO:
            yield (
                f"The real run has about {format_count(times * proxy.tokens / size)} tokens a parameter, "
                f"and the proxy {format_count(proxy.tokens / size)}. Longer runs favour deeper shapes."
            )
    if twins := search.stats.twins:
        groups = "; ".join(" and ".join(map(str, ids[:FEW_TRIALS])) for ids in twins)
        yield f"Trials with the same proxy, which cannot tell them apart: {groups}. Raise proxy.params."
    if trained and proxy.context < KV_CONTEXT and len(search.stats.kv_ratios) > 1:
        yield (
            f"KV heads were searched at a context of {proxy.context}, too short to show what fewer "
            "of them, or a latent in their place, cost. "
            f"Raise proxy.context to {KV_CONTEXT} or more."
        )


def nearest_miss(snapshot: Snapshot, objectives: Sequence[str], where: Sequence[Condition]) -> str:
    """Why a front is empty, with the trial that comes closest."""
    estimator, conditions = snapshot.estimator, [*snapshot.estimator.limits, *where]
    distances = np.fmax(snapshot.table.shortfalls(conditions), 0).sum(0)
    contenders = snapshot.table.contenders(objectives, where)
    wanted = " and ".join(map(str, conditions))
    if where and len(meeting := np.flatnonzero(snapshot.table.eligible((), where))):
        return f"Trial {meeting[0] + 1} meets {wanted}, but no such trial has all of {', '.join(objectives)}."
    # With no contender, show a trial that a limit ruled out before training.
    if len(missing := np.flatnonzero((distances > 0) & (contenders if contenders.any() else True))):
        nearest = snapshot.trial(int(missing[distances[missing].argmin()]) + 1)
        broken = estimator.broken(nearest, conditions)
        misses = " and ".join(estimator.describe_miss(nearest, condition) for condition in broken)
        return f"No trial meets {wanted}. The nearest miss is trial {nearest.id}: {misses}."
    states = ", ".join(f"{count} {state}" for state, count in snapshot.search.stats.counts.items())
    ended = snapshot.trials(snapshot.ids(0, 1, ["failed", "infeasible", "stopped"]))
    reason = "".join(f" Trial {trial.id}: {trial.reason}" for trial in ended)
    return f"No complete trial has all of {', '.join(objectives)} ({states or 'no trials yet'}).{reason}"
