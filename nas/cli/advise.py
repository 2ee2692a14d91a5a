"""`nas advise`: the predicted front, the recommended shape, and the spec that tests them."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nas
from nas.cli.hardware import format_figure, prediction_cells
from nas.cli.options import (
    Devices,
    Format,
    FormatOption,
    HardwareName,
    Price,
    Quant,
    RuntimeName,
    Where,
    count_option,
)
from nas.cli.output import print_csv, print_json, print_notes, print_table
from nas.errors import command_line
from nas.output import OutputKind
from nas.pareto.gap import format_gap, format_tokens_needed
from nas.shape.summary import size_range
from nas.units import DTYPE_BYTES, format_count, format_quantity

if TYPE_CHECKING:
    from nas import Advice, Shape, Suggestion

_MOST_ROWS = 12


def _knob(text: str) -> Any:
    return typer.Option(help=text, show_default="the baseline's, or that of the prior's runs")


def _searched(text: str) -> Any:
    return typer.Option(help=text, show_default="searched, given a baseline or hardware")


def advise(
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="COUNT", help="The cap on parameters, such as 1B.", show_default="the baseline's"
        ),
    ] = None,
    where: Where = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A preset or a config.json to compare with.")
    ] = None,
    law: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `nas fit`.", show_default="the published runs")
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(metavar="COUNT", help="Of training.", show_default="20 per parameter"),
    ] = None,
    tolerance: Annotated[str, typer.Option(help="How far below the budget a shape may be.")] = "10%",
    vocab: Annotated[str | None, _knob("Tokens in the vocabulary.")] = None,
    tied: Annotated[
        bool | None,
        typer.Option(
            "--tied/--untied",
            help="Share the embedding with the unembedding.",
            show_default="as the baseline, or untied",
        ),
    ] = None,
    head_dim: Annotated[str | None, _knob("Head size.")] = None,
    kv_ratio: Annotated[str | None, _searched("Query heads per KV head.")] = None,
    ff_ratio: Annotated[str | None, _searched("d_ff over width, such as 3.5 or 8/3.")] = None,
    experts: Annotated[str | None, _searched("Routed experts in every layer; 1 is dense.")] = None,
    count: Annotated[
        str, typer.Option(help="What the budget caps: total, non_embedding or active.")
    ] = "total",
    context: Annotated[str, typer.Option(metavar="COUNT", help="Tokens attended to and cached.")] = "1024",
    batch: Annotated[int, count_option("Sequences in the KV cache.")] = 1,
    kv_dtype: Annotated[
        str | None, typer.Option(help=f"{', '.join(DTYPE_BYTES)}.", show_default="the runtime's, or bfloat16")
    ] = None,
    hardware: HardwareName = None,
    runtime: RuntimeName = None,
    quant: Quant = None,
    devices: Devices = None,
    price: Price = None,
    to: Annotated[Path | None, typer.Option(metavar="SPEC.toml", help="Save the spec as a new file.")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Predict the front of loss, latency and KV cache, and recommend a shape. Nothing is trained."""
    arguments = {name: value for name, value in locals().items() if name not in ("to", "format")}
    advice = nas.advise(**arguments)
    if to is not None:
        OutputKind("a spec").write(to, advice.spec)
    if format is Format.json:
        print_json(advice.to_dict())
    elif format is Format.csv:
        print_csv([suggestion.to_row() for suggestion in advice.rows])
        print_notes(advice.warnings, sys.stderr)
    else:
        _print_advice(advice)
        command = command_line("search", str(to or "SPEC.toml"))
        print(f"\nTo test this on your own text: {command}", end="")
        print("" if to else f", with this spec (--to saves it).\n\n{advice.spec.rstrip()}")


def _print_advice(advice: "Advice") -> None:
    given, count, rows = advice.conditions, len(advice.front), _shown(advice)
    counted = "" if given["count"] == "total" else f"{given['count'].replace('_', '-')} "
    print(
        f"Predicted front for {format_count(given['budget'])} {counted}parameters and "
        f"{format_count(given['tokens'])} tokens: {count} {'shapes' if count > 1 else 'shape'}\n"
    )
    table = [_cells(row, advice) for row in [*rows, *advice.known]]
    titles = [title for title in table[0] if any(cells[title] for cells in table)]
    figures = [index for index, title in enumerate(titles) if "\n" in title or title == "d_ff"]
    print_table(titles, ([cells[title] for title in titles] for cells in table), right=figures)
    print()
    if advice.known:
        print("The named rows are known models' shapes, as if they were trained like the others.")
    if len(rows) < len(advice.rows):
        print(f"{len(advice.rows) - len(rows)} more shapes lie between these; JSON and CSV have them all.")
    fixed = (
        f"{name} {json.dumps(round(value, 3) if name == 'ff_ratio' else value)}"
        for name, value in advice.fixed.items()
    )
    ranges = (
        f"{name} {format_count(least)} to {format_count(most)}"
        for name, (least, most) in advice.prior["range"].items()
    )
    stack = "For latency, add --hardware."
    if "hardware" in given:
        weights = given.get("quant", given["dtype"])
        stack = "Times are on {devices} x {hardware} in {runtime}, with {} weights.".format(weights, **given)
    print(
        f"loss_gap is the loss in % above that of {given['baseline'] or 'the best shape'}, trained alike. "
        "Brackets hold 90% intervals.\n"
        f"Costs are at context {given['context']:,} and batch {given['batch']:,}, with a {given['kv_dtype']} "
        f"cache. {stack}\n"
        f"Held fixed: {', '.join(fixed)}.\n"
        f"The runs behind the loss cover {', '.join(ranges)}."
    )
    if advice.prior["credit"]:
        print(advice.prior["credit"])
    print_notes(advice.warnings)
    _print_recommendation(advice)


