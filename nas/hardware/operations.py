"""The operations of a forward pass on one device, and how long each takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas.hardware.devices import Hardware
from nas.hardware.parallel import Split, Stage
from nas.shape import Layer
from nas.shape.parts.base import Site
from nas.shape.parts.experts import ExpertsPart
from nas.units import DTYPE_BYTES

Array = NDArray[np.float64]
Constants = Mapping[str, float]

# Each constant of the cost model. A share is of the data sheet's rate.
CONSTANTS = {
    "launch": "seconds that even the smallest matrix product takes",
    "input": "further seconds for each of its inputs, which are summed in sequence",
    "bandwidth": "share of the memory's bandwidth that a large product reaches",
    "flops": "share of the FLOPs that a large product reaches",
    "overlap": "norm of the times to read and to compute: 1 adds them, and more hides the shorter",
    **{
        f"{kind}_{name}": f"factor on `{name}` for {what}"
        for kind, what in (
            ("experts", "a layer's experts"),
            ("attention", "attention while decoding"),
            ("prompt", "attention over a prompt"),
        )
        for name in ("launch", "bandwidth", "flops")
    },
    "score": "FLOPs that the softmax is worth, for each attention score",
    "stride": "further share of the cache that is read if many KV heads are interleaved",
    "link_launch": "seconds that even the smallest transfer between devices takes",
    "hop": "further seconds of an all-reduce, for each device beyond two",
    "link_bandwidth": "share of the link's bandwidth that a large transfer reaches",
    "step": "the runtime's seconds for each pass",
    "layer": "its seconds for each layer, with the small kernels",
    "sequence": "its seconds for each sequence of a batch",
    "logit": "its seconds for each logit that it samples from",
    "request": "its seconds before it reads a batch of prompts",
    "host": "the least seconds for a layer while decoding, which the host needs to launch it",
    "prompt_host": "the same in a prefill, which runtimes seldom replay as a graph",
}
_KERNELS = ("experts", "attention", "prompt")
_OVERHEADS = ("hop", "step", "layer", "sequence", "logit", "request", "host", "prompt_host")
KINDS = ("matrix", *_KERNELS, "link", *_OVERHEADS)
PARTS = ("attention", "cache", "feed_forward", "experts", "unembedding", "communication", "runtime")
# The host launches work while the device does it, so the slower of the two nearly decides.
_HOST_OVERLAP = 6


class Penalty(NamedTuple):
    """Factors on a kernel's fixed time, and on its times to read and to compute, for quantised weights."""

    launch: float = 1.0
    memory: float = 1.0
    compute: float = 1.0


@dataclass(frozen=True)
class Precision:
    """The bytes for each value, and what the layers' quantisation costs its kernels."""

    weight: float = 2
    unembedding: float = 2
    cache: float = 2
    activation: float = 2
    matrix: Penalty = Penalty()  # noqa: RUF009 (it is a tuple)
    experts: Penalty = Penalty()  # noqa: RUF009


class Operation(NamedTuple):
    """One call of a kernel, or `launches` of an overhead. The `part` is what it is reported under."""

    part: str
    kind: str
    launches: float = 1
    bytes: float = 0
    flops: float = 0
    inputs: float = 0
    scores: float = 0
    strided: float = 0


Counted = list[tuple[float, Operation]]


def matrix(part: str, rows: float, inputs: int, outputs: int, weight: float, value: float) -> Operation:
    """A product of `rows` with a matrix. `weight` and `value` are the bytes of one of each."""
    size = inputs * outputs * weight + rows * (inputs + outputs) * value
    return Operation(part, "matrix", 1, size, 2 * rows * inputs * outputs, inputs)


def experts(layer: Layer, site: Site, rows: float, precision: Precision) -> Operation:
    """A layer's routed experts. Only those that some row goes through are read."""
    part, routed = layer.feed_forward, rows * layer.active_experts
    weights = layer.experts * part.matrix_params(site) - part.unread_params(site, round(rows))
    size = weights * precision.weight + routed * sum(map(sum, part.matrices(site))) * precision.activation
    return Operation("experts", "experts", 1, size, 2 * routed * part.matrix_params(site))


