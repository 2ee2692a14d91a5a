"""What the service promises over HTTP: its forms, its guards, and what a spec may not do."""

import json

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from searching import InlinePool, cli, toy_spec
from serving import TOKEN, client_of, service
from shapes import uniform

import nas
from nas.data.tokenizer import byte_tokenizer_json

QUICK = {"objectives": ["flops", "kv_cache"], "run": {"trials": 3}}
FROM_THE_PRIOR = {"objectives": ["loss_gap"], "budget": {"tokens": "1B"}, "proxy": {"plan": "none"}}
COMMANDS = """
[objective.bench]
use = "command"
argv = ["{python}", "-c", "pass"]
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A service that runs no job, with one finished search, a data folder, and a file outside that."""
    folder = tmp_path_factory.mktemp("service")
    data = folder / "data"
    data.mkdir()
    (folder / "private.json").write_text(json.dumps(uniform().to_dict()))
    (data / "link.json").symlink_to(folder / "private.json")
    (data / "text.txt").write_text("".join(f"line {number} of some text\n" for number in range(20_000)))
    (data / "theirs.py").write_text("open('ran', 'w')")
    (folder / "commands.toml").write_text(COMMANDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        InlinePool(patch)
        nas.search(toy_spec(), progress=False)
    flags = [
        "--data-dir",
        data,
        "--plugin",
        "toy.py",
        "--commands",
        "commands.toml",
        "--allow-host",
        "nas.test",
    ]
    with service(folder, "--jobs", 0, *flags, env={"NAS_TOKEN": TOKEN}) as process:
        process.folder = folder
        yield process
    assert TOKEN not in process.log.read_text() and "Traceback" not in process.log.read_text()


@pytest.fixture
def http(served):
    with client_of(served.url) as client:
        yield client


def test_a_tokenizer_folder_starts_at_the_data_folder(served, http):
    (served.folder / "data" / "tok").mkdir()
    (served.folder / "data" / "tok" / "tokenizer.json").write_text(byte_tokenizer_json())
    for name in ("tok", "./tok", "tok/"):
        spec = QUICK | {"data": {"path": "text.txt", "tokenizer": name}}
        spec["space"] = {"kind": "aspect", "depth": 2, "ff_ratio": 3}  # a dry run counts the shapes
        spec["budget"] = {"tolerance": 0.5}
        assert http.post("/forecasts", json=spec).status_code == 200


def refusal(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    return response.json()["detail"]


def test_a_search_is_submitted_paged_and_cancelled(http):
    spec = QUICK | {"name": "a b", "track": ["bench", "slowness"], "data": {"path": "text.txt"}}
    first, again = (http.post("/searches", json=spec) for _ in range(2))
    assert (first.status_code, again.status_code) == (201, 200) and first.json() == again.json()
    assert (
        first.json()["state"] == "queued" and first.json()["spec"]["objective"]["bench"]["use"] == "command"
    )
    assert "taken by another spec" in refusal(http.post("/searches", json=spec | {"seed": 1}), 409)
    assert "no trials yet" in http.get("/searches/a b/front").json()["warnings"][0]
    assert "no trials yet" in refusal(http.get("/searches/a b/pick"), 404)
    assert http.get("/searches/a b/overview").json()["trials"]["trials"] == []
    assert http.post("/searches/a b/cancel").json()["state"] == "cancelled"
    assert http.post("/searches/a b/resume").json()["state"] == "queued"
    assert http.delete("/searches/a b").status_code == 204

    page = http.get("/searches/toy/trials", params={"limit": 5}).json()
    rest = http.get("/searches/toy/trials", params={"cursor": page["next"]}).json()
    assert [each["id"] for each in page["trials"] + rest["trials"]] == list(range(1, 9)) and rest[
        "next"
    ] is None
    assert http.get("/searches/toy/trials", params={"state": "failed"}).json()["trials"] == []


def test_a_repeated_key_gives_the_same_search(http):
    names = [
        http.post("/searches", json=QUICK, headers={"Idempotency-Key": key}).json()["name"] for key in "aab"
    ]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"plugins": ["theirs.py"]}, "only its operator's (toy.py)"),
        ({"objective": {"x": {"use": "command", "argv": ["true"]}}}, "only its operator's commands (bench)"),
        ({"objective": {"command": {"argv": ["true"]}}}, "only its operator's commands"),
        ({"objective": {"bench": {"argv": ["true"]}}}, "operator has set this up"),
        ({"data": {"path": ".."}}, "outside"),
        ({"data": {"path": "~"}}, "outside"),
        ({"data": {"path": "../*.json"}}, "outside"),
        ({"data": {"path": "l*.json"}}, "outside"),
        ({"data": {"path": "**/../private.json"}}, "only before its first wildcard"),
        ({"data": {"tokenizer": "../private.json"}}, "outside"),
        ({"baseline": "../private.json"}, "outside"),
        ({"baseline": "link.json"}, "outside"),
        ({"space": {"kind": "list", "shapes": "../private.json"}}, "outside"),
        ({"profile": {"far": {"timings": "../private.json"}}}, "outside"),
        ({"objective": {"flops": {"inputs": ["../private.json"]}}}, "outside"),
        ({"objective": {"compositional": {"train": "../private.json"}}}, "outside"),
        ({"objective": {"slowness": {"inputs": ["k"], "k": {"../private.json": 1}}}}, "outside"),
        ({"baseline": "a/" * 100_000}, "no text of over"),
        (
            {"data": {"tokenizer": "ids:16000000"}, "budget": {"params": "1B", "count": "non_embedding"}},
            "at most 10B",
        ),
        ({"run": {"ray": "127.0.0.1:1"}}, "the service decides"),
        ({"run": {"trials": 1001}}, "at most 1,000"),
        ({"budget": {"params": "11B"}}, "at most 10B"),
        ({"baseline": "llama-3.1-70b"}, "at most 10B"),
        ({"space": {"kind": "list", "shapes": [uniform(100, 8192, 8192).to_dict()]}}, "at most 10B"),
        ({"name": "a/b"}, "no slash"),
        ({"budgett": {}}, "did you mean 'budget'"),
        (FROM_THE_PRIOR | {"prior": {"searches": ["misspelt"]}}, "prior.searches"),
        ({"data": {"path": "s3://me:hunter2@bucket/text"}}, "password or a token"),
    ],
)
def test_a_spec_may_use_only_what_the_operator_installed(served, http, spec, words):
    for route in ("/searches", "/forecasts")[: 1 + (words != "at most 10B")]:
        detail = refusal(http.post(route, json=QUICK | {"name": "refused"} | spec), 422)
        assert words in detail and "hunter2" not in detail
    assert http.get("/searches/refused").status_code == 404 and not list(served.folder.rglob("ran"))


