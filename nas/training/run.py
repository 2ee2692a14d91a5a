"""A proxy run from start to end: choose its length, train it, and measure its loss on held-out text."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

from nas.arguments import checked
from nas.errors import BadInput, brief
from nas.hashing import digest
from nas.model import Decoder, cuda
from nas.settings import Mode, Proxy
from nas.shape import Shape
from nas.training.batches import (
    TrainingWindows,
    batch_rows,
    phases,
    rows_in,
    steps_in,
    steps_within,
    validation_windows,
)
from nas.training.costs import micro_batch_rows, step_mode
from nas.training.device import fitting_in_memory, product_dtype, using_threads
from nas.training.graphs import STEPS_BEFORE_CAPTURE, make_trainer
from nas.training.loop import Checkpoint, run_steps
from nas.training.recipes import new_model, optimizers_for
from nas.training.report import RECIPE_VERSION, TrainingReport, check_loss, curve_of
from nas.training.trainer import Trainer

if TYPE_CHECKING:
    from nas.data import Corpus

# Validation reads an eighth as many tokens as training, within these bounds: about 4% of a run's time.
VALIDATION_TOKENS = (2**15, 2**22)
# For timing training steps.
WARM_UP_TURNS, MIN_TURNS, MIN_SECONDS, GPU_TURN_SECONDS = 2, 9, 0.3, 0.05


@checked
def train(
    shape: Shape,
    corpus: "Corpus",
    proxy: Proxy,
    tokens: int,
    seed: int,
    *,
    anchor: Shape | None = None,
    checkpoint: Path | None = None,
    stop: Callable[[Decoder, int], bool] | None = None,
) -> tuple[Decoder, TrainingReport]:
    """Train `shape` on `tokens` tokens, or for the FLOPs or time that they cost `anchor` (`proxy.equal`).

    If `checkpoint` holds this run, or a shorter one, from before its decay, training resumes from
    there to the same result. After every step, `stop(model, steps done)` may end it by returning True.
    Raises Infeasible if the shape diverges or does not fit in memory.
    """
    if not all(hasattr(corpus, name) for name in ("train", "validation", "vocab")):
        raise BadInput(f"corpus must be a Corpus, as `nas.data.prepare` returns, not {brief(corpus)}")
    if shape.vocab != corpus.vocab:
        raise BadInput(f"the shape has a vocabulary of {shape.vocab:,}, and the corpus of {corpus.vocab:,}")
    if 0 < shape.positions < proxy.context:
        raise BadInput(f"the shape has {shape.positions:,} positions; lower proxy.context to that or less")
    if proxy.equal == "time" and anchor is not None:  # compiling only some shapes would favour them
        proxy = replace(proxy, mode=step_mode(anchor, proxy, tokens))
    steps = steps_for(shape, proxy, tokens, anchor)
    saved = None
    if checkpoint is not None:
        settings = [proxy.recipe, proxy.context, batch_rows(proxy), proxy.lr_scale, proxy.device]
        identity = [RECIPE_VERSION, shape.id, corpus.fingerprint, seed, proxy.threads, *settings]
        saved = Checkpoint(checkpoint, digest(identity))
    model = new_model(shape, proxy, seed)
    optimizers = optimizers_for(model, proxy)
    report = train_model(
        model, optimizers, corpus, proxy, steps, seed, validated_as=tokens, checkpoint=saved, stop=stop
    )
    return model, report


def train_model(
    model: Decoder,
    optimizers: list[Optimizer],
    corpus: "Corpus",
    proxy: Proxy,
    steps: int,
    seed: int,
    *,
    validated_as: int,
    checkpoint: Checkpoint | None = None,
    stop: Callable[[Decoder, int], bool] | None = None,
) -> TrainingReport:
    """Like `train`, for a given model and optimisers.

    The held-out windows are those of a run of `validated_as` tokens, whatever this one's length.
    """

    def tokens_in(count: int) -> int:
        return rows_in(proxy, count) * proxy.context

    start, shape = time.perf_counter(), model.shape
    windows = TrainingWindows(corpus.train, proxy, seed)
    least, most = VALIDATION_TOKENS
    held_out = validation_windows(corpus.validation, proxy.context, min(max(validated_as // 8, least), most))
    trainer = trainer_for(model, optimizers, proxy, step_mode(shape, proxy, tokens_in(steps)))
    with using_threads(proxy.threads), fitting_in_memory(shape):
        with closing(trainer):
            history = run_steps(
                trainer, windows, steps, checkpoint=checkpoint, stop=stop and partial(stop, model)
            )
        training_seconds = time.perf_counter() - start
        loss = trainer.evaluate(*held_out, batch_rows(proxy))
    check_loss(loss, shape.vocab, "on held-out text")
    steps = len(history)
    new_tokens = tokens_in(steps) - tokens_in(checkpoint.restored_steps if checkpoint else 0)
    return TrainingReport(
        loss=loss,
        bits_per_byte=loss / math.log(2) / corpus.bytes_per_token if corpus.bytes_per_token else None,
        perplexity=math.exp(loss),
        tokens=tokens_in(steps),
        epochs=rows_in(proxy, steps) / windows.count,
        tokens_per_second=new_tokens / training_seconds,
        curve=curve_of(history.losses, tokens_in),
        grad_norms=curve_of(history.grad_norms, tokens_in),
        max_grad_norm=max(history.grad_norms),
        spikes=history.spikes,
        unstable=history.unstable,
        precision=str(product_dtype(trainer.device)).removeprefix("torch."),
        mode=trainer.mode,
    )


def trainer_for(model: Decoder, optimizers: list[Optimizer], proxy: Proxy, mode: Mode) -> Trainer:
    """For the proxy's batches, in micro-batches that suit the device."""
    device = model.unembedding.device
    memory = cuda.usable_memory(device.index) if cuda.is_gpu(device) else None
    return make_trainer(model, optimizers, mode, micro_batch_rows(model.shape, proxy, mode, memory))


