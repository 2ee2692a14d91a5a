"""Commands that list plug-ins."""

import json
from typing import Annotated

import typer

import nas
from nas.cli.options import Format, FormatOption, Plugins
from nas.cli.output import print_data, print_notes, print_table


def objectives(plugin: Plugins = None, format: FormatOption = Format.table) -> None:
    """List the objectives, with their units and options."""
    entries = nas.list_objectives(plugin or ())
    if format is not Format.table:
        print_data(format, {"objectives": entries}, entries)
        return
    rows = []
    for entry in entries:
        facts = [entry.get(key) for key in ("name", "unit", "goal", "needs")]
        options = [
            f"{key} = {json.dumps(value, default=str)}" for key, value in entry.get("options", {}).items()
        ]
        rows.append([*facts, "\n".join(options), entry["summary"]])
    print_table(["Name", "Unit", "Goal", "Needs", "Options", ""], rows)


def spaces(
    budget: Annotated[str, typer.Option(help="The budget to show default knobs for.")] = "100k",
    plugin: Plugins = None,
    format: FormatOption = Format.table,
) -> None:
    """List the search spaces, with their knobs."""
    entries = nas.list_spaces(budget, plugin or ())
    if format is not Format.table:
        print_data(format, {"spaces": entries}, entries)
        return
    rows = []
    for entry in entries:
        knobs = [f"{name}: {knob}" for name, knob in entry.get("knobs", {}).items()]
        rows.append([entry["name"], "\n".join([*knobs, *entry.get("options", ())]), entry["summary"]])
    print_table(["Name", "Knobs and options", ""], rows)


def runtimes(plugin: Plugins = None, format: FormatOption = Format.table) -> None:
    """List the serving runtimes, with their quantisations and what is installed."""
    entries = nas.list_runtimes(plugin or ())
    if format is not Format.table:
        print_data(format, {"runtimes": entries}, entries)
        return
    rows = [
        [entry["name"], entry["version"] or "no", " ".join(entry.get("quants", ())), entry["summary"]]
        for entry in entries
    ]
    print_table(["Name", "Installed", "Quantisations", ""], rows)
    print_notes([f"{entry['name']}: {note}" for entry in entries for note in entry["notes"]])
