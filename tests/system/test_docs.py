"""The manual's commands run as they are written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from corpora import prose, save
from searching import NAS
from serving import service

import nas

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w*)\n(.*?)```", re.DOTALL)
# The real command. A search that names no spec gets a short one, in place of the defaults' minutes.
SHORTENED = f"""#!/bin/sh
case "$*" in *--baseline*) spec=small.toml;; *) spec=short.toml;; esac
if [ "$1" = search ] && [ ! -f "$2" ]; then shift; exec {NAS} search $spec "$@" --trials 2; fi
exec {NAS} "$@"
"""
SHORT = "[proxy]\ntokens = 8000\nseeds = 1\n[run]\ntrials = 2\n[objective.latency]\nseconds = 0\n"


@pytest.fixture
def follow(here):
    """Does what a page says, with less training, and gives what each command or script printed."""
    save(here / "corpus/text.txt", prose(200_000))
    save(here / "short.toml", SHORT)
    save(here / "small.toml", SHORT.replace("[run]", 'params = "30k"\n[run]'))
    save(here / ".venv/bin/nas", SHORTENED).chmod(0o755)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy2(ROOT / name, here)
    (here / ".venv/.installed").touch()
    env = os.environ | {"PATH": f"{here}/.venv/bin:{os.environ['PATH']}", "MAKEFLAGS": "", "VENV": ".venv"}

    def run(*arguments):
        done = subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, f"{arguments[-1]}\n{done.stderr}"
        return done.stdout

    def command(line):
        if line == "nas serve":  # on a free port
            with service(here) as running:
                return httpx.get(f"{running.url}/api/v1/searches", trust_env=False).text
        # That one is running now, and must not start again.
        return run("make", "--dry-run", "test") if line == "make test" else run("sh", "-c", line)

    def follow(page, start=""):
        printed, whole = {}, (ROOT / page).read_text()
        for name, language, text in BLOCK.findall(whole[whole.index(start) :]):
            if name:
                text = re.sub(r'(?m)^tokens = "\w+"', "tokens = 8000\nseeds = 2", text)
                save(here / name, re.sub(r"(?m)^trials = \d+", "trials = 3", text))
            elif language == "python":
                printed["python"] = run(sys.executable, "-c", text)
            elif language == "sh":
                lines = (line.partition("  #")[0].strip() for line in text.replace("\\\n", "").splitlines())
                printed |= {line: command(line) for line in lines}
        return printed

    return follow


def test_the_readme(follow, here):
    printed = follow("README.md")
    answer, timed = printed["make search"], nas.load("search-1").trial(1).metrics["latency"]
    assert "Recommended: " in answer and "the loss at full size after 600B" in answer
    assert (timed.source, timed.conditions["runtime"]) == ("measured", "onnxruntime")
    assert "pytest" in printed["make test"] and '"mine"' in printed["nas serve"]
    assert nas.load_shape(here / "model") == nas.load("mine").pick().shape


def test_the_readme_gives_the_command_that_make_runs():
    def words(file):
        return (ROOT / file).read_text().replace("\\\n", "").split()

    recipe = words("Makefile")
    command = recipe[recipe.index("$(VENV)/bin/nas") + 1 : recipe.index("test:")]
    assert " ".join(["nas", *command]) in " ".join(words("README.md"))


def test_the_data_centre_study(follow, here):
    shutil.copy(ROOT / "examples/data-centre/spec.toml", here)
    *_, front, _, _, plan = follow("docs/case-studies.md", "## In a data centre").values()
    assert "Recommended: trial 5, new routed" in front
    assert "about 200 GPU-hours, of the 200 h allowed" in plan


def test_the_tutorial(follow, here):
    printed = follow("docs/tutorial.md")
    search = nas.load("first")
    chosen = search.pick()
    assert chosen.why in printed["nas search spec.toml"]
    assert 1 < chosen.metrics["download"].value < 2 and (here / "first.html").stat().st_size > 10**6
    assert printed["python"].startswith(f"{chosen.params.total:,} parameters to train\nIt was")
    assert nas.load_shape(here / "proxy") == chosen.proxy_shape
