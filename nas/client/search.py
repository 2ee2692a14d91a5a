"""A stored search, and the questions that it answers. None of them loads PyTorch, Ray or a plug-in."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas.client.backend import PAGE, Backend, connect
from nas.client.portable import name_of
from nas.client.progress import Watcher, watching
from nas.client.waiting import see_through
from nas.errors import BadInput, NotFound
from nas.metric_names import MetricName
from nas.plugins import Objective
from nas.results.compare import Comparison, compare
from nas.results.query import Query, listed, only
from nas.results.types import Check, Trial, Trials
from nas.settings import PathLike
from nas.shape import Shape
from nas.spec.schema import STORED, Spec
from nas.units import parse_duration, parse_fraction

if TYPE_CHECKING:
    import optuna

    from nas.export import Exported
    from nas.scaling import Savings

Texts = str | Iterable[str] | None

_CANCEL_SECONDS = 60


class Search:
    """A search in a database or on a service. Every call reads it anew, so a running one can be watched."""

    name: str

    def __init__(self, name: str, backend: Backend) -> None:
        self.name, self._backend = name, backend

    def __repr__(self) -> str:
        return f"<Search {self.name!r} in {self._backend}>"

    @property
    def state(self) -> str:
        """`queued`, `running`, `finished`, `interrupted`, `cancelled` or `failed`."""
        return str(self.summary()["state"])

    @property
    def spec(self) -> Spec:
        """The spec that it was last run with."""
        return Spec.model_validate(self.summary()["spec"], context=STORED)

    def summary(self) -> dict[str, Any]:
        """The search's state, spec, counts of trials, metrics and environment."""
        return self._backend.summary(self.name)

    def front(
        self, where: Texts = None, objectives: Texts = None, *, ranks: int = 1, joint: Texts = None
    ) -> Trials:
        """Of the complete trials that meet the spec's limits and `where`, those that no other beats.

        If there are none, the first warning names the nearest miss. `ranks` adds the next-best fronts.
        `joint` names other searches to take the front over too; BadInput says why if they do not compare.
        """
        return self._backend.front(
            self.name, Query(listed(where), listed(objectives, ","), listed(joint), ranks)
        )

    def pick(
        self,
        where: Texts = None,
        weights: Mapping[str, float] | None = None,
        *,
        best: str | None = None,
        knee: bool = False,
        joint: Texts = None,
    ) -> Trial:
        """The member of the front with the best score. Raises NoMatch if no trial meets `where`.

        Objectives weigh the same by default. Once `weights` is given, those left out weigh nothing.
        Or ask for the `best` in one metric, or for the `knee`.
        """
        query = Query(listed(where), joint=listed(joint), weights=only(best, weights), knee=knee)
        return self._backend.pick(self.name, query)

    def trials(self) -> Trials:
        """Every trial, in the order proposed."""
        page = self._backend.trials(self.name, None, PAGE, ())
        trials = list(page)
        while page.next is not None:
            page = self._backend.trials(self.name, page.next, PAGE, ())
            trials += page
        return replace(page, trials=trials)

    def trial(self, id: int) -> Trial:
        """One trial. Raises NotFound if there is none with that id."""
        return self._backend.trial(self.name, self._checked(id))

    def shape(self, id: int) -> Shape:
        """A trial's shape."""
        return self._backend.shape(self.name, self._checked(id))

    def measurements(self, id: int) -> list[dict[str, Any]]:
        """A trial's raw measurements, with their samples and details, such as learning curves."""
        return self._backend.measurements(self.name, self._checked(id))

    def check(self, where: Texts = None, against: str | None = None, tolerance: float | str = "5%") -> Check:
        """Whether the search is finished and sound, and some trial surely meets the limits and `where`.

        With `against`, also whether its front has lost at most `tolerance` of that search's hypervolume.
        """
        return self._backend.check(self.name, Query(listed(where)).where, against, parse_fraction(tolerance))

    def compare(self, trial: int | None = None, against: int | None = None) -> Comparison:
        """One trial less another, in every metric. By default, the recommended one and the baseline."""
        return compare(*self._pair(trial, against), self.summary()["metrics"])

    def savings(
        self, trial: int | None = None, against: int | None = None, loss: float | None = None
    ) -> "Savings":
        """What a trial's kind of shape saves at equal loss, from the ladders of it and another trial.

        By default they are the recommended one and the baseline, at a loss in the middle of both ladders.
        """
        from nas.results.savings import savings

        return savings(*self._pair(trial, against), self.summary()["metrics"], self.measurements, loss)

    def wait(self, timeout: float | str | None = None, *, progress: Watcher = True) -> "Search":
        """Return once the search is finished, or raise why it is not. After `timeout`, StillRunning."""
        seconds = None if timeout is None else parse_duration(timeout)
        with watching(progress) as notify:
            see_through(self._backend, self.name, notify, timeout=seconds)
        return self

    def cancel(self) -> "Search":
        """Stop the search, wherever it runs, and wait up to a minute for that. Finished trials are kept."""
        self._backend.cancel(self.name)
        end = time.monotonic() + _CANCEL_SECONDS
        while self.summary()["active"] and time.monotonic() < end:
            time.sleep(0.2)
        return self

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

        An expensive objective goes only to the trials that the search repeated, by default the front and the
        baseline, unless `all_trials` is set. `serving` defines the profile of a name like `latency@laptop`.
        `replace` drops a metric's stored values if its code, options or conditions have changed.
        """
        wanted = [objective] if isinstance(objective, str | Objective) else objective
        names = [str(MetricName.parse(name_of(each))) for each in wanted]
        asked = {
            "objectives": names,
            "plugins": list(map(self._backend.path, plugins)),
            "options": dict(options or {}),
            "serving": dict(serving or {}),
            "all_trials": all_trials,
            "replace": replace,
        }
        with watching(progress) as notify:
            if self._backend.run(self.name, {"evaluate": asked}, notify, detach=False):
                see_through(self._backend, self.name, notify, kind="evaluate")
        return self.front(objectives=list(dict.fromkeys([*self.spec.objectives, *names])))

    def export(
        self, to: PathLike, trial: int | None = None, *, weights: bool = False, config_only: bool = False
    ) -> "Exported":
        """Write a trial, by default the recommended one, as a Hugging Face model folder.

        Its weights are freshly initialised, or with `weights` those of the trained proxy.
        """
        from nas.client.exporting import export

        chosen = self.pick() if trial is None else self.trial(trial)
        context = self.spec.serving.resolve(gpu=False).context
        return export(self._backend, chosen, context, self.front().warnings, Path(to), weights, config_only)

    def report(self, to: PathLike | None = None) -> Path:
        """Write the dashboard's views as one HTML file, by default named after the search."""
        from nas.report import report_html

        path = Path(re.sub(r"[^\w.-]+", "_", self.name).lstrip(".-")[:60] + ".html" if to is None else to)
        text = report_html(self._backend.overview(self.name))
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror}") from None
        return path

    def to_optuna(self, storage: PathLike | None = None) -> "optuna.Study":
        """A copy as an Optuna study: in memory, or in a SQLite file or at a URL for optuna-dashboard."""
        from nas.client.study import to_study

        return to_study(self.trials(), storage)

    def _pair(self, trial: int | None, against: int | None) -> tuple[Trial, Trial]:
        ours = self.pick() if trial is None else self.trial(trial)
        if (theirs := self.front().baseline if against is None else self.trial(against)) is None:
            raise BadInput(f"the search {self.name!r} has no baseline; name a trial with --against")
        if ours.id == theirs.id:
            raise BadInput(
                f"trial {ours.id} would be compared with itself; name another with --trial or --against"
            )
        return ours, theirs

    def _checked(self, id: int) -> int:
        if not 0 < id < 2**31:
            raise NotFound(f"the search {self.name!r} has no trial {id}; trials are numbered from 1")
        return id


def load(name: str, *, db: PathLike | None = None, server: str | None = None) -> Search:
    """A stored search. `db` is a path or a URL; by default NAS_SERVER's service, NAS_DB, or ./nas.db."""
    backend = connect(db, server)
    backend.summary(name)
    return Search(name, backend)


def searches(*, db: PathLike | None = None, server: str | None = None) -> list[Search]:
    """Every stored search, the oldest first."""
    backend = connect(db, server)
    return [Search(each["name"], backend) for each in summaries_of(backend)]


def summaries_of(backend: Backend) -> list[dict[str, Any]]:
    page = backend.searches(None, PAGE)
    found = list(page["searches"])
    while page["next"] is not None:
        page = backend.searches(page["next"], PAGE)
        found += page["searches"]
    return found


def delete(name: str, *, db: PathLike | None = None, server: str | None = None) -> None:
    """Remove a search, its checkpoints, and the measurements that no other search uses."""
    connect(db, server).delete(name)
