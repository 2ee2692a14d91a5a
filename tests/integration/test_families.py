"""Searches that start from a current model, through to their exports."""

import json
from pathlib import Path

import pytest
from configs import random_config
from databases import execute

import nas
from nas.engine.plan.plan import make_plan
from nas.plugins import draw_shapes
from nas.shape import PRESETS, from_hf_config
from nas.spec import load_spec

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("inline")

SIZES = {"vocab_size": 256, "hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 4}
GEMMA = random_config("gemma3_text", 0) | SIZES | {"num_key_value_heads": 2, "intermediate_size": 128}
GEMMA |= {
    "head_dim": 8,
    "final_logit_softcapping": 9.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
DEEPSEEK = (
    random_config("deepseek_v3", 0) | SIZES | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.7}
)
DEEPSEEK |= {"num_key_value_heads": 4, "moe_intermediate_size": 32}
EXACT = {"objectives": ["params", "kv_cache"], "run": {"trials": 4}}


def search(spec, config=None, **options):
    if config is not None:
        Path("config.json").write_text(json.dumps(config))
    return nas.search(spec, baseline=config and "config.json", progress=False, **options)


def exported(found, trial, **options):
    folder = found.export(f"model-{trial}-{len(options)}", trial, **options).folder
    return json.loads(
        (folder / "config.json").read_text()
    ), transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_the_export_keeps_the_text_models_family_and_settings(database):
    outer = {
        "model_type": "gemma3",
        "text_config": GEMMA | {"limit": [0, float("inf")]},
        "eos_token_id": [1, 106],
    }
    found = search(EXACT, outer)
    Path("config.json").unlink()  # the database holds all that the export needs
    assert "only its text model is counted" in " ".join(found.front().warnings)
    assert len({trial.shape.depth for trial in found.trials()}) > 1
    for trial in found.trials():
        config, model = exported(found, trial.id)
        assert trial.stock and type(model).__name__ == "Gemma3ForCausalLM"
        assert model.num_parameters() == trial.metrics["params"].value
        assert (config["final_logit_softcapping"], config["eos_token_id"]) == (9.0, [1, 106])
        assert model.config.rope_parameters["full_attention"]["factor"] == 8.0
    assert '"final_logit_softcapping"' in found.report("report.html").read_text().replace("&quot;", '"')


@pytest.mark.parametrize("config", [GEMMA, DEEPSEEK], ids=["gemma", "deepseek"])
def test_proxies_train_and_shapes_are_timed(config):
    spec = {
        "budget": {"tolerance": "10%"},
        "proxy": {"tokens": 16_384, "rungs": 1, "seeds": 1},
        "serving": {"context": 16},
        "objective": {"latency": {"seconds": 0.01}},
        "run": {"trials": 2},
    }
    found = search(spec, config)
    for trial in found.trials():
        assert (
            trial.state == "complete"
            and trial.metrics["loss"].value < 4
            and trial.metrics["latency"].value > 0
        )
        assert trial.metrics["kv_cache"].value == nas.model.KVCache(trial.shape, 1, 16).nbytes
    done = found.export("proxy", 1, weights=True)
    assert done.weights == "trained" and "This is the proxy" in (done.folder / "README.md").read_text()


def test_a_search_that_began_without_the_baselines_parts_goes_on_without_them(database, monkeypatch):
    mistral = {"model_type": "mistral", **SIZES, "num_key_value_heads": 2, "intermediate_size": 128}
    mistral |= {"sliding_window": 8, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    make_space = nas.engine.plan.plan.make_space
    with monkeypatch.context() as earlier:
        earlier.setattr(
            "nas.engine.plan.plan.make_space", lambda *arguments: make_space(*arguments[:-1], False)
        )
        search(EXACT, mistral, name="old")
    ((stored,),) = execute(database, "SELECT inputs FROM nas_searches")
    inputs = json.loads(stored) if isinstance(stored, str) else stored
    released = {key: value for key, value in inputs.items() if key not in ("keeps_parts", "configs", "notes")}
    execute(database, f"UPDATE nas_searches SET inputs = '{json.dumps(released)}'")
    old, new = nas.resume("old", trials=7, progress=False), search(EXACT, mistral, name="new")
    assert [trial.shape.layers[0].window for trial in old.trials()] == [8, *[None] * 6]
    assert {trial.shape.layers[0].window for trial in new.trials()} == {8}
    assert [
        "rope_scaling" in exported(old, 1)[0],
        "rope_scaling" in exported(new, 1, config_only=False)[0],
    ] == [False, True]


def test_a_list_keeps_its_order_and_names_and_each_configs_settings():
    Path("models").mkdir()
    Path("models/gemma.json").write_text(json.dumps(GEMMA))
    names = ["qwen3-next-80b", "gemma.json", "gpt-oss-20b", "mine", "llama-3.2-1b", "inline", "gpt2"]
    entries = [
        *names[:3],
        {"name": "mine", "shape": "phi-4"},
        names[4],
        DEEPSEEK | {"name": "inline"},
        "gpt2",
    ]
    Path("models/list.json").write_text(json.dumps(entries))
    serving = {"hardware": "b200", "devices": 2, "context": 512}
    spec = {"objectives": ["latency", "kv_cache"], "serving": serving}
    found = search(spec | {"space": {"kind": "list", "shapes": "models/list.json"}})
    trials = sorted(found.trials(), key=lambda trial: trial.id)
    assert [trial.name for trial in trials] == names and {trial.state for trial in trials} == {"complete"}
    assert (trials[3].shape, trials[5].shape) == (PRESETS["phi-4"], from_hf_config(DEEPSEEK))
    assert exported(found, 2)[0]["final_logit_softcapping"] == 9.0
    assert exported(found, 6)[0]["routed_scaling_factor"] == 1.7


def test_a_hybrid_is_compared_by_counts_and_a_repeated_shape_is_noted():
    shapes = ["qwen3-0.6b", "lfm2.5-350m", {"name": "again", "shape": "qwen3-0.6b"}]
    front = search(EXACT | {"space": {"kind": "list", "shapes": shapes}}).front()
    assert [trial.name for trial in front] == ["lfm2.5-350m"]
    assert "shape 3 (again): It has the sizes of shape 1 (qwen3-0.6b)" in " ".join(front.warnings)
    with pytest.raises(nas.BadInput, match="it is a hybrid"):
        search({"objectives": ["latency"], "space": {"kind": "list", "shapes": shapes}})


def test_a_hybrid_is_not_trained_or_advised_on():
    with pytest.raises(nas.BadInput, match=r"shape 2 \(lfm2.5-350m\): it is a hybrid"):
        search({"space": {"kind": "list", "shapes": ["gpt2", "lfm2.5-350m"]}})
    with pytest.raises(nas.BadInput, match="baseline: it is a hybrid"):
        nas.advise(baseline="lfm2.5-350m")


@pytest.mark.parametrize("name", ["gemma-3-1b", "gpt-oss-20b", "deepseek-v2-lite", "pythia-160m"])
def test_advice_stays_in_the_family_and_its_spec_plans(name):
    advice = nas.advise(baseline=name, context=2048)
    assert len(advice.front) > 3 and {row.shape.stock_type for row in advice.front} == {
        PRESETS[name].model_type
    }
    Path("spec.toml").write_text(advice.spec.replace('plan = "auto"', 'plan = "none"'))
    space = make_plan(load_spec(Path("spec.toml")), Path()).space
    drawn = draw_shapes(space.plugin.open(), space.budget, 5)
    assert [draw.shape.stock_type for draw in drawn] == [PRESETS[name].model_type] * 5


def test_advice_by_active_parameters_is_centred_on_the_baselines_depth():
    depths = [
        row.shape.depth for row in nas.advise(baseline="qwen3-30b-a3b", count="active", tokens="30T").front
    ]
    assert min(depths) >= 48 // 3


def test_a_released_timings_file_is_read_in_the_space_that_it_was_drawn_from(monkeypatch):
    qwen = {"model_type": "qwen3", **SIZES, "num_key_value_heads": 2, "intermediate_size": 128, "head_dim": 8}
    Path("config.json").write_text(json.dumps(qwen))
    spec = {"baseline": "config.json", "objectives": ["latency"], "objective": {"latency": {"seconds": 0.01}}}
    spec["serving"] = {"context": 16, "timings": "timed.json"}
    with monkeypatch.context() as earlier:
        earlier.setattr("nas.engine.plan.plan.drawn_with_parts", lambda *_: False)
        nas.time_shapes(spec, to="timed.json", shapes=2, progress=False)
    file = json.loads(Path("timed.json").read_text())
    del file["keeps_parts"]
    Path("timed.json").write_text(json.dumps(file))
    assert [trial.state for trial in search(spec).trials()] == ["complete"] * 3


def test_a_gap_from_scaled_windows_is_not_called_wrong():
    spec = {"objectives": ["loss_gap", "kv_cache"], "budget": {"tokens": "1B"}, "run": {"trials": 2}}
    spec |= {"proxy": {"tokens": 8192, "seeds": 1}, "serving": {"context": 16}}
    assert not any("wrong" in warning for warning in search(spec, GEMMA).front().warnings)
