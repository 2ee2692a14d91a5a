"""A stored trial as a Hugging Face model folder."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from nas.client.backend import Backend
from nas.engine.measure.checkpoints import load_proxy
from nas.errors import BadInput
from nas.export import Card, Exported, Row, write_model
from nas.results.types import Trial
from nas.shape.summary import summary


def export(
    backend: Backend,
    trial: Trial,
    context: int,
    warnings: Sequence[str],
    to: Path,
    weights: bool,
    config_only: bool,
) -> Exported:
    rows = [
        Row(metric, each.value, each.unit, each.source, each.low, each.high, each.conditions)
        for metric, each in trial.metrics.items()
    ]
    shape, state, notes = trial.shape, None, list(warnings)
    if weights:
        with tempfile.TemporaryDirectory() as scratch:
            found = load_proxy(backend.weights(trial.search, trial.id, Path(scratch)))
        if found is None:
            raise BadInput(f"the trained proxy of trial {trial.id} is damaged; export without --weights")
        shape, state = found.model.shape, found.model.state_dict()
        if shape != trial.shape:
            notes.append(
                f"This is the proxy, {summary(shape)}, with the tokenizer's vocabulary. The target is "
                f"{summary(trial.shape)}, with a vocabulary of {trial.shape.vocab:,}."
            )
    tokenizer = backend.tokenizer(trial.search)
    card = Card(f"{trial.search}, trial {trial.id}", rows, notes)
    return write_model(
        shape,
        to,
        context=context,
        tokenizer_json=tokenizer,
        card=card,
        weights=state,
        config_only=config_only,
    )
