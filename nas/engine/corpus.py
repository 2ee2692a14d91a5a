"""A spec's corpus: whether a plan needs it, and getting it."""

from collections.abc import Sequence
from pathlib import Path

from nas import data
from nas.engine.events import Notify, Progress
from nas.engine.instruments import Chosen
from nas.shape import Shape
from nas.spec.schema import DataSpec, Spec


def needs_corpus(
    spec: Spec, chosen: Sequence[Chosen], only: Sequence[str] | None, reference: Shape | None
) -> bool:
    """A search checks any data that it names. A device that only times shapes need not have them."""
    if any(each.objective.needs == "trained" for each in chosen):
        return True
    if only is None or any(each.objective.expensive for each in chosen):
        return spec.data != DataSpec()
    return reference is None and spec.data.tokenizer != "bytes" and not (spec.model.vocab or spec.baseline)


def tokenizer_name(spec: DataSpec, folder: Path) -> str:
    return (
        str(folder / Path(spec.tokenizer).expanduser())
        if spec.tokenizer.endswith(".json")
        else spec.tokenizer
    )


def load_corpus(spec: DataSpec, folder: Path, notify: Notify) -> data.Corpus:
    path = None if spec.path is None else folder / Path(spec.path).expanduser()
    tokenizer = tokenizer_name(spec, folder)

    def progress(done: int, total: int) -> None:
        notify(Progress("Tokenising", done, total))

    return data.prepare(path, tokenizer, field=spec.field, dtype=spec.dtype, progress=progress)
