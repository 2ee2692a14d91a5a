"""The functions that `nas` exports to list hardware, to predict for it, and to calibrate this device."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nas.arguments import checked
from nas.client.progress import Watcher, watching
from nas.errors import BadInput, about
from nas.hardware import machine
from nas.hardware.constants import Fitted
from nas.hardware.cost_model import CostModel
from nas.hardware.devices import Hardware, known_hardware
from nas.plugins.registry import Registry
from nas.settings import PathLike
from nas.shape import load_shape
from nas.shape.parts.hybrid import NOT_SEARCHABLE
from nas.spec import ServingSpec, validate
from nas.spec.hardware import load_hardware

_OTHER_DEVICES = {"hardware", "devices", "pipeline", "price", "node", "timings", "calibration"}


@checked
def list_hardware(sources: Sequence[PathLike] = ()) -> list[dict[str, Any]]:
    """The data sheet of each known device, or of these names and files, and what was timed on it.

    `status` is `calibrated` or `data sheet`. `timed` names the runtimes that whole models were timed in, and
    `kernels` if those were. `margin` is the least share by which a 90% interval passes a decoding time.
    """
    chosen = [load_hardware(os.fspath(source), Path()) for source in sources] or known_hardware().values()
    return list(map(_described, chosen))


def _described(hardware: Hardware) -> dict[str, Any]:
    fitted = Fitted.shipped()
    basis = fitted.basis(hardware, hardware.runtime)
    kernels = ["kernels"] if hardware.is_known and hardware.name in fitted.kernels else []
    sheet = {name: value for name, value in asdict(hardware).items() if name != "calibration"}
    return sheet | {
        "status": "data sheet" if basis.level == "data sheet" else "calibrated",
        "timed": [*fitted.timed_runtimes(hardware), *kernels],
        "margin": round(basis.margin, 3),
    }


@checked
def load_cost_model(hardware: PathLike, *, plugins: Sequence[PathLike] = (), **serving: Any) -> CostModel:
    """The cost model of a named device or a hardware file, with these keys of `[serving]`."""
    from nas.engine.plan.serving import make_cost_model

    table = validate(ServingSpec, serving | {"hardware": os.fspath(hardware)})
    return make_cost_model(table, Registry.of(plugins, Path()), Path())


@checked
def calibrate(
    runtime: str,
    to: PathLike,
    *,
    baseline: PathLike = "smollm2-135m",
    plugins: Sequence[PathLike] = (),
    progress: Watcher = True,
    **serving: Any,
) -> dict[str, Any]:
    """Time a dozen shapes of about the baseline's size here, and write this device's hardware file.

    `serving` takes keys of `[serving]`. Returns the file's keys, and under `timings` each shape's time, with
    the error of a fit that leaves it out.
    """
    from nas.engine import calibrate
    from nas.engine.plan.serving import make_runtime, resolve_serving

    table, registry = validate(ServingSpec, serving | {"runtime": runtime}), Registry.of(plugins, Path())
    if other := table.given().keys() & _OTHER_DEVICES:
        raise BadInput(f"{min(other)}: a calibration times this one device; remove the key")
    with about("baseline"):
        around = load_shape(baseline if isinstance(baseline, str) else Path(baseline))
        if around.hybrid:
            raise BadInput(NOT_SEARCHABLE)
    settings = resolve_serving(table, registry, gpu=table.device != "cpu" and bool(machine.gpus()))
    with watching(progress) as notify:
        return calibrate.calibrate(make_runtime(settings, registry, Path()), around, Path(to), notify)
