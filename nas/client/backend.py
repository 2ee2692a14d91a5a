"""What the Python API needs of a database or of a service, and the requests that it makes of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Protocol

from pydantic import BaseModel, Field, JsonValue, StrictBool

from nas.engine.events import Notify
from nas.errors import BadInput
from nas.metric_names import GAP_SUFFIX, MetricName
from nas.pareto.where import names_in, parse_conditions
from nas.plugins.registry import scripted
from nas.results import schemas
from nas.results.overview import Overview
from nas.results.query import Query
from nas.results.regression import Tolerances
from nas.results.types import Check, Trial, Trials
from nas.settings import PathLike
from nas.shape import Shape
from nas.spec import Spec
from nas.store.records import TrialState

PAGE = 1_000


class Resumption(BaseModel, extra="forbid"):
    trials: Annotated[int, Field(ge=1, strict=True)] | None = Field(
        None, description="Extend to so many in all."
    )
    retry: StrictBool = Field(False, description="Take the measurements that failed again.")


class Evaluation(BaseModel, extra="forbid"):
    objectives: list[str] = Field(min_length=1, max_length=20)
    plugins: list[str] = Field([], description="Only the operator's, which need not be named.")
    options: dict[str, JsonValue] = {}
    serving: dict[str, JsonValue] = Field({}, description="The settings of the objectives' profile.")
    all_trials: StrictBool = False
    replace: StrictBool = False


class Backend(Protocol):
    """`Local` and `Remote` give the same answers. A cursor is the `next` of the previous page."""

    flags: Sequence[str]  # the flags that make a command use this backend

    def searches(self, cursor: str | None, limit: int) -> schemas.Searches: ...
    def summary(self, name: str) -> schemas.Search: ...
    def trials(self, name: str, cursor: str | None, limit: int, states: Sequence[TrialState]) -> Trials: ...
    def trial(self, name: str, id: int) -> Trial: ...
    def shape(self, name: str, id: int) -> Shape: ...
    def measurements(self, name: str, id: int) -> list[dict[str, Any]]: ...
    def front(self, name: str, query: Query) -> Trials: ...
    def pick(self, name: str, query: Query) -> Trial: ...
    def check(
        self,
        name: str,
        where: Sequence[str],
        against: str | None,
        tolerances: Tolerances,
        across_changes: bool,
    ) -> Check: ...
    def overview(self, name: str) -> Overview: ...
    def tokenizer(self, name: str) -> schemas.Tokenizer: ...
    def base_config(self, name: str, id: int) -> schemas.BaseConfig: ...

    def weights(self, name: str, id: int, scratch: Path) -> Path:
        """The file of a trial's trained proxy, which is put in `scratch` if it must be fetched."""

    def path(self, given: PathLike) -> str:
        """A path that the caller names, as the search will find it."""

    def dry_run(self, spec: Spec, folder: Path, notify: Notify) -> dict[str, Any]: ...

    def start(self, spec: Spec, folder: Path, fresh: bool, notify: Notify, detach: bool) -> tuple[str, bool]:
        """The search's name, and whether it was left to a job runner."""

    def resume(self, name: str, request: Resumption, notify: Notify, detach: bool) -> bool:
        """True if it was left to a job runner."""

    def evaluate(self, name: str, request: Evaluation, notify: Notify) -> bool:
        """True if it was left to a job runner."""

    def cancel(self, name: str) -> None: ...
    def delete(self, name: str) -> None: ...


def objectives_of(spec: Spec) -> set[str]:
    """Every name that the spec measures or limits, without field or profile."""
    names = [*spec.objectives, *spec.track, *names_in(parse_conditions(spec.limits))]
    named = {MetricName.parse(name).objective for name in names}
    # A gap is estimated from the objective that it is named after.
    return named | {name.removesuffix(GAP_SUFFIX) for name in named}


def require_portable(spec: Spec) -> None:
    """Refuse plug-ins that the caller's script defines. A job runner has only packages and files."""
    used = {*objectives_of(spec), *(table.use for table in spec.objective.values() if table.use)}
    own = sorted(name for name in used if scripted("objective", name))
    if scripted("space", spec.space.kind):
        own.append(spec.space.kind)
    runtimes = (table.runtime for table in [spec.serving, *spec.profile.values()])
    own += [name for name in runtimes if name and scripted("runtime", name)]
    if own and not spec.plugins:
        raise BadInput(
            f"{own[0]} is defined in this script, which a job runner cannot reach; "
            "move it to a file, and name that in plugins"
        )
