"""A spec's serving settings in full, and the runtimes that they name."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from nas.engine.measure.request import RunContext, running_plugin, shared_runtime
from nas.engine.plan.resources import Pool, node_resource
from nas.engine.plan.timings import with_timed_device
from nas.errors import BadInput, about, unknown
from nas.hardware.cost_model import CostModel
from nas.hardware.devices import TYPICAL, Hardware, known_hardware
from nas.metric_names import RESERVED_PROFILE, MetricName
from nas.pareto.where import measured, parse_conditions
from nas.plugins import Objective, Runtime
from nas.plugins.fingerprint import code_fingerprint
from nas.plugins.registry import Found, Registry
from nas.plugins.runtimes import check_settings
from nas.settings import PYTORCH_RUNTIMES, Serving
from nas.spec import ServingSpec, Spec
from nas.spec.hardware import load_hardware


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
    with about(f"runtime {serving.runtime}"), running_plugin(folder):
        yield


def make_runtime(serving: Serving, registry: Registry, folder: Path) -> Runtime:
    """Raises BadInput if it does not take these settings. Its library need not be installed."""
    plugin = registry.find("runtime", serving.runtime).plugin
    with _running(serving, folder):
        check_settings(plugin, serving)
        return shared_runtime(plugin, serving)


def on_hardware(table: ServingSpec, registry: Registry, folder: Path) -> tuple[ServingSpec, Hardware | None]:
    """The hardware that the table names, if any, and the table with what follows from it."""
    given = table.given()
    if table.hardware is None:
        for key in ("devices", "pipeline", "price"):
            if key in given and (key == "price" or given[key] > 1):
                raise BadInput(
                    f"{key} is only for predictions; name the hardware too (`nas hardware` lists it)"
                )
        return table, None
    for key in ("timings", "node", "gpu_layers", "calibration"):
        if key in given:
            raise BadInput(f"{key} is for measured timings, and with hardware they are predicted; remove one")
    if (table.devices or 1) % (table.pipeline or 1):
        raise BadInput(f"{table.devices or 1} devices cannot form {table.pipeline} equal pipeline stages")
    hardware = load_hardware(table.hardware, folder)
    if (table.devices or 1) > 1 and not hardware.is_gpu:
        raise BadInput(f"devices: only GPUs share a model, and {hardware.name} is none")
    runtime = table.runtime or hardware.runtime
    platforms = registry.find("runtime", runtime).plugin.platforms
    if platforms and hardware.platform not in (None, *platforms):
        raise BadInput(f"{runtime} does not run on {hardware.name}; its usual runtime is {hardware.runtime}")
    usual: dict[str, Any] = {}
    if hardware.calibration and runtime == hardware.runtime:  # what was timed, unless the table differs
        keys = ("threads",) if table.dtype else ("threads", "quant", "dtype", "kv_dtype")
        usual = {key: hardware.calibration.settings.get(key) for key in keys}
    device = {"hardware": hardware.name, "runtime": runtime, "device": "cuda" if hardware.is_gpu else "cpu"}
    return table.model_copy(update=usual | given | device), hardware


def make_cost_model(table: ServingSpec, registry: Registry, folder: Path) -> CostModel:
    """For a table that names hardware."""
    table, hardware = on_hardware(table, registry, folder)
    assert hardware is not None
    return CostModel(hardware, make_runtime(resolve_serving(table, registry, gpu=False), registry, folder))


def screening_hardware(table: ServingSpec, serving: Serving, device: str, folder: Path) -> Hardware:
    """What the cost model takes the `device` that times shapes for: its calibration, or a typical device."""
    if table.calibration is None:
        return known_hardware()[TYPICAL[serving.device]]
    with about("calibration"):
        hardware = load_hardware(table.calibration, folder)
        if hardware.calibration is None:
            raise BadInput(f"{table.calibration} has only a data sheet; `nas calibrate` writes such a file")
        if (hardware.runtime, hardware.calibration.device) != (serving.runtime, device):
            raise BadInput(
                f"{table.calibration} is of {hardware.runtime} on {hardware.calibration.device}, and shapes "
                f"are timed in {serving.runtime} on {device}; run `nas calibrate` there"
            )
    return hardware


def runtime_of(table: ServingSpec, registry: Registry, pool: Pool, folder: Path) -> Runtime:
    table, _ = on_hardware(table, registry, folder)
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
        place = about(f"profile.{profile}") if profile else nullcontext()
        with suppress(*([] if strict and not table.timings else [BadInput])), place:
            runtimes.append(runtime_of(table, registry, pool, folder))
    return runtimes


def with_runtime(
    conditions: dict[str, Any],
    objective: Objective,
    found: Found,
    runtime: Runtime,
    context: RunContext,
    installed: bool,
) -> dict[str, Any]:
    """The conditions with the runtime's version, if `installed`. Raises BadInput if it cannot serve."""
    if not runtime.uses_pytorch:
        conditions = {key: value for key, value in conditions.items() if key != "torch"}
    with _running(runtime.serving, context.folder):
        if objective.runtime_method and not hasattr(runtime, objective.runtime_method):
            raise BadInput(f"it cannot measure {objective.name}; remove that objective")
        if objective.needs == "model" and (objection := runtime.objection(context.reference)):
            raise BadInput(f"it cannot run the reference shape: {objection}; set a baseline that it can run")
        if not installed:
            return conditions
        if not found.built_in:
            version = {} if runtime.serving.hardware else {"runtime_version": str(runtime.version())}
            return conditions | version | {"runtime_code": code_fingerprint(found.plugin)}
        # A built-in runtime's sizes need no library, and PyTorch's version is a condition already.
        if objective.needs == "shape" or runtime.uses_pytorch:
            return conditions
        return conditions | {"runtime_version": str(runtime.version())}
