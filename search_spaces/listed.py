from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nas import BadInput, Budget, Choice, Knob, Shape
from nas.text import read_json

MAX_SHAPES = 10_000


class Listed:
    """The shapes that you list, used as they are. `shapes` is a JSON file, or the list itself."""

    sizes_itself = True

    def __init__(self, shapes: str | list[Any]) -> None:
        self.source = shapes if isinstance(shapes, str) else "space.shapes"
        listed = read_json(Path(shapes)) if isinstance(shapes, str) else shapes
        if not isinstance(listed, list) or not 1 <= len(listed) <= MAX_SHAPES:
            raise BadInput(f"{self.source}: expected a JSON list of 1 to {MAX_SHAPES:,} shapes")
        self.shapes = []
        for number, shape in enumerate(listed, 1):
            try:
                self.shapes.append(Shape.from_dict(shape))
            except BadInput as error:
                raise BadInput(f"{self.source}: shape {number}: {error}") from None

    def knobs(self, budget: Budget) -> dict[str, Knob]:
        for number, shape in enumerate(self.shapes, 1):
            if objection := budget.objection(shape):
                raise BadInput(f"{self.source}: shape {number} cannot be searched: {objection}")
        return {"index": Choice(range(len(self.shapes)), allowed=range(len(self.shapes)))}

    def build(self, values: Mapping[str, Any], budget: Budget) -> Shape:
        return self.shapes[int(values["index"])]

    def baseline(self, budget: Budget) -> None:
        return None
