"""Tables of shapes with their losses at every rung, and the search problem that each poses."""

import csv
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import moocore
import numpy as np
from nas_search_spaces.width_schedule import WidthSchedule

from nas import Budget, Choice, Knob, Layer, Range, Shape
from nas.hashing import digest
from nas.pareto.dominance import CORNER
from nas.plugins import Draw, draw_shapes
from nas.plugins.spaces import build_valid, resolve_knobs
from nas.sampler import Criterion, Problem
from nas.sampler.priors import loss_prior
from nas.training.report import RECIPE_VERSION

CONTEXT = 1024
DEFAULT_RUN = {"recipe": "muon", "seed": "0", "lr_scale": "1.0", "version": RECIPE_VERSION}


@dataclass
class Table:
    """`losses` is by shape and rung. Without `latencies`, FLOPs a token stand in as an exact objective.

    `budget` is the one that the shapes were drawn for, if they were. A longer run goes on from `kept`,
    a share of the shorter one's tokens. A table that the sampler's prior was fitted on gets no `prior`.
    """

    draws: list[Draw]
    knobs: dict[str, Knob]
    rungs: list[int]
    losses: np.ndarray
    latencies: np.ndarray | None
    kept: float
    budget: Budget | None = None
    prior: bool = True

    @cached_property
    def rows(self) -> dict[str, int]:
        return {draw.shape.id: row for row, draw in enumerate(self.draws)}

    @cached_property
    def objectives(self) -> np.ndarray:
        """Final loss, speed and KV bytes."""
        exact = np.array([list(facts(draw.shape).values()) for draw in self.draws])
        speed = exact[:, 0] if self.latencies is None else self.latencies
        return np.column_stack([self.losses[:, -1], speed, exact[:, 1]])

    @cached_property
    def points(self) -> np.ndarray:
        """The objectives on a log scale, with the true front from 0 to 1."""
        logs = np.log(self.objectives)
        front = moocore.filter_dominated(logs)
        extent = np.ptp(front, axis=0)
        return (logs - front.min(axis=0)) / np.where(extent > 0, extent, 1)

    @property
    def fingerprint(self) -> str:
        return digest(
            [list(self.rows), self.rungs, self.kept, self.losses.tolist(), self.objectives.tolist()]
        )

    def share(self, rows: list[int]) -> float:
        """The part of the table's hypervolume that these shapes have."""
        whole = moocore.hypervolume(self.points, ref=CORNER)
        return moocore.hypervolume(self.points[rows], ref=CORNER) / whole if rows else 0.0

    def cost(self, rung: int) -> float:
        """The full runs' worth of tokens that take a shape from the rung before to this one."""
        return (self.rungs[rung] - (self.kept * self.rungs[rung - 1] if rung else 0)) / self.rungs[-1]

    def build(self, values: dict) -> Shape | None:
        """The shape that these knobs make, if the table has it."""
        if self.budget is None:
            return next((draw.shape for draw in self.draws if draw.values == values), None)
        shape = build_valid(WidthSchedule(), values, self.budget)
        return shape if shape is not None and shape.id in self.rows else None

    def problem(self, seed: int) -> Problem:
        speed = Criterion("flops", "instant") if self.latencies is None else Criterion("latency", "timed")
        loss = Criterion("loss", "expensive", fidelity=True, prior=loss_prior() if self.prior else None)
        return Problem(
            knobs=self.knobs,
            candidates=[self.draws[row] for row in np.random.default_rng(seed).permutation(len(self.draws))],
            more=lambda count: [],
            build=self.build,
            facts=facts,
            criteria=[loss, speed, Criterion("kv_cache", "instant")],
            rungs=self.rungs,
        )


def facts(shape: Shape) -> dict[str, float]:
    return {"flops": shape.flops_per_token(CONTEXT), "kv_cache": shape.kv_bytes(CONTEXT, 1, "float32")}


