"""Commands that start, watch or stop measurements."""

import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import nas
from nas.cli.options import (
    Db,
    Format,
    FormatOption,
    HardwareName,
    Name,
    Plugins,
    Quant,
    RuntimeName,
    Server,
    count_option,
    parse_pairs,
)
from nas.cli.output import print_csv, print_json, print_notes, print_table
from nas.cli.queries import print_state
from nas.cli.tables import print_front
from nas.shape.summary import summary
from nas.units import format_count, format_duration, format_quantity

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
    }
    if dry_run:
        _print_dry_run(nas.dry_run(spec, **overrides, db=db, server=server), format)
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
    print_front(front, [search], format)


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
        print_front(search.front(), [search], format)
    except nas.NoMatch as error:
        counts = search.summary()["counts"]
        if counts["failed"] and not counts["complete"]:
            raise nas.NasError(str(error)) from None
        raise


def _print_dry_run(estimate: dict[str, Any], format: Format) -> None:
    if format is Format.json:
        print_json(estimate)
        return
    space = estimate["space"]
    rows = [
        (
            "Space",
            f"{space['kind']}: {'' if space['all_counted'] else 'more than '}{space['shapes']:,} shapes",
        ),
        *((f"  {name}", knob) for name, knob in space["knobs"].items()),
        ("Baseline", _describe_shape(estimate["baseline"]) if estimate["baseline"] else "none"),
        *([("Its proxy", _describe_shape(estimate["proxy"]))] if estimate["proxy"] else []),
        *(("Sample", _describe_shape(shape)) for shape in estimate["samples"]),
        ("Trials", f"{estimate['trials']}, up to {estimate['workers']} at a time"),
        (
            "Rungs",
            ", ".join(f"{format_count(tokens)} tokens" for tokens in estimate["rungs"]) or "none",
        ),
        ("Memory", _describe_memory(estimate["memory"])),
    ]
    # A service of an earlier version sends no plan, cost, gap, corpus or notes.
    plan = estimate.get("plan")
    rows += _plan_rows(plan) if plan else _phase_rows(estimate["phases"])
    rows += _cost_rows(cost) if (cost := estimate.get("cost")) else []
    if (gap := estimate.get("detectable_gap")) is not None:
        beside = (
            f"; {estimate['prior_gap']:.2f}% with the prior alone"
            if estimate["rungs"]
            else ", from the prior alone"
        )
        rows.append(("Detectable gap", f"about {gap:.2f}% of the loss at full size (90%){beside}"))
    if estimate["not_estimated"]:
        rows.append(("Not estimated", f"the time for {', '.join(estimate['not_estimated'])}"))
    corpus, notes = estimate.get("corpus"), estimate.get("notes", ())
    if corpus:
        sizes = f"{corpus['train_tokens']:,} tokens to train on, {corpus['validation_tokens']:,} held out"
        rows.append(("Corpus", f"{sizes}; a vocabulary of {corpus['vocab']:,}"))
    if text := estimate.get("text"):
        needed, wanted, available = (format_count(text[key]) for key in ("needed", "wanted", "available"))
        more = f"; the compute could use {wanted}" if text["wanted"] > text["needed"] else ""
        rows.append(("Text", f"the longest run reads {needed} tokens, and the corpus has {available}{more}"))
    if format is Format.csv:
        rows += [("Note", note) for note in notes]
        print_csv([{"item": item.strip(), "value": value} for item, value in rows])
    else:
        print_table(["", ""], rows)
        print_notes(notes)


def _phase_rows(phases: dict[str, Any]) -> list[tuple[str, str]]:
    rows, total = [], sum(phase["tokens"] for phase in phases.values())
    for name, phase in phases.items() if total else ():
        time = f", about {format_duration(phase['seconds'])}" if phase["seconds"] else ""
        tokens = format_count(phase["tokens"])
        rows.append((name.title(), f"{phase['tokens'] / total:.0%}: about {tokens} tokens{time}"))
    return rows


def _plan_rows(plan: dict[str, Any]) -> list[tuple[str, str]]:
    from nas.engine.plan.proxy_plan import Step

    proxy, compute = plan["proxy"], plan["compute"]
    batch = f"automatic: a context of {proxy['context']:,}, and {proxy['batch_tokens']:,} tokens per batch"
    if (scale := proxy.get("lr_scale", 1)) != 1:
        batch += f", at {scale:g} times the usual learning rates"
    if share := plan.get("muon_share"):
        batch += f"; Muon takes up to {share:.0%} of a step"
    return [
        ("Plan", batch),
        ("  every trial", str(Step(proxy["params"], [proxy["tokens"]]))),
        *(("  the best", str(Step(**step))) for step in plan["steps"]),
        ("Compute", f"{format_duration(compute)}, over all workers"),
        *(
            (f"  {purpose}", f"{seconds / compute:.0%}: about {format_duration(seconds)}")
            for purpose, seconds in plan["split"].items()
        ),
    ]


def _cost_rows(cost: dict[str, Any]) -> list[tuple[str, str]]:
    allowed = f", of the {format_duration(cost['allowed'])} allowed" if cost["allowed"] else ""
    wall = f"about {format_duration(cost['wall'])}"
    if "hardware" not in cost:
        return [
            ("Cost", f"about {format_duration(cost['seconds'])} of compute{allowed}"),
            ("Wall time", wall),
        ]
    hours = f"{float(format(cost['gpu_hours'], '.3g')):,g} GPU-hours"
    if not math.isclose(3600 * cost["gpu_hours"], cost["seconds"]):
        hours += f", which is {format_duration(cost['seconds'])} of the workers' time"
    steps = (
        f", with {cost['mode']} steps" if cost["mode"] else ", if your trainer is as fast as the built-in one"
    )
    return [
        ("Cost", f"about {hours}{allowed} (predicted{steps})"),
        ("Wall time", f"{wall} on {cost['gpus']:,} x {cost['hardware']}"),
    ]


def _describe_memory(memory: dict[str, Any]) -> str:
    host, job = (format_quantity(memory[key], "bytes") for key in ("host", "job"))
    if gpu := memory.get("gpu"):
        return f"a trial takes up to about {job} of a GPU's {format_quantity(gpu, 'bytes')}; the hosts {host}"
    return f"about {host}; one job's tensors take {job}"


def _describe_shape(data: dict[str, Any]) -> str:
    shape = nas.Shape.from_dict(data)
    return f"{summary(shape)}; {shape.params.total:,} parameters"
