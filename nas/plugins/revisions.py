"""Revisions: corrections to how some shapes are measured.

An objective's version is in the keys of all shapes. A revision is only in the keys of those whose value
it changes, so that the others' stored values stay in use. A metric holds its revisions by name, each with
the setting that decides which shapes it changes.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from nas.shape import Shape
from nas.shape.shrinking import MIN_DEPTH, needs_min_depth, needs_pattern, scale_windows

Revisions = Mapping[str, Any]


class _Revision(NamedTuple):
    """Without a `fault`, the earlier values were weak but not wrong, and their searches stay in use."""

    changes: Callable[[Shape, Any], bool]
    fault: str | None


_DEPTH = "depth"
_REVISIONS = {
    _DEPTH: _Revision(needs_min_depth, None),
    "experts": _Revision(
        lambda shape, _: any(layer.experts > 1 for layer in shape.layers),
        "compiled timing could send every token through every expert",
    ),
    "flash": _Revision(
        lambda shape, _: any(layer.window for layer in shape.layers),
        "on a GPU, a prefill with windows had no fused kernel",
    ),
    "step": _Revision(lambda *_: True, "on a GPU, another training step was timed than the one that ran"),
    "workspace": _Revision(lambda *_: True, "on a GPU, the memory could include a library's workspace"),
    "pattern": _Revision(needs_pattern, "proxies did not keep the pattern of their layers"),
    "windows": _Revision(
        lambda shape, contexts: scale_windows(shape, *contexts) != shape,
        "proxies' windows were not scaled to their context",
    ),
}
# Holds the revisions that change the reference shape, and with it every value that is relative to it.
_REFERENCE = "reference"


def proxy_revisions(
    conditions: Mapping[str, Any], contexts: tuple[int, int] | None, min_depth: int = MIN_DEPTH
) -> dict[str, Any]:
    """Those of a proxy under these conditions. One that is trained has `contexts` to scale windows by."""
    revisions: dict[str, Any] = {}
    if shrinking := conditions.get("shrinking"):  # a ladder's costs have the vocabulary as well
        revisions["pattern"] = shrinking[0] if isinstance(shrinking, list) else shrinking
        if min_depth > 1:
            revisions[_DEPTH] = revisions["pattern"]
    if contexts:
        revisions["windows"] = list(contexts)
    return revisions


def with_reference(revisions: Revisions, reference: Shape) -> dict[str, Any]:
    """The revisions of a metric whose values are relative to this shape's."""
    own = for_shape(revisions, reference)
    return {**revisions, _REFERENCE: own} if own else dict(revisions)


def without_reference(revisions: Revisions) -> dict[str, Any]:
    return {name: setting for name, setting in revisions.items() if name != _REFERENCE}


def for_shape(revisions: Revisions, shape: Shape) -> dict[str, Any]:
    """Those that change this shape's value. One that only a later version knows is taken to change all."""
    return {
        name: setting
        for name, setting in revisions.items()
        if name not in _REVISIONS or _REVISIONS[name].changes(shape, setting)
    }


def differ_in_depth(first: Revisions, other: Revisions, shapes: Iterable[Shape]) -> bool:
    """Whether some of these shapes have a one-layer proxy with one set of revisions, and not the other."""
    if (_DEPTH in first) == (_DEPTH in other):
        return False
    revised = first if _DEPTH in first else other
    changes = (for_shape(revised, shape) for shape in shapes)
    return any(_DEPTH in {*changed, *changed.get(_REFERENCE, ())} for changed in changes)


def faults(stored: Revisions, current: Revisions, shapes: Iterable[Shape]) -> list[str]:
    """What is wrong with values of these shapes that were measured with the `stored` revisions."""
    missed = {name: setting for name, setting in current.items() if name not in stored}
    found: set[str] = set()
    for shape in shapes if missed else ():
        changed = for_shape(missed, shape)
        found.update(changed, changed.get(_REFERENCE, ()))
    return [revision.fault for name, revision in _REVISIONS.items() if name in found and revision.fault]
