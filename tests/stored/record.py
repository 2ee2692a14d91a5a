"""Record what a release does, for later versions to be held to. Run it with that release installed.

    python tests/stored/record.py

It leaves alone the files that are there. Each function here runs in a copy of `project/`, through the
public API, and tests/integration/test_pinned.py calls the same functions to compare.
"""

import json
import math
import shutil
import sqlite3
import sys
import tempfile
from contextlib import chdir, closing, contextmanager, suppress
from dataclasses import asdict
from itertools import product
from pathlib import Path
from unittest.mock import patch

import nas_search_spaces
import optuna
import pytest

import nas
from nas import Layer, Shape
from nas.shape import PRESETS

PROJECT = Path(__file__).parent.absolute() / "project"
RECORDED = PROJECT.with_name("behaviour")


def search(spec, progress=False):
    """A search on the CPU, also where there is a GPU."""
    tables = {"serving": {"device": "cpu"}, "run": {"gpus_per_trial": 0}}
    spec = spec | {name: table | spec.get(name, {}) for name, table in tables.items()}
    return nas.search({"name": "pinned", "plugins": ["plugin.py"]} | spec, progress=progress)


def select(query):
    with closing(sqlite3.connect("nas.db")) as connection:
        return connection.execute(query).fetchall()


def small(*layers, **fields):
    return Shape(vocab=256, d_model=32, layers=layers, **fields)


PLAIN = Layer(32, 64, 2)
VARYING = (Layer(48, 96, 3), Layer(16, 32, 1), Layer(48, 96, 3))
SHAPES = {
    "llama": small(PLAIN, PLAIN),
    "llama, tied": small(PLAIN, PLAIN, tied=True),
    "gpt2": small(PLAIN, PLAIN, family="gpt2", positions=64),
    "gpt2, tied": small(PLAIN, PLAIN, family="gpt2", positions=64, tied=True),
    "varying widths": small(*VARYING),
    "varying widths, padded": small(*VARYING, resize="pad"),
    "varying widths, gpt2": small(*VARYING, family="gpt2", positions=64),
    "experts": small(Layer(32, 32, 2, experts=4, active_experts=2), PLAIN),
    "grouped queries": small(Layer(32, 64, 4, kv_heads=2), Layer(32, 64, 4, kv_heads=1, head_dim=16)),
    "qk_norm and qkv_bias": small(PLAIN, PLAIN, qk_norm=True, qkv_bias=True, rope_base=500.0),
    "window": small(Layer(32, 64, 2, window=4), PLAIN),
}
TRAININGS = {
    f"{name}, {recipe}": (shape, nas.Proxy(recipe=recipe, batch_tokens=256), 0)
    for (name, shape), recipe in product(SHAPES.items(), ["muon", "adamw"])
} | {
    "other settings": (SHAPES["llama"], nas.Proxy(context=16, batch_tokens=128, lr_scale=0.5), 7),
    "equal flops": (SHAPES["varying widths"], nas.Proxy(batch_tokens=256, equal="flops"), 0),
}


def losses(case):
    shape, proxy, seed = TRAININGS[case]
    corpus = nas.data.prepare("text.txt")
    _, report = nas.training.train(shape, corpus, proxy, 3072, seed, anchor=SHAPES["llama"])
    return {
        "tokens": report.tokens,
        "loss": round(report.loss, 6),
        "curve": [round(loss, 6) for _, loss in report.curve],
        "first_grad_norm": round(report.grad_norms[0][1], 6),
    }


