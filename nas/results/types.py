"""The public result classes. Their JSON forms and OpenAPI schemas are derived from their fields."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, overload

from pydantic import Field, PlainSerializer, computed_field, with_config

from nas import serialization
from nas.arguments import checked
from nas.metric_names import MetricName
from nas.pareto.estimate import Difference, Estimate
from nas.pareto.gap import further_names, gaps_among
from nas.results import notebook, schemas
from nas.shape import Layer, Params, Shape
from nas.shape.layer import BASIC_FIELDS
from nas.shape.summary import summary
from nas.store.records import TrialState

if TYPE_CHECKING:
    import pandas
    from plotly.graph_objects import Figure

_AS_SHAPE_DICT = serialization.written_as(dict[str, Any], Shape.to_dict, Shape.from_dict)
_ParamsDict = Annotated[dict[str, int], PlainSerializer(Params.to_dict)]


@with_config(serialization.ALL_FIELDS)
@dataclass(frozen=True)
class Trial:
    """One shape of a search, and its metrics by name.

    It is `eligible` for the front if it is complete and meets the limits and conditions. `rank` is 1 on the
    front, 2 on the next-best one, and None if it is on none that was asked for. It is `confirmed` if its
    noisy objectives were repeated as often as the spec asks. `ties` names, for each such objective, the
    members of the front that it ties with, given the noise; those of another search are written SEARCH:ID.
    `borderline` lists the limits that lie within its intervals. `proxy_shape` is what was trained in its
    place, if the search scales it down. `name` is the one that a list of shapes gives it. `warnings` are
    those of its measurements and predictions. `chance` is the probability that it is no worse than the
    baseline in the objective that a recommendation holds, usually the loss. If it is recommended or picked,
    `why` gives the reason in a sentence.
    """

    id: int
    state: TrialState
    reason: str | None
    shape: Annotated[Shape, _AS_SHAPE_DICT]
    metrics: Mapping[str, Estimate]
    knobs: Mapping[str, Any] | None
    baseline: bool
    search: str
    eligible: bool
    rank: int | None
    confirmed: bool
    ties: Mapping[str, list[int | str]]
    borderline: list[str]
    against_baseline: Mapping[str, Difference]
    failures: list[Mapping[str, Any]]
    proxy_shape: Annotated[Shape, _AS_SHAPE_DICT] | None = None
    name: str | None = None
    warnings: list[str] = field(default_factory=list)
    chance: float | None = None
    why: str | None = field(default=None, compare=False)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def on_front(self) -> bool:
        """Whether its rank is 1."""
        return self.rank == 1

    @computed_field  # type: ignore[prop-decorator]
    @property
    def stock(self) -> bool:
        """Whether stock model classes can hold its shape."""
        return self.shape.stock

    @computed_field(return_type=_ParamsDict)  # type: ignore[prop-decorator]
    @property
    def params(self) -> Params:
        """The target's parameters."""
        return self.shape.params

    def __repr__(self) -> str:
        names = [name for name in self.metrics if MetricName.parse(name).field is None]
        values = "".join(f", {name} {self.metrics[name].value:.4g}" for name in names)
        return f"<Trial {self.id} {self.state}: {summary(self.shape)}{values}>"

    def to_dict(self) -> dict[str, Any]:
        """What `nas pick` prints as JSON."""
        return serialization.to_dict(self)

    def to_row(self) -> dict[str, Any]:
        """The trial as one flat row of a table."""
        shape = self.shape
        row = {
            "id": self.id,
            "state": self.state,
            "reason": self.reason,
            "shape": summary(shape),
            "depth": shape.depth,
            "d_model": shape.d_model,
            "width": shape.mean_width,
            "d_ff": fmean(layer.d_ff for layer in shape.layers),
            "params": shape.params.total,
            "stock": self.stock,
            "baseline": self.baseline,
            "search": self.search,
            "on_front": self.on_front,
            "rank": self.rank,
            "confirmed": self.confirmed,
        }
        if self.name is not None:
            row["name"] = self.name
        plain = further_names(gaps_among(self.metrics))
        for name, estimate in self.metrics.items():
            row[name] = estimate.value
            if estimate.source != "exact" and name not in plain:
                row |= {
                    f"{name}_low": estimate.low,
                    f"{name}_high": estimate.high,
                    f"{name}_n": estimate.n,
                    f"{name}_source": estimate.source,
                }
            if "tokens" in estimate.conditions and MetricName.parse(name).field is None:
                row[f"{name}_tokens"] = estimate.conditions["tokens"]
        return row | {name: size for name, size in _sizes(shape).items() if name not in row}


