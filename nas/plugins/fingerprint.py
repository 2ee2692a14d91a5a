"""Hashes of what a plug-in's results depend on: its code and its input files."""

import ast
import hashlib
import inspect
import re
import sysconfig
import textwrap
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nas.arguments import unchecked
from nas.errors import BadInput
from nas.hashing import digest
from nas.plugins.objectives import Objective
from nas.shape import PRESETS

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_OURS = ("nas", "nas_objectives", "nas_search_spaces")
# Presets are only ever added, and a new one must not make a stored search's plug-in look changed.
_HASHED_PRESETS = 9


def code_fingerprint(plugin: FunctionType | type | Any) -> str:
    """A hash of a function or class, and of the user's own code and constants that it refers to.

    Comments, layout and other definitions in the same file make no difference.
    """
    return digest(_Describer(getattr(plugin, "__module__", "")).describe(plugin))


class _Describer:
    """Turns a value, and the user's code that it refers to, into JSON that can be hashed."""

    def __init__(self, module: str) -> None:
        self.package = module.partition(".")[0]
        self.seen: set[int] = set()

    def describe(self, value: Any) -> Any:
        value = unchecked(value)
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return repr(value)
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if id(value) in self.seen:
            return None
        if isinstance(value, list | tuple):
            if isinstance(value, list):
                self.seen.add(id(value))
            return [self.describe(item) for item in value]
        self.seen.add(id(value))
        if value is PRESETS:
            value = dict(islice(PRESETS.items(), _HASHED_PRESETS))
        if isinstance(value, dict):
            return [[self.describe(key), self.describe(item)] for key, item in value.items()]
        if isinstance(value, Objective):
            return self.describe(value.function)
        if isinstance(value, partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, ModuleType):
            return self._module(value)
        if callable(value) and (wrapped := getattr(value, "__wrapped__", None)) is not None:
            # A wrapper takes the name of what it wraps, so only its globals tell whose it is.
            own = isinstance(value, FunctionType) and self._is_users(value.__globals__["__name__"], value)
            return [self._definition(value) if own else None, self.describe(wrapped)]
        if isinstance(value, FunctionType | type):
            return self._definition(value) if self._is_users(value.__module__, value) else value.__qualname__
        if hasattr(value, "tobytes"):
            return hashlib.sha256(value.tobytes()).hexdigest()
        if self._is_users(type(value).__module__, type(value)):
            return self.describe((type(value), getattr(value, "__dict__", None)))
        return re.sub(r" at 0x\w+|_nas_plugin_\w+", "", repr(value))

    def _module(self, module: ModuleType) -> Any:
        """A user's module is described by its whole file, and by the modules that it uses."""
        folders = getattr(module, "__path__", None)
        file = getattr(module, "__file__", None)
        if not (self._is_users(module.__name__, module) if file else folders):
            return module.__name__
        members = list(vars(module).values())
        homes = {
            member if isinstance(member, ModuleType) else inspect.getmodule(member) for member in members
        }
        used = sorted(filter(None, homes), key=lambda home: home.__name__)
        followed = [home for home in used if hasattr(home, "__path__") or self._is_users(home.__name__, home)]
        return [file and file_fingerprint(Path(file)), self.describe(tuple(followed))]

    def _is_users(self, module: str, value: Any) -> bool:
        package = module.partition(".")[0]
        if package == self.package:
            return True
        try:
            return package not in _OURS and not inspect.getfile(value).startswith((*_LIBRARIES, "<frozen"))
        except (TypeError, OSError):
            return False

    def _definition(self, value: FunctionType | type) -> Any:
        if isinstance(value, type):
            members = {
                name: item
                for name, item in vars(value).items()
                if not name.startswith(("__", "_abc")) or _code_of(item)
            }
            return self.describe(
                (value.__bases__, [(name, _code_of(item) or item) for name, item in members.items()])
            )
        names = sorted(set(_names(value.__code__)) & value.__globals__.keys() - {"__file__", "__name__"})
        enclosed = tuple(inspect.getclosurevars(value).nonlocals.values())
        used = (
            value.__defaults__,
            value.__kwdefaults__,
            enclosed,
            *(value.__globals__[name] for name in names),
        )
        return [_body(value), self.describe(used)]


def _code_of(member: Any) -> Any:
    """The function behind a method or a property."""
    for name in ("__func__", "fget", "func"):
        if hasattr(member, name):
            member = getattr(member, name)
            break
    return member if isinstance(member, FunctionType) else None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _body(function: FunctionType) -> Any:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (OSError, SyntaxError, IndexError):
        return _bytecode(function.__code__)  # typed at a prompt, so there is no source
    if not isinstance(node, ast.FunctionDef):
        return _bytecode(function.__code__)
    statements = node.body if ast.get_docstring(node) is None else node.body[1:]
    return [ast.unparse(statement) for statement in statements]


def _bytecode(code: CodeType) -> Any:
    def describe(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _bytecode(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    return [code.co_code.hex(), code.co_names, [describe(constant) for constant in code.co_consts]]


def file_fingerprint(path: Path) -> str:
    """A hash of a file's content, or of every file in a folder."""
    try:
        if path.is_dir():
            files = sorted(
                file for file in path.rglob("*") if file.is_file() and "__pycache__" not in file.parts
            )
            return digest([[file.relative_to(path).as_posix(), file_fingerprint(file)] for file in files])
        if path.exists() and not path.is_file():
            raise BadInput(f"the input {path} is not a regular file")
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    except OSError as error:
        raise BadInput(f"cannot read the input file {path}: {error.strerror}") from error