BUILT_IN = [
    "active_params",
    "command",
    "compositional",
    "ff_rank",
    "flops",
    "induction",
    "kv_cache",
    "kv_io",
    "latency",
    "loss",
    "multi_hop",
    "parallel_latency",
    "params",
    "peak_memory",
    "prefill",
    "recall",
    "residual_rank",
    "throughput",
    "train_throughput",
    "weight_memory",
]
PLUG_IN = ["known", "slowness", "plain", "exclusive", "trained"]
FINGERPRINTED = ["calls_nas", "imported_names", "settings_constants", "shape_constants", "other_constants"]
SOME = ["loss", "latency", "kv_cache", "recall", *PLUG_IN]
SERVING = {"dtype": "bfloat16", "kv_dtype": "float16", "batch": 2, "context": 48, "memory": "1GiB"}
PROXY = {"context": 16, "batch_tokens": 256, "recipe": "adamw", "lr_scale": 0.5}
KEYED = {
    "defaults": {"track": BUILT_IN + PLUG_IN},
    "other settings": {"track": BUILT_IN + PLUG_IN, "serving": SERVING, "proxy": PROXY, "seed": 5},
    "profiles": {
        "track": ["latency@a", "prefill@a", "kv_cache@b", "latency@b", "plain@b"],
        "serving": {"batch": 4},
        "profile": {"a": {"runtime": "compiled"}, "b": {"context": 16, "kv_dtype": "bfloat16"}},
    },
    "options": {
        "track": ["latency", "loss", "plain"],
        "objective": {"latency": {"seconds": 1}, "loss": {"use": "known"}, "plain": {"scale": 3}},
    },
    "proxy.params": {"track": SOME, "proxy": {"params": "30k"}},
    "equal flops": {"track": SOME, "proxy": {"equal": "flops"}},
    "equal time": {"track": ["trained"], "proxy": {"equal": "time"}},
    "no corpus": {"track": ["known", "recall"], "data": {}},
    "ladder": {
        "objectives": ["loss", "latency", "kv_cache"],
        "budget": {"tokens": "1M"},
        "proxy": {"params": "30k"},
        "ladder": {"params": ["30k", "60k"], "tokens": [1024, 2048]},
    },
    "fingerprints": {"track": FINGERPRINTED},
}


def keys(case):
    """For each metric: what its setup is a hash of, and the keys of its stored measurements."""
    changes = KEYED[case]
    target = Shape(vocab=256, d_model=48, layers=(Layer(48, 96, 4),) * 3)
    spec = {
        "objectives": ["params"],
        "space": {"kind": "list", "shapes": [target.to_dict()]},
        "data": {"path": "text.txt"},
        "objective": {"command": {"argv": ["{python}", "pinned_helper.py"]}},
    } | changes
    spec["proxy"] = {"tokens": 1024, "seeds": 1} | changes.get("proxy", {})
    # A key does not depend on the value, and several built-in objectives take minutes at their defaults.
    with patch.object(nas.Objective, "__call__", lambda _, candidate: 1 + 1 / candidate.tokens):
        search(spec)
    rows = select(
        "SELECT metric, objective, version, conditions, setup, shape_id, tokens, seed, key "
        "FROM nas_readings JOIN nas_measurements ON id = measurement_id ORDER BY metric, tokens, seed"
    )
    metrics = {}
    for metric, objective, version, conditions, setup, *measurement in rows:
        hashed = [objective, json.loads(version), json.loads(conditions)]
        metrics.setdefault(metric, {"of": hashed, "setup": setup, "keys": []})["keys"].append(measurement)
    return metrics


SPACES = {
    "aspect": {"space": {"kind": "aspect"}},
    "aspect, gpt2": {"baseline": "gpt2", "budget": {}, "space": {"kind": "aspect"}},
    "ff_trade": {"space": {"kind": "ff_trade"}},
    "moe": {"space": {"kind": "moe"}},
    "moe, active": {"space": {"kind": "moe"}, "budget": {"params": "30M", "count": "active"}},
    "width_schedule": {},
    "width_schedule, KV heads": {
        "baseline": "smollm2-135m",
        "budget": {},
        "space": {"kv_ratio": {"choices": [1, 3]}},
    },
    "presets": {
        "budget": {},
        "space": {"kind": "list", "shapes": [shape.to_dict() for shape in PRESETS.values()][:9]},
        "run": {"trials": 9},
    },
    "plug-in": {"space": {"kind": "shallow"}},
}


