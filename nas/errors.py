"""The errors that callers are meant to catch, each with the exit status that the command gives it."""

import errno
import re
import reprlib
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

_LONGEST_WORD, _LONGEST_LINE, _MOST_LINES = 250, 800, 20
# As PyTorch's allocators, the driver, Triton, cuBLAS and cuDNN say it.
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|\b(CUDA|HIP)\b[^\n]{0,20}out of memory|\b(OutOf)?MemoryError\b"
    r"|_STATUS_\w*ALLOC(ATION)?_FAILED"
)


class NasError(Exception):
    """The base class of the errors that are reported to the user without a traceback."""

    exit_status = 1


class BadInput(NasError, ValueError):
    """A spec, flag or file cannot be used."""

    exit_status = 2

    def __str__(self) -> str:
        return shortened(super().__str__())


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


def is_out_of_memory(error: BaseException) -> bool:
    """Most libraries raise a plain RuntimeError, and a compiler wraps that in another."""
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None)


def headline(error: BaseException) -> str:
    """An error in one line. A first line that ends in a colon, as a compiler's does, only introduces it."""
    first, *rest = filter(str.strip, f"{type(error).__name__}: {error}".splitlines())
    return f"{first} {rest[0].strip()}" if rest and first.rstrip().endswith(":") else first


@contextmanager
def about(place: object) -> Iterator[None]:
    """Prefix the message of any BadInput with `place`, the key or file that it is about."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def require_extra(module: str, extra: str) -> Any:
    """Import an optional library, or raise BadInput with the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        cause = "is not installed" if error.name == module else f"cannot be imported ({error})"
        raise BadInput(f'{module} {cause}; in a clone of aspect-nas, run: pip install ".[{extra}]"') from None


def unknown(what: str, name: object, known: Iterable[str]) -> BadInput:
    """The error for a name that is not among `known`, with the nearest one or else all of them."""
    names = sorted(known)
    if nearest := get_close_matches(name[:100] if isinstance(name, str) else brief(name), names, n=1):
        hint = f"did you mean {nearest[0]!r}?"
    else:
        hint = f"choose from {', '.join(names[:30])}" if names else "there are none"
    return BadInput(f"unknown {what} {brief(name)}; {hint}")


def brief(value: object) -> str:
    """The repr of a value for a message: one short line, however large or deep the value is."""
    try:
        text = repr(value[:200]) if isinstance(value, str) else re.sub(r"\n\s*", " ", reprlib.repr(value))
    except ValueError:
        return "a number with thousands of digits"
    return text if len(text) <= 100 else f"{text[:57]}..."


def shortened(message: str) -> str:
    """A message without the middle of any word, line or run of lines that only huge input makes so long."""
    lines = []
    for line in message.split("\n"):
        words = (
            word if len(word) <= _LONGEST_WORD else f"{word[:40]}...{word[-40:]}" for word in line.split(" ")
        )
        text = " ".join(words)
        lines.append(text if len(text) <= _LONGEST_LINE else f"{text[:200]} ... {text[-200:]}")
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[:2], "...", *lines[-2:]])


def command_line(command: str, argument: str, *flags: str) -> str:
    """A command to suggest. An argument that would be taken for a flag goes last, after `--`."""
    words = [*flags, "--", argument] if argument.startswith("-") else [argument, *flags]
    return shlex.join(["nas", command, *words])


def working_folder_is_gone() -> bool:
    try:
        Path.cwd()
    except FileNotFoundError:
        return True
    return False


def explain_bad_path(error: BaseException) -> None:
    """Raise BadInput if the error comes from a path that is too long, or relative to a deleted folder."""
    if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG:
        raise BadInput(f"the path {brief(error.filename)} is too long") from None
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, FileNotFoundError):
        cause = cause.__context__
    if cause is not None and not str(cause.filename).startswith("/") and working_folder_is_gone():
        raise BadInput(
            "the working folder no longer exists; change to one that does, or give absolute paths, "
            "also for the database and the spec"
        ) from None
