"""How steady is the ratio of two shapes' latencies, while a proxy trains on the same machine?

    python benchmarks/latency_stability.py [--runtime compiled] [--idle]

Each repeat times two shapes as a search does: each is built anew and timed against the baseline.
"""

import argparse
import subprocess
import sys
from statistics import mean, stdev

from nas_search_spaces.width_schedule import WidthSchedule

from nas import Budget, Serving
from nas.hardware import machine
from nas.model import served_model, time_against
from nas.plugins import draw_shapes
from nas.shape.summary import summary

REPEATS = 5
TRAINER = """
import nas, nas.data, nas.training, nas.testing
corpus = nas.data.prepare(None)
print(flush=True)
nas.training.train(nas.testing.SHAPES[1], corpus, nas.Proxy(), 10**9, 0)
"""


def compare(params: int, serving: Serving) -> None:
    space, budget = WidthSchedule(), Budget(params)
    drawn = sorted((draw.shape for draw in draw_shapes(space, budget, 8)), key=lambda shape: shape.depth)
    pair, reference = (drawn[0], drawn[-1]), served_model(space.baseline(budget), serving)
    timings = [
        [time_against(served_model(shape, serving), reference, serving) for shape in pair]
        for _ in range(REPEATS)
    ]
    ratios = [deep.ratio / shallow.ratio for shallow, deep in timings]
    raw = [deep.ms / shallow.ms for shallow, deep in timings]
    cells = [f"{params:,}", *map(summary, pair), f"{mean(ratios):.3f}"]
    cells += [
        f"{max(abs(value / mean(values) - 1) for value in values):.1%} ({stdev(values) / mean(values):.1%})"
        for values in (ratios, raw)
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runtime", choices=["eager", "compiled"], default="eager")
    parser.add_argument("--params", type=int, nargs="+", default=[100_000, 1_000_000, 20_000_000])
    parser.add_argument("--idle", action="store_true", help="with no training beside it")
    arguments = parser.parse_args()
    trainer = (
        None if arguments.idle else subprocess.Popen([sys.executable, "-c", TRAINER], stdout=subprocess.PIPE)
    )
    try:
        if trainer is not None:
            trainer.stdout.readline()
        print(f"{machine.cores()} cores of {machine.cpu().name}, {arguments.runtime}\n")
        print(
            "| Budget | Shallow | Deep | Ratio | Furthest from the mean (SD) | The same with no reference |"
        )
        print("|---" * 6 + "|")
        for params in arguments.params:
            compare(params, Serving(runtime=arguments.runtime))
        if trainer is not None and trainer.poll() is not None:
            sys.exit("the training job ended early, so these figures are not those of a busy machine")
    finally:
        if trainer is not None:
            trainer.kill()


if __name__ == "__main__":
    main()
