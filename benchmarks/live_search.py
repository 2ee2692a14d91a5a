"""One real search beside plain_tune.py, with the same number of shapes, one after the other.

    python benchmarks/live_search.py [--data FOLDER] [--trials 16]

Neither repeats its front, so both fronts are judged afterwards on a seed that neither saw, and timed anew.
Hypervolumes are on a log scale, normalised to the joint front, with the reference point at 1.1.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import plain_tune

import nas
from nas.data import prepare
from nas.hardware import machine
from nas.pareto.dominance import hypervolume, undominated

TOKENS, JUDGING_SEED = nas.Spec().proxy.tokens, 100


def ours(folder: Path, trials: int, data: Path | None) -> tuple[list[nas.Shape], int]:
    search = nas.search(
        {"proxy": {"seeds": 1}}, trials=trials, data=data, db=folder / "nas.db", progress=False
    )
    runs = (run for trial in search.trials() for run in search.measurements(trial.id))
    # What a longer run takes over from a shorter one is counted twice.
    return [trial.shape for trial in search.front()], sum(run["tokens"] or 0 for run in runs)


def plain(folder: Path, trials: int, data: Path | None) -> tuple[list[nas.Shape], int]:
    arguments = [folder / "plain.json", trials, TOKENS, *filter(None, [data])]
    subprocess.run([sys.executable, plain_tune.__file__, *map(str, arguments)], check=True, stdout=sys.stderr)
    found = json.loads(arguments[0].read_text())
    front = undominated([result["point"] for result in found])
    return [nas.Shape.from_dict(found[index]["shape"]) for index in front], len(found) * TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=lambda text: Path(text).absolute())
    parser.add_argument("--trials", type=int, default=16)
    given, results = parser.parse_args(), {}
    prepare(given.data)
    with tempfile.TemporaryDirectory() as folder:
        for name, search in (("Ray Tune and OptunaSearch", plain), ("aspect-nas", ours)):
            start = time.monotonic()
            results[name] = (*search(Path(folder), given.trials, given.data), time.monotonic() - start)
    shapes = list({shape for front, *_ in results.values() for shape in front})
    judge = partial(plain_tune.measure, tokens=TOKENS, seed=JUDGING_SEED, data=given.data)
    with ProcessPoolExecutor(machine.cores(), get_context("spawn")) as pool:
        points = np.log([[result[name] for name in plain_tune.METRICS] for result in pool.map(judge, shapes)])
    joint = points[undominated(points)]
    scale = joint.min(0), np.ptp(joint, axis=0)
    print(f"{machine.cores()} cores of {machine.cpu().name}, {given.trials} shapes\n")
    print(
        "| Search | Seconds | Tokens trained | Front | Share of the joint hypervolume |\n" + "|---" * 5 + "|"
    )
    for name, (front, tokens, seconds) in results.items():
        share = hypervolume(points[list(map(shapes.index, front))], *scale) / hypervolume(joint, *scale)
        print(f"| {name} | {seconds:.0f} | {tokens / 1e6:.1f}M | {len(front)} | {share:.0%} |")


if __name__ == "__main__":
    main()
