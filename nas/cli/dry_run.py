"""A dry run, laid out for a person to read."""

from typing import Any

import nas
from nas.cli.options import Format
from nas.cli.output import print_csv, print_json, print_table
from nas.shape.summary import summary
from nas.units import format_count, format_quantity


def print_forecast(forecast: dict[str, Any], format: Format) -> None:
    if format is Format.json:
        print_json(forecast)
        return
    space, memory = forecast["space"], forecast["memory"]
    rows = [
        (
            "Space",
            f"{space['kind']}: {'' if space['all_counted'] else 'more than '}{space['shapes']:,} shapes",
        ),
        *((f"  {name}", knob) for name, knob in space["knobs"].items()),
        ("Baseline", _shape(forecast["baseline"]) if forecast["baseline"] else "none"),
        *([("Its proxy", _shape(forecast["proxy"]))] if forecast["proxy"] else []),
        *(("Sample", _shape(each)) for each in forecast["samples"]),
        ("Trials", f"{forecast['trials']}, up to {forecast['workers']} at a time"),
        (
            "Rungs",
            ", ".join(f"{format_count(each)} tokens" for each in forecast["rungs"]) or "none",
        ),
        (
            "Memory",
            f"about {format_quantity(memory['host'], 'bytes')}; one job's tensors take "
            f"{format_quantity(memory['job'], 'bytes')}",
        ),
    ]
    total = sum(phase["tokens"] for phase in forecast["phases"].values())
    for name, phase in forecast["phases"].items() if total else ():
        time = f", about {phase['seconds'] / 60:.1f} minutes" if phase["seconds"] else ""
        rows.append(
            (
                name.title(),
                f"{phase['tokens'] / total:.0%}: about {format_count(phase['tokens'])} tokens{time}",
            )
        )
    if forecast["not_estimated"]:
        rows.append(("Not estimated", f"the time for {', '.join(forecast['not_estimated'])}"))
    if format is Format.csv:
        print_csv([{"item": item.strip(), "value": value} for item, value in rows])
    else:
        print_table(["", ""], rows)


def _shape(data: dict[str, Any]) -> str:
    shape = nas.Shape.from_dict(data)
    return f"{summary(shape)}; {shape.params.total:,} parameters"
