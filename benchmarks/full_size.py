"""How well the loss of full-size shapes is predicted, on the Gemstones runs.

    python benchmarks/full_size.py GEMSTONES.csv ROUTING.csv

Each size class is predicted by an estimator that saw none of it: its law, its error and the proxies' bias
are fitted on the other classes. Figures are over all pairs of shapes within a class, in % of the loss.
"""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import full_size_fit as fitting
import gemstone_proxies
import numpy as np
from full_size_fit import CONTEXT, Classes, real_gaps, without
from gemstones import Model, middle, read_classes
from scaling_law import FORMS, SCORED, table

from nas.scaling.estimator import LossEstimator
from nas.scaling.evidence import SEED_NOISE, ProxyRun
from nas.scaling.fitting import fit_arrays, point_predictions
from nas.scaling.prior import Prior
from nas.units import NORMAL_MARGIN

LENGTHS = {"20": 20, "40": 40, "160": 160, "end": np.inf}  # tokens per parameter
USUAL_PROXY = 150_000, 2**20
KAPLAN_EXPONENT = 0.076
# A wrong prior moves the best aspect ratio by about this factor, and is as sure of itself as the right one.
WRONG_BY = 10
SIMPLER_LAWS = {
    "Chosen": {},
    "Without the early term": {"tilt_early": 0},
    "Without the drift with size": {"tilt_by_size": 0},
    "With a sum in place of the soft maximum": {"softness": 1},
}


class Case(NamedTuple):
    name: str
    models: list[Model]
    tokens: int


# Gives the gaps of some models over a baseline, as rows of a value and, if there is one, an interval.
Method = Callable[[Case, list[Model], Model], np.ndarray]


def cases(classes: Classes, per_parameter: float) -> Iterator[Case]:
    """Each class at its nearest checkpoint, unless the first one comes far too late."""
    for name, models in classes.items():
        checkpoints = np.array(sorted(models[0].losses))
        wanted = min(per_parameter * fmean(model.shape.params.total for model in models), checkpoints[-1])
        if wanted > 0.75 * checkpoints[0]:
            yield Case(name, models, int(checkpoints[np.abs(checkpoints - wanted).argmin()]))


class Score(NamedTuple):
    errors: np.ndarray
    ordered: np.ndarray
    held: np.ndarray
    regrets: list[float]

    @property
    def error(self) -> str:
        return f"{self.errors.mean():.2f}"

    @property
    def coverage(self) -> str:
        return f"{self.held.mean():.0%}" if len(self.held) else ""

    def cells(self) -> list[str]:
        return [
            self.error,
            f"{self.ordered.sum()} of {len(self.ordered)}",
            f"{fmean(self.regrets):.2f}",
            self.coverage,
        ]


def score(method: Method, among: Iterable[Case]) -> Score:
    truths, predictions, regrets = [], [], []
    for case in among:
        for place, baseline in enumerate(case.models[:-1], 1):
            truths.append(real_gaps(case.models[place:], baseline, case.tokens))
            predictions.append(method(case, case.models[place:], baseline))
        winner = case.models[method(case, case.models, middle(case.models))[:, 0].argmin()]
        best = min(case.models, key=lambda model: model.losses[case.tokens])
        regrets.append(real_gaps([winner], best, case.tokens)[0])
    truth, (value, *interval) = np.concatenate(truths), np.concatenate(predictions).T
    held = (interval[0] <= truth) & (truth <= interval[1]) if interval else np.empty(0)
    return Score(np.abs(value - truth), value * truth > 0, held, regrets)


def by_count(case: Case, models: list[Model], baseline: Model) -> np.ndarray:
    sizes = np.array([[model.shape.params.non_embedding] for model in models])
    return 100 * ((sizes / baseline.shape.params.non_embedding) ** -KAPLAN_EXPONENT - 1)


def law_rows(models: Iterable[Model], tokens: int | None = None) -> np.ndarray:
    return np.array(
        [
            [model.shape.depth, model.shape.d_model, model.shape.params.total, length, loss]
            for model in models
            for length, loss in model.losses.items()
            if tokens in (None, length)
        ]
    )


