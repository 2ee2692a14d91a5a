"""Sending plug-in code to another process, which need not see the sender's files."""

import linecache
import pickle
import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from nas.errors import BadInput, working_folder_is_gone
from nas.hashing import digest
from nas.text import read_text


class Address(NamedTuple):
    module: str
    attribute: str


def under(root: Path | None, path: Path | str) -> Path:
    """The local path of a driver's file, on a node that keeps its copies of them under `root`."""
    return Path(path) if root is None else root.joinpath(*Path(path).parts[1:])


@dataclass(frozen=True)
class SourceFile:
    """A snapshot of a plug-in file, taken when the search starts."""

    path: str
    text: str

    @classmethod
    def read(cls, path: Path) -> "SourceFile":
        return cls(str(path), read_text(path))

    @property
    def module(self) -> str:
        """A private module name, so that a user's `objectives.py` or `random.py` shadows nothing."""
        return f"_nas_plugin_{digest([self.path, self.text])}"

    def run(self, root: Path | None = None) -> ModuleType:
        module = sys.modules[self.module] = ModuleType(self.module)
        module.__file__ = str(under(root, self.path))
        # No time stamp: tracebacks then show this text, whatever becomes of the file.
        linecache.cache[self.path] = (len(self.text), None, self.text.splitlines(keepends=True), self.path)
        if (folder := str(Path(module.__file__).parent)) not in sys.path:
            sys.path.append(folder)  # last, so that it can import its neighbours but they hide no library
        try:
            with redirect_stdout(sys.stderr):  # standard output is for results
                exec(compile(self.text, self.path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[self.module]
            raise BadInput(f"the plug-in cannot be loaded: {describe_failure(error, self.path)}") from error
        return module


def describe_failure(error: BaseException, path: str | None = None) -> str:
    """An exception on one line, with the last line that it passed through (of `path`, if given)."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if path in (None, frame.filename)]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
    return f"{place}{type(error).__name__}: {error}"


@dataclass(frozen=True)
class PickledPlugin:
    """A Python object with the plug-in files that it may refer to. See `under` for the `root`."""

    content: Address | bytes
    files: tuple[SourceFile, ...]
    import_path: tuple[str, ...]
    root: Path | None = None

    @classmethod
    def pack(
        cls, content: object, files: tuple[SourceFile, ...] = (), module: str | None = None
    ) -> "PickledPlugin":
        """Pack an Address, or any object. Functions and classes of `module` are pickled by value."""
        gone = working_folder_is_gone()
        path = tuple(str(entry.resolve()) for entry in map(Path, sys.path) if entry.is_absolute() or not gone)
        if isinstance(content, Address):
            return cls(content, files, path)
        whole = sys.modules.get(module or "") if module not in {file.module for file in files} else None
        if whole is not None:
            cloudpickle.register_pickle_by_value(whole)
        try:
            return cls(cloudpickle.dumps(content), files, path)
        except Exception as error:
            raise BadInput(
                f"a plug-in cannot be sent to the workers ({error}); "
                "move it to a file and name that under plugins"
            ) from error
        finally:
            if whole is not None:
                cloudpickle.unregister_pickle_by_value(whole)

    def open(self) -> Any:
        entries = (str(under(self.root, entry)) for entry in self.import_path)
        sys.path.extend(entry for entry in entries if entry not in sys.path)
        for file in self.files:
            if file.module not in sys.modules:
                file.run(self.root)
        if isinstance(self.content, Address):
            return reduce(getattr, self.content.attribute.split("."), import_module(self.content.module))
        return pickle.loads(self.content)
