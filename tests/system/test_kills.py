"""`kill -9` at seeded moments of searches on Ray. `--kills 30` is the long form."""

import json
import random
import re
from contextlib import ExitStack

import pytest
from auditing import measurements
from faults import Owner, Subject, await_a_moment
from serving import service, until

import nas


def start_service(subject):
    owner = Owner("serve", "--port", 0, "--data-dir", ".", "--plugin", "subject.py")
    if not subject.summary():
        url = until(lambda: re.search('"url": "(.+?)"', owner.log.read_text()))[1]
        nas.search(subject.spec, server=url, detach=True)
    return owner


@pytest.mark.parametrize(
    ("database", "victim"),
    [("sqlite", "driver"), ("sqlite", "service"), ("postgresql", "runner")],
    indirect=["database"],
)
def test_nothing_is_lost_and_no_process_is_left(database, victim, here, request, capsys):
    kills, seed = request.config.getoption("kills"), request.config.getoption("fault_seed")
    luck, waits, subjects = random.Random(f"{seed} {victim}"), [], [Subject(database, ray=True)]
    with ExitStack() as stack:
        if victim == "runner":
            front_desk = stack.enter_context(
                service(here, "--jobs", 0, "--data-dir", here, "--plugin", "subject.py")
            )

        def start(subject):
            if victim == "runner" and not subject.summary():
                nas.search(subject.spec, server=front_desk.url, detach=True)
            starters = {
                "driver": Subject.start,
                "service": start_service,
                "runner": lambda _: Owner("worker"),
            }
            return starters[victim](subject)

        while len(waits) < kills:
            if subjects[-1].finished:
                subjects[-1].audit()
                subjects.append(Subject(database, ray=True))
            with start(subject := subjects[-1]) as owner:
                await_a_moment(subject, owner, luck, early=len(waits) % 3 == 1)
                if owner.process.poll() is not None:
                    owner.ends_well()
                    continue
                # A service whose job dies starts it again, so there the command is always among the killed.
                choices = [(True, True), (True, False)]
                if victim == "driver":
                    choices.append((False, True))
                waits.append(owner.kill(*(luck.choice(choices) if waits else choices[0])))
            subject.look()
            assert (subject.summary() or {}).get("state") != "running"

        with start(subject := subjects[-1]) as owner:
            until(lambda: subject.finished or owner.process.poll() is not None, seconds=300)
            subject.audit()
    with capsys.disabled():
        facts = {"kills": kills, "searches": len(subjects), "measurements": len(measurements(database))}
        print(f"\n{victim}:", json.dumps(facts | {"slowest_end_seconds": round(max(waits), 1)}))
