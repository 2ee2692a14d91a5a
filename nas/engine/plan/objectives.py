"""From the names in a spec to Instruments: which plug-in, with which options, under which conditions."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nas.engine.measure.request import BoundObjective, RunContext, within
from nas.engine.plan.resources import PIN, Pool, Resources
from nas.errors import BadInput, NotHere, about, unknown
from nas.metric_names import LADDER_PROFILE, MetricName
from nas.plugins import Objective
from nas.plugins.fingerprint import code_fingerprint, file_fingerprint
from nas.plugins.metric import Cost, Metric
from nas.plugins.pickling import PickledPlugin, describe_failure
from nas.plugins.registry import Found, Registry, built_ins
from nas.settings import Proxy, Serving, conditions_of
from nas.shape.stand_in import allowance
from nas.spec import ObjectiveSpec, ServingSpec, Spec
from nas.spec.schema import RunSpec

TIMEOUTS = {"instant": 30.0, "timed": 1800.0, "expensive": None}
# A member of the front is timed once as it is proposed, and then twice with the rest of the front.
TIMED_REPEATS = 3
# What an objective that knows nothing of its purpose, such as `command`, takes on with a built-in one's name.
_ROLES: dict[str, dict[str, Any]] = {
    "loss": {"unit": "nats", "fidelity": True, "noisy": True},
    "latency": {"unit": "ms", "expensive": False, "noisy": True, "exclusive": True},
}


@dataclass(frozen=True)
class Chosen:
    """The plug-in for a metric's name, with the spec's overrides applied."""

    name: MetricName
    found: Found
    objective: Objective
    options: dict[str, Any]
    serving: ServingSpec
    required: frozenset[str]

    @property
    def cost(self) -> Cost:
        """Whatever needs a device, or a quiet one, is timed: it runs on a worker, before any training."""
        each = self.objective
        if each.expensive:
            return "expensive"
        return (
            "timed" if each.needs != "shape" or each.noisy or each.exclusive or each.resources else "instant"
        )


def choose(spec: Spec, registry: Registry, names: Iterable[str]) -> list[Chosen]:
    """One entry for each thing to measure, however many of its values are named."""
    fields: dict[str, set[str]] = {}
    for name in map(MetricName.parse, names):
        fields.setdefault(name.base, set()).update([name.field] if name.field else [])
    return [_choose(spec, registry, MetricName.parse(base), frozenset(each)) for base, each in fields.items()]


def _choose(spec: Spec, registry: Registry, name: MetricName, required: frozenset[str]) -> Chosen:
    table = spec.objective.get(name.objective, ObjectiveSpec())
    found = registry.find("objective", table.use or name.objective)
    declared: Objective = found.plugin
    overrides = {key: value for key, value in table.given().items() if key in ObjectiveSpec.model_fields}
    overrides.pop("use", None)
    if table.use and declared.expensive and not declared.unit:
        overrides = _ROLES.get(name.objective, {}) | overrides
    own_role = None if table.use else declared.role
    overrides["role"] = own_role or getattr(built_ins("objective").get(name.objective), "role", None)
    overrides["inputs"] = (*declared.inputs, *(table.inputs or ()))
    goal = table.goal or declared.goal
    metrics = {key: (each, goal) if isinstance(each, str) else each for key, each in declared.metrics.items()}
    for missing in sorted(required - metrics.keys()) if metrics else ():
        raise unknown(
            "metric", str(name._replace(field=missing)), (str(name._replace(field=each)) for each in metrics)
        )
    for key, each in (table.metrics or {}).items():
        unit, its_goal = metrics.get(key, ("", goal))
        metrics[key] = (each.unit or unit, each.goal or its_goal)
    overrides["metrics"] = metrics
    objective = replace(declared, **overrides)
    return Chosen(
        name,
        found,
        objective,
        _options(name, objective, table.rest),
        serving_of(spec, name.profile),
        required,
    )


def serving_of(spec: Spec, profile: str | None) -> ServingSpec:
    if profile is None:
        return spec.serving
    if LADDER_PROFILE.fullmatch(profile):
        raise BadInput(f"@{profile} comes from a search's [ladder], and can be named only in queries")
    if profile not in spec.profile:
        raise BadInput(f"{unknown('profile', profile, spec.profile)}; define it as [profile.{profile}]")
    return spec.serving.model_copy(update={"timings": None} | spec.profile[profile].given())


def _options(name: MetricName, objective: Objective, given: Mapping[str, Any]) -> dict[str, Any]:
    if objective.options is None:
        return dict(given)
    for key in objective.options.keys() & ObjectiveSpec.model_fields:
        raise BadInput(f"{objective.name}: a spec's table has its own use for {key}; rename that option")
    for key, value in given.items():
        if key not in objective.options:
            known = [*objective.options, *ObjectiveSpec.model_fields]
            raise BadInput(f"objective.{name.objective}: {unknown('option', key, known)}")
        default = objective.options[key]
        if isinstance(default, list | dict | bool | float) and not (
            type(value) is type(default) or (type(default), type(value)) == (float, int)
        ):
            raise BadInput(
                f"objective.{name.objective}.{key}: expected a value like {default!r}, not {value!r}"
            )
    return {
        key: list(each) if isinstance(each, tuple) else each for key, each in objective.options.items()
    } | dict(given)


def make_instrument(
    spec: Spec, registry: Registry, chosen: Chosen, setting: RunContext, pool: Pool
) -> BoundObjective:
    objective, found, cost = chosen.objective, chosen.found, chosen.cost
    if objective.fidelity and objective.needs != "trained" and setting.proxy.equal == "time":
        raise BadInput(
            f'proxy.equal: {chosen.name} is not the built-in trainer, so it cannot get "time"; try "flops"'
        )
    name, node = str(chosen.name), chosen.serving.node
    carried = cost == "timed" and chosen.serving.timings is not None
    auto = chosen.serving.device in (None, "auto") and not carried
    serving = chosen.serving.resolve(gpu=auto and pool.has_gpus(pin(node), name))
    placed = Placement()
    if cost != "instant" and not carried:
        placed = place(name, objective, spec.run, setting.proxy, serving, node, pool)
    allowed = None
    if objective.stand_in and placed.resources:
        devices = (each.devices.get(serving.device) for each in pool.able(placed.resources, name))
        allowed = chosen.serving.memory or allowance(
            min(each.memory if each else 0 for each in devices), serving
        )
    repeats = 1 if not objective.noisy else spec.proxy.seeds if objective.expensive else TIMED_REPEATS
    metric = Metric(
        name=name,
        objective=objective.name,
        unit=objective.unit,
        goal=objective.goal,
        cost=cost,
        version=_version(chosen, setting.folder),
        conditions=_conditions(chosen, serving, setting, placed.hardware),
        tokens=setting.tokens if objective.expensive else None,
        own_length=objective.expensive and not objective.fidelity and objective.needs != "trained",
        noisy=objective.noisy,
        repeats=repeats,
        pooled=objective.pooled,
        role=objective.role,
        fields={key: {"unit": each[0], "goal": each[1]} for key, each in objective.metrics.items()},
    )
    files = registry.files if found.in_file else ()
    return BoundObjective(
        metric=metric,
        parcel=PickledPlugin.pack(found.address or objective.function, files, objective.function.__module__),
        needs=objective.needs,
        source=objective.default_source,
        fidelity=objective.fidelity,
        timeout=objective.timeout or TIMEOUTS[cost],
        resources=placed.resources,
        alone=objective.exclusive and not placed.resources.get("GPU"),
        options=chosen.options,
        serving=serving,
        required=chosen.required,
        hardware=(placed.device, placed.hardware) if pool.address and placed.hardware else None,
        allowance=allowed,
    )


def _version(chosen: Chosen, folder: Path) -> dict[str, Any]:
    objective, key = chosen.objective, f"objective.{chosen.name.objective}"
    version: dict[str, Any] = {"version": objective.version}
    with within(folder):
        try:
            # Ours change their version instead, so that an upgrade keeps stored values.
            if not chosen.found.built_in:
                version["code"] = code_fingerprint(objective.function)
            named = [chosen.options.get(each, each) for each in objective.inputs]
            paths = [path for each in named if each for path in ([each] if isinstance(each, str) else each)]
            paths += (objective.check(chosen.options) or ()) if objective.check else ()
            inputs = {str(path): file_fingerprint(Path(path)) for path in paths}
        except Exception as error:
            raise BadInput(
                f"{key}: {error if isinstance(error, BadInput) else describe_failure(error)}"
            ) from error
    return version | ({"inputs": inputs} if inputs else {})


def _conditions(
    chosen: Chosen, serving: Serving, setting: RunContext, hardware: dict[str, str]
) -> dict[str, Any]:
    objective = chosen.objective
    conditions: dict[str, Any] = conditions_of(serving) if objective.serving else {}
    if is_timing(objective):
        conditions |= hardware
    if objective.needs == "model":
        conditions["reference"] = setting.reference.id
    if objective.stand_in and chosen.serving.memory:
        conditions["memory"] = chosen.serving.memory
    if objective.expensive:
        training = setting.training_conditions | ({} if setting.corpus else {"vocab": setting.vocab})
        if setting.proxy.equal == "time":
            training["hardware"] = hardware["hardware"]
        conditions |= {"training": training} if conditions else training
    if objective.resources:
        conditions["resources"] = dict(objective.resources)
    return conditions | ({"options": chosen.options} if chosen.options else {})


@dataclass(frozen=True)
class Placement:
    """Where speed is part of the result, `hardware` holds the timing conditions of a `device`."""

    resources: Resources = field(default_factory=dict)
    device: str = "cpu"
    hardware: dict[str, str] = field(default_factory=dict)


def pin(node: str | None) -> dict[str, float]:
    return {} if node is None else {node: PIN}


def is_timing(objective: Objective) -> bool:
    return objective.needs in ("model", "export") or objective.exclusive


def place(
    name: str,
    objective: Objective,
    run: RunSpec,
    proxy: Proxy,
    serving: Serving,
    node: str | None,
    pool: Pool,
) -> Placement:
    """`node` is the kind that the serving settings name."""
    served = objective.needs in ("model", "export") or (objective.exclusive and not objective.expensive)
    cpus, gpus = float(run.cpus_per_trial), 0.0
    if served:  # never a share: a GPU that is also training would be timed wrongly
        cpus, gpus = max(cpus, serving.threads), float(serving.device == "cuda")
    elif objective.expensive:
        gpus = float(proxy.device == "cuda") if run.gpus_per_trial is None else run.gpus_per_trial
    own = {
        key.upper() if key.lower() in ("cpu", "gpu") else key: value
        for key, value in objective.resources.items()
    }
    asked = {"CPU": cpus, "GPU": gpus} | pin(node if served else run.node) | own
    if objective.exclusive:
        asked["GPU"] = math.ceil(asked["GPU"])
    _check_gpus(name, objective, asked["GPU"], served and serving.device == "cuda", pool)

    resources = {key: float(amount) for key, amount in asked.items() if amount} or {"CPU": 1.0}
    nodes = pool.able(resources, name)
    if pool.address and is_timing(objective) and "GPU" not in resources:
        resources["CPU"] = max(each.resources["CPU"] for each in nodes)  # the device is the whole node
    if not (is_timing(objective) or (objective.expensive and proxy.equal == "time")):
        return Placement(resources)
    device = serving.device if objective.serving and is_timing(objective) else proxy.device
    hardware = pool.conditions(resources, device, name, "serving.node" if served else "run.node")
    return Placement(resources, device, hardware)


def _check_gpus(name: str, objective: Objective, gpus: float, serves_on_one: bool, pool: Pool) -> None:
    if gpus > 1 and objective.needs == "trained":
        raise BadInput(f"run.gpus_per_trial: the built-in trainer uses at most one GPU, not {gpus:g}")
    if gpus > 1 and gpus % 1:
        raise BadInput(f"{name} asks for {gpus:g} GPUs; above one, ask for whole ones")
    if serves_on_one and objective.needs != "shape" and not (pool.address or pool.has_gpus({}, name)):
        raise NotHere(
            f"serving.device: {name} needs a GPU, and PyTorch finds none on this machine. "
            'Set device = "cpu", or time the shapes on that device with `nas time`'
        )


# What `nas savings` compares. Latency is added if the search times it here.
_COSTS = ("flops", "kv_cache")


def plan_steps(
    spec: Spec,
    registry: Registry,
    chosen: Sequence[Chosen],
    setting: RunContext,
    make: Callable[[Chosen, RunContext], BoundObjective],
) -> list[BoundObjective]:
    """`loss@step1` and its costs, and so on for each size."""
    if (ladder := spec.ladder) is None:
        return []
    named = {str(each.name): each for each in chosen}
    if "loss" not in named or not named["loss"].objective.fidelity:
        raise BadInput("ladder: it trains more proxies, so `loss` must be searched or tracked")
    timed = [named["latency"]] if "latency" in named and not spec.serving.timings else []
    wanted = [named["loss"], *choose(spec, registry, _COSTS), *timed]
    with about("ladder.params"):
        rules = [setting.shrinking_to(each) for each in ladder.params]
    if len({rule(setting.reference) for rule in rules}) < len(rules):
        raise BadInput("ladder.params: two sizes give the same proxy; spread them by a factor of 2 or more")

    steps = []
    for number, rule in enumerate(rules, 1):
        for each in wanted:
            own = replace(setting, shrinking=rule, tokens=ladder.tokens[-1])
            made = make(replace(each, name=MetricName(each.name.objective, None, f"step{number}")), own)
            if each.name.objective == "loss":
                metric = replace(made.metric, repeats=ladder.seeds)
            else:
                conditions = made.metric.conditions | {"shrinking": [rule.factor, rule.vocab]}
                metric = replace(made.metric, repeats=1, conditions=conditions)
            steps.append(replace(made, metric=replace(metric, kind="step"), shrinking=rule))
    return steps
