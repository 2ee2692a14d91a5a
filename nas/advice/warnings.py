"""What advice assumes, and where it goes beyond the runs that its prior rests on."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nas.advice.spec import Knobs
from nas.hardware.cost_model import TOKENS_PER_PARAMETER, CostModel
from nas.scaling.estimator import LossEstimator
from nas.scaling.features import Features
from nas.scaling.form import VARIABLES
from nas.scaling.law import Law
from nas.scaling.prior import FAR, MIXED_RUNS, Prior
from nas.shape import Shape
from nas.units import format_count


def stack_warnings(model: CostModel, assumed_tokens: bool) -> Iterator[str]:
    yield model.note
    if assumed_tokens:
        yield (
            f"The real run is taken to have {TOKENS_PER_PARAMETER} tokens per parameter. Longer runs favour "
            "deeper shapes, so give yours with --tokens."
        )


def knob_warnings(fixed: Mapping[str, Any], prior: Prior, law: Law) -> Iterator[str]:
    if not law.architecture:
        yield MIXED_RUNS
    theirs = {name: value for name, value in vars(Knobs.of_law(law)).items() if name != "ff_ratio"}
    changed = [
        f"{name} {json.dumps(value)}" for name, value in theirs.items() if fixed.get(name, value) != value
    ]
    if changed and "head_dim" in law.architecture:
        runs = "The published runs" if prior.law is None else "The law's runs"
        yield f"{runs} all had {', '.join(changed)}. Their order is assumed to hold at your values too."


def range_warnings(estimator: LossEstimator) -> Iterator[str]:
    (shape, tokens, context), prior = estimator.target, estimator.prior
    reference = Features.of([shape], context)
    by_size, by_tokens = prior.beyond(math.log(tokens), reference)
    if by_size > math.log(FAR):
        least, most = map(format_count, prior.published.params)
        yield (
            f"A model of {format_count(shape.params.total)} parameters is far outside the runs ({least} to "
            f"{most}), so the intervals are wider."
        )
    if by_tokens > math.log(FAR):
        least, most = map(format_count, token_range(prior, reference))
        yield (
            f"A run of {format_count(tokens)} tokens is far outside the runs ({least} to {most} at this "
            "size), so the intervals are wider."
        )


def law_warnings(law: Law, shapes: Sequence[Shape], tokens: int) -> Iterable[str]:
    """Return one warning for each variable, about the best shape that has one."""
    first: dict[str, str] = {}
    for shape in shapes:
        row = np.array(law_inputs(law, shape, tokens))
        # The law counts other embeddings, and a second count for one shape would only confuse.
        recounted = format_count(row[VARIABLES.index("params")]) != format_count(shape.params.total)
        subjects = {"params": "its size with the law's own embeddings"} if recounted else {}
        (warnings,) = law.domain.warnings(row[None], law.ranks, subjects)
        for variable, warning in warnings.items():
            first.setdefault(variable, f"For {shape.depth} x {shape.d_model}, {warning}.")
    return first.values()


def token_range(prior: Prior, reference: Features) -> tuple[float, float]:
    """The lengths that the prior's runs cover. They are shorter for a model below the published sizes."""
    if prior.law is not None:
        return prior.law.domain.spans["tokens"][:2]
    least, most = prior.published.tokens
    shortest = math.exp(prior.beyond(0, reference)[1])  # how far a run of one token is below them
    return shortest, shortest * most / least


def law_inputs(law: Law, shape: Shape, tokens: int) -> list[float]:
    """Count the embeddings as in the law's own runs, since it knows nothing of the vocabulary's effect."""
    rows = law.architecture.get("embedding")
    params = shape.params.total if rows is None else shape.params.non_embedding + rows * shape.d_model
    return [shape.depth, shape.d_model, params, tokens]