@pytest.mark.parametrize(
    "asked",
    [
        {"objectives": ["flops"], "plugins": ["theirs.py"]},
        {"objectives": ["command"], "options": {"argv": ["true"]}},
        {"objectives": ["bench"], "options": {"argv": ["true"]}},
        {"objectives": ["flops"], "options": {"use": "command", "argv": ["true"]}},
        {"objectives": ["compositional"], "options": {"train": "../private.json"}},
        {"objectives": ["flops"], "tables": {}},
    ],
)
def test_an_evaluation_may_not_either(http, asked):
    refusal(http.post("/searches/toy/evaluate", json=asked), 422)
    assert http.get("/searches/toy").json()["job"] is None


def test_conditions_and_the_gate_are_the_same_over_http(served, http):
    where = "slowness <= baseline + 1ms and kv_cache + kv_cache < 1.5 * baseline"
    local = nas.load("toy", db=served.folder / "nas.db")
    answer = http.get("/searches/toy/front", params={"where": where}).json()
    assert answer == json.loads(json.dumps(local.front(where).to_dict()))
    assert 0 < len(answer["trials"]) < len(local.front())
    assert "one unit" in refusal(http.get("/searches/toy/pick", params={"where": "slowness+kv_cache<1"}), 422)
    gate = {"against": "toy", "tolerance": "1%,quality=0%", "across_changes": True}
    assert http.get("/searches/toy/check", params=gate).json() == local.check(**gate).to_dict()


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ({"baseline": "../private.json"}, "baseline: "),
        ({"baseline": "some/hub-model"}, "baseline: "),
        ({"budget": "1B", "hardware": "../private.json"}, "hardware: "),
        ({"budget": "1B", "law": "../private.json"}, "law"),
        ({"budget": "1B", "batch": "many"}, "batch: "),
        ({"budget": "1B", "compute": "soon"}, "compute"),
    ],
)
def test_a_question_names_only_what_is_in_the_catalog(served, http, question, words):
    assert words in refusal(http.post("/advice", json=question), 422)
    refusal(client_of(served.url, "another").post("/advice", json=question), 401)


