"""Queries through a running service, and storing a result, as a search grows.

    python benchmarks/store_speed.py [DATABASE ...] [--trials 10000 100000]

A DATABASE is an empty one's path or URL; by default a temporary SQLite file. The searches are made up:
shapes near 1M parameters, whose loss and latency follow their depth and size, with noise.
Each front is asked for just after a result was stored, as in a running search, and then again.
Figures are medians of wall time, in milliseconds.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from statistics import median

import httpx
import optuna

from nas import Layer, Shape, Spec
from nas.client.local import create_search
from nas.plugins.metric import Metric, Outcome
from nas.store import Reading, SearchWriter, Store, TrialRecord, tables

REPEATS, BATCH = 21, 5_000
METRICS = [
    Metric("loss", "loss", "nats", "min", "expensive", {}, {}, tokens=2**20, noisy=True, repeats=3),
    Metric("latency", "latency", "ms", "min", "timed", {}, {}, noisy=True, repeats=3),
    Metric("kv_cache", "kv_cache", "bytes", "min", "instant", {}, {}),
]
QUERIES = {"Stored front": {}, "Filtered front": {"where": "latency<=4ms and depth>=3"}}
layer = cache(Layer)


def made_up(rng: random.Random) -> Iterator[tuple[Shape, list[Reading]]]:
    seen = set()
    while True:
        depth = rng.randint(1, 12)
        width = 16 * max(1, round((1e6 / depth / rng.uniform(7, 22)) ** 0.5 / 16))
        widths = [width] + [16 * rng.randint(max(1, width // 40), width // 16) for _ in range(depth - 1)]
        ratio = rng.uniform(1, 6)
        layers = tuple(layer(size, 4 * round(size * ratio / 4), size // 16) for size in widths)
        if (shape := Shape(vocab=256, d_model=width, layers=layers)).id not in seen:
            seen.add(shape.id)
            yield shape, readings_of(shape, rng, seed=0)


def readings_of(shape: Shape, rng: random.Random, seed: int) -> list[Reading]:
    size, reference = (
        sum(block.width * (4 * block.width + 3 * block.d_ff) for block in shape.layers),
        rng.gauss(3, 0.1),
    )
    loss = 2.6 - 0.09 * math.log(size) + 0.15 / shape.depth + rng.gauss(0, 0.007)
    latency = reference * (0.1 + 0.12 * shape.depth + 1e-7 * size) * rng.gauss(1, 0.01)
    samples = [latency * rng.gauss(1, 0.01) for _ in range(5)]
    return [
        Reading("loss", 2**20, seed, Outcome("ok", loss, source="proxy")),
        Reading("latency", None, seed, Outcome("ok", latency, samples, reference, source="measured")),
        Reading("kv_cache", None, seed, Outcome("ok", shape.kv_bytes(1024), source="exact")),
    ]


def grow(store: Store, trials: Iterator[tuple[Shape, list[Reading]]], count: int) -> None:
    """Write the raw rows in bulk. The next writer to open works out all that follows from them."""
    search = store.head("big")
    for start in range(search.stats.trials, count, BATCH):
        rows = {table: [] for table in (tables.shapes, tables.trials, tables.measurements, tables.readings)}
        for id in range(start + 1, min(start + BATCH, count) + 1):
            shape, readings = next(trials)
            ours = {"search_id": search.id}
            rows[tables.shapes].append({"id": shape.id, "body": shape.to_dict()})
            trial = {
                "id": id,
                "shape_id": shape.id,
                "baseline": False,
                "state": "complete",
                "completed": time.time(),
            }
            rows[tables.trials].append(ours | trial | {"knobs": {"depth": shape.depth}})
            for number, (reading, metric) in enumerate(zip(readings, METRICS, strict=True), -3 * id):
                fixed = {
                    "id": number,
                    "key": f"{number:x}",
                    "setup": metric.name,
                    "shape_id": shape.id,
                    "seed": 0,
                }
                fixed |= {"objective": metric.name, "version": {}, "conditions": {}, "tokens": reading.tokens}
                rows[tables.measurements].append(
                    vars(reading.outcome) | fixed | {"created": datetime.now(UTC)}
                )
                link = {"trial_id": id, "metric": metric.name, "measurement_id": number, "reused": False}
                rows[tables.readings].append(ours | link)
        with store.database.writing() as connection:
            for table, batch in rows.items():
                connection.execute(table.insert(), batch)


@contextmanager
def service(location: str) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "nas", "serve", "--port", "0", "--jobs", "0"]
    with subprocess.Popen(
        command, env=os.environ | {"NAS_DB": location}, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = json.loads(process.stderr.readline())["url"]
            yield httpx.Client(base_url=f"{url}/api/v1/searches/big", timeout=60, trust_env=False)
        finally:
            process.terminate()


def milliseconds(work: Callable[..., object], *arguments: object, **keys: object) -> float:
    start = time.perf_counter()
    work(*arguments, **keys)
    return 1000 * (time.perf_counter() - start)


def ask(http: httpx.Client, query: dict[str, str]) -> None:
    http.get("/front", params=query).raise_for_status()


def optuna_front(writer: SearchWriter) -> float:
    """In memory, which is its quickest storage."""
    study = optuna.create_study(directions=["minimize"] * 3)
    points = writer.table().points(slice(None), [metric.name for metric in METRICS])
    study.add_trials(optuna.trial.create_trial(values=point) for point in points.tolist())
    return milliseconds(lambda: study.best_trials)


def measure(location: str, sizes: list[int], with_optuna: bool) -> None:
    store, rng = Store(location, pooled=True), random.Random(0)
    trials = made_up(rng)
    create_search(store, Spec(name="big"), Path.cwd(), fresh=False)
    writer = SearchWriter(store, "big")
    for metric in METRICS:
        writer.define(metric, {})
    writer.update(inputs={"baseline_objection": None})
    writer.close("finished", None)

    def complete(trial: TrialRecord, readings: list[Reading]) -> float:
        staging = milliseconds(writer.stage, trial, readings)
        return staging + milliseconds(writer.commit, trial, ("complete", None))

    for size in sizes:
        grow(store, trials, size)
        writer = SearchWriter(store, "big")
        if store.database.file is None:
            with store.database.writing() as connection:
                connection.exec_driver_sql(
                    "ANALYZE"
                )  # as autovacuum would have, had the rows come one by one
        times = defaultdict(list)
        with service(location) as http:
            for turn in range(REPEATS):
                for name, query in QUERIES.items():
                    shape, readings = next(trials)
                    times["new"].append(complete(writer.add_trial(shape, {}), readings))
                    for column in (name, f"{name} again"):
                        times[column].append(milliseconds(ask, http, query))
                member = writer.search.trials[rng.choice(sorted(writer.search.front)) - 1]
                times["repeat"].append(complete(member, readings_of(member.shape, rng, turn + 1)[:1]))
        cells = [f"{median(times[name]):.0f}, then {median(times[f'{name} again']):.0f}" for name in QUERIES]
        cells += [f"{median(times[name]):.1f}" for name in ("new", "repeat")]
        peer = f"{optuna_front(writer):,.0f}" if with_optuna else ""
        kind = store.database.url.get_backend_name()
        print(
            f"| {kind} | {size:,} | {len(writer.search.front)} | {' | '.join(cells)} | {peer} |", flush=True
        )
        writer.close("finished", None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("databases", nargs="*")
    parser.add_argument("--trials", type=int, nargs="+", default=[10_000, 100_000])
    given = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print("| Database | Trials | Front |", " | ".join(QUERIES), "| Storing a trial | A repeat | Optuna |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for index, location in enumerate(given.databases or [f"{folder}/nas.db"]):
            measure(location, sorted(given.trials), with_optuna=not index)


if __name__ == "__main__":
    main()
