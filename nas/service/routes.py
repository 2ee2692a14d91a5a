"""The routes of the REST API."""

from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Query
from fastapi import Path as PathParameter
from fastapi.responses import FileResponse, Response
from pydantic import SkipValidation
from starlette.background import BackgroundTask

from nas.client.backend import PAGE, Evaluation, Resumption
from nas.client.local import Local, check_extension, create_search, require_same, task_for
from nas.engine.search.tasks import evaluation_spec
from nas.metric_names import MetricName
from nas.results import query, schemas
from nas.results.overview import Overview
from nas.results.regression import Tolerances
from nas.results.types import Check, Trial, Trials
from nas.serialization import to_json
from nas.service.inspector import Inspector
from nas.service.policy import Policy
from nas.service.questions import Question, catalog
from nas.spec import Spec, validate
from nas.store.records import TrialState

Id = Annotated[int, PathParameter(ge=1, lt=2**31)]
Cursor = Annotated[str | None, Query(pattern="^[0-9]{1,9}$", description="The `next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=PAGE)]
Where = Annotated[tuple[str, ...], Query(description="Conditions such as `latency<=5ms`.")]
Objectives = Annotated[str | None, Query(description="Metrics to take the front over, such as `loss,flops`.")]
Joint = Annotated[
    tuple[str, ...], Query(alias="with", description="Other searches to take the front over too.")
]
# The route validates it, so that errors read as those of the commands.
SpecBody = Annotated[SkipValidation[Spec], Body()]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key", pattern="^[!-~]{1,100}$", description="A repeated key gives the same search."
    ),
]


def answer(body: object, status: int = 200) -> Response:
    """A JSON response. Bytes are JSON already."""
    text = body if isinstance(body, bytes) else to_json(body)
    return Response(text, status, {"Cache-Control": "no-store"}, "application/json")


def add_queries(api: APIRouter, local: Local) -> None:
    """The routes that only read."""

    def stamp(*names: str) -> bytes:
        """A cache key, which changes whenever an answer about these searches can."""
        return to_json([local.summary(name) for name in names])

    @lru_cache(maxsize=32)
    def front_json(name: str, asked: query.Query, _stamp: bytes) -> bytes:
        return to_json(local.front(name, asked))

    @lru_cache(maxsize=8)
    def overview_json(name: str, _stamp: bytes) -> bytes:
        return to_json(local.overview(name))

    @api.get("/searches", response_model=schemas.Searches)
    def list_searches(cursor: Cursor = None, limit: Limit = 100) -> Response:
        """The searches, the oldest first."""
        return answer(local.searches(cursor, limit))

    @api.get("/searches/{name}", response_model=schemas.Search)
    def show(name: str) -> Response:
        """A search's state, progress and conditions."""
        return answer(local.summary(name))

    @api.get("/searches/{name}/trials", response_model=Trials)
    def list_trials(
        name: str,
        cursor: Cursor = None,
        limit: Limit = 100,
        state: Annotated[tuple[TrialState, ...], Query()] = (),
    ) -> Response:
        """Its trials, in the order proposed."""
        return answer(local.trials(name, cursor, limit, state))

    @api.get("/searches/{name}/trials/{id}", response_model=Trial)
    def show_trial(name: str, id: Id) -> Response:
        return answer(local.trial(name, id))

    @api.get("/searches/{name}/trials/{id}/measurements", response_model=schemas.Measurements)
    def list_measurements(name: str, id: Id) -> Response:
        """A trial's raw measurements, with samples and learning curves."""
        return answer({"measurements": local.measurements(name, id)})

    @api.get("/searches/{name}/trials/{id}/base-config", response_model=schemas.BaseConfig)
    def show_base_config(name: str, id: Id) -> Response:
        """The config whose class and settings the trial's export keeps."""
        return answer(local.base_config(name, id))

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
        return answer(local.tokenizer(name))

    @api.get("/searches/{name}/front", response_model=Trials)
    def front(
        name: str,
        where: Where = (),
        objectives: Objectives = None,
        ranks: Annotated[int, Query(ge=1, le=query.MOST_RANKS, description="How many fronts.")] = 1,
        joint: Joint = (),
    ) -> Response:
        """The Pareto front. If it is empty, the first warning names the nearest miss."""
        asked = query.Query(where, query.as_tuple(objectives or None, ","), joint, ranks)
        return answer(front_json(name, asked, stamp(name, *joint)))

    @api.get("/searches/{name}/pick", response_model=Trial)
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
        weighed = query.pick_weights(best, query.parse_weights(weights or None))
        asked = query.Query(where, query.as_tuple(objectives or None, ","), joint, weights=weighed, knee=knee)
        return answer(local.pick(name, asked))

    @api.get("/searches/{name}/check", response_model=Check)
    def check(
        name: str,
        where: Where = (),
        against: Annotated[str | None, Query(description="An earlier search not to fall behind.")] = None,
        tolerance: Annotated[str, Query(description="Such as `0.05`, or `5%,loss=0.5%`.")] = "5%",
        across_changes: Annotated[bool, Query(description="Compare although conditions differ.")] = False,
    ) -> Response:
        """A gate for pipelines. Every verdict comes with status 200."""
        return answer(local.check(name, where, against, Tolerances.parse(tolerance), across_changes))

    @api.get("/searches/{name}/overview", response_model=Overview)
    def overview(name: str) -> Response:
        """What the dashboard shows: the front, the baseline, failures, and a sample of the other trials."""
        return answer(overview_json(name, stamp(name)))