def trained(runs: Path, shapes: Path, latency: Path, params: int | None, kept: float) -> Table:
    """The shapes that have every rung of the first one, at seed 0 of the default recipe.

    `runs` has the columns shape, tokens and loss; `shapes` is JSON Lines with name, values and shape;
    `latency` has shape_id and latency_ms. `params` is the budget, if the default space drew them.
    """
    curves: dict[str, dict[int, float]] = {}
    for row in read_rows(runs):
        if all(row.get(column, usual) == usual for column, usual in DEFAULT_RUN.items()):
            curves.setdefault(row["shape"], {})[int(row["tokens"])] = float(row["loss"])
    listed = [json.loads(line) for line in shapes.read_text().splitlines()]
    rungs = sorted(curves[listed[0]["name"]])
    listed = [entry for entry in listed if curves.get(entry["name"], {}).keys() >= set(rungs)]
    draws = [Draw(entry["values"], Shape.from_dict(entry["shape"])) for entry in listed]
    losses = np.array([[curves[entry["name"]][tokens] for tokens in rungs] for entry in listed])
    timed = {row["shape_id"]: float(row["latency_ms"]) for row in read_rows(latency)}
    latencies = np.array([timed[draw.shape.id] for draw in draws])
    budget = Budget(params) if params else None
    knobs = resolve_knobs(WidthSchedule(), budget) if budget else spanning(draws)
    return Table(draws, knobs, rungs, losses, latencies, kept, budget)


def synthetic(budget: Budget, count: int, seed: int) -> Table:
    """Real drawn shapes with made-up results: a scaling law whose terms and noise vary by seed."""
    rng = np.random.default_rng(seed)
    draws = draw_shapes(WidthSchedule(), budget, count, seed)
    shapes = [draw.shape for draw in draws]
    depth, width, narrowest, size, ff = np.array(
        [
            [s.depth, s.mean_width, min(s.widths), s.params.non_embedding, s.layers[0].d_ff / s.widths[0]]
            for s in shapes
        ]
    ).T
    slope = np.log([s.widths[-1] / s.widths[0] for s in shapes])
    final = (
        -0.1 * np.log(size)
        + rng.uniform(0.08, 0.2) / depth
        + rng.uniform(0.04, 0.12) * np.sqrt(np.median(width) / width)
        + rng.uniform(0, 0.02) * np.log(width / narrowest) ** 2
        + rng.uniform(0, 0.015) * np.log(ff / 3) ** 2
        + rng.normal(0, 0.008) * slope
        + rng.normal(0, 0.003, len(shapes))
    )
    depth_bias, noise = rng.uniform(0.005, 0.03), rng.uniform(0.002, 0.005)
    logs = [final + short * (0.15 + depth_bias * np.log(depth)) for short in (2, 1, 0)]
    losses = 5 * np.exp(np.transpose(logs) + rng.normal(0, noise, (len(shapes), 3)) * [2, 1.5, 1])
    latencies = (0.05 + 0.1 * depth + 2e-7 * size + 4e-4 * depth * width) * rng.lognormal(
        0, 0.01, len(shapes)
    )
    knobs = resolve_knobs(WidthSchedule(), budget)
    return Table(draws, knobs, [2**16, 2**18, 2**20], losses, latencies, 0.5, budget)


def gemstones(path: Path) -> Table:
    """The shapes of McLeish et al. Rungs are the checkpoints nearest to 1/16, 1/4 and all of the tokens."""
    curves: dict[tuple[int, int], dict[int, float]] = {}
    for row in read_rows(path):
        curves.setdefault((int(row["depth"]), int(row["width"])), {})[int(row["tokens"])] = float(row["loss"])
    shared = sorted(set.intersection(*map(set, curves.values())))
    rungs = [min(shared, key=lambda tokens: abs(math.log(tokens * part / shared[-1]))) for part in (16, 4, 1)]
    draws = []
    for depth, width in curves:
        layer = Layer(width, 4 * width, width // 128, max(width // 256, 1) if width % 256 == 0 else 1)
        shape = Shape(vocab=50_304, d_model=width, layers=(layer,) * depth)
        draws.append(Draw({"depth": depth, "width": width}, shape))
    losses = np.array([[curve[tokens] for tokens in rungs] for curve in curves.values()])
    return Table(draws, spanning(draws), rungs, losses, None, kept=1.0, prior=False)


def spanning(draws: list[Draw]) -> dict[str, Knob]:
    """Knobs that cover these shapes' values."""
    knobs: dict[str, Knob] = {}
    for name in draws[0].values:
        values = sorted({draw.values[name] for draw in draws})
        ranged = len(values) > 2 and not isinstance(values[0], str)
        knobs[name] = Range(values[0], values[-1], log=values[0] > 0) if ranged else Choice(values)
    return knobs


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
