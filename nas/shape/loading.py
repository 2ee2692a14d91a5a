"""Find the shape that a name or a path stands for."""

import os
from collections.abc import Mapping
from pathlib import Path

from nas.arguments import checked
from nas.errors import BadInput, about, unknown
from nas.shape.huggingface import from_hf_config, is_hf_config
from nas.shape.presets import PRESETS
from nas.shape.shape import Shape
from nas.text import read_json


@checked
def load_shape(source: str | Path, base: Path | None = None) -> Shape:
    """A preset, a Hugging Face `config.json` or a folder that holds one, or a shape file.

    A relative path is taken from `base`. A preset's name wins over a file's: write `./gpt2` for the file.
    """
    if isinstance(source, str) and (preset := PRESETS.get(source.strip().lower())):
        return preset
    path = (base or Path()) / os.path.expanduser(source)  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        path /= "config.json"
    elif not os.path.lexists(path) and isinstance(source, str) and path.suffix.lower() != ".json":
        raise BadInput(f"there is no file {path}, and it is an {unknown('preset', source, PRESETS)}")
    data = read_json(path)
    with about(path):
        return _shape_in(data)


def _shape_in(data: object) -> Shape:
    if isinstance(data, Mapping):
        if is_hf_config(data):
            return from_hf_config(data)
        # What `nas shape` and `nas pick` print holds the shape under this key.
        data = data.get("shape", data)
    return Shape.from_dict(data)
