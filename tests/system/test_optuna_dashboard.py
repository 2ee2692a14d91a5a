"""An exported study, in Optuna's own dashboard."""

import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
from searching import toy_spec
from serving import until

import nas

NAME = "=[bold]it's; --?#%41"


def test_optuna_dashboard_opens_the_study(inline):
    search = nas.search(toy_spec(name=NAME, run={"trials": 20}), progress=False)
    search.to_optuna("study.db")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = Path(sys.executable).with_name("optuna-dashboard")

    def shown():
        with suppress(httpx.ConnectError):
            return httpx.get(f"http://127.0.0.1:{port}/api/studies/1", timeout=60, trust_env=False).json()

    with subprocess.Popen([program, "sqlite:///study.db", "--port", str(port), "--quiet"]) as dashboard:
        try:
            study = until(shown)
        finally:
            dashboard.kill()
    assert (study["name"], len(study["trials"]), len(study["best_trials"])) == (NAME, 20, len(search.front()))
