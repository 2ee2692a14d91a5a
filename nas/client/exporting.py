"""A stored trial as a Hugging Face model folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from nas.client.results import Trial
from nas.data import byte_tokenizer_json
from nas.engine.weights import find_proxy, weights_path
from nas.errors import BadInput
from nas.export import Card, Exported, Row, write_model
from nas.shape import Shape
from nas.store import SearchRecord, Store


def export(
    store: Store, name: str, trial: Trial, warnings: Sequence[str], to: Path, weights: bool, config_only: bool
) -> Exported:
    search = store.load(name)
    rows = [
        Row(metric, each.value, each.unit, each.source, each.low, each.high, each.conditions)
        for metric, each in trial.metrics.items()
    ]
    shape, state, notes = trial.shape, None, list(warnings)
    if weights:
        shape, state = _proxy(store, search, trial)
        if shape != trial.shape:
            notes.append(
                f"This is the proxy, with the tokenizer's vocabulary. The target's is {trial.shape.vocab:,}."
            )
    tokenizer = store.tokenizer(search) if search.inputs["data"] else byte_tokenizer_json()
    context = search.spec.serving.resolve(gpu=False).context
    card = Card(f"{name}, trial {trial.id}", rows, notes)
    return write_model(
        shape,
        to,
        context=context,
        tokenizer_json=tokenizer,
        card=card,
        weights=state,
        config_only=config_only,
    )


def _proxy(store: Store, search: SearchRecord, trial: Trial) -> tuple[Shape, Mapping[str, Tensor]]:
    spec = search.spec
    path = weights_path(
        store.files(search), trial.shape, search.inputs["training"], spec.proxy.tokens, spec.seed
    )
    if (found := find_proxy(path, anywhere=True)) is None:
        raise BadInput(
            f"the trained proxy of trial {trial.id} is not on this machine: only those of the front and the "
            "baseline are kept, beside the database. Export without --weights"
        )
    return found[0].shape, found[0].state_dict()
