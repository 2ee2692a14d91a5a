"""A search as one would wire it by hand: Ray Tune with its OptunaSearch, and every shape trained in full.

It has the product's space, trainer and timer, reuses its actors, and pays for no invalid or repeated shape.
live_search.py runs it.
"""

import json
import sys
from pathlib import Path

import optuna
from nas_search_spaces.width_schedule import WidthSchedule

from nas import Budget, Proxy, Serving, Shape
from nas.data import prepare
from nas.engine.ray.cluster import embedded_ray
from nas.hardware import machine
from nas.plugins.spaces import build_valid, draw_shapes, resolve_knobs
from nas.sampler.sampler import distribution

SPACE, BUDGET, METRICS = WidthSchedule(), Budget(100_000), ["loss", "latency", "kv_cache"]


def measure(shape: Shape, tokens: int, seed: int, data: Path | None) -> dict[str, float]:
    from nas.model import served_model, time_against
    from nas.training import train

    serving = Serving()
    models = (served_model(timed, serving) for timed in (shape, SPACE.baseline(BUDGET)))
    return {
        "latency": time_against(*models, serving).ratio,
        "loss": train(shape, prepare(data), Proxy(), tokens, seed)[1].loss,
        "kv_cache": shape.kv_bytes(serving.context, serving.batch, serving.kv_dtype),
    }


def searcher():
    """Ray's OptunaSearch, asked again until it gives a new, valid shape; after five tries, a random one."""
    from ray.tune.search.optuna import OptunaSearch

    seen, random_draws = set(), draw_shapes(SPACE, BUDGET, 100, seed=0)

    class ValidShapes(OptunaSearch):
        def suggest(self, trial_id):
            for attempt in range(1_000):
                if attempt >= 5:
                    self._ot_study.enqueue_trial(random_draws.pop().values)
                shape = build_valid(SPACE, super().suggest(trial_id), BUDGET)
                if shape is not None and shape.id not in seen:
                    seen.add(shape.id)
                    return {"shape": json.dumps(shape.to_dict())}
                self._ot_study.tell(self._ot_trials.pop(trial_id), state=optuna.trial.TrialState.FAIL)
            return self.FINISHED

    space = {name: distribution(knob) for name, knob in resolve_knobs(SPACE, BUDGET).items()}
    return ValidShapes(space, metric=METRICS, mode=["min"] * 3, seed=0)


def search(trials: int, tokens: int, data: Path | None) -> list[dict]:
    with embedded_ray({"CPU": machine.cores(), "GPU": 0}) as scratch:  # Ray's defaults call outside addresses
        from ray import tune

        def trainable(config):
            return measure(Shape.from_dict(json.loads(config["shape"])), tokens, 0, data)

        results = tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=searcher(),
                num_samples=trials,
                max_concurrent_trials=machine.cores(),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=str(scratch / "tune"), verbose=0),
        ).fit()
        return [
            {"shape": json.loads(result.config["shape"]), "point": [result.metrics[name] for name in METRICS]}
            for result in results
        ]


if __name__ == "__main__":
    to, trials, tokens, *data = sys.argv[1:]
    Path(to).write_text(json.dumps(search(int(trials), int(tokens), Path(data[0]) if data else None)))
