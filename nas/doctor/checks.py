"""Checks that a device trains and serves every kind of layer, and gets the CPU's results."""

import math
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from nas.model import Decoder, KVCache, cuda
from nas.model.serving import DTYPES, serving_step, time_against
from nas.settings import Mode, Proxy, Serving
from nas.shape import Layer, Shape
from nas.timer import Phase
from nas.training import train
from nas.training.device import product_dtype, using_threads
from nas.training.graphs import STEPS_BEFORE_CAPTURE, make_trainer

Figures = dict[str, Any]

_VOCAB, _CONTEXT, _ROWS, _TOKENS = 32, 32, 16, 5120
_PLAIN = Layer(64, 128, 4, kv_heads=2)
# Some sizes are no multiples of 8, as in small proxies, so that their padding is checked too.
_LAYERS = {
    "dense": [_PLAIN, _PLAIN],
    "varying": [Layer(72, 150, 6, kv_heads=2), Layer(30, 61, 3), Layer(72, 150, 6, kv_heads=2)],
    "windowed": [replace(_PLAIN, window=3), Layer(64, 128, 4, kv_heads=1, head_dim=12, window=9)],
    "latent": [Layer(64, 128, 4, kv_rank=24), Layer(64, 128, 4, kv_rank=20, q_rank=28, rope_dim=6)],
    "experts": [
        Layer(64, 32, 4, experts=8, active_experts=2),
        Layer(64, 40, 4, experts=4, active_experts=3, shared_d_ff=24),
    ],
}
SHAPES = {kind: Shape(vocab=_VOCAB, d_model=64, layers=tuple(layers)) for kind, layers in _LAYERS.items()}

# Errors are norms of differences, over the norm of the CPU's float32 result. bfloat16 gives about 1%. Its
# rounding also sends a few tokens to other experts.
_TOLERANCE, _ROUTED_TOLERANCE, _FLOAT32_TOLERANCE = 0.05, 0.2, 2e-3
_LOSS_TOLERANCE, _RESUMED_TOLERANCE = 0.05, 0.02  # in nats
_SAME_TOKENS = 0.7  # rounding may decide near ties otherwise
_LEAKED_TENSORS, _LEAKED_BLOCKS = 2**16, 2**22


class Mismatch(Exception):
    """The device ran, and gave a wrong result."""


@dataclass(frozen=True)
class Check:
    """To `train` or to `serve` one of SHAPES in a mode, or to see that `memory` comes back after both."""

    task: str
    kind: str
    mode: str

    def __str__(self) -> str:
        return f"{self.task} {self.kind} {self.mode}"

    def run(self, device: str) -> Figures:
        """Raises Mismatch, or whatever PyTorch raises."""
        with using_threads(1):
            return _TASKS[self.task](SHAPES[self.kind], self.mode, device)


def kinds_of(shape: Shape) -> list[str]:
    """Those of SHAPES that use the same kernels. The varying one has the sizes that need padding."""
    has = {
        "dense": True,
        "varying": True,
        "windowed": any(layer.window for layer in shape.layers),
        "latent": any(layer.kv_rank for layer in shape.layers),
        "experts": any(layer.experts > 1 for layer in shape.layers),
    }
    return [kind for kind in SHAPES if has[kind]]


@cache
def _corpus() -> Any:
    """Each token is one or two more than the last, so the best loss is ln 2."""
    text = (np.random.default_rng(0).integers(1, 3, 42_000).cumsum() % _VOCAB).astype(np.uint8)
    return SimpleNamespace(
        train=text[2000:], validation=text[:2000], vocab=_VOCAB, bytes_per_token=None, fingerprint="doctor"
    )


