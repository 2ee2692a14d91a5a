"""The fault harness: real searches in real processes, and seeded moments at which to break them."""

import json
import os
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from auditing import audit, measurements
from searching import NAS
from serving import until

import nas

TRIALS = 10
PLUGIN = """
import os, random, time

import nas


def work(candidate):
    luck = random.Random(f"{candidate.shape.id} {candidate.seed} {candidate.tokens}")
    time.sleep(luck.uniform(0, 0.3))
    while os.path.exists("hold"):
        time.sleep(0.1)
    return 1 + 1 / candidate.shape.depth + 10 / candidate.tokens**0.5 + luck.gauss(0, 0.05)


on_ray = nas.objective(name="on_ray", expensive=True, fidelity=True, noisy=True)(work)
in_driver = nas.objective(name="in_driver", timeout=600)(work)
"""


class Subject:
    """A search to break, in the working folder. Without `ray`, it starts in a third of the time."""

    def __init__(self, database, ray):
        self.database, self.name = database, f"subject-{uuid.uuid4().hex[:8]}"
        self.seen = set()
        work = "on_ray" if ray else "in_driver"
        self.spec = {
            "name": self.name,
            "plugins": ["subject.py"],
            "objectives": [work if ray else "flops", "kv_cache"],
            "track": [] if ray else [work],
            "objective": {work: {"search": self.name}},  # so that no other search's values are reused
            "proxy": {"tokens": "64k", "rungs": 2, "seeds": 2},
            "run": {"trials": TRIALS, "sampler": "random"},
        }
        Path("subject.py").write_text(PLUGIN)
        Path("subject.json").write_text(json.dumps(self.spec))

    def summary(self):
        with suppress(nas.NasError):
            return nas.load(self.name, db=self.database).summary()

    @property
    def finished(self):
        return (self.summary() or {}).get("state") == "finished"

    def start(self):
        """`nas search` the first time, and then `nas resume`."""
        arguments = ["resume", self.name] if self.summary() else ["search", "subject.json"]
        return Owner(*arguments, "--db", self.database)

    def look(self):
        """Note what is stored by now, which must never be lost. Gives how much of it is this search's."""
        if not (summary := self.summary()):
            return 0
        self.seen |= measurements(self.database)
        return summary["measurements"]

    def await_results(self, owner, count=1):
        wanted = self.look() + count
        until(lambda: self.look() >= wanted or self.finished or owner.process.poll() is not None, seconds=300)

    def audit(self):
        return audit(self.database, self.name, TRIALS, self.seen)


class Owner:
    """A `nas` command, with every process that comes of it. They are known by a mark in their environment."""

    def __init__(self, *arguments):
        self._mark, self._sessions = uuid.uuid4().hex, set()
        self.log = Path(f"{arguments[0]}-{self._mark}.log").absolute()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [NAS, *map(str, arguments)], stdout=log, stderr=log, env=os.environ | {"OWNER": self._mark}
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def family(self):
        """Ray overwrites the environment of some of its processes, so those of known sessions count too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                session = os.getsid(process.pid)
                if session in self._sessions or process.environ().get("OWNER") == self._mark:
                    self._sessions |= {session} - {os.getsid(0)}
                    if process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found

    def drivers(self):
        found = []
        for process in self.family():
            with suppress(psutil.Error, OSError):
                leads = os.getsid(process.pid) == process.pid
                if leads and "nas.engine.search.driver" in process.cmdline():
                    found.append(process)
        return found

    def ends_well(self):
        assert self.process.wait(600) == 0, self.log.read_text()

    def kill(self, command, drivers):
        """SIGKILL the command, its drivers, or both. Gives the seconds until none of the rest is left."""
        victims = self.drivers() if drivers else []
        if command or not victims:
            self.process.kill()
        for process in victims:
            with suppress(psutil.Error):
                process.kill()
        start = time.monotonic()
        while left := self.family():
            assert time.monotonic() - start < 30, f"these outlived their owner: {left}"
            time.sleep(0.2)
        return time.monotonic() - start


def await_a_moment(subject, owner, luck, early):
    """Some time in the start-up, or else some time after one of the next results."""
    if early:
        time.sleep(luck.uniform(0.5, 10))
    else:
        subject.await_results(owner, luck.randint(1, 20))
        time.sleep(luck.uniform(0, 0.5))
