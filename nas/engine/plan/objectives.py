"""Binding the objectives that a spec names: to a plug-in, its options, resources and conditions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from nas.engine.fidelity import Fidelity
from nas.engine.measure.request import BoundObjective, RunContext, within
from nas.engine.measure.stand_in import allowance
from nas.engine.plan.resources import Pool, is_timing, node_resource, resources_for
from nas.engine.plan.serving import (
    make_runtime,
    on_hardware,
    require_known_runtime,
    resolve_serving,
    runtime_of,
    screening_hardware,
    serving_of,
    with_runtime,
)
from nas.errors import BadInput, about, unknown
from nas.hardware.cost_model import CostModel
from nas.metric_names import MetricName, step_profile
from nas.plugins import Objective, Runtime
from nas.plugins.fingerprint import code_fingerprint, file_fingerprint
from nas.plugins.metric import Cost, Metric
from nas.plugins.objectives import Role
from nas.plugins.pickling import describe_failure
from nas.plugins.registry import Found, Registry, built_ins
from nas.settings import Serving, conditions_of
from nas.spec import ObjectiveSpec, ServingSpec, Spec

TIMEOUTS = {"instant": 30.0, "timed": 1800.0, "expensive": None}
# A member of the front is timed once when it is proposed, and then twice with the rest of the front.
TIMED_REPEATS = 3
# How a general-purpose objective, such as `command`, behaves when a spec uses it in one of these roles.
_ROLE_DEFAULTS: dict[Role | None, dict[str, Any]] = {
    "quality": {"fidelity": True, "noisy": True},
    "timing": {"expensive": False, "noisy": True, "exclusive": True},
}


def cost_of(objective: Objective) -> Cost:
    """Whatever needs a device, or an idle one, is timed: it runs on a worker, before any training."""
    if objective.expensive:
        return "expensive"
    timed = objective.needs != "shape" or objective.noisy or objective.exclusive or objective.resources
    return "timed" if timed else "instant"


def built_in_names(role: Role) -> list[MetricName]:
    return [MetricName(name) for name, plugin in built_ins("objective").items() if plugin.role == role]


class ObjectiveBinder:
    """Looks up the named objectives at once, and binds them when the corpus and the space are known.

    `declared` has one objective for each thing to measure, however many of its values are named, with the
    spec's options and overrides applied.
    """

    def __init__(self, spec: Spec, registry: Registry, pool: Pool, names: Iterable[str]) -> None:
        self._spec, self._registry, self._pool = spec, registry, pool
        self._fields: defaultdict[MetricName, set[str]] = defaultdict(set)
        for name in map(MetricName.parse, names):
            self._fields[name._replace(field=None)].update([name.field] if name.field else [])
        self.declared = {name: self._declare(name) for name in self._fields}

    @property
    def quality(self) -> MetricName | None:
        """The first objective that is a loss, and that trains for as long as it is told."""
        losses = self._with_role("quality").items()
        return next((name for name, loss in losses if loss.fidelity and loss.goal == "min"), None)

    @property
    def only_built_ins_train(self) -> bool:
        """Whether all that uses a trained proxy is known to need little more memory than training it."""
        return all(
            self._find(name).built_in and not (objective.resources or objective.exclusive)
            for name, objective in self.declared.items()
            if objective.needs == "trained"
        )

    def track_quality(self) -> None:
        """Add the objective of the built-in quality's name, unless another one has that role."""
        if self.quality is None:
            name = built_in_names("quality")[0]
            self._fields.setdefault(name, set())
            self.declared[name] = self._declare(name)
            if self.quality is None:
                raise BadInput(
                    f"objective.{name}: to predict the loss at full size, it must train for the tokens that "
                    'it is given (fidelity = true) and have goal = "min"; or set proxy.plan = "none"'
                )

    def timing_runtimes(self, folder: Path) -> dict[MetricName, Runtime]:
        """For each objective that runs a model in its runtime here, that runtime."""
        tables = {name: serving_of(self._spec, name.profile) for name in self.declared}
        return {
            name: runtime_of(tables[name], self._registry, self._pool, folder)
            for name, objective in self.declared.items()
            if objective.runtime_method and objective.needs == "model" and not tables[name].timings
        }

    def bind(
        self, name: MetricName, serving_spec: ServingSpec, context: RunContext, rungs: Sequence[Fidelity]
    ) -> BoundObjective:
        return self._bind(name, self.declared[name], serving_spec, context, rungs)

    def bind_ladder(self, context: RunContext, ladder: Sequence[Sequence[Fidelity]]) -> list[BoundObjective]:
        """At each of the ladder's sizes: the quality, then the costs that `nas savings` compares."""
        assert self._spec.ladder is not None
        names = [self.quality] if self.quality else list(self._with_role("quality"))[:1]
        quality = {name: self.declared[name] for name in names}
        if not any(objective.fidelity for objective in quality.values()):
            usual = built_in_names("quality")[0]
            raise BadInput(f"ladder: it trains more proxies, so `{usual}` must be searched or tracked")
        sizes = {name: self._declare(name) for name in built_in_names("size")} | self._with_role("size")
        timings = {} if self._spec.serving.timings else self._with_role("timing")

        return self._bind_steps(context, ladder, quality, sizes | timings, self._spec.ladder.seeds)

    def bind_quality_steps(
        self, context: RunContext, steps: Sequence[Sequence[Fidelity]]
    ) -> list[BoundObjective]:
        """The quality alone, at each size of an automatic plan."""
        assert self.quality is not None
        return self._bind_steps(context, steps, {self.quality: self.declared[self.quality]}, {}, seeds=1)

    def _bind_steps(
        self,
        context: RunContext,
        sizes: Sequence[Sequence[Fidelity]],
        quality: dict[MetricName, Objective],
        costs: dict[MetricName, Objective],
        seeds: int,
    ) -> list[BoundObjective]:
        # A proxy's rows seldom hold whole blocks, so quantised costs would show only that.
        steps, serving = [], self._spec.serving.unquantised()
        for number, fidelities in enumerate(sizes, 1):
            shrinking = fidelities[0].shrinking
            assert shrinking is not None
            untrained = [replace(fidelities[0], tokens=self._spec.proxy.tokens)]
            for name, objective in (quality | costs).items():
                own = fidelities if objective.expensive else untrained
                step_name = name._replace(profile=step_profile(number))
                step = self._bind(step_name, objective, serving, context, own)
                metric = replace(step.metric, kind="step", repeats=seeds)
                if name not in quality:
                    conditions = metric.conditions | {"shrinking": [shrinking.factor, shrinking.vocab]}
                    metric = replace(metric, repeats=1, conditions=conditions)
                    metric = metric.revised(context.reference, own[-1].contexts, own[-1].min_depth)
                steps.append(replace(step, metric=metric, required=frozenset(self._fields[name])))
        return steps

    def _with_role(self, role: Role) -> dict[MetricName, Objective]:
        return {
            name: objective
            for name, objective in self.declared.items()
            if objective.role == role and name.profile is None
        }

    def _table(self, name: MetricName) -> ObjectiveSpec:
        return self._spec.objective.get(name.objective, ObjectiveSpec())

    def _find(self, name: MetricName) -> Found:
        return self._registry.find("objective", self._table(name).use or name.objective)

    def _declare(self, name: MetricName) -> Objective:
        table = self._table(name)
        plugin: Objective = self._find(name).plugin
        overrides = {key: value for key, value in table.given().items() if key in ObjectiveSpec.model_fields}
        overrides.pop("use", None)
        # A role belongs to the name: an alias has none, and what replaces a built-in takes over its role.
        role = None if table.use else plugin.role
        if role is None and (built_in := built_ins("objective").get(name.objective)):
            role = built_in.role
            if table.use and plugin.expensive and not plugin.unit and role in _ROLE_DEFAULTS:
                overrides = {"unit": built_in.unit} | _ROLE_DEFAULTS[role] | overrides

        goal = table.goal or plugin.goal
        fields = {
            key: (unit, goal) if isinstance(unit, str) else unit for key, unit in plugin.metrics.items()
        }
        if fields and (missing := self._fields[name] - fields.keys()):
            known = [str(name._replace(field=field)) for field in fields]
            raise unknown("metric", str(name._replace(field=min(missing))), known)
        for key, field in (table.metrics or {}).items():
            unit, field_goal = fields.get(key, ("", goal))
            fields[key] = (field.unit or unit, field.goal or field_goal)
        overrides |= {
            "role": role,
            "inputs": (*plugin.inputs, *(table.inputs or ())),
            "metrics": fields,
            "options": _options(name, plugin, table.rest),
        }
        serving = serving_of(self._spec, name.profile)  # refuse an unknown profile before the corpus is read
        if not plugin.serving:
            return replace(plugin, **overrides)
        require_known_runtime(self._spec, self._registry, name.profile)
        return _as_served(name, replace(plugin, **overrides), serving)

    def _bind(
        self,
        name: MetricName,
        objective: Objective,
        serving_spec: ServingSpec,
        context: RunContext,
        fidelities: Sequence[Fidelity],
    ) -> BoundObjective:
        spec, pool, proxy = self._spec, self._pool, context.proxy
        found, cost = self._find(name), cost_of(objective)
        if objective.fidelity and objective.needs != "trained" and proxy.equal == "time":
            raise BadInput(
                f'proxy.equal: {name} is not the built-in trainer, so it cannot get "time"; try "flops"'
            )
        modelled = None
        if objective.serving:
            serving_spec, modelled = on_hardware(serving_spec, self._registry, context.folder)
        from_file = cost == "timed" and serving_spec.timings is not None
        auto = serving_spec.device in (None, "auto") and not from_file
        gpu = auto and pool.has_gpus(node_resource(serving_spec.node), str(name))
        serving = resolve_serving(serving_spec, self._registry, gpu)

        resources: Mapping[str, float] = {}
        hardware: dict[str, str] = {}
        device = serving.device if objective.serving and is_timing(objective) else proxy.device
        if cost != "instant" and not from_file:
            resources, hardware = resources_for(
                str(name), objective, spec.run, proxy, serving, serving_spec.node, device, pool
            )
        max_bytes = None
        # A stand-in has fewer layers, so `gpu_layers` would put too large a share of them on the GPU.
        if objective.stand_in and resources and serving.gpu_layers is None:
            memory = pool.least_memory(resources, serving.device, str(name))
            max_bytes = serving_spec.memory or allowance(memory, serving)

        conditions = _conditions(objective, serving, serving_spec.memory, hardware, context, fidelities[-1])
        runtime, trusted = None, found.built_in and cost == "instant"
        if (objective.runtime_method or modelled) and not from_file:
            found_runtime = self._registry.find("runtime", serving.runtime)
            made = make_runtime(serving, self._registry, context.folder)
            conditions = with_runtime(
                conditions, objective, found_runtime, made, context, installed=not pool.described
            )
            runtime = self._registry.pack(found_runtime, found_runtime.plugin)
            trusted = trusted and found_runtime.built_in
            if modelled:
                conditions |= {"cost_model": CostModel(modelled, made).fingerprint}
            elif objective.prediction and hardware and (found_runtime.built_in or serving_spec.calibration):
                with about(f"profile.{name.profile}" if name.profile else "serving"):
                    modelled = screening_hardware(serving_spec, serving, hardware["hardware"], context.folder)

        repeats = spec.proxy.seeds if objective.expensive else TIMED_REPEATS
        metric = Metric(
            name=str(name),
            objective=objective.name,
            unit=objective.unit,
            goal=objective.goal,
            cost=cost,
            version=_version(name, objective, found, context.folder),
            conditions=conditions,
            tokens=fidelities[-1].tokens if objective.expensive else None,
            own_length=objective.expensive and not objective.fidelity and objective.needs != "trained",
            noisy=objective.noisy,
            repeats=repeats if objective.noisy else 1,
            pooled=objective.pooled,
            fields={key: {"unit": field[0], "goal": field[1]} for key, field in objective.metrics.items()},
            role=objective.role,
        )
        return BoundObjective(
            metric=metric.revised(context.reference, fidelities[-1].contexts, fidelities[-1].min_depth),
            plugin=self._registry.pack(found, objective.function),
            needs=objective.needs,
            source=objective.default_source,
            trains=objective.fidelity,
            fidelities=tuple(fidelities if objective.fidelity else fidelities[-1:]),
            timeout=objective.timeout or TIMEOUTS[cost],
            resources=resources,
            alone=objective.exclusive and not resources.get("GPU"),
            options=objective.options or {},
            serving=serving,
            required=frozenset(self._fields[name]),
            hardware=(device, hardware) if pool.address and hardware else None,
            allowance=max_bytes,
            runtime=runtime,
            modelled=modelled,
            prediction=objective.prediction if modelled else None,
            trusted=trusted
            and bool(objective.role == "size" or objective.prediction or objective.runtime_method),
        )


