"""Commands that list hardware, and check or calibrate this device, and how predictions are printed."""

import sys
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer

import nas
from nas.cli.options import Format, FormatOption, Plugins, Quant, count_option
from nas.cli.output import print_data, print_notes, print_table
from nas.errors import command_line
from nas.units import format_count, format_quantity

if TYPE_CHECKING:
    from nas import Figure, Prediction


def hardware(
    sources: Annotated[
        list[str] | None, typer.Argument(help="Names or hardware files; by default, all known ones.")
    ] = None,
    format: FormatOption = Format.table,
) -> None:
    """List the hardware that timings can be predicted for, and how well each is known."""
    from nas.hardware.constants import CREDIT  # which needs NumPy

    entries = nas.list_hardware(sources or ())
    if format is not Format.table:
        print_data(format, {"hardware": entries}, entries)
        return
    rows = [
        [
            entry["name"],
            format_quantity(entry["memory"], "bytes"),
            f"{entry['memory_bandwidth'] / 1e9:,.0f} GB/s",
            f"{entry['flops'] / 1e12:,.4g}",
            entry["runtime"],
            ": ".join(filter(None, [entry["status"], ", ".join(entry["timed"])])),
            f"{entry['margin']:.0%}",
            entry["title"],
        ]
        for entry in entries
    ]
    header = ["Name", "Memory", "Bandwidth", "TFLOP/s", "Usual runtime", "Known from", "Margin", ""]
    print_table(header, rows, right=[1, 2, 3, 6])
    print(f"\nThe margin is that of a 90% interval for a large dense model's decoding time.\n{CREDIT}")


def calibrate(
    runtime: Annotated[str, typer.Option(metavar="llama.cpp", help="What to time; see `nas runtimes`.")],
    to: Annotated[Path, typer.Option(metavar="FILE", help="The hardware file to write: .toml or .json.")],
    quant: Quant = None,
    baseline: Annotated[
        str, typer.Option(metavar="MODEL", help="The shapes have about its size, vocabulary and head size.")
    ] = "smollm2-135m",
    context: Annotated[int, count_option("The context to time at.")] = 1024,
    batch: Annotated[int, count_option("The batch to time at.")] = 1,
    threads: Annotated[int, count_option("The runtime's threads.")] = 1,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    dtype: Annotated[str | None, typer.Option(help="Of the weights.", show_default="the runtime's")] = None,
    kv_dtype: Annotated[str | None, typer.Option(help="Of the cache.", show_default="the runtime's")] = None,
    plugin: Plugins = None,
    format: FormatOption = Format.table,
) -> None:
    """Time a dozen shapes in a runtime on this device, and write its hardware file."""
    serving = {"quant": quant, "context": context, "batch": batch, "threads": threads, "device": device}
    serving |= {"dtype": dtype, "kv_dtype": kv_dtype}
    found = nas.calibrate(runtime, to, baseline=baseline, plugins=plugin or (), progress=True, **serving)
    timings, fitted = found["timings"], found["calibration"]
    if format is not Format.table:
        print_data(format, found, timings)
    else:
        rows = [
            [row["shape"], row["phase"], f"{row['ms']:.3g} ms", f"{row['error']:+.1%}"] for row in timings
        ]
        print_table(["Shape", "Phase", "Measured", "Error if left out"], rows, right=[2, 3])
        error = median(abs(row["error"]) for row in timings if row["phase"] == "decode")
        flags = "--hardware", str(to), "--context", str(context), "--batch", str(batch)
        print(
            f"\nWrote {to}, for {runtime} on {fitted['device']}. The median decoding error is {error:.1%}, "
            f"and the device's speed drifted by {fitted['drift']:.0%}.\n"
            f"To predict with it: {command_line('shape', baseline, *flags)}\n"
            "To screen a search's shapes before it times them here, name it in serving.calibration."
        )
    print_notes(found["warnings"], sys.stderr)


def doctor(format: FormatOption = Format.table) -> None:
    """Check this machine, its GPU above all. Exit with 0, 1 for a failure, or 4 if there is no GPU."""
    from nas.doctor.report import examine, print_report

    if format is not Format.csv:
        raise typer.Exit(print_report(format is Format.json, nas.list_runtimes()))
    report = examine()
    print_data(format, report, report["checks"])
    raise typer.Exit(report["status"])


def format_figure(figure: "Figure") -> str:
    """Such as `7.81 ms (6.9 to 8.83)`."""
    if figure.unit == "bytes":
        return format_quantity(figure.value, "bytes")
    value, low, high = (_number(number) for number in (figure.value, figure.low, figure.high))
    return f"{value}{' ms' if figure.unit == 'ms' else ''} ({low} to {high})"


def _number(value: float) -> str:
    return format_count(value) if value >= 1e5 else f"{float(f'{value:.3g}'):,g}"


def prediction_cells(prediction: "Prediction") -> dict[str, str]:
    """By row. A shape that does not fit has no times."""
    needed, served = prediction.devices_needed, prediction.fits
    split = prediction.conditions
    times = {
        "Time per token": prediction.latency,
        "Prefill": prediction.prefill,
        "Tokens a second": prediction.throughput,
        "Cost of 1M tokens": prediction.cost,
    }
    return {
        "Fits": "yes" if served else f"no, needs {needed} devices" if needed else "no",
        "Tensor x pipeline": "{tensor} x {pipeline}".format(**split) if split["devices"] > 1 else "",
        "Memory": format_figure(prediction.memory),
        "Largest batch": f"{prediction.largest_batch:,}",
        **{row: format_figure(figure) if figure and served else "" for row, figure in times.items()},
        "Training tokens": format_count(prediction.training_conditions["tokens"]),
        f"Hours of one {prediction.training_conditions['hardware']}": format_figure(prediction.training),
    }
