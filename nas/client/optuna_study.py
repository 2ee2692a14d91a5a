"""A search as an Optuna study, for optuna-dashboard and Optuna's plots."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import optuna
import sqlalchemy as sa
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from nas.errors import BadInput
from nas.results.types import Trials
from nas.sampler.study import quiet
from nas.settings import PathLike
from nas.shape.summary import summary
from nas.store.database import OPTUNA_TABLES, Database

_DIRECTIONS = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}


@quiet()
def to_study(trials: Trials, storage: PathLike | None) -> optuna.Study:
    """In memory, or else copied whole into a new SQLite file, one of Optuna's, or PostgreSQL."""
    study = _build(trials, memory := InMemoryStorage())
    if storage is None:
        return study
    database, name = Database(storage), trials.search
    url, file = database.url.render_as_string(hide_password=False), database.file
    is_new = file is not None and not file.exists()
    if file is not None and not is_new:
        with database.reading() as connection:
            tables = set(sa.inspect(connection).get_table_names())
        if tables and not tables >= OPTUNA_TABLES:
            raise BadInput(f"{file} is a database, but not Optuna's, and is left as it is; name another file")
    try:
        optuna.copy_study(from_study_name=name, from_storage=memory, to_storage=url)
    except optuna.exceptions.DuplicatedStudyError:
        raise BadInput(f"{database} already holds a study named {name!r}; name another file") from None
    except BaseException as error:
        with suppress(Exception):  # the first error is the one to report
            if file is not None and is_new:
                file.unlink()
            else:
                optuna.delete_study(study_name=name, storage=url)
        if isinstance(error, sa.exc.SQLAlchemyError | optuna.exceptions.OptunaError | RuntimeError):
            raise BadInput(f"cannot write a study to {database}: {getattr(error, 'orig', error)}") from None
        raise
    return optuna.load_study(study_name=name, storage=url)


def _build(trials: Trials, storage: InMemoryStorage) -> optuna.Study:
    """Trials that have not ended are left out. Those that are not eligible break a constraint."""
    if not trials.objectives:
        raise BadInput(f"the search {trials.search!r} has not started")
    directions = [_DIRECTIONS[objective["goal"]] for objective in trials.objectives]
    study = optuna.create_study(storage=storage, study_name=trials.search, directions=directions)
    names = [objective["name"] for objective in trials.objectives]
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        study.set_metric_names(names)
    ended = [trial for trial in trials if trial.state not in ("queued", "running")]
    values = defaultdict(list)
    for trial in ended:
        for knob, value in (trial.knobs or {}).items():
            values[knob].append(value)
    distributions = {knob: _distribution(seen) for knob, seen in values.items()}
    states = {"complete": TrialState.COMPLETE, "stopped": TrialState.PRUNED}
    for trial in ended:
        facts = {
            "trial": trial.id,
            "shape": summary(trial.shape),
            "state": trial.state,
            "reason": trial.reason,
        }
        frozen = optuna.trial.create_trial(
            state=states.get(trial.state, TrialState.FAIL),
            values=[trial.metrics[name].value for name in names] if trial.state == "complete" else None,
            params=dict(trial.knobs or {}),
            distributions={knob: distributions[knob] for knob in trial.knobs or ()},
            user_attrs=facts | {name: estimate.value for name, estimate in trial.metrics.items()},
            constraints={"limits": 0.0 if trial.eligible else 1.0},
        )
        study.add_trial(frozen)
    return study


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    """The smallest one that holds these values."""
    kinds = set(map(type, values))
    if kinds <= {int}:
        return IntDistribution(min(values), max(values))
    if kinds <= {int, float}:
        return FloatDistribution(min(values), max(values))
    return CategoricalDistribution(list(dict.fromkeys(values)))
