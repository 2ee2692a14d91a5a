"""Searches on a real Ray cluster on loopback. Its GPUs are only declared, which is enough for scheduling."""

import itertools
import json
import os
import socket
import subprocess
from pathlib import Path

import boto3
import numpy_runtime
import pytest
from auditing import audit
from clusters import cluster, free_port
from corpora import prose
from moto.server import ThreadedMotoServer
from searching import NAS, cli, run
from serving import until
from shapes import uniform

import nas

PLUGIN = """
import os, pathlib, time
import nas
from helper import facts


@nas.objective(expensive=True, inputs=["table.txt"])
def training(candidate):
    '''It holds its GPU until two run at once. The first try of the deepest shape never ends.'''
    start, board = time.time(), pathlib.Path(candidate.options["board"])
    (board / candidate.shape.id).touch()
    while len(list(board.iterdir())) < 2:
        time.sleep(0.1)
    saved = candidate.workdir / "saved"
    resumed = saved.read_text() if saved.exists() else None
    saved.write_text(os.environ["NODE"])
    while candidate.shape.depth == 3 and not resumed:
        time.sleep(1)
    time.sleep(0.5)
    value = float(pathlib.Path("table.txt").read_text()) - candidate.shape.depth
    return nas.Measurement(value, details=facts(start, resumed=resumed))


@nas.objective(exclusive=True, resources={"gpu": 0.1})
def timing(candidate):
    return nas.Measurement(min(candidate.shape.depth, 2), details=facts(time.time()))


@nas.objective(needs="trained")
def whereabouts(candidate):
    folder = candidate.corpus.folder
    return nas.Measurement(0, details=facts(0, corpus=str(folder), inode=folder.stat().st_ino))
"""
HELPER = """
import os, time

def facts(start, **more):
    gpu, node = os.environ["CUDA_VISIBLE_DEVICES"], os.environ["NODE"]
    return {"start": start, "end": time.time(), "gpu": gpu, "node": node, "file": __file__, **more}
"""


@pytest.fixture(scope="module")
def bucket():
    """An S3 server on loopback, and the environment that leads to it."""
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for key, value in env.items():
            patch.setenv(key, value)
        yield boto3.resource("s3").create_bucket(Bucket="runs")
    server.stop()


@pytest.fixture(scope="module")
def pool(bucket, tmp_path_factory):
    with cluster(hidden=(private := tmp_path_factory.mktemp("driver"))) as started:
        started.private = private
        started.timer = started.add("timer", gpus=1, small=1).ready()
        yield started


@pytest.fixture
def driver(pool, request, monkeypatch):
    """The working folder, with the database, the cache and the plug-ins. No node sees it."""
    (folder := pool.private / request.node.name).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("NAS_CACHE", str(folder / "cache"))
    monkeypatch.setenv("RAY_AUTH_TOKEN", pool.token)
    for name, text in {"plugin.py": PLUGIN, "helper.py": HELPER, "table.txt": "10"}.items():
        (folder / name).write_text(text)
    return folder


def write_spec(pool, depths, run, **keys):
    space = {"kind": "list", "shapes": [uniform(depth).to_dict() for depth in depths]}
    spec = {"name": "far", "plugins": ["plugin.py"], "space": space, "run": {"ray": pool.address, **run}}
    Path("spec.json").write_text(json.dumps(spec | keys))


def details(search, metric):
    trials = sorted(search.trials(), key=lambda trial: trial.shape.depth)
    found = (row for trial in trials for row in search.measurements(trial.id))
    return [row["details"] for row in found if row["metric"] == metric]


