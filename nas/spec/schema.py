"""The spec's keys, defaults and checks. A key left at None is worked out when the search is planned."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    StrictBool,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from nas.arguments import checked
from nas.errors import BadInput, brief, unknown
from nas.hardware.devices import known_hardware
from nas.metric_names import RESERVED_PROFILE
from nas.settings import GPU_RUNTIME, MAX_DEVICES, Basis, Dtype, KVDtype, Mode, Proxy, RecipeName, Serving
from nas.shape.layer import MAX_SIZE
from nas.shape.shape import Family
from nas.spec.values import plain_values
from nas.units import DTYPE_BYTES, parse_count, parse_duration, parse_fraction, parse_quantity

MAX_PARAMS = 10**13
MAX_TRIALS = 100_000
# The validation context for a stored spec, which must open even if a newer check would refuse it.
STORED = "stored"
_MAX_PROBLEMS = 5

# Keys such as eos_token name a part of a vocabulary, not a credential.
_VOCABULARY_TOKEN = (
    r"(?i)(?:^|[_-])(?:[be]os|eo[dt]|pad|unk|sep|cls|mask|per|special|stop|start|end|first|last)[_-]token$"
)
_SECRET_NAME = re.compile(
    r"(?i)(?:password|passwd|(?:^|[_-])(?:secret|token|authorization)|(?:api|access|private|secret)[_-]?key)$"
)
_INLINE_SECRET = re.compile(r"(?i)://[^/@:\s]*:[^/@\s]+@|https?://[^/@\s]{16,}@|\bbearer\s+[\w.~+/=-]{8}")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=[^\s&]")
_SCANNED_CHARACTERS = 2_000


def _name(name: str) -> str:
    if not 1 <= len(name) <= 100 or name != name.strip():
        raise BadInput("use 1 to 100 characters, with no space at either end")
    if name in (".", ".."):
        raise BadInput("a name cannot be only a dot or two")
    if bad := [char for char in name if char == "/" or not char.isprintable()]:
        raise BadInput(f"remove {bad[0]!r}: a name has no slash and no invisible character")
    return name


def _device(device: str) -> str:
    if device not in ("auto", "cpu", "cuda"):
        raise BadInput(f"unknown device {device!r}; choose from auto, cpu, cuda")
    return device


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _text(value: object) -> object:
    return str(value) if isinstance(value, PurePath) or type(value) is int else value


def _number(value: object) -> float:
    return parse_quantity(value, "")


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

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**plain_values(keys))
        except ValidationError as error:
            raise BadInput(_explain(error, type(self))) from None

    # Pydantic would otherwise call this constructor for every table, without the validation's context.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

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
    """`plan` says who chooses the proxies' size, length, context and batch.

    With "manual" it is this table, and with "auto" the planner, which keeps the keys that are stated.
    "default" is "manual" where that gives a useful search, and else "auto". "none" trains nothing.
    """

    plan: Literal["default", "auto", "manual", "none"] = "default"
    params: Count | None = None
    tokens: Count = 131_072
    rungs: Annotated[Size, Field(le=6)] | None = None
    seeds: Annotated[Size, Field(le=100)] = 3
    context: Size = Proxy.context
    batch_tokens: Size | None = None
    recipe: RecipeName = Proxy.recipe
    equal: Basis = Proxy.equal
    lr_scale: Annotated[float, Field(gt=0)] = Proxy.lr_scale
    mode: Mode | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_stated_size_is_manual(cls, table: Any) -> Any:
        """This also holds for every spec that was stored without a `plan`, as each has `tokens`."""
        if isinstance(table, dict) and (table.get("params") or table.get("tokens")):
            return {"plan": "manual"} | table
        return table

    @property
    def stated(self) -> dict[str, Any]:
        """The keys besides `plan` that the user chose. Unless it is "auto", a default is not a choice."""
        keys = self.model_dump(exclude_none=True, exclude_unset=True, exclude_defaults=self.plan != "auto")
        keys.pop("plan", None)
        return keys


class PriorSpec(Section):
    """What is known of the loss at full size before any proxy is trained."""

    law: Text | None = None
    published: StrictBool = True
    searches: Annotated[Texts, Field(max_length=50)] = ()

    @model_validator(mode="after")
    def _something_is_known(self) -> Self:
        if not self.published and self.law is None:
            raise BadInput("with published = false, set law to the file that takes its place")
        return self


class LadderSpec(Section):
    """Every size is trained for every length."""

    params: Annotated[Counts, Field(min_length=2, max_length=8)]
    tokens: Annotated[Counts, Field(min_length=1, max_length=6)]
    seeds: Annotated[Size, Field(le=100)] = 1
    runners_up: Annotated[Whole, Field(le=20)] = 2


class ServingSpec(Section):
    """Where and how the finished model will run: `[serving]`, or a profile."""

    device: Device | None = None
    dtype: Dtype | None = None
    kv_dtype: Annotated[KVDtype, BeforeValidator(_lower)] | None = None
    batch: Size | None = None
    context: Size | None = None
    runtime: Text | None = None
    quant: Annotated[str, Field(max_length=100), BeforeValidator(_lower)] | None = None
    threads: Annotated[Size, Field(le=1024)] | None = None
    gpu_layers: Whole | None = None
    memory: Bytes | None = None
    node: Text | None = None
    timings: Text | None = None
    hardware: Text | None = None
    devices: Annotated[Size, Field(le=MAX_DEVICES)] | None = None
    pipeline: Annotated[Size, Field(le=MAX_DEVICES)] | None = None
    price: Annotated[float, BeforeValidator(_number), Field(gt=0, le=1e12)] | None = None
    calibration: Text | None = None

    _gpu_runtime: str = PrivateAttr(GPU_RUNTIME)

    @property
    def files(self) -> list[str | None]:
        """The values of the keys that may name a file."""
        return [self.timings, self.hardware, self.calibration]

    def with_gpu_runtime(self, runtime: str) -> "ServingSpec":
        """With another default for a GPU, which its profiles inherit. It is no key, and is not stored."""
        table = self.model_copy()
        table._gpu_runtime = runtime
        return table

    def for_profile(self, profile: "ServingSpec") -> "ServingSpec":
        """With the profile's keys.

        It inherits no `timings`, nor the settings of another runtime or device. Known hardware brings its
        usual runtime, unless that is also the usual one of this table's hardware.
        """
        is_measured = profile.device or profile.node or profile.timings
        moves = is_measured or profile.hardware not in (None, self.hardware)
        ours, usual = self.runtime or self._usual_runtime or Serving.runtime, profile._usual_runtime
        base, theirs = self.model_copy(update={"timings": None}), profile.runtime
        if moves:
            base = base._without("hardware", "devices", "pipeline", "price", "calibration")
        if profile.hardware:
            base = base._without("node", "gpu_layers")
        if usual not in (None, ours, self._usual_runtime):
            base, theirs = base._without("runtime", "dtype", "kv_dtype"), theirs or usual
        elif moves and not (profile.hardware or self.runtime):
            theirs = theirs or Serving.runtime
        if theirs not in (None, ours):
            base = base.unquantised()._without("gpu_layers", "calibration")
        return base.model_copy(update=profile.given())

    @property
    def _usual_runtime(self) -> str | None:
        hardware = known_hardware().get((self.hardware or "").strip().lower())
        return hardware.runtime if hardware else None

    def _without(self, *keys: str) -> "ServingSpec":
        return self.model_copy(update=dict.fromkeys(keys))

    def unquantised(self) -> "ServingSpec":
        kv_dtype = self.kv_dtype if self.kv_dtype in DTYPE_BYTES else None
        return self.model_copy(update={"quant": None, "kv_dtype": kv_dtype})

    def resolve(self, gpu: bool, defaults: Callable[[dict[str, Any]], Mapping[str, Any]] = dict) -> Serving:
        """The settings in full, on a machine with or without a GPU. `defaults` gives the runtime's own."""
        given = self.model_dump(exclude_none=True, exclude={"memory", "node", "timings", "calibration"})
        if given.get("device", "auto") == "auto":
            given["device"] = "cuda" if gpu or self.runtime == "graph" else "cpu"
        if given["device"] == "cuda":
            given.setdefault("runtime", self._gpu_runtime)
        given = {**defaults(given), **given}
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
    reproducible: StrictBool | None = None
    ray: Text | None = None
    node: Text | None = None
    wait: Seconds | None = None
    checkpoints: Text | None = None
    retries: Annotated[Whole, Field(le=100)] = 3
    timeout: Seconds | None = None
    cpus_per_trial: Size = 1
    gpus_per_trial: Amount | None = None
    workers: Size | None = None
    hardware: Text | None = None
    gpus: Annotated[Size, Field(le=MAX_TRIALS)] | None = None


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
    prior: PriorSpec = PriorSpec()
    ladder: LadderSpec | None = None
    serving: ServingSpec = ServingSpec()
    profile: dict[str, ServingSpec] = {}
    objective: dict[str, ObjectiveSpec] = {}
    run: RunSpec = RunSpec()

    @property
    def contexts(self) -> tuple[int, int]:
        """The context that the target is served at, and the one that proxies are trained at."""
        return self.serving.context or Serving.context, self.proxy.context

    def as_planned(self, inputs: Mapping[str, Any]) -> "Spec":
        """With the proxy settings that an automatic plan chose, if a search's `inputs` hold one."""
        chosen = (inputs.get("proxy_plan") or {}).get("proxy")
        return self.model_copy(update={"proxy": self.proxy.model_copy(update=chosen)}) if chosen else self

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
        if self.ladder is not None and self.proxy.plan == "none":
            raise BadInput('ladder: it trains proxies, and proxy.plan is "none"; remove one of them')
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

    @checked
    def changed(self, changes: Mapping[str, Any]) -> "Spec":
        """A copy with dotted keys set, such as `{"budget.params": "200k"}`. None changes nothing."""
        data = self.given() | {"proxy": {"plan": self.proxy.plan, **self.proxy.stated}}
        if "objectives" not in self.model_fields_set:  # so that the copy has named none either
            del data["objectives"]
        if self.proxy.plan == "default" and (changes.get("proxy.params") or changes.get("proxy.tokens")):
            data["proxy"]["plan"] = "manual"
        for dotted, value in changes.items():
            if value is not None:
                *tables, key = dotted.split(".")
                table = data
                for name in tables:
                    table = table.setdefault(name, {})
                    if not isinstance(table, dict):
                        raise BadInput(f"{dotted}: {name} is a value, not a table of keys")
                table[key] = value
        return validate(Spec, data)

    def to_dict(self) -> dict[str, Any]:
        """The keys that have a value, as JSON. Those that are left to an automatic plan have none."""
        data = self.model_dump(mode="json", exclude_none=True)
        if self.proxy.plan == "auto":
            data["proxy"] = {"plan": "auto", **self.proxy.stated}
        return data


