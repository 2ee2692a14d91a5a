"""What every request must pass before it reaches a route."""

import hmac
import ipaddress
import json
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nas.errors import BadInput
from nas.service.problems import problem
from nas.text import parse_json

MAX_BODY, MAX_NESTING, MAX_URL = 2**20, 16, 2**13
_HEADERS = {
    # Plotly writes its own styles, and draws pictures to download through blobs.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class Guards:
    """`hosts` are the names that the service goes by, beside localhost and numeric addresses.

    Any other name could be one that a web page has pointed at this machine.
    """

    def __init__(self, app: ASGIApp, token: str | None, hosts: Collection[str]) -> None:
        self._app, self._token, self._hosts = app, token, {"localhost", *map(str.lower, hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        body = self._refusal(scope, headers) or await _read_body(headers, receive)
        if isinstance(body, Response):
            await body(scope, receive, guarded)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replayed() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replayed, guarded)

    def _refusal(self, scope: Scope, headers: Headers) -> Response | None:
        if len(scope["path"]) + len(scope["query_string"]) > MAX_URL:
            return problem(414, f"a URL has at most {MAX_URL:,} bytes")
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_ours(host):
            return problem(
                421, f"the service does not go by {host[:100]!r}; its operator can add that with --allow-host"
            )
        if not scope["path"].startswith(("/api", "/metrics")):
            return None
        foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
        if foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return problem(403, "pages of other origins may not use this service")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._token is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self._token.encode())
        ):
            return None
        detail = (
            f"the token is {'wrong' if given else 'missing'}; set NAS_TOKEN, or send Authorization: Bearer"
        )
        return problem(401, detail, headers={"WWW-Authenticate": "Bearer"})

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


async def _read_body(headers: Headers, receive: Receive) -> bytes | Response:
    too_large = problem(413, f"a body has at most {MAX_BODY:,} bytes")
    if int(headers.get("content-length", 0)) > MAX_BODY:
        return too_large
    body, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            return problem(400, "the request was cut short")
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > MAX_BODY:
            return too_large
    if not body:
        return b""
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        return problem(415, "send JSON, with Content-Type: application/json")
    try:
        # Python's parser takes NaN and half characters, which no database or response can hold.
        json.dumps(
            parse_json(body.decode("utf-8-sig"), "the body", MAX_NESTING), allow_nan=False, ensure_ascii=False
        ).encode()
    except BadInput as error:
        return problem(400, str(error))
    except ValueError:
        return problem(400, "the body must be UTF-8, with no half character, NaN or infinity")
    return bytes(body)
