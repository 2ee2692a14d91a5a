"""Fit the cost model's kernels to the operator tables of NVIDIA's AIConfigurator."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import pandas as pd

from nas.hardware import operations
from nas.hardware.constants import GPU
from nas.hardware.devices import Hardware, known_hardware
from nas.hardware.fitting import fit_factors, scaled
from nas.hardware.operations import Operation, Penalty, Precision, Work
from nas.runtimes.stock import StockRuntime
from nas.shape import Layer
from nas.shape.parts.base import Site

FOLDERS = {
    "a100-80gb": "a100_sxm",
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "b200": "b200_sxm",
    "l40s": "l40s",
}
FRAMEWORKS = ("vllm", "sglang", "trtllm")
QUANTS = {"fp8": ("fp8", "fp8_block"), "int8": ("int8_wo",), "int4": ("int4_wo",)}
SAMPLE = 1500
# The L40S's tables time weights that stay in its cache, as a whole model's never do. Those are left out.
CACHED_BYTES = {"l40s": 128e6}
SPREADS = {"launch": 0.5, "input": 1.0, "bandwidth": 0.3, "flops": 0.3, "link_launch": 1, "link_bandwidth": 1}
SPREADS |= {
    f"{kind}_{name}": 1.5
    for kind in ("experts", "attention", "prompt")
    for name in ("launch", "bandwidth", "flops")
}


class Timed(NamedTuple):
    operation: Operation
    seconds: float


def table(root: Path, device: str, family: str, name: str) -> pd.DataFrame:
    """The largest table of each framework."""
    found = [
        list((root / FOLDERS[device] / family / each).glob(f"*/{name}_perf.parquet")) for each in FRAMEWORKS
    ]
    return pd.concat(
        pd.read_parquet(max(files, key=lambda file: file.stat().st_size)) for files in found if files
    )


def sample(rows: pd.DataFrame) -> Iterator:
    return rows.sample(min(len(rows), SAMPLE), random_state=0).itertuples()


def weights(root: Path, device: str, dtypes: tuple[str, ...], size: float) -> dict[str, list[Timed]]:
    """Matrices and experts of the sizes that transformers have, with weights of these types."""
    rows = table(root, device, "gemm", "gemm").query(
        "gemm_dtype in @dtypes and n >= 512 and 512 <= k <= 16384"
    )
    matrices = [
        Timed(operations.matrix("feed_forward", row.m, row.k, row.n, size, 2), row.latency / 1e3)
        for row in sample(rows[rows.m.isin([2**power for power in range(15)])])
    ]
    rows = table(root, device, "moe", "moe").query(
        "moe_dtype in @dtypes and moe_ep_size == 1 and moe_tp_size <= 8"
    )
    experts = []
    for row in sample(rows[rows.distribution == "power_law_1.01"]):
        width = row.hidden_size
        layer = Layer(width, row.inter_size // row.moe_tp_size, 1, 1, 2, row.num_experts, row.topk)
        operation = operations.experts(layer, Site(width, width, width), row.num_tokens, Precision(size))
        experts.append(Timed(operation, row.latency / 1e3))
    return {"matrix": matrices, "experts": experts}


def attention(root: Path, device: str, name: str) -> list[Timed]:
    rows = table(root, device, "attention", name)
    rows = rows[rows.get("window_size", rows.isl * 0).fillna(0) == 0]
    rows = rows.query("kv_cache_dtype == 'bfloat16' and head_dim in (64, 128) and num_heads >= 4")
    rows = rows.query("batch_size <= 256 and isl + step >= 64 and num_heads % num_key_value_heads == 0")
    return [
        _attending(Layer(1, 1, row.num_heads, row.num_key_value_heads, row.head_dim), row)
        for row in sample(rows)
    ]


def latent_attention(root: Path, device: str, name: str) -> list[Timed]:
    """DeepSeek's kernels. They are never fitted, so they test the constants of ordinary attention."""
    rows = table(root, device, "mla", name)
    rows = rows.query(
        "kv_cache_dtype == 'bfloat16' and num_heads >= 4 and batch_size <= 256 and isl + step >= 64"
    )
    return [_attending(Layer(1, 1, row.num_heads, head_dim=128, kv_rank=512), row) for row in sample(rows)]


