import pytest

import nas
from nas.spec import validate


def spec_with(options):
    return validate(nas.Spec, {"objective": {"mine": options}})


@pytest.mark.parametrize(
    "options",
    [
        {"env": {"HF_TOKEN": "hunter22"}},
        {"github_token": "hunter22"},
        {"settings": [{"password": 12345678}]},
        {"argv": ["train", "--token", "hunter22"]},
        {"argv": ["train", "--api-key=hunter22"]},
        {"argv": ["curl", "-H", "Authorization: Bearer hunter22"]},
        {"url": "postgresql://me:hunter22@host/db"},
        {"url": "https://host/x?a=1&token=hunter22"},
    ],
)
def test_a_credential_is_refused_and_not_repeated(options):
    with pytest.raises(nas.BadInput, match=r"objective\.mine\..* seems to hold a password") as refusal:
        spec_with(options)
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize(
    "options",
    [
        {"pass_env": ["HF_TOKEN", "WANDB_API_KEY"]},
        {"argv": ["train", "--use_auth_token", "--eos-token", "</s>", "--tokens=5", "--tokenizer", "gpt2"]},
        {"env": {"MASK_TOKEN": "[MASK]"}, "ms_per_token": 3, "max_tokens": 9, "use_token": True},
        {"url": "ssh://git@host/x"},
    ],
)
def test_what_only_sounds_like_one_is_kept(options):
    assert spec_with(options).objective["mine"].rest == options


def test_a_stored_spec_opens_even_if_it_would_be_refused_today(inline, monkeypatch):
    nas.search({"name": "old", "objectives": ["flops"], "run": {"trials": 2}}, progress=False)
    monkeypatch.setattr("nas.spec.schema.secret_in", lambda _: "name")
    with pytest.raises(nas.BadInput):
        nas.search({"name": "new"})
    assert nas.load("old").spec.name == "old" and nas.load("old").front()
