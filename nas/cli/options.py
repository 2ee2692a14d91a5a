"""Arguments and options that several commands share."""

import tomllib
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from nas.errors import BadInput
from nas.units import parse_count


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


def _count(text: object) -> int:
    try:
        return parse_count(text)
    except BadInput as error:
        raise typer.BadParameter(str(error)) from None  # to which Typer adds the flag's name


def count_option(text: str, **more: Any) -> Any:
    """A flag for a whole number, which is written as in a spec: 32000, 32,000 or 32k."""
    return typer.Option(help=text, parser=_count, metavar="COUNT", **more)


Name = Annotated[str, typer.Argument(help="The search's name.", show_default=False)]
Db = Annotated[
    str | None,
    typer.Option("--db", metavar="URL_OR_PATH", help="The database; by default NAS_DB, or ./nas.db."),
]
Server = Annotated[
    str | None,
    typer.Option("--server", metavar="URL", help="A service, in place of a database; or NAS_SERVER."),
]
Joint = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="OTHER", help="Take the front over this search too. Repeatable."),
]
FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="How to print the result.")
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        "--where", metavar="EXPR", help="A condition such as 'latency<=5ms' or 'depth>=4'. Repeatable."
    ),
]
TrialId = Annotated[int | None, typer.Option(metavar="ID", help="By default, the recommended one.")]
Against = Annotated[int | None, typer.Option(metavar="ID", help="By default, the baseline.")]
RuntimeName = Annotated[
    str | None, typer.Option("--runtime", metavar="llama.cpp", help="What will serve it; see `nas runtimes`.")
]
Quant = Annotated[
    str | None, typer.Option("--quant", metavar="q4_k_m", help="The runtime's own name for a quantisation.")
]
HardwareName = Annotated[
    str | None,
    typer.Option(
        "--hardware", metavar="h100", help="Predict timings for a name of `nas hardware`, or a file."
    ),
]
Devices = Annotated[int | None, count_option("How many of that hardware serve one model.", show_default="1")]
Price = Annotated[str | None, typer.Option(metavar="2.5", help="Of one device for an hour, in any currency.")]
Plugins = Annotated[
    list[Path] | None, typer.Option("--plugin", metavar="FILE", help="A plug-in file. Repeatable.")
]


def parse_pairs(flag: str, texts: Iterable[str], example: str) -> dict[str, Any]:
    """KEY=VALUE arguments. A value is read as in TOML, and is text if that fails."""
    found = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if key in found:
            raise BadInput(f"{flag}: {key} is given twice; write it like {example}")
        if not (key and equals):
            raise BadInput(f"{flag}: cannot read {text!r}; write it like {example}")
        try:
            found[key] = tomllib.loads(f"value = {value}")["value"]
        except (ValueError, RecursionError):
            found[key] = value
    return found
