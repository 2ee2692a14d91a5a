"""The functions that `nas` exports: starting, finding and removing searches, and listing plug-ins."""

import inspect
import os
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nas.arguments import checked
from nas.client.backend import Backend, Resumption
from nas.client.progress import Watcher, wait_for, watching
from nas.client.search import Search, objective_name, summaries_of
from nas.errors import BadInput, about
from nas.hardware.devices import known_hardware
from nas.pareto.where import parse_conditions
from nas.plugins import Budget, Runtime
from nas.plugins.gap import GAP_FIELDS, GAP_UNIT, GAP_VERSION, gap_name
from nas.plugins.knobs import as_knob
from nas.plugins.registry import PACKAGE, Kind, Registry
from nas.settings import PathLike
from nas.shape.presets import PRESETS
from nas.spec import ServingSpec, Spec, load_spec, validate
from nas.spec.schema import MAX_PARAMS
from nas.text import expand_home
from nas.units import format_count, parse_count

SpecLike = Spec | Mapping[str, Any] | PathLike | None


@checked
def search(
    spec: SpecLike = None,
    *,
    name: str | int | None = None,
    budget: int | str | None = None,
    data: PathLike | None = None,
    trials: int | str | None = None,
    baseline: PathLike | None = None,
    tokens: int | str | None = None,
    compute: float | str | None = None,
    where: str | Sequence[str] | None = None,
    context: int | str | None = None,
    batch: int | str | None = None,
    runtime: str | None = None,
    quant: str | None = None,
    hardware: PathLike | None = None,
    devices: int | str | None = None,
    price: float | str | None = None,
    fresh: bool = False,
    detach: bool = False,
    db: PathLike | None = None,
    server: str | None = None,
    progress: Watcher = True,
) -> Search:
    """Run a search to its end, and return it. The arguments from `name` to `price` override the spec.

    `tokens` is the length of the real run. With it, a spec that names no objectives compares the loss at
    full size with the baseline's. `where` adds limits. Those from `context` on are serving settings.

    The same spec under the same name goes on with that search, or returns it if it is finished.
    `fresh` reuses no measurement of other searches. After Ctrl-C, every finished trial is kept.
    With `detach`, this returns at once, and the search runs in the background.
    """
    backend = connect(db, server)
    stated, folder = _read(spec)
    serving = context, batch, runtime, quant, hardware, devices, price
    flags = _Flags(budget, data, trials, baseline, tokens, compute, where, *serving)
    stated = _with_flag(flags.applied_to(stated, backend), "--name", "name", name)
    with watching(progress) as notify:
        name, queued = backend.start(stated, folder, fresh, notify, detach)
        if queued and not detach:
            wait_for(backend, name, notify)
    return Search(name, backend)


@checked
def resume(
    name: str,
    *,
    trials: int | str | None = None,
    retry: bool = False,
    detach: bool = False,
    db: PathLike | None = None,
    server: str | None = None,
    progress: Watcher = True,
) -> Search:
    """Go on with a search, or extend it to `trials` in all, which also renews its time and compute.

    `retry` takes the measurements that failed again.
    """
    backend, total = connect(db, server), _with_flag(Spec(), "--trials", "run.trials", trials).run.trials
    with watching(progress) as notify:
        queued = backend.resume(name, Resumption(trials=total, retry=retry), notify, detach)
        if queued and not detach:
            wait_for(backend, name, notify)
    return Search(name, backend)


@checked
def dry_run(
    spec: SpecLike = None,
    *,
    budget: int | str | None = None,
    data: PathLike | None = None,
    trials: int | str | None = None,
    baseline: PathLike | None = None,
    tokens: int | str | None = None,
    compute: float | str | None = None,
    where: str | Sequence[str] | None = None,
    context: int | str | None = None,
    batch: int | str | None = None,
    runtime: str | None = None,
    quant: str | None = None,
    hardware: PathLike | None = None,
    devices: int | str | None = None,
    price: float | str | None = None,
    db: PathLike | None = None,
    server: str | None = None,
    progress: Watcher = True,
) -> dict[str, Any]:
    """Check a spec, and estimate its space, memory and time. Nothing is stored."""
    backend = connect(db, server)
    stated, folder = _read(spec)
    serving = context, batch, runtime, quant, hardware, devices, price
    flags = _Flags(budget, data, trials, baseline, tokens, compute, where, *serving)
    with watching(progress) as notify:
        return backend.dry_run(flags.applied_to(stated, backend), folder, notify)


