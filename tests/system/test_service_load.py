"""The service under generated requests, and under many readers at once."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from searching import toy_spec
from serving import TOKEN, client_of, service, until

import nas


@pytest.fixture
def served(inline, here):
    """A service that runs no job, with one finished search."""
    nas.search(toy_spec(), progress=False)
    (data := here / "data").mkdir()
    flags = ["--jobs", 0, "--data-dir", data, "--plugin", "toy.py"]
    with service(here, *flags, env={"NAS_TOKEN": TOKEN}) as process:
        yield process
    assert TOKEN not in process.log.read_text() and "Traceback" not in process.log.read_text()


def test_schemathesis_finds_no_fault(served, tmp_path):
    """Most requests name a real search. None deletes it."""
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.names]\nvalues = ["toy"]\n'
        '[parameters]\n"path.name" = { dictionary = "names", probability = 0.7 }\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    flags = f"--checks {checks} --max-examples 15 --seed 1 --phases examples,fuzzing --exclude-method DELETE"
    flags += " --request-timeout 300"
    program = Path(sys.executable).with_name("schemathesis")
    result = subprocess.run(
        [
            program,
            "run",
            f"{served.url}/openapi.json",
            "-H",
            f"Authorization: Bearer {TOKEN}",
            *flags.split(),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout


def test_fifty_readers_during_a_search(database, here):
    routes = ["", "/front", "/front?where=depth>1&ranks=2", "/trials?limit=5", "/check"]
    with service(here) as process, client_of(process.url) as http:
        http.post(
            "/searches",
            json={
                "name": "busy",
                "objectives": ["flops", "kv_cache"],
                "run": {"trials": 500, "sampler": "random"},
            },
        )
        goal = until(lambda: http.get("/searches/busy").json()["counts"]["complete"]) + 20

        def read(number):
            for turn in count(number):
                http.get(f"/searches/busy{routes[turn % len(routes)]}").raise_for_status()
                summary = http.get("/searches/busy").raise_for_status().json()
                assert summary["active"]
                if summary["counts"]["complete"] >= goal:
                    return

        with ThreadPoolExecutor(50) as pool:
            list(pool.map(read, range(50)))
        http.post("/searches/busy/cancel").raise_for_status()
    assert nas.load("busy").summary()["counts"]["complete"] >= goal
