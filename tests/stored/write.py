"""Write the database of the present format, and what it holds, for later versions to be tested on.

    python tests/stored/write.py [SUFFIX]

It refuses to replace a file that is there. A suffix tells apart releases whose tables are the same.
"""

import json
import os
import sqlite3
import sys
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import nas
from nas.client.local import Local
from nas.store import Store
from nas.store.tables import REVISION

HERE = Path(__file__).parent.absolute()
PLUGIN = """
import nas

@nas.objective(unit="points", goal="max")
def score(candidate):
    if candidate.shape.depth == 1:
        raise nas.Infeasible("too shallow")
    return nas.Measurement(1, metrics={"depth": candidate.shape.depth}, warnings=["only a test"])
"""
TRAINER = """
import nas

@nas.objective(unit="nats", expensive=True, fidelity=True, noisy=True, serving=False)
def trainer(candidate):
    return 2 + 1 / candidate.proxy_shape.depth + 10 / candidate.tokens**0.5 + candidate.seed / 1000
"""
TRAINED = {
    "name": 'café "one"',
    "plugins": ["plugin.py"],
    "track": ["score"],
    "limits": ["kv_cache < 1GiB"],
    "budget": {"params": "200k", "tokens": "10M"},
    "proxy": {"params": "60k", "tokens": "8k", "rungs": 2, "seeds": 2},
    "ladder": {"params": ["60k", "120k"], "tokens": ["8k", "16k"], "runners_up": 0},
    "serving": {"context": 32},
    "run": {"trials": 4},
}
WAITING = {"name": "waiting", "objectives": ["flops", "kv_cache"], "run": {"trials": 3}}
GAP = {
    "name": "gap",
    "plugins": ["trainer.py"],
    "baseline": "gemma-3-270m",
    "objectives": ["loss_gap", "latency", "kv_cache"],
    "limits": ["weight_memory + kv_cache <= 1.5 * baseline"],
    "objective": {"loss": {"use": "trainer"}},
    "budget": {"tokens": "100M"},
    "proxy": {"seeds": 1},
    "serving": {"hardware": "h100", "runtime": "llama.cpp", "quant": "q4_k_m"},
    "run": {"trials": 3, "compute": "10m", "reproducible": True},
}


def contents(database):
    """All that the API can tell of a database."""
    return {
        search.name: {
            "summary": search.summary(),
            "front": [each.id for each in search.front()],
            "trials": [each.to_dict() for each in search.trials()],
            "measurements": [search.measurements(each.id) for each in search.trials()],
        }
        for search in nas.searches(db=database)
    }


def main():
    if (file := HERE / f"{'-'.join([REVISION, *sys.argv[1:]])}.sqlite").exists():
        sys.exit(f"{file} is there already")
    os.environ.pop("NAS_DB", None)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("plugin.py").write_text(PLUGIN)
        nas.search(TRAINED)
        nas.search(WAITING)
        Path("trainer.py").write_text(TRAINER)
        nas.search(GAP)
        Local(Store()).push("waiting", {"trials": 5})
        with closing(sqlite3.connect("nas.db", isolation_level=None)) as connection:
            # Nothing of the machine that wrote it is kept but its hardware.
            connection.execute(
                "UPDATE nas_searches SET folder = '/project', inputs = json_remove(inputs, '$.database'), "
                "environment = json_set(environment, '$.platform', 'Linux')"
            )
            connection.execute("VACUUM INTO ?", [str(file)])
        file.with_suffix(".json").write_text(json.dumps(contents("nas.db"), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
