"""The client of a service, against answers that today's service does not give."""

import json
from pathlib import Path

import httpx
import pytest

import nas

RELEASED = next(iter(json.loads((Path(__file__).parents[2] / "stored/0001.json").read_text()).values()))


def answering(monkeypatch, **body):
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: httpx.Response(200, **body))


def test_an_older_service_sends_no_roles_or_kinds(monkeypatch):
    answering(monkeypatch, json=RELEASED["summary"])
    metrics = nas.load("old", server="http://127.0.0.1:8000").summary()["metrics"]
    assert "kind" not in RELEASED["summary"]["metrics"]["loss"]
    assert [metrics[name]["kind"] for name in ("loss", "loss@step1", "loss@target")] == [
        "direct",
        "step",
        "derived",
    ]
    assert metrics["loss@step1"]["role"] == "quality"


@pytest.mark.parametrize("text", ["<html></html>", '{"status": "ok"}'])
def test_another_program_is_not_taken_for_a_service(monkeypatch, text):
    answering(monkeypatch, text=text)
    with pytest.raises(nas.NasError, match="does not answer as an aspect-nas service"):
        nas.load("any", server="http://127.0.0.1:8000")
