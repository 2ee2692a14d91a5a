"""The best learning rate at each batch size and length, on the built-in corpus.

    python benchmarks/batch_rates.py

Runs that are already in results/batch_rates.csv are skipped, so this can be stopped and started again.
"""

import csv
import math
from pathlib import Path

import numpy as np

from nas.data import prepare
from nas.settings import Proxy
from nas.shape import Layer, Shape
from nas.training import train

RUNS = Path(__file__).parent / "results" / "batch_rates.csv"
SHAPE = Shape(vocab=256, d_model=48, layers=(Layer(48, 128, 3),) * 4)
# Powers of 2: a batch, and the tokens of a run.
CASES = {
    "muon": [(10, 20), (12, 20), (10, 22), (12, 22), (14, 22), (14, 24), (16, 24), (12, 24)],
    "adamw": [(10, 20), (12, 20), (10, 22), (12, 22), (14, 22), (14, 24)],
}
SCALES = (0.5, 1.0, 2.0, 4.0)


def loss(recipe: str, batch: int, tokens: int, scale: float) -> float:
    key = [recipe, str(batch), str(tokens), str(scale)]
    with RUNS.open("a+", newline="") as file:
        file.seek(0)
        if not (rows := list(csv.reader(file))):
            file.write("recipe,batch_tokens,tokens,lr_scale,loss\n")
        for row in rows:
            if row[:-1] == key:
                return float(row[-1])
        proxy = Proxy(batch_tokens=batch, recipe=recipe, lr_scale=scale)
        found = round(train(SHAPE, prepare(None), proxy, tokens, seed=0)[1].loss, 4)
        file.write(",".join([*key, f"{found}\n"]))
    return found


def main() -> None:
    print(f"| Recipe | Batch | Tokens | {' | '.join(f'x {scale:g}' for scale in SCALES)} | Best scale |")
    print("|---" * (len(SCALES) + 4) + "|")
    for recipe, cases in CASES.items():
        best = []
        for batch, tokens in cases:
            losses = [loss(recipe, 2**batch, 2**tokens, scale) for scale in SCALES]
            curve, slope, _ = np.polyfit(np.log2(SCALES), losses, 2)
            best.append(-slope / 2 / curve)
            cells = [recipe, f"{2**batch:,}", f"{2 ** (tokens - 20)}M", *(f"{value:.3f}" for value in losses)]
            print(f"| {' | '.join(cells)} | {2 ** best[-1]:.2f} |", flush=True)
        design = [[1, batch - 10, tokens - 20] for batch, tokens in cases]
        level, by_batch, by_tokens = np.linalg.lstsq(design, best)[0]
        print(f"\n{math.exp2(level):.2f} x (batch / 1,024)^{by_batch:.2f} x (tokens / 1M)^{by_tokens:.2f}\n")


if __name__ == "__main__":
    main()