def test_the_token(served, http, monkeypatch):
    assert "wrong" in refusal(client_of(served.url, "another").get("/searches"), 401)
    assert httpx.get(f"{served.url}/healthz", trust_env=False).json() == {"status": "ok"}
    result = cli("list", "--server", served.url)
    assert result.exit_code == 2 and "NAS_TOKEN" in result.stderr


def test_metrics_and_the_log(served, http):
    def scrape():
        families = text_string_to_metric_families(http.get(f"{served.url}/metrics").text)
        return {(each.name, *each.labels.values()): each.value for one in families for each in one.samples}

    assert httpx.get(f"{served.url}/metrics", trust_env=False).status_code == 401
    before = scrape()
    assert http.post("/searches", json=QUICK | {"name": 'watched "one"'}).status_code == 201
    after = scrape()
    for key in (("nas_searches", "queued"), ("nas_jobs", "waiting")):
        assert after[key] == before[key] + 1
    assert after["nas_database_up",] == 1 and after["nas_search_measurements", 'watched "one"'] == 0
    assert after["nas_http_request_seconds_count", "POST", "/api/v1/searches", "201"] >= 1
    entries = [json.loads(line) for line in served.log.read_text().splitlines()]
    assert all({"time", "level", "message"} <= each.keys() for each in entries)
    assert any(each.get("path") == "/api/v1/searches" and each["status"] == 201 for each in entries)


def test_other_origins_and_host_names(served, http):
    for headers in (
        {"Origin": "http://elsewhere.test"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        refusal(http.post("/searches/toy/cancel", headers=headers), 403)
    assert "--allow-host" in refusal(http.get("/searches", headers={"Host": "elsewhere.test"}), 421)
    assert http.get("/searches", headers={"Host": "NAS.test:80", "Origin": "http://nas.test:80"}).is_success
    refusal(http.post("/searches", content="{}", headers={"Content-Type": "text/plain"}), 415)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b" " * 2**20 + b"{}", 413),
        (iter([b" " * 2**19] * 3), 413),
        (b"[" * 100_000, 400),
        (b'{"seed": NaN}', 400),
        (b'{"seed": 1e999}', 400),
        (b'{"name": "\\ud800"}', 400),
        (b'{"seed": 1, "seed": 2}', 400),
        (b"\xff", 400),
        (b"[]", 422),
    ],
    ids=range(9),
)
def test_bodies_past_the_limits(http, body, status):
    refusal(http.post("/searches", content=body, headers={"Content-Type": "application/json"}), status)


def test_another_address_needs_a_token(here):
    result = cli("serve", "--host", "0.0.0.0", "--port", 0)
    assert result.exit_code == 2 and "NAS_TOKEN" in result.stderr and not list(here.iterdir())
