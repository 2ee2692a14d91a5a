"""From a spec to the shapes that it allows: the budget, the space and the baseline."""

import inspect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from nas.engine.measure.request import running_plugin, within
from nas.errors import BadInput, about, unknown
from nas.plugins import Budget, Knob, Range, Runtime, Space
from nas.plugins.fingerprint import code_fingerprint, file_fingerprint
from nas.plugins.knobs import as_knob
from nas.plugins.pickling import PickledPlugin
from nas.plugins.registry import Registry, built_ins
from nas.plugins.spaces import build_valid, draws, name_key, resolve_knobs
from nas.shape import ImportedShape, Layer, Shape, import_shape
from nas.shape.parts.hybrid import NOT_SEARCHABLE
from nas.spec import Spec
from nas.spec.schema import MAX_PARAMS, BudgetSpec, SpaceSpec
from nas.units import format_count

DEFAULT_PARAMS, DEFAULT_TRIALS = 100_000, 16
_INHERITED = ("family", "vocab", "positions", "rope_base", "qkv_bias", "qk_norm")


class BoundSpace(NamedTuple):
    space: Space
    budget: Budget
    knobs: Mapping[str, Knob]


@dataclass(frozen=True)
class SearchSpace:
    """A space with its budget and knobs. `reference` is the baseline, or else the space's first shape.

    A `listed` space has a fixed set of shapes, whose sizes the budget does not set. `default_trials` is
    the number of trials if the spec sets none. `sources` has the baseline's, and those of listed shapes.
    """

    plugin: PickledPlugin
    budget: Budget
    knobs: Mapping[str, Knob]
    baseline: Shape | None
    reference: Shape
    fingerprint: dict[str, str]
    listed: bool
    default_trials: int = DEFAULT_TRIALS
    sources: Mapping[str, ImportedShape] = field(default_factory=dict)  # by what a message calls them

    @property
    def configs(self) -> dict[str, Mapping[str, Any]]:
        """By shape id, the configs whose settings exports keep. The baseline's is for all other shapes."""
        return {
            source.shape.id: source.config for source in reversed([*self.sources.values()]) if source.config
        }

    @property
    def notes(self) -> list[str]:
        notes, firsts = [], dict[Shape, str]()
        for name, source in self.sources.items():
            notes += [f"{name}: {note}" for note in source.notes]
            if name != "baseline" and (first := firsts.setdefault(source.shape, name)) != name:
                notes.append(f"{name}: It has the sizes of {first}, so only that one is tried and exported.")
        return notes

    def require_buildable(self) -> None:
        for name, source in self.sources.items():
            if source.shape.hybrid:
                raise BadInput(f"{name}: {NOT_SEARCHABLE}. Compare it in a list, by exact or predicted costs")

    @property
    def baseline_objection(self) -> str | None:
        return baseline_objection(self.budget, self.baseline) if self.baseline else None

    @classmethod
    def around(cls, reference: Shape) -> "SearchSpace":
        """For measuring stored shapes, which needs no space."""
        budget = Budget(reference.params.total)
        return cls(PickledPlugin.pack(None), budget, {}, None, reference, {}, listed=True, default_trials=1)


def baseline_objection(budget: Budget, baseline: Shape) -> str | None:
    """Why the baseline may not be on the front. It may be smaller than the budget."""
    return replace(budget, tolerance=1.0).objection(baseline)


