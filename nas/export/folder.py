"""Write a model folder with its weights, tokenizer and card: all of it, or nothing."""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nas.arguments import checked
from nas.errors import BadInput, NasError
from nas.export import tensors
from nas.export.card import Card, render
from nas.export.served import Gguf, Onnx, ServedFile
from nas.export.tokenizer import TokenizerFiles, tokenizer_files
from nas.settings import EXPORT_FORMATS, ExportFormat
from nas.shape import Shape, from_hf_config, hf_config
from nas.shape.families import FAMILIES
from nas.shape.families.base import ImportedFamily
from nas.shape.families.custom import MODELING_MODULE
from nas.shape.huggingface import text_config
from nas.shape.layer import check_size
from nas.units import DTYPE_BYTES, format_count, format_quantity

MAX_FRESH_PARAMS = 2 * 10**9
SHARD_BYTES = 2**29
_NO_SETTINGS = (
    "It has its family's layers, and so the real size and speed, but not the baseline's settings, such as "
    "RoPE scaling. Train the Hugging Face export, and convert that with the runtime's own tools."
)


@dataclass(frozen=True)
class Exported:
    """What was written. `notes` are the card's remarks on the files, and `file` is a GGUF or ONNX model."""

    folder: Path
    model_type: str
    weights: Literal["trained", "fresh"] | None
    tokenizer: bool
    notes: tuple[str, ...]
    file: Path | None = None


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
    format: ExportFormat = "hf",
    quant: str | None = None,
    dtype: Literal["float32", "float16"] = "float32",
    like: Mapping[str, Any] | None = None,
) -> Exported:
    """Write a folder for `AutoModelForCausalLM`, llama.cpp or ONNX Runtime. It must be new or empty.

    `weights` is a `Decoder.state_dict()`. Without it the weights are freshly initialised, unless
    `config_only` is set or the shape has over 2B parameters; `from_config` loads such a folder.
    `special_tokens`, such as `{"eos_token": "</s>"}`, override what `tokenizer_json` itself declares.
    `like` is a config whose class and settings a Hugging Face export keeps, unless it has trained `weights`.

    A `gguf` or `onnx` model takes its runtime's `quant`, and is otherwise float32. A GGUF file is written
    alone if `folder` ends in `.gguf`. `dtype` is that of an ONNX model's activations.
    """
    check_size("context", context)
    if config_only and weights is not None:
        raise BadInput("a config-only export cannot hold trained weights; ask for one or the other")
    if format == "hf" and quant is not None:
        raise BadInput("a Hugging Face export is not quantised; add --as gguf or --as onnx")
    if format != "hf" and config_only:
        raise BadInput(f"a {format} file always holds weights; leave out --config-only")
    if format != "onnx" and dtype != "float32":
        raise BadInput("only an ONNX export takes a dtype")
    if weights is not None and shape.model_type:
        raise BadInput(
            f"{shape.model_type} computes otherwise than a Decoder, so it cannot take a Decoder's weights; "
            "train and export shape.untyped()"
        )
    like = text_config(like) if like and weights is None else {}
    tokenizer = tokenizer_files(tokenizer_json, special_tokens or {}, shape, context)
    folder, card, quant = Path(folder), card or Card(shape.id), quant and quant.strip().lower()
    try:
        if format == "hf":
            return _write_hf(shape, folder, context, tokenizer, card, weights, config_only, like)
        if format == "gguf":
            return _write_served(
                shape, folder, Gguf(shape, quant, context, tokenizer), tokenizer, card, weights
            )
        return _write_served(
            shape, folder, Onnx(shape, quant, dtype, context, tokenizer), tokenizer, card, weights
        )
    except (OSError, SafetensorError) as error:
        raise NasError(f"cannot write {folder}: {getattr(error, 'strerror', None) or error}") from None


def _write_hf(
    shape: Shape,
    folder: Path,
    context: int,
    tokenizer: TokenizerFiles,
    card: Card,
    weights: Mapping[str, Tensor] | None,
    config_only: bool,
    like: Mapping[str, Any],
) -> Exported:
    config = hf_config(shape, context, like)
    config |= tokenizer.ids_for(config)
    kind, values, origin = _weights(shape, weights, config_only or shape.hybrid)
    notes = (origin, *_settings_notes(shape, config, like), *_model_notes(shape, tokenizer), *tokenizer.notes)
    if (suffix := folder.suffix.lower()[1:]) in EXPORT_FORMATS.values():
        notes = (
            f"Despite its name, this is a Hugging Face folder; --as {suffix} writes that format.",
            *notes,
        )
    with _staged(folder) as stage:
        _write_json(stage / "config.json", config)
        _write_card(stage, render(card, shape, notes, has_weights=values is not None))
        if not shape.stock:
            name = f"{MODELING_MODULE}.py"
            (stage / name).write_bytes(files("nas.export").joinpath(name).read_bytes())
        _write_tokenizer(stage, tokenizer)
        if values is not None:
            _write_weights(stage, shape, values, FAMILIES[config["model_type"]])
    return Exported(folder, config["model_type"], kind, tokenizer.config is not None, notes)


