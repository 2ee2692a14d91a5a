"""Finding a search's files after its project folder has been moved or copied.

A search stores the folder of its spec. It follows a SQLite file that has moved together with those files.
If the files are gone and the database has not moved, they are looked for in the working folder.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nas.data.files import expand
from nas.errors import BadInput
from nas.store.records import SearchRecord


class _Move(NamedTuple):
    """What was in the folder `old` is now in `new`."""

    old: Path
    new: Path

    def __call__(self, path: str) -> str:
        """Relative paths, URLs and paths outside the project stay as they are."""
        return (
            str(self.new / Path(path).relative_to(self.old)) if Path(path).is_relative_to(self.old) else path
        )


def relocated(search: SearchRecord, database: Path | None, here: Path) -> SearchRecord:
    """The search with the paths that its files have now. It is the same object if they have not moved."""
    if not search.inputs:  # it has never run, so it has no fingerprints to check other files against
        return search
    moves = list(_database_moves(search, database)) if database else []
    if not has_files(search):
        moves += _moves_to(here, search)
        if database and "database" not in search.inputs:
            moves += _moves_to(database.parent, search)
    candidates = (_apply(move, search) for move in moves if move.old != move.new)
    return next(filter(has_files, candidates), search)


def _moves_to(new: Path, search: SearchRecord) -> list[_Move]:
    """The spec's folder may lie anywhere within the project. The outermost reading comes first."""
    folder = Path(search.folder)
    return [_Move(old, new) for old in [*reversed(folder.parents[:-1]), folder]]


def _database_moves(search: SearchRecord, database: Path) -> Iterator[_Move]:
    """The moves that would have brought the database to where it is."""
    recorded = search.inputs.get("database")
    if recorded == str(database):
        return
    for new in database.parents:
        for move in _moves_to(new, search):
            origin = move.old / database.relative_to(new)
            if origin.parent == Path(recorded).parent if recorded else _holds_twin(origin, database, search):
                yield move


def _holds_twin(original: Path, database: Path, search: SearchRecord) -> bool:
    """For a search that has no record of its database's path: whether this database is a copy of that one."""
    if original == database or not os.path.isfile(original):  # noqa: PTH113 (Path's raises without access)
        return False
    uri = f"{original.as_uri()}?immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as connection:
        return bool(connection.execute("SELECT 1 FROM nas_searches WHERE uid = ?", [search.uid]).fetchall())
    return False


def _apply(move: _Move, search: SearchRecord) -> SearchRecord:
    """`--data` and the place for checkpoints are stored as absolute paths, so they move too."""
    data, checkpoints = search.spec.data, search.inputs.get("checkpoints")
    if data.path is not None and _exists(Path(move(data.path))):
        data = data.model_copy(update={"path": move(data.path)})
    return replace(
        search,
        folder=move(search.folder),
        spec=search.spec.model_copy(update={"data": data}),
        inputs=search.inputs | {"checkpoints": checkpoints and move(checkpoints)},
    )


def has_files(search: SearchRecord) -> bool:
    """Whether its folder holds any of the files that it names."""
    spec = search.spec
    names = [
        *spec.plugins,
        *(spec.data.path, spec.data.tokenizer, spec.baseline, spec.prior.law, spec.run.checkpoints),
        *(file for serving in (spec.serving, *spec.profile.values()) for file in serving.files),
        *search.inputs.get("space", ()),
        *(name for metric in search.metrics.values() for name in metric.version.get("inputs", ())),
    ]
    paths = [Path(search.folder, name) for name in names if name]
    return any(path.is_relative_to(search.folder) and _exists(path) for path in paths)


def _exists(path: Path) -> bool:
    """A corpus's path may also be a pattern, or the prefix of a shard."""
    try:
        return bool(expand(path))
    except BadInput:
        return False
