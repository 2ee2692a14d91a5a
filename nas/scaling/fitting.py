"""Fitting a scaling law to runs, and estimating its error by bootstrap and cross-validation."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nas.arguments import checked
from nas.errors import BadInput, about
from nas.pareto.estimate import Noise
from nas.scaling.form import Form, identifiable_form
from nas.scaling.law import LAW_FILE, Coverage, Law
from nas.scaling.runs import Rows, Source, load_rows, some
from nas.scaling.searches import StoredSearch, runs_of
from nas.scaling.solver import Array, LeastSquares

MIN_MODELS, MIN_RUNS = 5, 6
DRAWS = 200
_FOLDS = 24
# A model's checkpoints are correlated: at most so many are fitted, with the weight of so many runs.
_CHECKPOINTS, _EFFECTIVE_RUNS = 32, 4
_MOST_ROWS = 1_500
# Priors on the noise of log loss, and on its drift per e-fold of extrapolation.
_NOISE, _DRIFT = Noise(0.003, 1), 0.005


@checked
def fit(
    runs: "Source | StoredSearch | Iterable[StoredSearch]",
    to: str | os.PathLike[str] | None = None,
    *,
    columns: Mapping[str, str] | None = None,
) -> Law:
    """Fit a law to searches, or to a file, a DataFrame or dicts of depth, width, params, tokens and loss.

    Rows of one depth, width and size are one model's checkpoints or seeds. The same rows give the same law.
    `columns` names columns that have other titles, as in `{"depth": "numl"}`.
    """
    if to is not None:
        LAW_FILE.check(to)
    table = _runs(runs, columns)
    with about(table.origin):
        law = fit_arrays(table.values, table.losses)
    band = law.losses(table.values)
    off = np.abs(np.log(table.losses / band.value)) > np.maximum(2 * np.log(band.high / band.low), 0.02)
    notes = [*table.notes, *law.notes]
    if off.any():
        places = some(table.unit, compress(table.places, off))
        notes.append(f"Far off the law, and given little weight: {places}.")
    law = replace(law, notes=tuple(notes))
    if to is not None:
        law.save(to)
    return law


def _runs(given: Any, columns: Mapping[str, str] | None) -> Rows:
    if isinstance(given, StoredSearch):
        given = [given]
    items = list(given) if isinstance(given, Iterator) else given
    if isinstance(items, list | tuple) and items and all(isinstance(item, StoredSearch) for item in items):
        if columns:
            raise BadInput("--column is for a table of runs; leave it out with stored searches")
        return runs_of(items)
    return load_rows(items, need_loss=True, columns=columns)


def fit_arrays(values: Array, losses: Array, form: Form | None = None) -> Law:
    """Fit a law to rows of depth, width, params and tokens. By default, they decide its `form`."""
    models, distinct = len(np.unique(values[:, :3], axis=0)), len(np.unique(values, axis=0))
    if models < MIN_MODELS or distinct < MIN_RUNS:
        raise BadInput(
            f"too little data: {distinct} distinct {'run' if distinct == 1 else 'runs'} of {models} "
            f"{'model' if models == 1 else 'models'}. A law needs at least {MIN_RUNS} runs of {MIN_MODELS} "
            "models that differ in depth, width or params"
        )
    rng, rows = np.random.default_rng(0), len(values)
    domain = Coverage.of(values, losses)
    form, notes = identifiable_form(values) if form is None else (form, [])
    values, losses, model = _thinned(values, losses, rng)
    problem, best = _fitted(form, domain, values, losses, model)

    # A Bayesian bootstrap over whole models. Unlike resampling, it never drops a size altogether.
    shares = rng.dirichlet(np.ones(model.max() + 1), DRAWS)[:, model] * (model.max() + 1)
    resampled = replace(problem, weights=problem.weights * shares, prior=problem.perturbed_priors(DRAWS, rng))
    draws = resampled.solve(np.tile(best, (DRAWS, 1)), steps=40)

    fold = model % _FOLDS
    held_out = _errors(problem, best, fold != np.arange(fold.max() + 1)[:, None])[fold, np.arange(len(fold))]
    error = float(np.average(np.abs(np.expm1(held_out)), weights=problem.weights))
    return Law(
        form=form,
        constants=best.round(6),
        draws=draws.round(5),
        domain=domain,
        misfit=_misfit(values[:, 3], held_out, models),
        drift=_drift(problem, best, values[:, 2], model, _robust_rms(held_out)),
        error=error,
        models=models,
        rows=rows,
        notes=(*notes, *_warnings(losses, held_out)),
        architecture=_architecture(values),
    )


def point_predictions(form: Form, values: Array, losses: Array, asked: Array) -> Array:
    """Return the losses that `fit_arrays` would predict at `asked`, without the cost of intervals."""
    domain = Coverage.of(values, losses)
    _, best = _fitted(form, domain, *_thinned(values, losses, np.random.default_rng(0)))
    return np.asarray(domain.typical["loss"] * np.exp(form.log_loss(best[None], domain.centred(asked))[0]))


def _thinned(values: Array, losses: Array, rng: np.random.Generator) -> tuple[Array, Array, NDArray[np.intp]]:
    """Return evenly spaced checkpoints of each model, and each row's model, numbered by size."""
    order = np.lexsort((losses, *values.T[[3, 1, 0, 2]]))
    groups = np.split(order, np.flatnonzero(np.diff(values[order, :3], axis=0).any(1)) + 1)
    most = int(np.clip(_MOST_ROWS // len(groups), _EFFECTIVE_RUNS, _CHECKPOINTS))
    groups = [
        group[np.linspace(0, len(group) - 1, min(len(group), most)).round().astype(int)] for group in groups
    ]
    if (total := sum(map(len, groups))) > _MOST_ROWS:
        chosen = rng.choice(len(groups), len(groups) * _MOST_ROWS // total, replace=False)
        groups = [groups[index] for index in sorted(chosen)]
    kept = np.concatenate(groups)
    return values[kept], losses[kept], np.repeat(np.arange(len(groups)), list(map(len, groups)))


def _fitted(
    form: Form, domain: Coverage, values: Array, losses: Array, model: NDArray[np.intp]
) -> tuple[LeastSquares, Array]:
    curve = partial(form.curve, logs=domain.centred(values))
    weights = np.minimum(_EFFECTIVE_RUNS / np.bincount(model), 1)[model]
    problem = LeastSquares(curve, np.log(losses / domain.typical["loss"]), weights, *form.prior(), tails=4)
    best, noise = problem.fit(_NOISE)
    return replace(problem, noise=noise.sd), best


def _errors(problem: LeastSquares, best: Array, seen: NDArray[np.bool_]) -> Array:
    """Return the errors in log loss [fit, row] of fits to the rows that `seen` [fit, row] marks."""
    constants = replace(problem, weights=problem.weights * seen).solve(np.tile(best, (len(seen), 1)))
    return problem.curve(constants)[0] - problem.losses


def _robust_rms(errors: Array) -> float:
    """Return the root mean square, winsorised so that one diverged run cannot dominate it."""
    sizes = np.abs(errors)
    return float(np.sqrt(np.mean(np.minimum(sizes, 4 * np.quantile(sizes, 0.7)) ** 2)))


def _misfit(tokens: Array, errors: Array, models: int) -> Array:
    """Return the errors' deviation at a few token counts, since a law fits early checkpoints worst."""
    knots, rows = np.unique(np.geomspace(tokens.min(), tokens.max(), 5).round()), []
    for knot in knots:
        distance = np.abs(np.log(tokens / knot))
        window = max(np.sort(distance)[:16][-1], np.log(knots[-1] / knots[0]) / 8)
        variance = (models * _robust_rms(errors[distance <= window]) ** 2 + _NOISE.sd**2) / (models + 1)
        rows.append([knot, np.sqrt(variance)])
    return np.array(rows)


def _drift(problem: LeastSquares, best: Array, sizes: Array, model: NDArray[np.intp], misfit: float) -> float:
    """Return the error's growth per e-fold of size, from holding out the largest quarter of the models."""
    seen = model < 0.75 * (model.max() + 1)
    errors, edge = _errors(problem, best, seen[None])[0], sizes[seen].max()
    squares, distances = 0.0, 0.0
    for index in np.unique(model[~seen]):
        squares += min(_robust_rms(errors[model == index]), 3 * _robust_rms(errors[~seen])) ** 2 - misfit**2
        distances += np.log(sizes[model == index][0] / edge) ** 2
    return max(float(np.sqrt((max(squares, 0) + _DRIFT**2) / (distances + 1))), _DRIFT, misfit / 2)


def _warnings(losses: Array, errors: Array) -> Iterator[str]:
    if np.median(losses) > 15:
        yield "These losses look like perplexities. If they are, fit their logarithms."
    if _robust_rms(errors) > min(0.05, 0.7 * _robust_rms(np.log(losses / np.median(losses)))):
        yield (
            "The law explains these runs poorly. Check that they share their data, tokenizer and recipe, and "
            "that the loss falls with size and tokens."
        )


def _architecture(values: Array) -> dict[str, float]:
    """Return both factors of params = block x depth x width^2 + embedding x width, if every run obeys it."""
    depth, width, params = np.unique(values[:, :3], axis=0).T
    basis = np.column_stack([depth * width**2, width]) / params[:, None]
    factors = np.linalg.lstsq(basis, np.ones(len(basis)))[0]
    if np.abs(basis @ factors - 1).max() > 0.05 or factors[0] <= 0:
        return {}
    return {"block": round(float(factors[0]), 2), "embedding": max(round(factors[1]), 0)}
