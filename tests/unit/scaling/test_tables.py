"""Reading tables of runs as trackers and papers write them, and choosing their columns."""

import csv
import json
from pathlib import Path

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from searching import cli, cli_json

import nas
from nas.scaling.law import DEFAULT
from nas.scaling.runs import load_rows

NAMES = ("depth", "width", "params", "tokens", "loss")
RUNS = [
    (depth, width, params, tokens, round(1.7 + 400 / params**0.34 + 410 / tokens**0.28, 4))
    for depth, width in [(4, 256), (6, 384), (8, 512), (10, 640), (12, 768), (16, 1024)]
    for params in [12 * depth * width**2 + 64_000 * width]
    for tokens in (500_000_000, 4_000_000_000)
]
OWN_TITLES = ["numl", "h", "N", "D", "smooth loss"]
OWN_FLAGS = [f"--column={name}={title}" for name, title in zip(NAMES, OWN_TITLES, strict=True)]


def numbers(rows):
    return [tuple(row[name] for name in NAMES) for row in rows]


def write(header, rows, above="", **dialect):
    with Path("runs.csv").open("w", newline="") as file:
        file.write(above)
        csv.writer(file, **dialect).writerows([header, *rows])
    return "runs.csv"


def refusal(*arguments):
    result = cli("fit", *arguments)
    assert result.exit_code == 2
    return " ".join(result.stderr.split())


def mlflow_page(state, depth, width, params, tokens, loss):
    run = {"Start Time": "2025-03-01 10:00:00", "Duration": "1.2h", "Run ID": "9f3a", "Status": state.upper()}
    run |= {"n_layer": depth, "n_embd": width, "n_params": params, "tokens_seen": float(tokens)}
    return run | {
        "loss": loss - 0.3,
        "val_loss": loss,
        "note": "lr, wd, betas, clip, and\nthe rest as before",
    }


def mlflow_search(state, depth, width, params, tokens, loss):
    run = {
        "run_id": "9f3a",
        "status": state.upper(),
        "metrics.tokens": float(tokens),
        "metrics.val_loss": loss,
    }
    run |= {"metrics.n_params": float(params), "params.n_params": str(params), "params.loss": "cross_entropy"}
    return run | {"params.n_layer": str(depth), "params.n_embd": str(width), "tags.mlflow.user": "ada"}


def mlflow_run(state, depth, width, params, tokens, loss):
    data = {"params": {"num_layers": str(depth), "d_model": str(width), "num_params": str(params)}}
    return {
        "info": {"status": state.upper()},
        "data": data | {"metrics": {"tokens": tokens, "eval_loss": loss}},
    }


def wandb_page(state, depth, width, params, tokens, loss):
    run = {"Name": "run-1", "State": state, "Notes": "-", "num_hidden_layers": depth, "hidden_size": width}
    run |= {"model/num_parameters": params, "train/num_input_tokens_seen": tokens, "train/global_step": 4000}
    return run | {"eval/loss": loss, "train/loss": loss - 0.3, "train/train_loss": 4, "eval/runtime": 3.5}


def wandb_api(state, depth, width, params, tokens, loss):
    summary = {"_step": 4000, "eval/loss": loss, "train/loss": loss - 0.3, "tokens": tokens}
    summary |= {"grad_norm": float("nan"), "_wandb": {"runtime": 60}}
    config = {
        "model": {"n_layer": depth, "n_embd": width},
        "n_params": {"value": params},
        "betas": [0.9, 0.95],
    }
    return {"summary": summary, "config": config, "name": "run-1", "state": state}


def as_csv(rows):
    pandas.DataFrame(rows).to_csv("runs.csv")
    return "runs.csv"


