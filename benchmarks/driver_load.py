"""How many GPUs one driver keeps busy: a search whose trials only sleep, on a cluster with declared GPUs.

    python benchmarks/driver_load.py [--gpus 64] [--seconds 30] [--trials 320]

It needs the `dev` extra, and about 15 GB of memory for 64 workers. The steady state lasts from when every
GPU has had a trial until the last trial starts.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import nas
from nas.hardware import machine

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from clusters import cluster


@nas.objective(expensive=True)
def sleep(candidate: nas.Candidate) -> nas.Measurement:
    start = time.time()
    time.sleep(
        candidate.options["seconds"] * np.random.default_rng(int(candidate.shape.id, 16)).uniform(0.5, 1.5)
    )
    facts = {"start": start, "end": time.time(), "gpu": os.environ["CUDA_VISIBLE_DEVICES"]}
    return nas.Measurement(1 + 1 / candidate.shape.depth, details=facts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("gpus", 64), ("seconds", 30), ("trials", 320)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given, used = parser.parse_args(), []

    def watch(_: object) -> None:
        for child in psutil.Process().children():
            if "nas.engine.search.driver" in child.cmdline():
                used.append((time.time(), sum(child.cpu_times()[:2])))

    with cluster() as pool, tempfile.TemporaryDirectory() as folder:
        pool.add("gpus", cpus=given.gpus, gpus=given.gpus).ready()
        os.environ["RAY_AUTH_TOKEN"] = pool.token
        spec = {
            "objectives": [sleep, "flops", "kv_cache"],
            "budget": {"params": "100M"},
            "objective": {"sleep": {"seconds": given.seconds}},
            "run": {"ray": pool.address, "trials": given.trials},
        }
        search = nas.search(spec, db=Path(folder, "nas.db"), progress=watch)
        found = (reading for trial in search.trials() for reading in search.measurements(trial.id))
        runs = [
            reading["details"]
            for reading in found
            if reading["metric"] == "sleep" and reading["state"] == "ok"
        ]

    starts, ends = (np.array([run[key] for run in runs]) for key in ("start", "end"))
    gpus = {run["gpu"] for run in runs}
    first, last = max(min(run["start"] for run in runs if run["gpu"] == gpu) for gpu in gpus), starts.max()
    busy = (ends.clip(first, last) - starts.clip(first, last)).sum() / (last - first)
    count = np.count_nonzero((first < ends) & (ends <= last))
    (cost,) = np.diff(np.interp([first, last], *zip(*used, strict=True)))
    print(f"{machine.cores()} cores of {machine.cpu().name}; {len(runs)} trials on {len(gpus)} GPUs")
    print(
        f"Steady state: {last - first:.0f} s, {count} trials, {busy:.1f} GPUs busy ({busy / given.gpus:.1%})"
    )
    print(f"The driver's CPU time: {cost / count:.3f} s a trial, {cost / (last - first):.0%} of a core")


if __name__ == "__main__":
    main()
