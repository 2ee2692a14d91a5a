"""Fitting and applying a law, on runs whose law is known."""

import json
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from searching import cli, cli_json

import nas
from nas.scaling.cells import read_cell
from nas.scaling.runs import load_rows

SHAPES = [
    (4, 256),
    (12, 256),
    (32, 256),
    (3, 512),
    (8, 512),
    (24, 512),
    (3, 768),
    (12, 768),
    (4, 1024),
    (9, 1024),
]
LARGE = [(24, 1024), (48, 768), (8, 1792), (16, 1280)]


def truth(depth, width, params, tokens):
    return 1.7 + 150 * params**-0.28 + 300 * tokens**-0.3 + 0.6 * depth**-0.7 + 5 * width**-0.5


def runs(shapes=SHAPES, lengths=(2e9, 6e9, 2e10), noise=0.002, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for (depth, width), tokens in product(shapes, lengths):
        row = {"depth": depth, "width": width, "params": 12 * depth * width**2 + 64_000 * width}
        row["tokens"] = int(tokens)
        rows.append(row | {"loss": round(truth(**row) * (1 + noise * rng.normal()), 5)})
    return rows


@cache
def law():
    return nas.fit(runs())


def save(name, rows):
    pandas.DataFrame(rows).to_csv(name, index=False)
    return name


def error(predictions):
    return np.mean([abs(row["loss"] / row["observed"] - 1) for row in predictions])


def test_a_known_law_is_recovered_beyond_the_runs():
    found = law().predict(runs(LARGE, [4e10], noise=0))
    assert law().ranks == ("depth", "width", "params", "tokens")
    assert len(found) == len(LARGE) and error(found) < 0.005
    assert all(row["low"] < row["observed"] < row["high"] < 1.06 * row["low"] for row in found)


def test_the_formula_is_the_law():
    row = {"depth": 20, "width": 900, "params": 3e8, "tokens": 1e10}
    total = 0
    for term in law().formula.removeprefix("loss = ").split(" + "):
        factor, *powers = term.split()
        total += float(factor) * np.prod(
            [row[x] ** float(y) for x, y in (each.split("^") for each in powers)]
        )
    assert total == pytest.approx(law().predict([row])[0]["loss"], rel=1e-3)


def test_intervals_hold_new_runs():
    held = [
        row["low"] <= row["observed"] <= row["high"]
        for seed in range(6)
        for row in nas.fit(runs(noise=0.005, seed=seed)).predict(runs(LARGE, noise=0.005, seed=100 + seed))
    ]
    assert np.mean(held) > 0.85


def test_a_diverged_run_is_named_and_does_not_bend_the_law():
    rows = runs()
    rows[13]["loss"] *= 2
    fitted = nas.fit(rows)
    assert "Far off the law, and given little weight: row 14." in fitted.notes
    assert error(fitted.predict(runs(LARGE, noise=0))) < 0.005


def test_more_checkpoints_are_not_more_models():
    def reach(count):
        fitted = nas.fit(runs(lengths=np.geomspace(2e9, 2e10, count), noise=0))
        (row,) = fitted.predict(runs(LARGE[:1], [2e10]))
        return row["high"] - row["low"]

    assert reach(40) == pytest.approx(reach(4), rel=0.2)


def test_the_order_of_the_rows_does_not_matter():
    assert nas.fit(pandas.DataFrame(runs()[::-1])).formula == law().formula


@pytest.mark.parametrize(
    ("rows", "ranks"),
    [
        (runs(lengths=[1e10]), ("depth", "width", "params")),
        (runs([(depth, 64 * depth) for depth in (4, 6, 8, 12, 16, 20)]), ("params", "tokens")),
    ],
)
def test_what_the_runs_did_not_vary_is_not_ranked(rows, ranks):
    fitted = nas.fit(rows)
    ignored = next(name for name in ("depth", "tokens") if name not in ranks)
    usual, odd = fitted.predict([rows[3], rows[3] | {ignored: 4 * rows[3][ignored]}])
    assert fitted.ranks == ranks
    assert (usual["loss"], usual["warnings"]) == (odd["loss"], [])
    assert f"the law ignores {ignored}" in odd["warnings"][0]
    assert odd["high"] > usual["high"]


def test_the_commands_fit_save_and_predict(here):
    assert cli_json("fit", save("runs.csv", runs()), "--to", "law.json")["models"] == len(SHAPES)
    asked = [{"name": "far", "depth": 80, "width": 8192, "params": "70B", "tokens": "2T"}]
    save("rows.csv", [*asked, {"name": "near", "depth": 10, "width": 512, "params": "64M", "tokens": "5B"}])
    far, near = found = cli_json("predict", "law.json", "rows.csv")
    assert found == law().predict("rows.csv") == nas.predict("law.json", "rows.csv")
    assert (near["name"], near["source"], near["warnings"]) == ("near", "predicted", [])
    assert near["loss"] == pytest.approx(truth(10, 512, 64e6, 5e9), rel=0.003)
    assert far["high"] / far["low"] > (near["high"] / near["low"]) ** 3
    table = cli("predict", "law.json", "rows.csv")
    assert f"{near['loss']:.4f}" in table.stdout
    assert "Row 1: params 70B is far outside the runs" in table.stderr
    assert len(cli("predict", "law.json", "rows.csv", "--format", "csv").stdout.splitlines()) == 3


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("depth,width,params,tokens,loss\r\n12,1024,125000000,2500000000,3.125\r\n", "utf-8-sig"),
        ("Läufe\n\nDepth;Width;Params;Tokens;Loss\n12;1.024;125.000.000;2,5E+09;3,125\n;;;;\n", "cp1252"),
        ("loss\ttokens\tparams\twidth\tdepth\n3.125\t2.5B\t125M\t1024\t12.0\n", "utf-16"),
        (',n_layer,d_model,Params (M),Tokens (B),val_loss\n0,12,"1,024",125,2.5,3.125\n', "utf-8"),
        (
            "# old\ndepth, width, params, tokens, loss\n12, 1024, 1.25e8, 2_500_000_000, 3.125\n",
            "ascii",
        ),
    ],
)
def test_files_are_read_as_people_save_them(here, text, encoding):
    Path("runs.csv").write_bytes(text.encode(encoding))
    expected = {"depth": 12, "width": 1024, "params": 125_000_000, "tokens": 2_500_000_000, "loss": 3.125}
    assert load_rows("runs.csv", need_loss=True).rows == [expected]


