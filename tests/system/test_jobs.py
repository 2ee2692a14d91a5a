"""Jobs outlive the service and the runners that run them."""

import json
import re
import signal

import psutil
from databases import execute
from serving import gated, service, started, until

import nas
from nas.store.database import database_url


def test_a_job_carries_on_after_restarts_and_on_another_runner(database, here):
    spec, flags = gated(here, "job", trial=2, trials=5), ["--data-dir", here, "--plugin", "gate.py"]

    def reach(count):
        (here / "gate").write_text(str(count + 1))
        until(
            lambda: (found := nas.load("job").summary())["counts"]["complete"] == count and found["progress"]
        )

    with service(here, *flags) as first:
        nas.search(spec, server=first.url, detach=True)
        reach(1)
    assert nas.load("job").state == "queued"

    with service(here, *flags) as second:
        reach(2)
        family = psutil.Process(second.pid).children(recursive=True)
        second.kill()
    _, alive = psutil.wait_procs(family, timeout=30)
    assert family and not [member for member in alive if member.status() != psutil.STATUS_ZOMBIE]

    with started(log := here / "worker.log", "worker"):
        reach(3)
        psutil.Process(int(re.search(r"in process (\d+)", log.read_text())[1])).send_signal(signal.SIGKILL)
        (here / "gate").write_text("99")
        search = nas.load("job").wait(120, progress=False)
    assert [trial.state for trial in search.trials()] == ["complete"] * 5
    assert execute(database, "SELECT count(*), count(DISTINCT key) FROM nas_measurements") == [(15, 15)]
    if password := database_url(database).password:
        assert [password in log.read_text() for log in here.glob("*.log")] == [False] * 3


def test_a_search_in_the_foreground_is_cancelled_from_elsewhere(here):
    (here / "spec.json").write_text(json.dumps(gated(here, "job", trial=2)))
    with started(log := here / "search.log", "search", "spec.json") as process:
        until(lambda: nas.searches() and nas.load("job").summary()["counts"]["complete"])
        assert nas.load("job").cancel().state == "cancelled"
        assert process.wait(120) == 1 and "was cancelled" in log.read_text()