@checked
def time_shapes(
    spec: SpecLike, to: PathLike, *, profile: str | None = None, shapes: int = 100, progress: Watcher = True
) -> int:
    """Time a sample of the space on this device, for `serving.timings` elsewhere. Returns the count."""
    from nas.engine.time_shapes import time_sample

    if not 1 <= shapes <= 2_000:
        raise BadInput(f"time from 1 to 2,000 shapes, not {shapes}")
    with watching(progress) as notify:
        return time_sample(*_read(spec), profile, shapes, Path(to), notify)


@checked
def load(name: str, *, db: PathLike | None = None, server: str | None = None) -> Search:
    """A stored search. `db` is a path or a URL; by default NAS_SERVER's service, NAS_DB, or ./nas.db."""
    backend = connect(db, server)
    backend.summary(name)
    return Search(name, backend)


@checked
def searches(*, db: PathLike | None = None, server: str | None = None) -> list[Search]:
    """Every stored search, the oldest first."""
    backend = connect(db, server)
    return [Search(summary["name"], backend) for summary in summaries_of(backend)]


@checked
def delete(name: str, *, db: PathLike | None = None, server: str | None = None) -> None:
    """Remove a search, its checkpoints, and the measurements that no other search uses."""
    connect(db, server).delete(name)


@checked
def list_objectives(plugins: Sequence[PathLike] = ()) -> list[dict[str, Any]]:
    """Each objective's unit, goal, needs, options and further metrics."""

    def describe(objective: Any) -> dict[str, Any]:
        fields = ("unit", "goal", "needs", "expensive", "fidelity", "noisy", "version")
        return {name: getattr(objective, name) for name in fields} | {
            "options": dict(objective.options or {}),
            "metrics": dict(objective.metrics),
            "summary": _first_paragraph(objective.function),
        }

    entries = _list_plugins("objective", Registry.of(plugins, Path()), describe)
    if all(entry["name"] != gap_name() for entry in entries):
        entries.append(_describe_gap())
    return sorted(entries, key=lambda entry: entry["name"])


def _describe_gap() -> dict[str, Any]:
    return {
        "name": gap_name(),
        "origin": PACKAGE,
        "unit": GAP_UNIT,
        "goal": "min",
        "needs": "shape",
        "expensive": True,
        "fidelity": False,
        "noisy": False,
        "version": GAP_VERSION,
        "options": {},
        "metrics": dict.fromkeys(GAP_FIELDS, GAP_UNIT),
        "summary": "The loss at full size after budget.tokens, in % above the baseline's. It is predicted "
        "from published runs, and from whatever proxies are trained.",
    }


@checked
def list_spaces(budget: int | str = "100k", plugins: Sequence[PathLike] = ()) -> list[dict[str, Any]]:
    """Each space's options, and its default knobs at this budget if it needs no option."""
    with about("budget"):
        params = parse_count(budget)
    if not 1 <= params <= MAX_PARAMS:
        raise BadInput(f"the budget must be above zero and at most {format_count(MAX_PARAMS)}, not {budget}")

    def describe(space: Any) -> dict[str, Any]:
        options, knobs = inspect.signature(space).parameters, {}
        if all(option.default is not option.empty for option in options.values()):
            for name, declared in space().knobs(Budget(params)).items():
                knob = as_knob(declared)
                knobs[name] = "follows from the rest" if knob.optional else str(knob)
        return {"knobs": knobs, "options": list(options), "summary": _first_paragraph(space)}

    return _list_plugins("space", Registry.of(plugins, Path()), describe)


@checked
def list_runtimes(plugins: Sequence[PathLike] = ()) -> list[dict[str, Any]]:
    """Each runtime's quantisations and cache types, and its version here or else why it cannot run."""
    registry = Registry.of(plugins, Path())
    entries = _list_plugins(
        "runtime",
        registry,
        lambda cls: {
            "quants": list(cls.quants),
            "kv_dtypes": list(cls.kv_dtypes),
            "summary": _first_paragraph(cls),
        },
    )
    for entry in entries:
        try:
            runtime = _load_runtime(registry, entry["name"], {})
            entry |= {"installed": True, "version": str(runtime.version()), "notes": list(runtime.warnings)}
        except Exception as error:  # one broken runtime must not hide the rest
            entry |= {"installed": False, "version": None, "notes": [str(error)]}
    return entries


@checked
def load_runtime(name: str, *, plugins: Sequence[PathLike] = (), **serving: Any) -> Runtime:
    """A runtime with these keys of `[serving]`, to size, explain or time shapes without a search."""
    return _load_runtime(Registry.of(plugins, Path()), name, serving)


