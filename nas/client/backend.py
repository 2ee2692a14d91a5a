"""What the Python API needs of a database or of a service. Both give the same answers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from nas.engine.events import Notify
from nas.errors import BadInput
from nas.results.query import Query
from nas.results.types import Check, Trial, Trials
from nas.settings import PathLike
from nas.shape import Shape
from nas.spec import Spec
from nas.store.records import TrialState

PAGE = 1_000


class Backend(Protocol):
    """A cursor is the `next` of the page before. Tasks are described in `nas.engine.search.tasks`."""

    flags: Sequence[str]  # that make a command use this backend

    def searches(self, cursor: str | None, limit: int) -> dict[str, Any]: ...
    def summary(self, name: str) -> dict[str, Any]: ...
    def trials(self, name: str, cursor: str | None, limit: int, states: Sequence[TrialState]) -> Trials: ...
    def trial(self, name: str, id: int) -> Trial: ...
    def shape(self, name: str, id: int) -> Shape: ...
    def measurements(self, name: str, id: int) -> list[dict[str, Any]]: ...
    def front(self, name: str, query: Query) -> Trials: ...
    def pick(self, name: str, query: Query) -> Trial: ...
    def check(self, name: str, where: Sequence[str], against: str | None, tolerance: float) -> Check: ...
    def overview(self, name: str) -> dict[str, Any]: ...
    def tokenizer(self, name: str) -> str | None: ...

    def weights(self, name: str, id: int, scratch: Path) -> Path:
        """The file of a trial's trained proxy, which is put in `scratch` if it must be fetched."""

    def path(self, given: PathLike) -> str:
        """A path that the caller names, as the search will find it."""

    def forecast(self, spec: Spec, folder: Path, notify: Notify) -> dict[str, Any]: ...

    def start(self, spec: Spec, folder: Path, fresh: bool, notify: Notify, detach: bool) -> tuple[str, bool]:
        """The search's name, and whether it was left to a job runner."""

    def run(self, name: str, task: Mapping[str, Any], notify: Notify, detach: bool) -> bool:
        """Carry out a task on a stored search. True if it was left to a job runner."""

    def cancel(self, name: str) -> None: ...
    def delete(self, name: str) -> None: ...


def connect(db: PathLike | None, server: str | None) -> Backend:
    """An argument wins over the environment, where NAS_SERVER wins over NAS_DB."""
    if db is not None and server is not None:
        raise BadInput("give --db or --server, not both")
    if server is not None or (db is None and (server := os.environ.get("NAS_SERVER"))):
        from nas.client.remote import Remote

        return Remote(server)
    from nas.client.local import Local
    from nas.store import Store

    return Local(Store(db))
