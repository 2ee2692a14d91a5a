"""What advice assumes, and where it goes beyond the runs that its prior rests on."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nas.advice.spec import Knobs
from nas.advice.types import Suggestion
from nas.hardware.cost_model import TOKENS_PER_PARAMETER, CostModel
from nas.scaling.form import VARIABLES
from nas.scaling.law import Law
from nas.scaling.prior import MIXED_RUNS, Prior
from nas.shape import Shape
from nas.units import format_count


def stack_warnings(model: CostModel, assumed_tokens: bool) -> Iterator[str]:
    yield model.note
    if assumed_tokens:
        yield (
            f"The real run is taken to have {TOKENS_PER_PARAMETER} tokens per parameter. Longer runs favour "
            "deeper shapes, so give yours with --tokens."
        )


def baseline_warnings(baseline: Suggestion) -> Iterator[str]:
    if baseline.serving and not baseline.serving.fits:
        needed = baseline.serving.devices_needed
        yield (
            "The baseline does not fit, so it is compared as if there were enough memory."
            + (f" With --devices {needed} it fits." if needed else "")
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


def law_inputs(law: Law, shape: Shape, tokens: int) -> list[float]:
    """Count the embeddings as in the law's own runs, since it knows nothing of the vocabulary's effect."""
    rows = law.architecture.get("embedding")
    params = shape.params.total if rows is None else shape.params.non_embedding + rows * shape.d_model
    return [shape.depth, shape.d_model, params, tokens]