def _random_model(shape: Shape) -> Decoder:
    """Unlike a new proxy's, all its weights matter from the start."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return Decoder(shape)


def _tokens(seed: int, length: int) -> Tensor:
    return torch.randint(_VOCAB, (_ROWS, length), generator=torch.Generator().manual_seed(seed))


def _compare(what: str, found: Tensor, wanted: Tensor, shape: Shape, device: str) -> float:
    error: float = ((found.float().cpu() - wanted).norm() / wanted.norm()).item()
    tolerance = _ROUTED_TOLERANCE if shape.layers[0].experts > 1 else _TOLERANCE
    if product_dtype(torch.device(device)) == torch.float32:
        tolerance = _FLOAT32_TOLERANCE
    if not error <= tolerance:
        raise Mismatch(f"{what} is {error:.1%} off the CPU's")
    return round(error, 5)


def _proxy(device: str, mode: Mode) -> Proxy:
    return Proxy(context=_CONTEXT, batch_tokens=_ROWS * _CONTEXT, device=device, mode=mode)


class _Recorder(torch.optim.Optimizer):
    """Copies the gradients, and changes no weight."""

    def __init__(self, model: Decoder) -> None:
        super().__init__(model.parameters(), {"lr": 0.0})
        self.gradients = [torch.zeros_like(weight) for weight in model.parameters()]

    def step(self) -> None:  # type: ignore[override]
        torch._foreach_copy_(self.gradients, [weight.grad for weight in self.param_groups[0]["params"]])


def _gradients(shape: Shape, mode: Mode, device: str) -> list[Tensor]:
    """With the loss and their norm: of the trainer's own step, on another batch than a graph has captured."""
    recorder = _Recorder(model := _random_model(shape).to(device))
    with closing(make_trainer(model, [recorder], mode, _ROWS // 4)) as trainer, torch.enable_grad():
        for seed in range(STEPS_BEFORE_CAPTURE + 2):
            tokens = _tokens(seed, _CONTEXT + 1)
            result = trainer.step(tokens[:, :-1], tokens[:, 1:], rate=1)
    return [*result, *recorder.gradients]


@cache
def cpu_training(shape: Shape) -> tuple[list[Tensor], float]:
    """The gradients, and the loss of a run."""
    _, report = train(shape, _corpus(), _proxy("cpu", "eager"), _TOKENS, 0)
    return _gradients(shape, "eager", "cpu"), report.loss


@cache
def cpu_logits(shape: Shape) -> Tensor:
    with torch.no_grad():
        logits: Tensor = _random_model(shape).eval()(_tokens(0, _CONTEXT))
    return logits


def _train(shape: Shape, mode: Mode, device: str) -> Figures:
    """Gradients equal the CPU's, a run learns as much as the CPU's, and a resumed run ends alike."""
    run, steps = partial(train, shape, _corpus(), _proxy(device, mode), _TOKENS, 0), list[int]()

    def note(_: Decoder, done: int) -> bool:
        steps.append(done)
        return False

    with tempfile.TemporaryDirectory() as folder:
        report = run(checkpoint=Path(folder, "state"))[1]
        resumed = run(checkpoint=Path(folder, "state"), stop=note)[1]
    if mode == "compiled" and report.mode != mode:
        raise Mismatch("torch.compile failed, so long runs will be slower; it needs a C and a C++ compiler")
    if not report.loss < math.log(2) + 0.2:
        raise Mismatch(f"it learned too little: the loss is {report.loss:.3f}, and can be {math.log(2):.3f}")
    if steps[0] == 1 or not abs(resumed.loss - report.loss) <= _RESUMED_TOLERANCE:
        raise Mismatch(f"resumed at step {steps[0]}, the loss is {resumed.loss:.3f}, not {report.loss:.3f}")
    figures = {"ran": report.mode, "loss": round(report.loss, 4), "resumed_loss": round(resumed.loss, 4)}
    if not cuda.is_gpu(torch.device(device)):
        return figures
    gradients, loss = cpu_training(shape)
    pairs = zip(_gradients(shape, mode, device), gradients, strict=True)
    error = max(_compare("a gradient", found, wanted, shape, device) for found, wanted in pairs)
    if not abs(report.loss - loss) <= _LOSS_TOLERANCE:
        raise Mismatch(f"the loss is {report.loss:.3f}, and the CPU's {loss:.3f}")
    return figures | {"cpu_loss": round(loss, 4), "error": error}


def serving_on(device: str, runtime: str, batch: int, context: int) -> Serving:
    dtype: Any = str(product_dtype(torch.device(device))).removeprefix("torch.")
    return Serving(device=device, dtype=dtype, kv_dtype=dtype, batch=batch, context=context, runtime=runtime)


@torch.no_grad()
def _serve(shape: Shape, runtime: str, device: str) -> Figures:
    """Cached logits equal the CPU's full pass, the runtime picks eager mode's tokens, and it can be timed."""
    serving = serving_on(device, runtime, _ROWS, _CONTEXT)
    model = _random_model(shape).to(device, DTYPES[serving.dtype]).eval().requires_grad_(False)
    cache = KVCache(shape, _ROWS, _CONTEXT, DTYPES[serving.dtype], device)
    parts = _tokens(0, _CONTEXT).to(device).tensor_split([16, 24, *range(25, _CONTEXT)], 1)
    logits, wanted = [model(part, cache) for part in parts], cpu_logits(shape)
    pieces = zip(
        torch.cat(logits, 1).tensor_split([16, 24], 1), wanted.tensor_split([16, 24], 1), strict=True
    )
    figures: Figures = {"error": max(_compare("the output", *piece, shape, device) for piece in pieces)}

    def picked(settings: Serving, phase: Phase) -> Any:
        torch.manual_seed(0)
        step = serving_step(model, settings, phase)
        if settings.runtime == "graph":  # a graph must outlive another that was captured after it
            serving_step(model, settings, phase)
            torch.cuda.empty_cache()
        return step()

    for phase in ("decode",) if runtime == "compiled" else get_args(Phase):
        if runtime != "eager":
            same = (picked(serving, phase) == picked(replace(serving, runtime="eager"), phase)).float().mean()
            if same < _SAME_TOKENS:
                raise Mismatch(f"in a {phase}, only {same:.0%} of its tokens are those of eager mode")
        figures[f"{phase}_ms"] = round(time_against(model, model, serving, phase, seconds=0).ms, 4)
    return figures


def _memory(shape: Shape, mode: Mode, device: str) -> Figures:
    """The first round leaves the libraries' workspaces, and the second must leave nothing more."""
    held = []
    for _ in range(2):
        train(shape, _corpus(), _proxy(device, mode), _TOKENS // 4, 0)
        _serve(shape, mode, device)
        cuda.release_memory()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    allocated, reserved = (second - first for first, second in zip(*held, strict=True))
    if allocated > _LEAKED_TENSORS or reserved > _LEAKED_BLOCKS:
        raise Mismatch(f"tensors hold {allocated:,} bytes more than before, and the allocator {reserved:,}")
    return {"allocated_bytes": held[1][0], "reserved_bytes": held[1][1]}


_TASKS: dict[str, Callable[[Shape, Any, str], Figures]] = {
    "train": _train,
    "serve": _serve,
    "memory": _memory,
}
