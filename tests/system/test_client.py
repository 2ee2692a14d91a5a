"""Running searches: one suite, on a database and on a service."""

import json
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file
from searching import cli, cli_json, run
from serving import GATE, gated, service, until

import nas

QUICK = {"objectives": ["flops", "kv_cache"], "run": {"trials": 3, "sampler": "random"}}
BROKEN = """
@nas.objective()
def broken(candidate):
    raise RuntimeError("no luck")
"""


@pytest.fixture(scope="module", params=["db", "server"])
def folder(request, tmp_path_factory):
    """The working folder, which is also the service's data folder."""
    folder = tmp_path_factory.mktemp("client")
    (folder / "gate.py").write_text(GATE)
    (folder / "broken.py").write_text("import nas\n" + BROKEN)
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.chdir(folder)
        if request.param == "server":
            patch.setenv("NAS_TOKEN", "a token for the tests")
            flags = [
                "--data-dir",
                folder,
                "--plugin",
                "gate.py",
                "--plugin",
                "broken.py",
                "--db",
                "served.db",
            ]
            patch.setenv("NAS_SERVER", stack.enter_context(service(folder, *flags)).url)
        yield folder


@pytest.fixture(autouse=True)
def gate_opens(folder):
    """So that a test that fails leaves no job in the way of the next."""
    yield
    (folder / "gate").write_text("99")


def written(folder, spec):
    (folder / "spec.json").write_text(json.dumps(spec))
    return "spec.json"


def test_a_search_is_run_returned_extended_measured_again_and_deleted(folder):
    spec = written(folder, QUICK | {"name": "quick"})
    front = cli_json("search", spec)
    revision = nas.load("quick").summary()["revision"]
    assert front["trials"] and cli_json("search", spec) == cli_json("wait", "quick") == front
    assert cli_json("resume", "quick") == front and nas.load("quick").summary()["revision"] == revision

    other = cli("search", spec, "--trials", 4)
    assert other.exit_code == 2 and "nas resume quick --trials 4" in other.stderr
    assert len(nas.resume("quick", trials=4, progress=False).trials()) == 4
    measured = cli_json("evaluate", "quick", "--objective", "kv_io@wide", "--serving", "batch=4")
    assert measured["trials"][0]["metrics"]["kv_io@wide"]["conditions"]["batch"] == 4
    assert cli("evaluate", "quick", "--objective", "flop").exit_code == 2
    assert cli("check", "quick").exit_code == cli("wait", "quick").exit_code == 0
    assert cli_json("shape", "quick:2")["shape"] == nas.load("quick").trial(2).shape.to_dict()
    assert cli("delete", "quick").exit_code == 0 and cli("show", "quick").exit_code == 2


def test_a_search_whose_plug_in_has_changed_is_not_passed_off_as_current(folder):
    spec = written(folder, gated(folder, "stale", trial=99, trials=2))
    assert cli("search", spec).exit_code == 0
    (folder / "gate.py").write_text(GATE.replace("return 1", "return 2"))
    for command in (["search", spec], ["resume", "stale", "--trials", 3]):
        result = cli(*command)
        assert result.exit_code == 2 and "its code has changed" in result.stderr


def test_a_detached_search_is_waited_for_cancelled_and_resumed(folder):
    spec = written(folder, gated(folder, "slow", trial=3))
    started = run("search", spec, "--detach")
    assert (started.returncode, started.stdout) == (0, "slow\n")
    search = nas.load("slow")
    until(lambda: search.summary()["counts"]["complete"] == 2 and search.summary()["progress"])
    assert cli_json("search", spec, "--detach")["state"] == "running"
    assert cli("wait", "slow", "--timeout", "0.1s").exit_code == cli("check", "slow").exit_code == 4
    assert cli("resume", "slow", "--trials", 9).exit_code == cli("delete", "slow").exit_code == 1

    assert cli_json("cancel", "slow")["state"] == "cancelled"
    waited = cli("wait", "slow")
    assert waited.exit_code == 1 and "cancelled" in waited.stderr
    (folder / "gate").write_text("99")
    assert nas.resume("slow", detach=True).wait(progress=False).summary()["counts"]["complete"] == 6


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"budget": {"params": 300}}, "It can reach"),
        ({"objectives": ["los"]}, "did you mean 'loss'"),
        ({"data": {"path": "missing.txt"}}, "missing.txt"),
        ({"objective": {"x": {"use": "flops", "hf_token": "hf_abc"}}}, "pass_env"),
    ],
)
def test_bad_input_stores_nothing(folder, spec, words):
    result = cli("search", written(folder, spec | {"name": "bad"}))
    assert result.exit_code == 2 and words in result.stderr and "hf_abc" not in result.stderr
    assert "bad" not in [search.name for search in nas.searches()]


def test_what_the_machine_lacks_is_bad_input_and_leaves_the_name_free(folder):
    spec = QUICK | {"name": "big", "objectives": ["latency"], "serving": {"threads": 1000}}
    result = cli("search", written(folder, spec))
    assert result.exit_code == 2 and "needs 1000 CPU" in result.stderr
    assert nas.search(QUICK | {"name": "big"}, progress=False).state == "finished"


def test_a_search_that_fails_says_why(folder):
    result = cli(
        "search", written(folder, QUICK | {"name": "doomed", "plugins": ["broken.py"], "track": ["broken"]})
    )
    assert result.exit_code == 1 and "no luck" in result.stderr
    assert (cli("wait", "doomed").exit_code, cli("check", "doomed").exit_code) == (1, 4)


def test_a_scripts_own_objective_cannot_be_left_to_a_runner(folder, monkeypatch):
    monkeypatch.setattr("nas.plugins.registry._in_script", {})

    @nas.objective()
    def mine(candidate):
        return 1

    with pytest.raises(nas.BadInput, match="defined in this script"):
        nas.search({"name": "mine", "objectives": [mine]}, detach=True)
    assert "mine" not in [search.name for search in nas.searches()]


def test_a_dry_run(folder):
    assert cli_json("search", written(folder, QUICK), "--dry-run")["trials"] == 3


def test_a_trained_proxy_is_exported(folder):
    spec = {"objectives": ["loss"], "proxy": {"tokens": 4096, "seeds": 1}, "run": {"trials": 1}}
    search = nas.search(spec, progress=False)
    exported = search.export("model", weights=True)
    assert (exported.folder / "tokenizer.json").exists()
    assert load_file(exported.folder / "model.safetensors")["model.layers.0.mlp.down_proj.weight"].any()
