"""A search as an Optuna study, for optuna-dashboard and Optuna's plots."""

import warnings
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from nas.errors import BadInput
from nas.results.types import Trial, Trials
from nas.sampler.study import quiet
from nas.settings import PathLike
from nas.shape.summary import summary
from nas.store.database import Database

_STATES = {"complete": TrialState.COMPLETE, "stopped": TrialState.PRUNED}


@quiet()
def to_study(trials: Trials, storage: PathLike | None) -> optuna.Study:
    """Trials that have not ended are left out. Those that may not be on the front break a constraint."""
    if not trials.objectives:
        raise BadInput(f"the search {trials.search!r} has not started")
    database = None if storage is None else Database(storage)
    try:
        study = optuna.create_study(
            storage=None if database is None else database.url.render_as_string(hide_password=False),
            study_name=trials.search,
            directions=["minimize" if each["goal"] == "min" else "maximize" for each in trials.objectives],
        )
    except optuna.exceptions.DuplicatedStudyError:
        raise BadInput(
            f"{database} already holds a study named {trials.search!r}; name another file"
        ) from None
    except (SQLAlchemyError, RuntimeError) as error:
        raise BadInput(f"cannot write a study to {database}: {getattr(error, 'orig', error)}") from None
    names = [each["name"] for each in trials.objectives]
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        study.set_metric_names(names)
    ended = [each for each in trials if each.state not in ("queued", "running")]
    knobs = {knob for each in ended for knob in each.knobs or ()}
    spans = {
        knob: _span([each.knobs[knob] for each in ended if each.knobs and knob in each.knobs])
        for knob in knobs
    }
    study.add_trials(_frozen(each, names, spans) for each in ended)
    return study


def _span(values: Sequence[Any]) -> BaseDistribution:
    kinds = set(map(type, values))
    if kinds <= {int}:
        return IntDistribution(min(values), max(values))
    if kinds <= {int, float}:
        return FloatDistribution(min(values), max(values))
    return CategoricalDistribution(list(dict.fromkeys(values)))


def _frozen(trial: Trial, names: Sequence[str], spans: dict[str, BaseDistribution]) -> FrozenTrial:
    state = _STATES.get(trial.state, TrialState.FAIL)
    facts = {"trial": trial.id, "shape": summary(trial.shape), "state": trial.state, "reason": trial.reason}
    return optuna.trial.create_trial(
        state=state,
        values=[trial.metrics[name].value for name in names] if state == TrialState.COMPLETE else None,
        params=dict(trial.knobs or {}),
        distributions={knob: spans[knob] for knob in trial.knobs or ()},
        user_attrs=facts | {name: each.value for name, each in trial.metrics.items()},
        constraints={"limits": 0.0 if trial.eligible else 1.0},
    )
