"""The Ray Tune trainable. Its actor, and the sandbox that it keeps, serve one job after another."""

import os
import pickle
from typing import Any

from ray import tune

from nas.engine.sandbox import Sandbox


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        # Users' code sees their real home, not Ray's, and no GPU but those that it was given.
        env = {**os.environ, "HOME": config["home"]}
        if not config["resources"].get("GPU"):
            env["CUDA_VISIBLE_DEVICES"] = ""
        self._sandbox = Sandbox(env)

    def step(self) -> dict[str, Any]:
        outcomes = [self._sandbox.measure(request) for request in pickle.loads(self.config["requests"])]
        return {"outcomes": pickle.dumps(outcomes), "done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def cleanup(self) -> None:
        self._sandbox.close()

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([config["resources"]])