def steps_for(shape: Shape, proxy: Proxy, tokens: int, anchor: Shape | None = None) -> int:
    """The steps that cost `shape` what `tokens` cost `anchor`, in tokens, FLOPs or time (`proxy.equal`)."""
    steps = steps_in(proxy, tokens)
    if anchor is None or anchor == shape or proxy.equal == "tokens":
        return steps
    if proxy.equal == "flops":
        ratio = anchor.flops_per_token(proxy.context) / shape.flops_per_token(proxy.context)
        return steps_in(proxy, tokens * ratio)
    mode, anchors, own = step_mode(anchor, proxy, tokens), {}, {}
    with ExitStack() as stack:
        trainers = [
            stack.enter_context(closing(trainer_for(model, optimizers_for(model, proxy), proxy, mode)))
            for model in (new_model(anchor, proxy, 0), new_model(shape, proxy, 0))
        ]
        for rows in dict.fromkeys(rows for _, rows in phases(proxy, 0)):
            turns = _time_steps(trainers, proxy, rows)
            anchors[rows] = median(first for first, _ in turns)
            # A machine's speed drifts, but the ratio of two steps taken in turn hardly does.
            own[rows] = anchors[rows] * median(second / first for first, second in turns)
    return steps_within(proxy, sum(count * anchors[rows] for count, rows in phases(proxy, steps)), own)


@checked
def training_throughput(model: Decoder, proxy: Proxy) -> float:
    """Tokens a second of whole steps at the full batch, taken on a float32 copy of `model`.

    They run in the mode of a long run.
    """
    with fitting_in_memory(model.shape):
        twin = copy.deepcopy(model).to(proxy.device, torch.float32).requires_grad_()
    return step_throughput(twin, proxy, step_mode(model.shape, proxy, math.inf))[0]


def step_throughput(model: Decoder, proxy: Proxy, mode: Mode) -> tuple[float, Mode]:
    """Tokens a second at the full batch, and the mode that the steps really had. It changes the model."""
    rows = batch_rows(proxy)
    with closing(trainer_for(model.train(), optimizers_for(model, proxy), proxy, mode)) as trainer:
        seconds = median(turn for (turn,) in _time_steps([trainer], proxy, rows))
        return rows * proxy.context / seconds, trainer.mode


@torch.enable_grad()
def _time_steps(trainers: list[Trainer], proxy: Proxy, rows: int) -> list[list[float]]:
    """The seconds of one step of each trainer, for several turns."""
    generator = torch.Generator().manual_seed(0)

    def timed(trainer: Trainer, count: int = 1) -> float:
        tokens = torch.randint(trainer.model.shape.vocab, (rows, proxy.context + 1), generator=generator)
        start = time.perf_counter()
        with fitting_in_memory(trainer.model.shape):
            results = [trainer.step(tokens[:, :-1], tokens[:, 1:], rate=0.1) for _ in range(count)]
            results[-1].tolist()  # reading waits for the device
        return (time.perf_counter() - start) / count

    turns: list[list[float]] = []
    on_gpu = cuda.is_gpu(trainers[0].device)
    with using_threads(proxy.threads):
        for _ in range(STEPS_BEFORE_CAPTURE + 2 if on_gpu else WARM_UP_TURNS):
            slowest = max(map(timed, trainers))
        # In a run, the host prepares a step while the GPU takes the one before, so short steps are queued.
        count = math.ceil(GPU_TURN_SECONDS / slowest) if on_gpu else 1
        while len(turns) < MIN_TURNS or count * sum(map(sum, turns)) < MIN_SECONDS:
            turns.append([timed(trainer, count) for trainer in trainers])
    return turns