def attention(layer: Layer, rows: float, context: int, precision: Precision) -> Operation:
    """One new token of each of `rows` sequences attends to its cache."""
    tokens = rows * layer.attention.cached_tokens(context)
    size, scores = tokens * layer.attention.cache_values_per_token * precision.cache, tokens * layer.heads
    strided, flops = (
        size * (1 - 1 / layer.attention.cache_layout[0][0]) ** 2,
        layer.attention.decoding_score_flops,
    )
    return Operation("cache", "attention", 1, size, scores * flops, 0, scores, strided)


def recurrence(layer: Layer, site: Site, rows: float, sequences: float, precision: Precision) -> Operation:
    """`rows` tokens go through a hybrid's layer. Each of their `sequences` has its state read and written."""
    inputs, state = layer.attention.state_values(site)
    size = 2 * sequences * (inputs * precision.activation + state * DTYPE_BYTES["float32"])
    flops = layer.attention.flops(site, 1) - 2 * layer.attention.matrix_params(site)
    return Operation("cache", "attention", 1, size, rows * flops)


def prompt_attention(layer: Layer, rows: float, context: int, precision: Precision) -> Operation:
    """`rows` tokens from anywhere in prompts of `context` tokens attend to those before them."""
    window = layer.attention.cached_tokens(context)
    scores = rows * layer.heads * window * (1 - window / context / 2)
    flops = layer.attention.score_flops
    values = flops / 2 * (layer.heads + layer.kv_heads)  # queries and outputs, and keys and values
    return Operation("cache", "prompt", 1, rows * values * precision.activation, scores * flops, 0, scores)


def all_reduce(size: float, devices: int) -> Operation:
    """In a ring, each device's share goes round once to be summed, and once to be shared."""
    return Operation("communication", "link", 1, 2 * size * (devices - 1) / devices)


