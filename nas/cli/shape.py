"""`nas shape`: explain shapes, side by side."""

import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Annotated, Any

import typer

import nas
from nas.cli.hardware import prediction_cells
from nas.cli.options import (
    Db,
    Devices,
    Format,
    FormatOption,
    HardwareName,
    Price,
    Quant,
    RuntimeName,
    Server,
    count_option,
)
from nas.cli.output import console, print_csv, print_json, print_table
from nas.errors import BadInput, about
from nas.shape import PRESETS, SCHEDULES, Explanation, ImportedShape, Layer, Sizing, explain, import_shape
from nas.shape.explanation import Note
from nas.shape.layer import check_size
from nas.shape.summary import size_range
from nas.units import DTYPE_BYTES, format_count, format_quantity, parse_ratio

_PICTURE_LENGTH = 24
_SIZING_FIELDS = {field.name for field in fields(Sizing)}
_Named = Sequence[tuple[str, Explanation]]


def _size(text: str, default: object = None, *names: str) -> Any:
    """A flag that builds a shape. Each defaults to None, so that one with no effect can be refused."""
    return typer.Option(*names, help=text, show_default=str(default) if default else False)


def _count(text: str, default: object = None) -> Any:
    return count_option(text, show_default=str(default) if default else False)


def shape(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            help="Hugging Face names or configs, shape files, trials as SEARCH:ID, or presets: "
            f"{', '.join(PRESETS)}.",
            show_default=False,
        ),
    ] = None,
    depth: Annotated[int | None, _count("Layers.")] = None,
    width: Annotated[int | None, _count("d_model, which a schedule's widths vary around.")] = None,
    ff_ratio: Annotated[str | None, _size("d_ff over width, such as 3.5 or 8/3.", 4)] = None,
    d_ff: Annotated[int | None, _count("Feed-forward size, in place of --ff-ratio.")] = None,
    heads: Annotated[int | None, _count("Attention heads in every layer.")] = None,
    head_dim: Annotated[int | None, _count("Head size in every layer.", "up to 64")] = None,
    kv_heads: Annotated[int | None, _count("KV heads at --width.", "the heads")] = None,
    experts: Annotated[int | None, _count("Routed experts in every layer.")] = None,
    active_experts: Annotated[int | None, _count("Experts that a token goes through.", 2)] = None,
    shared_experts: Annotated[int | None, _count("Further experts that every token goes through.")] = None,
    dense_layers: Annotated[int | None, _count("Layers without experts, before the routed ones.")] = None,
    window: Annotated[int | None, _count("Tokens that a local layer attends to.")] = None,
    global_share: Annotated[
        str | None, _size("The share of layers with no window, such as 1/6.", "1/4")
    ] = None,
    kv_rank: Annotated[int | None, _count("Use latent attention of this rank.")] = None,
    family: Annotated[str | None, _size("llama or gpt2.", Sizing.family)] = None,
    vocab: Annotated[int | None, _count("Tokens in the vocabulary.", Sizing.vocab)] = None,
    tied: Annotated[bool | None, _size("Share the embedding with the unembedding.", None, "--tied")] = None,
    multiple: Annotated[int | None, _count("Round scheduled widths, and d_ff from a ratio, to this.")] = None,
    schedule: Annotated[str | None, _size(f"{', '.join(SCHEDULES)}.", Sizing.schedule)] = None,
    turn: Annotated[str | None, _size("The share of the depth where widths turn.", Sizing.turn)] = None,
    ratio: Annotated[str | None, _size("The narrowest width over --width.", Sizing.ratio)] = None,
    resize: Annotated[
        str | None, _size("carry coordinates past narrow layers, or pad.", Sizing.resize)
    ] = None,
    context: Annotated[int, count_option("Tokens attended to and cached.")] = 1024,
    batch: Annotated[int, count_option("Sequences in the KV cache.")] = 1,
    dtype: Annotated[
        str | None, typer.Option(help=f"Of the weights: {', '.join(DTYPE_BYTES)}.", show_default="bfloat16")
    ] = None,
    kv_dtype: Annotated[str | None, typer.Option(help="Of the KV cache.", show_default="--dtype")] = None,
    runtime: RuntimeName = None,
    quant: Quant = None,
    hardware: HardwareName = None,
    devices: Devices = None,
    pipeline: Annotated[int | None, _count("Pipeline stages among the devices.", "the fewest")] = None,
    price: Price = None,
    tokens: Annotated[
        int | None, _count("Of the real training run, for its GPU-hours.", "20 per parameter")
    ] = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Explain shapes side by side: their size, predicted speed, and what published work says."""
    given = locals()  # each flag that builds a shape has the name of a field of Sizing
    flags = {name: value for name, value in given.items() if name in _SIZING_FIELDS and value is not None}
    sizing = _sizing(flags, context)
    if not sources and sizing is None:
        raise BadInput("name a shape, as in `nas shape gpt2`, or give --depth and --width")

    settings: dict[str, Any] = {"context": context, "batch": batch, "kv_dtype": kv_dtype}
    explained: Callable[..., Explanation] = partial(
        explain, dtype="bfloat16" if dtype is None else dtype, **settings
    )
    cluster: dict[str, Any] = {"devices": devices, "pipeline": pipeline, "price": price}
    model = None
    if hardware is not None:
        model = nas.load_cost_model(
            hardware, runtime=runtime, dtype=dtype, quant=quant, **settings, **cluster
        )
        explained = model.runtime.explain
    elif unused := [name for name, value in (cluster | {"tokens": tokens}).items() if value is not None]:
        raise BadInput(f"--{unused[0]} needs --hardware; `nas hardware` lists the names")
    elif runtime is not None:
        explained = nas.load_runtime(runtime, dtype=dtype, quant=quant, **settings).explain
    elif quant is not None:
        raise BadInput("--quant needs --runtime; `nas runtimes` lists the quantisations of each")
    named = []
    for source in sources or ():
        loaded = _load(source, db, server)
        with about(source) if runtime or hardware else nullcontext():
            result = explained(loaded.shape)
        notes = (*(Note("left_out", text, "the config") for text in loaded.notes), *result.notes)
        named.append((source, replace(result, notes=notes)))
    if sizing is not None:
        name = f"{sizing.depth} x {sizing.width} {sizing.schedule}"
        named.append((name, explained(sizing.shape(), uniform=sizing.uniform())))
    served = [model.predict(result.shape, tokens) if model else None for _, result in named]
    rows = list(zip(named, served, strict=True))

    if format is Format.json:
        objects = [
            {"name": name, **result.to_dict(), **({"serving": found.to_dict()} if found else {})}
            for (name, result), found in rows
        ]
        print_json(objects if len(objects) > 1 else objects[0])
    elif format is Format.csv:
        print_csv([_record(*row) | (found.to_row() if found else {}) for row, found in rows])
    else:
        _print_tables(named, [prediction_cells(found) if found else {} for found in served])
        if model is not None:
            where = f"{model.serving.devices} x {model.hardware.name}"
            print(f"Predictions are for {where}, with 90% intervals. {model.note}")
        _print_notes(named)


def _sizing(flags: dict[str, Any], context: int) -> Sizing | None:
    if not flags:
        return None
    for name in flags.keys() & {"ff_ratio", "turn", "ratio", "global_share"}:
        flags[name] = parse_ratio(flags[name], f"--{name.replace('_', '-')}")
    if missing := [f"--{name}" for name in ("depth", "width") if name not in flags]:
        given = next(iter(flags)).replace("_", "-")
        raise BadInput(f"--{given} describes a new shape, which needs {' and '.join(missing)} too")
    sizing = Sizing(**flags, positions=check_size("context", context))
    if "global_share" in flags and "window" not in flags:
        raise BadInput("--global-share does nothing without --window")
    unused = {"uniform": ("turn", "ratio", "resize"), "growing": ("turn",), "narrowing": ("turn",)}
    for name in unused.get(sizing.schedule, ()):
        if name in flags:
            raise BadInput(f"--{name} does nothing on a {sizing.schedule} shape; try --schedule hourglass")
    return sizing


def _load(source: str, db: str | None, server: str | None) -> ImportedShape:
    trial = re.fullmatch(r"(.+):([0-9]{1,18})", source)
    if trial is None or os.path.lexists(source):
        return import_shape(source)
    return ImportedShape(nas.load(trial[1], db=db, server=server).shape(int(trial[2])))


def _record(name: str, result: Explanation) -> dict[str, Any]:
    data, change = result.to_dict(), result.against_uniform
    scalars = ("flops_per_token", "kv_values_per_token", "kv_bytes", "weight_bytes", "aspect_ratio", "stock")
    return {
        "name": name,
        "id": result.shape.id,
        "depth": result.shape.depth,
        "d_model": result.shape.d_model,
        "widths": " ".join(map(str, result.shape.widths)),
        **{f"params_{part}": count for part, count in (data["params"] | data["params_by_part"]).items()},
        **{key: data[key] for key in scalars},
        **result.conditions,
        **{
            f"{key}_against_uniform": change and getattr(change, key)
            for key in ("params", "flops", "kv_cache")
        },
        "state_bytes": result.state_bytes,
    }


def _column(result: Explanation) -> dict[str, str]:
    """A shape's cells by row. Rows that are empty for every shape are not printed."""
    model, params, change = result.shape, result.shape.params, result.against_uniform

    attending = [layer for layer in model.layers if layer.attention.cache_layout]
    routed = [layer for layer in model.layers if layer.experts > 1]
    local = [layer for layer in attending if layer.window]
    mixers = Counter(layer.mixer for layer in model.layers if layer.mixer not in (None, "none"))

    def span(key: str, layers: Sequence[Layer] = model.layers) -> str:
        return size_range(getattr(layer, key) for layer in layers)

    def among(layers: Sequence[Layer]) -> str:
        return f" in {len(layers)} layers" if 0 < len(layers) < model.depth else ""

    experts = f"{span('active_experts', routed)} of {span('experts', routed)}{among(routed)}"
    kv_heads = "latent" if span("kv_rank") else span("kv_heads", attending)
    return {
        "Family": model.model_type or model.family,
        "Layers": str(model.depth),
        "Mixers": ", ".join(f"{count} {mixer}".replace("gated_", "") for mixer, count in mixers.items()),
        "d_model": str(model.d_model),
        "Widths": _picture(model.widths),
        "d_ff": span("d_ff"),
        "Heads / KV heads": f"{span('heads', attending)} / {kv_heads}",
        "Head size": span("head_dim", attending),
        "Latent rank": span("kv_rank") and f"{span('kv_rank')} + {span('rope_dim')} for RoPE",
        "Experts": experts if routed else "",
        "Shared d_ff": span("shared_d_ff"),
        "Window": span("window") + among(local),
        "Vocabulary": f"{model.vocab:,}, tied" if model.tied else f"{model.vocab:,}",
        "Aspect ratio": f"{model.aspect_ratio:,.1f}",
        "Model class": model.stock_type or "custom code",
        "Parameters": f"{params.total:,}",
        "  embedding": f"{params.embedding:,}",
        "  attention": f"{params.attention:,}",
        "  feed-forward": f"{params.feed_forward:,}",
        "  norms": f"{params.norms:,}",
        "Non-embedding": f"{params.non_embedding:,}",
        "Active": f"{params.active:,}",
        "FLOPs per token": format_count(result.flops_per_token),
        "KV values per token": f"{model.kv_values_per_token:,}",
        "KV cache": format_quantity(result.kv_bytes, "bytes"),
        "Fixed state": format_quantity(result.state_bytes, "bytes") if result.state_bytes else "",
        "Weights": format_quantity(result.weight_bytes, "bytes"),
        "Parameters vs uniform": f"{change.params:+.1%}" if change else "",
        "FLOPs vs uniform": f"{change.flops:+.1%}" if change else "",
        "KV cache vs uniform": f"{change.kv_cache:+.1%}" if change else "",
    }


