"""Print what the runs in results/proxy_runs.csv say about the proxy. It trains nothing.

    python benchmarks/proxy_report.py

Intervals are 90% ones, from resampling the shapes.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from proxy_runs import (
    DRAWN,
    EFFICIENCY_TOKENS,
    FIDELITY_SHAPES,
    FULL,
    LARGE_TOKENS,
    LONG_SEEDS,
    PAIRS,
    PLAIN_SCALES,
    REPEATED,
    RUNGS,
    SHORT_SEEDS,
    SMALL_SEEDS,
    SMALL_SWEPT,
    SMALL_TOKENS,
    SWEEP_SCALES,
    SWEEP_TOKENS,
    SWEPT,
    Run,
    losses,
    shapes,
)
from scipy.stats import rankdata

from nas.sampler.features import Features
from nas.sampler.gp import GaussianProcess

LOSSES = losses()
RESAMPLES = 2000
KNOWN = (8, len(DRAWN) - len(FIDELITY_SHAPES))


def measured(recipe: str, tokens: int, seeds: Sequence[int], names: Sequence[str] = FIDELITY_SHAPES):
    """Losses by seed and shape, NaN where a run is still missing."""
    return np.array(
        [[LOSSES.get(Run(name, recipe, tokens, seed), np.nan) for name in names] for seed in seeds]
    )


def rank_correlation(short, long) -> float:
    """Spearman's, of each seed's short runs with the long ones, averaged over the seeds."""
    return float(np.corrcoef(rankdata(long), rankdata(short, axis=1))[0, 1:].mean())


def in_better_half(short, long) -> float:
    better = np.argsort(long)[: len(long) // 2]
    return rank_correlation(short[:, better], long[better])


def given_up(short, long) -> float:
    return float(long[short.argmin(axis=1)].mean() - long.min())


def predicted(short, tokens: int, known: int):
    """What the search's model expects of the long runs, given the short ones and `known` other shapes.

    Those others are from the search benchmark's table, at both lengths. No long run of these shapes is used.
    """
    others = DRAWN[len(FIDELITY_SHAPES) :][:known]
    drawn = [shapes()[name].shape for name in FIDELITY_SHAPES + others]
    features, count = Features(drawn)(drawn), len(FIDELITY_SHAPES)
    their_short, their_long = (measured("muon", length, [0], others)[0] for length in (tokens, FULL))
    expected = np.full_like(short, np.nan)
    if not np.isnan(short.sum() + their_short.sum() + their_long.sum()):
        # A seed moves all shapes alike. In a search, all have one seed, so here that shift is taken out.
        table_level = measured("muon", tokens, [0]).mean()
        for seed, runs in enumerate(short):
            values = np.log(np.concatenate([runs - runs.mean() + table_level, their_short, their_long]))
            rows, rungs = np.vstack([features, features[count:]]), [0] * len(drawn) + [1] * len(others)
            process = GaussianProcess([tokens, FULL])
            expected[seed] = process.predict(rows, rungs, values, features[:count]).mean
    return expected


def untrained(known: int):
    """The same from the other shapes' long runs alone, which shows what the short runs add."""
    others = DRAWN[len(FIDELITY_SHAPES) :][:known]
    drawn = [shapes()[name].shape for name in FIDELITY_SHAPES + others]
    ours, theirs = np.split(Features(drawn)(drawn), [len(FIDELITY_SHAPES)])
    values = np.log(measured("muon", FULL, [0], others)[0])
    return GaussianProcess([FULL]).predict(theirs, [0] * known, values, ours).mean[None]


def with_interval(statistic: Callable[..., float], short, long, digits: int) -> str:
    picks = np.random.default_rng(0).integers(len(long), size=(RESAMPLES, len(long)))
    low, high = np.nanquantile([statistic(short[:, pick], long[pick]) for pick in picks], [0.05, 0.95])
    return f"{statistic(short, long):.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


