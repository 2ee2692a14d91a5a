"""Prometheus metrics, and the log of requests."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nas.errors import NasError
from nas.store import SearchRecord, Store
from nas.store.records import SearchState, TrialState

_METHODS = ("GET", "HEAD", "POST", "DELETE")
_PAGE = 1_000

logger = logging.getLogger(__name__)


class SearchCollector(Collector):
    """Read from the database at each scrape, so the figures cover every job runner."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        searches: list[SearchRecord] = []
        up = True
        try:
            while page := self._store.page(searches[-1].id if searches else 0, _PAGE):
                searches += page
        except NasError:
            up = False
        yield GaugeMetricFamily("nas_database_up", "Whether the database answers.", up)
        if up:
            yield from _gauges(searches)


def _gauges(searches: list[SearchRecord]) -> Iterator[GaugeMetricFamily]:
    def family(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> GaugeMetricFamily:
        gauge = GaugeMetricFamily(f"nas_{name}", meaning, labels=labels.split())
        for key, value in values.items():
            gauge.add_metric(key, value)
        return gauge

    states = Counter(search.state for search in searches)
    yield family(
        "searches", "Searches.", "state", {(state,): states[state] for state in get_args(SearchState)}
    )
    active = [search for search in searches if search.active]
    running = sum(search.held for search in active)
    yield family("jobs", "Jobs.", "state", {("running",): running, ("waiting",): len(active) - running})
    # Only of active searches, or the series would grow without end.
    trials = {
        (search.name, state): search.stats.counts.get(state, 0)
        for search in active
        for state in get_args(TrialState)
    }
    yield family("search_trials", "An active search's trials.", "search state", trials)
    for name, meaning, values in (
        ("trials_wanted", "The trials that it is to have.", {(s.name,): s.trials_wanted for s in active}),
        ("measurements", "Its stored measurements.", {(s.name,): s.stats.measurements for s in active}),
        ("compute_seconds", "Its workers' time.", {(s.name,): s.compute for s in active}),
    ):
        yield family(f"search_{name}", meaning, "search", values)


def make_registry(store: Store) -> prometheus.CollectorRegistry:
    registry = prometheus.CollectorRegistry()
    registry.register(SearchCollector(store))
    prometheus.ProcessCollector(registry=registry)
    return registry


class Monitor:
    """Counts and times every request, and logs those that change something or fail."""

    def __init__(self, app: ASGIApp, registry: prometheus.CollectorRegistry) -> None:
        self._app = app
        self._seconds = prometheus.Histogram(
            "nas_http_request_seconds", "Time to answer.", ["method", "route", "status"], registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status = time.perf_counter(), 500

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            seconds, path = time.perf_counter() - start, scope["path"][:300]
            method = scope["method"] if scope["method"] in _METHODS else "other"
            self._seconds.labels(method, getattr(scope.get("route"), "path", "none"), status).observe(seconds)
            if status >= 400 or method not in ("GET", "HEAD"):
                facts = {"method": method, "path": path, "status": status, "seconds": round(seconds, 4)}
                logger.info("%s %r: %d", method, path, status, extra={"event": "request", **facts})