def _shown(advice: "Advice") -> list["Suggestion"]:
    """The recommended row, the baseline and the ends, with others that thin out away from the first."""
    rows = advice.rows
    marked = [index for index, row in enumerate(rows) if row.baseline or row is advice.recommended]
    if len(rows) <= _MOST_ROWS + len(marked):
        return rows
    turn, before = marked[0], min(marked[0], _MOST_ROWS // 2)
    sides = (-turn, before), (len(rows) - 1 - turn, _MOST_ROWS - before)
    steps = (round(span * (step / count) ** 1.5) for span, count in sides for step in range(1, count + 1))
    return [rows[index] for index in sorted({*marked, *(turn + step for step in steps)})]


def _cells(row: "Suggestion", advice: "Advice") -> dict[str, str]:
    shape, served = row.shape, row.serving
    gap = format_gap(row.gap.value, row.gap.low, row.gap.high)
    tokens = format_tokens_needed(row.gap.value, row.extra_tokens)
    if row.baseline or (advice.baseline is None and row is advice.front[0]):
        gap, tokens = "baseline" if row.baseline else "best", ""
    remarks = {
        "recommended": row is advice.recommended,
        row.name or "for comparison": row not in advice.front,
        "does not fit": served and not served.fits,
    }
    return {
        "Layers x width": f"{shape.depth} x {shape.d_model}",
        "d_ff": _sizes(shape, "d_ff") if served else "",
        "Heads / KV": f"{_sizes(shape, 'heads')} / {_cached_heads(shape)}" if served else "",
        "Experts": _experts(shape),
        "params\nexact": format_count(shape.params.total),
        "loss_gap\npredicted": gap,
        "To close the gap": tokens,
        "latency\npredicted": format_figure(served.latency) if served and served.fits else "",
        "Cost of 1M tokens\npredicted": format_figure(served.cost)
        if served and served.fits and served.cost
        else "",
        "kv_cache\nexact": format_quantity(row.kv_cache, "bytes"),
        "flops\nexact": "" if served else format_count(row.flops),
        "Nearest preset": "" if advice.baseline or served else row.nearest.partition(" ")[0],
        "Notes": ", ".join(remark for remark, applies in remarks.items() if applies),
    }


def _sizes(shape: "Shape", name: str) -> str:
    """Those of its routed layers, if it has any."""
    routed = [layer for layer in shape.layers if layer.experts > 1]
    return size_range(getattr(layer, name) for layer in routed or shape.layers)


def _cached_heads(shape: "Shape") -> str:
    return "latent" if shape.layers[0].kv_rank else _sizes(shape, "kv_heads")


def _experts(shape: "Shape") -> str:
    experts = _sizes(shape, "experts")
    return "" if experts == "1" else f"{_sizes(shape, 'active_experts')} of {experts}"


def _print_recommendation(advice: "Advice") -> None:
    if (chosen := advice.recommended) is None:
        return
    shape = chosen.shape
    sizes = [
        f"{shape.depth} x {shape.d_model}",
        f"d_ff {_sizes(shape, 'd_ff')}",
        f"{_sizes(shape, 'heads')} heads",
    ]
    sizes += ["latent attention" if shape.layers[0].kv_rank else f"{_cached_heads(shape)} KV heads"]
    sizes += [_experts(shape) and f"{_experts(shape)} experts"]
    name = "the baseline" if chosen.baseline else ", ".join(filter(None, sizes))
    title = "Best within the limits" if advice.baseline and chosen.gap.value > 0 else "Recommended"
    print(f"\n{title}: {name}.\n{advice.reason}")
    compared = {title: None if chosen.baseline else chosen, "Baseline": advice.baseline}
    columns = {head: prediction_cells(row.serving) for head, row in compared.items() if row and row.serving}
    if columns:
        titles = [
            title for title in next(iter(columns.values())) if any(cells[title] for cells in columns.values())
        ]
        print()
        rows = ([title, *(cells[title] for cells in columns.values())] for title in titles)
        print_table(["Predicted", *columns], rows, right=range(1, len(columns) + 1))
    if advice.unsettled:
        print(
            f"\nOnly a search can settle {' and '.join(advice.unsettled)}. No published runs cover that, so "
            "loss_gap counts no cost for it, and has a wider interval."
        )
        if advice.baseline and "kv_ratio" not in advice.fixed:
            ratio = advice.baseline.shape.layers[-1].attention.kv_ratio
            print(f"To keep the baseline's heads per KV head, add --kv-ratio {ratio}.")
