"""Real services and job runners, started as a user starts them."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
from searching import NAS

TOKEN = "the token of this service"

# An objective that holds a search at the trial whose number is in the file `gate`, and needs no Ray.
GATE = """
import pathlib
import time

import nas


@nas.objective(timeout=600)
def held(candidate):
    trials = pathlib.Path("trials")
    trials.mkdir(exist_ok=True)
    (trials / candidate.shape.id).touch()
    while len(list(trials.iterdir())) >= int(pathlib.Path("gate").read_text() or 0):
        time.sleep(0.1)
    return 1
"""


def gated(folder, name, trial, trials=6):
    """The spec of a search that waits at this trial, for a service whose data folder is `folder`."""
    (folder / "gate.py").write_text(GATE)
    (folder / "gate").write_text(str(trial))
    shutil.rmtree(folder / "trials", ignore_errors=True)
    run = {"trials": trials, "sampler": "random"}
    return {
        "name": name,
        "plugins": ["gate.py"],
        "objectives": ["flops", "kv_cache"],
        "track": ["held"],
        "objective": {"held": {"search": name}},  # so that no other search's values are reused
        "run": run,
    }


def until(condition, seconds=120):
    """The condition's first true value."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "waited too long"
        time.sleep(0.1)
    return value


@contextmanager
def started(log, *arguments, env=None):
    """A `nas` command that runs until the block ends, writing to the file `log`."""
    with log.open("w") as file:
        process = subprocess.Popen(
            [NAS, *map(str, arguments)],
            cwd=log.parent,
            stdout=file,
            stderr=file,
            env=os.environ | (env or {}),
        )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()


@contextmanager
def service(folder, *arguments, env=None):
    """`nas serve` on a free port, in `folder`. It gives the process, with its `url` and its `log` file."""
    log = folder / f"service-{time.monotonic_ns()}.log"
    with started(log, "serve", "--port", 0, *arguments, env=env) as process:
        found = until(lambda: re.search('"url": "(.+?)"', log.read_text()) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        process.url, process.log = found[1], log
        yield process


def client_of(url, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=f"{url}/api/v1", headers=headers, timeout=120, trust_env=False)
