"""Registering plug-ins with decorators, and finding them by name.

A name is looked up in the spec's plug-in files, then in the running script, then in installed packages.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.metadata import Distribution, EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, overload

from nas.arguments import checked
from nas.errors import BadInput, unknown
from nas.hardware.figures import Predicted
from nas.metric_names import Source
from nas.plugins.objectives import Function, Goal, Needs, Objective, Role
from nas.plugins.pickling import Address, PickledPlugin, SourceFile
from nas.plugins.runtimes import Runtime
from nas.text import expand_home

Kind = Literal["objective", "space", "runtime"]
Table = dict[tuple[Kind, str], Any]
S = TypeVar("S", bound=type)

PACKAGE = "aspect-nas"
_CONTRACTS = {
    "objective": "a function marked with @nas.objective",
    "space": "a class with knobs and build",
    "runtime": "a subclass of nas.Runtime",
}

_in_script: Table = {}
_collecting: ContextVar[Table] = ContextVar("collecting")


@overload
def objective(function: Function, /) -> Objective: ...
@overload
def objective(
    *,
    name: str | None = ...,
    unit: str = ...,
    goal: Goal = ...,
    needs: Needs = ...,
    expensive: bool = ...,
    fidelity: bool = ...,
    noisy: bool = ...,
    pooled: bool = ...,
    exclusive: bool = ...,
    serving: bool = ...,
    stand_in: bool = ...,
    source: Source = ...,
    version: str | int = ...,
    timeout: float = ...,
    resources: Mapping[str, float] = ...,
    options: Mapping[str, Any] = ...,
    inputs: Sequence[str] = ...,
    metrics: Mapping[str, str | tuple[str, Goal]] = ...,
    check: Callable[[Mapping[str, Any]], Sequence[str] | None] = ...,
    role: Role = ...,
    runtime_method: str = ...,
    prediction: Predicted = ...,
) -> Callable[[Function], Objective]: ...
@checked
def objective(function: Function | None = None, /, *, name: str | None = None, **fields: Any) -> Any:
    """Turn a function of a Candidate into an objective that specs can name.

    Args:
        name: What specs call it; by default, the function's name.
        unit: Its unit. Limits on times (`ms`) and sizes (`bytes`, `MB`) may be given in other units.
        goal: `min` or `max`.
        needs: `shape`, `model`, `export` or `trained`: what the Candidate must provide.
        expensive: The sampler models it, and cheaper limits come first. Implied by `needs="trained"`.
        fidelity: It is run at each rung's `tokens`, not only the last.
        noisy: It is repeated with fresh seeds on the final front, or wherever `run.confirm` says.
        pooled: False if its noise differs much between shapes, as an accuracy's does. A trial's
            interval then rests on its own repeats alone.
        exclusive: Nothing else runs on its device meanwhile.
        serving: False if the serving settings cannot change it, so that it is reused when they change.
        stand_in: Where a model does not fit, `model` and `reference` may hold only some of its layers.
        source: `exact`, `measured`, `proxy` or `predicted`; by default, what `needs` suggests.
        version: Change it when results change for a reason that the source code does not show.
        timeout: Seconds for one call. By default 30, or 1,800 on a worker, or `run.timeout` if expensive.
        resources: What it asks of the pool, such as `{"cpu": 4, "gpu": 1}`.
        options: Its options and their defaults. If given, a spec may set no others.
        inputs: Files or folders that it reads, each as a path or as the name of an option that holds one.
        metrics: The unit of each further metric that it returns, or `(unit, goal)` if the goal differs.
        check: Given the options before the search starts. It raises `nas.BadInput` to refuse them, and
            may return more input files. Like the objective, it runs in the spec's folder.
        role: `quality` for the loss that a ladder extrapolates, and `timing` or `size` for a cost that
            it measures at each size. An objective with a built-in one's name has that one's role.
        runtime_method: The method of `candidate.runtime` that it calls. A runtime without that method is
            refused, a shape that the runtime cannot run is infeasible, and values are tied to its version.
        prediction: The method of `nas.CostModel` that gives its value under `serving.hardware`, where the
            function is not called. Elsewhere, that method screens shapes before they are measured.
    """

    def decorate(function: Function) -> Objective:
        made = Objective(function, name or function.__name__, **fields)
        define("objective", made.name, made)
        return made

    return decorate if function is None else decorate(function)


@checked
def space(cls: S) -> S:
    """Let specs name a Space class: by its `name` attribute, or else `MySpace` as `my_space`."""
    define("space", _class_name(cls), cls)
    return cls


@checked
def runtime(cls: S) -> S:
    """Let specs name a Runtime class: by its `name` attribute, or else `MyRuntime` as `my_runtime`."""
    define("runtime", _class_name(cls), cls)
    return cls


def define(kind: Kind, name: str, plugin: object) -> None:
    _collecting.get(_in_script)[kind, name] = plugin


def scripted(kind: Kind, name: str) -> bool:
    """Whether only the running script defines this plug-in, so that no other process can import it."""
    return (kind, name) in _in_script and Registry().find(kind, name).address is None


@contextmanager
def collecting() -> Iterator[Table]:
    """Collect definitions in a separate table, so that one spec's plug-ins are not visible to the next."""
    table: Table = {}
    token = _collecting.set(table)
    try:
        yield table
    finally:
        _collecting.reset(token)