def seen_rows(classes: Classes, name: str, least_tokens: float = 0) -> np.ndarray:
    rows = law_rows(model for models in without(classes, name).values() for model in models)
    return rows[rows[:, 3] >= least_tokens]


def by_released_law(classes: Classes) -> Method:
    """The form and method of `nas.Law.default()`, refitted without each class."""
    seen = {name: seen_rows(classes, name, SCORED) for name in classes}
    laws = {name: fit_arrays(rows[:, :4], rows[:, 4]) for name, rows in seen.items()}

    def method(case: Case, models: list[Model], baseline: Model) -> np.ndarray:
        asked, reference = (law_rows(some, case.tokens)[:, :4] for some in (models, [baseline]))
        return 100 * np.transpose(laws[case.name].changes(asked, reference))

    return method


def by_form(classes: Classes, form) -> Method:
    """A form of `nas fit`, fitted on all checkpoints."""
    losses = {}
    for name, models in classes.items():
        seen, asked = seen_rows(classes, name), law_rows(models)[:, :4]
        losses |= zip(map(tuple, asked), point_predictions(form, seen[:, :4], seen[:, 4], asked), strict=True)

    def method(case: Case, models: list[Model], baseline: Model) -> np.ndarray:
        *ours, theirs = (losses[tuple(row[:4])] for row in law_rows([*models, baseline], case.tokens))
        return 100 * (np.c_[ours] / theirs - 1)

    return method


def by_proxies(case: Case, models: list[Model], baseline: Model) -> np.ndarray:
    """The proxies' own differences, with an interval for seed noise."""
    losses = gemstone_proxies.losses()
    *ours, theirs = (losses[gemstone_proxies.Run(model.name, *USUAL_PROXY)] for model in [*models, baseline])
    margin = NORMAL_MARGIN * 2**0.5 * SEED_NOISE.sd
    return 100 * (np.c_[ours] / theirs - 1) + [0, -margin, margin]


def by_estimator(priors: Mapping[str, Prior], runs: Mapping[str, list[ProxyRun]] | None = None) -> Method:
    def method(case: Case, models: list[Model], baseline: Model) -> np.ndarray:
        known = runs[case.name] if runs else ()
        estimator = LossEstimator(baseline.shape, case.tokens, CONTEXT, priors[case.name], known)
        return np.array(
            [[gap.value, gap.low, gap.high] for gap in estimator.gaps([model.shape for model in models])]
        )

    return method


def held_out_priors(classes: Classes) -> dict[str, Prior]:
    """For each class, a prior that saw none of it."""
    return {name: Prior(fitting.fit_gemstones(without(classes, name))) for name in classes}


def made_wrong(prior: Prior, factor: float) -> Prior:
    law = dict(zip(fitting.LAW, prior.published.law, strict=True))
    law["tilt"] -= 2 * law["curvature"] * np.log(factor)
    return Prior(replace(prior.published, law=list(law.values())))


def trained_proxies(classes: Classes, sizes, lengths) -> dict[str, list[ProxyRun]]:
    return {name: fitting.proxy_runs(models, sizes, lengths) for name, models in classes.items()}


