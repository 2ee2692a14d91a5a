"""A stored search, and the questions that it answers. None of them loads PyTorch, Ray or a plug-in."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from nas.client.caveats import caveats, nearest_miss
from nas.client.progress import Watcher
from nas.client.results import Presenter, Trial, Trials
from nas.errors import BadInput, NoMatch
from nas.pareto.where import Condition, parse_conditions
from nas.plugins import Objective
from nas.shape import Shape
from nas.spec import Spec
from nas.store import SearchRecord, Standings, Store, TrialRecord
from nas.store.records import TrialState

if TYPE_CHECKING:
    from nas.export import Exported

PathLike = str | os.PathLike[str]
Where = str | Iterable[str] | None


class Search:
    """A search in a database. Every call reads it anew, so a running one can be watched."""

    def __init__(self, name: str, store: Store) -> None:
        self.name, self._store = name, store

    def __repr__(self) -> str:
        return f"<Search {self.name!r} in {self._store.database}>"

    @property
    def state(self) -> str:
        return self._store.load(self.name).state

    @property
    def spec(self) -> Spec:
        return self._store.load(self.name).spec

    def summary(self) -> dict[str, Any]:
        """The search's state, spec, counts of trials, metrics and environment."""
        search = self._store.load(self.name)
        standings, states = Standings(search), Counter(trial.state for trial in search.trials)
        readings = [reading for trial in search.trials for reading in trial.readings]
        return {
            "name": search.name,
            "state": search.state,
            "spec": search.spec.to_dict(),
            "counts": {state: states[state] for state in get_args(TrialState)},
            "reason": search.reason,
            "created": search.created.isoformat(timespec="seconds"),
            "trials_wanted": search.trials_wanted,
            "front": sorted(search.front),
            "measurements": len(readings),
            "reused": sum(reading.reused for reading in readings),
            "seconds": search.seconds,
            "compute_seconds": search.compute,
            "data_fingerprint": search.inputs["data"],
            "metrics": {
                name: asdict(metric) | {"noise": noise.sd if (noise := standings.noise(name)).dof else None}
                for name, metric in search.metrics.items()
            },
            "environment": search.environment,
        }

    def front(self, where: Where = None, objectives: str | Sequence[str] | None = None) -> Trials:
        """Of the complete trials that meet the spec's limits and `where`, those that no other beats.

        If there are none, the first warning names the nearest miss.
        """
        return _answer(self._store.load(self.name), where, objectives, only_front=True)

    def trials(self) -> Trials:
        """Every trial, in the order proposed."""
        return _answer(self._store.load(self.name), None, None, only_front=False)

    def trial(self, id: int) -> Trial:
        search = self._store.load(self.name)
        standings = Standings(search)
        return Presenter(standings, standings.objectives, ()).trial(_find(search, id))

    def shape(self, id: int) -> Shape:
        return _find(self._store.load(self.name), id).shape

    def measurements(self, id: int) -> list[dict[str, Any]]:
        """A trial's raw measurements, with their samples and details, such as learning curves."""
        search = self._store.load(self.name)
        return [
            {"metric": each.metric, "tokens": each.tokens, "seed": each.seed, "reused": each.reused}
            | asdict(replace(each.outcome, details=self._store.details(each)))
            | {"conditions": search.metrics[each.metric].conditions}
            for each in _find(search, id).readings
        ]

    def pick(self, where: Where = None, weights: Mapping[str, float] | None = None) -> Trial:
        """The member of the front with the best score. Raises NoMatch if no trial meets `where`.

        Objectives weigh the same by default. Once `weights` is given, those left out weigh nothing.
        """
        standings = Standings(self._store.load(self.name))
        conditions, weighed = _conditions(standings, where), _weights(standings, weights)
        presenter = Presenter(standings, list(weighed), conditions)
        if not presenter.front:
            raise NoMatch(nearest_miss(standings, list(weighed), conditions))
        return presenter.trial(standings.choose(presenter.front, weighed, presenter.front))

    def evaluate(
        self,
        objective: str | Objective | Sequence[str | Objective],
        *,
        plugins: Sequence[PathLike] = (),
        options: Mapping[str, Any] | None = None,
        serving: Mapping[str, Any] | None = None,
        all_trials: bool = False,
        replace: bool = False,
        progress: Watcher = True,
    ) -> Trials:
        """Measure the complete trials with more objectives, and return the front with those included.

        An expensive objective goes only to the front and the baseline, whose trained proxies are kept,
        unless `all_trials` is set. `serving` defines the profile of a name like `latency@laptop`.
        `replace` drops a metric's stored values if its code, options or conditions have changed.
        """
        from nas.client.evaluating import evaluate

        wanted = [objective] if isinstance(objective, str | Objective) else objective
        names = evaluate(
            self._store, self.name, wanted, plugins, options, serving, all_trials, replace, progress
        )
        return self.front(objectives=list(dict.fromkeys([*self.spec.objectives, *names])))

    def export(
        self, to: PathLike, trial: int | None = None, *, weights: bool = False, config_only: bool = False
    ) -> "Exported":
        """Write a trial, by default the recommended one, as a Hugging Face model folder.

        Its weights are freshly initialised, or with `weights` those of the trained proxy.
        """
        from nas.client.exporting import export

        chosen = self.pick() if trial is None else self.trial(trial)
        return export(self._store, self.name, chosen, self.front().warnings, Path(to), weights, config_only)


