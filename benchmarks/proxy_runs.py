"""Train the runs behind proxy_report.py and the search benchmark, adding them to results/proxy_runs.csv.

    python benchmarks/proxy_runs.py NOVELS [fidelity rates efficiency table scale]

Runs that are already in the file are skipped, so this can be stopped and started again. It uses one
thread: start one copy for each core, and they share the work.
"""

import argparse
import csv
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from nas_search_spaces.width_schedule import WidthSchedule

from nas.data import Corpus, prepare
from nas.errors import Infeasible
from nas.hashing import digest
from nas.plugins import Budget, Draw, draw_shapes
from nas.settings import Proxy
from nas.shape import Shape
from nas.shape.shrinking import Shrinking
from nas.training.report import RECIPE_VERSION

RUNS = Path(__file__).parent / "results" / "proxy_runs.csv"
SHAPES = RUNS.with_name("proxy_shapes.jsonl")
SCRATCH = Path(tempfile.gettempdir()) / "nas-proxy-runs"

FULL = 2**20
RUNGS = (FULL // 16, FULL // 4, FULL)
DRAWN = [f"draw-{index}" for index in range(100)]
FIDELITY_SHAPES = DRAWN[:24]
# No short run shares a seed, and so its luck, with the long runs that it is judged by.
LONG_SEEDS, SHORT_SEEDS = (0, 1), {FULL // 16: (2, 3, 4), FULL // 4: (2,)}

# Size, depth and schedule of the shapes whose learning rates are swept.
SWEPT = {
    "wide-100k": (100_000, 1, "uniform"),
    "deep-100k": (100_000, 8, "uniform"),
    "hourglass-100k": (100_000, 5, "hourglass"),
    "wide-800k": (800_000, 2, "uniform"),
    "deep-800k": (800_000, 14, "uniform"),
    "hourglass-800k": (800_000, 6, "hourglass"),
}
SMALL_SWEPT = [name for name in SWEPT if name.endswith("100k")]
SWEEP_SCALES, SWEEP_TOKENS = (0.33, 1.0, 3.0), FULL // 2
PLAIN_SCALES, EFFICIENCY_TOKENS = (0.5, 1.0, 2.0, 4.0), (FULL // 4, FULL // 3)

# A dozen shapes, each at full size and as the proxy that `proxy.params` makes of it.
LARGE, SMALL, PAIRS, REPEATED = 500_000, 50_000, range(12), range(4)
LARGE_TOKENS, SMALL_TOKENS, SMALL_SEEDS = 2 * FULL, (FULL // 5, FULL), (2,)


class Run(NamedTuple):
    shape: str
    recipe: str  # muon, adamw, or plain: see plain_adamw.py
    tokens: int
    seed: int = 0
    lr_scale: float = 1.0


def fidelity() -> Iterator[Run]:
    for recipe in ("muon", "plain"):
        for tokens, seeds in [*SHORT_SEEDS.items(), (FULL, LONG_SEEDS)]:
            for seed, shape in product(seeds[:1] if recipe == "plain" else seeds, FIDELITY_SHAPES):
                yield Run(shape, recipe, tokens, seed)


def rates() -> Iterator[Run]:
    for recipe, shape, scale in product(("muon", "adamw"), SWEPT, SWEEP_SCALES):
        yield Run(shape, recipe, SWEEP_TOKENS, lr_scale=scale)


def efficiency() -> Iterator[Run]:
    for shape in SMALL_SWEPT:
        yield from (Run(shape, "plain", FULL, lr_scale=scale) for scale in PLAIN_SCALES)
        yield from (Run(shape, "muon", tokens) for tokens in EFFICIENCY_TOKENS)


def table() -> Iterator[Run]:
    return (Run(shape, "muon", tokens) for tokens, shape in product(RUNGS, DRAWN))


def scale() -> Iterator[Run]:
    yield from (Run(f"large-{index}", "muon", LARGE_TOKENS) for index in PAIRS)
    yield from (Run(f"large-{index}", "muon", LARGE_TOKENS, seed=1) for index in REPEATED)
    for seed, tokens, index in product(SMALL_SEEDS, SMALL_TOKENS, PAIRS):
        yield Run(f"small-{index}", "muon", tokens, seed)


EXPERIMENTS: dict[str, Callable[[], Iterator[Run]]] = {
    experiment.__name__: experiment for experiment in (rates, efficiency, table, fidelity, scale)
}


@cache
def shapes() -> dict[str, Draw]:
    """Knob values and shape by name. They are drawn once and kept, in case the space changes."""
    if not SHAPES.exists():
        rows = (
            {"name": name, "values": draw.values, "shape": draw.shape.to_dict()} for name, draw in _draw()
        )
        SHAPES.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
    stored = map(json.loads, SHAPES.read_text().splitlines())
    return {row["name"]: Draw(row["values"], Shape.from_dict(row["shape"])) for row in stored}


def _draw() -> Iterator[tuple[str, Draw]]:
    space = WidthSchedule()
    drawn = draw_shapes(space, Budget(100_000), len(DRAWN), seed=0)
    yield from zip(DRAWN, drawn, strict=True)
    for name, (size, depth, schedule) in SWEPT.items():
        knobs = {"depth": depth, "schedule": schedule, "ff_ratio": 2.5, "turn": 0.75, "ratio": 0.4}
        values = drawn[0].values | knobs
        yield name, Draw(values, space.build(values, Budget(size)))
    shrink = Shrinking.to(SMALL, space.baseline(Budget(LARGE)), 256, Proxy.context)
    for index, draw in zip(PAIRS, draw_shapes(space, Budget(LARGE), len(PAIRS), seed=0), strict=True):
        yield f"large-{index}", draw
        yield f"small-{index}", Draw(draw.values, shrink(draw.shape))


def losses() -> dict[Run, float]:
    """The finished runs of the current recipes. One that diverged has an infinite loss."""
    found = {}
    for row in csv.DictReader(RUNS.read_text().splitlines() if RUNS.exists() else []):
        if row["version"] == RECIPE_VERSION:
            run = Run(
                row["shape"], row["recipe"], int(row["tokens"]), int(row["seed"]), float(row["lr_scale"])
            )
            found[run] = float(row["loss"])
    return found


def train_once(run: Run, corpus: Corpus) -> float:
    # PyTorch loads only here, so that reading the results is quick.
    from plain_adamw import plain_recipe

    from nas.training.loop import Checkpoint
    from nas.training.recipes import new_model, optimizers_for
    from nas.training.run import steps_for, train_model

    shape, proxy = shapes()[run.shape].shape, Proxy(lr_scale=run.lr_scale)
    steps = steps_for(shape, proxy, run.tokens)
    if run.recipe == "plain":
        model, optimizers = plain_recipe(shape, proxy, steps, run.seed)
    else:
        model = new_model(shape, proxy, run.seed)
        optimizers = optimizers_for(model, replace(proxy, recipe=run.recipe))
    # Losses of the swept shapes are compared across lengths, so all are on the longest runs' windows.
    validated_as = FULL if run.shape in SWEPT else run.tokens
    # A longer run goes on from a shorter one, to the same result, but plain's warm-up depends on its length.
    identity = digest([RECIPE_VERSION, corpus.fingerprint, run._replace(tokens=0)])
    saved = None if run.recipe == "plain" else Checkpoint(SCRATCH / f"{identity}.pt", identity)
    return train_model(
        model, optimizers, corpus, proxy, steps, run.seed, validated_as=validated_as, checkpoint=saved
    ).loss


def measure(run: Run, corpus: Corpus) -> None:
    start = time.process_time()
    try:
        loss = train_once(run, corpus)
    except Infeasible:
        loss = math.inf
    row = [*run, f"{loss:.5f}", f"{time.process_time() - start:.1f}", RECIPE_VERSION]
    with RUNS.open("a") as file:
        header = [] if file.tell() else [[*Run._fields, "loss", "cpu_seconds", "version"]]
        csv.writer(file, lineterminator="\n").writerows([*header, row])
    print(*row, flush=True)


def work_through(runs: Iterator[Run], corpus: Corpus) -> None:
    SCRATCH.mkdir(exist_ok=True)
    with FileLock(SCRATCH / "shapes"):
        shapes()
    for run in runs:
        try:
            with FileLock(SCRATCH / digest(run), timeout=0):
                if run not in losses():
                    measure(run, corpus)
        except Timeout:
            continue  # another copy has this run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder of text")
    parser.add_argument("experiments", nargs="*", help=f"of {', '.join(EXPERIMENTS)}; all by default")
    arguments = parser.parse_args()
    if strangers := set(arguments.experiments) - set(EXPERIMENTS):
        parser.error(f"unknown experiments: {', '.join(strangers)}")
    corpus = prepare(arguments.data)
    for name in arguments.experiments or EXPERIMENTS:
        work_through(EXPERIMENTS[name](), corpus)


if __name__ == "__main__":
    main()
