"""The bodies of requests, and the forms of responses for the OpenAPI document."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictBool

from nas.store.records import SearchState, TrialState

Table = dict[str, Any]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Resumption(_Body):
    trials: Annotated[int, Field(ge=1, strict=True)] | None = Field(
        None, description="Extend to so many in all."
    )
    retry: StrictBool = Field(False, description="Take the measurements that failed again.")


class Evaluation(_Body):
    objectives: list[str] = Field(min_length=1, max_length=20)
    plugins: list[str] = Field([], description="Only the operator's, which need not be named.")
    options: dict[str, JsonValue] = {}
    serving: dict[str, JsonValue] = Field({}, description="The settings of the objectives' profile.")
    all_trials: StrictBool = False
    replace: StrictBool = False


class Problem(BaseModel):
    type: str
    title: str
    status: int
    detail: str


class Job(BaseModel):
    kind: Literal["search", "evaluate"]
    state: Literal["queued", "running", "done", "failed"]
    error: str | None
    exit_status: int | None


class Search(BaseModel):
    name: str
    state: SearchState
    spec: Table
    counts: dict[str, int]
    reason: str | None
    created: str
    trials_wanted: int | None
    active: bool = Field(description="Whether anything is being measured, or waits to be.")
    progress: Table | None
    job: Job | None
    revision: int = Field(description="It rises whenever a result is stored.")
    front: list[int]
    measurements: int
    reused: int
    seconds: float
    compute_seconds: float
    data_fingerprint: str | None
    metrics: dict[str, Table]
    environment: Table


class Searches(BaseModel):
    searches: list[Search]
    next: str | None = Field(description="The cursor of the next page.")


class Estimate(BaseModel):
    value: float
    unit: str
    low: float | None = Field(description="With `high`, a 90% interval.")
    high: float | None
    n: int
    source: Literal["exact", "measured", "proxy", "predicted"]
    conditions: Table
    interval: str | None
    error: dict[str, float]


class Trial(BaseModel):
    id: int
    state: TrialState
    reason: str | None
    shape: Table
    stock: bool
    params: dict[str, int]
    metrics: dict[str, Estimate]
    on_front: bool
    knobs: Table | None
    baseline: bool
    search: str
    eligible: bool
    rank: int | None
    confirmed: bool
    ties: dict[str, list[int | str]]
    borderline: list[str]
    against_baseline: dict[str, Table]
    failures: list[Table]
    proxy_shape: Table | None


class Objective(BaseModel):
    name: str
    unit: str
    goal: Literal["min", "max"]


class Trials(BaseModel):
    search: str
    objectives: list[Objective]
    trials: list[Trial]
    next: str | None = Field(description="The cursor of the next page.")
    recommended: Trial | None
    best_stock: Trial | None
    baseline: Trial | None
    reused: int
    warnings: list[str]


class Measurements(BaseModel):
    measurements: list[Table]


class Finding(BaseModel):
    check: Literal["search", "limits", "regression"]
    verdict: Literal["pass", "fail", "inconclusive"]
    reason: str


class Check(BaseModel):
    search: str
    verdict: Literal["pass", "fail", "inconclusive"]
    findings: list[Finding]


class Overview(BaseModel):
    summary: Search
    trials: Trials
    configs: dict[str, Table] = Field(description="By trial, its Hugging Face config.")
    curves: dict[str, list[list[float]]] = Field(description="By trial, tokens and training loss.")
    importance: dict[str, dict[str, float]] = Field(
        description="By objective and knob, the variance explained."
    )
    hypervolume: list[dict[str, float]]


class Tokenizer(BaseModel):
    tokenizer: str | None = Field(description="The text of a tokenizer.json.")