def _attending(layer: Layer, row) -> Timed:
    if row.step:
        operation = operations.attention(layer, row.batch_size, row.step + 1, Precision())
    else:
        operation = operations.prompt_attention(layer, row.batch_size * row.isl, row.isl, Precision())
    return Timed(operation, row.latency / 1e3)


def links(root: Path, device: str) -> list[Timed]:
    rows = table(root, device, "comm", "custom_allreduce")
    rows = rows[~rows.backend.fillna("").str.contains("eager") & rows.message_size.between(2**11, 2**26)]
    return [
        Timed(operations.all_reduce(2 * row.message_size, row.num_gpus), row.latency / 1e3)
        for row in sample(rows)
    ]


def uncached(device: str, timed: list[Timed]) -> list[Timed]:
    least = CACHED_BYTES.get(device, 0)
    return [row for row in timed if row.operation.bytes >= least or row.operation.kind in ("link", "prompt")]


def log_errors(timed: list[Timed], hardware: Hardware):
    """A function of the constants."""
    work, seconds = Work([[(1, row.operation)] for row in timed], hardware), [row.seconds for row in timed]
    return lambda constants: np.log(work.seconds(constants).sum(axis=1) / seconds)


def fit_device(root: Path, device: str) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Its constants, and the log errors of each kind of kernel."""
    timed = [row for rows in weights(root, device, ("bfloat16",), 2).values() for row in rows]
    timed += attention(root, device, "generation_attention") + attention(root, device, "context_attention")
    timed = uncached(device, timed + links(root, device))
    errors = log_errors(timed, known_hardware()[device])
    constants = scaled(GPU, fit_factors(lambda factors: errors(scaled(GPU, factors)), SPREADS, weight=0.01))
    kinds, left = np.array([row.operation.kind for row in timed]), errors(constants)
    by_kind = {kind: left[kinds == kind] for kind in dict.fromkeys(kinds.tolist())}
    for kind, name in (("latent attention", "generation_mla"), ("latent prompt", "context_mla")):
        unseen = uncached(device, latent_attention(root, device, name))
        by_kind[kind] = log_errors(unseen, known_hardware()[device])(constants)
    return constants, by_kind


def mean_gpu(
    devices: Mapping[str, Mapping[str, float]],
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """The mean of these devices' constants, and each one's factors on it."""
    mean = GPU | {name: geometric_mean(own[name] for own in devices.values()) for name in SPREADS}
    return mean, {
        device: {name: own[name] / mean[name] for name in SPREADS} for device, own in devices.items()
    }


def fit_quant(root: Path, quant: str, devices: Mapping[str, Mapping[str, float]]) -> tuple[Penalty, Penalty]:
    """The penalties of a matrix and of experts. If no experts were timed, they take a matrix's."""
    size, penalties = StockRuntime.quant_bytes[quant], []
    timed = {device: weights(root, device, QUANTS[quant], size) for device in devices}
    for kind in ("matrix", "experts"):
        rows = {device: uncached(device, timed[device][kind]) for device in devices}
        errors = {device: log_errors(own, known_hardware()[device]) for device, own in rows.items() if own}
        penalties.append(fit_penalty(errors, devices) if errors else penalties[0])
    return penalties[0], penalties[1]


def fit_penalty(errors: Mapping, devices: Mapping[str, Mapping[str, float]]) -> Penalty:
    factors = fit_factors(
        lambda factors: np.concatenate([own(scaled(devices[name], factors)) for name, own in errors.items()]),
        dict.fromkeys(("launch", "bandwidth", "flops"), 1.0),
        weight=0.01,
    )
    return Penalty(factors["launch"], 1 / factors["bandwidth"], 1 / factors["flops"])
