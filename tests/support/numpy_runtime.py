"""A small third-party runtime: dense Llama blocks in NumPy, without the norms and the rotary embedding."""

import tracemalloc

import numpy as np

import nas


class Model:
    def __init__(self, shape):
        rng = np.random.default_rng(0)

        def matrix(rows, columns):
            return rng.standard_normal((rows, columns), np.float32) / rows

        self.shape, width = shape, shape.d_model
        self.embedding, self.unembedding = matrix(shape.vocab, width), matrix(shape.vocab, width)
        self.blocks = [
            {
                "q": matrix(width, layer.heads * layer.head_dim),
                "kv": matrix(width, 2 * layer.kv_heads * layer.head_dim),
                "out": matrix(layer.heads * layer.head_dim, width),
                "up": matrix(width, 2 * layer.d_ff),
                "down": matrix(layer.d_ff, width),
            }
            for layer in shape.layers
        ]

    def next_token(self, tokens, caches):
        x, count = self.embedding[tokens], len(tokens)
        for layer, block, cache in zip(self.shape.layers, self.blocks, caches, strict=True):
            cache[-count:] = (x @ block["kv"]).reshape(count, 2, layer.kv_heads, -1)
            queries = (x @ block["q"]).reshape(count, layer.kv_heads, -1, layer.head_dim)
            odds = np.exp(np.einsum("tkgd,skd->kgts", queries, cache[:, 0]))
            odds = np.tril(odds, len(cache) - count)
            mixed = np.einsum("kgts,skd->tkgd", odds / odds.sum(-1, keepdims=True), cache[:, 1])
            x = x + mixed.reshape(count, -1) @ block["out"]
            gate, value = np.split(x @ block["up"], 2, axis=-1)
            x = x + (gate / (1 + np.exp(-gate)) * value) @ block["down"]
        return (self.unembedding @ x[-1]).argmax()


class NumPy(nas.Runtime):
    """Its sizes differ from PyTorch's: the cache is float16, and there are no norms."""

    warnings = ("NumPy is no server.",)

    def __init__(self, serving):
        if serving.batch > 1:
            raise nas.BadInput("it serves one sequence at a time")
        super().__init__(serving)

    def version(self):
        return np.__version__

    def objection(self, shape):
        return "its widths vary" if set(shape.widths) != {shape.d_model} else None

    def weight_bytes(self, shape):
        return 4 * (shape.params.total - (2 * shape.depth + 1) * shape.d_model)

    def cache_bytes(self, shape):
        return shape.kv_bytes(self.serving.context, 1, "float16")

    def prepare(self, shape):
        return Model(shape)

    def step(self, model, phase):
        context, layers = self.serving.context, model.shape.layers
        caches = [np.zeros((context, 2, layer.kv_heads, layer.head_dim), np.float16) for layer in layers]
        tokens = np.zeros(1 if phase == "decode" else context, int)
        return lambda: model.next_token(tokens, caches)


class TracedNumPy(NumPy):
    def peak_memory(self, model):
        tracemalloc.start()
        try:
            self.step(model, "prefill")()
            return self.weight_bytes(model.shape) + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