S = TypeVar("S", bound=Section)


def validate(section: type[S], data: object) -> S:
    """A spec or one of its tables, or BadInput naming each key that is wrong."""
    try:
        return section.model_validate(plain_values(data))
    except ValidationError as error:
        raise BadInput(_explain(error, section)) from None


def _explain(error: ValidationError, root: type[BaseModel]) -> str:
    """Pydantic's errors as short lines that name the key and what to try."""
    problems = list(dict.fromkeys(_sentence(problem, root) for problem in error.errors()))
    # A list with a bad item is also reported as too short, which says nothing new.
    problems = [line for line in problems if "after validation" not in line] or problems
    more = [f"and {len(problems) - _MAX_PROBLEMS} more"] if len(problems) > _MAX_PROBLEMS else []
    return "\n".join(problems[:_MAX_PROBLEMS] + more).replace(" after validation", "")


def _sentence(problem: Any, root: type[BaseModel]) -> str:
    place = [str(part) for part in problem["loc"] if isinstance(part, str)]
    key, value = ".".join(place), problem["input"]
    match problem["type"]:
        case "extra_forbidden":
            known = list(_keys(root, place[1] if len(place) > 2 else "NAME"))
            elsewhere = [other for other in known if other.rpartition(".")[2] == place[-1]]
            if elsewhere:
                return f"unknown key {key!r}; did you mean {elsewhere[0]!r}?"
            table = key.rpartition(".")[0]
            siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == table]
            key, text = table, str(unknown("key", place[-1], siblings))
        case "literal_error":
            text = str(unknown("value", value, re.findall("'([^']*)'", problem["ctx"]["expected"])))
        case "value_error":
            text = str(problem["ctx"]["error"])
        case "model_type" | "dict_type":
            text = f"expected a table of keys, not {brief(value)}"
        case "too_short" | "too_long":
            text = problem["msg"].replace("Tuple", "the list").replace("Value", "the list")
        case _:
            text = f"{problem['msg'].replace('Input ', '').replace('tuple', 'list')}, not {brief(value)}"
    return f"{key}: {text}" if key else text


