"""The same shapes in every runtime: their ratios, how steady those are, and what the runtimes' own tools say.

    python benchmarks/runtimes.py shapes llama.cpp q4_0 [--repeats 5] [--threads 2]
    python benchmarks/runtimes.py tool llama.cpp q4_0 --program PATH/llama-bench
    python benchmarks/runtimes.py tool onnxruntime int4 --program PYTHON_WITH_ONNXRUNTIME_GENAI
    python benchmarks/runtimes.py tool vllm --program PATH/vllm --only 1 6 8
    python benchmarks/runtimes.py hourglass onnxruntime int4

Each timing is made as in a search: the shape is prepared anew, and takes turns with the first one.
`llama-bench` must be built from the llama.cpp that llama-cpp-python holds, with the same flags.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median

import nas
from nas.export import write_model
from nas.hardware import machine
from nas.settings import EXPORT_FORMATS
from nas.shape import Sizing

# Layers, width, KV heads and d_ff, all of about SmolLM2-135M's size. The first is SmolLM2-135M's shape.
SIZES = [
    (30, 576, 3, 1536),
    (60, 384, 3, 1280),
    (16, 768, 3, 1984),
    (4, 1152, 3, 4736),
    (30, 576, 9, 1280),
    (30, 576, 1, 1600),
    (16, 768, 12, 1600),
    (12, 512, 2, 5504),
]
DECODED = 32
# ONNX Runtime's wheels have no benchmark for decoding, so this is the loop of its generation library.
GENAI = """
import sys, time, statistics, onnxruntime_genai as og
(context, decoded, threads), generators = map(int, sys.argv[1:4]), []
for folder in sys.argv[4:]:
    config = og.Config(folder)
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": %d}}}}' % threads)
    model = og.Model(config)
    params = og.GeneratorParams(model)
    params.set_search_options(min_length=context)
    generators.append(og.Generator(model, params))
    generators[-1].append_tokens(list(range(1, context - decoded)))
    generators[-1].generate_next_token()
times = [[] for _ in generators]
for _ in range(decoded - 1):
    for generator, own in zip(generators, times):
        start = time.perf_counter()
        generator.generate_next_token()
        own.append(time.perf_counter() - start)
