"""Hugging Face names, through the real client and a hub on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from configs import random_config
from huggingface_hub import constants

import nas
from nas.shape import from_hf_config, import_shape

CONFIG = random_config("gemma3_text", 0)
ERRORS = {"gated": (401, "GatedRepo"), "missing": (404, "RepoNotFound"), "adapter": (404, "EntryNotFound")}


@pytest.fixture
def asked(here, monkeypatch):
    """The paths that were requested."""
    paths = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            paths.append(self.path)
            status, code = ERRORS.get(self.path.split("/")[1], (200, ""))
            body = json.dumps(CONFIG).encode()
            self.send_response(status)
            headers = {
                "X-Error-Code": code,
                "X-Repo-Commit": "a" * 40,
                "ETag": '"b"',
                "Content-Length": len(body),
            }
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(here / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield paths
        server.shutdown()


def test_only_the_config_is_fetched_and_it_then_serves_offline(asked, monkeypatch):
    assert import_shape("owner/model").config == CONFIG
    assert {path for path in asked if "owner" in path} == {"/owner/model/resolve/main/config.json"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert nas.load_shape("owner/model") == from_hf_config(CONFIG)
    with pytest.raises(nas.BadInput, match=r"offline.*Or name the preset qwen3-0\.6b$"):
        nas.load_shape("Qwen/Qwen3-0.6B-Base")
    with pytest.raises(nas.BadInput, match="Or name a copy"):
        nas.load_shape("microsoft/Phi-4-mini-instruct")


@pytest.mark.parametrize(
    ("owner", "cause"),
    [("gated", "gated.*HF_TOKEN"), ("missing", "no such model"), ("adapter", "has no config")],
)
def test_a_refusal_says_why(asked, owner, cause):
    with pytest.raises(nas.BadInput, match=f"^{owner}/model is no file or folder.*{cause}"):
        nas.load_shape(f"{owner}/model")


def test_a_folder_wins_and_what_is_no_name_is_not_sent(asked):
    Path("owner/model").mkdir(parents=True)
    Path("owner/model/config.json").write_text('{"model_type": "gpt2"}')
    assert nas.load_shape("owner/model") == nas.load_shape("gpt2")
    for source in (
        "gpt3",
        "./owner/other",
        "a/b/c",
        "owner/config.json",
        "owner/my model",
        Path("owner/other"),
    ):
        with pytest.raises(nas.BadInput):
            nas.load_shape(source)
    assert not asked


def test_a_name_works_as_a_baseline_in_a_list_and_in_advice(asked, inline):
    spec = {"objectives": ["params"], "run": {"trials": 2}}
    assert nas.search(spec, baseline="owner/model", progress=False).trial(1).shape == from_hf_config(CONFIG)
    listed = nas.search(spec | {"space": {"kind": "list", "shapes": ["owner/model"]}}, progress=False)
    assert listed.trial(1).name == "owner/model"
    assert 'baseline = "owner/model"' in nas.advise("100M", baseline="owner/model", runtime="eager").spec
