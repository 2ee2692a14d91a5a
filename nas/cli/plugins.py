"""Commands that list plug-ins."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

import nas
from nas.cli.options import Format, FormatOption, Plugins
from nas.cli.output import print_csv, print_json, print_table

Entry = dict[str, Any]


def objectives(plugin: Plugins = None, format: FormatOption = Format.table) -> None:
    """List the objectives, with their units and options."""

    def row(entry: Entry) -> list[str]:
        options = "\n".join(
            f"{key} = {json.dumps(value, default=str)}" for key, value in entry.get("options", {}).items()
        )
        return [
            entry["name"],
            entry.get("unit", ""),
            entry.get("goal", ""),
            entry.get("needs", ""),
            options,
            entry["summary"],
        ]

    _print(
        "objectives",
        nas.list_objectives(plugin or ()),
        ["Name", "Unit", "Goal", "Needs", "Options", ""],
        row,
        format,
    )


def spaces(
    budget: Annotated[str, typer.Option(help="The budget to show default knobs for.")] = "100k",
    plugin: Plugins = None,
    format: FormatOption = Format.table,
) -> None:
    """List the search spaces, with their knobs."""

    def row(entry: Entry) -> list[str]:
        keys = [
            *(f"{name}: {knob}" for name, knob in entry.get("knobs", {}).items()),
            *entry.get("options", ()),
        ]
        return [entry["name"], "\n".join(keys), entry["summary"]]

    _print("spaces", nas.list_spaces(budget, plugin or ()), ["Name", "Knobs and options", ""], row, format)


def _print(
    kind: str, entries: list[Entry], header: Sequence[str], row: Callable[[Entry], list[str]], format: Format
) -> None:
    if format is Format.json:
        print_json({kind: entries})
    elif format is Format.csv:
        print_csv(entries)
    else:
        print_table(header, map(row, entries))
