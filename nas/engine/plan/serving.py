"""A spec's serving settings in full, and the runtimes that they name."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nas.engine.measure.request import shared_runtime, within
from nas.engine.plan.resources import Pool, node_resource
from nas.engine.plan.timings import with_timed_device
from nas.errors import BadInput, about, unknown
from nas.metric_names import RESERVED_PROFILE, MetricName
from nas.pareto.where import measured, parse_conditions
from nas.plugins import Objective, Runtime
from nas.plugins.fingerprint import code_fingerprint
from nas.plugins.pickling import describe_failure
from nas.plugins.registry import Found, Registry
from nas.plugins.runtimes import check_settings
from nas.settings import PYTORCH_RUNTIMES, Serving
from nas.shape import Shape
from nas.spec import ServingSpec, Spec


def serving_of(spec: Spec, profile: str | None) -> ServingSpec:
    if profile is None:
        return spec.serving
    if RESERVED_PROFILE.fullmatch(profile):
        raise BadInput(f"@{profile} comes from a search's [ladder], and can be named only in queries")
    if profile not in spec.profile:
        raise BadInput(f"{unknown('profile', profile, spec.profile)}; define it as [profile.{profile}]")
    return spec.serving.for_profile(spec.profile[profile])


def require_known_runtime(spec: Spec, registry: Registry, profile: str | None) -> None:
    """Timings that come from a file need no runtime on this machine."""
    serving = serving_of(spec, profile)
    if serving.runtime and not serving.timings:
        table = f"profile.{profile}" if profile and spec.profile[profile].runtime else "serving"
        with about(f"{table}.runtime"):
            registry.find("runtime", serving.runtime)


def resolve_serving(table: ServingSpec, registry: Registry, gpu: bool) -> Serving:
    """With its runtime's defaults, if that runtime is known here."""
    if table.runtime is None or table.runtime not in registry.names("runtime"):
        return table.resolve(gpu)
    return table.resolve(gpu, registry.find("runtime", table.runtime).plugin.defaults)


@contextmanager
def _running(serving: Serving, folder: Path) -> Iterator[None]:
    """Run a runtime's code in the spec's folder, and report its failures as bad input."""
    with within(folder), about(f"runtime {serving.runtime}"):
        try:
            yield
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(describe_failure(error)) from error


def make_runtime(serving: Serving, registry: Registry, folder: Path) -> Runtime:
    """Raises BadInput if it does not take these settings. Its library need not be installed."""
    plugin = registry.find("runtime", serving.runtime).plugin
    with _running(serving, folder):
        check_settings(plugin, serving)
        return shared_runtime(plugin, serving)


def runtime_of(table: ServingSpec, registry: Registry, pool: Pool, folder: Path) -> Runtime:
    if table.timings:
        table = with_timed_device(folder / table.timings, table)
    # The device changes nothing that PyTorch's runtimes are asked here, so no cluster is contacted for them.
    depends = table.device in (None, "auto") and table.runtime not in (None, *PYTORCH_RUNTIMES)
    gpu = depends and pool.has_gpus(node_resource(table.node), "serving")
    return make_runtime(resolve_serving(table, registry, gpu), registry, folder)


def require_installed(runtime: Runtime, folder: Path) -> None:
    with _running(runtime.serving, folder):
        runtime.version()


def space_runtimes(spec: Spec, registry: Registry, pool: Pool, folder: Path, strict: bool) -> list[Runtime]:
    """Those that every shape must suit: that of `[serving]`, and of each profile that is searched or limited.

    One that cannot be made here is left out if its timings come from a file, or unless `strict`.
    """
    names = [*spec.objectives, *measured(parse_conditions(spec.limits))]
    runtimes = []
    for profile in dict.fromkeys([None, *(MetricName.parse(name).profile for name in names)]):
        table = serving_of(spec, profile)
        with suppress(*([] if strict and not table.timings else [BadInput])):
            runtimes.append(runtime_of(table, registry, pool, folder))
    return runtimes


def with_runtime(
    conditions: dict[str, Any],
    objective: Objective,
    found: Found,
    runtime: Runtime,
    reference: Shape,
    folder: Path,
) -> dict[str, Any]:
    """The conditions with the runtime's version. Raises BadInput if it cannot serve the objective."""
    if not runtime.uses_pytorch:
        conditions = {key: value for key, value in conditions.items() if key != "torch"}
    with _running(runtime.serving, folder):
        if not hasattr(runtime, str(objective.runtime_method)):
            raise BadInput(f"it cannot measure {objective.name}; remove that objective")
        if objective.needs == "model" and (objection := runtime.objection(reference)):
            raise BadInput(f"it cannot run the reference shape: {objection}; set a baseline that it can run")
        if not found.built_in:
            code = code_fingerprint(found.plugin)
            return conditions | {"runtime_version": str(runtime.version()), "runtime_code": code}
        # A built-in runtime's sizes need no library, and PyTorch's version is a condition already.
        if objective.needs == "shape" or runtime.uses_pytorch:
            return conditions
        return conditions | {"runtime_version": str(runtime.version())}