def _load_runtime(registry: Registry, name: str, serving: Mapping[str, Any]) -> Runtime:
    from nas.engine.plan.serving import make_runtime, on_hardware, resolve_serving

    table, _ = on_hardware(validate(ServingSpec, {**serving, "runtime": name}), registry, Path())
    return make_runtime(resolve_serving(table, registry, gpu=False), registry, Path())


def _list_plugins(
    kind: Kind, registry: Registry, describe: Callable[[Any], dict[str, Any]]
) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for name in registry.names(kind):
        try:
            found = registry.find(kind, name)
        except BadInput as error:  # one broken package must not hide the rest
            entries.append({"name": name, "origin": None, "summary": str(error)})
        else:
            entries.append({"name": name, "origin": found.origin} | describe(found.plugin))
    return entries


def _first_paragraph(documented: object) -> str:
    return " ".join((documented.__doc__ or "").strip().split("\n\n")[0].split())


def connect(db: PathLike | None, server: str | None) -> Backend:
    """An argument wins over the environment, where NAS_SERVER wins over NAS_DB."""
    if db is not None and server is not None:
        raise BadInput("give --db or --server, not both")
    if server is not None or (db is None and (server := os.environ.get("NAS_SERVER"))):
        from nas.client.remote import Remote

        return Remote(server)
    from nas.client.local import Local
    from nas.store import Store

    return Local(Store(db))


def _read(spec: SpecLike) -> tuple[Spec, Path]:
    """The spec, and the folder that its paths are relative to."""
    if isinstance(spec, Spec):
        return spec.changed({}), Path.cwd()  # which checks it, however it was made
    if spec is not None and not isinstance(spec, Mapping):
        return load_spec(Path(spec)), Path(spec).absolute().parent.resolve()
    table = dict(spec or {})
    for key in ("objectives", "track"):
        if isinstance(table.get(key), list | tuple):
            table[key] = [objective_name(objective) for objective in table[key]]
    return validate(Spec, table), Path.cwd()


class _Flags(NamedTuple):
    """The arguments that override a spec."""

    budget: int | str | None
    data: PathLike | None
    trials: int | str | None
    baseline: PathLike | None
    tokens: int | str | None
    compute: float | str | None
    where: str | Sequence[str] | None
    context: int | str | None
    batch: int | str | None
    runtime: str | None
    quant: str | None
    hardware: PathLike | None
    devices: int | str | None
    price: float | str | None

    def applied_to(self, spec: Spec, backend: Backend) -> Spec:
        if self.tokens is not None and "objectives" not in spec.model_fields_set:
            _, *costs = spec.objectives
            spec = spec.changed({"objectives": [gap_name(), *costs]})
        with about("--where"):
            limits = [*spec.limits, *map(str, parse_conditions(self.where))]
        for flag, key, value in (
            ("--budget", "budget.params", self.budget),
            ("--data", "data.path", None if self.data is None else backend.path(self.data)),
            ("--trials", "run.trials", self.trials),
            ("--baseline", "baseline", self.baseline and _name_or_path(self.baseline, PRESETS, backend)),
            ("--tokens", "budget.tokens", self.tokens),
            ("--compute", "run.compute", self.compute),
            ("--where", "limits", limits if self.where else None),
            ("--context", "serving.context", self.context),
            ("--batch", "serving.batch", self.batch),
            ("--runtime", "serving.runtime", self.runtime),
            ("--quant", "serving.quant", self.quant),
            (
                "--hardware",
                "serving.hardware",
                self.hardware and _name_or_path(self.hardware, known_hardware(), backend),
            ),
            ("--devices", "serving.devices", self.devices),
            ("--price", "serving.price", self.price),
        ):
            spec = _with_flag(spec, flag, key, value)
        return spec


def _name_or_path(source: PathLike, names: Container[str], backend: Backend) -> str:
    """A file is the caller's, and is not looked for beside the spec. A known name wins over a file's."""
    text = os.fspath(source)
    is_known = isinstance(source, str) and text.strip().lower() in names
    is_file = os.path.exists(expand_home(text))  # noqa: PTH110 (Path's raises for a name that is too long)
    return backend.path(text) if is_file and not is_known else text


def _with_flag(spec: Spec, flag: str, key: str, value: object) -> Spec:
    """The spec with a key that a flag sets, which is then what an error names."""
    if value is None:
        return spec
    with about(flag):
        return spec.changed({key: value})
