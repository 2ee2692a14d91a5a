"""A proxy run from start to end: train a shape on a corpus, and measure it on held-out text."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from nas.errors import BadInput
from nas.hashing import digest
from nas.model import Decoder
from nas.settings import Proxy
from nas.shape import Shape
from nas.training.basis import steps_for
from nas.training.batches import batch_rows, rows_in
from nas.training.checkpoint import Checkpoint
from nas.training.device import fitting_in_memory, product_dtype, using_threads
from nas.training.history import check_loss, thin
from nas.training.loop import run_steps
from nas.training.recipes import new_model, optimizers_for
from nas.training.report import RECIPE_VERSION, TrainingReport
from nas.training.trainer import Trainer
from nas.training.windows import TrainingWindows, validation_windows

if TYPE_CHECKING:
    from nas.data import Corpus

# Validation reads an eighth as many tokens as training, within these bounds: about 4% of a run's time.
VALIDATION_TOKENS = (2**15, 2**22)
# An estimate: a GPU takes about half a minute over this many FLOPs, and seconds to compile a layer.
FLOPS_WORTH_COMPILING_A_LAYER = 3e15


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

    If `checkpoint` holds this run, or a shorter one, from before its decay, training goes on from
    there to the same result. After every step, `stop(model, steps done)` may end it by returning True.
    Raises Infeasible if the shape diverges or does not fit in memory.
    """
    if shape.vocab != corpus.vocab:
        raise BadInput(f"the shape has a vocabulary of {shape.vocab:,}, and the corpus of {corpus.vocab:,}")
    if 0 < shape.positions < proxy.context:
        raise BadInput(f"the shape has {shape.positions:,} positions; lower proxy.context to that or less")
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
    """What `train` does once the recipe has given a model and its optimisers.

    The held-out windows are those of a run of `validated_as` tokens, whatever this one's length.
    """

    def tokens_in(count: int) -> int:
        return rows_in(proxy, count) * proxy.context

    start, shape = time.perf_counter(), model.shape
    windows = TrainingWindows(corpus.train, proxy, seed)
    least, most = VALIDATION_TOKENS
    held_out = validation_windows(corpus.validation, proxy.context, min(max(validated_as // 8, least), most))
    compiled = _worth_compiling(model, proxy, tokens_in(steps))
    trainer = Trainer(model, optimizers, compiled_rows=batch_rows(proxy) if compiled else None)
    with using_threads(proxy.threads), fitting_in_memory(shape):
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
        curve=thin(history.losses, tokens_in),
        grad_norms=thin(history.grad_norms, tokens_in),
        max_grad_norm=max(history.grad_norms),
        spikes=history.spikes,
        unstable=history.unstable,
        precision=str(product_dtype(trainer.device)).removeprefix("torch."),
    )


def _worth_compiling(model: Decoder, proxy: Proxy, tokens: int) -> bool:
    shape = model.shape
    # A compiled graph cannot route: it would send every token through every expert.
    if not model.unembedding.is_cuda or any(layer.experts > 1 for layer in shape.layers):
        return False
    return 3 * shape.flops_per_token(proxy.context) * tokens > FLOPS_WORTH_COMPILING_A_LAYER * shape.depth
