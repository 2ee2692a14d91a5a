"""Trials in a notebook: as an HTML table, and as a Plotly figure."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from nas.errors import BadInput, unknown
from nas.pareto.where import SHAPE_FACTS
from nas.results.layout import FrontTable, described, figure

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from nas.results.types import Trial, Trials

_MOST_LABELS = 25


def as_html(front: "Trials") -> str:
    notes = [f"Note: {note}" for note in front.notes]
    if not front:
        return _paragraph([*filter(None, [front.reason]), *notes])
    table = FrontTable(front)
    columns = table.columns

    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("right" if column.right else "left" for column in columns)
        styled = (
            f'<{tag} style="text-align: {side}; vertical-align: top">{_text(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(styled)}</tr>"

    body = "".join(row("td", cells) for cells in zip(*(column.cells for column in columns), strict=True))
    head = row("th", [column.title for column in columns])
    # The classes keep MathJax from reading a user's dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        f"{_paragraph([*table.legend, *notes])}{_paragraph(table.verdict)}</div>"
    )


def _paragraph(lines: Sequence[str]) -> str:
    return f"<p>{'<br>'.join(map(_text, lines))}</p>"


def _text(text: str) -> str:
    return escape(text).replace("\n", "<br>")


def plot(front: "Trials", x: str | None, y: str | None) -> "Figure":
    from plotly.graph_objects import Figure, Scatter

    names = [*(objective["name"] for objective in front.objectives), "depth"]
    y = y or names[0]
    x = x or next(name for name in [*names, "width"] if name != y)
    complete = [trial for trial in [*front, *filter(None, [front.baseline])] if trial.state == "complete"]
    if not complete:
        raise BadInput(f"there is no complete trial to plot. {' '.join(front.warnings[:1])}".strip())
    known = {name: estimate.unit for trial in complete for name, estimate in trial.metrics.items()}
    for name in (x, y):
        if name not in (*known, *SHAPE_FACTS):
            raise unknown("metric", name, {*known, *SHAPE_FACTS})
    drawn = [
        trial for trial in complete if all(name in trial.metrics or name in SHAPE_FACTS for name in (x, y))
    ]
    others = [trial for trial in drawn if not trial.baseline]
    baseline = [trial for trial in drawn if trial.baseline][:1]
    ring = {"size": 20, "line": {"width": 2}}
    groups: dict[str, tuple[list[Trial], dict[str, Any]]] = {
        "Not on the front": ([trial for trial in others if not trial.on_front], {"color": "#9aa4b2"}),
        "Front": ([trial for trial in others if trial.on_front], {"color": "#2563c9", "size": 10}),
        "Baseline": (baseline, {"color": "#c2570c", "symbol": "diamond", "size": 12}),
        "Recommended": (
            [trial for trial in drawn if trial == front.recommended][:1],
            {"color": "#0b7a55", "symbol": "circle-open", **ring},
        ),
    }
    traces = [
        Scatter(
            name=title,
            mode="markers+text" if title == "Front" and len(trials) <= _MOST_LABELS else "markers",
            text=[str(trial.id) for trial in trials],
            textposition="top right",
            marker=marker,
            hoverinfo="text",
            hovertext=[_hover(trial, names[:-1]) for trial in trials],
            **_along("x", x, trials, title != "Recommended"),
            **_along("y", y, trials, title != "Recommended"),
        )
        for title, (trials, marker) in groups.items()
        if trials
    ]
    titles = (escape(f"{name} ({known[name]})" if known.get(name) else name) for name in (x, y))
    layout = dict(zip(("xaxis_title", "yaxis_title"), titles, strict=True))
    return Figure(traces).update_layout(
        template="plotly_white", title=escape(front.search, quote=False), **layout
    )


def _along(axis: str, name: str, trials: Sequence["Trial"], with_bars: bool) -> dict[str, Any]:
    if name not in trials[0].metrics:
        return {axis: [SHAPE_FACTS[name](trial.shape) for trial in trials]}
    estimates = [trial.metrics[name] for trial in trials]
    bars = {
        "array": [0 if one.high is None else one.high - one.value for one in estimates],
        "arrayminus": [0 if one.low is None else one.value - one.low for one in estimates],
    }
    return {
        axis: [one.value for one in estimates],
        f"error_{axis}": bars | {"visible": with_bars, "width": 0, "thickness": 1},
    }


def _hover(trial: "Trial", names: Sequence[str]) -> str:
    lines = [f"Trial {trial.id}", described(trial), *(f"{name}: {figure(trial, name)}" for name in names)]
    return "<br>".join(escape(line, quote=False) for line in lines)
