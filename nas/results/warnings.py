"""The warnings that come with a front, and the reason why a front is empty."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nas.pareto.estimate import Estimate
from nas.pareto.where import Limit
from nas.settings import FEWEST_TOKENS, LONG_CONTEXT
from nas.store import Snapshot, columns
from nas.store.index import FEW_TRIALS
from nas.units import format_count

# Warn if the real run's tokens per parameter differ from the proxy's by more than this factor.
MOST_TOKEN_RATIO = 5
# A search that ends after this share of its trials would hardly have found another answer.
_MOST = 0.8


class Note(NamedTuple):
    """A warning. It is `decisive` if it could change which shape to take, or whether to trust the front."""

    text: str
    decisive: bool = True


def front_warnings(
    snapshot: Snapshot,
    objectives: Sequence[str],
    unconfirmed: Sequence[int],
    member: Mapping[str, Estimate] | None,
    warned: Mapping[int, Sequence[str]],
    deciding: Mapping[int, Sequence[str]],
) -> list[Note]:
    """`unconfirmed` are members of the front, and `member` has the estimates of its first one, if any.

    `warned` has each member's own warnings, and `deciding` those of the recommended trial and the baseline.
    """
    search, own = snapshot.search, {text for texts in deciding.values() for text in texts}
    warnings = [*map(Note, _wrong_values(snapshot)), *_progress(snapshot, objectives)]
    if search.state == "finished" and unconfirmed:
        by_luck = f"Not confirmed by repeats, and so perhaps on the front by luck: {_ids(unconfirmed)}."
        warnings.append(Note(by_luck, any(id in deciding for id in unconfirmed)))
    if member is not None:
        warnings += [Note(text) for name in objectives if (text := _noise(snapshot, name, member[name]))]
    return [
        *warnings,
        *_proxy(snapshot, objectives, deciding),
        *(
            Note(_about_trials(text, group, warned), text in own)
            for text, group in search.stats.warnings.items()
        ),
        *map(Note, search.notes),
        *(Note(text) for metric in search.metrics.values() for text in metric.notes),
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
    if not members or len(members) > FEW_TRIALS:
        return f"{text} ({_group(group)})"
    return f"{text} ({_group(group)}; on the front, {_ids(members)})"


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


def _progress(snapshot: Snapshot, objectives: Sequence[str]) -> Iterator[Note]:
    search, stats = snapshot.search, snapshot.search.stats
    if search.state != "finished":
        yield Note(f"The search is {search.state}, so this front is not final.")
    elif search.reason:
        yield Note(f"The search ended early: {search.reason}.", stats.trials < _MOST * search.trials_wanted)
    if objection := search.inputs.get("baseline_objection"):
        yield Note(f"The baseline is only for comparison, and cannot be on the front: {objection}.")
    yield from map(Note, search.inputs.get("notes", [])[:FEW_TRIALS])
    if stats.baseline and (baseline := snapshot.trial(stats.baseline)).state == "infeasible":
        yield Note(f"The baseline is infeasible, so its costs are not compared: {baseline.reason}.")
    for name in objectives:
        if stats.measured.get(name, 0) < stats.counts.get("complete", 0):
            lacking = np.flatnonzero(snapshot.table.measured([]) & ~snapshot.table.measured([name])) + 1
            ids = _ids(lacking.tolist())
            yield Note(f"Left out for want of {name}: {ids}. {_why_missing(snapshot, name)}.")
    for name, group in stats.failures.items():
        yield Note(f"{name} failed on {_group(group)}: {group['text']}")


def _why_missing(snapshot: Snapshot, name: str) -> str:
    metric = snapshot.estimator.metric(name)
    if metric.kind == "direct":
        return "`nas evaluate --all` measures them"
    if metric.is_gap:
        has_gap = snapshot.search.stats.measured.get(metric.name) == snapshot.search.stats.counts["complete"]
        return "They have a gap, but not this figure" if has_gap else "Their gap is not predicted yet"
    return (
        "They were not trained on the ladder"
        if snapshot.search.spec.ladder
        else "They were not trained at that size"
    )


def _noise(snapshot: Snapshot, name: str, estimate: Estimate) -> str | None:
    """A warning if the seed noise of this objective is unknown, or hides most differences."""
    stats, table, noise = snapshot.search.stats, snapshot.first_rows(), snapshot.estimator.noise(name)
    if stats.measured[name] < 2 or estimate.source != "proxy":
        return None
    if estimate.low is None and not noise.dof:
        return f"No shape was repeated, so the seed noise of {name} is unknown: differences may be luck."
    if len(rows := np.flatnonzero(table.measured([name]))) < 2:
        return None
    values = table.points(rows, [name])[:, 0]
    runs = np.fmax(table.column(columns.repeats(name))[rows], 1)
    one_run = noise.margin if noise.dof else estimate.error.margin * estimate.n**0.5
    margins = one_run * np.sqrt(1 / runs + 1 / runs[values.argmin()])
    tied = np.count_nonzero(values - values.min() <= margins) - 1
    # Rungs stop the shapes that are clearly worse, so those count as told apart.
    others = len(rows) - 1 + stats.counts.get("stopped", 0) * len(rows) // stats.measured[name]
    if tied <= others / 2:
        return None
    ties = f"{tied} of {others} tie with the best on {name}"
    if snapshot.estimator.metric(name).by_tokens:
        return f"The proxy was too short to tell the shapes apart: {ties}. Raise proxy.tokens or proxy.seeds."
    return f"Most shapes were not told apart: {ties}. Raise proxy.seeds, or change its options."


def _proxy(snapshot: Snapshot, objectives: Sequence[str], deciding: Container[int]) -> Iterator[Note]:
    """What is wrong with taking proxies at their word. A gap allows for all of it, so it needs none."""
    search = snapshot.search
    proxy, size = search.spec.as_planned(search.inputs).proxy, search.stats.largest_proxy
    ranked = [snapshot.estimator.metric(name) for name in objectives]
    by_proxy = [metric for metric in ranked if metric.cost == "expensive" and metric.kind != "derived"]
    derived = [metric for metric in search.metrics.values() if metric.kind == "derived"]
    if not size or (not by_proxy and any(metric.is_gap for metric in derived)):
        return
    if search.spec.budget.tokens and not derived and any(metric.role == "quality" for metric in by_proxy):
        yield Note(
            "This front ranks the proxies' loss. For the loss at full size, search loss_gap in its place."
        )
    trained = any(metric.by_tokens for metric in search.metrics.values())
    if trained and proxy.tokens < FEWEST_TOKENS * size:
        yield Note(
            f"The proxy was too short: at {proxy.tokens / size:.2g} tokens per parameter, results are "
            "biased toward shallow shapes. Raise proxy.tokens to at least "
            f"{format_count(FEWEST_TOKENS * size)}."
        )
    if trained and (tokens := search.spec.budget.tokens) is not None:
        factor = (search.inputs.get("shrinking") or {"factor": 1})["factor"]
        if not 1 / MOST_TOKEN_RATIO <= (times := tokens * factor / proxy.tokens) <= MOST_TOKEN_RATIO:
            yield Note(
                f"The real run has about {format_count(times * proxy.tokens / size)} tokens per parameter, "
                f"and the proxy {format_count(proxy.tokens / size)}. Longer runs favour deeper shapes."
            )
    if twins := search.stats.twins:
        groups = "; ".join(" and ".join(map(str, ids[:FEW_TRIALS])) for ids in twins)
        text = f"Trials with the same proxy, which cannot tell them apart: {groups}. Raise proxy.params."
        yield Note(text, any(id in deciding for ids in twins for id in ids))
    if trained and proxy.context < LONG_CONTEXT and len(search.stats.kv_ratios) > 1:
        yield Note(
            f"KV heads were searched at a context of {proxy.context}, too short to show what fewer "
            "of them, or a latent in their place, cost. "
            f"Raise proxy.context to {LONG_CONTEXT} or more."
        )


def nearest_miss(snapshot: Snapshot, objectives: Sequence[str], where: Sequence[Limit]) -> str:
    """Why a front is empty, with the trial that comes closest."""
    estimator, conditions = snapshot.estimator, [*snapshot.estimator.limits, *where]
    distances = np.fmax(snapshot.table.shortfalls(conditions), 0).sum(0)
    contenders = snapshot.table.contenders(objectives, where)
    wanted = " and ".join(map(str, conditions))
    if unknown := next((limit for limit in conditions if not limit.is_known), None):
        baseline = estimator.baseline
        cause = f": {baseline.reason}" if baseline and baseline.reason else ""
        return f"{unknown} cannot be judged, as the baseline has no value of {unknown.name}{cause}."
    if estimator.baseline and any(limit.relative for limit in conditions) and np.count_nonzero(distances) > 1:
        distances[estimator.baseline.id - 1] = 0  # how far it is from itself says nothing
    if where and len(meeting := np.flatnonzero(snapshot.table.eligible((), where))):
        return f"Trial {meeting[0] + 1} meets {wanted}, but no such trial has all of {', '.join(objectives)}."
    # With no contender, show a trial that a limit ruled out before training.
    contenders &= distances > 0
    if len(missing := np.flatnonzero(contenders if contenders.any() else distances > 0)):
        nearest = snapshot.trial(int(missing[distances[missing].argmin()]) + 1)
        misses = " and ".join(estimator.misses(nearest, conditions))
        return f"No trial meets {wanted}. The nearest miss is trial {nearest.id}: {misses}."
    states = ", ".join(f"{count} {state}" for state, count in snapshot.search.stats.counts.items())
    ended = snapshot.trials(snapshot.ids(0, 1, ["failed", "infeasible", "stopped"]))
    reason = "".join(f" Trial {trial.id}: {trial.reason}" for trial in ended)
    return f"No complete trial has all of {', '.join(objectives)} ({states or 'no trials yet'}).{reason}"
