"""The errors that callers are meant to catch, each with the exit status that the command gives it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class NasError(Exception):
    """The base class of the errors that are reported to the user without a traceback."""

    exit_status = 1


class BadInput(NasError, ValueError):
    """A spec, flag or file cannot be used."""

    exit_status = 2


class NotFound(BadInput):
    """There is no such search or trial."""


class Taken(BadInput):
    """The name belongs to another spec."""


class NotHere(BadInput):
    """This machine lacks what the spec needs, though another may have it."""


class Busy(NasError):
    """Another process is running the search."""


class Unreachable(NasError):
    """The database or the service cannot be used at the moment."""


class NoMatch(NasError, LookupError):
    """No trial meets the query."""

    exit_status = 3


class StillRunning(NasError):
    """Waiting timed out, and the search goes on."""

    exit_status = 4


# The errors by their names in the service's problem details.
KINDS: dict[str, type[NasError]] = {
    "bad-input": BadInput,
    "not-found": NotFound,
    "taken": Taken,
    "busy": Busy,
    "unreachable": Unreachable,
    "no-match": NoMatch,
}


class Infeasible(Exception):
    """Raised by an objective for a shape that cannot work: it diverges, say, or does not fit in memory."""


@contextmanager
def about(place: object) -> Iterator[None]:
    """Prefix the message of any BadInput with `place`, the key or file that it is about."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def unknown(what: str, name: object, known: Iterable[str]) -> BadInput:
    """The error for a name that is not among `known`, with the nearest one or else all of them."""
    names = sorted(known)
    if nearest := get_close_matches(str(name), names, n=1):
        hint = f"did you mean {nearest[0]!r}?"
    else:
        hint = f"choose from {', '.join(names[:30])}" if names else "there are none"
    return BadInput(f"unknown {what} {name!r}; {hint}")
