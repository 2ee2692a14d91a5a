"""Plug-ins that a script defines: naming them in a spec, and knowing when they cannot come along."""

from nas.errors import BadInput
from nas.metric_names import MetricName
from nas.pareto.where import parse_conditions
from nas.plugins import Objective
from nas.plugins.registry import define, scripted
from nas.spec import Spec


def name_of(objective: str | Objective) -> str:
    if not isinstance(objective, Objective):
        return objective
    define("objective", objective.name, objective)
    return objective.name


def objectives_of(spec: Spec) -> set[str]:
    """Every name that the spec measures or limits, without field or profile."""
    names = [*spec.objectives, *spec.track, *(each.name for each in parse_conditions(spec.limits))]
    return {MetricName.parse(name).objective for name in names}


def require_portable(spec: Spec) -> None:
    """A job runner has installed plug-ins and files, but not the caller's script."""
    used = {*objectives_of(spec), *(table.use for table in spec.objective.values() if table.use)}
    own = sorted(name for name in used if scripted("objective", name))
    if scripted("space", spec.space.kind):
        own.append(spec.space.kind)
    runtimes = (table.runtime for table in [spec.serving, *spec.profile.values()])
    own += [name for name in runtimes if name and scripted("runtime", name)]
    if own and not spec.plugins:
        raise BadInput(
            f"{own[0]} is defined in this script, which a job runner cannot reach; "
            "move it to a file, and name that in plugins"
        )
