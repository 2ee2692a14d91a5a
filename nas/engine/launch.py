"""Starting a driver and watching it until it ends."""

from dataclasses import dataclass

from nas.engine.child import Child
from nas.engine.events import Notify, Progress
from nas.engine.plan import Plan
from nas.errors import NasError

_GRACE_SECONDS = 20


@dataclass(frozen=True)
class Order:
    """Run the search, perhaps extended to `trials`; or `evaluate` its trials with the plan's metrics."""

    database: str
    name: str
    plan: Plan
    trials: int | None = None
    retry: bool = False
    evaluate: bool = False
    everything: bool = False


def launch(order: Order, notify: Notify) -> None:
    """Returns when the work is done. On Ctrl-C, the driver is let finish its last write."""
    driver, ended = Child("nas.engine.driver", _GRACE_SECONDS), False
    try:
        driver.connection.send(order)  # not as arguments, where others could read a password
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