def load(name: str, *, db: PathLike | None = None) -> Search:
    """A stored search. `db` is a path or a URL; by default `NAS_DB`, or else `./nas.db`."""
    store = Store(db)
    store.load(name)
    return Search(name, store)


def searches(*, db: PathLike | None = None) -> list[Search]:
    """Every stored search, the oldest first."""
    store = Store(db)
    return [Search(name, store) for name in store.names()]


def delete(name: str, *, db: PathLike | None = None) -> None:
    """Remove a search, its checkpoints, and the measurements that no other search uses."""
    Store(db).delete(name)


def _find(search: SearchRecord, id: int) -> TrialRecord:
    if not 1 <= id <= len(search.trials):
        raise BadInput(
            f"the search {search.name!r} has no trial {id}; its trials run from 1 to {len(search.trials)}"
        )
    return search.trials[id - 1]


def _conditions(standings: Standings, where: Where) -> list[Condition]:
    conditions = [
        replace(each, name=standings.resolve(each.name, facts=True)) for each in parse_conditions(where)
    ]
    for each in conditions:
        each.threshold(standings.unit(each.name))
    return conditions


def _weights(standings: Standings, weights: Mapping[str, float] | None) -> dict[str, float]:
    if not weights:
        return dict.fromkeys(standings.objectives, 1.0)
    for name, weight in weights.items():
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise BadInput(f"the weight of {name} must be a number from zero up, not {weight!r}")
    if not any(weights.values()):
        raise BadInput("at least one weight must be above zero")
    return dict.fromkeys(standings.objectives, 0.0) | {
        standings.resolve(name): each for name, each in weights.items()
    }


def _answer(
    search: SearchRecord, where: Where, objectives: str | Sequence[str] | None, only_front: bool
) -> Trials:
    standings = Standings(search)
    listed = objectives.split(",") if isinstance(objectives, str) else objectives
    names = list(dict.fromkeys(standings.resolve(name.strip()) for name in listed or standings.objectives))
    conditions, equal = _conditions(standings, where), dict.fromkeys(names, 1.0)
    presenter = Presenter(standings, names, conditions)
    front = sorted(presenter.front, key=lambda trial: standings.points([trial], names))
    stock = standings.front(names, [*conditions, Condition("stock", "==", "true")])
    miss = [] if front else [nearest_miss(standings, names, conditions)]
    return Trials(
        search=search.name,
        objectives=[
            {"name": name, "unit": standings.unit(name), "goal": standings.goal(name)} for name in names
        ],
        trials=[presenter.trial(trial) for trial in (front if only_front else search.trials)],
        recommended=presenter.trial(standings.choose(presenter.front, equal, front)) if front else None,
        best_stock=presenter.trial(standings.choose(stock, equal, front)) if stock else None,
        baseline=presenter.trial(presenter.baseline) if presenter.baseline else None,
        reused=sum(reading.reused for trial in search.trials for reading in trial.readings),
        warnings=miss + caveats(standings, names, front),
    )
