"""Draws the findings from the searches in ./nas.db. It needs matplotlib.

python plot.py FOLDER
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import nas


def trials(name: str) -> list[nas.Trial]:
    return sorted(nas.load(name).trials(), key=lambda trial: trial.shape.depth)


def seeds(trial: nas.Trial, metric: str) -> list[dict]:
    return [run for run in nas.load(trial.search).measurements(trial.id) if run["metric"] == metric]


def errors(found: list[nas.Estimate]) -> list[list[float]]:
    return [[mean.value - mean.low for mean in found], [mean.high - mean.value for mean in found]]


def bars(axes, places, among: list[nas.Trial], metric: str, style: str = "o-", **more) -> None:
    """Means, with their 90% intervals."""
    found = [trial.metrics[metric] for trial in among]
    axes.errorbar(places, [mean.value for mean in found], errors(found), fmt=style, capsize=3, ms=4, **more)


def depth(loss, latency, rank, tasks) -> None:
    found = trials("depth")
    layers = np.array([trial.shape.depth for trial in found])
    for axes, metric in ((loss, "loss"), (latency, "latency"), (rank, "ff_rank.rank")):
        bars(axes, layers, found, metric)
    rank.plot(
        layers, [min(32, trial.shape.layers[0].d_ff) for trial in found], "k_", ms=12, label="full rank"
    )
    for shift, metric, label in ((-0.2, "passives", "equal tokens"), (0.2, "compositional", "equal loss")):
        scores = [[run["metrics"]["lexical"] for run in seeds(trial, metric)] for trial in found]
        (line,) = tasks.plot(layers + shift, np.mean(scores, 1), label=label)
        tasks.plot(layers + shift, scores, ".", color=line.get_color())
    titles = ("Loss, nats", "Latency, ms", "Feed-forward rank", "Lexical generalisation, by seed")
    for axes, title in zip((loss, latency, rank, tasks), titles, strict=True):
        axes.axvspan(7.5, 13, color="0.93", zorder=0)
        axes.set(title=title, xlabel="Layers (grey: d_ff < d_model)", xticks=layers, xlim=(0, 13))
    rank.legend()
    tasks.legend()


def widths(loss, ladder) -> None:
    found = nas.load("widths").trials()
    for place, trial in enumerate(found):
        name = "uniform" if trial.baseline else trial.knobs["schedule"]
        if trial.shape.resize == "pad":
            name += ",\npadded"
        bars(loss, [name], [trial], "loss", color=f"C{place}")
        steps = [
            [trial.metrics[f"{metric}@step{n}"].value for n in (1, 2, 3)] for metric in ("kv_cache", "loss")
        ]
        ladder.plot(np.divide(steps[0], 2**20), steps[1], "o-", ms=4, label=name.replace("\n", " "))
    bars(loss, ["uniform,\n4 x 48"], trials("widths-control"), "loss", color="black")
    loss.set(title="Loss at equal size, nats")
    loss.tick_params("x", labelsize=8)
    ladder.set(title="Loss at three sizes, nats", xlabel="KV cache, MiB")
    ladder.legend(fontsize=8, loc="lower left")


def aspect(loss, tokens) -> None:
    for name, label in (("aspect", "equal tokens"), ("aspect-time", "equal time")):
        found = sorted(trials(name), key=lambda trial: trial.shape.aspect_ratio)
        ratios = [trial.shape.aspect_ratio for trial in found]
        bars(loss, ratios, found, "loss", label=label)
    tokens.plot(ratios, [trial.metrics["loss.tokens"].value / 1e6 for trial in found], "o-", ms=4, color="C1")
    for axes, title in ((loss, "Loss, nats"), (tokens, "Tokens in equal time, millions")):
        axes.set(title=title, xlabel="Width over depth", xscale="log")
    loss.legend()


def hops(direct, written) -> None:
    for axes, metric, title in (
        (direct, "direct", "Answered at once"),
        (written, "written", "Steps written out"),
    ):
        for trial in trials("hops"):
            scores = np.array([run["details"]["by_hops"] for run in seeds(trial, metric)])
            places = np.arange(1, scores.shape[1] + 1) + (trial.shape.depth - 3) / 25
            (line,) = axes.plot(places, scores.mean(0), label=f"depth {trial.shape.depth}")
            axes.plot(places, scores.T, ".", color=line.get_color())
        axes.set(
            title=f"{title}: accuracy, by seed", xlabel="Look-ups", xticks=range(1, 5), ylim=(-0.05, 1.05)
        )
    direct.axhline(1 / 8, color="grey", linestyle=":")  # chance
    written.legend()


def experts(latency, memory) -> None:
    for count in (1, 4, 16):
        found = [trial for trial in trials("experts") if trial.shape.layers[0].experts == count]
        for axes, metric, scale in ((latency, "latency", 1), (memory, "weight_memory", 2**20)):
            places = [trial.metrics[metric].value / scale for trial in found]
            bars(axes, places, found, "loss", label="dense" if count == 1 else f"2 of {count} experts")
    latency.set(title="Loss at 1, 2 and 4 layers, nats", xlabel="Latency, ms")
    memory.set(title="The same losses, by memory", xlabel="Weights, MiB")
    latency.legend()


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    plt.rcParams.update({"font.size": 9, "axes.titlesize": 10, "legend.frameon": False})
    for draw, rows in ((depth, 2), (widths, 1), (aspect, 1), (hops, 1), (experts, 1)):
        if draw.__name__ in {search.name for search in nas.searches()}:
            figure, panels = plt.subplots(rows, 2, figsize=(9, 3.1 * rows), layout="constrained")
            draw(*panels.flat)
            figure.savefig(folder / f"{draw.__name__}.png", dpi=90)