def _picture(widths: Sequence[int]) -> str:
    """One bar per layer, or in a deep model for evenly spaced layers."""
    bars = "▁▂▃▄▅▆▇█" if console().encoding.startswith("utf") else "_.-=+*%#"
    count = min(len(widths), _PICTURE_LENGTH if len(set(widths)) > 1 else 12)
    shown = (widths[round(index * (len(widths) - 1) / max(count - 1, 1))] for index in range(count))
    return "".join(bars[(len(bars) * width - 1) // max(widths)] for width in shown)


def _print_tables(named: _Named, served: Sequence[dict[str, str]]) -> None:
    columns = [
        {"": name} | _column(result) | more for (name, result), more in zip(named, served, strict=True)
    ]
    rows = [row for row in columns[0] if row and any(column[row] for column in columns)]
    for group in _fitting(columns, console().width - max(map(len, rows))):
        header, *cells = ([row, *(column[row] for column in group)] for row in ("", *rows))
        print_table(header, cells, right=range(1, len(header)))
        print()
    given = named[0][1].conditions
    weights, runtime = given.get("quant") or given["dtype"], given.get("runtime")
    print(
        f"At context {given['context']:,} and batch {given['batch']:,}, with {weights} weights and a "
        f"{given['kv_dtype']} cache{f', in {runtime}' if runtime else ''}."
    )


def _fitting(columns: Sequence[dict[str, str]], room: int) -> Iterator[list[dict[str, str]]]:
    """Groups of columns that fit side by side, so that no exact count is cut short."""
    group: list[dict[str, str]] = []
    used = 0
    for column in columns:
        needed = 3 + max(map(len, column.values()))
        if group and used + needed > room:
            yield group
            group, used = [], 0
        group.append(column)
        used += needed
    yield group


def _print_notes(named: _Named) -> None:
    out = console()
    for name, result in named:
        out.print(f"\n{name}", style="bold")
        if len(set(result.shape.widths)) > 1:
            print("Widths:", *result.shape.widths)
        for note in result.notes:
            print(
                textwrap.fill(f"- {note.text} ({note.source})", min(out.width, 110), subsequent_indent="  ")
            )
