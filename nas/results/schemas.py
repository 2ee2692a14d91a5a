"""The results that are plain dicts. Their class names are their names in the OpenAPI document."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from nas.store.records import SearchState

NEXT_PAGE = "The cursor of the next page."
Verdict = Literal["pass", "fail", "inconclusive"]
CheckKind = Literal["search", "limits", "regression"]
# The `metrics` of a search's summary.
Definitions = Mapping[str, Mapping[str, Any]]


class Job(TypedDict):
    kind: Literal["search", "evaluate"]
    state: Literal["queued", "running", "done", "failed"]
    error: str | None
    exit_status: int | None


class Search(TypedDict):
    """The summary of a search."""

    name: str
    state: SearchState
    spec: dict[str, Any]
    counts: dict[str, int]
    reason: str | None
    created: str
    trials_wanted: int | None
    active: Annotated[bool, Field(description="Whether anything is being measured, or waits to be.")]
    progress: dict[str, Any] | None
    share_done: NotRequired[Annotated[float | None, Field(description="Of a running search, from 0 to 1.")]]
    seconds_left: NotRequired[Annotated[float | None, Field(description="An estimate from its pace so far.")]]
    job: Job | None
    revision: Annotated[int, Field(description="It rises whenever a result is stored.")]
    front: list[int]
    measurements: int
    reused: int
    seconds: float
    compute_seconds: float
    data_fingerprint: str | None
    metrics: dict[str, dict[str, Any]]
    environment: dict[str, Any]


class Searches(TypedDict):
    searches: list[Search]
    next: Annotated[str | None, Field(description=NEXT_PAGE)]


class Objective(TypedDict):
    name: str
    unit: str
    goal: Literal["min", "max"]


class MetricSetup(TypedDict):
    version: Annotated[str, Field(description="A hash of the objective, its code and its corrections.")]
    noisy: bool
    role: str | None


class Setup(TypedDict):
    space: Annotated[str, Field(description="A hash of what decides which shapes can be tried, and how.")]
    trials: Annotated[int, Field(description="How many were asked for.")]
    flaw: Annotated[str | None, Field(description="Why the search is not finished and sound, if so.")]
    metrics: dict[str, MetricSetup]


class Change(TypedDict):
    """A metric of an earlier search's trial, against that of the same shape now, or of its best match."""

    metric: str
    shape: str
    trial: int
    earlier_trial: int
    value: float
    earlier: float
    unit: str
    worsening: Annotated[float, Field(description="As a share of the earlier value. Below zero is better.")]
    margin: Annotated[float | None, Field(description="Half the width of its 90% interval, if it is known.")]


class Finding(TypedDict):
    check: CheckKind
    verdict: Verdict
    reason: str


class Measurements(TypedDict):
    measurements: list[dict[str, Any]]


class Tokenizer(TypedDict):
    tokenizer: Annotated[str | None, Field(description="The text of a tokenizer.json.")]
    special_tokens: Annotated[dict[str, str | None], Field(description="Those that it declares, by role.")]


class BaseConfig(TypedDict):
    config: Annotated[dict[str, Any] | None, Field(description="A Hugging Face config, if there was one.")]