def counts(shape):
    return {
        "id": shape.id,
        "params": asdict(shape.params),
        "flops": [shape.flops_per_token(context) for context in (1, 2048)],
        "kv_bytes": [shape.kv_bytes(2), shape.kv_bytes(2048, 3, "float8")],
        "stock_type": shape.stock_type,
    }


def fixed_counts(case):
    return counts(SHAPES.get(case) or PRESETS[case])


def draws(case):
    """A space's baseline and first seeded draws, each with its proxy."""
    spec = {
        "objectives": ["known"],
        "budget": {"params": "30M"},
        "proxy": {"params": "500k", "rungs": 1, "seeds": 1},
        "seed": 3,
    } | SPACES[case]
    trials = search(spec | {"run": {"trials": 6, "sampler": "random"} | spec.get("run", {})}).trials()
    ((inputs,),) = select("SELECT inputs FROM nas_searches")
    return {
        "space": json.loads(inputs)["space"],
        "trials": [
            {"knobs": trial.knobs, "shape": counts(trial.shape), "proxy": counts(trial.proxy_shape)}
            for trial in trials
        ],
    }


SAMPLERS = {name: {"run": {"sampler": name}} for name in ["auto", "tpe", "nsga2", "gp", "random"]} | {
    "auto, with limits": {"run": {}, "limits": ["slowness <= 7ms", "depth >= 2"]},
    # The points of a grid over a range differ in their last digit from one processor to the next.
    "grid": {"run": {"sampler": "grid"}, "space": {"kind": "aspect", "ff_ratio": {"choices": [2, 3, 4]}}},
}


def choices(case):
    """Each trial's shape, its state, and the last rung that it reached."""
    spec = {
        "objectives": ["known", "slowness", "kv_cache"],
        "proxy": {"tokens": "64k", "rungs": 3, "seeds": 2},
    } | SAMPLERS[case]
    found = search(spec | {"run": spec["run"] | {"trials": 14}})
    trials = [
        [trial.shape.id, trial.state, max(row["tokens"] or 0 for row in found.measurements(trial.id))]
        for trial in found.trials()
    ]
    return {"trials": trials, "front": sorted(trial.id for trial in found.front())}


def study_choices(case):
    space, budget = getattr(nas_search_spaces, case)(), nas.Budget(200_000)
    sampler = nas.ShapeSampler(space, budget, known={1: lambda shape: shape.kv_bytes(1024)}, seed=1)
    chosen = []

    def objective(trial):
        shape = sampler.suggest_shape(trial)
        chosen.append([shape.id, trial.params])
        loss = 1.5 + 0.1 * math.log(shape.depth / 6) ** 2 + 1 / shape.mean_width
        return loss, shape.kv_bytes(1024)

    optuna.create_study(directions=["minimize"] * 2, sampler=sampler).optimize(objective, n_trials=10)
    return chosen


def estimates(trials):
    return {
        trial.shape.id: {
            name: [metric.value, metric.low, metric.high, metric.n, metric.source]
            for name, metric in trial.metrics.items()
        }
        for trial in trials
    }


INTERRUPTED = {
    "objectives": ["loss", "slowness", "kv_cache"],
    "objective": {"loss": {"use": "known"}},
    "space": {"kind": "shallow"},
    "data": {"path": "text.txt"},
    "budget": {"params": "4M", "tokens": "100M"},
    "proxy": {"params": "200k", "tokens": "1M", "rungs": 2, "seeds": 2},
    "ladder": {"params": ["200k", "600k", "1.8M"], "tokens": ["1M", "4M"], "runners_up": 1},
    "run": {"trials": 5, "sampler": "random"},
}


def ending(found):
    front = found.front()
    return {
        "state": found.state,
        "front": [trial.shape.id for trial in front],
        "reused": front.reused,
        "estimates": estimates(found.trials()),
    }