@settings(derandomize=True, deadline=None)
@given(st.integers(1000, 10**12), st.sampled_from([".,", ",.", ". ", ",\xa0", ".'", "._"]))
def test_a_cell_reads_back_with_any_decimal_mark_and_separator(count, marks):
    written = f"{count:,}.5".translate(str.maketrans(".,", marks))
    assert read_cell(written, "tokens") == {marks[0]: count + 0.5}


@pytest.mark.parametrize("cell", ["12,50,00,000", "1.25E+008", "125 Mio", '="125000000"'])
def test_other_spellings_of_a_cell(cell):
    assert set(read_cell(cell, "params").values()) == {125e6}


HEADER = "depth,width,params,tokens,loss\n"


def test_rows_that_hold_no_run_are_left_out_with_a_note(here):
    lines = ["12,768,125M,0,10.8", "12,768,125M,2B,3.2", "12,768,125M,4B,nan", "Total,2304,375M,6B,14"]
    Path("runs.csv").write_text(HEADER + "\n".join(lines))
    found = load_rows("runs.csv", need_loss=True)
    assert found.losses.tolist() == [3.2]
    assert found.notes == [
        "Left out as untrained: line 2.",
        "Left out for want of a loss: line 4.",
        "Left out as a total: line 5.",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("12,768,125M,2B,3.2\n", "has no header"),
        ("depth,width,params,loss\n12,768,125M,3.2\n", "no column for tokens"),
        ("depth,width,params,tokens,val_loss,test_loss\n12,768,125M,2B,3.2,3.3\n", "could each be loss"),
        (HEADER + "12,768,125M,lots,3.2\n", "line 2: cannot read tokens 'lots'"),
        (HEADER + "12,768,125M,2B,-3.2\n", "line 2: loss must be above zero"),
        (HEADER + "12,768,125,2B,3.2\n", "params (M)"),
        (HEADER + "12,768,125,000,000,2B,3.2\n", "in quotes"),
        ("depth;width;params;tokens;loss\n12;768;1,250M;2B;3\n", "could be 1250000 or 1250000000"),
        (HEADER + "12,768,125M,2B,3.2\n" * 50, "too little data: 1 distinct run of 1 model"),
        (HEADER + "".join(f"12,768,125M,{n}B,{3 + 1 / n}\n" for n in range(1, 50)), "too little data"),
    ],
)
def test_bad_runs_are_refused_with_the_cause(here, text, cause):
    Path("runs.csv").write_text(text)
    result = cli("fit", "runs.csv", "--to", "law.json")
    assert (result.exit_code, Path("law.json").exists()) == (2, False)
    assert cause in result.stderr


def test_the_runs_are_not_overwritten(here):
    result = cli("fit", save("runs.csv", runs()), "--to", "./runs.csv")
    assert (result.exit_code, Path("runs.csv").read_text()[:5]) == (2, "depth")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": "other"}, "not a law"),
        ({"version": 99}, "version 99"),
        ({"constants": [1, 2]}, "damaged"),
        ({"draws": []}, "damaged"),
        ({"form": ["heads"]}, "damaged"),
        ({"typical": None}, "damaged"),
        ({"misfit": [[1, float("nan")]]}, "damaged"),
    ],
)
def test_a_damaged_law_is_refused(here, change, cause):
    Path("law.json").write_text(json.dumps(law().to_dict() | change))
    result = cli("predict", "law.json", save("rows.csv", runs()))
    assert result.exit_code == 2
    assert cause in result.stderr
