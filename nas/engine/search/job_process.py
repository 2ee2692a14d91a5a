"""A job's process: it takes over the lease that its runner claimed, and is the search's driver."""

import logging
from multiprocessing.connection import Connection

from nas.errors import NasError
from nas.logs import start_logging
from nas.store import SearchWriter, Store

logger = logging.getLogger(__name__)


def serve(connection: Connection) -> None:
    start_logging()
    database, (name, owner) = connection.recv()
    try:
        writer = SearchWriter(Store(database, pooled=True), name, owner)
        # These take seconds to import, during which the journal keeps the lease.
        from nas.engine.events import Progress
        from nas.engine.search.driver import carry_out
        from nas.engine.search.tasks import make_order

        def log(event: Progress) -> None:
            if event.line:
                facts = {"search": name, "event": "progress", "done": event.done, "total": event.total}
                logger.info("%r: %s", name, event.line, extra=facts)

        search = writer.search
        assert search.job is not None
        task = search.job.task
        carry_out(writer, lambda notify: make_order(search, task, notify), log)
    except NasError as error:
        logger.warning("%r: %s", name, error, extra={"search": name, "event": "error"})
