"""A value of the wrong type gets BadInput that names the argument, and NumPy's values work as Python's."""

import inspect
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from databases import restore
from nas_search_spaces import Aspect

import nas
from nas.arguments import checked
from nas.plugins.fingerprint import code_fingerprint
from nas.runtimes.pytorch import PyTorch
from nas.shape import Sizing, from_hf_config, hf_config, scheduled_widths

STORED = Path(__file__).parents[1] / "stored/0001.sqlite"
SHAPE = nas.testing.SHAPES[0]
WRONG = [object(), b"bytes", [object()], 10**5000, 1j]
# Further values that Python would let pass for the annotated type.
TEMPTING = {int: [True, 1.5, "many", None], bool: ["false", 2], str: [None, 1], float: [True, "1", None]}
TAKES_ANYTHING = {"version"}
# What messages call these arguments.
CALLED = {"high": "range", "options": "choices", "runs": "row", "rows": "row"}


@pytest.fixture
def search(here):
    restore(STORED, str(here / "nas.db"))
    return nas.searches()[0]


def calls(search):
    """Each public callable, with valid values for the arguments that it needs."""
    budget, serving, proxy, law = nas.Budget(10**5), nas.Serving(), nas.Proxy(), nas.Law.default()
    model, layer, runtime = nas.model.Decoder(SHAPE), SHAPE.layers[0], PyTorch(serving)
    estimate = search.pick().metrics["loss"]
    objective = nas.Objective(len, "length")
    rows = [{"depth": 2, "width": 64, "params": 10**6, "tokens": 10**9}]
    valid = {
        **dict.fromkeys(["context", "batch", "devices", "id", "depth", "heads", "steps", "seed", "low"], 2),
        **dict.fromkeys(["width", "d_ff", "d_model", "vocab", "tokens", "high"], 64),
        **dict.fromkeys(["to", "path", "folder", "source"], "file"),
        "name": "x",
        "hardware": "h100",
        "runtime": "eager",
        "title": "x",
        "value": 1.0,
        "unit": "ms",
        "params": 10**5,
        "options": [1],
        "shape": SHAPE,
        "layers": SHAPE.layers,
        "model": model,
        "reference": model,
        "phase": "decode",
        "serving": serving,
        "proxy": proxy,
        "law": law,
        "rows": rows,
        "runs": rows,
        "other": estimate,
        "spec": None,
        "changes": {},
        "data": {},
        "schedule": "uniform",
        "budget": "1B",
        "cls": Aspect,
        "objective": objective,
        "function": len,
        "space": Aspect(),
        "corpus": nas.data.prepare(None),
        "tokens_BT": torch.zeros(1, 1, dtype=torch.long),
    }
    owners = {
        nas: "search resume dry_run time_shapes load searches delete list_objectives list_spaces Shape Layer "
        "load_shape explain objective Objective Serving Proxy space Budget Range Choice runtime fit predict "
        "advise list_runtimes load_runtime list_hardware load_cost_model calibrate",
        nas.shape: "Sizing from_hf_config hf_config scheduled_widths",
        nas.testing: "candidate check_objective check_space",
        nas.export: "write_model Card Row",
        nas.data: "prepare",
        nas.model: "Decoder KVCache served_model serving_step time_against",
        nas.training: "new_model train training_throughput",
        nas.text: "read_json read_text",
        nas.units: "format_quantity",
        search: "front pick trial shape measurements check compare savings wait evaluate export report "
        "to_optuna",
        SHAPE: "flops_per_token kv_bytes weight_bytes_read",
        layer: "cached_tokens sharded",
        budget: "shape size objection",
        runtime: "weight_bytes cache_bytes bytes_per_weight explain",
        nas.load_cost_model("h100"): "latency prefill throughput cost memory objection predict",
        nas.Roofline(1, 1, 1, 1): "step",
        model: "forward hidden",
    }
    functions = [getattr(owner, name) for owner, names in owners.items() for name in names.split()]
    for function in [*functions, law.predict, law.save, law.load, estimate.against]:
        yield function, valid
    yield nas.ShapeSampler, valid | {"budget": budget}
    yield nas.training.train_on, valid | {"batch": len}


