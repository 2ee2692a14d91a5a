"""Listening."""

import logging
import os
import socket
from collections.abc import Sequence

import uvicorn

from nas.errors import BadInput
from nas.hardware.machine import is_loopback
from nas.service.app import create_app
from nas.service.policy import Policy
from nas.store import Store

LEAST_TOKEN = 16

logger = logging.getLogger(__name__)


def serve(store: Store, policy: Policy, host: str, port: int, jobs: int, names: Sequence[str]) -> None:
    """Until SIGINT or SIGTERM. The token is NAS_TOKEN's."""
    token = os.environ.get("NAS_TOKEN", "").strip() or None
    if token is not None and not (token.isascii() and token.isprintable()):
        raise BadInput("NAS_TOKEN may hold only printable ASCII characters")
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
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body waits for its head's ACK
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
        uvicorn.Server(config).run([listener])
