"""Huge, deep and infinite values are refused in a line or two, under the key that holds them."""

import json
import math
import random
from functools import reduce

import pytest

import nas
from nas.spec import Spec, load_spec, validate
from nas.spec.schema import _keys

DEEP = reduce(lambda inner, _: {"a": inner}, range(3_000), 1)
DOUBLED = reduce(lambda inner, _: [inner] * 10, range(12), 1)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.toml", f"[space]\nff_ratio = {10**400}", "space.ff_ratio: the number has hundreds of digits"),
        ("a.json", json.dumps({"space": {"depth": [1, 10**400]}}), "space.depth: the number has hundreds"),
        ("a.toml", f"seed = {'9' * 5_000}", "thousands of digits"),
        ("a.toml", f"seed = 0x{'f' * 5_000}", "seed: the number has hundreds"),
        ("a.yaml", f"seed: {'9' * 5_000}", "line 1 holds a number"),
        ("a.toml", f"[space{'.a' * 200_000}]", "32 levels deep"),
        ("a.toml", f"space.a = {'[' * 50}{']' * 50}", "space.a: nested more than 32"),
        ("a.yaml", "space: &self {a: *self}", "space.a.a: nested more than 32"),
        ("a.yaml", f"track: [&text {'x' * 50_000}{', *text' * 50_000}]", "aliases"),
        ("a.yaml", "proxy: {lr_scale: .nan}", "proxy.lr_scale: should be a finite number"),
        ("a.json", '{"data": {"path": "\\udc80"}}', "data.path: the text is not valid Unicode"),
        ("a.toml", f"{'x' * 100_000} = 1", "unknown key"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_past_a_limit(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(nas.BadInput, match=words) as error:
        load_spec(tmp_path / name)
    assert len(str(error.value).replace(str(tmp_path), "")) < 300


def test_no_value_of_any_key_gives_a_traceback_or_a_long_message():
    rng = random.Random(0)
    refused = [10**5_000, math.inf, math.nan, DEEP, DOUBLED, range(10**30), object(), [[-math.inf]]]
    extreme = [-1, 0, 1e-300, 1e300, 10**30, "x" * 10**5, "9" * 60, "\n" * 999, [], {}, [10**30] * 99, True]
    for key in _keys(Spec, "x"):
        for value in [rng.choice(refused), *rng.sample(extreme, 6)]:
            data = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
            try:
                validate(Spec, data)
            except nas.BadInput as error:
                assert key.split(".")[0] in str(error) and len(str(error)) < 600, key
            else:
                assert any(value is allowed for allowed in extreme), key


@pytest.mark.parametrize(
    ("knobs", "key"),
    [
        ({"head_dim": [8, 16_000_000]}, "head_dim"),
        ({"multiple": 2**24, "kv_ratio": 2}, "multiple"),
        ({"ff_ratio": [1, 1e300]}, "ff_ratio"),
        ({"ff_ratio": 10**7}, "ff_ratio"),
        ({"ff_taper": 1e-300}, "ff_taper"),
        ({"depth": [1, 10**30]}, "depth"),
        ({"turn": 1}, "turn"),
        ({"width": 7}, "width"),
    ],
)
def test_an_extreme_knob_is_the_one_blamed(here, knobs, key):
    with pytest.raises(nas.BadInput, match=rf"^space\.{key}\b"):
        nas.dry_run({"objectives": ["flops"], "space": knobs}, budget="1M", progress=False)
