"""How long each shape trains, so that all get equal tokens, equal FLOPs or equal time."""

import copy
import time
from statistics import median

import torch

from nas.model import Decoder
from nas.settings import Proxy
from nas.shape import Shape
from nas.training.machine import fitting_in_memory, using_threads
from nas.training.recipes import new_model, optimizers_for
from nas.training.trainer import Trainer
from nas.training.windows import batch_rows, step_tokens

WARM_UP_ROUNDS, LEAST_ROUNDS, LEAST_SECONDS = 3, 9, 0.5


def steps_for(shape: Shape, proxy: Proxy, tokens: int, anchor: Shape | None) -> int:
    """The steps that cost `shape` what `tokens` cost `anchor`, on the proxy's basis."""
    if anchor is None or anchor == shape or proxy.equal == "tokens":
        ratio = 1.0
    elif proxy.equal == "flops":
        ratio = anchor.flops_per_token(proxy.context) / shape.flops_per_token(proxy.context)
    else:
        # A machine's speed drifts, but the ratio of two steps taken in turn hardly does.
        rounds = _time_steps([new_model(anchor, proxy, 0), new_model(shape, proxy, 0)], proxy)
        ratio = median(anchors / own for anchors, own in rounds)
    return max(1, round(tokens * ratio / step_tokens(proxy)))


def training_throughput(model: Decoder, proxy: Proxy) -> float:
    """Tokens a second of whole training steps, taken on a float32 copy of `model` on `proxy.device`."""
    with fitting_in_memory(model.shape):
        twin = copy.deepcopy(model).to(proxy.device, torch.float32).requires_grad_()
    return step_tokens(proxy) / median(seconds for (seconds,) in _time_steps([twin], proxy))


@torch.enable_grad()
def _time_steps(models: list[Decoder], proxy: Proxy) -> list[list[float]]:
    """The seconds of one step of each model, for several rounds."""
    generator = torch.Generator().manual_seed(0)
    trainers = [Trainer(model.train(), optimizers_for(model, proxy)) for model in models]

    def timed(trainer: Trainer) -> float:
        size = (batch_rows(proxy), proxy.context + 1)
        tokens = torch.randint(trainer.model.shape.vocab, size, generator=generator)
        start = time.perf_counter()
        with fitting_in_memory(trainer.model.shape):
            trainer.step(tokens[:, :-1], tokens[:, 1:], 0.1).tolist()  # reading waits for the device
        return time.perf_counter() - start

    rounds: list[list[float]] = []
    with using_threads(proxy.threads):
        for trainer in trainers * WARM_UP_ROUNDS:
            timed(trainer)
        while len(rounds) < LEAST_ROUNDS or sum(map(sum, rounds)) < LEAST_SECONDS:
            rounds.append([timed(trainer) for trainer in trainers])
    return rounds
