"""The spec's keys and defaults. A key left at None is worked out when the search is planned."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StrictBool,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from nas.errors import BadInput
from nas.metric_names import RESERVED_PROFILE
from nas.settings import Basis, Dtype, KVDtype, Proxy, RecipeName, Runtime, Serving
from nas.shape.layer import MAX_SIZE
from nas.shape.shape import Family
from nas.spec.messages import explain
from nas.spec.secrets import secret_in
from nas.units import parse_count, parse_duration, parse_fraction, parse_quantity

MAX_PARAMS = 10**13
MAX_TRIALS = 100_000
# As the context of a validation: a spec that was once accepted must open, whatever is refused today.
STORED = "stored"


def _name(name: str) -> str:
    if not 1 <= len(name) <= 100 or name != name.strip():
        raise BadInput("use 1 to 100 characters, with no space at either end")
    if name in (".", ".."):
        raise BadInput("a name cannot be only a dot or two")
    if bad := [each for each in name if each == "/" or not each.isprintable()]:
        raise BadInput(f"remove {bad[0]!r}: a name has no slash and no invisible character")
    return name


def _device(device: str) -> str:
    if not re.fullmatch("auto|cpu|cuda", device):
        raise BadInput(f"unknown device {device!r}; choose from auto, cpu, cuda")
    return device


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _text(value: object) -> object:
    return str(value) if isinstance(value, PurePath) or type(value) is int else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | PurePath | int | float) else value


def _rising(counts: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(counts)))


Count = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=10**16)]
Size = Annotated[int, BeforeValidator(parse_count), Field(gt=0, le=MAX_SIZE)]
Whole = Annotated[int, BeforeValidator(parse_count), Field(ge=0, lt=2**30)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_listed), AfterValidator(_rising)]
Bytes = Annotated[
    int, BeforeValidator(lambda value: int(parse_quantity(value, "bytes"))), Field(gt=0, lt=2**62)
]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Amount = Annotated[float, Field(ge=0, le=2**20)]
Text = Annotated[str, BeforeValidator(_text), Field(min_length=1, pattern=r"^[^\x00]*$")]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_listed)]
Device = Annotated[str, BeforeValidator(_lower), AfterValidator(_device)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def given(self) -> dict[str, Any]:
        """The keys that have a value."""
        return self.model_dump(exclude_none=True)


class OpenSection(Section):
    """A table whose other keys belong to a plug-in."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    @property
    def rest(self) -> dict[str, Any]:
        return dict(self.__pydantic_extra__)


class BudgetSpec(Section):
    params: Annotated[Count, Field(le=MAX_PARAMS)] | None = None
    count: Literal["total", "non_embedding", "active"] = "total"
    tolerance: Annotated[float, BeforeValidator(parse_fraction)] = 0.03
    tokens: Count | None = None


class ModelSpec(Section):
    family: Family | None = None
    vocab: Size | None = None
    positions: Size | None = None
    rope_base: Annotated[float, Field(gt=1)] | None = None
    qkv_bias: StrictBool | None = None
    qk_norm: StrictBool | None = None


class SpaceSpec(OpenSection):
    kind: Text = "width_schedule"
    stock_only: StrictBool = False
    tensor_parallel: Size = 1


class DataSpec(Section):
    path: Text | None = None
    tokenizer: Text = "bytes"
    field: Text = "text"
    dtype: Text | None = None
    encoding: Text | None = None


class ProxySpec(Section):
    params: Count | None = None
    tokens: Count = 131_072
    rungs: Annotated[Size, Field(le=6)] | None = None
    seeds: Annotated[Size, Field(le=100)] = 3
    context: Size = Proxy.context
    batch_tokens: Size | None = None
    recipe: RecipeName = Proxy.recipe
    equal: Basis = Proxy.equal
    lr_scale: Annotated[float, Field(gt=0)] = Proxy.lr_scale


class LadderSpec(Section):
    """Every size is trained for every length."""

    params: Annotated[Counts, Field(min_length=2, max_length=8)]
    tokens: Annotated[Counts, Field(min_length=1, max_length=6)]
    seeds: Annotated[Size, Field(le=100)] = 1
    runners_up: Annotated[Whole, Field(le=20)] = 2


class ServingSpec(Section):
    """A profile takes the keys that it leaves out from `[serving]`, except `timings`."""

    device: Device | None = None
    dtype: Dtype | None = None
    kv_dtype: KVDtype | None = None
    batch: Size | None = None
    context: Size | None = None
    runtime: Runtime | None = None
    threads: Annotated[Size, Field(le=1024)] | None = None
    memory: Bytes | None = None
    node: Text | None = None
    timings: Text | None = None

    def resolve(self, gpu: bool) -> Serving:
        """The settings in full, on a machine with or without a GPU."""
        given = {
            key: value for key, value in self.given().items() if key not in ("memory", "node", "timings")
        }
        if given.get("device", "auto") == "auto":
            given["device"] = "cuda" if gpu else "cpu"
        given.setdefault("dtype", "bfloat16" if given["device"] == "cuda" else "float32")
        given.setdefault("kv_dtype", given["dtype"])
        return Serving(**given)