def add_jobs(api: APIRouter, local: Local, policy: Policy, inspect: Inspector, estimate: Inspector) -> None:
    """The routes that queue, stop or remove work."""
    store = local.store

    @api.post(
        "/searches",
        status_code=201,
        response_model=schemas.Search,
        responses={200: {"model": schemas.Search, "description": "The search was there already."}},
    )
    def submit(
        body: SpecBody,
        fresh: Annotated[bool, Query(description="Reuse no stored measurement.")] = False,
        key: IdempotencyKey = None,
    ) -> Response:
        """Queue a search. It is safe to retry: the same spec under the same name goes on with that search."""
        spec, names = policy.admit(validate(Spec, body)), set(store.names())
        # The operator may have added plug-ins since the first time.
        again = spec.changed({"plugins": store.head(spec.name).spec.plugins}) if spec.name in names else spec
        if (search := require_same(store, again, fresh, policy.folders[0])) is None:
            inspect(spec)
            name = create_search(store, spec, policy.folders[0], fresh, queued=True, key=key).name
            return answer(local.summary(name), 200 if spec.name is None and name in names else 201)
        policy.admit(again, Path(search.folder))
        if search.done:  # no job will check that its data and code are unchanged
            inspect(again, search)
        store.relocate(search)
        local.push(search.name, task_for(search, again))
        return answer(local.summary(search.name))

    @api.get("/catalog", response_model=dict[str, Any])
    def show_catalog() -> Response:
        """The models, hardware and runtimes that a question may name."""
        return answer(catalog())

    @api.post("/advice", response_model=dict[str, Any])
    def advise(body: Question) -> Response:
        """The predicted front, and as `search` the spec that tests it. Nothing is trained or stored."""
        return answer(inspect(body))

    @api.post("/forecasts", response_model=dict[str, Any])
    def dry_run(body: SpecBody) -> Response:
        """Estimate a spec's space, memory and time on the service's machine. Nothing is stored."""
        return answer(estimate(policy.admit(validate(Spec, body))))

    @api.post("/searches/{name}/resume", response_model=schemas.Search)
    def resume(name: str, body: Resumption | None = None) -> Response:
        """Go on with a search, or extend it."""
        search = local.locate(name, policy.folders[0])
        task = body.model_dump(exclude_defaults=True) if body else {}
        policy.admit(search.spec.changed({"run.trials": task.get("trials")}), Path(search.folder))
        check_extension(search, task)
        store.relocate(search)
        local.push(name, task)
        return answer(local.summary(name))

    @api.post("/searches/{name}/evaluate", response_model=schemas.Search)
    def evaluate(name: str, body: Evaluation) -> Response:
        """Add measurements to a search's trials. Its `job` tells how that goes."""
        search, names = local.locate(name, policy.folders[0]), list(map(MetricName.parse, body.objectives))
        policy.check_plugins(body.plugins)
        tables = policy.tables_for({metric.objective for metric in names})
        asked = body.model_dump() | {
            "objectives": list(map(str, names)),
            "plugins": list(map(str, policy.plugins)),
            "tables": {key: table.given() for key, table in tables.items()},
        }
        policy.admit(evaluation_spec(search, asked), Path(search.folder))
        store.relocate(search)
        local.push(name, {"evaluate": asked})
        return answer(local.summary(name))

    @api.post("/searches/{name}/cancel", response_model=schemas.Search)
    def cancel(name: str) -> Response:
        """Ask a search to stop. It is `active` until it has."""
        local.cancel(name)
        return answer(local.summary(name))

    @api.delete("/searches/{name}", status_code=204)
    def delete(name: str) -> None:
        """Remove a search, and the measurements that no other uses."""
        local.delete(name)
