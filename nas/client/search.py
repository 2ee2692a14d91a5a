"""A stored search: queries, evaluation and export. Queries load no PyTorch, Ray or plug-in."""

import os
import re
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas import serialization
from nas.arguments import checked
from nas.client.backend import PAGE, Backend, Evaluation
from nas.client.progress import Watcher, wait_for, watching
from nas.errors import BadInput, NotFound, about
from nas.metric_names import MetricName
from nas.plugins import Objective
from nas.plugins.registry import define
from nas.results import schemas
from nas.results.check import with_regression
from nas.results.compare import Comparison, compare
from nas.results.query import Query, as_tuple, pick_weights
from nas.results.regression import Tolerance, Tolerances, read_front
from nas.results.types import Check, Trial, Trials
from nas.settings import EXPORT_FORMATS, ExportFormat, PathLike
from nas.shape import Shape
from nas.shape.summary import summary
from nas.spec.schema import STORED, Spec
from nas.spec.values import plain_values
from nas.text import expand_home
from nas.units import parse_duration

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
    def flags(self) -> Sequence[str]:
        """The flags with which a command finds this search's database or service."""
        return self._backend.flags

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
        return dict(self._backend.summary(self.name))

    @checked
    def front(
        self, where: Texts = None, objectives: Texts = None, *, ranks: int = 1, joint: Texts = None
    ) -> Trials:
        """Of the complete trials that meet the spec's limits and `where`, those that no other beats.

        If there are none, the first warning names the nearest miss. `ranks` adds the next-best fronts.
        `joint` names other searches to take the front over too; BadInput says why if they do not compare.
        """
        return self._backend.front(
            self.name, Query(as_tuple(where), as_tuple(objectives, ","), as_tuple(joint), ranks)
        )

    @checked
    def pick(
        self,
        where: Texts = None,
        weights: Mapping[str, float] | None = None,
        *,
        best: str | None = None,
        knee: bool = False,
        joint: Texts = None,
    ) -> Trial:
        """The recommended member of the front, with `why`. Raises NoMatch if no trial meets `where`.

        With `weights`, it is the one with the best score, and objectives that are left out weigh nothing.
        Or ask for the `best` in one metric, or for the `knee`.
        """
        query = Query(as_tuple(where), joint=as_tuple(joint), weights=pick_weights(best, weights), knee=knee)
        return self._backend.pick(self.name, query)

    def trials(self) -> Trials:
        """Every trial, in the order proposed."""
        page = self._backend.trials(self.name, None, PAGE, ())
        trials = list(page)
        while page.next is not None:
            page = self._backend.trials(self.name, page.next, PAGE, ())
            trials += page
        return replace(page, trials=trials)

    @checked
    def trial(self, id: int) -> Trial:
        """One trial. Raises NotFound if there is none with that id."""
        return self._backend.trial(self.name, self._valid_id(id))

    @checked
    def shape(self, id: int) -> Shape:
        """A trial's shape."""
        return self._backend.shape(self.name, self._valid_id(id))

    @checked
    def measurements(self, id: int) -> list[dict[str, Any]]:
        """A trial's raw measurements, with their samples and details, such as learning curves."""
        return self._backend.measurements(self.name, self._valid_id(id))

    @checked
    def check(
        self,
        where: Texts = None,
        against: PathLike | Trials | None = None,
        tolerance: Tolerance = "5%",
        *,
        across_changes: bool = False,
    ) -> Check:
        """Whether the search is finished and sound, and some trial surely meets the limits and `where`.

        With `against`, also whether no shape of that front has got worse in any objective by more than
        `tolerance`, such as `5%` or `5%,loss=0.5%`. It is a search's name, a front, or the file of its JSON.
        `across_changes` compares although the data, the recipe or a plug-in has changed.
        """
        conditions, tolerances = Query(as_tuple(where)).where, Tolerances.parse(tolerance)
        if against is None or isinstance(against, str):
            try:
                return self._backend.check(self.name, conditions, against, tolerances, across_changes)
            except NotFound:
                if against is None or not (against.endswith(".json") or os.path.exists(against)):  # noqa: PTH110
                    raise
        then = against if isinstance(against, Trials) else read_front(expand_home(against))
        found = self._backend.check(self.name, conditions, None, tolerances, across_changes)
        if found.findings[0]["verdict"] != "pass":
            return found
        front = self.front(conditions)
        members = {trial.id for trial in front}
        others = [replace(trial, rank=None) for trial in self.trials() if trial.id not in members]
        now = replace(front, trials=[*front, *others])
        return with_regression(found, now, then, [*self.spec.limits, *conditions], tolerances, across_changes)

    @checked
    def compare(self, trial: int | None = None, against: int | None = None) -> Comparison:
        """One trial minus another, in every metric. By default, the recommended one and the baseline.

        If those are the same, the front's best other member in the first objective is taken.
        """
        return compare(*self._pair(trial, against), self.summary()["metrics"])

    @checked
    def savings(
        self, trial: int | None = None, against: int | None = None, loss: float | None = None
    ) -> "Savings":
        """What a trial's kind of shape saves over another's at equal loss, at full size and on a ladder.

        By default they are the recommended one and the baseline. Ladders are compared at `loss`, by default
        the middle of both.
        """
        from nas.results.savings import savings  # slow to import

        return savings(*self._pair(trial, against), self.summary()["metrics"], self.measurements, loss)

    @checked
    def wait(self, timeout: float | str | None = None, *, progress: Watcher = True) -> "Search":
        """Return once the search is finished, or raise why it is not. After `timeout`, StillRunning."""
        with about("timeout"):
            seconds = None if timeout is None else parse_duration(timeout)
        with watching(progress) as notify:
            wait_for(self._backend, self.name, notify, timeout=seconds)
        return self

    def cancel(self) -> "Search":
        """Stop the search, wherever it runs, and wait up to a minute for that. Finished trials are kept."""
        self._backend.cancel(self.name)
        end = time.monotonic() + _CANCEL_SECONDS
        while self.summary()["active"] and time.monotonic() < end:
            time.sleep(0.2)
        return self

    @checked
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
        names = [str(MetricName.parse(objective_name(one))) for one in wanted]
        # Only a service validates the request, as it would any other client's.
        request = Evaluation.model_construct(
            objectives=names,
            plugins=list(map(self._backend.path, plugins)),
            options=plain_values(options or {}, "options"),
            serving=plain_values(serving or {}, "serving"),
            all_trials=all_trials,
            replace=replace,
        )
        with watching(progress) as notify:
            if self._backend.evaluate(self.name, request, notify):
                wait_for(self._backend, self.name, notify, kind="evaluate")
        return self.front(objectives=list(dict.fromkeys([*self.spec.objectives, *names])))

    @checked
    def export(
        self,
        to: PathLike,
        trial: int | None = None,
        *,
        weights: bool = False,
        config_only: bool = False,
        format: ExportFormat = "hf",
        quant: str | None = None,
        tokenizer: PathLike | None = None,
    ) -> "Exported":
        """Write a trial, by default the recommended one, for transformers, llama.cpp or ONNX Runtime.

        Its weights are freshly initialised, or with `weights` those of the trained proxy. `quant` is by
        default the one that the search used in that runtime. `tokenizer`, a path or a Hugging Face name,
        takes the place of the search's.
        """
        from nas.engine.measure.request import preload_torch

        preload_torch()
        from nas.engine.measure.checkpoints import load_proxy
        from nas.export import write_model
        from nas.export.tokenizer import replacement
        from nas.results.hand_off import hand_off

        chosen = self.pick() if trial is None else self.trial(trial)
        shape, state, notes = chosen.shape, None, []
        if weights:
            with tempfile.TemporaryDirectory() as scratch:
                proxy = load_proxy(self._backend.weights(self.name, chosen.id, Path(scratch)))
            if proxy is None:
                raise BadInput(f"the trained proxy of trial {chosen.id} is damaged; export without --weights")
            shape, state = proxy.model.shape, proxy.model.state_dict()
        if shape != chosen.shape:
            notes.append(
                f"This is the proxy, {summary(shape)}, with the tokenizer's vocabulary. The target is "
                f"{summary(chosen.shape)}, with a vocabulary of {chosen.shape.vocab:,}."
            )
        own = self._backend.tokenizer(self.name)
        tokenizer_json = own["tokenizer"]
        special_tokens = own.get("special_tokens")  # an older service sends none
        if tokenizer is not None:
            with about("tokenizer"):
                trained_with = tokenizer_json if weights else None
                tokenizer_json, special_tokens = replacement(os.fspath(tokenizer), shape, trained_with)
        settings = [*(metric.conditions for metric in chosen.metrics.values()), self.spec.serving.given()]
        served: Any = next(
            (found for found in settings if EXPORT_FORMATS.get(str(found.get("runtime"))) == format), {}
        )
        return write_model(
            shape,
            Path(to),
            context=served.get("context") or self.spec.serving.resolve(gpu=False).context,
            tokenizer_json=tokenizer_json,
            special_tokens=special_tokens,
            format=format,
            quant=served.get("quant") if quant is None else quant,
            dtype="float16" if format == "onnx" and served.get("dtype") == "float16" else "float32",
            card=hand_off(chosen, self.front(), self.spec, self.summary()["metrics"], notes),
            weights=state,
            config_only=config_only,
            like=self._backend.base_config(self.name, chosen.id)["config"],
        )

    @checked
    def report(self, to: PathLike | None = None) -> Path:
        """Write the dashboard's views as one HTML file, by default named after the search."""
        from nas.report import REPORT_FILE, report_html

        path = Path(re.sub(r"[^\w.-]+", "_", self.name).lstrip(".-")[:60] + ".html" if to is None else to)
        overview = serialization.to_dict(self._backend.overview(self.name))
        REPORT_FILE.write(path, report_html(overview, self.flags))
        return path

    @checked
    def to_optuna(self, storage: PathLike | None = None) -> "optuna.Study":
        """A copy as an Optuna study: in memory, or in a SQLite file or at a URL for optuna-dashboard."""
        from nas.client.optuna_study import to_study

        return to_study(self.trials(), storage)

    def _pair(self, trial: int | None, against: int | None) -> tuple[Trial, Trial]:
        ours, front = self.pick() if trial is None else self.trial(trial), self.front()
        if (theirs := front.baseline if against is None else self.trial(against)) is None:
            raise BadInput(f"the search {self.name!r} has no baseline; name a trial with --against")
        if trial is None and ours.id == theirs.id:
            ours = next((member for member in front if member.id != theirs.id), ours)
        if ours.id == theirs.id:
            raise BadInput(
                f"trial {ours.id} would be compared with itself; name another with --trial or --against"
            )
        return ours, theirs

    def _valid_id(self, id: int) -> int:
        if not 0 < id < 2**31:
            raise NotFound(f"the search {self.name!r} has no trial {id}; trials are numbered from 1")
        return id


def summaries_of(backend: Backend) -> list[schemas.Search]:
    page = backend.searches(None, PAGE)
    found = list(page["searches"])
    while page["next"] is not None:
        page = backend.searches(page["next"], PAGE)
        found += page["searches"]
    return found


def objective_name(objective: str | Objective) -> str:
    """The name by which a spec refers to an objective. One that a script defines is registered under it."""
    if not isinstance(objective, Objective):
        return objective
    define("objective", objective.name, objective)
    return objective.name