def _keys(model: type[BaseModel], name: str) -> Iterator[str]:
    """Every dotted key, with `name` for that of a profile or an objective."""
    for key, field in model.model_fields.items():
        yield key
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                prefix = f"{key}.{name}" if get_origin(field.annotation) is dict else key
                yield from (f"{prefix}.{inner}" for inner in _keys(kind, name))


def secret_in(value: object, place: str = "") -> str | None:
    """The dotted key of the first value that looks like a credential, by its name or as part of a URL."""
    if isinstance(value, str):
        text = value[:_SCANNED_CHARACTERS]
        assigned = any(map(_is_secret_name, _ASSIGNMENT.findall(text)))
        return place if assigned or _INLINE_SECRET.search(text) else None
    if isinstance(value, list | tuple):
        for flag, word in pairwise(item for item in value if isinstance(item, str)):
            if flag.startswith("-") and not word.startswith("-") and _is_secret_name(flag):
                return place
        return next(filter(None, (secret_in(item, place) for item in value)), None)
    if isinstance(value, dict):
        for key, item in value.items():
            inner = f"{place}.{key}" if place else str(key)
            if type(item) in (str, int) and item and _is_secret_name(key):
                return inner
            if found := secret_in(item, inner):
                return found
    return None


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name[-100:])) and not re.search(_VOCABULARY_TOKEN, name[-100:])
