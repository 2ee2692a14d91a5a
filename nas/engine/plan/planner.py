"""Turning a search's compute into its proxies' sizes, lengths, context and batch.

Sizes and lengths are powers of 2, so that searches with about the same compute reuse each other's runs.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from nas.data import Corpus
from nas.engine.fidelity import Fidelity, make_rungs
from nas.engine.plan.objectives import TIMED_REPEATS
from nas.engine.plan.proxy_plan import ProxyPlan, Step
from nas.engine.plan.space import SearchSpace
from nas.engine.plan.workers import Workers
from nas.errors import BadInput, about
from nas.settings import FEWEST_TOKENS, LONG_CONTEXT, Proxy
from nas.shape import Shape
from nas.spec import Spec
from nas.training.costs import rate_scale
from nas.units import format_count, format_duration, power_above, power_below

DEFAULT_COMPUTE = {"cpu": 600.0, "cuda": 7200.0}
# With more non-embedding parameters than this per token, the default length teaches a model next to nothing.
MOST_PARAMS_PER_TOKEN = 20
# The share of a rung's trials that is assumed to be promoted.
_PROMOTED = 0.5

_LEAST_PARAMS, _LEAST_TOKENS, _LEAST_TRIALS = 2**14, 2**16, 4
_MOST_TOKENS = 20  # per non-embedding parameter
# Shares of the compute: for the trials' first runs if larger ones follow, for repeats, and for timings.
_FIRST_SHARE, REPEAT_SHARE, _TIMING_SHARE = 0.4, 0.1, 0.4
# Without larger runs, this share is planned, and the rest allows for error.
_PLANNED_SHARE = 0.9
# One run takes at most these shares of run.time and of run.timeout.
_WALL_SHARE, _TIMEOUT_SHARE = 0.25, 0.5
# Beyond this vocabulary, it is the embeddings that set the smallest proxy.
_SMALL_VOCAB = 2048
# The largest run must be affordable this often: for the baseline, and for a few shapes to compare with it.
LARGEST_RUNS, _MAX_STEPS = 4, 3
# A user's trainer may be this much slower than the built-in one, or far faster: it gets this many
# further sizes, up to the full one.
_SLOWEST_TRAINER, _LARGER_SIZES = 8, 8
# In a smaller proxy, fewer KV heads and windows cost next to nothing at any context.
_LONG_CONTEXT_PARAMS = 2**16
# The context of a run of at least so many tokens.
_CONTEXTS = {0: Proxy.context, 2**21: 128, 2**25: 512, 2**29: 1024}
# A batch is chosen for this many steps. A device's least batch gives way, down to the fewest steps.
_STEPS, _FEWEST_STEPS = 1024, 256
_BATCHES = {"cpu": (Proxy.batch_tokens, 2**13), "cuda": (2**14, 2**18)}
# On a GPU the batch then grows until Muon takes less than this share of a step, down to even fewer steps.
MUON_SHARE, _FEWEST_MUON_STEPS = 0.1, 64


def is_automatic(spec: Spec, reference: Shape, gap: bool) -> bool:
    """Whether the planner chooses the proxies of a new search that trains some."""
    if spec.proxy.plan != "default":
        return spec.proxy.plan == "auto"
    too_large = reference.params.non_embedding > MOST_PARAMS_PER_TOKEN * spec.proxy.tokens
    return gap or (too_large and not spec.proxy.stated.keys() - {"mode"})


def trials_by_rung(trials: int, rungs: int) -> list[int]:
    return [math.ceil(trials * _PROMOTED**rung) for rung in range(rungs)]


def expected_front(spec: Spec, trials: int) -> int:
    """With the baseline. Of n random points in k dimensions, about 1 + ln(n)^(k-1) / (k-1)! are on it."""
    others = len(spec.objectives) - 1
    return min(trials, round(1 + math.log(trials) ** others / math.factorial(others)) + 1)


def usual_batch(tokens: int, device: str) -> int:
    least, most = _BATCHES[device]
    least = max(min(least, tokens // _FEWEST_STEPS), Proxy.batch_tokens)
    return power_below(min(max(tokens // _STEPS, least), most))


def timing_count(spec: Spec, trials: int) -> int:
    return trials + (TIMED_REPEATS - 1) * expected_front(spec, trials)


def max_repeats(spec: Spec, trials: int) -> int:
    """The most training runs to spend on further seeds."""
    run, further_seeds = spec.run, spec.proxy.seeds - 1
    if run.repeats is not None:
        return run.repeats
    return trials * further_seeds if run.confirm == "all" else max(trials, 10 * further_seeds)


class _Run(NamedTuple):
    """`params` is None at full size."""

    params: int | None
    tokens: int


@dataclass(frozen=True)
class Planner:
    """Chooses the largest proxies that the compute affords, and then the longest.

    Attributes:
        samples: Some of the space's shapes, besides the reference.
        vocab: The proxies', if it is known.
        rungs: As for `make_rungs`.
        gap: Whether the gap is named, so that larger runs follow the first ones.
        least_batch: In tokens, for the sake of Muon.
        first_share: The most of the compute for the first runs, if larger ones are to follow.
    """

    spec: Spec
    space: SearchSpace
    samples: Sequence[Shape]
    corpus: Corpus | None
    vocab: int | None
    workers: Workers
    rungs: int | None
    gap: bool
    least_batch: int = 0
    first_share: float = _FIRST_SHARE

    def plan(self) -> ProxyPlan:
        """Raises BadInput if the compute affords no useful run."""
        plan = self._plan_with_efficient_batch()
        if self.corpus is not None and self._corpus_is_the_limit(plan):
            unlimited = replace(self, corpus=None)._plan_with_efficient_batch()
            plan = replace(plan, text_wanted=[unlimited.first, *unlimited.steps][-1].tokens[-1])
        return replace(plan, notes=list(self._notes(plan)))

    def _plan_with_efficient_batch(self) -> ProxyPlan:
        """Muon's cost does not depend on the batch. A larger batch is faster, and so changes the plan."""
        plan = self._plan()
        settings = plan.speed.settings
        if settings.device == "cpu" or settings.recipe != "muon" or self.workers.own_trainer:
            return plan

        def share(batch: int) -> float:
            speed = self.workers.speed(replace(settings, batch_tokens=batch))
            return max(
                fmean(speed.muon_share(proxy, step.tokens[-1]) for proxy in proxies)
                for step in [plan.first, *plan.steps]
                for proxies in [self._proxies(step.params, settings.context)]
            )

        batch, most = settings.batch_tokens, plan.first.tokens[0] // _FEWEST_MUON_STEPS
        while (
            "batch_tokens" not in self.spec.proxy.stated and 2 * batch <= most and share(batch) >= MUON_SHARE
        ):
            batch *= 2
        if batch > max(settings.batch_tokens, self.least_batch):
            return replace(self, least_batch=batch)._plan_with_efficient_batch()
        return replace(plan, muon_share=round(share(settings.batch_tokens), 3))

    def _plan(self) -> ProxyPlan:
        trials = self._affordable_trials()
        first, settings = self._first_run_and_context(trials)
        split = self._split(first, settings, trials)
        compute, steps, larger_steps = self._compute, [], []
        if self.spec.ladder is not None:
            split["ladder"] = self._ladder_seconds(settings, trials)
            if self._stated_compute is None:
                compute = max(compute, sum(split.values()) / _PLANNED_SHARE)
        elif self.gap:
            left = compute - sum(split.values())
            if steps := self._steps(first, settings, min(left / LARGEST_RUNS, self._longest_run)):
                split["larger runs"] = (
                    left if self._may_grow else min(left, self._all_runs(steps, settings, trials))
                )
            elif not self._may_grow and self.first_share < 1:  # the first runs may as well take the rest
                return replace(self, first_share=1)._plan()
            if self._may_grow:
                larger_steps = self._larger_steps([Step(first.params, [first.tokens]), *steps][-1])
        return ProxyPlan(
            compute=compute,
            trials=trials,
            first=Step(first.params, [first.tokens]),
            steps=steps,
            larger_steps=larger_steps,
            speed=self.workers.speed(settings),
            # Rounded down, so that the shares of the compute never add up to more than it.
            split={purpose: math.floor(10 * seconds) / 10 for purpose, seconds in split.items() if seconds},
            notes=[],
        )

    @cached_property
    def _stated_compute(self) -> float | None:
        run = self.spec.run
        return min(filter(None, [run.compute, run.time and run.time * self.workers.count]), default=None)

    @property
    def _compute(self) -> float:
        return self._stated_compute or DEFAULT_COMPUTE[self.workers.device]

    @cached_property
    def _searches_attention(self) -> bool:
        def attention(shape: Shape) -> frozenset[tuple[float, int | None]]:
            return frozenset((layer.attention.compression, layer.window) for layer in shape.layers)

        return len(set(map(attention, [self.space.reference, *self.samples]))) > 1

    @property
    def _may_grow(self) -> bool:
        """Whether later runs may be far larger than planned, as the speed of a user's trainer is unknown."""
        return self.gap and self.workers.own_trainer

    @property
    def _longest_run(self) -> float:
        """However many workers there are, one run must end well within the wall time."""
        run = self.spec.run
        return min(_WALL_SHARE * (run.time or math.inf), _TIMEOUT_SHARE * (run.timeout or math.inf))

    def _affordable_trials(self) -> int:
        """As many as the smallest runs and the timings leave room for, unless the spec sets the number."""
        wanted = self.spec.run.trials or self.space.default_trials
        smallest, fewest = next(self._runs(long=False)), min(wanted, _LEAST_TRIALS)
        settings = self._settings(smallest.tokens, long=False)
        least = fewest * self._seconds(smallest, settings) + self._timing_seconds(fewest)
        if least > self._compute:
            raise BadInput(self._too_little(least, smallest, fewest))
        if self.spec.run.trials or self.space.listed:
            return wanted
        for trials in range(wanted, fewest, -1):
            timed_in_time = self._timing_seconds(trials) <= _TIMING_SHARE * self._compute
            if timed_in_time and self._fits(smallest, settings, trials):
                return trials
        return fewest

    def _too_little(self, least: float, smallest: _Run, trials: int) -> str:
        key = "run.compute"
        if self.spec.run.time and self._compute != self.spec.run.compute:
            key, least = "run.time", least / self.workers.count
        enough = f"{math.ceil(least / 60)}m" if least < 7200 else f"{math.ceil(least / 3600)}h"
        step = Step(smallest.params, [smallest.tokens])
        text = (
            f"{key}: {format_duration(self._compute)} of compute is too little to measure even {trials} "
            f"trials at {step}; set it to {enough} or more. "
        )
        vocab = self.vocab or self.space.reference.vocab
        if vocab > _SMALL_VOCAB and "params" not in self.spec.proxy.stated:
            text += (
                f"With a vocabulary of {vocab:,}, a smaller proxy would be mostly embeddings; "
                'a data.tokenizer such as "bytes" or "bpe:2048" needs less. '
            )
        return text + 'With proxy.plan = "none", the loss at full size is predicted without training'

    def _first_run_and_context(self, trials: int) -> tuple[_Run, Proxy]:
        """Later runs keep the context, so it is long if they may grow, or if that shows what is searched."""
        if self._may_grow or self._searches_attention:
            run, settings = self._first_run(trials, long=True)
            if self._may_grow or self._shows_attention(run, settings, trials):
                return run, settings
        return self._first_run(trials, long=False)

    def _first_run(self, trials: int, long: bool) -> tuple[_Run, Proxy]:
        """The last run that all trials can afford, or else the smallest."""
        options = ((run, self._settings(run.tokens, long)) for run in self._runs(long))
        best = next(options)
        for run, settings in options:
            if self._fits(run, settings, trials):
                best = run, settings
            elif self._seconds(run, settings) > self._compute:
                break
        return best

    def _shows_attention(self, run: _Run, settings: Proxy, trials: int) -> bool:
        large_enough = run.params is None or run.params >= _LONG_CONTEXT_PARAMS
        return large_enough and self._fits(run, settings, trials)

    def _fits(self, run: _Run, settings: Proxy, trials: int) -> bool:
        if self._seconds(run, settings) > self._longest_run:
            return False
        split = self._split(run, settings, trials)
        larger_follow = self.gap or self.spec.ladder is not None
        caution = _SLOWEST_TRAINER if self._may_grow else 1
        if larger_follow and caution * split["trials"] > self.first_share * self._compute:
            return False
        return sum(split.values()) <= _PLANNED_SHARE * self._compute

    def _split(self, run: _Run, settings: Proxy, trials: int) -> dict[str, float]:
        """The seconds for all but the larger runs."""
        full = self._fidelity(run.params, settings.context)
        rungs = make_rungs(replace(full, tokens=run.tokens), self.rungs, settings.batch_tokens)
        reaching = trials_by_rung(trials, len(rungs))
        seconds = [self._seconds(run._replace(tokens=rung.tokens), settings) for rung in rungs]
        repeated = reaching[-1]
        if self.spec.run.confirm != "all":
            repeated = min(repeated, expected_front(self.spec, trials))
        repeats = min(repeated * (self.spec.proxy.seeds - 1), max_repeats(self.spec, trials)) * seconds[-1]
        return {
            "trials": sum(count * cost for count, cost in zip(reaching, seconds, strict=True)),
            # For a gap, the scheduler repeats a run only where that is worth its cost.
            "repeats": repeats if not self.gap else min(repeats, REPEAT_SHARE * self._compute),
            "timings": self._timing_seconds(trials),
        }

    def _timing_seconds(self, trials: int) -> float:
        return self.workers.timing * timing_count(self.spec, trials)

    def _ladder_seconds(self, settings: Proxy, trials: int) -> float:
        ladder = self.spec.ladder
        assert ladder is not None
        members = min(trials, expected_front(self.spec, trials) + ladder.runners_up)
        with about("ladder.params"):
            runs = [
                self._seconds(_Run(size, tokens), settings)
                for size in ladder.params
                for tokens in ladder.tokens
            ]
        return members * ladder.seeds * (sum(runs) + len(ladder.params) * self.workers.timing)

    def _steps(self, first: _Run, settings: Proxy, most_seconds: float) -> list[Step]:
        """The largest sizes with a run that goes beyond the first, and takes at most `most_seconds`."""
        lengths: dict[int | None, list[int]] = {}
        for params in self._sizes(long=False):
            if (params or math.inf) < (first.params or math.inf):
                continue
            affordable = [
                tokens
                for tokens in self._lengths(params)
                if self._seconds(_Run(params, tokens), settings) <= most_seconds
            ]
            if params == first.params:
                affordable = [tokens for tokens in affordable if tokens > first.tokens]
            elif not affordable:
                break
            if affordable:
                lengths[params] = affordable[-_MAX_STEPS:]
        return [Step(params, tokens) for params, tokens in lengths.items()][-_MAX_STEPS:]

    def _all_runs(self, steps: Sequence[Step], settings: Proxy, trials: int) -> float:
        """The seconds of all the larger runs that the scheduler could choose."""
        runs = [
            self._seconds(_Run(step.params, tokens), settings) for step in steps for tokens in step.tokens
        ]
        return trials * sum(runs) + max_repeats(self.spec, trials) * max(runs)

    def _larger_steps(self, largest: Step) -> list[Step]:
        """Sizes beyond what the nominal speed affords. The scheduler takes them if real runs are faster."""
        if largest.params is None:
            return []
        sizes = [params for params in self._sizes(long=False) if (params or math.inf) > largest.params]
        spaced = sizes[:: -math.ceil(len(sizes) / _LARGER_SIZES)][::-1] if sizes else []
        steps = (Step(params, self._lengths(params)[:_MAX_STEPS]) for params in spaced)
        return [step for step in steps if step.tokens]

    def _runs(self, long: bool) -> Iterator[_Run]:
        """What a trial could be trained as, by size and then length.

        The smallest size is among them even if the stated length, or the corpus, is too short for it.
        """
        stated = self.spec.proxy.stated
        if "params" in stated:
            with about("proxy.params"):
                self._require_usable(stated["params"], long)
        for index, params in enumerate([stated["params"]] if "params" in stated else self._sizes(long)):
            fewest = self._fewest_tokens(params)
            if "tokens" in stated:
                lengths = [stated["tokens"]] if stated["tokens"] >= fewest or not index else []
            else:
                lengths = self._lengths(params) or ([] if index else [fewest])
            if not lengths:
                return
            yield from (_Run(params, tokens) for tokens in lengths)

    def _sizes(self, long: bool) -> Iterator[int | None]:
        """The usable ones, up to the full size or to what fits in memory."""
        whole = self._proxies(None, Proxy.context)[0].params.total
        params = _LEAST_PARAMS
        while params * 2**0.5 < whole:
            try:
                self._require_usable(params, long)
            except BadInput:
                pass
            else:
                yield params
                if 2 * params > (self.workers.most_params or math.inf):
                    return
            params *= 2
        yield None

    def _require_usable(self, params: int, long: bool) -> None:
        """Raises BadInput if embeddings would hide the layers. Learned positions grow with the context."""
        tokens = self.spec.proxy.stated.get("tokens") or _MOST_TOKENS * params
        self._fidelity(params, self._settings(max(tokens, _LEAST_TOKENS), long).context)

    def _fewest_tokens(self, params: int | None) -> int:
        fewest = power_above(max(_LEAST_TOKENS, FEWEST_TOKENS * self._non_embedding(params)))
        return min(fewest, self.spec.budget.tokens or fewest)

    def _lengths(self, params: int | None) -> list[int]:
        """Those that suit the size, within one epoch of the corpus and the length of the real run."""
        target, tokens = self.spec.budget.tokens, self._fewest_tokens(params)
        most = max(tokens, _MOST_TOKENS * self._non_embedding(params))
        if target is not None:  # at full size, nothing but length is left to spend on
            most = target if params is None else min(most, target)
        if self.corpus is not None:
            most = min(most, self.corpus.train_tokens)
        return [tokens * 2**power for power in range((most // tokens).bit_length())]

    def _settings(self, tokens: int, long: bool) -> Proxy:
        """What decides the speed of training, in a search whose trials train this long."""
        stated, device = self.spec.proxy.stated, self.workers.device
        context = stated.get("context") or self._context(tokens, long)
        batch = max(usual_batch(tokens, device), 4 * context)
        batch = max(batch, power_below(min(self.least_batch, tokens // _FEWEST_MUON_STEPS)))
        batch = stated.get("batch_tokens", batch)
        usual = rate_scale(batch) if device == "cuda" else Proxy.lr_scale
        return Proxy(
            context=context,
            batch_tokens=batch,
            lr_scale=stated.get("lr_scale", Proxy.lr_scale if self.workers.own_trainer else usual),
            mode=self.spec.proxy.mode or Proxy.mode,
            recipe=self.spec.proxy.recipe,
            device=device,
            threads=self.spec.run.cpus_per_trial,
        )

    def _context(self, tokens: int, long: bool) -> int:
        usual = max(context for least, context in _CONTEXTS.items() if tokens >= least)
        bounds = [
            max(usual, LONG_CONTEXT) if long else usual,
            max(self.spec.contexts[0], Proxy.context),
            self.space.reference.positions,
            self.spec.proxy.batch_tokens,
            power_below(max(2, self.corpus.validation_tokens - 1)) if self.corpus else None,
        ]
        return min(filter(None, bounds))

    def _fidelity(self, params: int | None, context: int) -> Fidelity:
        base = Fidelity(_LEAST_TOKENS, self.vocab, (self.spec.contexts[0], context))
        return base if params is None else base.resized(params, self.space.reference)

    def _proxies(self, params: int | None, context: int) -> list[Shape]:
        return list(map(self._fidelity(params, context).proxy_shape, [self.space.reference, *self.samples]))

    def _non_embedding(self, params: int | None) -> int:
        return max(proxy.params.non_embedding for proxy in self._proxies(params, Proxy.context))

    def _seconds(self, run: _Run, settings: Proxy) -> float:
        speed = self.workers.speed(settings)
        return fmean(
            speed.seconds(proxy, run.tokens) for proxy in self._proxies(run.params, settings.context)
        )

    def _notes(self, plan: ProxyPlan) -> Iterator[str]:
        context = plan.speed.settings.context
        if not self.gap and self.spec.ladder is None and plan.first.params is not None:
            yield "The losses are those of proxies; with --tokens, the search predicts them at full size."
        if self._searches_attention and context < min(LONG_CONTEXT, self.spec.contexts[0]):
            outcome = "the prior speaks for them" if self.gap else "the losses will not show it"
            yield f"A context of {context} is too short to show what KV heads or windows cost, so {outcome}."
        if not self.spec.run.trials and plan.trials < self.space.default_trials:
            yield f"More compute (--compute) would afford the usual {self.space.default_trials} trials."
        if self.corpus is not None and plan.first.tokens[0] > self.corpus.train_tokens:
            yield "Each run repeats the corpus, which favours shapes that memorise; give more text (--data)."
        elif self.corpus is not None and plan.text_wanted:
            yield (
                f"The corpus, of {format_count(self.corpus.train_tokens)} tokens, limits the proxies; with "
                f"{format_count(plan.text_wanted)} tokens of text (--data), the compute would train "
                "larger ones."
            )
        if plan.larger_steps:
            yield "Your trainer's speed is not known yet; if it is fast, the later runs will be larger."
        elif round(sum(plan.split.values()), 1) > plan.compute:
            needed = format_duration(sum(plan.split.values()))
            yield f"All that the spec asks for would take about {needed}, so the search will end early."

    def _corpus_is_the_limit(self, plan: ProxyPlan) -> bool:
        assert self.corpus is not None
        largest = [plan.first, *plan.steps][-1]
        longer = _Run(largest.params, 2 * largest.tokens[-1])
        if longer.tokens <= self.corpus.train_tokens or longer.tokens > (self.spec.budget.tokens or math.inf):
            return False
        if "larger runs" in plan.split:
            left = plan.compute - sum(plan.split.values()) + plan.split["larger runs"]
            return LARGEST_RUNS * self._seconds(longer, plan.speed.settings) <= left
        return self._fits(longer, plan.speed.settings, plan.trials)
