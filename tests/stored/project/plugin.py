"""Objectives and a space whose results are the same on any machine."""

import pinned_helper
from nas_search_spaces import Aspect
from pinned_helper import noise

import nas
from nas import Infeasible, Measurement, Serving
from nas.shape import PRESETS, Sizing, hf_config
from nas.units import parse_count

LAPTOP = nas.Serving(batch=2, context=64)
SHORT = nas.Proxy(context=16)
SMALL = nas.Shape(vocab=256, d_model=16, layers=(nas.Layer(16, 32, 2, window=8),))
OTHERS = (nas.Budget(1000), nas.Range(1, 4), nas.Choice([1, 2]), Sizing(depth=2, width=64), SMALL.params)


@nas.objective(unit="nats", expensive=True, fidelity=True, noisy=True, serving=False)
def known(candidate):
    small = candidate.proxy_shape
    loss = pinned_helper.law(small.params.non_embedding, candidate.tokens, candidate.shape.depth)
    return loss + noise(0.001, small.id, candidate.tokens, candidate.seed)


@nas.objective(unit="ms", noisy=True)
def slowness(candidate):
    shape = candidate.shape
    return shape.depth + shape.mean_width / 100 + noise(0.01, shape.id, candidate.seed)


@nas.objective(options={"scale": 2}, inputs=["text.txt"], version="3")
def plain(candidate):
    return candidate.shape.depth * candidate.options["scale"]


@nas.objective(exclusive=True, resources={"cpu": 1})
def exclusive(candidate):
    return candidate.shape.depth


@nas.objective(needs="trained")
def trained(candidate):
    return candidate.training["loss"]


@nas.objective
def calls_nas(candidate):
    return candidate.shape.kv_bytes(nas.Serving(context=64).context)


@nas.objective
def imported_names(candidate):
    if not hf_config(candidate.shape):
        raise Infeasible("no config")
    return Measurement(Serving().context / parse_count("1k"))


@nas.objective
def settings_constants(candidate):
    return LAPTOP.context / SHORT.context


@nas.objective
def shape_constants(candidate):
    return (SMALL.depth + PRESETS["gpt2"].depth) / candidate.shape.depth


@nas.objective
def other_constants(candidate):
    return len(OTHERS)


@nas.space
class Shallow(Aspect):
    def build(self, values, budget):
        shape = super().build(values, budget)
        return shape if shape and shape.depth <= 12 else None
