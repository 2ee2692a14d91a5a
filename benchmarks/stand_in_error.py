"""How far a stand-in's predicted latency is from the whole model's, on models that fit.

    python benchmarks/stand_in_error.py

The two take turns. Stand-ins get 1 GiB, half of what a search gives them. It needs 10 GB of memory.
"""

import time

from nas import Serving, load_shape
from nas.engine.measure.stand_in import served_bytes, stand_in
from nas.hardware import machine
from nas.model import served_model, time_against
from nas.runtimes.pytorch import PyTorch
from nas.shape.sizing import Sizing
from nas.units import format_count

ALLOWED = 2**30
WIDE = Sizing(depth=16, width=2048, ff_ratio=4, kv_heads=8, vocab=128_256).shape()
CASES = [
    ("gpt2-xl", load_shape("gpt2-xl"), Serving(), "decode"),
    ("16 x 2048, vocabulary 128k", WIDE, Serving(), "decode"),
    ("80 x 768", Sizing(depth=80, width=768).shape(), Serving(), "decode"),
    ("32 x 1280, hourglass", Sizing(depth=32, width=1280, schedule="hourglass").shape(), Serving(), "decode"),
    (
        "16 x 1024, 8 experts",
        Sizing(depth=16, width=1024, ff_ratio=2, experts=8).shape(),
        Serving(),
        "decode",
    ),
    ("gpt2-medium, batch 16", load_shape("gpt2-medium"), Serving(batch=16), "decode"),
    ("gpt2-large, prefill of 64", load_shape("gpt2-large"), Serving(context=64), "prefill"),
]


def main() -> None:
    print(f"One core of {machine.cpu().name}, float32\n")
    print("| Model | Parameters | GB | Built in | Layers timed | Measured | Error |\n" + "|---" * 7 + "|")
    for name, shape, serving, phase in CASES:
        runtime = PyTorch(serving)
        start, whole = time.perf_counter(), served_model(shape, serving)
        built, part = time.perf_counter() - start, stand_in(shape, runtime, ALLOWED)
        timing = time_against(served_model(part, serving), whole, serving, phase)
        times = shape.flops_per_token(serving.context) / part.flops_per_token(serving.context)
        print(
            f"| {name} | {format_count(shape.params.total)} | {served_bytes(shape, runtime) / 1e9:.1f} | "
            f"{built:.1f} s | {part.depth} of {shape.depth} | {timing.reference:.0f} ms | "
            f"{timing.ratio * times - 1:+.1%} |",
            flush=True,
        )
        del whole


if __name__ == "__main__":
    main()
