"""Adding measurements to a stored search."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nas.client.handle import PathLike
from nas.client.progress import Watcher, watching
from nas.client.running import name_of
from nas.engine.changes import metric_changes
from nas.engine.launch import Order, launch
from nas.engine.plan import make_plan
from nas.errors import BadInput
from nas.pareto.names import MetricName
from nas.plugins import Objective
from nas.shape import Shape
from nas.spec import Spec, validate
from nas.store import Store


def evaluate(
    store: Store,
    name: str,
    objectives: Sequence[str | Objective],
    plugins: Sequence[PathLike],
    options: Mapping[str, Any] | None,
    serving: Mapping[str, Any] | None,
    all_trials: bool,
    replace: bool,
    progress: Watcher,
) -> list[str]:
    search = store.load(name)
    if not any(trial.state == "complete" for trial in search.trials):
        raise BadInput(f"the search {name!r} has no complete trial to measure; `nas resume` it first")
    names, folder = [MetricName.parse(name_of(each)) for each in objectives], Path(search.folder)
    table = search.spec.given()
    # The search's own plug-in files need not be here: the database may have come from another machine.
    table["plugins"] = [path for path in search.spec.plugins if (folder / path).is_file()]
    table["plugins"] += [Path(path).absolute() for path in plugins]
    table["run"] = {
        key: table["run"][key]
        for key in ("cpus_per_trial", "gpus_per_trial", "workers")
        if key in table["run"]
    }
    for settings in (table["serving"], *table["profile"].values()):
        settings.pop("timings", None)  # this machine is the one to be timed
    for each in names:
        if options:
            table["objective"].setdefault(each.objective, {}).update(options)
        if serving and each.profile is None:
            raise BadInput(f"other serving settings need a name of their own, such as {each}@laptop")
        if serving:
            table["profile"].setdefault(each.profile, {}).update(serving)

    with watching(progress) as notify:
        reference = Shape.from_dict(search.inputs["reference"])
        plan = make_plan(
            validate(Spec, table), folder, notify, only=list(map(str, names)), reference=reference
        )
        if plan.inputs["data"] and search.inputs["data"] not in (None, plan.inputs["data"]):
            raise BadInput(f"the corpus has changed since {name!r} ran; restore it, or start a new search")
        measured = (each.metric for each in plan.instruments.values() if search.has_values(each.name))
        changes = [change for new in measured for change in metric_changes(search.metrics[new.name], new)]
        if changes and not replace:
            raise BadInput(
                f"{name!r} has values that new ones would not compare with ({'; '.join(changes[:3])}). "
                "Measure under another name, such as latency@laptop, or drop the old values with --replace"
            )
        launch(
            Order(store.location, name, plan, evaluate=True, everything=all_trials or bool(changes)), notify
        )
    return list(map(str, names))
