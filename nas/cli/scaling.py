"""Commands that fit scaling laws, predict from them, and advise on shapes."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import nas
from nas.cli.options import Db, Format, FormatOption, Server, Where, count_option, parse_pairs
from nas.cli.output import print_csv, print_data, print_json, print_notes, print_table
from nas.errors import BadInput, NotFound, command_line
from nas.output import OutputKind
from nas.pareto.gap import format_gap, format_tokens_needed
from nas.units import DTYPE_BYTES, format_count, format_quantity

if TYPE_CHECKING:
    from nas import Advice, Search, Suggestion

_MOST_WARNINGS = 10
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")

Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="NAME=TITLE", help="Which column to read, as in depth=numl. Repeatable."
    ),
]


def _file(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


def fit(
    runs: Annotated[
        list[str],
        _file(
            "RUNS.csv | NAME...",
            "A CSV or JSON Lines file with depth, width, params, tokens and loss, or stored searches.",
        ),
    ],
    to: Annotated[Path | None, typer.Option(metavar="LAW.json", help="Where to save the law.")] = None,
    column: Columns = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Fit a law of loss in depth, width, parameters and tokens to your past runs."""
    columns = _columns(column)
    if not any(map(_is_file, runs)):
        law = nas.fit([_search(name, db, server) for name in runs], to, columns=columns)
    elif len(runs) > 1:
        raise BadInput("give one file, or the names of searches; files may be joined, headers and all")
    else:
        law = nas.fit(runs[0], to, columns=columns)
    if format is not Format.table:
        print_data(format, law.summary(), [law.summary()])
    else:
        print(f"{law.formula}\n")
        rows = (
            [name, law.domain.range(name), "yes" if name in law.ranks else "no"] for name in law.domain.spans
        )
        print_table(["Variable", "Range of the runs", "Ranked"], rows)
        print(
            f"\nFrom {law.rows:,} rows of {law.models:,} models. Mean error on one left out: {law.error:.2%}."
        )
    print_notes(law.notes, sys.stderr)
    print(f"Saved to {to}." if to else "To keep the law, add --to LAW.json.", file=sys.stderr)


def _columns(pairs: list[str] | None) -> dict[str, str]:
    return parse_pairs("--column", pairs or [], "depth=numl")


def _is_file(name: str) -> bool:
    """The name of a search has no slash, and at most 100 characters."""
    return "/" in name or len(name) > 100 or name.lower().endswith(_TABLE_SUFFIXES) or Path(name).is_file()


def _search(name: str, db: str | None, server: str | None) -> "Search":
    try:
        return nas.load(name, db=db, server=server)
    except NotFound as error:
        raise NotFound(f"{name} is not a file, and {error}") from None


def predict(
    law: Annotated[Path, _file("LAW.json", "From `nas fit`.")],
    rows: Annotated[
        Path, _file("ROWS.csv", "A CSV or JSON Lines file with depth, width, params and tokens.")
    ],
    column: Columns = None,
    format: FormatOption = Format.table,
) -> None:
    """Predict the loss of models from a fitted law, with 90% intervals."""
    from nas.scaling.law import predict_rows  # slow to import
    from nas.scaling.runs import load_rows

    fitted = nas.Law.load(law)
    table = load_rows(rows, need_loss=False, columns=_columns(column))
    found = predict_rows(fitted, table)
    if format is not Format.table:
        print_data(format, found, (row | {"warnings": "; ".join(row["warnings"])} for row in found))
    else:
        _print_predictions(found)
        print("\nThese losses hold for the text, tokenizer and recipe of the law's runs.")
    warnings = [f"Row {number}: {text}." for number, row in enumerate(found, 1) for text in row["warnings"]]
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [f"{len(warnings) - _MOST_WARNINGS:,} more; JSON and CSV list them all."]
    print_notes(table.notes, sys.stderr)
    if ignored := [name for name in fitted.domain.spans if name not in fitted.ranks]:
        print_notes([f"The law does not rank {', '.join(ignored)}: its runs could not tell."], sys.stderr)
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)


