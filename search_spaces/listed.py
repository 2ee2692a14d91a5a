from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nas import BadInput, Budget, Choice, Knob, Shape
from nas.shape import ImportedShape, import_shape
from nas.text import read_json

MAX_SHAPES, MAX_NAME = 10_000, 100


class Listed:
    """The shapes that you list, used as they are. `shapes` is a JSON file, or the list itself.

    Each is a shape, a config, or the name of either. It may have a `name`, which is no part of the shape.
    """

    sizes_itself = True

    def __init__(self, shapes: str | list[Any]) -> None:
        self.source = shapes if isinstance(shapes, str) else "space.shapes"
        listed = read_json(Path(shapes)) if isinstance(shapes, str) else shapes
        if not isinstance(listed, list) or not 1 <= len(listed) <= MAX_SHAPES:
            raise BadInput(f"{self.source}: expected a JSON list of 1 to {MAX_SHAPES:,} shapes")
        self.shapes: list[Shape] = []
        self.named: dict[str, Shape] = {}
        self.imported_shapes: dict[str, ImportedShape] = {}
        for number, entry in enumerate(listed, 1):
            try:
                self._add(number, entry, Path(self.source).parent)
            except BadInput as error:
                raise BadInput(f"{self.source}: shape {number}: {error}") from None

    def _add(self, number: int, entry: Any, folder: Path) -> None:
        name = None
        if isinstance(entry, Mapping):
            entry = dict(entry)
            name = entry.pop("name", None)
            entry = entry.get("shape", entry)
        if not isinstance(entry, str | Mapping):
            raise BadInput(f"a shape must be a JSON object or a name, not {type(entry).__name__}")
        source = import_shape(entry, folder)
        if name is None and isinstance(entry, str):
            name = entry[-MAX_NAME:]
        self.shapes.append(source.shape)
        self.imported_shapes[f"shape {number} ({name})" if name else f"shape {number}"] = source
        if name is None:
            return
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_NAME):
            raise BadInput(f"name: expected one line of 1 to {MAX_NAME} characters")
        if name in self.named:
            raise BadInput(f"name: an earlier shape is named {name!r} too; give each its own name")
        self.named[name] = source.shape

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        for number, shape in enumerate(self.shapes, 1):
            if objection := budget.objection(shape):
                raise BadInput(f"{self.source}: shape {number} cannot be searched: {objection}")
        return {"index": Choice(range(len(self.shapes)), allowed=range(len(self.shapes)))}

    def build(self, values: Mapping[str, Any], budget: Budget) -> Shape:
        return self.shapes[int(values["index"])]

    def baseline(self, budget: Budget) -> None:
        return None