@dataclass(frozen=True)
class Pass:
    """A microbatch's pass. A prefill reads whole prompts, in chunks of at most `chunk` tokens."""

    split: Split
    context: int
    precision: Precision
    chunk: int | None = None

    def operations(self, stage: Stage) -> Counted:
        """Those of one device of the stage."""
        split, precision = self.split, self.precision
        tokens = split.rows * (self.context if self.chunk else 1)
        chunks = -(-tokens // (self.chunk or tokens))
        rows, found = tokens / chunks, Counted()
        for (layer, site), count in stage.shards.items():
            found += [(chunks * count, operation) for operation in self._layer(layer, site, rows)]
        if not stage.last:
            size = rows * stage.sends * precision.activation
            return [*found, (chunks, Operation("communication", "link", 1, size))]
        sizes = split.shape.d_model, split.vocab, precision.unembedding, precision.activation
        overheads = {"step": chunks, "sequence": split.rows, "logit": split.rows * split.shape.vocab}
        overheads["request"] = bool(self.chunk)
        found.append((1, matrix("unembedding", split.rows, *sizes)))
        return found + [(1, Operation("runtime", kind, count)) for kind, count in overheads.items()]

    def _layer(self, layer: Layer, site: Site, rows: float) -> Iterator[Operation]:
        precision, routed = self.precision, layer.experts > 1
        sizes = precision.weight, precision.activation
        if layer.attention.cache_layout:
            yield (prompt_attention if self.chunk else attention)(layer, rows, self.context, precision)
        elif layer.mixer != "none":
            yield recurrence(layer, site, rows, rows / self.context if self.chunk else rows, precision)
        for inputs, outputs in (matrices := layer.attention.matrices(site)):
            yield _penalised(matrix("attention", rows, inputs, outputs, *sizes), precision.matrix)
        if routed:
            yield matrix("experts", rows, layer.width, layer.experts, *sizes)
            yield _penalised(experts(layer, site, rows, precision), precision.experts)
        dense = layer.feed_forward
        if isinstance(dense, ExpertsPart):
            dense = dense.shared
        for inputs, outputs in dense.matrices(site) if dense.d_ff else ():
            yield _penalised(matrix("feed_forward", rows, inputs, outputs, *sizes), precision.matrix)
        # Norms, RoPE and the activation only move values. Their launches are in the runtime's `layer`.
        moved = 8 * layer.width + 2 * sum(outputs for _, outputs in matrices[:-1]) + 3 * dense.d_ff
        yield Operation("feed_forward", "matrix", 0, rows * moved * precision.activation)
        sublayers = bool(matrices) + bool(layer.d_ff)  # a hybrid's layer may have only one
        if self.split.tensor > 1:
            yield from [all_reduce(rows * layer.width * precision.activation, self.split.tensor)] * sublayers
            yield Operation("communication", "hop", sublayers * (self.split.tensor - 2))
        yield Operation("runtime", "layer", sublayers / 2)
        launches = sublayers / 2 + routed  # routing about doubles a layer's kernels
        yield Operation("runtime", "prompt_host" if self.chunk else "host", launches)


def _penalised(operation: Operation, penalty: Penalty) -> Operation:
    part, kind, launches, size, flops, *rest = operation
    scaled = launches * penalty.launch, size * penalty.memory, flops * penalty.compute
    return Operation(part, kind, *scaled, *rest)


class Work:
    """The operations of several passes on one kind of device, as arrays. A fit times thousands at once."""

    def __init__(self, passes: Sequence[Counted], hardware: Hardware) -> None:
        rows = [
            (index, PARTS.index(operation.part), KINDS.index(operation.kind), count, *operation[2:])
            for index, operations in enumerate(passes)
            for count, operation in operations
        ]
        columns = np.array(rows, dtype=float).T
        self._pass, self._part, self._kind = columns[:3].astype(int)
        self._count, self._launches, size, flops, self._inputs, scores, strided = columns[3:]
        linked = self._kind == KINDS.index("link")
        self._memory = size / np.where(linked, hardware.link_bandwidth, hardware.memory_bandwidth)
        self._strided = strided / hardware.memory_bandwidth
        self._compute, self._scores = flops / hardware.flops, scores / hardware.flops
        self._on_host, self._passes = self._kind >= KINDS.index("host"), len(passes)

    def seconds(self, constants: Constants) -> Array:
        """A row for each pass, with a column for each of PARTS."""
        launch, bandwidth, flops = _by_kind(constants)[:, self._kind]
        memory = (self._memory + constants["stride"] * self._strided) / bandwidth
        compute = (self._compute + constants["score"] * self._scores) / flops
        fixed = self._launches * launch + self._inputs * constants["input"]
        seconds = self._count * (fixed + _norm(memory, compute, constants["overlap"]))
        cells = self._pass * len(PARTS) + self._part
        parts = np.bincount(cells, seconds * ~self._on_host, self._passes * len(PARTS))
        by_pass: Array = parts.reshape(self._passes, -1).astype(float)
        busy, host = by_pass.sum(axis=1), np.bincount(self._pass, seconds * self._on_host, self._passes)
        by_pass[:, PARTS.index("runtime")] += _norm(busy, host, _HOST_OVERLAP) - busy
        return by_pass


def _by_kind(constants: Constants) -> Array:
    """Rows of launch times and of the two shares, with a column for each of KINDS."""
    names = ("launch", "bandwidth", "flops")
    columns = [[constants[name] for name in names]]
    columns += [[constants[name] * constants[f"{kind}_{name}"] for name in names] for kind in _KERNELS]
    columns.append([constants["link_launch"], constants["link_bandwidth"], 1])
    return np.transpose(columns + [[constants[kind], 1, 1] for kind in _OVERHEADS])


def _norm(first: NDArray[np.number], second: NDArray[np.number], power: float) -> Array:
    return np.asarray((first**power + second**power) ** (1 / power))