def early_checkpoints(classes: Classes) -> dict[str, list[ProxyRun]]:
    """The models themselves as proxies, after a tenth of their tokens."""

    def run(model: Model) -> ProxyRun:
        tokens, loss = sorted(model.losses.items())[len(model.losses) // 10]
        return ProxyRun(model.shape, 1, tokens, CONTEXT, loss)

    return {name: list(map(run, models)) for name, models in classes.items()}


def smaller_classes(classes: Classes) -> dict[str, list[ProxyRun]]:
    """The next smaller class as proxies, after a tenth of its tokens."""
    runs, early = {next(iter(classes)): []}, early_checkpoints(classes)
    for smaller, name in pairwise(classes):
        ours, theirs = (middle(classes[key]).shape.params.non_embedding for key in (smaller, name))
        runs[name] = [run._replace(factor=ours / theirs) for run in early[smaller]]
    return runs


def compare_methods(classes: Classes, priors: Mapping[str, Prior]) -> None:
    every_run = trained_proxies(classes, gemstone_proxies.SIZES, gemstone_proxies.LENGTHS)
    methods = {
        "Non-embedding count": by_count,
        "The law of `nas predict`": by_released_law(classes),
        "Proxies alone": by_proxies,
        "The prior alone": by_estimator(priors),
        "Both": by_estimator(priors, every_run),
    }
    rows = (
        [label, name, *score(method, cases(classes, length)).cells()]
        for label, length in LENGTHS.items()
        for name, method in methods.items()
    )
    header = [
        "Tokens per parameter",
        "Method",
        "Error",
        "Pairs in order",
        "Winner gives up",
        "Intervals hold",
    ]
    table("All classes", header, rows)
    rows = (
        [
            f"{name}: {label}",
            *(_error_and_coverage(methods[label], {name: models}, length) for length in LENGTHS.values()),
        ]
        for name, models in classes.items()
        for label in ("The prior alone", "Both")
    )
    table("By class", ["Class", *LENGTHS], rows)


def _error_and_coverage(method: Method, classes: Classes, length: float) -> str:
    if not (among := list(cases(classes, length))):
        return ""
    found = score(method, among)
    return f"{found.error} ({found.coverage})" if found.coverage else found.error


def compare_evidence(classes: Classes, priors: Mapping[str, Prior]) -> None:
    evidence = {"None": None}
    for size in sorted(gemstone_proxies.SIZES):
        for tokens in gemstone_proxies.LENGTHS:
            evidence[f"{size:,} parameters, {tokens:,} tokens"] = trained_proxies(classes, [size], [tokens])
    evidence["All of those"] = trained_proxies(classes, gemstone_proxies.SIZES, gemstone_proxies.LENGTHS)
    evidence["The next smaller class, at a tenth of the tokens"] = smaller_classes(classes)
    evidence["The models, at a tenth of the tokens"] = early_checkpoints(classes)
    variants = {
        "Right prior": priors,
        "Favours wide": {name: made_wrong(prior, WRONG_BY) for name, prior in priors.items()},
        "Favours deep": {name: made_wrong(prior, 1 / WRONG_BY) for name, prior in priors.items()},
    }
    at_end = partial(_error_and_coverage, classes=classes, length=np.inf)
    rows = (
        [name, *(at_end(by_estimator(variant, runs)) for variant in variants.values())]
        for name, runs in evidence.items()
    )
    table("At the end, by the evidence given", ["Proxies", *variants], rows)


def compare_forms(classes: Classes) -> None:
    methods = {
        label: by_estimator({name: Prior(fitting.fit_law(without(classes, name), fixed)) for name in classes})
        for label, fixed in SIMPLER_LAWS.items()
    }
    methods |= {f"`nas fit`: {label}": by_form(classes, form) for label, form in FORMS.items()}
    rows = (
        [label, *(score(method, cases(classes, length)).error for length in LENGTHS.values())]
        for label, method in methods.items()
    )
    table("The prior's form", ["Form", *LENGTHS], rows)


def report_experts(runs: np.ndarray) -> None:
    """What experts gain over the dense model of the same size, with each size left out."""
    gains, errors = [], []
    for size in np.unique(runs[:, 0]):
        own = runs[runs[:, 0] == size]
        dense, routed = own[own[:, 2] == size], own[own[:, 2] > own[:, 1]]
        constants = fitting.fit_routing(runs[runs[:, 0] != size])
        real = 100 * (routed[:, 3] / dense[:, 3].mean() - 1)
        gains += list(real)
        errors += list(
            100 * (fitting.routed_loss(constants, routed) / fitting.routed_loss(constants, dense[:1]) - 1)
            - real
        )
    gap, error = np.abs([gains, errors]).mean(axis=1)
    print(f"\nExperts, with each size left out: {len(gains)} runs, gaps of {gap:.1f}%, error {error:.2f}%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gemstones", type=Path)
    parser.add_argument("routing", type=Path)
    arguments = parser.parse_args()
    classes = read_classes(arguments.gemstones)
    priors = held_out_priors(classes)
    compare_methods(classes, priors)
    compare_evidence(classes, priors)
    compare_forms(classes)
    report_experts(fitting.read_routing(arguments.routing))


if __name__ == "__main__":
    main()
