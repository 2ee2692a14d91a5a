"""The training that each strategy needs to reach 95% and 99% of a table's hypervolume.

    python benchmarks/replay.py trained [--runs CSV --shapes JSONL --latency CSV]
    python benchmarks/replay.py gemstones --runs gemstones.csv
    python benchmarks/replay.py synthetic

`trained` takes any table in the form of those in results/; see replay_tables.py.
Costs are in full runs: tokens trained, over those of the last rung. Finished replays are kept in the file
given by --cache, so a run can be interrupted; delete it after changing a strategy.
"""

import argparse
import json
import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from replay_searches import Finishes, moasha, oracle, product
from replay_tables import Table, gemstones, synthetic, trained

from nas import Budget

RESULTS = Path(__file__).parent / "results"
GOALS = (0.95, 0.99)
SEEDS = 15
# Of a run's tokens, the default recipe keeps this share or more on promotion. Its decay is trained again.
KEPT = 0.375
Curve = list[tuple[float, float]]
# For each strategy: its name in tables, its replay, and the most seeds that it gets.
STRATEGIES: dict[str, tuple[str, Callable[[Table, int], Finishes], int]] = {
    "oracle": ("Greedy oracle", oracle, 1),
    "auto": ("Ours", partial(product, sampler="auto", rungs=False), SEEDS),
    "tpe": ("TPE", partial(product, sampler="tpe", rungs=False), SEEDS),
    "nsga2": ("NSGA-II", partial(product, sampler="nsga2", rungs=False), SEEDS),
    "gp": ("Optuna's GP", partial(product, sampler="gp", rungs=False), 3),
    "random": ("Random", partial(product, sampler="random", rungs=False), SEEDS),
    "auto-rungs": ("Ours, with rungs", partial(product, sampler="auto", rungs=True), SEEDS),
    "moasha": ("MOASHA", partial(moasha, ranked=False), SEEDS),
    "moasha-ranked": ("MOASHA, given ranks", partial(moasha, ranked=True), SEEDS),
}
# Each target: our strategy, the peers of which the best counts, and the share of its cost that we may use.
TARGETS = [
    ("auto", ["tpe", "nsga2", "gp", "random"], 1 / 2),
    ("auto-rungs", ["tpe"], 1 / 4),
    ("auto-rungs", ["moasha", "moasha-ranked"], 1),
]


def replay(table: Table, finishes: Finishes, goal: float) -> Curve:
    """The cost and the share of the hypervolume after each finished shape, until the goal is reached."""
    rows, curve = [], []
    for cost, row in finishes:
        rows.append(row)
        curve.append((cost, table.share(rows)))
        if curve[-1][1] >= goal:
            break
    return curve


def cached_replays(table: Table, name: str, seeds: int, goal: float, cache: Path) -> list[Curve]:
    lines = cache.read_text().splitlines() if cache.exists() else []
    done = {tuple(key): curve for key, curve in map(json.loads, lines)}
    _, search, most = STRATEGIES[name]
    keys = [(table.fingerprint, name, goal, seed) for seed in range(min(seeds, most))]
    for seed, key in enumerate(keys):
        if key not in done:
            done[key] = replay(table, search(table, seed), goal)
            with cache.open("a") as file:
                print(json.dumps([key, done[key]]), file=file)
    return [done[key] for key in keys]


def quartiles(curves: list[Curve], goal: float) -> list[float]:
    """Of the cost to reach the goal, which is infinite for a search that ended short of it."""
    costs = [next((cost for cost, share in curve if share >= goal), math.inf) for curve in curves]
    ordered = sorted(costs)
    return [ordered[len(costs) // 4], float(np.median(costs)), ordered[-1 - len(costs) // 4]]


def report(results: dict[str, list[Curve]], goals: list[float]) -> None:
    print("| Strategy | Seeds |", *(f"Full runs to {goal:.0%} |" for goal in goals))
    print("|---|---|" + "---|" * len(goals))
    for name, curves in results.items():
        spreads = (quartiles(curves, goal) for goal in goals)
        cells = (f"{m:.3g} ({a:.3g} to {b:.3g})" if len(curves) > 1 else f"{m:.3g}" for a, m, b in spreads)
        print(f"| {STRATEGIES[name][0]} | {len(curves)} |", *(f"{cell} |" for cell in cells))
    medians = {name: quartiles(curves, GOALS[0])[1] for name, curves in results.items()}
    print()
    for ours, peers, allowed in TARGETS:
        if ours in medians and (run := [peer for peer in peers if peer in medians]):
            peer = min(run, key=medians.__getitem__)
            ratio = medians[ours] / medians[peer]
            verdict = "met" if ratio <= allowed and ratio < 1 else "MISSED"
            print(
                f"{STRATEGIES[ours][0]} / {STRATEGIES[peer][0]}: {ratio:.2f}, target {allowed:g}: {verdict}"
            )


def plot(results: dict[str, list[Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes, costs = figure.subplots(), np.geomspace(1, 100, 400)
    for name, curves in results.items():
        steps = [np.array([(0, 0), *curve]).T for curve in curves]
        shares = [share[np.searchsorted(cost, costs, side="right") - 1] for cost, share in steps]
        style = {"color": "black", "linestyle": ":"} if name == "oracle" else {}
        width = 2.5 if name.startswith("auto") else 1.2
        axes.plot(costs, 100 * np.median(shares, axis=0), label=STRATEGIES[name][0], linewidth=width, **style)
    axes.axhline(100 * GOALS[0], color="grey", linewidth=0.6)
    axes.set(xscale="log", xlim=(1, 100), ylim=(60, 100.5))
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], map(str, ticks))
    axes.set(xlabel="Tokens trained, in full runs", ylabel="Share of the table's hypervolume (%), median")
    axes.legend(loc="lower right", fontsize="small", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["trained", "gemstones", "synthetic"])
    parser.add_argument("--runs", type=Path, default=RESULTS / "proxy_runs.csv")
    parser.add_argument("--shapes", type=Path, default=RESULTS / "proxy_shapes.jsonl")
    parser.add_argument("--latency", type=Path, default=RESULTS / "latency.csv")
    parser.add_argument("--params", type=int, default=100_000, help="0 if not from the default space")
    parser.add_argument(
        "--kept", type=float, default=KEPT, help="how much of a run a longer one goes on from"
    )
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--goal", type=float, choices=GOALS, default=GOALS[-1], help="where a replay stops")
    parser.add_argument("--cache", type=Path, default=Path(os.devnull))
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    if given.table == "gemstones" and given.runs == parser.get_default("runs"):
        parser.error("name the Gemstones file with --runs")
    if given.table == "trained":
        table = trained(given.runs, given.shapes, given.latency, given.params, given.kept)
    elif given.table == "gemstones":
        table = gemstones(given.runs)
    else:
        table = synthetic(Budget(20_000_000, tolerance=0.9), count=200, seed=100)
    print(f"{len(table.draws)} shapes, rungs of {table.rungs} tokens\n")
    results = {
        name: cached_replays(table, name, given.seeds, given.goal, given.cache) for name in given.strategies
    }
    report(results, [goal for goal in GOALS if goal <= given.goal])
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
