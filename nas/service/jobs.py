"""The routes that queue, stop or remove work."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Query
from fastapi.responses import Response
from pydantic import SkipValidation

from nas.client.enrolment import create_search, require_same, task_for
from nas.client.local import Local, check_extension
from nas.engine.search.tasks import evaluation_spec
from nas.metric_names import MetricName
from nas.service import schemas
from nas.service.inspector import Inspector
from nas.service.policy import Policy
from nas.service.queries import answer
from nas.spec import Spec, validate

# It is validated here, for the messages that the commands give.
SpecBody = Annotated[SkipValidation[Spec], Body()]
Key = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key", pattern="^[!-~]{1,100}$", description="A repeated key gives the same search."
    ),
]


def add_jobs(api: APIRouter, local: Local, policy: Policy, inspect: Inspector, forecast: Inspector) -> None:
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
        key: Key = None,
    ) -> Response:
        """Queue a search. It is safe to retry: the same spec under the same name goes on with that search."""
        spec, names = policy.admit(validate(Spec, body)), set(store.names())
        # The operator may have added plug-ins since the first time.
        again = spec.changed({"plugins": store.head(spec.name).spec.plugins}) if spec.name in names else spec
        if (search := require_same(store, again, fresh)) is None:
            inspect(spec)
            name = create_search(store, spec, policy.folders[0], fresh, queued=True, key=key).name
            return answer(local.summary(name), 200 if spec.name is None and name in names else 201)
        policy.admit(again, Path(search.folder))
        if search.done:  # no job will look
            inspect(again, search)
        local.push(search.name, task_for(search, again))
        return answer(local.summary(search.name))

    @api.post("/forecasts", response_model=dict[str, Any])
    def dry_run(body: SpecBody) -> Response:
        """Estimate a spec's space, memory and time on the service's machine. Nothing is stored."""
        return answer(forecast(policy.admit(validate(Spec, body))))

    @api.post("/searches/{name}/resume", response_model=schemas.Search)
    def resume(name: str, body: schemas.Resumption | None = None) -> Response:
        """Go on with a search, or extend it."""
        search, task = store.head(name), body.model_dump(exclude_defaults=True) if body else {}
        policy.admit(search.spec.changed({"run.trials": task.get("trials")}), Path(search.folder))
        check_extension(search, task)
        local.push(name, task)
        return answer(local.summary(name))

    @api.post("/searches/{name}/evaluate", response_model=schemas.Search)
    def evaluate(name: str, body: schemas.Evaluation) -> Response:
        """Add measurements to a search's trials. Its `job` tells how that goes."""
        search, names = store.head(name), list(map(MetricName.parse, body.objectives))
        policy.check_plugins(body.plugins)
        tables = policy.tables_for({each.objective for each in names})
        asked = body.model_dump() | {
            "objectives": list(map(str, names)),
            "plugins": list(map(str, policy.plugins)),
            "tables": {key: table.given() for key, table in tables.items()},
        }
        policy.admit(evaluation_spec(search, asked), Path(search.folder))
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
