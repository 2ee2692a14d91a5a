"""How long each shape trains, so that all get equal tokens, equal FLOPs or equal time."""

import copy
import time
from statistics import median

import torch

from nas.model import Decoder
from nas.settings import Proxy
from nas.shape import Shape
from nas.training.batches import batch_rows, phases, steps_within
from nas.training.device import fitting_in_memory, using_threads
from nas.training.recipes import new_model, optimizers_for
from nas.training.trainer import Trainer

WARM_UP_TURNS, LEAST_TURNS, LEAST_SECONDS = 2, 9, 0.3


def steps_for(shape: Shape, proxy: Proxy, tokens: int, anchor: Shape | None = None) -> int:
    """The steps that cost `shape` what `tokens` cost `anchor`, on the proxy's basis."""
    sizes = {rows: rows * proxy.context for _, rows in phases(proxy, 0)}
    steps = steps_within(proxy, tokens, sizes)
    if anchor is None or anchor == shape or proxy.equal == "tokens":
        return steps
    if proxy.equal == "flops":
        ratio = anchor.flops_per_token(proxy.context) / shape.flops_per_token(proxy.context)
        return steps_within(proxy, tokens * ratio, sizes)
    models = [new_model(anchor, proxy, 0), new_model(shape, proxy, 0)]
    anchors, own = {}, {}
    for rows in sizes:
        turns = _time_steps(models, proxy, rows)
        anchors[rows] = median(first for first, _ in turns)
        # A machine's speed drifts, but the ratio of two steps taken in turn hardly does.
        own[rows] = anchors[rows] * median(second / first for first, second in turns)
    return steps_within(proxy, sum(count * anchors[rows] for count, rows in phases(proxy, steps)), own)


def training_throughput(model: Decoder, proxy: Proxy) -> float:
    """Tokens a second of whole steps at the full batch, taken on a float32 copy of `model`."""
    with fitting_in_memory(model.shape):
        twin = copy.deepcopy(model).to(proxy.device, torch.float32).requires_grad_()
    rows = batch_rows(proxy)
    return rows * proxy.context / median(seconds for (seconds,) in _time_steps([twin], proxy, rows))


@torch.enable_grad()
def _time_steps(models: list[Decoder], proxy: Proxy, rows: int) -> list[list[float]]:
    """The seconds of one step of each model, for several turns."""
    generator = torch.Generator().manual_seed(0)
    trainers = [Trainer(model.train(), optimizers_for(model, proxy)) for model in models]

    def timed(trainer: Trainer) -> float:
        tokens = torch.randint(trainer.model.shape.vocab, (rows, proxy.context + 1), generator=generator)
        start = time.perf_counter()
        with fitting_in_memory(trainer.model.shape):
            trainer.step(tokens[:, :-1], tokens[:, 1:], rate=0.1).tolist()  # reading waits for the device
        return time.perf_counter() - start

    turns: list[list[float]] = []
    with using_threads(proxy.threads):
        for trainer in trainers * WARM_UP_TURNS:
            timed(trainer)
        while len(turns) < LEAST_TURNS or sum(map(sum, turns)) < LEAST_SECONDS:
            turns.append([timed(trainer) for trainer in trainers])
    return turns