def make_space(
    spec: Spec,
    folder: Path,
    registry: Registry,
    vocab: int,
    runtimes: Sequence[Runtime] = (),
    keeps_parts: bool = True,
) -> SearchSpace:
    with about("space.kind"):
        found = registry.find("space", spec.space.kind)
    arguments = inspect.signature(found.plugin).parameters
    options = {key: value for key, value in spec.space.rest.items() if key in arguments}
    for name, argument in arguments.items():
        required = argument.default is argument.empty and argument.kind is not argument.VAR_KEYWORD
        if required and name not in options:
            raise BadInput(f"the {spec.space.kind} space needs space.{name}")
    listed, failed = getattr(found.plugin, "sizes_itself", False), f"the {spec.space.kind} space failed: "
    with running_plugin(folder, failed):
        space = found.plugin(**options)
        named = dict(getattr(space, "named", {})) if listed else {}
        sources = dict(getattr(space, "imported_shapes", {})) if listed else {}
    knob_names = {key for key in spec.space.rest if key not in options}
    stated = _stated_baseline(spec, folder, named, listed)
    if stated is not None:
        stated = _in_its_class(stated) if keeps_parts and not listed else stated
        sources = {"baseline": stated, **sources}
    budget = _budget(spec, stated.shape if stated else None, vocab, knob_names, listed, keeps_parts)
    if not listed:  # a listed shape that a runtime refuses is a trial, which says why it is infeasible
        budget = replace(budget, runtimes=runtimes)
    with running_plugin(folder, failed):
        _, budget, knobs = _bound(space, budget)
        first = next(draws(space, budget, seed=0), None)
        if first is None:
            raise BadInput(_runtime_message(spec, space, budget) or _no_shape_message(spec, space, budget))
        if listed:  # the reference, unless there is a baseline
            served = replace(budget, runtimes=runtimes)
            first = next(
                (draw for draw in draws(space, budget, seed=0) if not served.objection(draw.shape)), first
            )
        for name, knob in knobs.items():  # a bad value is refused now, not when it is first drawn
            for value in (knob.low, knob.high) if isinstance(knob, Range) else knob.options:
                build_valid(space, first.values | {name: value}, budget)
        baseline = budget.baseline or _conventional_shape(space, budget)
        trials = _trials_for_all(space, budget, knobs, baseline) if listed else DEFAULT_TRIALS
    with within(folder):
        files = (Path(value) for value in options.values() if isinstance(value, str) and len(value) < 250)
        fingerprint = {str(file): file_fingerprint(file) for file in files if file.is_file()}
    if not found.built_in:
        fingerprint["code"] = code_fingerprint(found.plugin)
    for name, shape in named.items():  # a shape that is listed twice has its first name, or the baseline's
        if name == spec.baseline or name_key(shape) not in fingerprint:
            fingerprint[name_key(shape)] = name
    plugin = PickledPlugin.pack(
        space, registry.files if found.in_file else (), None if found.address else found.plugin.__module__
    )
    reference = baseline or first.shape
    return SearchSpace(plugin, budget, knobs, baseline, reference, fingerprint, listed, trials, sources)


def built_in_space(spec: Spec, runtimes: Sequence[Runtime]) -> BoundSpace:
    """As a search of this spec has it, but with nothing drawn, so it may have no shape."""
    space, baseline = built_ins("space")[spec.space.kind](), _stated_baseline(spec, Path(), {}, False)
    budget = _budget(
        spec, baseline.shape if baseline else None, spec.model.vocab or 0, set(spec.space.rest), listed=False
    )
    return _bound(space, replace(budget, runtimes=runtimes))


def _bound(space: Space, budget: Budget) -> BoundSpace:
    knobs = resolve_knobs(space, budget)
    return BoundSpace(space, replace(budget, knobs={name: knobs[name] for name in budget.knobs}), knobs)


def _trials_for_all(space: Space, budget: Budget, knobs: Mapping[str, Knob], baseline: Shape | None) -> int:
    """Enough trials for every listed shape, and for a baseline that is not among them."""
    count = math.prod(len(knob.options or [None]) for knob in knobs.values())
    shapes = (draw.shape for draw in itertools.islice(draws(space, budget, seed=0), count))
    return count if baseline is None or baseline in shapes else count + 1


def _stated_baseline(
    spec: Spec, folder: Path, named: Mapping[str, Shape], listed: bool
) -> ImportedShape | None:
    """The name of a listed shape wins over that of a preset or a file."""
    if spec.baseline is None:
        return None
    with about("baseline"):
        try:
            source = (
                ImportedShape(named[spec.baseline])
                if spec.baseline in named
                else import_shape(spec.baseline, folder)
            )
        except BadInput as error:
            if not named:
                raise
            raise BadInput(f"{unknown('listed shape', spec.baseline, named)} ({error})") from None
        if source.shape.hybrid and not listed:
            raise BadInput(f"{NOT_SEARCHABLE}. Set it beside other shapes with `nas shape`, or in a list")
    return source


def _in_its_class(source: ImportedShape) -> ImportedShape:
    """A Qwen config whose layers differ is read as a plain shape, for the sake of stored ids."""
    kind = (source.config or {}).get("model_type")
    return replace(source, shape=source.shape.as_type(kind)) if kind else source


def _conventional_shape(space: Any, budget: Budget) -> Shape | None:
    """The space's own baseline. A space that defines none gets that of the default space."""
    if not hasattr(space, "baseline"):
        space, budget = built_ins("space")[SpaceSpec().kind](), replace(budget, knobs={})
    baseline: Shape | None = space.baseline(budget)
    return baseline


