"""The backend of a service. The token, if it needs one, comes from NAS_TOKEN."""

import os
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from nas import errors, serialization
from nas.client.backend import Evaluation, Resumption, require_portable
from nas.engine.events import Notify, Progress
from nas.errors import BadInput, NasError, Unreachable
from nas.results import schemas
from nas.results.overview import Overview
from nas.results.query import Query
from nas.results.regression import Tolerances
from nas.results.types import Check, Trial, Trials
from nas.settings import PathLike
from nas.shape import Shape
from nas.spec import Spec
from nas.spec.schema import PriorSpec
from nas.store.migrations.definitions import with_role_and_kind
from nas.store.records import TrialState

T = TypeVar("T")

# The pauses before each retry, in seconds. Every request is safe to repeat.
RETRIES = (0.2, 0.8, 2.0)


class Remote:
    def __init__(self, server: str) -> None:
        try:
            url = httpx.URL(server)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or url.query or url.userinfo:
            raise BadInput("--server takes a URL like http://127.0.0.1:8000; a token goes in NAS_TOKEN")
        self._url, token = str(url).rstrip("/"), read_token()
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

    def searches(self, cursor: str | None, limit: int) -> schemas.Searches:
        return self._get(schemas.Searches, "/searches", cursor=cursor, limit=limit)

    def summary(self, name: str) -> schemas.Search:
        summary = self._get(schemas.Search, _route(name))
        # An older service sends no roles or kinds.
        summary["metrics"] = {key: with_role_and_kind(metric) for key, metric in summary["metrics"].items()}
        return summary

    def trials(self, name: str, cursor: str | None, limit: int, states: Sequence[TrialState]) -> Trials:
        return self._get(Trials, _route(name, "trials"), cursor=cursor, limit=limit, state=states)

    def trial(self, name: str, id: int) -> Trial:
        return self._get(Trial, _route(name, "trials", id))

    def shape(self, name: str, id: int) -> Shape:
        return self.trial(name, id).shape

    def measurements(self, name: str, id: int) -> list[dict[str, Any]]:
        return self._get(schemas.Measurements, _route(name, "trials", id, "measurements"))["measurements"]

    def front(self, name: str, query: Query) -> Trials:
        front = self._get(Trials, _route(name, "front"), **_params(query), ranks=query.ranks)
        return front if front.reason else replace(front, notes=front.warnings)  # an older service has none

    def pick(self, name: str, query: Query) -> Trial:
        weights = ",".join(f"{name}={float(weight)!r}" for name, weight in (query.weights or {}).items())
        return self._get(
            Trial, _route(name, "pick"), **_params(query), weights=weights or None, knee=query.knee
        )

    def check(
        self,
        name: str,
        where: Sequence[str],
        against: str | None,
        tolerances: Tolerances,
        across_changes: bool,
    ) -> Check:
        return self._get(
            Check,
            _route(name, "check"),
            where=where,
            against=against,
            tolerance=str(tolerances),
            across_changes=across_changes,
        )

    def overview(self, name: str) -> Overview:
        return self._get(Overview, _route(name, "overview"))

    def tokenizer(self, name: str) -> schemas.Tokenizer:
        return self._get(schemas.Tokenizer, _route(name, "tokenizer"))

    def base_config(self, name: str, id: int) -> schemas.BaseConfig:
        try:
            return self._get(schemas.BaseConfig, _route(name, "trials", id, "base-config"))
        except errors.NotFound:  # an older service has no such route
            return schemas.BaseConfig(config=None)

    def weights(self, name: str, id: int, scratch: Path) -> Path:
        file = scratch / "proxy.safetensors"
        file.write_bytes(self._request("GET", _route(name, "trials", id, "weights")).content)
        return file

    def path(self, given: PathLike) -> str:
        return os.fspath(given)

    def dry_run(self, spec: Spec, folder: Path, notify: Notify) -> dict[str, Any]:
        require_portable(spec)
        return self._parse(dict, self._request("POST", "/forecasts", json=_as_sent(spec)))

    def start(self, spec: Spec, folder: Path, fresh: bool, notify: Notify, detach: bool) -> tuple[str, bool]:
        require_portable(spec)
        key = {"Idempotency-Key": uuid.uuid4().hex}
        response = self._request("POST", "/searches", {"fresh": fresh}, json=_as_sent(spec), headers=key)
        found = self._parse(schemas.Search, response)
        notify(Progress("Starting", line=f"Search {found['name']!r}, on {self}"))
        return found["name"], found["active"] or found["state"] != "finished"

    def resume(self, name: str, request: Resumption, notify: Notify, detach: bool) -> bool:
        self._request("POST", _route(name, "resume"), json=dict(request))
        return True

    def evaluate(self, name: str, request: Evaluation, notify: Notify) -> bool:
        require_portable(Spec(track=tuple(request.objectives)))
        self._request("POST", _route(name, "evaluate"), json=dict(request))
        return True

    def cancel(self, name: str) -> None:
        self._request("POST", _route(name, "cancel"))

    def delete(self, name: str) -> None:
        self._request("DELETE", _route(name))

    def _get(self, cls: type[T], path: str, **params: Any) -> T:
        return self._parse(cls, self._request("GET", path, params))

    def _parse(self, cls: type[T], response: httpx.Response) -> T:
        try:
            return serialization.from_json(cls, response.content)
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


def read_token() -> str | None:
    token = os.environ.get("NAS_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise BadInput("NAS_TOKEN may hold only printable ASCII characters")
    return token or None


def _route(name: str, *parts: object) -> str:
    if not name.isprintable() or "/" in name or name in ("", ".", ".."):
        raise errors.NotFound(f"there is no search {name!r}")
    return "/".join(["/searches", quote(name, safe=""), *map(str, parts)])


def _params(query: Query) -> dict[str, Any]:
    return {
        "where": list(query.where),
        "objectives": ",".join(query.objectives) or None,
        "with": list(query.joint),
    }


def _as_sent(spec: Spec) -> dict[str, Any]:
    """Without newer keys where leaving them out means the same, so that an older service takes it too."""
    data = spec.to_dict()
    if spec.prior == PriorSpec():
        del data["prior"]
    if spec.proxy.plan == "default":
        data["proxy"] = spec.proxy.stated
    elif spec.proxy.plan == "manual":
        del data["proxy"]["plan"]
    return data
