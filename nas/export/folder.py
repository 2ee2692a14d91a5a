"""Write a Hugging Face model folder with its config, tokenizer and weights: all of it, or nothing."""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nas.arguments import checked
from nas.errors import BadInput, NasError
from nas.export import tensors
from nas.export.card import Card, render
from nas.export.tokenizer import tokenizer_files
from nas.shape import Shape, hf_config
from nas.shape.families.custom import MODELING_MODULE
from nas.units import DTYPE_BYTES, format_count, format_quantity

MAX_FRESH_PARAMS = 2 * 10**9
SHARD_BYTES = 2**29


@dataclass(frozen=True)
class Exported:
    """What was written. `notes` are the card's remarks on the files, for the caller to show too."""

    folder: Path
    model_type: str
    weights: Literal["trained", "fresh"] | None
    tokenizer: bool
    notes: tuple[str, ...]


@checked
def write_model(
    shape: Shape,
    folder: str | Path,
    *,
    context: int = 1024,
    tokenizer_json: str | None = None,
    card: Card | None = None,
    weights: Mapping[str, Tensor] | None = None,
    config_only: bool = False,
    special_tokens: Mapping[str, str | None] | None = None,
) -> Exported:
    """Write a folder that `AutoModelForCausalLM` loads. It must be new or empty.

    `weights` is a `Decoder.state_dict()`. Without it the weights are freshly initialised, unless
    `config_only` is set or the shape has over 2B parameters; `from_config` loads such a folder.
    `special_tokens`, such as `{"eos_token": "</s>"}`, override what `tokenizer_json` itself declares.
    """
    if config_only and weights is not None:
        raise BadInput("a config-only export cannot hold trained weights; ask for one or the other")
    tokenizer = tokenizer_files(tokenizer_json, special_tokens or {}, shape, context)
    config = hf_config(shape, context) | tokenizer.ids
    kind, values, origin = _weights(shape, weights, config_only)
    notes = (origin, *_model_notes(shape), *tokenizer.notes)

    try:
        with _staged(Path(folder)) as stage:
            _write_json(stage / "config.json", config)
            readme = render(card or Card(shape.id), shape, notes, has_weights=values is not None)
            (stage / "README.md").write_text(readme, encoding="utf-8", errors="replace")
            if not shape.stock:
                name = f"{MODELING_MODULE}.py"
                (stage / name).write_bytes(files("nas.export").joinpath(name).read_bytes())
            if tokenizer_json is not None and tokenizer.config is not None:
                (stage / "tokenizer.json").write_text(tokenizer_json, encoding="utf-8")
                _write_json(stage / "tokenizer_config.json", tokenizer.config)
            if values is not None:
                _write_weights(stage, shape, values)
    except (OSError, SafetensorError) as error:
        raise NasError(f"cannot write {folder}: {getattr(error, 'strerror', None) or error}") from None
    return Exported(Path(folder), config["model_type"], kind, tokenizer.config is not None, notes)


def _weights(
    shape: Shape, weights: Mapping[str, Tensor] | None, config_only: bool
) -> tuple[Literal["trained", "fresh"] | None, tensors.Tensors | None, str]:
    if weights is not None:
        return "trained", tensors.trained(shape, weights), "The weights are trained."
    if not config_only and shape.params.total <= MAX_FRESH_PARAMS:
        return "fresh", tensors.fresh(shape), "The weights are freshly initialised: the model is untrained."
    why = "" if config_only else f" above {format_count(MAX_FRESH_PARAMS)} parameters"
    return None, None, f"No weights are included{why}: build the model with from_config."


def _model_notes(shape: Shape) -> Iterator[str]:
    if not shape.stock:
        yield (
            f"No stock class holds this shape, so {MODELING_MODULE}.py defines it. Loading needs "
            "trust_remote_code=True, and stacks with model code of their own will not run it."
        )
    elif shape.layers[0].experts > 1:
        yield "In training, pass output_router_logits=True to add the experts' balancing loss."


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A hidden folder, whose files become `folder`'s once they are all written."""
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} already exists and is not an empty folder; name a new one")
    # An existing folder may be the working directory or a mount point, so it is filled and not replaced.
    stage = (folder if existed else folder.parent) / f".partial-{uuid.uuid4().hex[:8]}"
    stage.mkdir(parents=True)
    try:
        yield stage
        if existed:
            for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(folder / path.name)
        else:
            stage.rename(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _write_weights(stage: Path, shape: Shape, values: tensors.Tensors) -> None:
    """Write float32 shards as they fill, so that memory holds one and not the model."""
    total, free = shape.params.total * DTYPE_BYTES["float32"], shutil.disk_usage(stage).free
    if total > free:
        raise NasError(
            f"the weights need {format_quantity(total, 'bytes')}, and the disk has "
            f"{format_quantity(free, 'bytes')} free; make room, or export the config only"
        )
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}

    def flush() -> None:
        path = stage / str(len(shards))
        save_file(pending, path, metadata={"format": "pt"})
        shutil.copymode(stage / "config.json", path)  # safetensors makes its files private
        shards.append(list(pending))
        pending.clear()

    size = 0
    for name, tensor in tensors.renamed(shape, values):
        if pending and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        # safetensors refuses tensors that share storage, as the parts of a fused matrix do.
        pending[name] = tensor.clone(memory_format=torch.contiguous_format)
        size += tensor.nbytes
    flush()

    if len(shards) == 1:
        (stage / "0").rename(stage / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        path = (stage / str(index)).rename(stage / f"model-{index + 1:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(names, path.name)
    _write_json(
        stage / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
    )


def _write_json(path: Path, data: object) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")
