"""The routes that only read."""

from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi import Path as Part
from fastapi.responses import FileResponse, Response
from pydantic_core import to_json
from starlette.background import BackgroundTask

from nas.client.backend import PAGE
from nas.client.local import Local
from nas.results import query
from nas.service import schemas
from nas.store.records import TrialState

Id = Annotated[int, Part(ge=1, lt=2**31)]
Cursor = Annotated[str | None, Query(pattern="^[0-9]{1,9}$", description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=PAGE)]
Where = Annotated[tuple[str, ...], Query(description="Conditions such as `latency<=5ms`.")]
Objectives = Annotated[str | None, Query(description="Metrics to take the front over, such as `loss,flops`.")]
Joint = Annotated[
    tuple[str, ...], Query(alias="with", description="Other searches to take the front over too.")
]


def answer(body: Any, status: int = 200) -> Response:
    text = body if isinstance(body, bytes) else _json(body)
    return Response(text, status, {"Cache-Control": "no-store"}, "application/json")


def _json(body: Any) -> bytes:
    return to_json(body, inf_nan_mode="null")


def add_queries(api: APIRouter, local: Local) -> None:
    def stamp(*names: str) -> bytes:
        """It changes whenever an answer about these searches can. Until then, the last one stands."""
        return _json([local.summary(name) for name in names])

    @lru_cache(maxsize=32)
    def front_json(name: str, asked: query.Query, _stamp: bytes) -> bytes:
        return _json(local.front(name, asked).to_dict())

    @lru_cache(maxsize=8)
    def overview_json(name: str, _stamp: bytes) -> bytes:
        return _json(local.overview(name))

    @api.get("/searches", response_model=schemas.Searches)
    def list_searches(cursor: Cursor = None, limit: Limit = 100) -> Response:
        """The searches, the oldest first."""
        return answer(local.searches(cursor, limit))

    @api.get("/searches/{name}", response_model=schemas.Search)
    def show(name: str) -> Response:
        """A search's state, progress and conditions."""
        return answer(local.summary(name))

    @api.get("/searches/{name}/trials", response_model=schemas.Trials)
    def list_trials(
        name: str,
        cursor: Cursor = None,
        limit: Limit = 100,
        state: Annotated[tuple[TrialState, ...], Query()] = (),
    ) -> Response:
        """Its trials, in the order proposed."""
        return answer(local.trials(name, cursor, limit, state).to_dict())

    @api.get("/searches/{name}/trials/{id}", response_model=schemas.Trial)
    def show_trial(name: str, id: Id) -> Response:
        return answer(local.trial(name, id).to_dict())

    @api.get("/searches/{name}/trials/{id}/measurements", response_model=schemas.Measurements)
    def list_measurements(name: str, id: Id) -> Response:
        """A trial's raw measurements, with samples and learning curves."""
        return answer({"measurements": local.measurements(name, id)})

    @api.get(
        "/searches/{name}/trials/{id}/weights",
        response_class=Response,
        responses={200: {"content": {"application/octet-stream": {}}}},
    )
    def download_weights(name: str, id: Id) -> Response:
        """The trained proxy, in the form that `nas export --weights` reads."""
        with ExitStack() as stack:
            file = local.weights(name, id, Path(stack.enter_context(TemporaryDirectory())))
            afterwards = BackgroundTask(stack.pop_all().close)
            return FileResponse(file, media_type="application/octet-stream", background=afterwards)

    @api.get("/searches/{name}/tokenizer", response_model=schemas.Tokenizer)
    def show_tokenizer(name: str) -> Response:
        return answer({"tokenizer": local.tokenizer(name)})

    @api.get("/searches/{name}/front", response_model=schemas.Trials)
    def front(
        name: str,
        where: Where = (),
        objectives: Objectives = None,
        ranks: Annotated[int, Query(ge=1, le=query.MOST_RANKS, description="How many fronts.")] = 1,
        joint: Joint = (),
    ) -> Response:
        """The Pareto front. If it is empty, the first warning names the nearest miss."""
        asked = query.Query(where, query.listed(objectives or None, ","), joint, ranks)
        return answer(front_json(name, asked, stamp(name, *joint)))

    @api.get("/searches/{name}/pick", response_model=schemas.Trial)
    def pick(
        name: str,
        where: Where = (),
        objectives: Objectives = None,
        weights: Annotated[str | None, Query(description="Such as `loss=2,latency=1`.")] = None,
        best: Annotated[str | None, Query(description="The best in this metric.")] = None,
        knee: bool = False,
        joint: Joint = (),
    ) -> Response:
        """One member of the front."""
        weighed = query.only(best, query.parse_weights(weights or None))
        asked = query.Query(where, query.listed(objectives or None, ","), joint, weights=weighed, knee=knee)
        return answer(local.pick(name, asked).to_dict())

    @api.get("/searches/{name}/check", response_model=schemas.Check)
    def check(
        name: str,
        where: Where = (),
        against: Annotated[str | None, Query(description="An earlier search not to fall behind.")] = None,
        tolerance: Annotated[float, Query(ge=0, le=1)] = 0.05,
    ) -> Response:
        """A gate for pipelines. Every verdict comes with status 200."""
        return answer(local.check(name, where, against, tolerance).to_dict())

    @api.get("/searches/{name}/overview", response_model=schemas.Overview)
    def overview(name: str) -> Response:
        """What the dashboard shows: the front, the baseline, failures, and a sample of the other trials."""
        return answer(overview_json(name, stamp(name)))
