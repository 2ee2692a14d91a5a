"""What a submitted spec may use: only what the operator has installed, and within the operator's limits."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nas.client.backend import objectives_of
from nas.data.cache import cache_dir
from nas.data.files import expand
from nas.errors import BadInput
from nas.plugins.registry import Registry
from nas.spec import ObjectiveSpec, Spec, load_spec
from nas.units import format_count

MAX_TEXT = 1_024


@dataclass(frozen=True)
class Policy:
    """Relative paths start in the first of `folders`. `commands` are `[objective.NAME]` tables."""

    folders: Sequence[Path]
    plugins: Sequence[Path]
    commands: Mapping[str, ObjectiveSpec]
    max_trials: int
    max_params: int

    @classmethod
    def of(
        cls,
        folders: Sequence[Path],
        plugins: Sequence[Path],
        commands: Path | None,
        max_trials: int,
        max_params: int,
    ) -> "Policy":
        """Raises BadInput for what the operator got wrong."""
        for folder in folders:
            if not folder.is_dir():
                raise BadInput(f"--data-dir: {folder} is not a folder")
        if not folders:
            folders = [cache_dir() / "no-data"]
            folders[0].mkdir(parents=True, exist_ok=True)
        files = [file.resolve() for file in plugins]
        Registry(files)
        installed = Spec() if commands is None else load_spec(commands)
        if installed != Spec(objective=installed.objective):
            raise BadInput(f"{commands} may hold only [objective.NAME] tables")
        return cls(
            [folder.resolve() for folder in folders], files, installed.objective, max_trials, max_params
        )

    def admit(self, spec: Spec, folder: Path | None = None) -> Spec:
        """The spec with the operator's plug-ins and commands. Admitting it again changes nothing."""
        self.check_trials(spec.run.trials)
        if (spec.budget.params or 0) > self.max_params:
            raise BadInput(f"budget.params: this service takes at most {format_count(self.max_params)}")
        if spec.ladder is not None and spec.ladder.params[-1] > self.max_params:
            raise BadInput(f"ladder.params: this service takes at most {format_count(self.max_params)}")
        if spec.run.ray not in (None, "local"):
            raise BadInput("run.ray: the service decides where searches run; remove the key")
        if spec.run.checkpoints is not None:
            raise BadInput("run.checkpoints: the service decides where they go; remove the key")
        self.check_plugins(spec.plugins)
        own = {name: table for name, table in spec.objective.items() if table != self.commands.get(name)}
        for name, table in own.items():
            if name in self.commands:
                raise BadInput(f"objective.{name}: the service's operator has set this up; remove the table")
            if (table.use or name) == "command":
                installed = ", ".join(self.commands) or "none"
                raise BadInput(
                    f"objective.{name}: this service runs only its operator's commands ({installed})"
                )
        named: dict[str, Any] = {
            "baseline": spec.baseline,
            "data": [spec.data.path, spec.data.tokenizer],
            "prior.law": spec.prior.law,
            "run.hardware": spec.run.hardware,
            "space": spec.space.rest,
            "serving": spec.serving.files,
            "profile": [profile.files for profile in spec.profile.values()],
        }
        named |= {f"objective.{name}": [table.inputs, table.rest] for name, table in own.items()}
        for key, value in named.items():
            for text in dict.fromkeys(_texts(value)):
                self._check_path(key, text, folder or self.folders[0])
        if spec.data.path is not None:
            self._check_matches(spec.data.path, folder or self.folders[0])
        names = objectives_of(spec)
        tables = {name: table.given() for name, table in (self.tables_for(names) | spec.objective).items()}
        return spec.changed({"plugins": list(map(str, self.plugins)), "objective": tables})

    def tables_for(self, objectives: set[str]) -> dict[str, ObjectiveSpec]:
        return {name: table for name, table in self.commands.items() if name in objectives}

    def check_trials(self, trials: int | None) -> None:
        if (trials or 0) > self.max_trials:
            raise BadInput(f"run.trials: this service takes at most {self.max_trials:,}")

    def check_plugins(self, paths: Sequence[str]) -> None:
        """A spec may name the operator's files, so that one spec serves here and on a laptop."""
        for path in paths:
            if path not in {name for file in self.plugins for name in (str(file), file.name)}:
                installed = ", ".join(file.name for file in self.plugins) or "none"
                raise BadInput(
                    f"plugins: this service runs only its operator's ({installed}), not {path[:200]!r}"
                )

    def _check_matches(self, path: str, folder: Path) -> None:
        """A pattern or a prefix may not reach a link that would be refused if it were named."""
        try:
            matches = expand(folder / path)
        except BadInput:  # planning reports it
            return
        for match in matches:
            real = Path(os.path.realpath(match))
            if not any(real.is_relative_to(allowed) for allowed in self.folders):
                raise BadInput(f"data: {path[:200]!r} leads outside the service's data folders")

    def _check_path(self, key: str, text: str, folder: Path) -> None:
        """Any text may be a path to some plug-in, so none may lead out of the data folders."""
        if len(text) > MAX_TEXT:
            raise BadInput(f"{key}: this service takes no text of over {MAX_TEXT:,} characters")
        if "\0" not in text and not text.startswith("~"):
            real = Path(os.path.realpath(folder / text))
            if any(real.is_relative_to(allowed) for allowed in self.folders):
                return
            # In a search that was started elsewhere, a word that names no file is just a word.
            if folder not in self.folders and real.parent == folder and not os.path.lexists(real):
                return
        raise BadInput(
            f"{key}: {text[:200]!r} is outside the service's data folders; give a path relative to them"
        )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item)
