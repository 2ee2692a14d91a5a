"""The files in deploy/. Local processes stand in for Compose's containers, so Docker is not needed."""

import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
import yaml
from clusters import Node, free_port
from databases import execute
from serving import until
from shapes import uniform

from nas import Shape

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
MANIFESTS = [
    manifest
    for file in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for manifest in yaml.safe_load_all(file.read_text())
]
SECRET = re.compile("TOKEN|PASSWORD")

PLUGIN = """
import os
import nas


@nas.objective(expensive=True)
def shallowness(candidate):
    facts = {"container": os.environ["HOSTNAME"], "workdir": str(candidate.workdir)}
    return nas.Measurement(1 / candidate.shape.depth, details=facts)
"""


def instructions(keyword):
    """The Dockerfile's, without the keyword."""
    return re.findall(rf"^{keyword} (.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""), re.M)


def values(key, tree):
    """Those under this key, at any depth."""
    if isinstance(tree, dict):
        return [tree[key]] if key in tree else values(key, list(tree.values()))
    return [found for branch in tree for found in values(key, branch)] if isinstance(tree, list) else []


class Compose:
    """Hosts become loopback, ports free ones, and the containers' paths folders under `folder`."""

    def __init__(self, folder, variables, database, stack):
        self.folder, self._variables, self._database, self._stack = folder, variables, database, stack
        self.ports = {"5432": database.port} | {port: free_port() for port in ("6379", "6380", "8000")}
        self._nodes = {}

    def _interpolated(self, text):
        def value(found):
            assert found[1] in self._variables or found[2] == "-", f"{found[1]}: {found[3]}"
            return self._variables.get(found[1], found[3])

        return re.sub(r"\$\{(\w+):([-?])(.*?)\}", value, text)

    def _path(self, name, path):
        mounts = (self._interpolated(volume).split(":") for volume in SERVICES[name].get("volumes", ()))
        sources = {mount[1]: mount[0] for mount in mounts if len(mount) > 1}
        folder = self.folder / sources.get(path, name + path)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    def _local(self, name, text):
        text = re.sub(
            r"(?<![\w/])/(data|cache|checkpoints|home/nas)\b", lambda m: self._path(name, m[0]), text
        )
        text = re.sub(rf"\b({'|'.join(SERVICES)})(?=:\d)|0\.0\.0\.0|\$\$HOSTNAME", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: str(self.ports[port[0]]), text)
        return re.sub(r"(?<=/)nas$", self._database.database, text) if "://" in text else text

    def _environment(self, name):
        image = dict(word.split("=", 1) for line in instructions("ENV") for word in shlex.split(line))
        given = image | SERVICES[name]["environment"]
        return {
            **{key: self._local(name, self._interpolated(value)) for key, value in given.items()},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOSTNAME": name,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }

    def healthy(self, name):
        form, *argv = SERVICES[name]["healthcheck"]["test"]
        assert form == "CMD"
        argv = [self._local(name, word) for word in argv]
        return not subprocess.run(argv, env=self._environment(name), capture_output=True).returncode

    def up(self, name):
        if name == "postgres" or name in self._nodes:
            assert self.healthy(name)
            return
        for other in SERVICES[name].get("depends_on", ()):
            self.up(other)
        assert not self.healthy(name), f"{name} passes its health check before it has started"
        argv = [
            self._local(name, word) for word in shlex.split(self._interpolated(SERVICES[name]["command"]))
        ]
        if argv[0] == "ray":  # and, with one machine's ports and /tmp between them, the nodes must not clash
            argv[:1] = ["python", "-m", "nas.engine.ray.loopback"]
            argv += ["--node-ip-address=127.0.0.1", f"--temp-dir={self.folder}"]
            argv += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        env, log = self._environment(name), self.folder / f"{name}.log"
        Path(env["HOME"], "ray_bootstrap_config.yaml").write_text("{}\n")
        with log.open("w") as output:
            process = subprocess.Popen(argv, env=env, cwd=env["HOME"], stdout=output, stderr=output)
        self._nodes[name] = Node(process, env["NAS_CACHE"], log)
        self._stack.callback(self._nodes[name].kill)
        until(lambda: process.poll() is not None or self.healthy(name))
        assert process.poll() is None, log.read_text()


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_the_compose_file_takes_a_job_to_its_front(database, here):
    url, token = sa.make_url(database), secrets.token_hex(24)
    (here / "plugin.py").write_text(PLUGIN)
    variables = {
        "NAS_TOKEN": token,
        "RAY_AUTH_TOKEN": secrets.token_hex(24),
        "POSTGRES_PASSWORD": url.password,
        "NAS_DATA": str(here),
        "NAS_SERVE_OPTIONS": "--plugin=/data/plugin.py",
    }
    shapes = [uniform(1, 32, 32), uniform(2, 32, 32), uniform(2, 64, 64)]
    spec = {
        "name": "composed",
        "objectives": ["shallowness", "flops"],
        "space": {"kind": "list", "shapes": [shape.to_dict() for shape in shapes]},
        "run": {"repeats": 0},
    }
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        compose = Compose(Path(folder), variables, url, stack)
        for name in (name for name, service in SERVICES.items() if "profiles" not in service):
            compose.up(name)
        searches = f"http://127.0.0.1:{compose.ports['8000']}/api/v1/searches"
        http = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
        assert http.post(searches, json=spec).status_code == 401

        http.headers["Authorization"] = f"Bearer {token}"
        answer = http.post(searches, json=spec)
        assert answer.status_code == 201, answer.text

        def get(path=""):
            return http.get(f"{searches}/composed{path}").raise_for_status().json()

        until(lambda: not get()["active"], seconds=300)
        assert get()["counts"]["complete"] == 3, json.dumps(get(), indent=1)
        front = get("/front")["trials"]
        assert {Shape.from_dict(member["shape"]) for member in front} == set(shapes[:2])
        for trial in front:
            found = get(f"/trials/{trial['id']}/measurements")["measurements"]
            (facts,) = (row["details"] for row in found if row["metric"] == "shallowness")
            assert facts["container"] == "worker"
            assert Path(facts["workdir"]).is_relative_to(compose.folder / "checkpoints")
    assert execute(database, "SELECT name FROM nas_searches") == [("composed",)]


def test_no_secret_has_a_default():
    composed = [item for service in SERVICES.values() for item in service["environment"].items()]
    given = [value for key, value in composed if SECRET.search(key)]
    assert given and all(re.fullmatch(r"\$\{\w+:\?.+\}", value) for value in given)
    listed = [
        variable for env in values("env", MANIFESTS) for variable in env if SECRET.search(variable["name"])
    ]
    assert listed and all(variable.keys() == {"name", "valueFrom"} for variable in listed)
    assert not any(manifest["kind"] == "Secret" or "secretGenerator" in manifest for manifest in MANIFESTS)
    assert not SECRET.search(" ".join(instructions("ENV") + instructions("ARG")))
    assert not re.search(r"\w+://\w+:\S+@", json.dumps([SERVICES, MANIFESTS]))


def test_ray_asks_for_a_token_and_has_no_open_port():
    assert values("ports", SERVICES) == [["127.0.0.1:8000:8000"]] and not values("network_mode", SERVICES)
    assert instructions("EXPOSE") == ["8000"] and "RAY_AUTH_MODE=token" in instructions("ENV")[0]
    assert values("authOptions", MANIFESTS)[0]["mode"] == "token"
    assert not re.search("NodePort|LoadBalancer|hostPort|hostNetwork|enableIngress", json.dumps(MANIFESTS))
    policies = [manifest["spec"] for manifest in MANIFESTS if manifest["kind"] == "NetworkPolicy"]
    assert {"podSelector": {}, "policyTypes": ["Ingress"]} in policies
    rules = [rule for policy in policies for rule in policy.get("ingress", ())]
    assert [rule for rule in rules if "from" not in rule] == [{"ports": [{"port": 8000}]}]


def test_nothing_of_ours_runs_as_root():
    assert int(instructions("USER")[-1]) > 0  # Kubernetes can check only a number
    assert not values("user", SERVICES)
    pods = [template["spec"] for template in values("template", MANIFESTS)]
    assert pods and all(pod["securityContext"]["runAsNonRoot"] for pod in pods)


def test_the_image_keeps_ray_from_reporting():
    assert {"RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL=disabled", "HOME=/home/nas"} <= set(
        instructions("ENV")[0].split()
    )
    assert any("> /home/nas/ray_bootstrap_config.yaml" in line for line in instructions("RUN"))


def test_the_image_looks_where_gke_mounts_the_driver():
    variables = dict(word.split("=") for word in instructions("ENV")[0].split())
    assert variables["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64"
    assert variables["PATH"] == "$PATH:/usr/local/nvidia/bin"


def test_the_manifests_name_the_ray_that_the_image_has():
    (version,) = values("rayVersion", MANIFESTS)
    assert f"ray=={version}" in (ROOT / "constraints.txt").read_text().split()
