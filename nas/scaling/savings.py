"""What one kind of shape saves over another at the same loss: at full size, or on two ladders."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas.errors import BadInput
from nas.pareto.estimate import Noise, pooled, relative
from nas.scaling.estimator import MOST_FACTOR, LossEstimator
from nas.scaling.features import WIDTH_POWER
from nas.scaling.solver import Array, LeastSquares, interval
from nas.settings import Serving
from nas.shape import Shape
from nas.shape.shrinking import DEPTH_POWER

_DRAWS = 400
# The noise of log loss if no seed was repeated: about that of the built-in trainer's short runs.
_NOISE = Noise(0.005, 1)
# Prior means and deviations of logarithms: the irreducible loss, the ratio of the reference's to it (near 1),
# and each family's factor and exponent.
_PRIOR = np.array(
    [(math.log(0.5), 0.7), (0, 0.05), *[(math.log(0.4), 1.5), (math.log(0.3), 1.0)] * 2],
).T
_FLAT = 1e-9
_MOST_RATIO = math.log(1e6)


class Size(NamedTuple):
    """One model of a family's ladder: its loss for each seed, and its costs by name."""

    losses: Sequence[float]
    costs: Mapping[str, float]


class Saving(NamedTuple):
    """The share of the reference's cost that is saved, with its 90% interval, and both costs."""

    share: float
    low: float
    high: float
    cost: float
    reference_cost: float


@dataclass(frozen=True)
class FullSizeSavings:
    """What a shape saves once it is scaled to the reference's loss after `tokens`.

    `gap` is its loss in % above the reference's, and `factor` that on its non-embedding parameters which
    closes the gap. Each is a value, and the two ends of its 90% interval.
    """

    tokens: int
    gap: tuple[float, float, float]
    factor: tuple[float, float, float]
    costs: Mapping[str, Saving]
    warnings: list[str]


@dataclass(frozen=True)
class Savings:
    """What is saved of each cost at equal loss.

    `full_size` is the answer for the real run. With a ladder, `costs` are at its sizes and at `loss`, which
    lies in the `overlap` of both families' losses. With none they are those at full size, and `loss` is None.
    """

    loss: float | None
    overlap: tuple[float, float] | None
    costs: Mapping[str, Saving]
    warnings: list[str]
    full_size: FullSizeSavings | None = None


def savings_at_full_size(
    shape: Shape,
    reference: Shape,
    gap: tuple[float, float, float],
    tokens: int,
    serving: Serving,
    caches: tuple[float, float] | None = None,
) -> FullSizeSavings:
    """Return what `shape` saves over `reference`, once it is scaled up or down to close its `gap`.

    `caches` are the bytes of the two KV caches, if a runtime stores them in its own way.
    """
    factors = LossEstimator(reference, tokens, serving.context).size_to_match(shape, np.array(gap))
    if math.isnan(factors[0]):
        raise BadInput(
            f"the losses are {abs(gap[0]):.3g}% apart, and no change of size by up to {MOST_FACTOR} times "
            "makes up for that"
        )
    warnings = []
    if np.isnan(factors).any():
        warnings.append(f"The intervals are cut off at a change of size by {MOST_FACTOR} times.")
        factors = np.where(np.isnan(factors), float(MOST_FACTOR) ** np.sign(gap), factors)
    factor, least, most = factors.tolist()
    our_cache, their_cache = caches or (
        model.kv_bytes(serving.context, serving.batch, serving.kv_dtype) for model in (shape, reference)
    )
    ours, cheapest, dearest = (
        _scaled_costs(shape, size, serving.context, our_cache) for size in (factor, least, most)
    )
    costs = {
        name: Saving(
            1 - ours[name] / cost, 1 - dearest[name] / cost, 1 - cheapest[name] / cost, ours[name], cost
        )
        for name, cost in _scaled_costs(reference, 1, serving.context, their_cache).items()
    }
    return FullSizeSavings(tokens, gap, (factor, least, most), costs, warnings)


def _scaled_costs(shape: Shape, factor: float, context: int, cache: float) -> dict[str, float]:
    """The costs with `factor` times the non-embedding parameters, by the unrounded rule for proxies."""
    wider = factor**WIDTH_POWER
    cached = wider * factor**DEPTH_POWER
    unembedding = 2 * shape.d_model * shape.vocab
    matrices = shape.flops_per_token(0) - unembedding
    attending = shape.flops_per_token(context) - shape.flops_per_token(0)
    return {
        "flops": matrices * factor + attending * cached + unembedding * wider,
        "kv_cache": cache * cached,
        "params": shape.params.non_embedding * factor + shape.params.embedding * wider,
    }


