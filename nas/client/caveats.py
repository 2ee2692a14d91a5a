"""What a reader must know before trusting a front, in plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nas.pareto.where import Condition
from nas.store import Standings, TrialRecord
from nas.units import format_count

# At a shorter context, fewer KV heads cost a proxy next to nothing.
KV_CONTEXT = 512
# Fewer tokens a parameter than this leave a proxy in the early phase that flatters shallow shapes.
LEAST_TOKENS_PER_PARAM = 0.5


def caveats(standings: Standings, objectives: Sequence[str], front: Sequence[TrialRecord]) -> list[str]:
    checks = (
        _progress(standings, objectives),
        _noise(standings, objectives, front),
        _proxy(standings),
        _reported(standings),
    )
    return [*(sentence for check in checks for sentence in check), *standings.search.notes]


def _ids(trials: Sequence[TrialRecord]) -> str:
    if len(trials) > 8:
        return f"{len(trials)} trials"
    return f"trial{'s' * (len(trials) > 1)} {', '.join(str(trial.id) for trial in trials)}"


def _progress(standings: Standings, objectives: Sequence[str]) -> Iterator[str]:
    search = standings.search
    if search.state != "finished":
        yield f"The search is {search.state}, so this front is not final."
    elif search.reason:
        yield f"The search ended early: {search.reason}."
    if objection := search.inputs["baseline_objection"]:
        yield f"The baseline is only for comparison, and cannot be on the front: {objection}."
    complete = [trial for trial in search.trials if trial.state == "complete"]
    for name in objectives:
        if lacking := [trial for trial in complete if standings.mean(trial, name) is None]:
            yield f"Left out for want of {name}: {_ids(lacking)}. `nas evaluate --all` measures them."
    for name in search.metrics:
        errors: dict[int, str | None] = {}
        for trial in search.trials:
            # An infeasible trial is a result, not a gap.
            for each in trial.readings if trial.state != "infeasible" else ():
                if each.metric == name and not each.ok:
                    errors.setdefault(trial.id, each.outcome.error)
        if errors:
            yield f"{name} failed on {_ids([search.trials[id - 1] for id in errors])}: {errors[min(errors)]}"


def _noise(standings: Standings, objectives: Sequence[str], front: Sequence[TrialRecord]) -> Iterator[str]:
    if standings.search.state == "finished" and (
        lucky := [each for each in front if not standings.confirmed(each, objectives)]
    ):
        yield f"Not confirmed by repeats, and so perhaps on the front by luck: {_ids(lucky)}."
    for name in objectives:
        trials = standings.measured([name])
        estimates = [each for trial in trials if (each := standings.estimate(trial, name)) is not None]
        if len(estimates) < 2 or estimates[0].source != "proxy":
            continue
        if all(each.low is None for each in estimates):
            yield (
                f"No shape was repeated, so the seed noise of {name} is unknown, and any "
                "difference may be luck."
            )
            continue
        best = (min if standings.goal(name) == "min" else max)(estimates, key=lambda each: each.value)
        tied = sum(each.ties(best) for each in estimates) - 1
        # Rungs stop the shapes that are clearly worse, so those count as told apart.
        others = len(estimates) - 1 + sum(trial.state == "stopped" for trial in standings.search.trials)
        if tied > others / 2:
            yield (
                f"The proxy was too short to tell the shapes apart: {tied} of {others} tie with the "
                f"best on {name}. "
                "Raise proxy.tokens or proxy.seeds."
            )


def _proxy(standings: Standings) -> Iterator[str]:
    search = standings.search
    trained = [
        trial.shape
        for trial in search.trials
        if any(each.outcome.source == "proxy" for each in trial.readings)
    ]
    if not trained:
        return
    proxy, size = search.spec.proxy, max(shape.params.non_embedding for shape in trained)
    if proxy.tokens < LEAST_TOKENS_PER_PARAM * size:
        yield (
            f"The proxy was too short to be fair to depth: {proxy.tokens / size:.2g} "
            "tokens a parameter "
            "flatter wide, shallow ones. Raise proxy.tokens to at least "
            f"{format_count(LEAST_TOKENS_PER_PARAM * size)}."
        )
    elif (target := search.spec.budget.tokens) is not None and target > 100 * proxy.tokens:
        yield (
            f"The real run is {format_count(target // proxy.tokens)} times as long as the proxy's, and "
            "longer runs favour depth."
        )
    if (
        proxy.context < KV_CONTEXT
        and len({shape.layers[0].heads // shape.layers[0].kv_heads for shape in trained}) > 1
    ):
        yield (
            f"KV heads were searched at a context of {proxy.context}, too short to show what fewer "
            "of them cost. "
            f"Raise proxy.context to {KV_CONTEXT} or more."
        )


def _reported(standings: Standings) -> Iterator[str]:
    trials: dict[str, list[TrialRecord]] = {}
    for trial in standings.search.trials:
        for text in dict.fromkeys(text for each in trial.readings for text in each.outcome.warnings):
            trials.setdefault(text, []).append(trial)
    return (f"{text} ({_ids(affected)})" for text, affected in list(trials.items())[:10])


def nearest_miss(standings: Standings, objectives: Sequence[str], where: Sequence[Condition]) -> str:
    """Why a front is empty, with the trial that comes closest."""
    search, conditions = standings.search, [*standings.limits, *where]

    def distance(trial: TrialRecord) -> float:
        broken = standings.broken(trial, conditions)
        return sum(
            each.shortfall(standings.mean(trial, each.name) or 0, standings.unit(each.name))
            for each in broken
        )

    candidates = standings.measured([*objectives, *(each.name for each in conditions)])
    # With none, those that a limit kept from training are the next best thing to show.
    if missing := [trial for trial in candidates or search.trials if distance(trial)]:
        nearest = min(missing, key=distance)
        misses = " and ".join(
            standings.describe_miss(nearest, each) for each in standings.broken(nearest, conditions)
        )
        return (
            f"No trial meets {' and '.join(map(str, conditions))}. The nearest miss is trial "
            f"{nearest.id}: {misses}."
        )
    states = ", ".join(
        f"{count} {state}" for state, count in Counter(trial.state for trial in search.trials).items()
    )
    reason = next((f" Trial {trial.id}: {trial.reason}" for trial in search.trials if trial.reason), "")
    return f"No complete trial has all of {', '.join(objectives)} ({states or 'no trials yet'}).{reason}"