def _budget(
    spec: Spec,
    baseline: Shape | None,
    vocab: int,
    knob_names: set[str],
    listed: bool,
    keeps_parts: bool = True,
) -> Budget:
    model: dict[str, Any] = {"family": "llama", "vocab": vocab}
    params, model_type = spec.budget.params, None
    if baseline is not None:
        plain = baseline.untyped()
        same_family = spec.model.family in (None, plain.family)
        model |= {name: getattr(plain, name) for name in (_INHERITED if same_family else ["vocab"])}
        model_type = baseline.stock_type if same_family and keeps_parts else None
        params = params or getattr(baseline.params, spec.budget.count)
    model |= spec.model.given()
    with about("model"):
        Shape(d_model=2, layers=(Layer(2, 2, 1),), **model)

    knobs = {}
    for name in sorted(knob_names):
        with about(f"space.{name}"):
            knobs[name] = as_knob(spec.space.rest[name])
    return Budget(
        params=(spec.budget.params or MAX_PARAMS) if listed else params or DEFAULT_PARAMS,
        count=spec.budget.count,
        tolerance=1.0 if listed else spec.budget.tolerance,
        model=model,
        stock_only=spec.space.stock_only,
        tensor_parallel=spec.space.tensor_parallel,
        baseline=baseline,
        knobs=knobs,
        model_type=model_type,
        keeps_parts=keeps_parts,
    )


def _runtime_message(spec: Spec, space: Space, budget: Budget) -> str | None:
    """Set if the space has shapes, but none for the runtimes."""
    if all(runtime.uses_pytorch for runtime in budget.runtimes):  # which runs every shape
        return None
    draw = next(draws(space, replace(budget, runtimes=()), seed=0), None)
    if draw is None:
        return None
    problem = f"serving.runtime: the {spec.space.kind} space has no shape that suits it"
    if reason := budget.objection(draw.shape):
        return f"{problem} ({reason}); change the space or the runtime"
    return f"{problem} at this budget; set space.multiple to round sizes less, or widen budget.tolerance"


def _no_shape_message(spec: Spec, space: Space, budget: Budget) -> str:
    """Say that the space has nothing at this budget, and which budgets it could meet."""
    if budget.stock_only and next(draws(space, replace(budget, stock_only=False), seed=0), None):
        knobs = "".join(f", space.{name}" for name in budget.knobs)
        return f"space.stock_only{knobs}: the {spec.space.kind} space has no shape that a stock class holds"
    sizes = []
    for factor in (1, 1.1, 1.5, 3, *(10**power for power in range(1, 11))):
        cap = int(min(budget.params * factor, MAX_PARAMS))
        drawn = draws(space, replace(budget, params=cap, tolerance=1.0), seed=0, patience=100)
        sizes += [budget.size(draw.shape) for draw in itertools.islice(drawn, 60)]
        if cap == MAX_PARAMS or any(size > budget.params for size in sizes):
            break
    below = max((size for size in sizes if size <= budget.params), default=None)
    above = min((size for size in sizes if size > budget.params), default=None)
    wanted = f"{budget.least:,.0f} to {budget.params:,} {budget.count.replace('_', '-')} parameters"
    stated = [f"space.{name}" for name in budget.knobs]
    if budget.stock_only:
        stated.append("space.stock_only")
    if budget.tensor_parallel > 1:
        stated.append("space.tensor_parallel")
    problem = f"the {spec.space.kind} space has no shape with {wanted}"
    if not sizes:
        return (
            f"{', '.join(stated) or 'space.kind'}: {problem}, or of any other size; "
            "check that the knobs and their multiples fit together"
        )
    if spec.budget.params is not None:
        stated.insert(0, "budget.params")
    elif spec.baseline is not None:
        stated.insert(0, "baseline")
    if spec.model.vocab is not None and below is None:
        stated.append("model.vocab")
    if spec.budget.tolerance < BudgetSpec().tolerance:
        stated.append("budget.tolerance")
    reachable = " and ".join(f"{size:,}" for size in (below, above) if size is not None)
    embedding = f" (vocabulary {format_count(budget.model['vocab'])})" if below is None else ""
    return (
        f"{', '.join(stated) or 'budget.params'}: {problem}{embedding}. It can reach {reachable}: "
        "try that as budget.params, a wider budget.tolerance, or other knobs"
    )
