"""The nodes that a search can use, as a plan sees them."""

import os
import re
from collections.abc import Mapping, Sequence

from nas.engine import machine
from nas.engine.machine import Node
from nas.engine.pool.census import take_census
from nas.engine.pool.connection import split_address
from nas.errors import BadInput, NotHere, about
from nas.spec.schema import RunSpec
from nas.units import parse_duration

Resources = Mapping[str, float]

# So little of a resource that it only chooses the node.
PIN = 0.001
_RAYS_OWN = re.compile(r"memory|object_store_memory|node:.*|.*_group_.*")


def fits(asked: Resources, node: Resources) -> bool:
    return all(amount <= node.get(key, 0) for key, amount in asked.items())


def in_words(resources: Resources) -> str:
    named = ((key, amount) for key, amount in sorted(resources.items()) if not _RAYS_OWN.fullmatch(key))
    return " + ".join(key if amount == PIN else f"{amount:g} {key}" for key, amount in named if amount)


def cluster_address(run: RunSpec) -> str | None:
    """None for this machine. The environment wins, as a stored search may outlive its cluster."""
    address = os.environ.get("NAS_RAY", "").strip() or run.ray or "local"
    return None if address == "local" else split_address(address) and address


class Pool:
    """`wait` is how long a node that is missing may take to join, if the user has said."""

    def __init__(self, run: RunSpec, checkpoints: str | None = None, local: bool = False) -> None:
        self.address, self._checkpoints = None if local else cluster_address(run), checkpoints
        self.wait = run.wait
        if text := os.environ.get("NAS_RAY_WAIT"):
            with about("NAS_RAY_WAIT"):
                self.wait = parse_duration(text)
        self._nodes: Sequence[Node] | None = None

    @property
    def nodes(self) -> Sequence[Node]:
        if self._nodes is None:
            self._nodes = (
                take_census(self.address, self._checkpoints) if self.address else [machine.this_node()]
            )
        return self._nodes

    def has_gpus(self, pin: Resources, what: str) -> bool:
        return any(node.resources.get("GPU") for node in self.able({"CPU": 1, **pin}, what))

    def able(self, resources: Resources, what: str) -> list[Node]:
        """The nodes that could give a job these resources. There is at least one."""
        if self.address and self.wait and not any(fits(resources, each.resources) for each in self.nodes):
            self._nodes = take_census(self.address, self._checkpoints, resources, self.wait)
        if found := [node for node in self.nodes if fits(resources, node.resources)]:
            return found
        kinds = "; ".join(sorted({in_words(node.resources) for node in self.nodes})[:6]) or "nothing"
        there = f"the nodes of {self.address} have {kinds}" if self.address else f"this machine has {kinds}"
        pinned = PIN in resources.values()
        hint = (
            "check run.node and serving.node, which name resources of a cluster's nodes"
            if pinned
            else "lower run.cpus_per_trial, run.gpus_per_trial, serving.threads or the objective's resources"
        )
        if self.address:
            hint += (
                f". None joined in {self.wait:g} s" if self.wait else ", or set run.wait if more will join"
            )
        raise NotHere(f"{what} needs {in_words(resources)} on one node, and {there}; {hint}")

    def conditions(self, resources: Resources, kind: str, what: str, key: str) -> dict[str, str]:
        """The timing conditions that all able nodes share. `key` is the spec's way to choose among them."""
        found = [node.timing_conditions(kind) for node in self.able(resources, what)]
        if len(kinds := sorted({", ".join(each.values()) for each in found})) > 1:
            raise BadInput(
                f"{key}: {what} could run on nodes whose timings do not compare ({'; '.join(kinds[:4])}). "
                'Name a resource that only one kind has, such as "accelerator_type:A10G"'
            )
        return found[0]
