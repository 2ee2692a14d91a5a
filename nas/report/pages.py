from collections.abc import Mapping
from pathlib import Path
from typing import Any


def assets() -> dict[str, Path]:
    raise NotImplementedError


def dashboard_html() -> str:
    raise NotImplementedError


def report_html(overview: Mapping[str, Any]) -> str:
    raise NotImplementedError