def savings_at_equal_loss(
    family: Sequence[Size], reference: Sequence[Size], loss: float | None = None
) -> Savings:
    """Return the share of each cost that `family` saves over `reference`, negative if it costs more.

    Each ladder's loss is fitted as a constant plus a power of the cost, so a ladder should scale along one
    path, not fill a grid. `loss` defaults to the middle of the range that both reached. One outside that
    range is refused.
    """
    ladders = {"the family": family, "the reference": reference}
    for name, ladder in ladders.items():
        _check(name, ladder)
    means = [np.array([fmean(size.losses) for size in ladder]) for ladder in ladders.values()]
    low, high = float(max(map(np.min, means))), float(min(map(np.max, means)))
    loss = math.sqrt(low * high) if loss is None else loss
    if not 0 < loss < math.inf:
        raise BadInput(f"the loss to compare at must be above zero, not {loss}")
    warnings = []
    if not low <= loss <= high:
        reached = " and ".join(f"{mean.min():.4g} to {mean.max():.4g}" for mean in means)
        problem = f"the ladders reached losses of {reached}, so not both cover {loss:.4g}"
        raise BadInput(f"{problem}; extend a ladder, or compare at a loss that both reached")

    sizes = [*family, *reference]
    seeds = pooled(relative(size.losses) for size in sizes)
    if not seeds.dof:
        warnings.append("No seed was repeated, so the noise is judged by the scatter around the curves.")
    # Seeds show only part of the scatter, so their degrees of freedom are capped to let the residuals count.
    guess = Noise(max(seeds.sd, 1e-4), min(seeds.dof, 3)) if seeds.dof else _NOISE
    second = np.arange(len(sizes)) >= len(family)
    losses = np.log(np.concatenate(means) / loss)
    counts = np.array([len(size.losses) for size in sizes], float)

    found = {}
    for name in dict.fromkeys(name for size in sizes for name in size.costs):
        if not all(name in size.costs for size in sizes):
            warnings.append(f"{name} is left out: not every rung has it.")
            continue
        costs = np.log([size.costs[name] for size in sizes])
        sides = [(costs[side], losses[side]) for side in (~second, second)]
        if all(np.ptp(cost) < _FLAT for cost, _ in sides):
            ours, theirs = family[0].costs[name], reference[0].costs[name]
            share = 1 - ours / theirs
            found[name] = Saving(share, share, share, ours, theirs)
        elif any(np.ptp(cost) < _FLAT or np.cov(cost, logs)[0, 1] >= 0 for cost, logs in sides):
            warnings.append(f"{name} is left out: loss does not fall as it grows, in one ladder or both.")
        elif (saving := _saving(costs, losses, counts, second.astype(np.intp), guess)) is None:
            warnings.append(f"{name} is left out: a fitted curve never reaches a loss of {loss:.4g}.")
        else:
            found[name] = saving
    if not found:
        raise BadInput(f"no cost can be compared. {' '.join(warnings)}".strip())
    return Savings(loss, (low, high), found, warnings)


def _check(name: str, ladder: Sequence[Size]) -> None:
    if len(ladder) < 2:
        raise BadInput(f"{name} has {len(ladder)} of the 2 rungs that a curve needs; train more sizes")
    for number, size in enumerate(ladder, 1):
        if not len(size.losses) or not all(0 < x < math.inf for x in (*size.losses, *size.costs.values())):
            raise BadInput(f"{name}, rung {number}: it needs a loss, and losses and costs must be above zero")


def _saving(
    costs: Array, losses: Array, counts: Array, side: NDArray[np.intp], guess: Noise
) -> Saving | None:
    """Fit both curves to log costs and log(loss / loss to compare at). `side` is 1 for the reference."""
    centres = np.array([costs[side == index].mean() for index in (0, 1)])
    own, offsets = np.eye(2)[side], costs - centres[side]

    def curve(constants: Array) -> tuple[Array, Array]:
        irreducible = np.exp(constants[:, :1] + constants[:, 1:2] * side)
        power = -np.exp(constants[:, 3::2] @ own.T) * offsets
        term = np.exp(constants[:, 2::2] @ own.T + power)
        parts = [irreducible, irreducible * side]
        for mask in own.T:
            parts += [term * mask, term * power * mask]
        return np.log(irreducible + term), np.stack(parts, axis=-1) / (irreducible + term)[..., None]

    def needed(constants: Array) -> Array:
        """Return each family's log cost at that loss: huge, if the family never gets so low."""
        gap = np.maximum(1 - np.exp(constants[:, :1] + constants[:, 1:2] * [0, 1]), 1e-300)
        return np.asarray(centres + (constants[:, 2::2] - np.log(gap)) / np.exp(constants[:, 3::2]))

    problem = LeastSquares(curve, losses, np.minimum(counts / counts.min(), 10), *_PRIOR)
    best, noise = problem.fit(guess.of_mean(int(counts.min())))
    ours, theirs = at_best = needed(best[None])[0]
    if np.abs(at_best - centres).max() > np.ptp(costs) + _MOST_RATIO:
        return None
    draws = needed(problem.sample_posterior(best, noise, _DRAWS, np.random.default_rng(0))) @ [1, -1]
    low, high = np.clip(interval(ours - theirs, draws, 0), -_MOST_RATIO, _MOST_RATIO)
    share = -math.expm1(ours - theirs)
    return Saving(share, -math.expm1(high), -math.expm1(low), math.exp(ours), math.exp(theirs))
