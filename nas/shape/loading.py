"""Find the shape that a name or a path stands for."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nas.arguments import checked
from nas.errors import BadInput, about, unknown
from nas.shape.huggingface import from_hf_config, is_hf_config, left_out, text_config
from nas.shape.presets import PRESET_CONFIGS, PRESETS
from nas.shape.shape import Shape
from nas.text import read_json

_CONFIG = "config.json"
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/[\w.-]{1,96}", re.ASCII)


@dataclass(frozen=True)
class ImportedShape:
    """A shape, with the `config` that it was read from, if any, and `notes` on what that has besides."""

    shape: Shape
    config: Mapping[str, Any] | None = None
    notes: tuple[str, ...] = ()


@checked
def load_shape(source: str | Path, base: Path | None = None) -> Shape:
    """A preset, a Hugging Face `config.json`, its folder or its model's name, or a shape file.

    A relative path is taken from `base`. A preset's name wins over a file's: write `./gpt2` for the file.
    A file or a folder wins over a name on Hugging Face, from where only the config is fetched.
    """
    return import_shape(source, base).shape


@checked
def import_shape(source: str | Path | Mapping[str, Any], base: Path | None = None) -> ImportedShape:
    """As `load_shape`, but with the config. It also takes the JSON object that such a file would hold."""
    if isinstance(source, Mapping):
        return _source_in(source)
    if isinstance(source, str) and (name := source.strip().lower()) in PRESETS:
        return ImportedShape(PRESETS[name], _plain_json(PRESET_CONFIGS[name]))
    shown = path = (base or Path()) / os.path.expanduser(source)  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        shown = path = path / _CONFIG
    elif not os.path.lexists(path) and isinstance(source, str) and path.suffix.lower() != ".json":
        if not _HUB_NAME.fullmatch(source.strip()):
            raise BadInput(f"there is no file {path}, and it is an {unknown('preset', source, PRESETS)}")
        shown, path = Path(source), _fetch(source.strip())
    data = read_json(path)
    with about(shown):
        return _source_in(data)


def _source_in(data: object) -> ImportedShape:
    if isinstance(data, Mapping):
        if is_hf_config(data):
            return ImportedShape(from_hf_config(data), _plain_json(text_config(data)), tuple(left_out(data)))
        # The JSON of `nas advise` and `nas front` has a recommendation, which is like that of `nas pick`.
        if (data := data.get("recommended", data)) is None:
            raise BadInput("it recommends no shape; loosen the conditions")
    if isinstance(data, Mapping):
        # What `nas shape` and `nas pick` print holds the shape under this key.
        data = data.get("shape", data)
    return ImportedShape(Shape.from_dict(data))


def _plain_json(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the settings that hold an infinity, which a database or a web page cannot take."""
    texts = {key: json.dumps(value, default=str) for key, value in config.items()}
    return {
        key: json.loads(text) for key, text in texts.items() if not re.search(r"\b(Infinity|NaN)\b", text)
    }


def _fetch(name: str) -> Path:
    """A copy that was fetched before also serves offline."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, _CONFIG))
    except errors.GatedRepoError:
        cause = (
            "the model is gated. Accept its terms on its page, and then set HF_TOKEN or run `hf auth login`"
        )
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it has no such model, or the model is private. Check the name, or set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        cause = (
            f"it answered with status {status}. The model may be gated or private: check HF_TOKEN"
            if status
            else "this machine is offline, and has no copy. Check the network and HF_HUB_OFFLINE"
        )
    except errors.EntryNotFoundError:
        cause = f"the model has no {_CONFIG}. Name the original, not an adapter or a GGUF copy"
    except Exception as error:  # it passes on the errors of its HTTP library, which differs between versions
        cause = str(error).strip().partition("\n")[0].rstrip(".")
    model = re.sub(r"-(base|instruct|chat|it|pt|v0\.1)\b", "", name.partition("/")[2].lower())
    instead = f"the preset {model}" if model in PRESETS else f"a copy of its {_CONFIG}"
    raise BadInput(
        f"{name} is no file or folder, and Hugging Face did not give it: {cause}. Or name {instead}"
    )