def _class_name(cls: type) -> str:
    return str(vars(cls).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower())


class Found(NamedTuple):
    """A plug-in and its origin. `address` is set if another process can import it by name."""

    plugin: Any
    origin: str
    address: Address | None = None
    in_file: bool = False

    @property
    def built_in(self) -> bool:
        return self.origin == PACKAGE


@cache
def _installed(kind: Kind) -> dict[str, EntryPoint]:
    points = entry_points(group=f"nas.{kind}s")
    # Built-ins go last and so win: installing a package must not change what one of their names means.
    return {point.name: point for point in sorted(points, key=lambda point: _origin(point) == PACKAGE)}


def _origin(point: EntryPoint) -> str:
    return _name_of(point.dist) if point.dist is not None else point.module


@cache
def _name_of(distribution: Distribution) -> str:
    return distribution.name  # which parses its whole metadata each time


def built_ins(kind: Kind) -> dict[str, Any]:
    """This package's own plug-ins, by name."""
    names = sorted(name for name, point in _installed(kind).items() if _origin(point) == PACKAGE)
    return {name: _load_installed(kind, name).plugin for name in names}


class Registry:
    """The plug-ins that one spec can see."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.files = tuple(SourceFile.read(path) for path in dict.fromkeys(paths))
        self._in_files: dict[tuple[Kind, str], Found] = {}
        for file in self.files:
            for key, found in self._load(file).items():
                if key in self._in_files and self._in_files[key].plugin is not found.plugin:
                    raise BadInput(
                        f"{self._in_files[key].origin} and {file.path} both define the {key[0]} {key[1]!r}"
                    )
                self._in_files[key] = found

    @classmethod
    def of(cls, paths: Iterable[str | os.PathLike[str]], folder: Path) -> "Registry":
        return cls((folder / expand_home(path)).resolve() for path in paths)

    @staticmethod
    def _load(file: SourceFile) -> dict[tuple[Kind, str], Found]:
        with collecting() as table:
            module = file.run()
        found = {key: Found(plugin, file.path, in_file=True) for key, plugin in table.items()}
        for attribute, value in vars(module).items():
            kind = _kind_of(value)
            if kind == "objective" or (kind and value.__module__ == module.__name__):
                name = value.name if kind == "objective" else _class_name(value)
                found[kind, name] = Found(value, file.path, Address(module.__name__, attribute), in_file=True)
        if not found:
            raise BadInput(
                f"{file.path} defines no plug-in; mark one with @nas.objective, @nas.space or @nas.runtime"
            )
        return found

    def names(self, kind: Kind) -> list[str]:
        defined = [*self._in_files, *_collecting.get(_in_script)]
        return sorted({name for its_kind, name in defined if its_kind == kind} | set(_installed(kind)))

    def find(self, kind: Kind, name: str) -> Found:
        if (kind, name) in self._in_files:
            return self._in_files[kind, name]
        installed = _load_installed(kind, name) if name in _installed(kind) else None
        own = _collecting.get(_in_script).get((kind, name))
        if own is not None and (installed is None or own is not installed.plugin):
            return Found(own, "the running script")
        if installed is None:
            raise unknown(kind, name, self.names(kind))
        return installed

    def pack(self, found: Found, code: Any) -> PickledPlugin:
        """The plug-in for another process. `code`, its function or class, is pickled if it has no address."""
        return PickledPlugin.pack(found.address or code, self.files if found.in_file else (), code.__module__)


def _kind_of(value: object) -> Kind | None:
    if not isinstance(value, type):
        return "objective" if isinstance(value, Objective) else None
    if issubclass(value, Runtime):
        return "runtime"
    return "space" if hasattr(value, "knobs") and hasattr(value, "build") else None


def _load_installed(kind: Kind, name: str) -> Found:
    point = _installed(kind)[name]
    origin = _origin(point)
    try:
        with collecting():
            plugin = point.load()
    except Exception as error:
        raise BadInput(f"the {kind} {name!r} of {origin} cannot be loaded: {error!r}") from error
    if _kind_of(plugin) != kind:
        raise BadInput(f"the entry point {point.value} of {origin} must be {_CONTRACTS[kind]}")
    return Found(plugin, origin, Address(point.module, point.attr))
