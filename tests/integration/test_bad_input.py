"""Bad input gets status 2 and a short message, before anything is stored."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from corpora import prose, save
from searching import cli

import nas
from nas.spec import load_spec

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[budget]\nparms = 1", ["budget", "parms", "did you mean 'params'"]),
        ("\n", ["spec.toml is empty"]),
        ("```toml\nseed = 1\n```", ["line 1", "Markdown fence"]),
        ("[space]\nratio = [0.5, 1.01]", ["space.ratio"]),
        ("[space]\ndepth = [1, 1025]", ["space.depth", "1,024"]),
        ('[serving]\ntimings = "gone.json"', ["gone.json", "does not exist"]),
        ("trials = 3", ["did you mean 'run.trials'"]),
        ("[space]\ndepht = 3", ["did you mean 'space.depth'"]),
        ("[profile.x]\nthread = 3", ["profile.x", "did you mean 'threads'"]),
        ('[space]\nkind = "aspekt"', ["did you mean 'aspect'"]),
        ('[space]\nschedule = "hourgass"', ["space.schedule", "'hourglass'"]),
        ("[space]\ndepth = [8, 2]", ["space.depth", "lower first"]),
        ("[space]\ndepth = [1, 2, 3]", ["space.depth", "choices"]),
        ("[space]\ndepth = 0", ["space.depth", "above zero"]),
        ("[space]\ndepth = 2000", ["space.depth", "1,024"]),
        ("[space]\ndepth = 2.5", ["space.depth", "whole"]),
        ("[space]\nhead_dim = 7", ["even"]),
        ("[space]\nheads = 2\nhead_dim = 8", ["both set"]),
        ('[space]\nkind = "list"', ["space.shapes"]),
        ('[space]\nkind = "list"\nshapes = "gone.json"', ["gone.json", "does not exist"]),
        ('[space]\nstock_only = true\nschedule = "diamond"', ["stock_only"]),
        ("[budget]\nparams = 500", ["budget.params", "can reach"]),
        ("[budget]\nparams = 125M", ["line 2", 'params = "125M"']),
        ('[budget]\nparams = "-5k"', ["budget.params", "greater than 0"]),
        ("[budget]\ntolerance = 3", ["budget.tolerance", "3%"]),
        ('[budget]\nparams = "400B"', ["budget.params", "takes", "has"]),
        ('[data]\npath = "gone"', ["data", "gone"]),
        ('[data]\npath = "spec.toml"', ["data", "spec.toml"]),
        ('objectives = ["los"]', ["objectives", "did you mean 'loss'"]),
        ("objectives = []", ["objectives", "at least 1"]),
        ('objectives = ["loss.perplexit"]', ["did you mean 'loss.perplexity'"]),
        ('track = ["latency@laptop"]', ["[profile.laptop]"]),
        ('limits = ["latency <= 3MiB"]', ["limits", "converted to ms"]),
        ('limits = ["kv_cache < 1KiB"]\n[space]\nkind = "aspect"', ["limits", "nearest miss", "KiB"]),
        ('baseline = "gpt-2"', ["baseline", "gpt2"]),
        ('plugins = ["gone.py"]', ["gone.py"]),
        ("[objective.latency]\nsecond = 1", ["did you mean 'seconds'"]),
        (
            'objectives = ["x"]\n[objective.x]\nuse = "command"\nargv = ["./gone.sh"]',
            ["gone.sh", "not found"],
        ),
        ('[model]\nfamily = "gpt2"\n[serving]\ncontext = 2048', ["serving.context", "positions"]),
        ("[run]\ncpus_per_trial = 4096", ["4096 CPU"]),
        ('[run]\ntime = "soon"', ["run.time", "8h"]),
        ('name = "a/b"', ["name", "slash"]),
        pytest.param('[serving]\ndevice = "cuda"', ["serving.device", "GPU"], marks=no_gpu),
        pytest.param("[run]\ngpus_per_trial = 0.5", ["run.gpus_per_trial", "no GPU"], marks=no_gpu),
    ],
)
def test_a_bad_spec(inline, here, text, words):
    (here / "spec.toml").write_text(text)
    result = cli("search", "spec.toml")
    assert result.exit_code == 2, result.output
    message = result.stderr[result.stderr.index("error:") :]
    assert all(word in message for word in words), message
    assert len(message) < 500 and not result.stdout
    assert [path.name for path in here.iterdir()] == ["spec.toml"]


def test_the_budget_that_is_called_reachable_is(inline):
    with pytest.raises(nas.BadInput, match="can reach") as error:
        nas.dry_run({"objectives": ["kv_cache"]}, budget=500)
    reachable = str(error.value).split("can reach ")[1].split(":")[0]
    assert nas.dry_run({"objectives": ["kv_cache"]}, budget=reachable)["space"]["shapes"] > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_every_format_gives_the_same_spec(here, encoding):
    data = {"name": "café", "budget": {"params": "1.25e8"}, "space": {"depth": [2, 6]}}
    texts = {
        "a.toml": 'name = "café"\n[budget]\nparams = 125_000_000\n[space]\ndepth = [2, 6]\n',
        "a.YAML": yaml.safe_dump(data, allow_unicode=True).replace("1.25e8", "125,000,000"),
        "a.json": json.dumps(data, ensure_ascii=False),
    }
    for name, text in texts.items():
        (here / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert load_spec(here / name) == nas.Spec.model_validate(data)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed: 1\nseed: 2", "line 2.*twice"),
        ("- a", "table of keys"),
        ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("run:\n  time: 1:30", "run.time"),
        ("a: &0 [1, 1]\n" + "".join(f"k{n}: &{n + 1} [*{n}, *{n}]\n" for n in range(40)), "at most"),
    ],
)
def test_yaml_is_not_guessed_at(here, text, cause):
    (here / "spec.yaml").write_text(text)
    with pytest.raises(nas.BadInput, match=cause):
        load_spec(here / "spec.yaml")


@pytest.mark.parametrize("command", ["show", "front", "pick", "trials", "resume", "delete"])
def test_a_query_makes_no_database(here, command):
    result = cli(command, "absent")
    assert result.exit_code == 2 and "absent" in result.stderr
    assert cli("list").exit_code == 0 and not list(here.iterdir())


@pytest.mark.parametrize("kind", ["aspect", "ff_trade"])
@pytest.mark.parametrize(("knob", "value"), [("width", 48), ("depth", 3), ("multiple", 2)])
def test_a_fixed_knob_means_the_same_however_its_number_is_written(inline, kind, knob, value):
    def forecast(written):
        return nas.dry_run({"space": {"kind": kind, knob: written}, "objectives": ["kv_cache"]})

    assert forecast(str(value)) == forecast(float(value)) == forecast(value)
    with pytest.raises(nas.BadInput, match=f"space.{knob}: 'wide' is not a number"):
        forecast("wide")


def test_the_encoding_of_the_corpus_is_a_key_that_is_stored_only_if_set(inline):
    save(Path("text.txt"), prose(50_000).encode("cp1252"))
    with pytest.raises(nas.BadInput, match=r"data: .*text\.txt, line 1: byte 0xE9 is not valid UTF-8"):
        nas.dry_run({"data": {"path": "text.txt", "encoding": "utf-8"}})
    assert "encoding" not in nas.Spec().to_dict()["data"]
