"""The CPU time of commands that train nothing, with all their processes: medians of three runs.

python benchmarks/command_speed.py

Each run has an empty database. The first dry run on a machine also tokenises the default corpus, and has
a row of its own.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

EXACT = {"objectives": ["flops", "kv_cache", "weight_memory"], "budget": {"params": "125M"}}
LARGE = {"budget": {"params": "400B"}, "serving": {"hardware": "h100", "devices": 16}}
SUCCESSOR = "--baseline smollm2-135m --tokens 600B"
# With the exit status that each must have.
COMMANDS = {
    "--dry-run": 0,
    "--dry-run --budget 125M": 0,
    "--dry-run --budget 7B": 0,
    "large.json --dry-run": 0,
    f"--dry-run {SUCCESSOR}": 0,
    "--dry-run --baseline llama-3.1-8b --tokens 15T --hardware h100 --compute 200h": 0,
    "--budget 1B --where 'kv_cache<=1KiB'": 2,
    f"{SUCCESSOR} --where 'kv_cache<=0.001*baseline'": 2,
    "exact.json --trials 10000": 0,
}


def cpu_seconds(arguments: str, status: int, cache: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for name, spec in (("exact", EXACT), ("large", LARGE)):
            Path(folder, f"{name}.json").write_text(json.dumps(spec))
        before = sum(os.times()[2:4])
        command = [sys.executable, "-m", "nas", "search", *shlex.split(arguments)]
        result = subprocess.run(
            command, cwd=folder, env=os.environ | {"NAS_CACHE": cache}, capture_output=True, text=True
        )
        if result.returncode != status:
            raise SystemExit(f"{arguments}: exit status {result.returncode}\n{result.stderr[-2000:]}")
        return sum(os.times()[2:4]) - before


def main() -> None:
    print("| `nas search` with | CPU seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        print(f"| `--dry-run`, the first on a machine | {cpu_seconds('--dry-run', 0, cache):.1f} |")
        for arguments, status in COMMANDS.items():
            seconds = median(cpu_seconds(arguments, status, cache) for _ in range(3))
            print(f"| `{arguments}` | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
