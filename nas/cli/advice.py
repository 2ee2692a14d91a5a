"""`nas advise`: a first answer, from a scaling law."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nas
from nas.cli.options import Format, FormatOption, Where
from nas.cli.output import print_csv, print_json, print_table
from nas.cli.tables import print_notes
from nas.errors import BadInput
from nas.units import DTYPE_BYTES, format_count, format_quantity

if TYPE_CHECKING:
    from nas import Advice


def _knob(text: str) -> Any:
    return typer.Option(help=text, show_default="that of the law's runs")


def advise(
    budget: Annotated[str, typer.Option(metavar="COUNT", help="The cap on total parameters, such as 1B.")],
    where: Where = None,
    law: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `nas fit`.", show_default="that of Gemstones")
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            metavar="COUNT", help="Of training.", show_default="20 a parameter, within the law's range"
        ),
    ] = None,
    tolerance: Annotated[str, typer.Option(help="How far below the budget a shape may be.")] = "10%",
    vocab: Annotated[str | None, _knob("Tokens in the vocabulary.")] = None,
    tied: Annotated[bool, typer.Option("--tied", help="Share the embedding with the unembedding.")] = False,
    head_dim: Annotated[int | None, _knob("Head size.")] = None,
    kv_ratio: Annotated[int | None, _knob("Query heads to a KV head.")] = None,
    ff_ratio: Annotated[float | None, _knob("d_ff over width.")] = None,
    context: Annotated[str, typer.Option(metavar="COUNT", help="Tokens attended to and cached.")] = "1024",
    batch: Annotated[int, typer.Option(help="Sequences in the KV cache.")] = 1,
    kv_dtype: Annotated[str, typer.Option(help=f"{', '.join(DTYPE_BYTES)}.")] = "bfloat16",
    to: Annotated[Path | None, typer.Option(metavar="SPEC.toml", help="Save the spec as a new file.")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Suggest depths and widths for a budget from a scaling law, without training."""
    advice = nas.advise(
        budget,
        where,
        law=law,
        tokens=tokens,
        tolerance=tolerance,
        vocab=vocab,
        tied=tied,
        head_dim=head_dim,
        kv_ratio=kv_ratio,
        ff_ratio=ff_ratio,
        context=context,
        batch=batch,
        kv_dtype=kv_dtype,
    )
    if to is not None:
        _save_spec(advice.spec, to)
    if format is Format.json:
        print_json(advice.to_dict())
    elif format is Format.csv:
        print_csv([each.to_row() for each in advice.front])
        print_notes(advice.warnings, sys.stderr)
    else:
        _print_advice(advice)
        print(f"\nTo measure these on your text and device: nas search {to or 'SPEC.toml'}", end="")
        print("" if to else f", with this spec (--to saves it).\n\n{advice.spec.rstrip()}")


def _save_spec(spec: str, to: Path) -> None:
    try:
        with to.open("x", encoding="utf-8") as file:
            file.write(spec)
    except FileExistsError:
        raise BadInput(f"{to} exists, and may hold your edits; remove it, or name another file") from None
    except OSError as error:
        raise BadInput(f"cannot write {to}: {error.strerror or error}") from None


def _print_advice(advice: "Advice") -> None:
    given, law, count = advice.conditions, advice.law, len(advice.front)
    print(
        f"Predicted front for {format_count(given['budget'])} parameters and {format_count(given['tokens'])} "
        f"tokens: {count} shape{'s' * (count > 1)}\n"
    )
    rows = (
        [
            f"{each.shape.depth} x {each.shape.d_model}",
            format_count(each.shape.params.total),
            f"{each.change:+.2%} ({each.low:+.2%} to {each.high:+.2%})" if index else "best",
            format_quantity(each.kv_cache, "bytes"),
            format_count(each.flops),
            each.nearest,
        ]
        for index, each in enumerate(advice.front)
    )
    header = ["Layers x width", "params\nexact", "loss\npredicted", "kv_cache\nexact", "flops\nexact"]
    print_table([*header, "Nearest known model"], rows, right=range(1, 5))
    fixed = (f"{name} {json.dumps(value)}" for name, value in advice.fixed.items())
    print(
        "\nLoss is against the best shape, with a 90% interval. Its level depends on text and tokenizer.\n"
        f"Costs are at context {given['context']:,} and batch {given['batch']:,}, with a {given['kv_dtype']} "
        "cache. Latency is not predicted; it grows with depth.\n"
        f"Held fixed, since the law cannot rank them: {', '.join(fixed)}.\n"
        f"The law covers {', '.join(f'{name} {law.domain.range(name)}' for name in law.domain.spans)}."
    )
    if law.credit:
        print(law.credit)
    print_notes(advice.warnings)
