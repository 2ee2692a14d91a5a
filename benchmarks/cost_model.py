"""The cost model against published timings that its fit left out, beside a plain roofline.

    pip download --no-deps aiconfigurator-core==0.12.0 && python -m zipfile -e aiconfigurator_core*.whl wheel
    python benchmarks/cost_model.py SERVING_FOLDER wheel [--write]

With --write, it then fits all of the timings, and writes nas/hardware/fitted.json.
"""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from operator import attrgetter
from pathlib import Path
from statistics import geometric_mean, stdev

import numpy as np
import operator_tables
from scipy.optimize import brentq
from serving_timings import Timing, fit_runtimes, read_timings

from nas.hardware.constants import BORROWED, FILE, Fitted
from nas.hardware.devices import Hardware

# A GPU that is left out takes all those with the same chip along.
CHIPS = [("a100-40gb", "a100-80gb"), ("h100", "h200", "gh200"), ("a10",), ("t4",), ("mi300x",)]
LEVELS = ("models", "kernels", "data sheet")
LEAST_ERROR = 0.04
# StarCoder, GPT-NeoX and CodeGen2. Their first token is up to a decoding step later after a short prompt than
# after a long one, as if the client had waited for a second token.
HELD_BACK_WIDTH = 6144

Case = tuple[Timing, Fitted, Hardware]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def sizes(ratios: np.ndarray) -> str:
    return "{:.1%}, {:.1%}".format(*np.quantile(np.abs(ratios - 1), [0.5, 0.9]))


def left_out(
    timings: Sequence[Timing],
    base: Fitted,
    tested: Sequence[Timing],
    device: Callable = lambda same: same,
    by: str = "layers",
) -> list[Case]:
    """Each tested timing, with a fit to those of `timings` that differ from it in the attribute `by`."""
    cases, key = [], attrgetter(by)
    for runtime, left in dict.fromkeys((timing.serving.runtime, key(timing)) for timing in tested):
        known = [timing for timing in timings if timing.serving.runtime == runtime and key(timing) != left]
        fitted = fit_runtimes(known, base)
        own = (timing for timing in tested if (timing.serving.runtime, key(timing)) == (runtime, left))
        cases += [(timing, fitted, device(timing.hardware)) for timing in own]
    return cases


def data_sheet(hardware: Hardware) -> Hardware:
    return replace(hardware, name="unknown", like=None)


def cross_validate(timings: list[Timing], base: Fitted, kernels: dict) -> dict[str, list[Case]]:
    """By what is known of the device."""
    cases = {
        "models": left_out(timings, base, timings),
        "kernels": [],
        "data sheet": [],
    }
    for chip in CHIPS:
        tested = [timing for timing in timings if timing.hardware.name in chip]
        others = [timing for timing in timings if timing.hardware.name not in chip]
        if any(name in kernels for name in chip):
            cases["kernels"] += left_out(others, base, tested)
        gpu, factors = operator_tables.mean_gpu(
            {name: own for name, own in kernels.items() if name not in chip}
        )
        cases["data sheet"] += left_out(others, replace(base, gpu=gpu, kernels=factors), tested, data_sheet)
    return cases


def evaluate(cases: Sequence[Case], errors: dict[str, float], level: str) -> np.ndarray:
    """Rows of each prediction and its ends, over the published time. All have the error of this level."""
    errors = errors | dict.fromkeys(LEVELS, errors[level])
    return np.array(
        [
            timing.predicted(replace(fitted, errors=errors), device) / timing.ms
            for timing, fitted, device in cases
        ]
    )


def coverage(ratios: np.ndarray) -> float:
    return float(np.mean((ratios[:, 1] <= 1) & (ratios[:, 2] >= 1)))


def error_for(cases: Sequence[Case], errors: dict[str, float], name: str, level: str) -> float:
    """The least value of one of the errors at which 90% of the intervals hold."""

    def excess(error: float) -> float:
        return coverage(evaluate(cases, errors | {name: error}, level)) - 0.9

    return LEAST_ERROR if excess(LEAST_ERROR) >= 0 else brentq(excess, LEAST_ERROR, 2, xtol=0.003)


def select(
    cases: Sequence[Case], platform: str, prefill: bool = False, table: str | None = None
) -> list[Case]:
    return [
        case
        for case in cases
        if case[0].hardware.platform == platform
        and (case[0].kind == "prefill") == prefill
        and table in (None, case[0].table)
    ]


