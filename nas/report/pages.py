"""The two HTML documents. Both are shells for the JavaScript modules in `static`, which draw everything."""

import base64
import html
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nas.errors import NasError
from nas.output import OutputKind
from nas.serialization import to_json

_STATIC = Path(__file__).with_name("static")
_PLOTLY = "plotly.min.js"
_RELATIVE_IMPORT = re.compile(r'(?<= from ")\./(?=[\w-]+\.js";$)', re.MULTILINE)
# What would end an inline script early, or keep it from ending.
_SCRIPT_MARKUP = re.compile(r"<(?=!--|/?script)", re.IGNORECASE)
REPORT_FILE = OutputKind("a report", r"(?s)<!doctype html>.*?<title>[^<]* · aspect-nas</title>".encode())


@cache
def assets() -> dict[str, Path]:
    """The files that the dashboard loads, by name. Plotly's script is the installed package's own."""
    plotly = find_spec("plotly")
    if plotly is None or plotly.origin is None:
        raise NasError("the dashboard and the report need plotly; install it with: pip install plotly")
    ours = {file.name: file for file in sorted(_STATIC.iterdir()) if file.suffix in (".js", ".css")}
    return ours | {_PLOTLY: Path(plotly.origin).parent / "package_data" / _PLOTLY}


def dashboard_html() -> str:
    """Its addresses are relative, so that it works behind a proxy's path prefix."""
    return _document(
        "aspect-nas",
        '<link rel="stylesheet" href="static/style.css">',
        f'<script defer src="static/{_PLOTLY}"></script>',
        '<script type="module" src="static/dashboard.js"></script>',
    )


def report_html(overview: Mapping[str, Any], flags: Sequence[str] = ()) -> str:
    """One search, with the dashboard's own modules inside the file. Its policy forbids any request.

    `flags` make the commands on the page find the search.
    """
    about = {"written": datetime.now(UTC).isoformat(timespec="seconds"), "flags": list(flags)}
    nonce = secrets.token_hex(16)
    policy = f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; img-src data: blob:"
    data = to_json({**overview, **about}).decode().replace("<", r"\u003c")
    plotly = _SCRIPT_MARKUP.sub(r"\\x3c", _read(_PLOTLY))
    modules = {name: _embedded(name) for name in assets() if name.endswith(".js") and name != _PLOTLY}
    return _document(
        f"{overview['summary']['name']} · aspect-nas",
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f"<style>{_read('style.css')}</style>",
        f'<script type="application/json" id="overview">{data}</script>',
        f'<script nonce="{nonce}">{plotly}</script>',
        f'<script nonce="{nonce}" type="importmap">{json.dumps({"imports": modules})}</script>',
        f'<script nonce="{nonce}" type="module">import "report.js";</script>',
    )


def _document(title: str, *head: str) -> str:
    lines = [
        "<!doctype html>",
        '<html lang="en">',
        "<head>",
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(title)}</title>",
        '<link rel="icon" href="data:,">',
        *head,
        "</head>",
        "<body><noscript>This page needs JavaScript.</noscript></body>",
        "</html>",
    ]
    return "\n".join(lines) + "\n"


def _read(name: str) -> str:
    return assets()[name].read_text(encoding="utf-8")


def _embedded(name: str) -> str:
    """A module as a data URL. Nothing is relative to one, so it imports the others by their mapped names."""
    source = _RELATIVE_IMPORT.sub("", _read(name))
    return "data:text/javascript;base64," + base64.b64encode(source.encode()).decode()
