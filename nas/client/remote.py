"""The backend of a service. The token, if it needs one, comes from NAS_TOKEN."""

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from nas import errors
from nas.client.portable import require_portable
from nas.engine.events import Notify, Progress
from nas.errors import BadInput, NasError, Unreachable
from nas.results.query import Query
from nas.results.types import Check, Trial, Trials
from nas.settings import PathLike
from nas.shape import Shape
from nas.spec import Spec
from nas.store.migrations.definitions import with_role_and_kind
from nas.store.records import TrialState

# Every request is safe to repeat, and is tried again after so many seconds.
RETRIES = (0.2, 0.8, 2.0)


class Remote:
    def __init__(self, server: str) -> None:
        try:
            url = httpx.URL(server)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or url.query or url.userinfo:
            raise BadInput("--server takes a URL like http://127.0.0.1:8000; a token goes in NAS_TOKEN")
        self._url, token = str(url).rstrip("/"), os.environ.get("NAS_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise BadInput("NAS_TOKEN may hold only printable ASCII characters")
        self.flags: Sequence[str] = [] if server == os.environ.get("NAS_SERVER") else ["--server", self._url]
        self._http = httpx.Client(
            base_url=f"{self._url}/api/v1",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(300, connect=10),
            trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy can reach our loopback
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def __str__(self) -> str:
        return self._url

    def searches(self, cursor: str | None, limit: int) -> dict[str, Any]:
        return dict(self._json("GET", "/searches", {"cursor": cursor, "limit": limit}))

    def summary(self, name: str) -> dict[str, Any]:
        summary = dict(self._json("GET", _at(name)))
        # An older service sends no roles or kinds.
        summary["metrics"] = {key: with_role_and_kind(metric) for key, metric in summary["metrics"].items()}
        return summary

    def trials(self, name: str, cursor: str | None, limit: int, states: Sequence[TrialState]) -> Trials:
        asked = {"cursor": cursor, "limit": limit, "state": list(states)}
        return Trials.from_dict(self._json("GET", _at(name, "trials"), asked))

    def trial(self, name: str, id: int) -> Trial:
        return Trial.from_dict(self._json("GET", _at(name, "trials", id)))

    def shape(self, name: str, id: int) -> Shape:
        return self.trial(name, id).shape

    def measurements(self, name: str, id: int) -> list[dict[str, Any]]:
        return list(self._json("GET", _at(name, "trials", id, "measurements"))["measurements"])

    def front(self, name: str, query: Query) -> Trials:
        return Trials.from_dict(self._json("GET", _at(name, "front"), _asked(query) | {"ranks": query.ranks}))

    def pick(self, name: str, query: Query) -> Trial:
        weights = ",".join(f"{name}={float(weight)!r}" for name, weight in (query.weights or {}).items())
        asked = _asked(query) | {"weights": weights or None, "knee": query.knee}
        return Trial.from_dict(self._json("GET", _at(name, "pick"), asked))

    def check(self, name: str, where: Sequence[str], against: str | None, tolerance: float) -> Check:
        found = self._json(
            "GET", _at(name, "check"), {"where": list(where), "against": against, "tolerance": tolerance}
        )
        return Check(found["search"], found["verdict"], found["findings"])

    def overview(self, name: str) -> dict[str, Any]:
        return dict(self._json("GET", _at(name, "overview")))

    def tokenizer(self, name: str) -> str | None:
        text: str | None = self._json("GET", _at(name, "tokenizer"))["tokenizer"]
        return text

    def weights(self, name: str, id: int, scratch: Path) -> Path:
        file = scratch / "proxy.safetensors"
        file.write_bytes(self._request("GET", _at(name, "trials", id, "weights")).content)
        return file

    def path(self, given: PathLike) -> str:
        return os.fspath(given)

    def forecast(self, spec: Spec, folder: Path, notify: Notify) -> dict[str, Any]:
        require_portable(spec)
        return dict(self._json("POST", "/forecasts", json=spec.to_dict()))

    def start(self, spec: Spec, folder: Path, fresh: bool, notify: Notify, detach: bool) -> tuple[str, bool]:
        require_portable(spec)
        key = {"Idempotency-Key": uuid.uuid4().hex}
        found = self._json("POST", "/searches", {"fresh": fresh}, json=spec.to_dict(), headers=key)
        notify(Progress("Starting", line=f"Search {found['name']!r}, on {self}"))
        return found["name"], found["active"] or found["state"] != "finished"

    def run(self, name: str, task: Mapping[str, Any], notify: Notify, detach: bool) -> bool:
        if "evaluate" in task:
            require_portable(Spec(track=task["evaluate"]["objectives"]))
        route = _at(name, "evaluate" if "evaluate" in task else "resume")
        self._request("POST", route, json=task.get("evaluate", task))
        return True

    def cancel(self, name: str) -> None:
        self._request("POST", _at(name, "cancel"))

    def delete(self, name: str) -> None:
        self._request("DELETE", _at(name))

    def _json(self, method: str, path: str, params: Mapping[str, Any] | None = None, **more: Any) -> Any:
        try:
            return self._request(method, path, params, **more).json()
        except NasError:
            raise
        except ValueError:
            raise NasError(f"{self} does not answer as an aspect-nas service does; check --server") from None

    def _request(
        self, method: str, path: str, params: Mapping[str, Any] | None = None, **more: Any
    ) -> httpx.Response:
        given = {key: value for key, value in (params or {}).items() if value is not None}
        for pause in (*RETRIES, None):
            try:
                response = self._http.request(method, path, params=given, **more)
            except (httpx.InvalidURL, UnicodeError) as failure:
                raise BadInput(f"cannot send this request: {failure}") from None
            except httpx.TransportError as failure:
                error: NasError = Unreachable(
                    f"cannot reach the service at {self}: {failure or type(failure).__name__}"
                )
            else:
                if response.is_success:
                    return response
                error = self._problem(response)
            if pause is None or not isinstance(error, Unreachable):
                break
            time.sleep(pause)
        raise error

    def _problem(self, response: httpx.Response) -> NasError:
        try:
            problem = response.json()
            kind = errors.KINDS.get(problem["type"].rpartition(":")[2], NasError)
            return kind(problem["detail"])
        except (ValueError, KeyError, TypeError, AttributeError):
            kind = Unreachable if response.status_code in (502, 503, 504) else NasError
            return kind(f"{self} answered {response.status_code} {response.reason_phrase}; check --server")


def _at(name: str, *parts: object) -> str:
    if not name.isprintable() or "/" in name or name in ("", ".", ".."):
        raise errors.NotFound(f"there is no search {name!r}")
    return "/".join(["/searches", quote(name, safe=""), *map(str, parts)])


def _asked(query: Query) -> dict[str, Any]:
    return {
        "where": list(query.where),
        "objectives": ",".join(query.objectives) or None,
        "with": list(query.joint),
    }
