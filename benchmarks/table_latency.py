"""Time the shapes of the search benchmark's table as a search would, into results/latency.csv.

python benchmarks/table_latency.py
"""

from statistics import mean, median

from nas_search_spaces.width_schedule import WidthSchedule
from proxy_runs import DRAWN, RUNS, shapes

from nas import Budget, Serving
from nas.model import served_model, time_against

PASSES = 2


def main() -> None:
    serving, table = Serving(), [shapes()[name].shape for name in DRAWN]
    reference = served_model(WidthSchedule().baseline(Budget(100_000)), serving)
    passes = [
        [time_against(served_model(shape, serving), reference, serving) for shape in table]
        for _ in range(PASSES)
    ]
    scale = median(timing.reference for timings in passes for timing in timings)
    rows = (
        f"{shape.id},{scale * mean(timing.ratio for timing in timings):.4f}\n"
        for shape, *timings in zip(table, *passes, strict=True)
    )
    RUNS.with_name("latency.csv").write_text("shape_id,latency_ms\n" + "".join(rows))


if __name__ == "__main__":
    main()
