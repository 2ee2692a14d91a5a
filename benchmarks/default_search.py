"""The time, the memory and the workers' load of the default search, in an empty database and cache.

    python benchmarks/default_search.py [COMMAND ...]

The command is `nas search` unless another is given, such as `make search`. Memory is the peak, over all
processes, of their proportional set sizes. Start-up ends when each worker has taken its first measurement.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import sqlalchemy as sa

from nas.hardware import machine
from nas.store import Store, tables


def memory(process: psutil.Popen) -> int:
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def busy_share(database: str, workers: int) -> float:
    table = tables.measurements.c
    query = sa.select(table.created, table.seconds).where(table.objective != "kv_cache").order_by(table.id)
    with Store(database).database.reading() as connection:
        rows = [(created.timestamp(), seconds) for created, seconds in connection.execute(query)]
    start, end = rows[workers - 1][0], rows[-1][0]
    return sum(max(0, min(seconds, done - start)) for done, seconds in rows) / workers / (end - start)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"NAS_DB": f"{folder}/nas.db", "NAS_CACHE": f"{folder}/cache"}
        start, peak = time.monotonic(), 0
        process = psutil.Popen(sys.argv[1:] or [sys.executable, "-m", "nas", "search"], env=env)
        while process.poll() is None:
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired, psutil.NoSuchProcess):
                peak = max(peak, memory(process))
                process.wait(3)
        seconds, cores = time.monotonic() - start, machine.cores()
        if process.returncode:
            sys.exit(process.returncode)
        print(f"\n{cores} cores of {machine.cpu().name}: {seconds:.0f} s, {peak / 1e9:.1f} GB")
        print(f"Workers busy after start-up: {busy_share(env['NAS_DB'], cores):.1%}")


if __name__ == "__main__":
    main()