class FieldSpec(Section):
    unit: str | None = None
    goal: Literal["min", "max"] | None = None


class ObjectiveSpec(OpenSection):
    """Overrides of what an objective declares. The other keys are its options."""

    use: Text | None = None
    unit: str | None = None
    goal: Literal["min", "max"] | None = None
    version: Text | None = None
    timeout: Seconds | None = None
    resources: dict[str, Amount] | None = None
    inputs: Texts | None = None
    fidelity: StrictBool | None = None
    noisy: StrictBool | None = None
    exclusive: StrictBool | None = None
    metrics: dict[str, FieldSpec] | None = None


class RunSpec(Section):
    trials: Annotated[Size, Field(le=MAX_TRIALS)] | None = None
    time: Seconds | None = None
    compute: Seconds | None = None
    patience: Size | None = None
    confirm: Literal["front", "all"] = "front"
    repeats: Whole | None = None
    sampler: Literal["auto", "tpe", "nsga2", "gp", "random", "grid"] = "auto"
    ray: Text | None = None
    node: Text | None = None
    wait: Seconds | None = None
    checkpoints: Text | None = None
    retries: Annotated[Whole, Field(le=100)] = 3
    timeout: Seconds | None = None
    cpus_per_trial: Size = 1
    gpus_per_trial: Amount | None = None
    workers: Size | None = None


class Spec(Section):
    """A search, as a spec file states it. Every key has a default."""

    name: Annotated[str, BeforeValidator(_text), AfterValidator(_name)] | None = None
    seed: Whole = 0
    objectives: Annotated[Texts, Field(min_length=1, max_length=6)] = ("loss", "latency", "kv_cache")
    track: Texts = ()
    limits: Texts = ()
    baseline: Text | None = None
    plugins: Texts = ()
    budget: BudgetSpec = BudgetSpec()
    model: ModelSpec = ModelSpec()
    space: SpaceSpec = SpaceSpec()
    data: DataSpec = DataSpec()
    proxy: ProxySpec = ProxySpec()
    ladder: LadderSpec | None = None
    serving: ServingSpec = ServingSpec()
    profile: dict[str, ServingSpec] = {}
    objective: dict[str, ObjectiveSpec] = {}
    run: RunSpec = RunSpec()

    @model_validator(mode="after")
    def _no_objective_twice(self) -> Self:
        for name in self.objectives:
            if self.objectives.count(name) > 1:
                raise BadInput(f"objectives: {name!r} is listed twice")
        return self

    @model_validator(mode="after")
    def _ladder_has_a_target(self) -> Self:
        if self.ladder is not None and self.budget.tokens is None:
            raise BadInput("ladder: set budget.tokens, the length of the real run, to predict the loss at")
        if self.ladder is not None and self.proxy.equal != "tokens":
            raise BadInput('ladder: it predicts the loss at equal tokens, so proxy.equal must be "tokens"')
        for name in self.profile:
            if RESERVED_PROFILE.fullmatch(name):
                raise BadInput(f"profile.{name}: the ladder's metrics have that name; choose another")
        return self

    @model_validator(mode="after")
    def _no_secret(self, info: ValidationInfo) -> Self:
        if info.context != STORED and (place := secret_in(self.given())):
            raise BadInput(
                f"{place} seems to hold a password or a token, and a spec is stored and shown. Keep it in "
                'the environment; a command gets it with pass_env = ["NAME"]'
            )
        return self

    def changed(self, changes: Mapping[str, Any]) -> "Spec":
        """A copy with dotted keys set, such as `{"budget.params": "200k"}`. None changes nothing."""
        data = self.given()
        for dotted, value in changes.items():
            if value is not None:
                *tables, key = dotted.split(".")
                table = data
                for name in tables:
                    table = table.setdefault(name, {})
                table[key] = value
        return validate(Spec, data)

    def to_dict(self) -> dict[str, Any]:
        """The keys that have a value, as JSON."""
        return self.model_dump(mode="json", exclude_none=True)


S = TypeVar("S", bound=Section)


def validate(section: type[S], data: object) -> S:
    """A spec or one of its tables, or BadInput naming each key that is wrong."""
    try:
        return section.model_validate(data)
    except ValidationError as error:
        raise BadInput(explain(error, section)) from None
