"""The results that are plain dicts. Their class names are their names in the OpenAPI document."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

from nas.store.records import SearchState

NEXT_PAGE = "The cursor of the next page."
Verdict = Literal["pass", "fail", "inconclusive"]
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


class Finding(TypedDict):
    check: Literal["search", "limits", "regression"]
    verdict: Verdict
    reason: str


class Measurements(TypedDict):
    measurements: list[dict[str, Any]]


class Tokenizer(TypedDict):
    tokenizer: Annotated[str | None, Field(description="The text of a tokenizer.json.")]
    special_tokens: Annotated[dict[str, str | None], Field(description="Those that it declares, by role.")]


class BaseConfig(TypedDict):
    config: Annotated[dict[str, Any] | None, Field(description="A Hugging Face config, if there was one.")]
