"""`@nas.objective` and `@nas.space`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from nas.plugins.objectives import Function, Goal, Needs, Objective, Role, Source
from nas.plugins.registry import define, space_name

S = TypeVar("S", bound=type)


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
) -> Callable[[Function], Objective]: ...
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
        timeout: Seconds for one measurement.
        resources: What it asks of the pool, such as `{"cpu": 4, "gpu": 1}`.
        options: Its options and their defaults. If given, a spec may set no others.
        inputs: Files or folders that it reads, each as a path or as the name of an option that holds one.
        metrics: The unit of each further metric that it returns, or `(unit, goal)` if the goal differs.
        check: Given the options before the search starts. It raises `nas.BadInput` to refuse them, and
            may return more input files. Like the objective, it runs in the spec's folder.
        role: `quality` for the loss that a ladder extrapolates, and `timing` or `size` for a cost that
            it measures at each size. An objective with a built-in one's name has that one's role.
    """

    def decorate(function: Function) -> Objective:
        made = Objective(function, name or function.__name__, **fields)
        define("objective", made.name, made)
        return made

    return decorate if function is None else decorate(function)


def space(cls: S) -> S:
    """Let specs name a Space class: by its `name` attribute, or else `MySpace` as `my_space`."""
    define("space", space_name(cls), cls)
    return cls