def _as_served(name: MetricName, objective: Objective, serving: ServingSpec) -> Objective:
    """On named hardware, an objective with a prediction needs only the shape, and nothing can be timed."""
    if serving.hardware and objective.prediction:
        if objective.prediction == "cost" and serving.price is None:
            raise BadInput(f"{name}: set serving.price, that of one device for an hour")
        instant: dict[str, Any] = dict.fromkeys(
            ("expensive", "fidelity", "noisy", "exclusive", "stand_in"), False
        )
        return replace(
            objective, needs="shape", source="predicted", runtime_method=None, resources={}, **instant
        )
    if serving.hardware and is_timing(objective):
        raise BadInput(
            f"{name} is measured on a device, and cannot be predicted for {serving.hardware}; name it with a "
            'profile that sets device = "auto"'
        )
    if objective.prediction and cost_of(objective) == "instant":
        raise BadInput(f"{name} is only predicted; set serving.hardware (--hardware)")
    return objective


def _options(name: MetricName, objective: Objective, given: Mapping[str, Any]) -> dict[str, Any]:
    """The objective's defaults with the spec's values in their place."""
    if objective.options is None:
        return dict(given)
    if clashes := objective.options.keys() & ObjectiveSpec.model_fields:
        raise BadInput(
            f"{objective.name}: a spec's table has its own use for {min(clashes)}; rename that option"
        )
    for key, value in given.items():
        if key not in objective.options:
            known = [*objective.options, *ObjectiveSpec.model_fields]
            raise BadInput(f"objective.{name.objective}: {unknown('option', key, known)}")
        default = objective.options[key]
        try:
            # Where the default is a count or a text, the objective may parse forms such as "4k" itself.
            if type(default) in (list, dict, bool, float):
                TypeAdapter(type(default)).validate_python(value, strict=True)
        except ValidationError:
            raise BadInput(
                f"objective.{name.objective}.{key}: expected a value like {default!r}, not {value!r}"
            ) from None
    defaults = {
        key: list(value) if isinstance(value, tuple) else value for key, value in objective.options.items()
    }
    return defaults | dict(given)


