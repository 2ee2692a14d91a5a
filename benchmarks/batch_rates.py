"""The best learning rate at each batch size and length, on the built-in corpus.

    python benchmarks/batch_rates.py

Runs that are already in results/batch_rates.csv are skipped, so this can be stopped and started again.
"""

import csv
from pathlib import Path

import numpy as np

from nas.data import prepare
from nas.settings import Proxy
from nas.shape import Layer, Shape
from nas.training import train
from nas.training.costs import rate_scale
from nas.units import format_count

RUNS = Path(__file__).parent / "results" / "batch_rates.csv"
SHAPES = {
    "small": Shape(vocab=256, d_model=48, layers=(Layer(48, 128, 3),) * 4),
    "large": Shape(vocab=256, d_model=96, layers=(Layer(96, 256, 6),) * 8),
}
# By shape and recipe, as powers of 2: a batch, and the tokens of a run.
CASES = {
    ("small", "muon"): [(10, 20), (12, 20), (10, 22), (12, 22), (14, 22), (14, 24)],
    ("small", "adamw"): [(10, 20), (10, 22), (12, 22), (14, 22)],
    ("large", "muon"): [(14, 22)],
}
SCALES = (0.5, 1.0, 2.0, 4.0)


def loss(shape: str, recipe: str, batch: int, tokens: int, scale: float) -> float:
    key = [shape, recipe, str(batch), str(tokens), str(scale)]
    for row in csv.reader(RUNS.read_text().splitlines()):
        if row[:-1] == key:
            return float(row[-1])
    proxy = Proxy(batch_tokens=batch, recipe=recipe, lr_scale=scale)
    found = round(train(SHAPES[shape], prepare(None), proxy, tokens, seed=0)[1].loss, 4)
    with RUNS.open("a") as file:
        file.write(",".join([*key, f"{found}\n"]))
    return found


def main() -> None:
    scales = [f"x {scale:g}" for scale in SCALES]
    print(
        f"| Parameters | Recipe | Batch | Tokens | {' | '.join(scales)} | Best, by a parabola | The plan's |"
    )
    print("|---" * (len(SCALES) + 6) + "|")
    for (shape, recipe), cases in CASES.items():
        for batch, tokens in ((2**batch, 2**tokens) for batch, tokens in cases):
            losses = [loss(shape, recipe, batch, tokens, scale) for scale in SCALES]
            curve, slope, _ = np.polyfit(np.log2(SCALES), losses, 2)
            cells = [format_count(SHAPES[shape].params.total), recipe, f"{batch:,}", format_count(tokens)]
            cells += [f"{value:.3f}" for value in losses]
            cells += [f"{2 ** (-slope / 2 / curve):.1f}", f"{rate_scale(batch):g}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
