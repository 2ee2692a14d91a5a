"""How much of a GPU the trainer and the graph runtime use, at the sizes of real searches."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from statistics import median

import torch

from nas.doctor.checks import Figures, serving_on
from nas.hardware.gpus import data_sheet
from nas.model import cuda
from nas.model.serving import served_model, time_against
from nas.settings import Mode, Proxy
from nas.shape import Layer, Shape
from nas.training import new_model
from nas.training.device import product_dtype
from nas.training.run import step_throughput

# 110M parameters, and Mistral 7B's sizes.
TRAINED = Shape(vocab=32_768, d_model=768, layers=(Layer(768, 2048, 12),) * 12, tied=True)
TRAINING = Proxy(context=1024, batch_tokens=2**17, device="cuda")
SERVED = Shape(vocab=32_000, d_model=4096, layers=(Layer(4096, 14_336, 32, kv_heads=8),) * 32)
SERVED_CONTEXT = 1024
_MATRIX, _COPIED_BYTES = 8192, 2**29
# A GPU that is slower than this gets a smaller batch, or its steps would take minutes.
_SLOW_FLOPS = 1e14


def seconds_of(work: Callable[[], object]) -> float:
    """The median leaves out the first calls, which set things up."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 7 and sum(times) < 0.5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(5):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 5)
    return median(times)


@cache
def ceilings(device: str) -> Figures:
    """The rates of a large product and a large copy. The peaks are the data sheet's, or else these."""
    matrix = torch.randn(_MATRIX, _MATRIX, device=device, dtype=product_dtype(torch.device(device)))
    source = torch.rand(_COPIED_BYTES // 4, device=device)
    target = torch.empty_like(source)
    flops = 2 * _MATRIX**3 / seconds_of(lambda: matrix @ matrix)
    bandwidth = 2 * _COPIED_BYTES / seconds_of(lambda: target.copy_(source))
    sheet = data_sheet(torch.cuda.get_device_name())
    return {
        "flops": round(flops),
        "bandwidth": round(bandwidth),
        "peak_flops": round(sheet.flops if sheet else flops),
        "peak_bandwidth": round(sheet.memory_bandwidth if sheet else bandwidth),
        "peaks": f"the data sheet of {sheet.name}" if sheet else "measured",
    }


def training(mode: Mode, device: str) -> Figures:
    """The model's FLOPs are three times a forward pass's, with attention over the whole context, as usual."""
    rates, proxy = ceilings(device), replace(TRAINING, device=device)
    if rates["flops"] < _SLOW_FLOPS:
        proxy = replace(proxy, batch_tokens=max(proxy.context, proxy.batch_tokens // 16))
    rate, ran = step_throughput(new_model(TRAINED, proxy, 0), proxy, mode)
    share = 3 * TRAINED.flops_per_token(proxy.context) * rate / rates["peak_flops"]
    return {"ran": ran, "tokens_per_second": round(rate), "share_of_peak": round(share, 3)}


def decoding(runtime: str, device: str) -> Figures:
    """A GPU that is too small for the whole shape gets fewer of its layers."""
    serving, bandwidth = serving_on(device, runtime, 1, SERVED_CONTEXT), ceilings(device)["peak_bandwidth"]
    size = product_dtype(torch.device(device)).itemsize
    fitting = int(SERVED.depth * 0.6 * cuda.usable_memory() / (size * SERVED.params.total))
    shape = replace(SERVED, layers=SERVED.layers[: max(1, fitting)])
    model = served_model(shape, serving)
    ms = time_against(model, model, serving).ms
    # Of the embedding, a token reads one row.
    reading = 1000 * size * (shape.params.total - shape.vocab * shape.d_model) / bandwidth
    return {"layers": shape.depth, "ms": round(ms, 3), "over_reading": round(ms / reading, 2)}
