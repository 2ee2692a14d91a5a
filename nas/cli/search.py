"""Commands that start, watch or stop measurements."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import nas
from nas.cli.dry_run import print_dry_run
from nas.cli.options import (
    Db,
    Devices,
    Format,
    FormatOption,
    HardwareName,
    Name,
    Plugins,
    Price,
    Quant,
    RuntimeName,
    Server,
    count_option,
    parse_pairs,
)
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
    data: Annotated[Path | None, typer.Option(help="A file, a folder or a quoted pattern.")] = None,
    trials: Annotated[int | None, count_option("How many shapes to try.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model to improve on: a preset, or a config.json.")
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(metavar="600B", help="The length of the real run, to predict the loss at full size."),
    ] = None,
    compute: Annotated[
        str | None, typer.Option(metavar="2h", help="The workers' time to spend, added up.")
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="LIMIT", help='Such as "loss_gap<=0%". Repeatable.')
    ] = None,
    context: Annotated[int | None, count_option("The context that the model is served at.")] = None,
    batch: Annotated[int | None, count_option("The batch that the model is served at.")] = None,
    runtime: RuntimeName = None,
    quant: Quant = None,
    hardware: HardwareName = None,
    devices: Devices = None,
    price: Price = None,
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
    overrides: dict[str, Any] = {
        "budget": budget,
        "data": data,
        "trials": trials,
        "baseline": baseline,
        "tokens": tokens,
        "compute": compute,
        "where": where,
        "context": context,
        "batch": batch,
        "runtime": runtime,
        "quant": quant,
        "hardware": hardware,
        "devices": devices,
        "price": price,
    }
    if dry_run:
        print_dry_run(nas.dry_run(spec, **overrides, db=db, server=server), format)
    else:
        started = nas.search(spec, name=name, **overrides, fresh=fresh, detach=detach, db=db, server=server)
        _print_result(started, format, detach)


def resume(
    name: Name,
    trials: Annotated[int | None, count_option("Extend the search to this many in all.")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Take the measurements that failed again.")] = False,
    detach: Detach = False,
    db: Db = None,
    server: Server = None,
    format: FormatOption = Format.table,
) -> None:
    """Go on with a search that was interrupted, or extend it."""
    resumed = nas.resume(name, trials=trials, retry=retry, detach=detach, db=db, server=server)
    _print_result(resumed, format, detach)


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
        options=parse_pairs("--option", option or (), "hops=3"),
        serving=parse_pairs("--serving", serving or (), "batch=32"),
        all_trials=all_trials,
        replace=replace,
    )
    print_front(front, search, format)


def time_shapes(
    to: Annotated[Path, typer.Option(metavar="FILE", help="The JSON file to write.")],
    spec: SpecFile = None,
    profile: Annotated[
        str | None, typer.Option(help="Use this profile's settings, not those of [serving].")
    ] = None,
    shapes: Annotated[int, count_option("How many shapes to draw.")] = 100,
) -> None:
    """Time a sample of a space on this device, for a search that runs elsewhere."""
    count = nas.time_shapes(spec, to, profile=profile, shapes=shapes)
    table = f"profile.{profile}" if profile else "serving"
    print(f'Timed {count} shapes. In the spec, set timings = "{to.name}" under [{table}].', file=sys.stderr)


def _print_result(search: "nas.Search", format: Format, detached: bool = False) -> None:
    if detached:
        print_state(search, format)
        return
    try:
        print_front(search.front(), search, format)
    except nas.NoMatch as error:
        counts = search.summary()["counts"]
        if counts["failed"] and not counts["complete"]:
            raise nas.NasError(str(error)) from None
        raise