def record_interrupted(pool):
    """Interrupt a search once a few of its runs at the ladder's second size are stored."""

    def watch(_):
        if len(pool.measured("loss@step2")) >= 3:
            pool.interrupt_after = 0

    with suppress(KeyboardInterrupt):
        search(INTERRUPTED, progress=watch)
    pool.interrupt_after = None
    with closing(sqlite3.connect("nas.db", isolation_level=None)) as connection:
        connection.execute(
            "UPDATE nas_searches SET folder = '/project', "
            "environment = json_set(environment, '$.platform', 'Linux')"
        )
        connection.execute("VACUUM INTO ?", [str(RECORDED / "interrupted.sqlite")])
        connection.execute("UPDATE nas_searches SET folder = ?", [str(Path.cwd())])
    resumed = ending(nas.resume("pinned", progress=False))
    with project():
        shutil.copy(RECORDED / "interrupted.sqlite", "nas.db")
        return {"resumed": resumed, "new": ending(search(INTERRUPTED | {"name": "new"}))}


TIMED = {
    "objectives": ["latency", "kv_cache"],
    "track": ["prefill"],
    "objective": {"latency": {"seconds": 0.02}, "prefill": {"seconds": 0.02}},
    "serving": {"device": "cpu", "context": 64},
}


def carried_timings():
    found = search(TIMED | {"serving": TIMED["serving"] | {"timings": str(RECORDED / "timings-file.json")}})
    return ending(found) | {"conditions": found.trial(1).metrics["latency"].conditions}


def runs():
    for depth, width, tokens in product([4, 12, 32], [256, 512, 1024], [2e9, 6e9, 2e10]):
        params = 12 * depth * width**2 + 64_000 * width
        loss = 1.7 + 150 * params**-0.28 + 300 * tokens**-0.3 + 0.6 * depth**-0.7 + 5 * width**-0.5
        loss *= 1 + 0.002 * math.sin(depth * width + tokens)
        yield {"depth": depth, "width": width, "params": params, "tokens": int(tokens), "loss": loss}


def law_answers():
    law = nas.Law.load(RECORDED / "law-file.json")
    rows = [
        {"depth": 12, "width": 768, "params": "134M", "tokens": "10B"},
        {"depth": 48, "width": 2048, "params": "2.5B", "tokens": "300B"},
    ]
    advice = nas.advise("200M", law=law, tokens="10B")
    return {
        "summary": law.summary(),
        "predictions": law.predict(rows),
        "advice": [[best.shape.id, best.change, best.low, best.high] for best in advice.front],
    }


CASES = {
    losses: TRAININGS,
    keys: KEYED,
    fixed_counts: [*SHAPES, *PRESETS],
    draws: SPACES,
    choices: SAMPLERS,
    study_choices: ["Aspect", "WidthSchedule"],
}


@contextmanager
def project():
    # Not removed, since the plug-in's helper module stays imported from the first copy.
    with chdir(shutil.copytree(PROJECT, tempfile.mkdtemp(), dirs_exist_ok=True)):
        yield


def in_project(function, *arguments):
    with project():
        return function(*arguments)


def write(name, observe):
    """A JSON object with a line for each key."""
    if not (file := RECORDED / f"{name}.json").exists():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in observe().items()]
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    sys.path.append(str(PROJECT.parents[1] / "support"))
    from searching import InlinePool

    if not (RECORDED / "timings-file.json").exists():
        nas.time_shapes(TIMED, RECORDED / "timings-file.json", shapes=4, progress=False)
    if not (RECORDED / "law-file.json").exists():
        nas.fit(list(runs()), RECORDED / "law-file.json")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("NAS_DB", raising=False)
        pool = InlinePool(monkeypatch)
        write("interrupted", lambda: in_project(record_interrupted, pool))
        write("carried_timings", lambda: in_project(carried_timings))
        write("law_answers", law_answers)
        for function, cases in CASES.items():
            write(function.__name__, lambda: {case: in_project(function, case) for case in cases})  # noqa: B023


if __name__ == "__main__":
    main()