def test_every_argument_of_the_wrong_type_is_named(search, here):
    before, problems = set(here.iterdir()), []
    for function, valid in calls(search):
        parameters = inspect.signature(function).parameters.values()
        named = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        needed = {p.name: valid[p.name] for p in named if p.default is p.empty}
        for parameter in (p for p in named if p.name not in TAKES_ANYTHING):
            word = CALLED.get(parameter.name, parameter.name)
            for wrong in [*WRONG, *TEMPTING.get(parameter.annotation, ())]:
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    call = partial(function, wrong)
                else:
                    call = partial(function, **needed | {parameter.name: wrong})
                try:
                    call()
                except Exception as error:
                    if isinstance(error, nas.BadInput) and re.search(
                        f"{word}|{parameter.name}", str(error)[:40]
                    ):
                        continue
                    problems.append(f"{function.__qualname__} {parameter.name} {type(wrong)} {error!r:.150}")
                else:
                    problems.append(f"{function.__qualname__} {parameter.name} {type(wrong)} passed")
    assert not problems, "\n".join(problems)
    assert set(here.iterdir()) == before


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nas.list_objectives("mine.py"), "plugins must be a list"),
        (lambda: nas.export.Card("title", notes="one note"), "notes must be a list"),
        (lambda: nas.search(trials=True), "trials must be a whole number"),
        (lambda: nas.search(fresh="no"), "fresh must be True or False"),
        (lambda: nas.load("a\0b"), "name holds a NUL"),
        (lambda: nas.Spec(seed="some"), "seed: cannot read"),
        (lambda: nas.Spec().changed({"seed.value": 1}), "seed is a value"),
        (lambda: nas.Serving(dtype="bfloat"), "did you mean 'bfloat16'"),
        (lambda: nas.ShapeSampler(Aspect, nas.Budget(10**5)), "space must be a Space"),
        (lambda: nas.units.parse_count(10**5000), "thousands of digits"),
        (lambda: nas.testing.candidate(nas.Objective(len, "x"), proxy=3), "proxy: expected a table"),
        (lambda: SHAPE.kv_bytes(8, dtype="int4"), "unknown dtype 'int4'"),
    ],
)
def test_the_message_says_what_is_wanted(here, call, words):
    with pytest.raises(nas.BadInput, match=words):
        call()


def test_what_is_as_good_as_the_annotated_type_is_taken(search):
    front = search.front(where=["depth >= 1"])
    assert search.front(where=(text for text in ["depth >= 1"])) == front
    assert search.front(where={"depth >= 1"}, ranks=1.0) == front
    assert search.pick(knee=None) == search.pick(knee=0) == search.pick()
    assert nas.advise(1e9, head_dim="64").fixed == nas.advise("1B", head_dim=64).fixed
    assert nas.Objective(len, "x", version=2).version == "2"


def test_a_model_may_come_wrapped():
    shape, serving = nas.testing.SHAPES[0], nas.Serving(context=4)
    wrapped = torch.compile(nas.model.served_model(shape, serving), backend="eager")
    assert not isinstance(wrapped, nas.model.Decoder)
    assert nas.model.serving_step(wrapped, serving, "decode")().shape == (1,)


def test_numpy_values_give_the_same_shapes():
    size = np.int64(32)
    layer = nas.Layer(size, np.int32(64), np.uint8(2))
    shape = nas.Shape(
        vocab=np.int16(256), d_model=size, layers=[layer] * 2, tied=np.False_, rope_base=np.float32(1e4)
    )
    assert shape.id == SHAPE.id and repr(shape) == repr(SHAPE)
    assert Sizing(depth=np.int8(2), width=size, d_ff=2 * size, heads=2, vocab=256).shape().id == SHAPE.id
    assert from_hf_config(hf_config(SHAPE, size) | {"hidden_size": size}).id == SHAPE.id
    assert scheduled_widths("growing", np.int8(4), size) == scheduled_widths("growing", 4, 32)
    assert SHAPE.kv_bytes(np.int32(2**24), np.int32(2**10)) == 2**42  # which overflows 32 bits


def test_numpy_values_give_the_same_knobs_and_specs():
    assert (
        repr(nas.Choice(np.arange(2, 5)))
        == repr(nas.Choice([np.int8(2), 3, 4]))
        == repr(nas.Choice([2, 3, 4]))
    )
    assert repr(nas.Choice(np.array([True, False]))) == repr(nas.Choice([True, False]))
    assert repr(nas.Range(np.float32(0.1), np.int64(3), log=np.True_)) == repr(nas.Range(0.1, 3, log=True))
    assert nas.Range(*np.array([2, 8])).whole
    space = {"depth": {"choices": np.arange(2, 4)}, "ff_ratio": np.array([1.5, 3]), "stock_only": np.True_}
    ours = nas.Spec(seed=np.uint8(3), objectives=np.array(["flops"]), space=space)
    space = {"depth": {"choices": [2, 3]}, "ff_ratio": [1.5, 3.0], "stock_only": True}
    assert ours.to_dict() == nas.Spec(seed=3, objectives=["flops"], space=space).to_dict()


def test_numpy_values_query_a_search(search):
    trial = search.front().to_pandas()["id"].to_numpy()[0]
    assert search.trial(trial) == search.trial(int(trial))
    assert search.front(ranks=np.int64(2)) == search.front(ranks=2)
    assert search.pick(weights={"loss": np.float32(1)}) == search.pick(best="loss")


def test_a_check_on_our_function_does_not_change_the_fingerprint_of_a_plugin_that_calls_it():
    def calling(function):
        return lambda candidate: function(candidate.shape)

    bare = nas.explain.__wrapped__
    assert code_fingerprint(calling(checked(bare))) == code_fingerprint(calling(bare))