def _write_served(
    shape: Shape,
    folder: Path,
    model: ServedFile,
    tokenizer: TokenizerFiles,
    card: Card,
    weights: Mapping[str, Tensor] | None,
) -> Exported:
    kind, values, origin = _weights(shape, weights, config_only=False)
    if values is None:
        origin = (
            "The weights are repeated random blocks: the model is untrained, with its real size and speed."
        )
    notes = (origin, *model.notes, *([_NO_SETTINGS] if shape.model_type else []), *tokenizer.notes)
    alone = isinstance(model, Gguf) and folder.suffix.lower() == ".gguf" and not folder.is_dir()
    with _staged(folder, model.name if alone else None) as stage:
        _require_room(stage, model.size, "make room")
        model.write(stage / model.name, values)
        _write_card(stage, render(card, shape, notes, has_weights=True, usage=model.usage))
        if not isinstance(model, Gguf):  # which holds its tokenizer
            _write_tokenizer(stage, tokenizer)
        for name, data in model.files.items():
            _write_json(stage / name, data)
    folder, file = (folder.parent, folder) if alone else (folder, folder / model.name)
    return Exported(folder, model.model_type, kind or "fresh", tokenizer.config is not None, notes, file)


def _write_card(stage: Path, text: str) -> None:
    (stage / "README.md").write_text(text, encoding="utf-8", errors="replace")


def _write_tokenizer(stage: Path, tokenizer: TokenizerFiles) -> None:
    if tokenizer.json is not None:
        (stage / "tokenizer.json").write_text(tokenizer.json, encoding="utf-8")
        _write_json(stage / "tokenizer_config.json", tokenizer.config)


def _weights(
    shape: Shape, weights: Mapping[str, Tensor] | None, config_only: bool
) -> tuple[Literal["trained", "fresh"] | None, tensors.Tensors | None, str]:
    if weights is not None:
        return "trained", tensors.trained(shape, weights), "The weights are trained."
    if not config_only and shape.params.total <= MAX_FRESH_PARAMS:
        return "fresh", tensors.fresh(shape), "The weights are freshly initialised: the model is untrained."
    why = "" if config_only else f" above {format_count(MAX_FRESH_PARAMS)} parameters"
    return None, None, f"No weights are included{why}: build the model with from_config."


def _settings_notes(shape: Shape, config: Mapping[str, Any], like: Mapping[str, Any]) -> Iterator[str]:
    if not like:
        return
    kind, original = config["model_type"], from_hf_config(like)
    if (old := like.get("model_type", kind)) != kind:
        yield (
            f"The original's class, {old}, cannot hold this shape. So the model is {kind}, and has none of "
            "the original's settings but its special tokens."
        )
        return
    sizes = {*FAMILIES[kind].write(shape), "architectures", "vocab_size", "tie_word_embeddings"}
    changed = [key for key in like if key in config and key not in sizes and like[key] != config[key]]
    but = f", but for {', '.join(changed)}, which had to change" if changed else ""
    yield f"The config has the original's class and all its settings that are not sizes{but}."
    if original.layers[0].head_dim != shape.layers[0].head_dim:
        scales = (key for key in ("query_pre_attn_scalar", "attention_multiplier") if key in config)
        yield from (f"The head size has changed and {key} has not, so check that it suits." for key in scales)


def _model_notes(shape: Shape, tokenizer: TokenizerFiles) -> Iterator[str]:
    if not shape.stock:
        yield (
            f"No stock class holds this shape, so {MODELING_MODULE}.py defines it. Loading needs "
            "trust_remote_code=True, and stacks with model code of their own will not run it."
        )
    elif shape.layers[-1].experts > 1:
        yield "In training, pass output_router_logits=True to add the experts' balancing loss."
    elif shape.stock_type == "qwen2" and tokenizer.json is not None:
        yield (
            "For a qwen2 model, AutoTokenizer applies Qwen's own normalisation and splitting to any "
            "vocabulary. PreTrainedTokenizerFast.from_pretrained loads the tokenizer unchanged."
        )


@contextmanager
def _staged(folder: Path, only: str | None = None) -> Iterator[Path]:
    """A hidden folder, whose files become `folder`'s once they are all written.

    With `only`, that one file is renamed to `folder`.
    """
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
            (stage / only if only else stage).rename(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _require_room(stage: Path, size: int, hint: str) -> None:
    if size > (free := shutil.disk_usage(stage).free):
        raise NasError(
            f"the weights need {format_quantity(size, 'bytes')}, and the disk has "
            f"{format_quantity(free, 'bytes')} free; {hint}"
        )


def _write_weights(stage: Path, shape: Shape, values: tensors.Tensors, family: ImportedFamily) -> None:
    """Write float32 shards as they fill, so that memory holds one and not the model."""
    total = shape.params.total * DTYPE_BYTES["float32"]
    _require_room(stage, total, "make room, or export the config only")
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}

    def flush() -> None:
        path = stage / str(len(shards))
        save_file(pending, path, metadata={"format": "pt"})
        shutil.copymode(stage / "config.json", path)  # safetensors makes its files private
        shards.append(list(pending))
        pending.clear()

    size = 0
    for name, tensor in tensors.renamed(shape, values, family):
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
