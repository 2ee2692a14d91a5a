"""How often `nas check --against` fails a search that has not changed, and catches one that has.

    python benchmarks/gate.py [--nights 30] [--loss-noise 0.005] [--time-noise 0.02] [--tolerance 5%]

Each night is a whole search of 12 shapes by the default sampler, on a simulated pool, with a made-up loss and
time whose noise is drawn anew. Half of the nights have seeds of their own, and so find other shapes. Every
search is checked against the front of every other unchanged one, if the change affects a shape of that.
It needs the `dev` extra.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import nas

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from searching import InlinePool

# The metric that is 10% worse, and from what depth on.
CHANGES = {
    "None": (None, 1),
    "Loss 10% worse": (0, 1),
    "Time 10% worse": (1, 1),
    "Time 10% worse from 4 layers on": (1, 4),
}


def noisy(candidate: nas.Candidate, metric: int) -> float:
    """The night comes from the environment, as an objective's globals are part of its version."""
    name, noise, (worse, depth) = json.loads(os.environ["TONIGHT"])
    luck = random.Random(f"{name} {metric} {candidate.shape.id} {candidate.seed}")
    return (1.1 if metric == worse and candidate.shape.depth >= depth else 1) * luck.gauss(1, noise[metric])


@nas.objective(unit="nats", expensive=True, noisy=True, serving=False)
def made_up_loss(candidate: nas.Candidate) -> float:
    return (1.8 + 0.1 / candidate.shape.depth + 1 / candidate.shape.mean_width) * noisy(candidate, 0)


@nas.objective(unit="ms", exclusive=True, noisy=True)
def made_up_time(candidate: nas.Candidate) -> float:
    return (0.15 + 0.2 * candidate.shape.depth + candidate.shape.mean_width / 1000) * noisy(candidate, 1)


def run(change: str, night: int, noise: tuple[float, float]) -> nas.Search:
    name = f"{list(CHANGES).index(change)}-{night}"
    os.environ["TONIGHT"] = json.dumps([name, noise, CHANGES[change]])
    spec = {
        "name": name,
        "seed": night * (night % 2),
        "objectives": [made_up_loss, made_up_time, "kv_cache"],
        "run": {"trials": 12},
    }
    return nas.search(spec, db=f"{name}.db", progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("nights", 30), ("loss-noise", 0.005), ("time-noise", 0.02), ("tolerance", "5%")):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = parser.parse_args()
    noise = given.loss_noise, given.time_noise
    print("| Change | Seeds | Checks | Pass | Inconclusive | Fail |\n|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        InlinePool(patch)
        saved = []
        for change in CHANGES:
            searches = [run(change, night, noise) for night in range(given.nights)]
            saved = saved or [(search.spec.seed, search.front()) for search in searches]
            verdicts = {"same": Counter(), "other": Counter()}
            for search, (seed, front) in itertools.product(searches, saved):
                if front.search != search.name and any(
                    trial.shape.depth >= CHANGES[change][1] for trial in front
                ):
                    verdict = search.check(against=front, tolerance=given.tolerance).verdict
                    verdicts["same" if seed == search.spec.seed else "other"][verdict] += 1
            for seeds, counts in verdicts.items():
                shares = (f"{counts[kind] / counts.total():.1%}" for kind in ("pass", "inconclusive", "fail"))
                print(f"| {change} | {seeds} | {counts.total()} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