def _version(name: MetricName, objective: Objective, found: Found, folder: Path) -> dict[str, Any]:
    """What identifies the objective in a measurement's key: its version, code and input files."""
    version: dict[str, Any] = {"version": objective.version}
    options = objective.options or {}
    with within(folder):
        try:
            # Built-ins change their version instead, so that an upgrade keeps stored values.
            if not found.built_in:
                version["code"] = code_fingerprint(objective.function)
            paths: list[str] = []
            for entry in objective.inputs:  # a path, or the name of an option that holds one or several
                value = options.get(entry, entry) or ()
                paths += [value] if isinstance(value, str) else value
            if objective.check:
                paths += objective.check(options) or ()
            if paths:
                version["inputs"] = {str(path): file_fingerprint(Path(path)) for path in paths}
        except Exception as error:
            cause = error if isinstance(error, BadInput) else describe_failure(error)
            raise BadInput(f"objective.{name.objective}: {cause}") from error
    return version


def _conditions(
    objective: Objective,
    serving: Serving,
    memory: int | None,
    hardware: dict[str, str],
    context: RunContext,
    fidelity: Fidelity,
) -> dict[str, Any]:
    """All else in a measurement's key, except its shape, tokens and seed."""
    conditions = conditions_of(serving) if objective.serving else {}
    if is_timing(objective):
        conditions |= hardware
    if objective.needs == "model":
        conditions["reference"] = context.reference.id
    if objective.stand_in and memory:
        conditions["memory"] = memory
    if objective.expensive:
        training = context.training_conditions(fidelity)
        if context.corpus is None:
            training["vocab"] = fidelity.vocab
        if context.proxy.equal == "time":
            training["hardware"] = hardware["hardware"]
        conditions |= {"training": training} if conditions else training
    if objective.resources:
        conditions["resources"] = dict(objective.resources)
    if objective.options:
        conditions["options"] = objective.options
    return conditions
