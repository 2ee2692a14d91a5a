"""What a measurement records about its proxy, so that a twin can share it.

Twins are shapes that have the same proxy.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from nas.engine.measure.request import Request
from nas.hashing import digest
from nas.plugins.metric import Outcome

_KEY = "proxy_run"
_TOO_SHALLOW = (
    "The proxy is too small to keep the shape's relative depth, its width schedule or its kinds of layer. "
    "Raise proxy.params, an automatic plan's run.compute, or the ladder's smallest size."
)
_OFF_SIZE = (
    "Rounding made the proxy far larger or smaller than the others' scale, which moves its own loss. "
    "Compare by loss_gap, which corrects for that, or raise proxy.params."
)
_WINDOW_TOO_WIDE = (
    "A window is under two tokens when scaled from serving.context to proxy.context, so the proxy's is "
    "wider than its share. Raise proxy.context."
)


class ProxyRecord(NamedTuple):
    """Stored among a measurement's details.

    Attributes:
        id: Equal for twins.
        read_target: The objective looked at the full-size shape, so its result does not hold for a twin.
        files: With `needs="trained"`, the weights and the checkpoint, within the search's files.
        shared_from: The id of the twin that was trained, if this shape was not.
    """

    id: str
    read_target: bool
    files: list[str]
    shared_from: str | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> "ProxyRecord | None":
        stored = outcome.details.get(_KEY)
        try:
            return cls(**stored) if stored else None
        except TypeError:  # the objective's own detail, or that of a later version
            return None


def run_id(request: Request) -> str | None:
    """Equal for the requests of twins, at any length and seed. None if the objective trains no proxy."""
    objective, fidelity = request.objective, request.fidelity
    if objective.source != "proxy" or objective.metric.cost != "expensive":
        return None
    shapes = [request.shape]
    if request.context.proxy.equal != "tokens":  # the reference's proxy then sets the length
        shapes.append(request.context.reference)
    return digest([fidelity.proxy_shape(shape).id for shape in shapes])


def with_proxy(outcome: Outcome, request: Request, read_target: bool) -> Outcome:
    """Add what twins need, the sizes that a scaling law is fitted on, and what the proxy does not show."""
    details: dict[str, Any] = dict(outcome.details)
    if outcome.state != "failed" and (id := run_id(request)):
        read_target = read_target and not _told_to_train_the_proxy(request)
        details[_KEY] = ProxyRecord(id, read_target, request.proxy_files)._asdict()
    if outcome.source != "proxy":
        return replace(outcome, details=details)
    shrinking, small = request.fidelity.shrinking, request.fidelity.proxy_shape(request.shape)
    details["proxy"] = {"depth": small.depth, "width": small.mean_width, "params": small.params.total}
    warnings = list(outcome.warnings)
    if shrinking and shrinking.too_shallow_for(request.shape):
        warnings.append(_TOO_SHALLOW)
    if shrinking and shrinking.off_size_for(request.shape):
        warnings.append(_OFF_SIZE)
    if request.fidelity.blurs_windows(request.shape):
        warnings.append(_WINDOW_TOO_WIDE)
    return replace(outcome, details=details, warnings=warnings)


def shared(outcome: Outcome, trained: str, request: Request) -> Outcome:
    """The outcome of the twin with the id `trained`, as that of the request's own shape, at no cost."""
    warnings = [text for text in outcome.warnings if text not in (_TOO_SHALLOW, _OFF_SIZE, _WINDOW_TOO_WIDE)]
    own = with_proxy(replace(outcome, warnings=warnings, seconds=0.0), request, read_target=False)
    return replace(own, details=own.details | {_KEY: own.details[_KEY] | {"shared_from": trained}})


def _told_to_train_the_proxy(request: Request) -> bool:
    """`command` passes both shapes to its program. As the trainer of a smaller proxy, that needs only one."""
    metric, shrinking = request.objective.metric, request.fidelity.shrinking
    scaled_down = shrinking is not None and shrinking.factor < 1
    return scaled_down and (metric.objective, metric.role) == ("command", "quality")
