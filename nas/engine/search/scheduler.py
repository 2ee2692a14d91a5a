"""What a search does next: start or promote a trial, refine or confirm the front, or train the ladder."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from nas.engine.measure.request import BoundObjective
from nas.engine.plan.candidate_filter import CandidateFilter
from nas.engine.plan.dry_run import work_by_phase
from nas.engine.plan.plan import Plan
from nas.engine.search.budget import compute_spent
from nas.engine.search.confirm import OVERRUN, Confirmation, refines
from nas.engine.search.derived import DerivedMetric, refresh
from nas.engine.search.dispatcher import Work, first_run
from nas.engine.search.gap import GapMetric, ProxyRuns
from nas.engine.search.history import History
from nas.engine.search.ladder import Ladder
from nas.engine.search.refine import Refinement
from nas.engine.search.rounds import Rounds
from nas.metric_names import MetricName
from nas.pareto.dominance import hypervolume_gain
from nas.plugins import Draw
from nas.sampler import Observed, Promote, Strategy
from nas.store import Estimator, SearchWriter, TrialRecord
from nas.store.records import Verdict
from nas.units import format_count

# New shapes start only in this share of the time or compute. The rest finishes them and confirms the front.
STARTING_SHARE = 0.6
# With `run.patience`, the share of hypervolume that the latest trials must add.
MIN_GAIN = 0.005
# A search gives up when this many shapes, and ten for each wanted trial, were ruled out before training.
MIN_RULED_OUT = 100
# If every objective is instant, a search with so many trials goes on in batches of this share of them.
BATCHES_FROM, BATCH_SHARE = 32, 0.125
# A reproducible search's round has this share of its trials, and at least two.
ROUND_SHARE = 0.25
# It counts its compute at the nominal speed, and ends when the real seconds are this many times more.
MOST_SLOWDOWN = 3


class SearchScheduler:
    """Measures each trial in stages: instant objectives, then timed ones, then one rung after another.

    The stages before training have the rung index -1.
    """

    def __init__(self, plan: Plan, writer: SearchWriter, candidates: CandidateFilter) -> None:
        self._plan, self._writer, self._search = plan, writer, writer.search
        self._candidates, self._last_rung = candidates, len(plan.rungs) - 1
        self._criteria = {MetricName.parse(name).base for name in plan.criteria}
        self._cheap_limits = [
            limit
            for limit in plan.limits
            if not any(plan.cost(name) == "expensive" or plan.is_gap(name) for name in limit.names)
        ]
        self._is_exact = all(objective.metric.cost == "instant" for objective in plan.all_objectives)
        self._at_once, self._rounds = plan.capacity.workers, None
        if plan.spec.run.reproducible:
            self._at_once = max(2, round(ROUND_SHARE * plan.trials))
            self._rounds = None if self._is_exact else Rounds(self._next_work, self._at_once)
        self._stopping = Stopping(plan, writer)
        self._confirmation = Confirmation(plan, writer)
        self._ladder, self._gap, self._refinement, runs = None, None, None, None
        if plan.full_size is not None:
            runs = ProxyRuns(plan, self._search)
            self._ladder = Ladder(plan, writer, runs) if plan.spec.ladder else None
            self._gap = GapMetric(plan, self._search, runs) if plan.full_size.metric else None
            self._refinement = Refinement(plan, writer, runs, self._confirmation) if refines(plan) else None
        self._history = History(plan, writer, runs)
        problem = candidates.problem(runs.predict if runs else None, lambda: Estimator(self._search).limits)
        self._strategy = Strategy(problem, plan.spec.run.sampler, plan.spec.seed)
        self._total = candidates.possible_trials(
            [draw.shape for draw in problem.candidates], self._search.trials_wanted
        )
        self._work = work_by_phase(plan, self._total)
        self._promoted_to: dict[int, int] = {}
        self._exhausted = False
        # What schedules the work once the sampler has none: the refinement, the confirmation, the ladder.
        self._follow_up: Refinement | Confirmation | Ladder | None = None
        self.derived: Sequence[DerivedMetric] = [metric for metric in (self._gap, self._ladder) if metric]

        for trial in self._search.trials:
            if trial.state != "infeasible" and (verdict := self.verdict(trial, False))[0] != trial.state:
                writer.commit(trial, verdict)
        if not self._search.trials and plan.space.baseline is not None:
            self._settle([writer.add_trial(plan.space.baseline, None, baseline=True)])

    @property
    def phase(self) -> str:
        return "Searching" if self._follow_up is None else self._follow_up.phase

    def next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        return self._rounds.next_work(busy) if self._rounds else self._next_work(busy)

    def _next_work(self, busy: Collection[Work]) -> Sequence[Work]:
        if self._stopping.must_end():
            return []
        if self._rounds and self._gap is not None and self._gap.stale:  # its usual refresh goes by the clock
            refresh(self._writer, self._gap)
        if isinstance(self._follow_up, Ladder):
            return self._follow_up.next_work(busy)
        work = self._continue_trials(busy)
        if not work and any(self._is_batched(running.objective) for running in busy):
            return []  # a batch of new shapes is being timed, and will fill the pool
        if not work and self._awaits_baseline():
            return []
        while not work and self._ask_sampler():
            work = self._continue_trials(busy)
        if work or (self._starts_left() and busy):
            return work
        if self._gap is not None and self._gap.stale:  # what follows goes by the front
            refresh(self._writer, self._gap)
        if self._refinement is not None and self._follow_up is not self._confirmation:
            self._follow_up = self._refinement
            if (runs := self._refinement.next_work(busy)) or busy:
                return runs
        self._follow_up = self._confirmation
        if (repeats := self._confirmation.next_work(busy)) or busy or self._ladder is None:
            return repeats
        self._follow_up = self._ladder
        return self._ladder.next_work(busy)

    def runs_alone(self, work: Sequence[Work]) -> bool:
        return self._confirmation.is_retiming(work)

    def verdict(self, trial: TrialRecord, running: bool) -> Verdict:
        for reading in trial.readings:
            if reading.ok or reading.metric not in self._criteria:
                continue
            # A repeat that only fails leaves the trial unconfirmed. One that diverges makes it infeasible.
            if reading.outcome.state == "infeasible":
                return "infeasible", f"{reading.metric}: {reading.outcome.error}"
            if reading.seed == self._plan.spec.seed:
                return "failed", f"{reading.metric}: {reading.outcome.error}"
        if self._cheap_limits and not (
            trial.baseline or trial.state == "complete" or _reached_expensive(trial)
        ):
            estimator = Estimator(self._search)
            if misses := estimator.misses(trial, list(map(estimator.limit, self._cheap_limits))):
                return "infeasible", f"ruled out by a limit: {misses[0]}"
        if self._next_rung(trial) > self._last_rung:
            return "complete", None
        return "running" if running else "queued", None

    def progress(self) -> tuple[int, int]:
        if self._follow_up is not None:
            return self._follow_up.progress()
        counted = filter(self._counts, self._search.trials)
        done = sum(_reached_expensive(trial) or not self._under_way(trial) for trial in counted)
        return done, max(done, self._total)

    def share(self, done: int, total: int) -> float:
        if (chosen := self._plan.proxy_plan) is not None and self._refinement is not None:
            return compute_spent(self._plan, self._search) / sum(chosen.split.values())
        searching, confirming, *ladder = self._work
        before, own = 0.0, searching
        if self._follow_up is self._confirmation:
            before, own = searching, confirming
        elif self._follow_up is not None:
            before, own = searching + confirming, sum(ladder)
        return (before + own * done / max(total, 1)) / sum(self._work)

    def finish(self) -> str | None:
        learns = self._plan.spec.run.sampler not in ("random", "grid") and not self._plan.space.listed
        if learns or self._last_rung > 0 or self._refinement is not None or self._stopping.was_limited:
            self._history.note_reuse()
        for trial in self._search.trials:
            if trial.state == "queued":
                rung = self._next_rung(trial)
                when = (
                    f"after {format_count(self._plan.rungs[rung - 1].tokens)} tokens"
                    if rung > 0
                    else "untrained"
                )
                why = self._stopping.ended or "unlikely to reach the front"
                self._writer.commit(trial, ("stopped", f"{when}: {why}"))
        if self._exhausted and not self._candidates.exhausted:
            return "an objective is too slow to screen more shapes with; mark it expensive"
        count_was_set = self._plan.spec.run.trials or self._search.trials_wanted != self._plan.trials
        if self._exhausted and count_was_set and not self._plan.space.listed:
            return f"the space ran out after {len(self._search.trials)} shapes"
        return self._stopping.ended or self._stopping.reason

    def _add_trials(self, draws: Sequence[Draw]) -> None:
        self._settle(self._writer.add_trials([(draw.shape, dict(draw.values)) for draw in draws]))

    def _settle(self, trials: Sequence[TrialRecord]) -> None:
        if not self._plan.objectives:  # the gap alone, from the prior
            with self._writer.together(len(trials)):
                for trial in trials:
                    self._writer.commit(trial, self.verdict(trial, running=False))

    def _awaits_baseline(self) -> bool:
        """Whether a limit that could save training is relative to a value that is still being measured."""
        if not any(limit.relative for limit in self._cheap_limits):
            return False
        baseline = self._search.trials[0]
        return self._under_way(baseline) and self._next_rung(baseline) < 0

    def _stages(self, trial: TrialRecord) -> Iterator[tuple[int, list[Work]]]:
        plan, seed = self._plan, self._plan.spec.seed
        for cheap in (plan.of_cost("instant"), plan.of_cost("timed")):
            yield -1, [Work(trial, objective, objective.full_fidelity, seed) for objective in cheap]
        for index, rung in enumerate(plan.rungs):
            due = [objective for objective in plan.of_cost("expensive") if rung in objective.fidelities]
            yield index, [Work(trial, objective, rung, seed) for objective in due]

    def _next_stage(self, trial: TrialRecord) -> tuple[int, list[Work]]:
        """The first rung with work left, and that work. With none left, the index past the last rung."""
        for rung, stage in self._stages(trial):
            if pending := [work for work in stage if not work.done]:
                return rung, pending
        return self._last_rung + 1, []

    def _next_rung(self, trial: TrialRecord) -> int:
        return self._next_stage(trial)[0]

    def _under_way(self, trial: TrialRecord) -> bool:
        """Whether the trial has work left up to the rung that it was promoted to."""
        target = self._last_rung if trial.baseline else self._promoted_to.get(trial.id, 0)
        return trial.state in ("queued", "running") and self._next_rung(trial) <= target

    def _counts(self, trial: TrialRecord) -> bool:
        """Whether the trial uses up one of `run.trials`. One that a cheap objective ended does not."""
        if self._plan.of_cost("expensive"):
            return _reached_expensive(trial) or trial.state not in ("infeasible", "failed")
        return trial.state != "infeasible"

    def _continue_trials(self, busy: Collection[Work]) -> list[Work]:
        """The next stage of a trial that is under way and has no worker. Cheap stages go first."""
        running = {work.trial.id for work in busy}
        idle = [trial for trial in self._search.trials if trial.id not in running and self._under_way(trial)]
        if not (stages := sorted(map(self._next_stage, idle), key=lambda stage: stage[0] >= 0)):
            return []
        if self._is_exact:
            return [work for _, stage in stages for work in stage]
        run = first_run(stages[0][1])
        if self._is_batched(run[0].objective):
            return [work for _, stage in stages for work in stage if work.objective is run[0].objective]
        return run

    def _is_batched(self, objective: BoundObjective) -> bool:
        """A timing that makes workers wait or restart is taken for several trials at once."""
        if objective.metric.cost != "timed" or not objective.resources:
            return False
        expensive = self._plan.of_cost("expensive")
        return objective.alone or any(other.resources != objective.resources for other in expensive)

    def _ask_sampler(self) -> bool:
        """Let the sampler start or promote trials. False if it has nothing to do for now."""
        if self._is_exact and len(self._search.trials) >= BATCHES_FROM and (left := self._starts_left()):
            most = min(
                round(BATCH_SHARE * len(self._search.trials)), self._plan.spec.run.patience or left, left
            )
            if draws := self._strategy.starts(self._observed(), left, most):
                self._add_trials(draws)
                return True
        batched = any(map(self._is_batched, self._plan.objectives.values()))
        for count in range(self._at_once if batched else 1):
            starts_left = self._starts_left()
            step = self._strategy.step(self._observed(), starts_left)
            if step is None:
                searching = any(map(self._under_way, self._search.trials))
                if starts_left and not searching and not self._exhausted:
                    self._exhausted = True
                    return True  # ask again, now that only promotions are left
                return count > 0
            if isinstance(step, Promote):
                self._promoted_to[step.trial] = self._next_rung(self._search.trials[step.trial - 1])
            else:
                self._add_trials([step])
        self._follow_up = None
        return True

    def _observed(self) -> list[Observed]:
        """The trials as the sampler sees them, followed by other searches' shapes."""
        estimator, observed, gaps = Estimator(self._search), [], self._history.gaps()
        for trial in self._search.trials:
            if trial.baseline and self._plan.space.baseline_objection:
                continue
            state: Any = trial.state
            if state in ("queued", "running", "stopped"):
                state = "running" if self._under_way(trial) else "waiting"
            rung = self._last_rung if state == "complete" else max(self._next_rung(trial) - 1, -1)
            readings = self._history.readings(estimator, trial)
            observed.append(
                Observed(trial.id, trial.shape, trial.values, state, rung, readings | gaps[trial.id])
            )
        guided = self._plan.spec.run.sampler == "auto" or self._last_rung > 0
        return observed + self._history.borrowed(noted=guided and not self._plan.space.listed)

    def _starts_left(self) -> int:
        counted = sum(map(self._counts, self._search.trials))
        left = self._search.trials_wanted - counted
        if left <= 0 or self._exhausted or self._stopping.stop_starting(len(self._search.trials) - counted):
            return 0
        return left


