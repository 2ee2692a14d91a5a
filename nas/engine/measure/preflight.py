"""A few seconds of `nas doctor`'s checks, before the first measurement on each kind of GPU."""

from contextlib import suppress
from dataclasses import asdict

from nas.data.cache import cache_dir
from nas.engine.measure.request import Request
from nas.errors import NasError, headline
from nas.hardware import gpus, machine
from nas.hashing import digest
from nas.settings import PYTORCH_RUNTIMES

_passed: set[str] = set()


def check_gpu(request: Request) -> None:
    """Raises NasError if the GPU cannot train or serve such layers as the request's, or gets them wrong.

    A check that has passed is remembered in the cache, until the GPU, its driver or the software changes.
    """
    objective = request.objective
    if "GPU" not in objective.resources or objective.needs not in ("trained", "model"):
        return
    if objective.needs == "trained":
        task, device, mode = "train", request.context.proxy.device, str(request.context.proxy.mode)
    elif objective.serving.runtime in PYTORCH_RUNTIMES:
        task, device, mode = "serve", objective.serving.device, objective.serving.runtime
    else:
        return
    if device != "cuda" or not gpus.find().devices:
        return
    from nas.doctor import checks

    node = machine.this_node()
    gpu = node.devices["cuda"].name
    for kind in checks.kinds_of(request.shape):
        # Compiling takes too long for this.
        check = checks.Check(task, kind, "eager" if mode == "eager" else "graph")
        key = digest([gpu, gpus.driver(), node.environment["libraries"], asdict(check)])
        if key in _passed or (mark := cache_dir() / "checked-gpus" / key).exists():
            _passed.add(key)
            continue
        try:
            check.run(device)
        except Exception as error:
            setting = "proxy.mode" if task == "train" else "serving.runtime"
            raise NasError(
                f"the {gpu} of {node.name} failed a check ({check}): {headline(error)}\n"
                "Run `nas doctor` there for a full report."
                + ("" if mode == "eager" else f' With {setting} = "eager", no CUDA graphs are used.')
            ) from error
        _passed.add(key)
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
