"""Commands that start, watch or stop measurements."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import nas
from nas.cli.dry_run import print_forecast
from nas.cli.options import Db, Format, FormatOption, Name, Plugins, Server, pairs
from nas.cli.queries import print_state
from nas.cli.tables import print_front

SpecFile = Annotated[
    Path | None, typer.Argument(metavar="[SPEC]", help="A TOML, YAML or JSON file. Every key has a default.")
]


Detach = Annotated[
    bool, typer.Option("--detach", help="Print the name at once; `nas wait` gives the result.")
]


def search(
    spec: SpecFile = None,
    name: Annotated[str | None, typer.Option(help="Generated if left out.")] = None,
    budget: Annotated[str | None, typer.Option(metavar="200k", help="The cap on parameters.")] = None,
    data: Annotated[Path | None, typer.Option(help="A text file or a folder.")] = None,
    trials: Annotated[int | None, typer.Option(help="How many shapes to try.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the space, memory and time, and stop.")
    ] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Reuse no stored measurement.")] = False,
    detach: Detach = False,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Run a search, and print its Pareto front."""
    if dry_run:
        print_forecast(
            nas.dry_run(spec, budget=budget, data=data, trials=trials, db=db, server=server), format
        )
    else:
        started = nas.search(
            spec,
            name=name,
            budget=budget,
            data=data,
            trials=trials,
            fresh=fresh,
            detach=detach,
            db=db,
            server=server,
        )
        (print_state if detach else _print_result)(started, format)


def resume(
    name: Name,
    trials: Annotated[int | None, typer.Option(help="Extend the search to this many in all.")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Take the measurements that failed again.")] = False,
    detach: Detach = False,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Go on with a search that was interrupted, or extend it."""
    resumed = nas.resume(name, trials=trials, retry=retry, detach=detach, db=db, server=server)
    (print_state if detach else _print_result)(resumed, format)


def wait(
    name: Name,
    timeout: Annotated[str | None, typer.Option(metavar="30m", help="Then exit with status 4.")] = None,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Wait for a search that runs elsewhere, and print its Pareto front."""
    _print_result(nas.load(name, db=db, server=server).wait(timeout), format)


def cancel(name: Name, db: Db = None, server: Server = None, format: FormatOption = Format.table) -> None:
    """Stop a search, wherever it runs. Finished trials are kept."""
    print_state(nas.load(name, db=db, server=server).cancel(), format)


def evaluate(
    name: Name,
    objective: Annotated[
        list[str], typer.Option(metavar="X", help="Such as flops or latency@laptop. Repeatable.")
    ],
    plugin: Plugins = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An option of the objective.")
    ] = None,
    serving: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A setting of its profile.")
    ] = None,
    all_trials: Annotated[
        bool, typer.Option("--all", help="Not only the front, even if that means training.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop values from another version or device.")
    ] = False,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Add a measurement to a stored search, and print the front with it included."""
    search = nas.load(name, db=db, server=server)
    front = search.evaluate(
        objective,
        plugins=plugin or (),
        options=pairs("--option", option or (), "hops=3"),
        serving=pairs("--serving", serving or (), "batch=32"),
        all_trials=all_trials,
        replace=replace,
    )
    print_front(front, [search], format)


def time_shapes(
    to: Annotated[Path, typer.Option(metavar="FILE", help="The JSON file to write.")],
    spec: SpecFile = None,
    profile: Annotated[
        str | None, typer.Option(help="Use this profile's settings, not those of [serving].")
    ] = None,
    shapes: Annotated[int, typer.Option(help="How many shapes to draw.")] = 100,
) -> None:
    """Time a sample of a space on this device, for a search that runs elsewhere."""
    count = nas.time_shapes(spec, to, profile=profile, shapes=shapes)
    table = f"profile.{profile}" if profile else "serving"
    print(f'Timed {count} shapes. In the spec, set timings = "{to.name}" under [{table}].', file=sys.stderr)


def _print_result(search: "nas.Search", format: Format) -> None:
    try:
        print_front(search.front(), [search], format)
    except nas.NoMatch as error:
        counts = search.summary()["counts"]
        if counts["failed"] and not counts["complete"]:
            raise nas.NasError(str(error)) from None
        raise
