"""A stored search on a gap, whose figures are set by hand. No name in it is a built-in's."""

from pathlib import Path

from nas import Layer, Shape, Spec
from nas.client.local import create_search
from nas.plugins.gap import GAP_FIELDS
from nas.plugins.metric import Metric, Outcome
from nas.plugins.spaces import name_key
from nas.store import Reading, SearchWriter, Store

TOKENS = 10**11
ODD_NAME = "[b]<i>=wide"
DISAGREEMENT = "The proxies and the prior disagree."
GAP = Metric(
    *("drop", "drop", "%", "min", "expensive", {}, {"tokens": TOKENS, "context": 2048}),
    fields={field: {"unit": "%", "goal": "min"} for field in GAP_FIELDS},
    kind="derived",
)
QUALITY = Metric("fit", "fit", "nats", "min", "expensive", {}, {}, tokens=1000, noisy=True, role="quality")
SPEED = Metric("wait", "wait", "ms", "min", "timed", {}, {}, noisy=True, repeats=2)
HELD = Metric("held", "held", "bytes", "min", "instant", {}, {"batch": 4, "kv_dtype": "float8"}, role="size")


def shape(depth, width, d_ff, kv_ratio=3):
    layer = Layer(width, d_ff, width // 64, width // 64 // kv_ratio)
    return Shape(vocab=49152, d_model=width, tied=True, layers=(layer,) * depth)


# The baseline, a better shape, one whose lopsided interval just holds 0, a worse one, and a hopeless one.
TRIALS = [
    (shape(30, 576, 1536), (0, 0, 0), {"prior": 0, "proxy": 0, "extra_tokens": 0}),
    (shape(40, 576, 1024), (-0.5, -0.9, -0.1), {"prior": -0.3, "extra_tokens": -20}),
    (shape(18, 768, 1536, 1), (0.8, -0.1, 1.2), {"prior": 1, "proxy": -0.2, "extra_tokens": 35}),
    (shape(11, 768, 3072), (1.5, 0.9, 2.1), {"prior": 1.4, "proxy": 3, "extra_tokens": 110}),
    (shape(4, 1152, 3072), (12.5, 9, 16), {"prior": 12, "proxy": 20}),
]


def written(name, objectives=("drop", "wait", "held"), shift=0.0, with_gap=True, db=None):
    """`shift` is added to every gap but the baseline's."""
    store, budget = Store(db, pooled=True), {"tokens": TOKENS}
    spec = Spec(name=name, objectives=objectives, budget=budget, proxy={"tokens": 1000})
    create_search(store, spec, Path.cwd(), fresh=False)
    writer = SearchWriter(store, name)
    for metric in [QUALITY, SPEED, HELD, *([GAP] if with_gap else [])]:
        writer.define(metric, {})
    names = {name_key(TRIALS[2][0]): ODD_NAME}
    writer.update(state="running", inputs={"baseline_objection": None, "data": None, "space": names})
    gaps = {}
    for index, (target, (value, low, high), further) in enumerate(TRIALS):
        trial = writer.add_trial(target, {"number": index} if index else None, baseline=not index)
        times = [5.0 * target.depth + noise for noise in (0, 1)]
        readings = [
            Reading("fit", 1000, 0, Outcome("ok", 2 + index / 100, source="proxy")),
            Reading("held", None, 0, Outcome("ok", target.kv_bytes(2048, 4, "float8"), source="exact")),
            *(Reading("wait", None, n, Outcome("ok", ms, source="measured")) for n, ms in enumerate(times)),
        ]
        writer.stage(trial, readings)
        writer.commit(trial, ("complete", None))
        moved = shift if index else 0
        outcome = Outcome(
            "ok",
            value + moved,
            source="predicted",
            metrics=further,
            warnings=[DISAGREEMENT] if index == 2 else [],
            interval=[low + moved, high + moved, (high - low) / 3.29],
        )
        gaps[trial.id] = [Reading("drop", None, 0, outcome)]
    if with_gap:
        writer.define(GAP, gaps)
    writer.close("finished", None)
