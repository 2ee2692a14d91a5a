"""The Ray Tune trainable. Its actor, and the sandbox that it keeps, serve one assignment after another."""

import os
import pickle
import shutil
import sys
from collections import deque
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ray import tune

from nas.data.cache import cache_dir, scratch_folder
from nas.engine.measure.checkpoints import Checkpoints
from nas.engine.measure.request import Request
from nas.engine.measure.sandbox import Sandbox
from nas.engine.ray.files import FileBundle, mirrored
from nas.errors import NasError
from nas.hardware import machine
from nas.plugins.metric import Outcome

_MOST_COMPILE_WORKERS = 8


def _unless_exiting(event: Any) -> None:
    """Ray ends a worker by raising SystemExit, which prints a traceback if it lands in a finaliser."""
    if not isinstance(event.exc_value, SystemExit):
        sys.__unraisablehook__(event)


class Worker(tune.Trainable):
    """A step is one measurement, so that the driver stores each as it ends."""

    def setup(
        self,
        config: dict[str, Any],
        bundle: FileBundle | None = None,
        home: str | None = None,
        version: str = "",
    ) -> None:
        # Users' code sees their real home, not Ray's, and no GPU but those that it was given.
        env = {**os.environ, **({"HOME": home} if home else {})}
        if not config["resources"].get("GPU"):
            env["CUDA_VISIBLE_DEVICES"] = ""
        self._bundle, self._version, self._stack = bundle, version, ExitStack()
        cores = min(max(1, int(config["resources"].get("CPU", 1))), _MOST_COMPILE_WORKERS)
        self._sandbox = self._stack.enter_context(closing(Sandbox(env, cores)))
        sys.unraisablehook = _unless_exiting
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._packed = new_config["requests"]
        self._requests: deque[Request] = deque()
        return True

    def step(self) -> dict[str, Any]:
        outcome: Outcome | NasError
        try:
            machine.require_version(os.uname().nodename, machine.VERSION, self._version)
            self._requests = self._requests or deque(pickle.loads(self._packed))
            outcome = self._measure(self._requests.popleft())
        except NasError as error:  # the machine is at fault, not the shape, so the search stops
            outcome = error
        return {"outcome": pickle.dumps(outcome), "done": not self._requests}

    def _measure(self, request: Request) -> Outcome:
        request = self._bundle.localise(request) if self._bundle else request
        if request.context.files is not None:
            return self._sandbox.measure(request)
        bucket, files = request.context.bucket, self._scratch / "search"
        try:
            with mirrored(Checkpoints(bucket), request.folders, files) if bucket else nullcontext():
                return self._sandbox.measure(replace(request, context=replace(request.context, files=files)))
        finally:
            shutil.rmtree(files, ignore_errors=True)

    @cached_property
    def _scratch(self) -> Path:
        return self._stack.enter_context(scratch_folder(cache_dir() / "scratch"))

    def cleanup(self) -> None:
        self._stack.close()

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["resources"]])
