"""Specs on the loss at full size, with a trainer whose results are known."""

import json
from pathlib import Path

from shapes import uniform

import nas

# The trainer does best at a depth that is `options["best"]` times the width.
TRAINER = """
import math, random
import nas

def loss_of(shape, tokens, best):
    off = math.log(shape.depth / shape.mean_width / best)
    return (1.5 + 20 / shape.params.non_embedding**0.3 + 30 / tokens**0.33) * (1 + 0.004 * off**2)

@nas.objective(unit="nats", expensive=True, fidelity=True, noisy=True, serving=False)
def trainer(candidate):
    proxy = candidate.proxy_shape
    luck = random.Random(f"{proxy.id} {candidate.tokens} {candidate.seed}").gauss(1, 0.001)
    return loss_of(proxy, candidate.tokens, candidate.options.get("best", 1 / 20)) * luck
"""
SHAPES = [
    uniform(depth, width, 4 * width, width // 64, vocab=32_000)
    for depth, width in ((24, 512), (42, 384), (11, 768), (6, 1024), (4, 1280))
]
BASELINE, DEEP, WIDE, WIDER, WIDEST = SHAPES
TOKENS = 3 * 10**11


def spec(**changes):
    Path("trainer.py").write_text(TRAINER)
    Path("base.json").write_text(json.dumps(BASELINE.to_dict()))
    return {
        "plugins": ["trainer.py"],
        "baseline": "base.json",
        "objectives": ["loss_gap", "kv_cache"],
        "objective": {"loss": {"use": "trainer"}},
        "space": {"kind": "list", "shapes": [shape.to_dict() for shape in SHAPES]},
        "budget": {"tokens": TOKENS},
    } | changes


def search(**changes):
    return nas.search(spec(**changes), progress=False)