def as_json_lines(rows):
    Path("runs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "runs.jsonl"


def as_json(rows):
    Path("runs.json").write_text(json.dumps(rows, indent=2))
    return "runs.json"


def as_columns(rows):
    return pandas.json_normalize(rows).to_dict("list")


@pytest.mark.parametrize("tracker", [mlflow_page, mlflow_search, mlflow_run, wandb_page, wandb_api])
@pytest.mark.parametrize(
    "form", [as_csv, as_json_lines, as_json, as_columns, list, pandas.DataFrame, pandas.json_normalize]
)
def test_exports_give_the_finished_runs(here, tracker, form):
    rows = [tracker("finished", *run) for run in RUNS]
    rows += [tracker(state, *RUNS[0][:4], 9.0) for state in ("failed", "running")]
    if (tracker, form) == (mlflow_run, as_csv):
        rows = pandas.json_normalize(rows)
    found = load_rows(form(rows), need_loss=True)
    assert numbers(found.rows) == RUNS
    assert found.notes[-1].startswith("Left out as not finished")


@pytest.mark.parametrize(
    ("name", "taken", "passed_over"),
    [
        ("loss", "eval_loss", "loss"),
        ("loss", "test_loss", "train_loss"),
        ("loss", "Loss (val)", "Loss (train)"),
        ("loss", "loss/validation", "loss/train"),
        ("loss", "valLoss", "final_loss"),
        ("loss", "eval/c4/loss", "train/loss"),
        ("loss", "metrics.val_loss", "metrics.best_val_loss"),
        ("loss", "loss", "train_loss"),
        ("loss", "loss", "eval/aux_loss"),
        ("loss", "loss", "smooth loss"),
        ("loss", "loss", "retrieval_loss"),
        ("params", "params", "non_embedding_params"),
        ("params", "total_params", "params"),
        ("params", "n_params", "Params (non-embedding)"),
        ("params", "params.total", "params.non_embedding"),
        ("params", "num_params", "active_params"),
        ("tokens", "tokens", "_step"),
        ("tokens", "tokens_seen", "total_tokens"),
        ("tokens", "train/tokens", "eval/tokens"),
        ("width", "dim", "hidden_dim"),
        ("width", "d_model", "mlp.width"),
        ("depth", "depth", "n_layer"),
        ("depth", "config.num_hidden_layers", "config.vision_config.num_hidden_layers"),
    ],
)
def test_the_right_column_is_taken_and_its_rival_named(name, taken, passed_over):
    run = dict(zip(NAMES, RUNS[0], strict=True))
    value = run.pop(name)
    rivals = [(taken, value), (passed_over, 2 * value)]
    for pairs in (rivals, rivals[::-1]):
        found = load_rows([run | dict(pairs)], need_loss=True)
        assert numbers(found.rows) == RUNS[:1]
        assert f"Read {name} from {taken!r}, not {passed_over!r};" in found.notes[0]
    chosen = load_rows([run | dict(rivals)], need_loss=True, columns={name: passed_over})
    assert (chosen.rows[0][name], chosen.notes) == (2 * value, [])


@pytest.mark.parametrize(
    ("name", "titles"),
    [
        ("loss", ["val_loss", "test_loss"]),
        ("loss", ["eval/c4/loss", "eval/wiki/loss"]),
        ("depth", ["n_layer", "num_layers"]),
        ("tokens", ["config.tokens", "summary.tokens"]),
    ],
)
def test_equally_good_columns_must_agree_or_be_chosen(name, titles):
    run = dict(zip(NAMES, RUNS[0], strict=True))
    value = run.pop(name)
    assert numbers(load_rows([run | dict.fromkeys(titles, value)], need_loss=True).rows) == RUNS[:1]
    with pytest.raises(nas.BadInput, match=f"could each be {name}; choose one, as in --column {name}="):
        load_rows([run | {titles[0]: value, titles[1]: 2 * value}], need_loss=True)


def test_a_last_resort_is_mentioned_and_a_plain_alias_is_not():
    def notes(*titles):
        return load_rows([dict(zip(titles, RUNS[0], strict=True))], need_loss=True).notes

    assert notes("n_layer", "d_model", "n_params", "train_tokens", "val_loss") == []
    assert notes("depth", "width", "params_active_precise", "tokens", "train_loss") == [
        "Read params from 'params_active_precise', loss from 'train_loss'."
    ]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_cells_that_hold_dicts_are_not_taken_for_the_header(here, delimiter):
    rows = [("first", *wandb_api("finished", *run).values()) for run in RUNS]
    write(["", "Summary", "Config", "Name", "State"], rows, delimiter=delimiter)
    assert numbers(load_rows("runs.csv", need_loss=True).rows) == RUNS


def test_an_empty_column_is_passed_over():
    found = load_rows([dict(zip(NAMES, RUNS[0], strict=True)) | {"eval_loss": None}], need_loss=True)
    assert numbers(found.rows) == RUNS[:1] and "not 'eval_loss'" in found.notes[0]


def test_the_commands_take_the_held_out_loss_and_say_so(here):
    write([*NAMES, "eval_loss"], [(*run[:4], run[4] - 0.3, run[4]) for run in RUNS])
    assert "Read loss from 'eval_loss', not 'loss'" in cli("fit", "runs.csv", "--to", "law.json").stderr
    last = cli_json("predict", "law.json", "runs.csv")[-1]
    assert last["observed"] == RUNS[-1][4] == pytest.approx(last["loss"], abs=0.01)


@pytest.mark.parametrize("delimiter", ",;\t ")
@pytest.mark.parametrize(
    "above", ["", "Loss by depth and width\n\n", "# exported 2025, by hand\n" * 60], ids=len
)
def test_unknown_titles_are_listed_and_can_be_chosen(here, delimiter, above):
    titles = [*OWN_TITLES[:4], "smooth_loss"]
    message = refusal(write(titles, RUNS, above, delimiter=delimiter))
    assert "no column for depth, width, params, tokens or loss" in message
    assert "'numl', 'h', 'N', 'D' and 'smooth_loss'" in message and "--column loss=smooth_loss" in message
    found = load_rows("runs.csv", need_loss=True, columns=dict(zip(NAMES, titles, strict=True)))
    assert numbers(found.rows) == RUNS


def test_the_flag_and_the_argument_choose_alike(here):
    columns = dict(zip(NAMES, OWN_TITLES, strict=True))
    law = nas.fit(write(OWN_TITLES, RUNS), columns=columns)
    assert cli_json("fit", "runs.csv", *OWN_FLAGS, "--to", "law.json")["formula"] == law.formula
    predicted = cli_json("predict", "law.json", "runs.csv", *OWN_FLAGS)
    assert predicted == nas.predict(law, "runs.csv", columns=columns) and predicted[0]["depth"] == 4


def test_a_chosen_title_keeps_its_unit_and_needs_no_group():
    row = {"depth": 4, "width": 256, "N (M)": 20, "params.T": 5e8}
    (found,) = load_rows([row], need_loss=False, columns={"params": "n (m)", "tokens": "T"}).rows
    assert (found["params"], found["tokens"]) == (20_000_000, 500_000_000)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["depth=num1"], "--column depth=num1: unknown column 'num1'; did you mean 'numl'?"),
        (["numl=depth"], "--column takes depth, width, params, tokens or loss before the =, not 'numl'"),
        (["depth"], "--column: cannot read 'depth'"),
        (["depth=h", "width=h"], "one title to two names"),
        (
            ["depth=numl", "width=h"],
            "no column for params, tokens or loss. Found depth in 'numl', width in 'h'",
        ),
    ],
)
def test_a_wrong_choice_is_refused(here, flags, cause):
    assert cause in refusal(write(OWN_TITLES, RUNS), *(f"--column={flag}" for flag in flags))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("depth,width,params,_step,loss\n4,256,20M,4000,3.1\n", "'_step' counts steps"),
        ("depth,width,params,tokens,loss\n#REF!,256,20M,2B,3.1\n", "line 2: cannot read depth '#REF!'"),
        ('// runs\n{"depth": 4}\n', "JSON has no comments"),
        ("loss\n3.1\n", "no column for depth, width, params or tokens"),
        ("a,4,256,20M,2B,3.1\nb,6,384,35M,2B,3.0\n", "has no header"),
        ('{"depth": 4}\n\n{"depth": 6, "wid\n', "line 3: not valid JSON"),
        ('{"depth": 4}\n[6]\n', "line 2 has no keys and values"),
        ('{"depth": [4, 6], "width": [256]}', "differ in length"),
        ("".join(f'{{"key{n}": 1}}\n' for n in range(6000)), "over the limit"),
        (
            'run,depth,width,params,tokens,loss\n"a,4,256,20M,2B,3.1\n"b",6,384,35M,2B,3\n',
            "quote is not closed",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_table_is_refused_with_the_cause(here, text, cause):
    Path("runs.txt").write_text(text)
    assert cause in refusal("runs.txt")


def test_predicting_leaves_out_what_is_no_model(here, caplog):
    rows = [
        ("a", "scheduled", *RUNS[0][:4]),
        ("b", "failed", *RUNS[-1][:4]),
        ("c", "failed", 4, 256, "", ""),
        ("sweep", "finished", "", "", "", ""),
        ("d", "", *RUNS[0][:3], 0),
        ("Total", "", 20, 1280, "300M", "4.5B"),
    ]
    write(["run", "status", *NAMES[:4]], rows, above="Planned runs\n")
    assert [row["run"] for row in nas.predict(DEFAULT, "runs.csv")] == ["a", "b"]
    assert "Left out as a total: line 8." in caplog.text
    assert "Note: Left out as a total: line 8." in cli("predict", DEFAULT, "runs.csv").stderr


def test_a_total_is_left_out_wherever_its_label_is():
    frame = pandas.DataFrame(RUNS, columns=NAMES)
    frame.loc["Total"] = frame.sum()
    labelled_last = frame.assign(reduction="mean", run=frame.index).reset_index(drop=True)
    assert numbers(load_rows(labelled_last, need_loss=True).rows) == RUNS
    assert numbers(load_rows(frame, need_loss=True).rows) == RUNS


def test_other_keys_come_back_as_they_were():
    row = wandb_api("finished", *RUNS[0])
    (found,) = nas.predict(DEFAULT, [row])
    assert {key: found[key] for key in row} == row and found["observed"] == RUNS[0][4]


_KEYS = st.sampled_from([*NAMES, "config", "eval/loss", "status", "", "params.", "(M)", "in b"]) | st.text()
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(_KEYS, values, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(_KEYS, _VALUES, max_size=4))
def test_any_record_is_read_or_refused(extra):
    try:
        found = load_rows([dict(zip(NAMES, RUNS[0], strict=True)) | extra], need_loss=True)
    except nas.BadInput as error:
        assert "the rows" in str(error)
    else:
        assert (found.values > 0).all() and (found.losses > 0).all()
