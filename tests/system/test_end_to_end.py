"""Searches on the embedded Ray: its network use, Ctrl-C, and the sharing of a GPU."""

import ipaddress
import itertools
import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from searching import NAS, run, toy_spec
from shapes import uniform

import nas
from nas.hardware import machine


def start_until(condition):
    """Start the slow toy search, with none of Ray's settings inherited, and wait for the condition."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job would pass on SIG_IGN
    process = subprocess.Popen([NAS, "search", "spec.json"], env=env, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, before)
    while not (nas.searches() and condition(nas.load("toy").summary()["counts"])):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.5)
    return process, psutil.Process(process.pid).children(recursive=True)


def assert_all_end(family):
    _, alive = psutil.wait_procs(family, timeout=30)
    assert not [member for member in alive if member.status() != psutil.STATUS_ZOMBIE]


def test_ray_stays_on_loopback_and_a_search_survives_ctrl_c(here):
    spec = toy_spec(objectives=["quality", "kv_cache"], run={"trials": 12}, proxy={"seeds": 1})
    slow = (
        "    while len(nas.load('toy').trials()) > int(open('gate').read()): "
        "__import__('time').sleep(1)\n    luck ="
    )
    (here / "toy.py").write_text((here / "toy.py").read_text().replace("    luck =", slow))
    (here / "spec.json").write_text(json.dumps(spec | {"run": spec["run"] | {"workers": 1}}))

    (here / "gate").write_text("3")
    process, family = start_until(lambda counts: counts["complete"] == 3 and counts["running"])
    raylet = next(member for member in family if member.name() == "raylet").environ()
    assert (Path(raylet["HOME"]) / "ray_bootstrap_config.yaml").read_text().strip() == "{}"
    keys = ("RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_REPORT_URL", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    assert [raylet[key] for key in keys] == ["0", "disabled", "0"]
    addresses = set()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            addresses |= {
                end.ip for link in member.net_connections() for end in (link.laddr, link.raddr) if end
            }
    assert addresses and all(
        ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses
    )
    assert "is being run by" in run("resume", "toy").stderr

    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 130 and "nas resume toy" in errors and "Traceback" not in errors
    assert_all_end(family)
    assert not Path(raylet["HOME"]).exists()
    kept = [trial.to_dict()["metrics"] for trial in nas.load("toy").trials()[:3]]

    (here / "gate").write_text("99")
    assert run("resume", "toy").returncode == 0
    trials = nas.load("toy").trials()
    assert [trial.state for trial in trials] == ["complete"] * 12
    assert [trial.to_dict()["metrics"] for trial in trials[:3]] == kept


@pytest.mark.skipif(machine.cores() < 2, reason="needs two cores")
def test_trials_share_a_gpu_and_timing_has_it_alone(here, monkeypatch):
    """The GPU is only declared to Ray, which is enough to test the scheduling."""
    monkeypatch.setattr(machine, "gpus", lambda: (machine.Device("declared", 2**33),))

    def work(seconds):
        start = time.time()
        time.sleep(seconds)
        facts = {
            "start": start,
            "end": time.time(),
            "pid": os.getpid(),
            "gpu": os.environ["CUDA_VISIBLE_DEVICES"],
        }
        return nas.Measurement(1, details=facts)

    @nas.objective(expensive=True)
    def training(candidate):
        return work(4)

    @nas.objective(exclusive=True, resources={"gpu": 0.1})
    def timing(candidate):
        return work(0.2)

    shapes = [uniform(depth).to_dict() for depth in (1, 2, 3, 4)]
    spec = {
        "objectives": [training, timing],
        "space": {"kind": "list", "shapes": shapes},
        "run": {"gpus_per_trial": 0.5},
    }
    search = nas.search(spec, progress=False)
    assert [trial.state for trial in search.trials()] == ["complete"] * 4
    runs = [row["details"] | {"name": row["metric"]} for id in range(1, 5) for row in search.measurements(id)]
    assert {facts["gpu"] for facts in runs} == {"0"}
    together = {
        (a["name"], b["name"])
        for a, b in itertools.combinations(runs, 2)
        if a["start"] < b["end"] and b["start"] < a["end"]
    }
    assert together == {("training", "training")}