def test_trials_share_gpus_of_one_kind_while_nodes_die_and_join(pool, driver, bucket, tmp_path):
    first = pool.add("first", cpus=2, gpus=1, big=1).ready()
    settings = {"gpus_per_trial": 0.5, "node": "big", "checkpoints": "s3://runs/team"}
    write_spec(
        pool,
        [1, 2, 3],
        settings,
        objectives=["training", "timing"],
        objective={"training": {"board": str(tmp_path)}},
        serving={"node": "small", "device": "cpu"},
    )
    with subprocess.Popen([NAS, "search", "spec.json"], stderr=subprocess.PIPE, text=True) as process:
        try:
            until(
                lambda: (
                    process.poll() is not None
                    or (
                        any(
                            uniform(3).id in file.key and "saved" in file.key for file in bucket.objects.all()
                        )
                        and nas.load("far").summary()["counts"]["complete"] == 2
                    )
                ),
                seconds=300,
            )
            first.kill()
            second = pool.add("second", cpus=2, gpus=1, big=1)
            errors = process.communicate(timeout=300)[1]
        finally:
            process.kill()
    second.kill()
    assert process.returncode == 0 and "its worker died; trying again" in errors, errors

    search = audit(str(driver / "nas.db"), "far", 3)
    runs, timings = details(search, "training"), details(search, "timing")
    assert [(facts["node"], facts["resumed"]) for facts in runs] == [
        *[("first", None)] * 2,
        ("second", "first"),
    ]
    assert [timing["node"] for timing in timings] == ["timer"] * 3
    assert {facts["gpu"] for facts in runs + timings} == {"0"}
    assert not any(
        a["start"] < b["end"] and b["start"] < a["end"] for a, b in itertools.combinations(timings, 2)
    )
    assert Path(runs[0]["file"]).is_relative_to(first.cache)

    kept = {file.key.split("/")[2] for file in bucket.objects.all() if file.size}
    assert kept == {uniform(1).id, uniform(3).id}  # the front's
    nas.delete("far")
    assert not [file for file in bucket.objects.all() if file.size]


def test_the_trainer_gets_its_tokens_once_and_shares_a_folder(pool, driver, tmp_path):
    (driver / "corpus.txt").write_text(prose(400_000))
    write_spec(
        pool,
        [1, 2],
        {"gpus_per_trial": 0, "checkpoints": str(tmp_path / "shared"), "node": "small"},
        objectives=["loss", "latency"],
        track=["whereabouts"],
        data={"path": "corpus.txt"},
        proxy={"tokens": "8k", "seeds": 1},
        serving={"device": "cpu", "node": "small", "context": 32},
    )
    result = run("search", "spec.json")
    assert result.returncode == 0, result.stderr
    search = audit(str(driver / "nas.db"), "far", 2)
    ((corpus, _),) = {(facts["corpus"], facts["inode"]) for facts in details(search, "whereabouts")}
    assert Path(corpus).is_relative_to(pool.timer.cache)
    assert cli("export", "far", "--weights", "--to", "model").exit_code == 0
    assert (driver / "model/model.safetensors").is_file()


def test_a_runtime_in_a_file_reaches_a_node_with_its_neighbour(pool, driver):
    (driver / "neighbour.py").write_text(Path(numpy_runtime.__file__).read_text())
    (driver / "plugin.py").write_text("import neighbour\n\nclass Mine(neighbour.NumPy): ...\n")
    serving = {"runtime": "mine", "device": "cpu", "node": "small", "context": 16}
    write_spec(pool, [1, 4], {}, objectives=["latency", "kv_cache"], serving=serving)
    result = run("search", "spec.json")
    assert result.returncode == 0, result.stderr
    assert [timing["layers"] for timing in details(nas.load("far"), "latency")][-1] == 4


def refusal(pool, **run):
    write_spec(pool, [1], run, objectives=["training"])
    result = cli("search", "spec.json")
    assert result.exit_code == 2 and not nas.searches(), result.stderr
    return " ".join(result.stderr.split())


def test_a_request_that_no_node_can_meet_is_refused(pool, driver):
    message = refusal(pool, gpus_per_trial=8)
    assert "needs 1 CPU + 8 GPU on one node" in message and "1 CPU + 1 GPU + 1 small" in message


def test_a_wrong_token_is_refused_and_never_shown(pool, driver, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", wrong := os.urandom(32).hex())
    message = refusal(pool)
    assert "token is missing or wrong" in message and wrong not in message and pool.token not in message


def test_addresses_that_lead_to_no_cluster_are_refused(pool, driver):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "no Ray cluster answers" in refusal(pool, ray=f"127.0.0.1:{unused.getsockname()[1]}")
    stranger = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    assert "not a Ray head's GCS port" in refusal(pool, ray=stranger)
    assert "Ray Client cannot run Tune" in refusal(pool, ray="ray://127.0.0.1:10001")
    assert "s3://BUCKET/PREFIX" in refusal(pool, checkpoints="gs://runs")
