"""The manual's commands run as they are written."""

import os
import re
import shlex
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
if [ "$1" = search ] && [ ! -f "$2" ]; then shift; exec {NAS} search $spec "$@"; fi
exec {NAS} "$@"
"""
SHORT = "[proxy]\ntokens = 8000\nseeds = 1\n[run]\ntrials = 2\n"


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

    def follow(page):
        printed = {}
        for name, language, text in BLOCK.findall((ROOT / page).read_text()):
            if name:
                text = re.sub(r'(?m)^tokens = "\w+"', "tokens = 8000\nseeds = 2", text)
                save(here / name, re.sub(r"(?m)^trials = \d+", "trials = 3", text))
            elif language == "python":
                printed["python"] = run(sys.executable, "-c", text)
            elif language == "sh":
                lines = (shlex.join(shlex.split(line, comments=True)) for line in text.splitlines())
                printed |= {line: command(line) for line in lines}
        return printed

    return follow


def test_the_readme(follow, here):
    printed = follow("README.md")
    assert "Recommended: " in printed["make search"] and "pytest" in printed["make test"]
    assert "the loss at full size after 600B" in printed["nas search --baseline smollm2-135m --tokens 600B"]
    assert '"mine"' in printed["nas serve"]
    assert nas.load_shape(here / "model") == nas.load("mine").pick().shape


def test_the_tutorial(follow, here):
    printed = follow("docs/tutorial.md")
    search = nas.load("first")
    chosen = search.pick()
    assert chosen.why in printed["nas search spec.toml"]
    assert 1 < chosen.metrics["download"].value < 2 and (here / "first.html").stat().st_size > 10**6
    assert printed["python"].startswith(f"{chosen.params.total:,} parameters to train\nIt was")
    assert nas.load_shape(here / "proxy") == chosen.proxy_shape
