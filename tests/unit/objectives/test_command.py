import json
import time

import psutil
import pytest
from nas_objectives.command import command
from searching import toy_spec
from shapes import uniform

import nas

HEAD = (
    "import json, os, pathlib, subprocess, sys, time\nrequest = json.load(open(os.environ['NAS_REQUEST']))\n"
)
WRITE = "json.dump(result, open(request['result'], 'w'))\n"


def program(here, body, *words):
    (here / "program.py").write_text(HEAD + body + "\n" + WRITE)
    return {"argv": ["{python}", "program.py", *words]}


def call(options):
    return command(nas.testing.candidate(command, options=options))


@pytest.mark.parametrize(
    ("name", "value"), [("argv", []), ("argv", ["sh", 1]), ("pass_env", [1]), ("env", {"A": ["b"]})]
)
def test_options_of_the_wrong_type_are_refused(name, value):
    with pytest.raises(nas.BadInput, match=f"option {name}: give a "):
        command.check({**command.options, "argv": ["sh"], name: value})


def test_what_the_program_is_given(here, monkeypatch):
    for name, value in {"SECRET": "1", "WANTED": "2", "CUDA_VISIBLE_DEVICES": "3"}.items():
        monkeypatch.setenv(name, value)
    body = (
        "result = {'value': 1, 'details': {'request': request, 'env': dict(os.environ), 'argv': "
        "sys.argv[1:]}}"
    )
    options = program(here, body, "$HOME; touch x", "--in={request}")
    seen = call(options | {"env": {"MINE": 4}, "pass_env": ["WANTED"], "settings": {"lr": 5}}).details
    assert [seen["env"].get(name) for name in ("SECRET", "WANTED", "CUDA_VISIBLE_DEVICES", "MINE")] == [
        None,
        "2",
        "3",
        "4",
    ]
    assert seen["argv"] == ["$HOME; touch x", f"--in={seen['env']['NAS_REQUEST']}"]
    request = seen["request"]
    assert request["shape"] == request["proxy_shape"] == nas.testing.SHAPES[0].to_dict()
    assert request["hf_config"]["hidden_size"] == request["proxy_hf_config"]["hidden_size"] == 32
    assert (request["tokens"], request["seed"], request["settings"]) == (8192, 0, {"lr": 5})


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        ("result = {'infeasible': 'no room'}", nas.Infeasible, "no room"),
        ("result = 'infeasible'", nas.Infeasible, "said so"),
        ("sys.exit(137)", InterruptedError, "was killed by SIGKILL"),
        ("sys.exit('CUDA out of memory. Tried to')", nas.Infeasible, "out of memory"),
        ("sys.exit('AcceleratorError: CUDA error: out of memory')", nas.Infeasible, "out of memory"),
        ("sys.exit('Triton Error [CUDA]: out of memory')", nas.Infeasible, "out of memory"),
        ("sys.exit('DefaultCPUAllocator: not enough memory')", nas.Infeasible, "out of memory"),
        ("sys.exit('CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED')", nas.Infeasible, "out of memory"),
        ("sys.exit('CUDA error: CUBLAS_STATUS_ALLOC_FAILED')", nas.Infeasible, "out of memory"),
        ("sys.exit('NCCL gave up')", RuntimeError, "status 1: NCCL gave up"),
        ("sys.exit(0)", RuntimeError, "wrote no result"),
        ("result = {'loss': 1}", ValueError, 'needs "value"'),
    ],
)
def test_what_it_may_answer(here, body, error, cause):
    with pytest.raises(error, match=cause):
        call(program(here, body))


@pytest.mark.parametrize("hangs", [False, True])
def test_nothing_that_it_started_is_left(here, hangs):
    body = (
        "subprocess.run(['sh', '-c', 'trap \"\" TERM; sleep 600 & echo $! >> pids'])\n"
        f"time.sleep({600 * hangs}); result = 1"
    )
    options = program(here, body) | {"timeout": 3 if hangs else 60}
    if hangs:
        with pytest.raises(AssertionError, match="timed out"):
            nas.testing.check_objective(command, options=options)
    else:
        nas.testing.check_objective(command, options=options)
    pids, end = set(map(int, (here / "pids").read_text().split())), time.monotonic() + 20

    def alive():
        return [
            each
            for each in psutil.process_iter(["status"])
            if each.pid in pids and each.info["status"] != "zombie"
        ]

    while alive() and time.monotonic() < end:
        time.sleep(0.1)
    assert pids and not alive()


def test_named_loss_and_latency_it_replaces_the_built_in_ones(inline, here):
    body = (
        "note = pathlib.Path(request['checkpoint_dir'], 'tokens')\n"
        "before = int(note.read_text()) if note.exists() else 0\n"
        "note.write_text(str(request['tokens']))\n"
        "depth = len(request['shape']['layers'])\n"
        "result = {'value': (depth if sys.argv[1:] else 1 / depth) + request['seed'] / 100, 'metrics': "
        "{'before': before}}"
    )
    tables = {"loss": program(here, body), "latency": program(here, body, "serve")}
    spec = toy_spec(
        objectives=["loss", "latency"],
        objective={name: table | {"use": "command"} for name, table in tables.items()},
        proxy={"rungs": 2, "seeds": 2},
        space={"kind": "list", "shapes": [uniform(depth).to_dict() for depth in (1, 2)]},
    )
    search = nas.search(spec, progress=False)
    trial = search.pick(where="latency <= 0.0015s")
    assert {name: (each.unit, each.n) for name, each in trial.metrics.items() if "." not in name} == {
        "loss": ("nats", 2),
        "latency": ("ms", 3),
    }
    runs = [
        (each["tokens"], each["seed"], each["metrics"]["before"])
        for each in search.measurements(trial.id)
        if each["metric"] == "loss"
    ]
    assert runs == [(16_000, 0, 0), (64_000, 0, 16_000), (64_000, 1, 0)]
    assert {job.alone for job in inline.jobs if job.requests[0].objective.name == "latency"} == {True}

    (here / "program.py").write_text(json.dumps("changed"))
    with pytest.raises(nas.BadInput, match=r"input program\.py has changed"):
        nas.resume("toy", trials=9, progress=False)
