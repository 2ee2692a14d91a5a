"""The public interface, as the code has it. After adding to it, run `python tests/interface.py`.

That writes docs/api.md from the docstrings, and adds the new names to tests/stored/interface.txt.
"""

import ast
import inspect
import re
import tempfile
import textwrap
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import typer.main
from pydantic import BaseModel

import nas
from nas import cli

ROOT = Path(__file__).parent.parent
PAGE, PROMISED = ROOT / "docs/api.md", ROOT / "tests/stored/interface.txt"

# The names of `nas` by topic, and then the other public modules.
TOPICS = {
    "Running searches": "search resume dry_run time_shapes load searches delete list_objectives list_spaces "
    "list_runtimes Spec Progress",
    "Reading results": "Search Trials Trial Estimate Comparison Difference Savings Saving Check",
    "Shapes": "Shape Layer load_shape explain",
    "Plug-ins": "objective Objective Candidate Measurement Serving Proxy space Space Budget Knob Range "
    "Choice runtime Runtime load_runtime ShapeSampler",
    "Hardware": "list_hardware load_cost_model CostModel Prediction Figure Roofline calibrate",
    "Scaling laws": "fit predict Law advise Advice Suggestion",
    "Errors": "NasError BadInput NotFound Taken NoMatch StillRunning Busy Unreachable Infeasible",
}
MODULES = [
    *(f"nas.{name}" for name in ("testing", "shape", "export", "data", "model", "training", "units", "text")),
    "nas_search_spaces",
]
CONSTANTS = {
    "Knob": "A Range or a Choice.",
    "SHAPES": "What `check_objective` measures: a uniform shape, and one whose widths vary.",
    "MAX_LAYERS": "The most layers that a shape can have.",
    "MAX_SIZE": "The largest width, d_ff or other size in a shape.",
    "MIN_DEPTH": "The fewest layers for each schedule.",
    "PRESETS": "Known models' shapes, by name.",
    "SCHEDULES": "The names of the width schedules.",
    "DTYPE_BYTES": "The size of a value, by the name of its dtype.",
}
# Members that the package needs across its own files, and that are no promise.
INTERNAL = {
    "Search": "__init__ flags",
    "Suggestion": "to_row to_dict",
    "CostModel": "__init__ fingerprint forward",
    "Prediction": "to_row",
    "Figure": "around inverted own_error",
    "Objective": "default_source",
    "Range": "whole options at draw",
    "Choice": "draw",
    "Law": "form constants draws domain misfit drift architecture losses changes from_dict to_dict",
    "Corpus": "folder",
    "Layer": "attention feed_forward kind divides_by shrunk norm_params",
    "Shape": "sites traits class_objection",
    "Decoder": "take_imbalance",
    "KVCache": "advance tensors",
    "History": "extend",
    "Spec": "budget model space data proxy ladder serving profile objective run name seed objectives track "
    "limits baseline plugins contexts",
    **dict.fromkeys(["Aspect", "FFTrade", "MixtureOfExperts", "WidthSchedule"], "knobs build baseline"),
}
HEAD = """\
# Python API

These names are public: a program that uses them keeps working in later versions. So does one that uses the
[commands](commands.md), the [spec's keys](spec.md) or the [routes](service.md#http). All else may change.
This page is made from the docstrings. The package is typed, and `help()` shows the types.

```python
import nas

search = nas.search("assistant.toml")  # or nas.load("assistant"), for one that is stored
search.front(where="latency <= 20ms").to_pandas()
search.pick(weights={"loss": 2, "latency": 1}).shape.layers[0].d_ff
```

An argument of the wrong type raises `nas.BadInput`, which names it. NumPy's numbers and arrays serve as
Python's, and any iterable but a string serves as a list. A `spec` is a path, a dict, a `Spec`, or None for
the defaults. `progress` is True, False, or a function that is given each `Progress`.
"""


class Entry(NamedTuple):
    """A public name. `parts` are a function's arguments, or a class's fields as they are declared."""

    name: str
    signature: str
    parts: dict[str, str]
    doc: str
    members: tuple["Entry", ...] = ()


def sections():
    for title, names in TOPICS.items():
        yield title, "nas", "", [entry(nas, name) for name in names.split()]
    for module in map(import_module, MODULES):
        own = (name for name in module.__all__ if not is_also_in_nas(module, name))
        entries = sorted((entry(module, name) for name in own), key=lambda each: each.name.swapcase())
        yield (
            f"`{module.__name__}`",
            module.__name__,
            module.__doc__.split(". ")[0].rstrip(".") + ".",
            entries,
        )


def is_also_in_nas(module, name):
    return name in nas.__all__ and getattr(nas, name) is getattr(module, name)


