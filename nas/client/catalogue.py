"""The objectives and spaces that a spec can name."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nas.errors import BadInput
from nas.plugins import Budget
from nas.plugins.knobs import as_knob
from nas.plugins.registry import Kind, Registry
from nas.settings import PathLike
from nas.units import parse_count


def _entries(kind: Kind, plugins: Sequence[PathLike]) -> list[tuple[dict[str, Any], Any]]:
    registry = Registry.of(plugins, Path.cwd())
    entries: list[tuple[dict[str, Any], Any]] = []
    for name in registry.names(kind):
        try:
            found = registry.find(kind, name)
            entries.append(({"name": name, "origin": found.origin}, found.plugin))
        except BadInput as error:  # one broken package must not hide the rest
            entries.append(({"name": name, "origin": None, "summary": str(error)}, None))
    return entries


def _summary(documented: object) -> str:
    return " ".join((documented.__doc__ or "").strip().split("\n\n")[0].split())


def list_objectives(plugins: Sequence[PathLike] = ()) -> list[dict[str, Any]]:
    """Each objective's unit, goal, needs, options and further metrics."""
    fields = ("unit", "goal", "needs", "expensive", "fidelity", "noisy", "version")
    return [
        entry
        if each is None
        else entry
        | {name: getattr(each, name) for name in fields}
        | {
            "options": dict(each.options or {}),
            "metrics": dict(each.metrics),
            "summary": _summary(each.function),
        }
        for entry, each in _entries("objective", plugins)
    ]


def list_spaces(budget: int | str = "100k", plugins: Sequence[PathLike] = ()) -> list[dict[str, Any]]:
    """Each space's options, and its default knobs at this budget if it needs no option."""
    if (params := parse_count(budget)) < 1:
        raise BadInput(f"the budget must be above zero, not {budget}")
    listed = []
    for entry, space in _entries("space", plugins):
        if space is not None:
            options = inspect.signature(space).parameters
            ready = all(each.default is not each.empty for each in options.values())
            knobs = (
                {name: as_knob(each) for name, each in space().knobs(Budget(params)).items()} if ready else {}
            )
            described = {
                name: "follows from the rest" if each.optional else str(each) for name, each in knobs.items()
            }
            entry |= {"knobs": described, "options": list(options), "summary": _summary(space)}
        listed.append(entry)
    return listed
