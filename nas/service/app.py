"""The web application: the API, the dashboard, and the job runner that lives as long as they do."""

import threading
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.responses import FileResponse, HTMLResponse, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nas import report
from nas.client.local import Local
from nas.engine.search.runner import Runner
from nas.errors import NasError
from nas.service import problems, schemas
from nas.service.guards import Guards
from nas.service.inspector import Inspector
from nas.service.jobs import add_jobs
from nas.service.monitoring import Monitor, make_registry
from nas.service.policy import Policy
from nas.service.queries import add_queries, answer
from nas.store import Store

_PROBLEM: dict[str, Any] = {
    "description": "Problem details, as in RFC 9457.",
    "content": {problems.MEDIA_TYPE: {"schema": schemas.Problem.model_json_schema()}},
}


def create_app(store: Store, policy: Policy, jobs: int, token: str | None, hosts: Collection[str]) -> FastAPI:
    inspectors = Inspector(policy, forecast=False), Inspector(policy, forecast=True)
    runner = Runner(store, jobs)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        thread = threading.Thread(target=runner.run, daemon=True)
        thread.start()
        yield
        runner.stopping.set()
        thread.join()
        for each in inspectors:
            each.close()

    # FastAPI's own documentation pages load from a CDN.
    app = FastAPI(
        title="aspect-nas",
        version=version("aspect-nas"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.add_middleware(Guards, token=token, hosts=hosts)
    app.add_middleware(Monitor, registry=(registry := make_registry(store)))
    problems.report_problems(app)

    # The guards check the token. This only declares it.
    declared = [Depends(HTTPBearer(auto_error=False))] if token else []
    api = APIRouter(prefix="/api/v1", dependencies=declared, responses={"4XX": _PROBLEM, "5XX": _PROBLEM})
    add_queries(api, local := Local(store))
    add_jobs(api, local, policy, *inspectors)
    app.include_router(api)

    @app.get("/healthz", response_model=dict[str, str], responses={"4XX": _PROBLEM, 503: _PROBLEM})
    def health() -> Response:
        """Whether the database answers. It needs no token."""
        try:
            store.page(0, 0)
        except NasError:
            return problems.problem(503, "the database does not answer", "unreachable")
        return answer({"status": "ok"})

    @app.get("/metrics", include_in_schema=False)
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return HTMLResponse(report.dashboard_html())

    @app.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if (file := report.assets().get(name)) is None:
            raise HTTPException(404)
        return FileResponse(file, headers={"Cache-Control": "no-cache"})

    return app