def entry(module, name):
    if name in CONSTANTS:
        return Entry(name, "", {}, CONSTANTS[name])
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(getattr(module, name)))).body
    if isinstance(node, ast.FunctionDef):
        return function(node)
    hidden = INTERNAL.get(name, "").split()
    fields = [each for each in node.body if isinstance(each, ast.AnnAssign) and each.target.id not in hidden]
    methods = {
        each.name: function(each)
        for each in node.body
        if isinstance(each, ast.FunctionDef)
        and each.name not in hidden
        and re.match("[a-z]|__init__", each.name)
    }
    made = methods.pop("__init__", None)
    parts = {each.target.id: declared(each) for each in fields}
    bases = [each for each in map(ast.unparse, node.bases) if each in nas.__all__ or each.endswith("Error")]
    doc = (ast.get_docstring(node) or "") + (f" A `{'` and a `'.join(bases)}`." if bases else "")
    signature = made.signature if made else ""
    return Entry(name, signature, made.parts if made else parts, doc, tuple(methods.values()))


def declared(field):
    """A field's name, with its default if that is plain."""
    plain = isinstance(field.value, ast.Constant | ast.Tuple)
    return f"{field.target.id}={ast.unparse(field.value)}" if plain else field.target.id


def function(node):
    given, doc = node.args, ast.get_docstring(node) or ""
    doc = re.sub(r"(?m)^    (\w+):", r"- `\1`:", doc.replace("Args:\n", ""))
    if {ast.unparse(each) for each in node.decorator_list} & {"property", "cached_property"}:
        return Entry(node.name, "", {}, doc)
    given.args = given.args[node.col_offset > 0 :]  # a method's first argument is not the caller's
    arguments = [*given.posonlyargs, *given.args, *given.kwonlyargs]
    for each in filter(None, [*arguments, given.vararg, given.kwarg]):
        each.annotation = None
    returned = ast.unparse(node.returns).strip("'")
    is_ours = returned in nas.__all__  # which a reader can look up
    signature = f"({ast.unparse(given)}) -> {returned}" if is_ours else f"({ast.unparse(given)})"
    return Entry(node.name, signature, {each.arg: "" for each in arguments}, doc)


def page():
    lines = [HEAD]
    for title, module, about, entries in sections():
        lines += [f"## {title}\n", *([f"{about}\n"] if about else [])]
        for each in entries:
            lines.append(f"### `{module}.{each.name}`\n")
            lines += [f"`{each.name}{each.signature}`\n"] if each.signature else []
            lines.append(f"{each.doc}\n")
            if fields := [f"`{text}`" for text in each.parts.values() if text]:
                lines.append(f"Fields: {', '.join(fields)}.\n")
            members = (
                f"- `{it.name}{it.signature}` {' '.join(it.doc.split())}".rstrip() for it in each.members
            )
            lines += [*members, ""] if each.members else []
    return "\n".join(lines)


def python_names():
    def names(prefix, each):
        yield (name := f"{prefix}.{each.name}")
        yield from (f"{name} {part}" for part in each.parts)
        for member in each.members:
            yield from names(name, member)

    for _, module, _, entries in sections():
        for each in entries:
            yield from names(module, each)
    for module in map(import_module, MODULES):
        yield from (f"{module.__name__}.{name}" for name in module.__all__)


def flags():
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield name
        yield from (f"{name} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))


def spec_keys(model=nas.Spec, prefix=""):
    def tables(kind):
        if inspect.isclass(kind) and issubclass(kind, BaseModel):
            yield kind
        for each in getattr(kind, "__args__", ()):
            yield from tables(each)

    for name, field in model.model_fields.items():
        yield prefix + name
        for table in tables(field.annotation):
            yield from spec_keys(table, f"{prefix}{name}.")


def routes():
    from nas.service.app import create_app
    from nas.service.policy import Policy
    from nas.store import Store

    with tempfile.TemporaryDirectory() as folder:
        app = create_app(Store(f"{folder}/nas.db"), Policy.of((), (), None, 1, 1), 0, None, ())
        for path, methods in app.openapi()["paths"].items():
            for method, operation in methods.items():
                yield (route := f"{method.upper()} {path}")
                asked = (each for each in operation.get("parameters", ()) if each["in"] != "path")
                yield from (f"{route} {each['name']}" for each in asked)


def plugins():
    for each in nas.list_objectives():
        keys = [*each["options"], *(f".{field}" for field in each["metrics"])]
        yield from (f"objective {each['name']} {key}".rstrip() for key in ["", *keys])
    for each in nas.list_spaces(10**6):
        yield from (f"space {each['name']} {key}".rstrip() for key in ["", *each["knobs"], *each["options"]])


def promises():
    kinds = {"python": python_names(), "command": flags(), "spec": spec_keys(), "route": routes()}
    return {f"{kind} {name}" for kind, names in kinds.items() for name in names} | set(plugins())


if __name__ == "__main__":
    PAGE.write_text(page())
    PROMISED.write_text("\n".join(sorted({*PROMISED.read_text().splitlines(), *promises()})) + "\n")
