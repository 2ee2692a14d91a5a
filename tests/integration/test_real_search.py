"""One real search: the installed command, Ray, the trainer and the timer."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from searching import brute_force_front, run

import nas

ROOT = Path(__file__).parents[2]
OBJECTIVES = """
import os
import nas

@nas.objective(needs="trained")
def gain(candidate):
    print("not a result")
    value = candidate.trained.norm.weight.mean()
    return nas.Measurement(value, details={"home": os.environ["HOME"], "nas": nas.__file__})
"""
SPEC = """
name = "real"
plugins = ["objectives.py"]
track = ["gain"]
[proxy]
tokens = "24k"
seeds = 2
[run]
trials = 4
"""


def install_wheel(folder):
    """A new environment with the wheel, and this one's libraries."""
    source = folder / "source"
    for name in ("nas", "objectives", "search_spaces"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, source], check=True)
    shutil.rmtree(source)
    venv.create(folder / "venv", symlinks=True)
    subprocess.run(
        [*pip, "--python", folder / "venv/bin/python", "install", *offline, *folder.glob("*.whl")], check=True
    )
    libraries = str(Path(pytest.__file__).parents[1])
    (next(folder.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(libraries)
    return folder / "venv/bin/nas"


def test_an_installed_wheel_runs_a_search_beside_the_users_own_files(here, tmp_path_factory):
    installed = tmp_path_factory.mktemp("installed")
    (here / "objectives.py").write_text(OBJECTIVES)
    (here / "random.py").write_text("raise SystemExit('a file in the working folder hid a library')")
    (here / "spec.toml").write_text(SPEC)
    result = run("search", "spec.toml", "--format", "json", program=install_wheel(installed))
    assert result.returncode == 0, result.stderr
    assert "trial 1 " in result.stderr

    search = nas.load("real")
    trials, front = search.trials(), json.loads(result.stdout)["trials"]
    assert [trial.state for trial in trials] == ["complete"] * 4
    points = {
        trial.id: [trial.metrics[name].value for name in ("loss", "latency", "kv_cache")] for trial in trials
    }
    assert {trial["id"] for trial in front} == set(search.summary()["front"]) == brute_force_front(points)
    for trial in front:
        loss, latency = trial["metrics"]["loss"], trial["metrics"]["latency"]
        assert 1 < loss["value"] < 3.5 and loss["low"] < loss["value"] < loss["high"] and loss["n"] == 2
        assert latency["source"] == "measured" and latency["n"] >= 3 and latency["conditions"]["hardware"]
    details = {row["metric"]: row["details"] for row in search.measurements(1)}
    assert details["loss"]["curve"][0][1] > details["loss"]["curve"][-1][1]
    assert details["gain"]["home"] == os.environ["HOME"] and details["gain"]["nas"].startswith(str(installed))
