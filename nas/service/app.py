"""The web application and its server: the API, the dashboard and a job runner."""

import gc
import logging
import os
import socket
import threading
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException
from fastapi.responses import FileResponse, HTMLResponse, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nas import report
from nas.client.local import Local
from nas.client.remote import read_token
from nas.engine.process import ALLOCATIONS_PER_COLLECTION
from nas.engine.search.runner import Runner
from nas.errors import BadInput, NasError
from nas.hardware.machine import is_loopback
from nas.service import problems
from nas.service.guards import Guards
from nas.service.inspector import Inspector
from nas.service.monitoring import Monitor, make_registry
from nas.service.policy import Policy
from nas.service.routes import add_jobs, add_queries, answer
from nas.store import Store

logger = logging.getLogger(__name__)

LEAST_TOKEN = 16
_PROBLEM: dict[str, Any] = {
    "description": "Problem details, as in RFC 9457.",
    "content": {problems.MEDIA_TYPE: {"schema": problems.Problem.model_json_schema()}},
}


def create_app(store: Store, policy: Policy, jobs: int, token: str | None, hosts: Collection[str]) -> FastAPI:
    inspectors = Inspector(policy, store, dry_run=False), Inspector(policy, store, dry_run=True)
    runner = Runner(store, jobs)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        thread = threading.Thread(target=runner.run, daemon=True)
        thread.start()
        yield
        runner.stopping.set()
        thread.join()
        for inspector in inspectors:
            inspector.close()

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


def serve(store: Store, policy: Policy, host: str, port: int, jobs: int, names: Sequence[str]) -> None:
    """Run until SIGINT or SIGTERM. The token comes from NAS_TOKEN."""
    token = read_token()
    if not is_loopback(host) and len(token or "") < LEAST_TOKEN:
        raise BadInput(
            f"--host {host} lets other machines in, so it needs a token of {LEAST_TOKEN} characters or more; "
            "try: export NAS_TOKEN=$(openssl rand -hex 24)"
        )
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise BadInput(
            f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}; try another"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body waits for its headers' ACK
    with listener:
        with store.database.writing():  # so that a database that cannot be used is refused now
            pass
        own = [host] if is_loopback(host) else [host, socket.gethostname()]
        app = create_app(store, policy, jobs, token, [*own, *names])
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=5,
        )
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        logger.info("Serving %s at %s", store.database, url, extra={"event": "serving", "url": url})
        gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
        uvicorn.Server(config).run([listener])
