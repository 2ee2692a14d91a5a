"""The model card: what the folder holds, how to load it, and what was measured."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from nas.arguments import checked
from nas.pareto.gap import PERCENT, GapFigures, describe_gap, further_names
from nas.shape import Shape
from nas.units import format_quantity

# An underscore inside a word is no markup, and names such as kv_cache read better without a backslash.
_MARKUP = re.compile(r"[\\`*\[\]<>|#&~$]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARK = re.compile(r"^(\d+(?=[.)] )|(?=[-+](?!\d)))")


@checked
@dataclass(frozen=True)
class Row:
    """One measurement. `low` and `high` bound its 90% interval, if it has noise."""

    name: str
    value: float
    unit: str = ""
    source: str = "measured"
    low: float | None = None
    high: float | None = None
    conditions: Mapping[str, object] = field(default_factory=dict)


@checked
@dataclass(frozen=True)
class Section:
    """A part of the card: a table, whose first row is its header, and then a list of remarks."""

    title: str
    remarks: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()


@checked
@dataclass(frozen=True)
class Card:
    """The model card's title, measurements, notes and sections. All of it is plain text, never markup."""

    title: str
    measurements: Sequence[Row] = ()
    notes: Sequence[str] = ()
    sections: Sequence[Section] = ()


def render(
    card: Card, shape: Shape, facts: Sequence[str], has_weights: bool, usage: str | None = None
) -> str:
    """README.md, with `facts` about the folder's own files ahead of the card's notes.

    `usage` shows how to load a model that is not for transformers.
    """
    params, library = shape.params, "" if usage else "library_name: transformers\n"
    sections = [
        f"---\n{library}pipeline_tag: text-generation\ntags: [aspect-nas]\n---",
        f"# {_text(card.title)}",
        f"A {shape.depth}-layer language model of the {shape.model_type or shape.family} family, with "
        f"{params.total:,} parameters ({params.non_embedding:,} non-embedding, {params.active:,} active), "
        f"an embedding width of {shape.d_model} and a vocabulary of {shape.vocab:,}.",
        _list([*facts, *card.notes]),
        *(part for section in card.sections for part in _section(section)),
        "## Loading",
        usage or _loading(shape, has_weights),
        "## Layers",
        _layers(shape),
    ]
    if card.measurements:
        header = ("Metric", "Value", "90% interval", "Source", "Conditions")
        gaps = _gaps(card.measurements)
        # A gap's further values are given in its sentences.
        rows = [row for row in card.measurements if row.name not in further_names(gaps)]
        sections += ["## Measurements"]
        sections += [_text(f"{name}: {describe_gap(gap)}") for name, gap in gaps.items() if not gap.exact]
        sections += [_table(header, [_cells(row) for row in rows])]
    return "\n\n".join(filter(None, sections)) + "\n"


def _section(section: Section) -> list[str]:
    table = _table(section.table[0], section.table[1:]) if section.table else ""
    return [f"## {_text(section.title)}", table, _list(section.remarks)] if table or section.remarks else []


def _list(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _gaps(rows: Sequence[Row]) -> dict[str, GapFigures]:
    values, gaps = {row.name: row.value for row in rows}, {}
    for row in rows:
        prior, *more = map(values.get, further_names([row.name]))
        predicted = row.unit == PERCENT and row.source == "predicted"
        if predicted and prior is not None and row.low is not None and row.high is not None:
            gaps[row.name] = GapFigures(row.value, row.low, row.high, prior, *more)
    return gaps


def _loading(shape: Shape, has_weights: bool) -> str:
    trust = "" if shape.stock else ", trust_remote_code=True"
    if has_weights:
        names, load = "AutoModelForCausalLM", f"model = AutoModelForCausalLM.from_pretrained(folder{trust})"
    else:
        names = "AutoConfig, AutoModelForCausalLM"
        load = (
            f"config = AutoConfig.from_pretrained(folder{trust})\n"
            f"model = AutoModelForCausalLM.from_config(config{trust})"
        )
    return f'```python\nfrom transformers import {names}\n\nfolder = "."\n{load}\n```'


def _layers(shape: Shape) -> str:
    rows, first = [], 1
    for layer, run in groupby(shape.layers):
        last = first + len(list(run)) - 1
        span = first if first == last else f"{first} to {last}"
        experts = f"{layer.active_experts} of {layer.experts}" if layer.experts > 1 else ""
        experts += f", and shared ones of d_ff {layer.shared_d_ff}" if layer.shared_d_ff else ""
        cached = f"a latent of rank {layer.kv_rank}" if layer.kv_rank else layer.kv_heads
        sizes = (layer.width, layer.d_ff, layer.heads, cached, layer.head_dim)
        rows.append((span, *sizes, experts, layer.window or ""))
        first = last + 1
    return _table(("Layer", "Width", "d_ff", "Heads", "KV heads", "Head size", "Experts", "Window"), rows)


def _cells(row: Row) -> tuple[str, ...]:
    bounds = () if row.low is None or row.high is None else (row.low, row.high)
    return (
        row.name,
        format_quantity(row.value, row.unit),
        " to ".join(format_quantity(bound, row.unit) for bound in bounds),
        row.source,
        ", ".join(f"{key} = {value}" for key, value in row.conditions.items()),
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(_text, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _text(value: object) -> str:
    line = _MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))
    return _LIST_MARK.sub(r"\1\\", line)