def _sizes(shape: Shape) -> dict[str, Any]:
    """Those that vary by layer are means, over the layers that have them. `widths` has each layer's."""
    sizes: dict[str, Any] = {}
    for name in (size.name for size in fields(Layer) if size.name != "mixer"):
        values = [value for layer in shape.layers if (value := getattr(layer, name))]
        if values or name in BASIC_FIELDS:
            sizes[name] = (values[0] if len(set(values)) == 1 else fmean(values)) if values else None
    return sizes | {
        "widths": " ".join(map(str, shape.widths)),
        "local_layers": sum(layer.window is not None for layer in shape.layers),
        "routed_layers": sum(layer.experts > 1 for layer in shape.layers),
        "vocab": shape.vocab,
        "tied": shape.tied,
        "non_embedding_params": shape.params.non_embedding,
        "active_params": shape.params.active,
    }


@with_config(serialization.ALL_FIELDS)
@dataclass(frozen=True)
class Trials(Sequence[Trial]):
    """A sequence of trials, either a front or all of a search's, with warnings about them.

    Each of the `objectives` is a dict with a `name`, a `unit` and a `goal`. Over HTTP this may be one page
    of trials, and `next` is then the cursor of the next page. `reason` says in a sentence why that trial is
    recommended, or that none is. `notes` are the few of the `warnings` that could change the decision.
    `setup` is what `nas check --against` needs of a saved front. A notebook shows it as a table.
    """

    search: str
    objectives: list[schemas.Objective]
    trials: list[Trial]
    recommended: Trial | None
    best_stock: Trial | None
    baseline: Trial | None
    reused: int
    warnings: list[str]
    next: Annotated[str | None, Field(description=schemas.NEXT_PAGE)] = None
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    setup: schemas.Setup | None = None

    @overload
    def __getitem__(self, index: int) -> Trial: ...
    @overload
    def __getitem__(self, index: slice) -> list[Trial]: ...
    def __getitem__(self, index: int | slice) -> Trial | list[Trial]:
        return self.trials[index]

    def __len__(self) -> int:
        return len(self.trials)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.trials)

    def __repr__(self) -> str:
        return "\n".join(
            [f"<{len(self)} trials of {self.search!r}>", *map(repr, self.trials), *self.warnings]
        )

    @checked
    def notes_for(self, trial: Trial) -> list[str]:
        """The `notes` for a reader who takes this trial, which need not be the recommended one."""
        replaced = self.recommended.warnings if self.recommended else ()
        kept = self.baseline.warnings if self.baseline else ()
        general = [note for note in self.notes if not any(text in note for text in (*replaced, *kept))]
        return list(dict.fromkeys([*general, *trial.warnings, *kept]))

    def _repr_html_(self) -> str:
        return notebook.as_html(self)

    @checked
    def plot(self, x: str | None = None, y: str | None = None) -> "Figure":
        """A Plotly chart of two metrics or sizes, with 90% intervals; by default, of the first objectives."""
        return notebook.plot(self, x, y)

    def to_dict(self) -> dict[str, Any]:
        """What `nas front` prints as JSON."""
        return serialization.to_dict(self)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each trial, with the columns of `--format csv`."""
        import pandas

        return pandas.DataFrame([trial.to_row() for trial in self.trials])


@with_config(serialization.ALL_FIELDS)
@dataclass(frozen=True)
class Check:
    """A gate's `verdict` (pass, fail or inconclusive), and the `findings` that it rests on.

    Each finding is a dict with a `check` (search, limits or regression), a `verdict` and a `reason`.
    `changes` has a dict for each shape and metric that was compared with an earlier search, the worst first.
    A Check is true only if it passes.
    """

    search: str
    verdict: schemas.Verdict
    findings: list[schemas.Finding]
    changes: list[schemas.Change] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def to_dict(self) -> dict[str, Any]:
        """What `nas check` prints as JSON."""
        return serialization.to_dict(self)
