"""Asking a cluster's nodes what they are. A process of its own does it, as the caller may use Ray too."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from nas.engine import machine
from nas.engine.checkpoints import Checkpoints
from nas.engine.child import Child
from nas.engine.machine import Node
from nas.engine.pool.connection import attached_ray, live_nodes
from nas.errors import NasError, NotHere

_ANSWER_SECONDS = 120


def take_census(
    address: str, checkpoints: str | None, wanted: Mapping[str, float] | None = None, seconds: float = 0
) -> list[Node]:
    """The nodes that can run jobs, after asking for the `wanted` resources for up to so many seconds."""
    child = Child(__name__, grace=15)
    try:
        child.connection.send((address, checkpoints, wanted, seconds))
        answer = child.receive()
    except (EOFError, ConnectionError):
        answer = NotHere(f"run.ray: the connection to {address} broke; is its head still up?")
    finally:
        child.stop()
    if isinstance(answer, NasError):
        raise answer
    assert isinstance(answer, list)
    return answer


def serve(connection: Connection) -> None:
    address, checkpoints, wanted, seconds = connection.recv()
    answer: list[Node] | NasError
    try:
        with attached_ray(address):
            if wanted:
                _ask_for(wanted, seconds)
            answer = _count(checkpoints)
    except NasError as error:
        answer = error
    connection.send(answer)


def _ask_for(resources: Mapping[str, float], seconds: float) -> None:
    """A request that waits is what makes an autoscaler add a node."""
    import ray

    group = ray.util.placement_group([dict(resources)])
    group.wait(seconds)
    ray.util.remove_placement_group(group)


def _count(checkpoints: str | None) -> list[Node]:
    import ray
    from ray.exceptions import RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def describe(mark: str | None) -> tuple[Node, str | None]:  # nested, so that it is sent whole
        from nas.engine import checkpoints as theirs
        from nas.engine import machine

        unseen = theirs.Checkpoints(checkpoints).why_unseen(mark) if checkpoints and mark else None
        return machine.this_node(), unseen

    task, nodes = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(describe), []
    with Checkpoints(checkpoints).marked() if checkpoints else nullcontext() as mark:
        asked = [
            (each, task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(each["NodeID"], False)))
            for each in live_nodes()
        ]
        answers = [(each, call.remote(mark)) for each, call in asked]
        ray.wait([answer for _, answer in answers], num_returns=len(answers), timeout=_ANSWER_SECONDS)
        for each, answer in answers:
            name = each["NodeManagerHostname"]
            with suppress(RayError):  # it has left, or will be checked when it gets a job
                try:
                    node, unseen = ray.get(answer, timeout=1)
                except RayTaskError as error:
                    raise NotHere(
                        f"run.ray: the node {name} cannot run aspect-nas ({error.cause!r}); "
                        "install it on every node"
                    ) from None
                if unseen:
                    raise NotHere(f"run.checkpoints: the node {name} {unseen}")
                machine.require_version(name, node.environment["libraries"]["aspect-nas"], machine.VERSION)
                nodes.append(replace(node, resources=each["Resources"]))
    return nodes
