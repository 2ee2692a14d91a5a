"""Train proxies of the Gemstones shapes, adding them to results/gemstone_proxies.csv.

    python benchmarks/gemstone_proxies.py GEMSTONES.csv NOVELS

Each size class is shrunk so that its middle shape has each of SIZES. Runs that are already in the file are
skipped, so this can be stopped and started again. Start one copy for each core, and they share the work.
"""

import argparse
import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from gemstones import Model, middle, read_classes

from nas.data import Corpus, prepare
from nas.hashing import digest
from nas.settings import Proxy
from nas.shape import Shape
from nas.shape.shrinking import Shrinking

RUNS = Path(__file__).parent / "results" / "gemstone_proxies.csv"
SCRATCH = Path(tempfile.gettempdir()) / "nas-gemstone-proxies"
SIZES = (150_000, 50_000, 400_000)
LENGTHS = (2**18, 2**20)


class Run(NamedTuple):
    model: str
    size: int
    tokens: int


def shrinking(models: list[Model], size: int) -> Shrinking:
    return Shrinking.to(size, middle(models).shape, 256, Proxy.context)


def proxies(classes: dict[str, list[Model]]) -> Iterator[tuple[str, int, Shape]]:
    for size in SIZES:
        for models in classes.values():
            yield from ((model.name, size, shrinking(models, size)(model.shape)) for model in models)


def losses() -> dict[Run, float]:
    rows = csv.DictReader(RUNS.read_text().splitlines() if RUNS.exists() else [])
    return {Run(row["model"], int(row["size"]), int(row["tokens"])): float(row["loss"]) for row in rows}


def train_once(run: Run, shape: Shape, corpus: Corpus) -> None:
    from nas.training import train  # PyTorch loads only here, so that reading the results is quick

    _, report = train(shape, corpus, Proxy(), run.tokens, seed=0, checkpoint=SCRATCH / f"{shape.id}.pt")
    row = run._asdict() | {
        "proxy_depth": shape.depth,
        "proxy_width": shape.d_model,
        "proxy_non_embedding": shape.params.non_embedding,
        "loss": f"{report.loss:.5f}",
    }
    with RUNS.open("a") as file:
        header = [] if file.tell() else [list(row)]
        csv.writer(file, lineterminator="\n").writerows([*header, row.values()])
    print(*row.values(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gemstones", type=Path, help="the table of published losses")
    parser.add_argument("data", type=Path, help="a folder of text")
    arguments = parser.parse_args()
    corpus = prepare(arguments.data)
    SCRATCH.mkdir(exist_ok=True)
    for name, size, shape in proxies(read_classes(arguments.gemstones)):
        try:
            with FileLock(SCRATCH / digest([name, size]), timeout=0):
                for run in (Run(name, size, tokens) for tokens in LENGTHS):
                    if run not in losses():
                        train_once(run, shape, corpus)
        except Timeout:
            continue  # another copy has this proxy


if __name__ == "__main__":
    main()
