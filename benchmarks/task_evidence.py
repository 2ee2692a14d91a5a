"""Evidence that each task objective measures something.

    python benchmarks/task_evidence.py [TASK ...] [--seeds N] [--cogs FOLDER]

Every row runs an objective as a search would, with its default options but for those shown, on one
thread. A cell is the mean over seeds, with their range. Shapes are depth x width, with heads of size 16
(one head below that) and d_ff = 2 x width. Times are process CPU time for one seed, pre-training included.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from nas_objectives.compositional import compositional
from nas_objectives.induction import induction
from nas_objectives.multi_hop import multi_hop
from nas_objectives.recall import recall

import nas
from nas.testing import candidate

PROXY = {"tokens": 100 * 1024, "context": 64, "batch_tokens": 1024}
REPEATS_OF_EXPOSURES = 30


class Run(NamedTuple):
    depth: int
    width: int
    options: dict[str, Any]


class Table(NamedTuple):
    objective: nas.Objective
    columns: dict[str, Callable[[nas.Measurement], float]]
    runs: list[Run]


def run(depth: int, width: int, **options: Any) -> Run:
    return Run(depth, width, options)


def metrics(*names: str) -> dict[str, Callable[[nas.Measurement], float]]:
    return {name: lambda found, name=name: found.metrics[name] for name in names}


ACCURACY = {"accuracy": lambda found: found.value}
BY_HOPS = {f"hop {hop + 1}": lambda found, hop=hop: found.details["by_hops"][hop] for hop in range(3)}
PAIRS = metrics("in_distribution", "lexical", "structural", "in_distribution_loss", "pretrain_loss")
TABLES = {
    "induction": Table(
        induction, ACCURACY, [run(2, 32, steps=0), run(1, 32), run(1, 64, steps=600), run(2, 32)]
    ),
    "multi_hop": Table(
        multi_hop,
        BY_HOPS,
        [
            run(2, 32, steps=0),
            *(run(*size) for size in ((1, 32), (2, 32), (2, 48), (4, 32), (6, 32))),
            *(run(depth, 32, scratchpad=True) for depth in (1, 2)),
        ],
    ),
    "recall": Table(
        recall,
        ACCURACY | metrics("bits"),
        [run(1, 64, steps=0), run(1, 8), run(1, 8, steps=1500), run(1, 16), run(1, 32), run(1, 64)],
    ),
    "passives": Table(
        compositional,
        PAIRS,
        [
            run(2, 48, steps=0),
            run(1, 48),
            run(2, 48),
            *(run(depth, 48, pretrain_loss=2.4, in_distribution_loss=0.1) for depth in (2, 4)),
        ],
    ),
}


def cogs_table(folder: Path, scratch: Path) -> Table:
    """COGS as it is, and with its exposure examples repeated: two epochs do not teach a word seen once."""
    files = {name: str(folder / f"{name}.tsv") for name in ("train", "test", "gen")}
    lines = Path(files["train"]).read_text(encoding="utf-8").splitlines()
    exposures = [line for line in lines if not line.endswith("\tin_distribution")]
    repeated = scratch / "repeated.tsv"
    repeated.write_text("\n".join(lines + exposures * (REPEATS_OF_EXPOSURES - 1)), encoding="utf-8")
    runs = [(0, files), (1500, files), (1500, files | {"train": str(repeated)})]
    return Table(compositional, PAIRS, [run(2, 48, steps=steps, **paths) for steps, paths in runs])


def cell(values: list[float]) -> str:
    digits = 0 if max(values) > 100 else 2
    mean, low, high = (f"{value:,.{digits}f}" for value in (fmean(values), min(values), max(values)))
    return mean if low == high else f"{mean} ({low} to {high})"


def show(table: Table, seeds: int) -> None:
    print("| Shape | Parameters | Options |", " | ".join(table.columns), "| Seconds |")
    print("|---" * (len(table.columns) + 4) + "|")
    for depth, width, options in table.runs:
        layer = nas.Layer(width, 2 * width, max(1, width // 16))
        shape = nas.Shape(vocab=256, d_model=width, layers=(layer,) * depth)
        start = time.process_time()
        found = [
            table.objective(candidate(table.objective, shape, options=options, seed=seed, proxy=PROXY))
            for seed in range(seeds)
        ]
        shown = [
            f"{name} = {Path(value).name if name == 'train' else str(value).lower()}"
            for name, value in options.items()
            if name not in ("test", "gen")
        ]
        cells = [cell([read(result) for result in found]) for read in table.columns.values()]
        seconds = f"{(time.process_time() - start) / seeds:.0f}"
        row = [f"{depth} x {width}", f"{shape.params.non_embedding:,}", ", ".join(shown), *cells, seconds]
        print("|", " | ".join(row), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TABLES)} and cogs; by default, all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cogs", type=Path, help="a folder with COGS's train.tsv, test.tsv and gen.tsv")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        tables = TABLES | ({"cogs": cogs_table(arguments.cogs, Path(scratch))} if arguments.cogs else {})
        if unknown := set(arguments.tasks) - tables.keys():
            parser.error(f"cannot run {min(unknown)}; choose from {', '.join(TABLES)}, or cogs with --cogs")
        for name in arguments.tasks or tables:
            print(f"\n{name}\n")
            show(tables[name], arguments.seeds)


if __name__ == "__main__":
    main()
