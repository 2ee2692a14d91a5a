"""`nas shape`, as users run it."""

import csv
import io
import json
import os
import re
import subprocess
import sys

import pytest
from shapes import varying

import nas
from nas.shape import PRESETS, hf_config

PAPER = "--ff-ratio 4 --heads 16 --multiple 32 --vocab 100263 --context 4096 --schedule hourglass"
WIDTHS = "1152 960 832 704 608 512 448 352 320 256 224 192 288 480 736 1152"
# None in sys.modules makes an import fail, so every test here also shows that these are not loaded.
SCRIPT = (
    "import sys; sys.modules.update(dict.fromkeys(['torch', 'ray', 'transformers']))\n"
    "from nas.cli import main; main()"
)


@pytest.fixture
def run(tmp_path):
    def run(arguments, status=0, **environment):
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, "shape", *arguments.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"} | environment,
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == status, done.stderr
        return " ".join(done.stderr.split()) if status else done.stdout

    return run


def cells(table, label):
    return next(line.removeprefix(label).split() for line in table.splitlines() if line.startswith(label))


@pytest.mark.parametrize(
    ("depth", "width", "flops", "kv_cache"),
    [(16, 640, "-3.2%", "-10.0%"), (32, 1280, "-2.6%", "-10.5%"), (40, 1600, "-2.5%", "-10.9%")],
)
def test_the_published_hourglass_savings(run, depth, width, flops, kv_cache):
    table = run(f"--depth {depth} --width {width} {PAPER}")
    assert (cells(table, "FLOPs vs uniform"), cells(table, "KV cache vs uniform")) == ([flops], [kv_cache])
    picture = cells(table, "Widths")[0]
    assert picture[0] == picture[-1] == "█" > picture[len(picture) * 3 // 4]


@pytest.mark.parametrize("resize", ["carry", "pad"])
def test_the_published_hourglass_widths(run, resize):
    told = json.loads(run(f"--depth 16 --width 640 {PAPER} --resize {resize} --format json"))
    widths = [layer["width"] for layer in told["shape"]["layers"]]
    assert " ".join(map(str, widths)) == WIDTHS
    assert told["shape"].get("resize", "carry") == resize
    assert (told["kv_values_per_token"], told["aspect_ratio"]) == (2 * sum(widths), 36)
    live = 16 * sum(w * w for w in widths) - 7 * 1152 * (1152 - 640)
    by_the_paper = 2 * 640 * 100263 + 2 * live + 4 * 4096 * sum(widths)
    if resize == "carry":
        assert told["flops_per_token"] == by_the_paper
    else:
        assert told["flops_per_token"] < by_the_paper


def test_sources_and_flags_stand_side_by_side(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(PRESETS["smollm2-135m"])))
    (tmp_path / "[red]a:1").write_text(json.dumps(varying().to_dict()))
    arguments = "gpt2 config.json [red]a:1 --depth 12 --width 768 --family gpt2 --tied --ff-ratio 8/2"
    totals = [124_439_808, 134_515_008, varying().params.total, 124_439_808]
    assert [each["params"]["total"] for each in json.loads(run(f"{arguments} --format json"))] == totals
    rows = csv.DictReader(io.StringIO(run(f"{arguments} --format csv")))
    assert [int(row["params_total"]) for row in rows] == totals
    table = run(arguments)
    assert cells(table, "Parameters") == [f"{total:,}" for total in totals]
    assert "[red]a:1" in table.splitlines()[0]


def test_a_stored_trial(run, inline, tmp_path):
    shapes = tmp_path / "shapes.json"
    shapes.write_text(json.dumps([varying().to_dict()]))
    spec = {"name": "one", "objectives": ["kv_cache"], "space": {"kind": "list", "shapes": str(shapes)}}
    nas.search(spec, db=tmp_path / "other.db")
    assert json.loads(run("one:1 --db other.db --format json"))["shape"] == varying().to_dict()


def test_more_shapes_than_fit_lose_no_digit_even_in_ascii(run):
    lines = run(" ".join([*PRESETS] * 3), PYTHONIOENCODING="ascii").splitlines()
    rows = [re.findall("[0-9,]+", line) for line in lines if line.startswith("Parameters")]
    assert len(rows) > 1
    assert [cell for row in rows for cell in row] == [f"{s.params.total:,}" for s in PRESETS.values()] * 3


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("", "name a shape"),
        ("gpt3", "did you mean 'gpt2'"),
        ("gpt2 --vocab 100", "--vocab describes a new shape"),
        ("gpt2 --context 0", "context must be"),
        ("gpt2 --kv-dtype int3", "unknown dtype"),
        ("--depth 4 --width 100 --heads 3", "3 heads do not divide width 100"),
        ("--depth 4 --width 64 --turn 0.5", "--turn does nothing"),
        ("--depth 4 --width 64 --ff-ratio 8/0", "cannot read --ff-ratio"),
    ],
)
def test_bad_input_exits_with_its_reason(run, arguments, reason):
    assert reason in run(arguments, status=2)
