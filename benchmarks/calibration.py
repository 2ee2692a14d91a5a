"""How well `nas calibrate` predicts shapes that it did not time, beside a plain roofline.

    python benchmarks/calibration.py llama.cpp q4_0 [--context 2048] [--passes 3]

The 20 shapes have SmolLM2-135M's size and 4 to 60 layers, with seeded random KV heads and d_ff. Each is
timed as in a search, in turns with SmolLM2-135M's shape. The roofline has the rates of the hardware file.
"""

import argparse
import itertools
import random
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import nas
from nas import Layer, Shape

COUNT, DEPTHS, FF_RATIOS, HEAD_DIM = 20, (4, 60), (1.5, 8), 64
BASELINE = nas.load_shape("smollm2-135m")


def draw(depth: int, rng: random.Random) -> Shape:
    """d_ff fills what the other sizes leave of the baseline's parameters."""
    while True:
        heads = rng.randint(4, 24)
        width = heads * HEAD_DIM
        kv_heads = rng.choice([count for count in range(1, 25) if heads % count == 0])
        per_layer = (BASELINE.params.total - BASELINE.vocab * width) / depth
        d_ff = 32 * round((per_layer - 2 * width * HEAD_DIM * (heads + kv_heads)) / (3 * width) / 32)
        if FF_RATIOS[0] <= d_ff / width <= FF_RATIOS[1]:
            layers = (Layer(width, d_ff, heads, kv_heads),) * depth
            return Shape(vocab=BASELINE.vocab, d_model=width, tied=True, layers=layers)


def roofline_ms(model: nas.CostModel, shape: Shape) -> float:
    size = model.runtime.weight_bytes(shape) + model.runtime.cache_bytes(shape)
    flops = shape.flops_per_token(model.serving.context)
    return 1000 * max(size / model.hardware.memory_bandwidth, flops / model.hardware.flops)


def report(title: str, predicted: np.ndarray, measured: np.ndarray) -> None:
    """The first of each is the baseline's."""
    pairs = itertools.permutations(range(1, len(measured)), 2)
    right = [
        predicted[slow] > predicted[fast] for slow, fast in pairs if measured[slow] > 1.05 * measured[fast]
    ]
    ratios = predicted[1:] / measured[1:]
    errors = [
        np.quantile(np.abs(each - 1), [0.5, 0.9]) for each in (ratios, ratios * measured[0] / predicted[0])
    ]
    print(
        "{}: in ms {:.1%}, {:.1%}; over the baseline's time {:.1%}, {:.1%};".format(
            title, *errors[0], *errors[1]
        ),
        f"{sum(right)} of {len(right)} pairs in order ({np.mean(right):.1%})",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runtime")
    parser.add_argument("quant", nargs="?")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    serving = {"quant": arguments.quant, "context": arguments.context}
    with tempfile.TemporaryDirectory() as folder:
        nas.calibrate(arguments.runtime, Path(folder, "device.toml"), **serving)
        print(Path(folder, "device.toml").read_text(), flush=True)
        model = nas.load_cost_model(Path(folder, "device.toml"), **serving)

    rng, runtime = random.Random(arguments.seed), nas.load_runtime(arguments.runtime, **serving)
    shapes = [draw(round(depth), rng) for depth in np.geomspace(*DEPTHS, COUNT)]
    reference = runtime.prepare(BASELINE)
    passes = [
        [runtime.time(runtime.prepare(shape), reference, "decode") for shape in shapes]
        for _ in range(arguments.passes)
    ]
    usual = median(timing.reference for timings in passes for timing in timings)
    ratios = np.array([[timing.ratio for timing in timings] for timings in passes])
    measured = usual * np.array([1, *np.median(ratios, axis=0)])
    figures = [model.latency(shape) for shape in (BASELINE, *shapes)]
    for shape, figure, ms in zip((BASELINE, *shapes), figures, measured, strict=True):
        layer = shape.layers[0]
        print(shape.depth, layer.width, layer.kv_heads, layer.d_ff, f"{figure.value:.1f} for {ms:.1f} ms")
    report("Cost model", np.array([figure.value for figure in figures]), measured)
    report("Roofline", np.array([roofline_ms(model, shape) for shape in (BASELINE, *shapes)]), measured)
    held = sum(figure.low <= ms <= figure.high for figure, ms in zip(figures[1:], measured[1:], strict=True))
    print(f"{held} of {COUNT} intervals hold; their margin is {figures[0].high / figures[0].value - 1:.0%}")
    print(
        f"One pass differs from the median of all by {np.mean(np.abs(usual * ratios / measured[1:] - 1)):.1%}"
    )


if __name__ == "__main__":
    main()