def fidelity() -> None:
    long = {"muon": measured("muon", FULL, LONG_SEEDS), "plain": measured("plain", FULL, LONG_SEEDS[:1])}
    comparisons = [("muon, 1/1", "muon, another seed", long["muon"][1:], long["muon"][:1])]
    for recipe, target in [("muon", "muon"), ("plain", "plain"), ("muon", "plain"), ("plain", "muon")]:
        for tokens, seeds in SHORT_SEEDS.items():
            short = measured(recipe, tokens, seeds if recipe == "muon" else seeds[:1])
            comparisons.append((f"{recipe}, 1/{FULL // tokens}", target, short, long[target]))
    comparisons.append(("plain, 1/1", "muon", long["plain"], long["muon"]))
    for known, (tokens, seeds) in product(KNOWN, SHORT_SEEDS.items()):
        short = predicted(measured("muon", tokens, seeds), tokens, known)
        name = f"muon, 1/{FULL // tokens}, corrected from {known} other shapes"
        comparisons.append((name, "muon", short, long["muon"]))
    name = f"none, predicted from {KNOWN[-1]} other shapes"
    comparisons.append((name, "muon", untrained(KNOWN[-1]), long["muon"]))
    rows = []
    for name, target, short, runs in comparisons:
        truth, cells = runs.mean(0), ["not run"] * 3
        if not np.isnan(short.sum() + truth.sum()):
            statistics = [(rank_correlation, 2), (in_better_half, 2), (given_up, 3)]
            cells = [with_interval(statistic, short, truth, digits) for statistic, digits in statistics]
        rows.append([name, target, *cells])
    header = ["Runs", "Judged by long runs of", "Rank correlation", "In the better half", "Loss given up"]
    print_table("Fidelity", header, rows)
    truth = long["muon"].mean(0)
    print(f"\nLong runs: {truth.min():.3f} to {truth.max():.3f}, standard deviation {truth.std(ddof=1):.3f}.")
    print(f"A shape picked at random gives up {truth.mean() - truth.min():.3f}.")
    for tokens, seeds in [(RUNGS[0], SHORT_SEEDS[RUNGS[0]]), (FULL, LONG_SEEDS)]:
        noise = measured("muon", tokens, seeds).var(0, ddof=1).mean() ** 0.5
        print(f"Seed noise at {tokens:,} tokens: {noise:.4f}.")


def learning_rates() -> None:
    rows = []
    for recipe, name in product(("muon", "adamw"), SWEPT):
        found = [
            LOSSES.get(Run(name, recipe, SWEEP_TOKENS, lr_scale=factor), np.nan) for factor in SWEEP_SCALES
        ]
        best = "not bracketed"
        if np.isfinite(found).all():
            square, linear, _ = np.polyfit(np.log(SWEEP_SCALES), found, 2)
            if (
                square > 0
                and SWEEP_SCALES[0] < (scale := math.exp(-linear / (2 * square))) < SWEEP_SCALES[-1]
            ):
                best = f"{scale:.2f}"
        rows.append([recipe, name, *(f"{loss:.3f}" for loss in found), best])
    header = ["Recipe", "Shape", *(f"x {factor:g}" for factor in SWEEP_SCALES), "Best scale, by a parabola"]
    print_table("Learning rates", header, rows)


def efficiency() -> None:
    rows = []
    for name in SMALL_SWEPT:
        plain = [LOSSES.get(Run(name, "plain", FULL, lr_scale=factor), np.nan) for factor in PLAIN_SCALES]
        muon = [LOSSES.get(Run(name, "muon", tokens), np.nan) for tokens in EFFICIENCY_TOKENS]
        rows.append([name, *(f"{loss:.3f}" for loss in plain + muon)])
    header = [f"plain, rate x {factor:g}" for factor in PLAIN_SCALES]
    header += [f"muon, 1/{FULL // tokens}" for tokens in EFFICIENCY_TOKENS]
    print_table("Token efficiency", ["Shape", *header], rows)


def scale() -> None:
    large, small = ([f"{size}-{index}" for index in PAIRS] for size in ("large", "small"))
    (truth,) = measured("muon", LARGE_TOKENS, [0], large)
    statistics, rows = [(rank_correlation, 2), (in_better_half, 2), (given_up, 3)], []
    for tokens in SMALL_TOKENS:
        short = measured("muon", tokens, SMALL_SEEDS, small)
        cells = (with_interval(statistic, short, truth, digits) for statistic, digits in statistics)
        rows.append([f"{tokens / 1e6:.1f}M tokens", *cells])
    print_table("Scale", ["Proxies of 50k", "Rank correlation", "In the better half", "Loss given up"], rows)
    print(
        f"\nLarge runs: {truth.min():.3f} to {truth.max():.3f}, standard deviation {truth.std(ddof=1):.4f}."
    )
    print(f"A shape picked at random gives up {truth.mean() - truth.min():.3f}.")
    repeats = measured("muon", LARGE_TOKENS, LONG_SEEDS, large[: len(REPEATED)])
    print(f"Seed noise, from {len(REPEATED)} repeated shapes: {repeats.var(0, ddof=1).mean() ** 0.5:.4f}.")


if __name__ == "__main__":
    fidelity()
    learning_rates()
    efficiency()
    scale()
