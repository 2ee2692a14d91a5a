"""Starting a driver and watching it until it ends."""

from nas.engine.events import Notify, Progress
from nas.engine.process import Child
from nas.engine.search.tasks import RunRequest
from nas.errors import NasError

GRACE_SECONDS = 20


def launch(database: str, name: str, order: RunRequest, notify: Notify) -> None:
    """Returns when the work is done. On Ctrl-C, the driver is let finish its last write."""
    driver, ended = Child("nas.engine.search.driver", GRACE_SECONDS), False
    try:
        driver.connection.send(
            (database, name, order)
        )  # not as arguments, where others could read a password
        while isinstance(message := driver.receive(), Progress):
            notify(message)
        ended = True
    except (EOFError, ConnectionError):
        ended, message = True, EOFError()
    finally:
        driver.stop(interrupt=not ended)
    if isinstance(message, EOFError):
        raise NasError(
            f"the driver {driver.ending}; finished trials are kept, and `nas resume` goes on from them"
        )
    if isinstance(message, NasError):
        raise message