def fit_errors(cases: dict[str, list[Case]], base: Fitted) -> dict[str, float]:
    errors = dict.fromkeys([*LEVELS, "prefill"], LEAST_ERROR)
    for level in LEVELS:  # knowing less of a device never makes an interval narrower
        errors[level] = max(*errors.values(), error_for(select(cases[level], "cuda"), errors, level, level))
    # Few GPUs can be left out. Whatever they show, a data sheet also leaves the kernels' efficiency open.
    efficiency = stdev(math.log(factors["bandwidth"]) for factors in base.kernels.values())
    errors["data sheet"] = max(errors["data sheet"], math.hypot(errors["kernels"], efficiency))
    errors["prefill"] = error_for(select(cases["models"], "cuda", prefill=True), errors, "prefill", "models")
    for pair in dict.fromkeys(
        case[0].pair for case in cases["models"] if case[0].hardware.platform != "cuda"
    ):
        own = [case for case in cases["models"] if case[0].pair == pair and case[0].kind != "prefill"]
        errors[pair] = max(errors["models"], error_for(own, errors, pair, "models"))
    return errors


def report(cases: dict[str, list[Case]], errors: dict[str, float]) -> None:
    row("Known of the device", "Timings", "Count", "Cost model", "Roofline", "Intervals hold", "Half-width")
    groups = {
        "NVIDIA, decoding": ("cuda",),
        "  whole requests in vLLM and TensorRT-LLM": ("cuda", False, "argonne"),
        "  one token in TGIS": ("cuda", False, "ibm_llmpilot"),
        "NVIDIA, prefill in TGIS": ("cuda", True),
        "MI300X, whole requests in vLLM": ("rocm",),
        "Rockchip, decoding": ("rknn",),
        "Rockchip, prefill": ("rknn", True),
    }
    for level in LEVELS:
        for title, group in groups.items():
            if chosen := select(cases[level], *group):
                report_group(chosen, errors, level, title)


def report_group(cases: Sequence[Case], errors: dict[str, float], level: str, title: str) -> None:
    ratios = evaluate(cases, errors, level)
    roofline = np.array([timing.roofline() / timing.ms for timing, *_ in cases])
    width = np.median(np.sqrt(ratios[:, 2] / ratios[:, 1])) - 1
    row(
        level,
        title,
        len(cases),
        sizes(ratios[:, 0]),
        sizes(roofline),
        f"{coverage(ratios):.0%}",
        f"{width:.0%}",
    )


def report_variants(timings: Sequence[Timing], base: Fitted, errors: dict[str, float]) -> None:
    nvidia = [timing for timing in timings if timing.hardware.platform == "cuda"]
    alone = left_out(nvidia, base, nvidia, by="shape")
    report_group(select(alone, "cuda"), errors, "models", "NVIDIA, decoding; relatives stay in the fit")
    report_group(select(alone, "cuda", table="argonne"), errors, "models", "  whole requests")
    sound = [
        timing
        for timing in nvidia
        if timing.table == "ibm_llmpilot" and timing.shape.d_model != HELD_BACK_WIDTH
    ]
    cases = select(left_out(sound, base, sound), "cuda", prefill=True)
    report_group(
        cases, errors, "models", "NVIDIA, prefill; without the three models that are slower on short prompts"
    )


def shipped(fitted: Fitted, errors: dict[str, float]) -> dict:
    """TGIS only tests the model: it is not a runtime that users can name."""
    runtimes = {name: own for name, own in fitted.runtimes.items() if "tgis" not in name}
    for name, lenders in BORROWED.items():
        tables = [runtimes[f"gpu/{lender}"] for lender in lenders]
        means = {key: [table[key] for table in tables] for key in tables[0]}
        runtimes[f"gpu/{name}"] = {key: min(both) and geometric_mean(both) for key, both in means.items()}
    pairs = {name: own for name, own in fitted.pairs.items() if "tgis" not in name}
    text = json.dumps(asdict(replace(fitted, runtimes=runtimes, pairs=pairs, errors=errors)))
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.3g}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("serving", type=Path)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    root, kernels = arguments.wheel / "aiconfigurator_core/systems/data", {}
    for device in operator_tables.FOLDERS:
        kernels[device], errors = operator_tables.fit_device(root, device)
        row(device, *(f"{kind}: {sizes(np.exp(own))}" for kind, own in errors.items()))
    quants = {quant: operator_tables.fit_quant(root, quant, kernels) for quant in operator_tables.QUANTS}
    gpu, factors = operator_tables.mean_gpu(kernels)
    base = Fitted(gpu, factors, {}, {}, quants, dict.fromkeys([*LEVELS, "prefill"], LEAST_ERROR))

    timings = read_timings(arguments.serving)
    cases = cross_validate(timings, base, kernels)
    errors = fit_errors(cases, base)
    report(cases, errors)
    report_variants(timings, base, errors)
    if arguments.write:
        FILE.write_text(json.dumps(shipped(fit_runtimes(timings, base), errors), indent=1) + "\n")


if __name__ == "__main__":
    main()
