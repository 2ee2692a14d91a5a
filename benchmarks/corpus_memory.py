"""Peak memory and time of preparing a large corpus, against the target of under 500 MB for 1 GB.

    python benchmarks/corpus_memory.py TEXT_FOLDER [--size 1G] [--form text] [--tokenizer bytes]

The corpus is the folder's words, drawn at random by their frequency, because copies of the folder would be
refused as repeats. It is prepared in a fresh process with an empty cache.
"""

import argparse
import json
import os
import re
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from nas.data import prepare
from nas.text import read_text
from nas.units import parse_count

FORMS = {
    "text": "a.txt",
    "one-line": "a.txt",
    "no-spaces": "a.txt",
    "jsonl": "a.jsonl",
    "parquet": "a.parquet",
}
TARGET_MB = 500


def documents(folder: Path, size: int) -> Iterator[str]:
    words = np.array([word for file in sorted(folder.iterdir()) for word in read_text(file).split()], object)
    rng = np.random.default_rng(0)
    while size > 0:
        lines = words[rng.integers(len(words), size=(60, 12))].tolist()
        document = "\n".join(map(" ".join, lines)) + "\n"
        size -= len(document.encode())
        yield document


def write(folder: Path, size: int, form: str, path: Path) -> None:
    if form == "parquet":
        import pyarrow
        from pyarrow.parquet import write_table

        # One row group for everything is the hardest case for a reader.
        table = pyarrow.table({"text": pyarrow.array(documents(folder, size), pyarrow.large_string())})
        write_table(table, path, row_group_size=len(table))
        return
    change = {
        "text": lambda text: text,
        "one-line": lambda text: text.replace("\n", " "),
        "no-spaces": lambda text: re.sub(r"[\W\d_]", "x", text),
        "jsonl": lambda text: json.dumps({"text": text}) + "\n",
    }[form]
    with path.open("w", encoding="utf-8") as file:
        file.writelines(map(change, documents(folder, size)))


def peak_mb() -> float:
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    )


def measure(path: Path, tokenizer: str) -> dict[str, float]:
    before, start, cpu = peak_mb(), time.perf_counter(), time.process_time()
    corpus = prepare(path, tokenizer)
    built, cpu = time.perf_counter(), time.process_time() - cpu
    prepare(path, tokenizer)
    return {
        "tokens": corpus.train_tokens + corpus.validation_tokens,
        "extra_mb": round(peak_mb() - before),
        "peak_mb": round(peak_mb()),
        "cpu_s": round(cpu, 1),
        "wall_s": round(built - start, 1),
        "cached_ms": round(1000 * (time.perf_counter() - built), 1),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=parse_count, default="1G")
    parser.add_argument("--form", choices=FORMS, default="text")
    parser.add_argument("--tokenizer", default="bytes")
    args = parser.parse_args()
    # A process for each step, so that the peak of writing the corpus is not counted.
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        os.environ["NAS_CACHE"] = scratch
        path = Path(scratch, FORMS[args.form])
        pool.submit(write, args.folder, args.size, args.form, path).result()
        result = pool.submit(measure, path, args.tokenizer).result()
    print(json.dumps({"size": args.size, "form": args.form, "tokenizer": args.tokenizer} | result))
    return int(result["extra_mb"] >= TARGET_MB)


if __name__ == "__main__":
    sys.exit(main())
