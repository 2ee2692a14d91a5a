"""Which files make up a corpus."""

import os
import sysconfig
from collections.abc import Callable
from pathlib import Path

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_GENERATED = {"encodings", "pydoc_data"}


def standard_library() -> list[Path]:
    """The running Python's own source, without tests, installed packages and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    files = walk(
        root, lambda name: name in _NOT_LIBRARY | _GENERATED or name.startswith(("config-", "_sysconfigdata"))
    )
    return [file for file in files if file.suffix == ".py"]


def walk(root: Path, skip: Callable[[str], bool]) -> list[Path]:
    found = []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not skip(name)]
        found += [Path(folder, name) for name in names if not skip(name)]
    return sorted(found, key=lambda file: file.parts)
