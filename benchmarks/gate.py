"""How often `nas check --against` fails a search that has not changed, and catches one that has.

    python benchmarks/gate.py [--nights 30] [--loss-noise 0.005] [--time-noise 0.02] [--tolerance 5%]

Each night is a whole search of 12 shapes by the default sampler, on a simulated pool, with a made-up loss and
time whose noise is drawn anew. Half of the nights have seeds of their own, and so find other shapes. Every
search is checked against the saved front of every other unchanged one. It needs the `dev` extra.
"""

import argparse
import contextlib
import itertools
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import nas

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from searching import InlinePool

# The factors on the loss and on the time, for a shape.
CHANGES = {
    "None": lambda shape: (1, 1),
    "Loss 10% worse": lambda shape: (1.1, 1),
    "Time 10% worse": lambda shape: (1, 1.1),
    "Time 10% worse from 3 layers on": lambda shape: (1, 1.1 if shape.depth >= 3 else 1),
}
tonight = {}


def noisy(candidate: nas.Candidate, metric: int) -> float:
    luck = random.Random(f"{tonight['name']} {metric} {candidate.shape.id} {candidate.seed}")
    return tonight["change"](candidate.shape)[metric] * luck.gauss(1, tonight["noise"][metric])


@nas.objective(unit="nats", expensive=True, noisy=True, serving=False)
def made_up_loss(candidate: nas.Candidate) -> float:
    return (1.8 + 0.1 / candidate.shape.depth + 1 / candidate.shape.mean_width) * noisy(candidate, 0)


@nas.objective(unit="ms", exclusive=True, noisy=True)
def made_up_time(candidate: nas.Candidate) -> float:
    return (0.15 + 0.2 * candidate.shape.depth + candidate.shape.mean_width / 1000) * noisy(candidate, 1)


def run(change: str, night: int) -> nas.Search:
    tonight.update(name=f"{list(CHANGES).index(change)}-{night}", change=CHANGES[change])
    spec = {
        "name": tonight["name"],
        "seed": night * (night % 2),
        "objectives": [made_up_loss, made_up_time, "kv_cache"],
        "run": {"trials": 12},
    }
    return nas.search(spec, db=f"{tonight['name']}.db", progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("nights", 30), ("loss-noise", 0.005), ("time-noise", 0.02), ("tolerance", "5%")):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = parser.parse_args()
    tonight["noise"] = given.loss_noise, given.time_noise
    print("| Change | Checks | Pass | Inconclusive | Fail |\n|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        InlinePool(patch)
        saved = {}
        for change in CHANGES:
            searches = [run(change, night) for night in range(given.nights)]
            for search in searches if not saved else ():
                saved[search.name] = path = Path(f"{search.name}.json")
                path.write_text(json.dumps(search.front().to_dict()))
            verdicts = Counter(
                search.check(against=path, tolerance=given.tolerance).verdict
                for search, (name, path) in itertools.product(searches, saved.items())
                if name != search.name
            )
            shares = (f"{verdicts[kind] / verdicts.total():.1%}" for kind in ("pass", "inconclusive", "fail"))
            print(f"| {change} | {verdicts.total()} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