def _print_predictions(found: list[dict[str, Any]]) -> None:
    known = {"depth", "width", "params", "tokens", "observed", "loss", "low", "high", "source", "warnings"}
    label = [key for key, value in found[0].items() if key not in known and not isinstance(value, dict)][:1]
    header = ["Row", *label, "Layers x width", "Params", "Tokens", "Predicted loss", "90% interval"]
    if any("observed" in row for row in found):
        header.append("Observed")
    rows = []
    for number, row in enumerate(found, 1):
        cells = [f"{number} !" if row["warnings"] else number, *(row[key] for key in label)]
        cells += [
            f"{row['depth']} x {row['width']:g}",
            format_count(row["params"]),
            format_count(row["tokens"]),
        ]
        cells += [f"{row['loss']:.4f}", f"{row['low']:.4f} to {row['high']:.4f}"]
        if "observed" in row:
            cells.append(f"{row['observed']:.4f}")
        rows.append(cells)
    print_table(header, rows, right=range(2 + len(label), len(header)))


def _knob(text: str) -> Any:
    return typer.Option(help=text, show_default="the baseline's, or that of the prior's runs")


def advise(
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="COUNT", help="The cap on total parameters, such as 1B.", show_default="the baseline's"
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
        typer.Option(
            metavar="COUNT", help="Of training.", show_default="20 a parameter, within the prior's range"
        ),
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
    kv_ratio: Annotated[str | None, _knob("Query heads to a KV head.")] = None,
    ff_ratio: Annotated[str | None, _knob("d_ff over width, such as 3.5 or 8/3.")] = None,
    context: Annotated[str, typer.Option(metavar="COUNT", help="Tokens attended to and cached.")] = "1024",
    batch: Annotated[int, count_option("Sequences in the KV cache.")] = 1,
    kv_dtype: Annotated[str, typer.Option(help=f"{', '.join(DTYPE_BYTES)}.")] = "bfloat16",
    to: Annotated[Path | None, typer.Option(metavar="SPEC.toml", help="Save the spec as a new file.")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Suggest depths and widths for a budget or a baseline from published runs, without training."""
    advice = nas.advise(
        budget,
        where,
        baseline=baseline,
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
        OutputKind("a spec").write(to, advice.spec)
    if format is Format.json:
        print_json(advice.to_dict())
    elif format is Format.csv:
        print_csv([suggestion.to_row() for suggestion in advice.rows])
        print_notes(advice.warnings, sys.stderr)
    else:
        _print_advice(advice)
        command = command_line("search", str(to or "SPEC.toml"))
        print(f"\nTo measure these on your text and device: {command}", end="")
        print("" if to else f", with this spec (--to saves it).\n\n{advice.spec.rstrip()}")


def _print_advice(advice: "Advice") -> None:
    given, count = advice.conditions, len(advice.front)
    print(
        f"Predicted front for {format_count(given['budget'])} parameters and {format_count(given['tokens'])} "
        f"tokens: {count} {'shapes' if count > 1 else 'shape'}\n"
    )
    header = ["Layers x width", "params\nexact", "loss_gap\npredicted", "To close the gap"]
    header += ["kv_cache\nexact", "flops\nexact", "" if advice.baseline else "Nearest preset"]
    print_table(header, (_advice_row(row, advice) for row in advice.rows), right=[1, 2, 4, 5])
    knobs = {**advice.fixed, "ff_ratio": round(advice.fixed["ff_ratio"], 3)}
    fixed = (f"{name} {json.dumps(value)}" for name, value in knobs.items())
    ranges = (
        f"{name} {format_count(least)} to {format_count(most)}"
        for name, (least, most) in advice.prior["range"].items()
    )
    print(
        f"\nloss_gap is the loss in % above that of {given['baseline'] or 'the best shape'}, trained alike, "
        "with a 90% interval.\n"
        f"Costs are at context {given['context']:,} and batch {given['batch']:,}, with a {given['kv_dtype']} "
        "cache. Latency is not predicted; it grows with depth.\n"
        f"Held fixed: {', '.join(fixed)}.\n"
        f"The runs behind the prediction cover {', '.join(ranges)}."
    )
    if advice.prior["credit"]:
        print(advice.prior["credit"])
    print_notes(advice.warnings)


def _advice_row(row: "Suggestion", advice: "Advice") -> list[str]:
    gap = [
        format_gap(row.gap.value, row.gap.low, row.gap.high),
        format_tokens_needed(row.gap.value, row.extra_tokens),
    ]
    if row.baseline:
        gap = ["baseline", ""]
    elif advice.baseline is None and row is advice.front[0]:
        gap = ["best", ""]
    remark = row.nearest.partition(" ")[0]
    if advice.baseline is not None:
        remark = "" if row in advice.front else "for comparison"
    sizes = [f"{row.shape.depth} x {row.shape.d_model}", format_count(row.shape.params.total)]
    return [*sizes, *gap, format_quantity(row.kv_cache, "bytes"), format_count(row.flops), remark]
