"""Published timings of whole models, and the cost model's runtimes fitted to them."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nas import CostModel, Layer, Roofline, Serving, Shape
from nas.hardware.constants import CPU, Fitted
from nas.hardware.devices import Hardware, known_hardware
from nas.hardware.fitting import fit_factors, scaled
from nas.hardware.operations import Work
from nas.runtimes.stock import RKLLM, SGLang

TABLES = ("argonne", "ibm_llmpilot", "rockchip")
RUNTIMES = ("vllm", "tensorrt-llm", "tgis", "rkllm")
# The log spread of each factor that a runtime has on the kernels' constants. Two have none. The one published
# mixture of experts is at times faster than its weights can be read, so its tokens were routed alike.
# And the attention kernels of 2024 gained less from fewer KV heads than those in the operator tables do.
RUNTIME_SPREADS = {"launch": 0.3, "bandwidth": 0.04, "flops": 0.15, "link_launch": 0.7, "link_bandwidth": 0.5}
RUNTIME_SPREADS |= {
    "attention_launch": 0.3,
    "attention_bandwidth": 0.4,
    "step": 0.7,
    "layer": 0.7,
    "hop": 1.2,
}
RUNTIME_SPREADS |= {"sequence": 1.2, "logit": 1.2, "request": 1.2, "host": 0.5, "prompt_host": 1.0}
# Those of a device's further factors. A maker with no operator tables has kernels of its own.
PAIR_SPREADS = {name: 0.35 * sd for name, sd in RUNTIME_SPREADS.items()} | {"bandwidth": 0.06}
OTHER_MAKER_SPREADS = {name: max(2 * sd, 0.7) for name, sd in RUNTIME_SPREADS.items()}
OTHER_MAKER_SPREADS["attention_flops"] = 1.5


@dataclass(frozen=True)
class Timing:
    """`kind` is `decode` (one token), `prefill`, or `request` (a prefill and then all new tokens)."""

    table: str
    hardware: Hardware
    serving: Serving
    shape: Shape
    kind: str
    new_tokens: int
    ms: float

    @property
    def layers(self) -> tuple[int, int, int]:
        """What relatives have in common, such as Mistral 7B and Llama 3 8B."""
        return self.shape.depth, self.shape.d_model, self.shape.layers[0].d_ff * self.shape.layers[0].experts

    @property
    def pair(self) -> str:
        return f"{self.hardware.name}/{self.serving.runtime}"

    @cached_property
    def phases(self) -> list[tuple[str, Serving, int]]:
        """Each phase, with its settings and how often it runs. Decoding is at its mean context."""
        decoding = replace(self.serving, context=self.serving.context + self.new_tokens // 2)
        steps = {"decode": 1, "prefill": 0, "request": self.new_tokens - 1}[self.kind]
        return [("prefill", self.serving, int(self.kind != "decode")), ("decode", decoding, steps)]

    def cost_model(self, serving: Serving, fitted: Fitted, hardware: Hardware | None = None) -> CostModel:
        runtime = RKLLM if serving.runtime == "rkllm" else SGLang  # for its sizes alone
        return CostModel(hardware or self.hardware, runtime(serving), fitted)

    def predicted(self, fitted: Fitted, hardware: Hardware | None = None) -> np.ndarray:
        """The value and its interval, through the product's own methods."""
        total = np.zeros(3)
        for phase, serving, count in self.phases:
            model = self.cost_model(serving, fitted, hardware)
            figure = model.latency(self.shape) if phase == "decode" else model.prefill(self.shape)
            total += count * np.array([figure.value, figure.low, figure.high])
        return total

    def roofline(self) -> float:
        """As `parallel_latency` decodes. A prefill takes the longer of one such step and its FLOPs."""
        device, (_, prompt, prefills), (_, decoding, steps) = self.hardware, *self.phases
        ideal = Roofline(device.memory_bandwidth, device.flops, device.link_bandwidth, 2e-6)
        step = sum(ideal.step(self.shape, decoding, decoding.devices).values())
        step *= {"w8a8": 1 / 2, "w4a16": 1 / 4}.get(decoding.quant, 1)
        flops = prompt.batch * prompt.context * self.shape.flops_per_token(prompt.context // 2)
        return 1000 * (steps * step + prefills * max(step, flops / device.flops / prompt.devices))


def shape_of(row: dict[str, str]) -> Shape:
    sizes = ("width", "d_ff", "heads", "kv_heads", "head_dim", "experts", "active_experts")
    layer = Layer(*(round(float(row[name])) for name in sizes))
    return Shape(
        family="llama" if row["gated"] == "1" else "gpt2",
        vocab=int(row["vocab"]),
        d_model=layer.width,
        tied=row["tied"] == "1",
        layers=(layer,) * int(row["depth"]),
    )


def read_timings(folder: Path) -> list[Timing]:
    """Those with no flag, on named hardware, in a runtime and a quantisation that the model knows."""
    timings = []
    for table in TABLES:
        for row in csv.DictReader((folder / f"{table}.csv").read_text().splitlines()):
            hardware, runtime = known_hardware().get(row["gpu"].lower()), row["runtime"].lower()
            quant = None if row["weight_dtype"] == "16bit" else row["weight_dtype"]
            if row["flag"] or not hardware or runtime not in RUNTIMES or quant not in (None, *RKLLM.quants):
                continue
            sizes = {"batch": row["batch"], "context": row["prompt_tokens"], "devices": row["n_gpus"]}
            settings = {name: int(size) for name, size in sizes.items()}
            serving = Serving(
                "cuda", "float16", "float16", runtime=runtime, quant=quant, pipeline=1, **settings
            )
            for kind, column in (("request", "total_ms"), ("decode", "decode_ms"), ("prefill", "prefill_ms")):
                if row[column]:
                    measured = kind, int(row["new_tokens"]), float(row[column])
                    timings.append(Timing(table, hardware, serving, shape_of(row), *measured))
    return timings


def log_errors(timings: Sequence[Timing], fitted: Fitted):
    """For timings of one device: a function of its constants."""
    passes = []
    for timing in timings:
        for phase, serving, _ in timing.phases:
            forward = timing.cost_model(serving, fitted).forward(timing.shape, phase)
            passes.append(forward.operations(forward.split.stages[0]))
    work, measured = Work(passes, timings[0].hardware), np.array([timing.ms for timing in timings]) / 1000
    counts = np.array([[count for *_, count in timing.phases] for timing in timings])
    return lambda constants: np.log(
        (work.seconds(constants).sum(axis=1).reshape(-1, 2) * counts).sum(1) / measured
    )


def fit_runtimes(timings: Iterable[Timing], fitted: Fitted) -> Fitted:
    """With the constants of each runtime among the timings, and of each of its devices."""
    by_runtime: dict[str, dict[str, list[Timing]]] = {}
    for timing in timings:
        by_runtime.setdefault(timing.serving.runtime, {}).setdefault(timing.pair, []).append(timing)
    runtimes, pairs = {}, {}
    for runtime, by_pair in by_runtime.items():
        others = {pair: rows for pair, rows in by_pair.items() if rows[0].hardware.platform == "rocm"}
        usual = {pair: rows for pair, rows in by_pair.items() if pair not in others}
        npu = runtime == "rkllm"
        spreads = (OTHER_MAKER_SPREADS,) * 2 if npu else (RUNTIME_SPREADS, PAIR_SPREADS)
        own, found = fit_pairs(usual, fitted, CPU if npu else fitted.gpu, *spreads)
        runtimes[f"{'cpu' if npu else 'gpu'}/{runtime}"] = own
        pairs |= found | (fit_pairs(others, fitted, own, {}, OTHER_MAKER_SPREADS)[1] if others else {})
    return replace(fitted, runtimes=runtimes, pairs=pairs)


def fit_pairs(by_pair: dict[str, list[Timing]], fitted: Fitted, start, of_runtime, of_pair):
    """A runtime's constants, and each pair's factors on them."""
    errors = {pair: log_errors(rows, fitted) for pair, rows in by_pair.items()}
    groups = {"": of_runtime} | dict.fromkeys(by_pair, of_pair)
    spreads = {f"{group}:{name}": sd for group, own in groups.items() for name, sd in own.items()}

    def of(group: str, factors) -> dict[str, float]:
        return {name: factors[f"{group}:{name}"] for name in groups[group]}

    def all_errors(factors) -> np.ndarray:
        own = scaled(start, of("", factors))
        devices = {pair: fitted.device_constants(rows[0].hardware, own) for pair, rows in by_pair.items()}
        return np.concatenate([errors[pair](scaled(devices[pair], of(pair, factors))) for pair in by_pair])

    # The timings of one model on the same devices share most of their error.
    timings = [timing for rows in by_pair.values() for timing in rows]
    settings = len({(timing.pair, timing.shape, timing.serving.devices, timing.kind) for timing in timings})
    factors = fit_factors(all_errors, spreads, weight=min(1, 3 * settings / len(timings)))
    return scaled(start, of("", factors)), {pair: of(pair, factors) for pair in by_pair}
