"""Savings at equal loss, as tables, JSON or CSV."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nas.cli.options import Format
from nas.cli.output import print_csv, print_json, print_notes, print_table
from nas.metric_names import MetricName
from nas.pareto.gap import format_gap
from nas.units import format_count, format_quantity

if TYPE_CHECKING:
    from nas import Search
    from nas.scaling.savings import FullSizeSavings, Saving, Savings

_FULL_SIZE_UNITS = {"flops": "FLOPs", "kv_cache": "bytes", "params": ""}


def print_savings(found: "Savings", search: "Search", format: Format) -> None:
    full_size = found.full_size
    warnings = [*(full_size.warnings if full_size else ()), *found.warnings]
    rows = [{"metric": cost, "loss": found.loss} | saving._asdict() for cost, saving in found.costs.items()]
    if format is Format.json:
        answer = {"search": search.name, "loss": found.loss, "savings": rows, "warnings": warnings}
        print_json(answer | {"full_size": full_size and _as_json(full_size)})
        return
    if format is Format.csv:
        print_csv([row | _full_size_columns(full_size, str(row["metric"])) for row in rows])
    else:
        if full_size is not None:
            _print_full_size(full_size)
        if found.loss is not None:
            metrics = search.summary()["metrics"].values()
            units = {MetricName.parse(metric["name"]).objective: metric["unit"] for metric in metrics}
            blank = "\n" if full_size else ""
            print(f"{blank}At a loss of {found.loss:.4g}, at the ladder's sizes (predicted):\n")
            _print_costs(found.costs, units)
    print_notes(warnings, sys.stderr)


def _as_json(found: "FullSizeSavings") -> dict[str, Any]:
    ends = ("value", "low", "high")
    return {
        "tokens": found.tokens,
        "source": "predicted",
        "gap": dict(zip(ends, found.gap, strict=True)),
        "factor": dict(zip(ends, found.factor, strict=True)),
        "savings": [{"metric": cost} | saving._asdict() for cost, saving in found.costs.items()],
    }


def _full_size_columns(found: "FullSizeSavings | None", cost: str) -> dict[str, float]:
    if found is None or cost not in found.costs:
        return {}
    return {f"full_size_{key}": value for key, value in found.costs[cost]._asdict().items()}


def _print_full_size(found: "FullSizeSavings") -> None:
    factor, least, most = found.factor
    print(
        f"At full size, after {format_count(found.tokens)} tokens, the trial's loss differs by "
        f"{format_gap(*found.gap)}.\nIt is equal with {factor:.2f} times the non-embedding parameters "
        f"({least:.2f} to {most:.2f}), and then (predicted):\n"
    )
    _print_costs(found.costs, _FULL_SIZE_UNITS)


def _print_costs(costs: Mapping[str, "Saving"], units: Mapping[str, str]) -> None:
    rows = [
        [
            name,
            *(format_quantity(cost, units[name]) for cost in (saving.cost, saving.reference_cost)),
            f"{saving.share:.1%}",
            f"{saving.low:.1%} to {saving.high:.1%}",
        ]
        for name, saving in costs.items()
    ]
    print_table(["Cost", "Trial", "Against", "Saved", "90% interval"], rows, right=[1, 2, 3])