print(*(1000 * statistics.median(own) for own in times))
"""


def shape_of(depth: int, width: int, kv_heads: int, d_ff: int) -> nas.Shape:
    return Sizing(
        depth=depth, width=width, kv_heads=kv_heads, d_ff=d_ff, head_dim=64, vocab=49152, tied=True
    ).shape()


def label(sizes: tuple[int, ...]) -> str:
    return "{} x {}, {}, {}".format(*sizes)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def furthest(ratios: Sequence[float]) -> str:
    return f"{max(abs(ratio / mean(ratios) - 1) for ratio in ratios):.1%}"


def timed(runtime: nas.Runtime, shape: nas.Shape, reference: object) -> tuple[float, float, float]:
    """The ratio, the milliseconds, and the seconds that preparing and timing took."""
    start = time.perf_counter()
    timing = runtime.time(runtime.prepare(shape), reference, "decode")
    return timing.ratio, timing.ms, time.perf_counter() - start


def shapes(runtime: nas.Runtime, chosen: list[tuple[int, ...]], arguments: argparse.Namespace) -> None:
    reference = runtime.prepare(shape_of(*SIZES[0]))
    passes = [
        [timed(runtime, shape_of(*sizes), reference) for sizes in chosen] for _ in range(arguments.repeats)
    ]
    row("Shape", "Ratio", "Furthest repeat", "ms", "Longest to prepare and time", "MiB")
    for sizes, repeats in zip(chosen, zip(*passes, strict=True), strict=True):
        ratios, times, seconds = zip(*repeats, strict=True)
        size = runtime.weight_bytes(shape_of(*sizes)) / 2**20
        cells = f"{mean(ratios):.3f}", furthest(ratios), f"{median(times):.1f}", f"{max(seconds):.1f} s"
        row(label(sizes), *cells, f"{size:.0f}")


def tool_ms(program: str, serving: nas.Serving, paths: list[Path]) -> list[float]:
    """Each model's milliseconds per decoded token at the end of the context, by the runtime's own program."""

    def run(*words: object) -> str:
        private = {"ORT_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        threads = {"OMP_NUM_THREADS": str(serving.threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        command, environment = [program, *map(str, words)], os.environ | private | threads
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return done.stdout

    def llama_bench(path: Path) -> float:
        flags = "-p", 0, "-n", DECODED, "-d", context - DECODED, "-t", serving.threads, "-o", "json"
        return median(json.loads(run("-m", path, *flags))[0]["samples_ns"]) / DECODED / 1e6

    def vllm_bench(path: Path) -> float:
        """It times whole requests, so decoding is the difference between two lengths."""
        totals, decoded, result = [], 4 * DECODED, path / "latency.json"
        for length in (1, 1 + decoded):
            engine = "--load-format", "dummy", "--dtype", serving.dtype, "--kv-cache-memory-bytes", 2**30
            lengths = "--input-len", context - decoded - 1, "--output-len", length, "--batch-size", 1
            repeats = "--num-iters-warmup", 1, "--num-iters", 5, "--output-json", result
            run("bench", "latency", "--model", path, "--skip-tokenizer-init", *engine, *lengths, *repeats)
            totals.append(min(json.loads(result.read_text())["latencies"]))
        return 1000 * (totals[1] - totals[0]) / decoded

    context = serving.context
    if serving.runtime == "onnxruntime":
        printed = run("-c", GENAI, context, DECODED, serving.threads, *(path.parent for path in paths))
        return list(map(float, printed.split()))
    return list(map(llama_bench if serving.runtime == "llama.cpp" else vllm_bench, paths))


def tool(runtime: nas.Runtime, chosen: list[tuple[int, ...]], arguments: argparse.Namespace) -> None:
    serving, reference = runtime.serving, runtime.prepare(shape_of(*SIZES[0]))
    kind = EXPORT_FORMATS.get(serving.runtime, "hf")
    options = {"config_only": True} if kind == "hf" else {"format": kind, "quant": serving.quant}
    with tempfile.TemporaryDirectory() as folder:
        exports = [
            write_model(shape_of(*sizes), Path(folder, str(number)), context=serving.context, **options)
            for number, sizes in enumerate(chosen)
        ]
        ours, theirs = [], []
        for _ in range(arguments.repeats):
            theirs.append(tool_ms(arguments.program, serving, [done.file or done.folder for done in exports]))
            ours.append([timed(runtime, shape_of(*sizes), reference) for sizes in chosen])
    row("Shape", "Our ratio", "Furthest repeat", "The tool's", "Difference", "Our ms", "The tool's ms")
    for number, sizes in enumerate(chosen):
        ratios, our_times, _ = zip(*(repeat[number] for repeat in ours), strict=True)
        times = [repeat[number] for repeat in theirs]
        if serving.runtime == "onnxruntime":  # its models take turns
            other = median(repeat[number] / repeat[0] for repeat in theirs)
        else:  # the least disturbed runs count
            other = min(times) / min(repeat[0] for repeat in theirs)
        cells = (
            f"{median(ratios):.3f}",
            furthest(ratios),
            f"{other:.3f}",
            f"{median(ratios) / other - 1:+.1%}",
        )
        row(label(sizes), *cells, f"{median(our_times):.1f}", " ".join(f"{ms:.1f}" for ms in times))


def hourglass(name: str, settings: dict[str, object], repeats: int) -> None:
    """The variable-width paper's shapes over their uniform twins, also with heads of one size."""
    row("Shape", "Context", "FLOPs", "KV cache", "Decoding", "Furthest repeat")
    for depth, width in ((16, 640), (32, 1280)):
        for heads in ({"heads": 16, "multiple": 32}, {"head_dim": 64}):
            sizing = Sizing(depth=depth, width=width, vocab=100_263, schedule="hourglass", **heads)
            for context in (256, 4096):
                runtime = nas.load_runtime(name, **settings | {"context": context})
                shape, uniform = sizing.shape(), sizing.uniform()
                reference = runtime.prepare(uniform)
                ratios = [timed(runtime, shape, reference)[0] for _ in range(repeats)]
                changes = (
                    shape.flops_per_token(context) / uniform.flops_per_token(context),
                    runtime.cache_bytes(shape) / runtime.cache_bytes(uniform),
                    mean(ratios),
                )
                kind = "16 heads" if "heads" in heads else "heads of 64"
                cells = (f"{change - 1:+.1%}" for change in changes)
                row(f"{depth} x {width}, {kind}", context, *cells, furthest(ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["shapes", "tool", "hourglass"])
    parser.add_argument("runtime")
    parser.add_argument("quant", nargs="?")
    parser.add_argument("--program", help="the runtime's own benchmark")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", type=int, nargs="+", help="these shapes, counted from 1; include 1")
    arguments = parser.parse_args()
    settings = {"quant": arguments.quant, "threads": arguments.threads, "context": 2048}
    runtime = nas.load_runtime(arguments.runtime, **settings)
    print(f"{machine.cpu().name}; {runtime.serving}; {runtime.version()}", *runtime.warnings, sep="\n")
    if arguments.table == "hourglass":
        hourglass(arguments.runtime, settings, arguments.repeats)
    else:
        chosen = [SIZES[number - 1] for number in arguments.only] if arguments.only else SIZES
        (shapes if arguments.table == "shapes" else tool)(runtime, chosen, arguments)


if __name__ == "__main__":
    main()