def _reached_expensive(trial: TrialRecord) -> bool:
    return any(reading.tokens is not None for reading in trial.readings)


class Stopping:
    """The rules that end a search early: time, compute, and a front that has stopped improving.

    `reason` says why no more shapes start, and `ended` why no more work of any kind does.
    """

    def __init__(self, plan: Plan, writer: SearchWriter) -> None:
        self._plan, self._run, self._writer = plan, plan.spec.run, writer
        # An automatic plan has a compute even if the spec sets none, and keeps to it without being cut off.
        self._planned = plan.proxy_plan.compute if plan.proxy_plan else None
        self._earlier_rows = {trial.id - 1 for trial in writer.search.trials if trial.state == "complete"}
        self.reason: str | None = None
        self.ended: str | None = None
        self.was_limited = False  # by time or compute

    def must_end(self) -> bool:
        self.ended = self.ended or self._spent(1.0)
        return self.ended is not None

    def stop_starting(self, ruled_out: int) -> bool:
        """`ruled_out` is how many shapes were infeasible, or failed, before they reached training."""
        self.reason = self.reason or self._spent(STARTING_SHARE) or self._stalled() or self._unjudged()
        if self.reason is None and ruled_out >= max(MIN_RULED_OUT, 10 * self._writer.search.trials_wanted):
            self.reason = f"{ruled_out} shapes were ruled out before training; loosen the limits"
        return self.reason is not None

    def _spent(self, share: float) -> str | None:
        compute = self._run.compute
        if self._planned is not None:
            compute = self._planned * (1 + 2 * OVERRUN if share == 1 else 1)
        spent = max(
            compute_spent(self._plan, self._writer.search), self._writer.search.compute / MOST_SLOWDOWN
        )
        used = {"time": self._writer.seconds, "compute": spent}
        for key, limit in (("time", self._run.time), ("compute", compute)):
            if limit is not None and used[key] >= share * limit:
                self.was_limited = True
                return f"run.{key} was used up" if share == 1 else f"run.{key} left room for no more shapes"
        return None

    def _unjudged(self) -> str | None:
        """No shape can meet a limit that is relative to a baseline which could not be measured."""
        baseline = next((trial for trial in self._writer.search.trials[:1] if trial.baseline), None)
        if baseline is None or baseline.state not in ("failed", "infeasible"):
            return None
        unknown = (limit for limit in Estimator(self._writer.search).limits if not limit.is_known)
        return next(
            (f"{limit} cannot be judged, as the baseline is {baseline.state}" for limit in unknown), None
        )

    def _stalled(self) -> str | None:
        if (patience := self._run.patience) is None:
            return None
        table = self._writer.table()
        # A trial that is promoted late is a new result, however early it started.
        rows = table.rows_by_completion(table.estimator.objectives)
        if self._run.reproducible:
            rows.sort()
        if len(rows) <= patience or self._earlier_rows & set(rows[-patience:].tolist()):
            return None
        if hypervolume_gain(table.points(rows, table.estimator.objectives), patience) >= MIN_GAIN:
            return None
        return f"the last {patience} complete trials added under {MIN_GAIN:.1%} to the hypervolume"
