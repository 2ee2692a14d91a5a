"""Every error as RFC 9457 problem details."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from nas.errors import KINDS, NasError

MEDIA_TYPE = "application/problem+json"
_STATUS = {"bad-input": 422, "not-found": 404, "taken": 409, "busy": 409, "unreachable": 503, "no-match": 404}
_LONGEST_DETAIL = 4_000


class Problem(BaseModel):
    type: str
    title: str
    status: int
    detail: str


def problem(
    status: int, detail: str, kind: str = "bad-input", headers: Mapping[str, str] | None = None
) -> Response:
    text = detail[:_LONGEST_DETAIL].encode(errors="replace").decode()
    body = Problem(type=f"urn:aspect-nas:{kind}", title=HTTPStatus(status).phrase, status=status, detail=text)
    return Response(body.model_dump_json(), status, headers, MEDIA_TYPE)


def report_problems(app: FastAPI) -> None:
    @app.exception_handler(NasError)
    async def ours(_: Request, error: NasError) -> Response:
        kinds = {cls: kind for kind, cls in KINDS.items()}
        kind = next((kinds[cls] for cls in type(error).__mro__ if cls in kinds), "failed")
        return problem(_STATUS.get(kind, 500), str(error), kind)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        return problem(422, "; ".join(map(_sentence, error.errors()[:5])))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        detail = f"{error.detail}: {request.method} {request.url.path[:200]}; /openapi.json lists the routes"
        return problem(error.status_code, detail, headers=error.headers)

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> Response:
        return problem(500, f"the service failed with {type(error).__name__}; its log has more", "failed")


def _sentence(error: Mapping[str, Any]) -> str:
    place = ".".join(map(str, error["loc"][1:])) or error["loc"][0]
    return f"{place}: {error['msg']}"
