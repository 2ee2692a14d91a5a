"""Trained proxies: trained once, shared by every objective that needs them, and kept for later ones."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from nas.engine.kept import copies, weights_path
from nas.engine.request import Setting
from nas.errors import Infeasible
from nas.model import Decoder
from nas.shape import Shape
from nas.training import train

Run = tuple[Decoder, dict[str, Any]]


def trained_proxy(setting: Setting, shape: Shape, tokens: int, seed: int) -> Run:
    """The proxy and its training report. Callers must leave both as they are."""
    run = _latest(setting, shape, tokens, seed)
    if isinstance(run, str):
        raise Infeasible(run)
    return run


def find_proxy(path: Path, anywhere: bool = False) -> Run | None:
    """The run at `path`, or with `anywhere` the same run in the folder of another search."""
    for each in copies(path) if anywhere else [path]:
        with suppress(OSError, SafetensorError):  # missing, or cut short
            with safe_open(each, "pt") as file:
                facts = {key: json.loads(text) for key, text in file.metadata().items()}
            model = Decoder(Shape.from_dict(facts["shape"]))
            model.load_state_dict(load_file(each))
            return model.eval(), facts["report"]
    return None


@lru_cache(maxsize=1)
def _latest(setting: Setting, shape: Shape, tokens: int, seed: int) -> Run | str:
    """The run, or why it is infeasible: the next objective must not pay to find that out again."""
    assert setting.corpus is not None
    path = weights_path(setting.files, shape, setting.training_conditions, tokens, seed)
    if (found := find_proxy(path, anywhere=not setting.fresh)) is not None:
        return found[0].to(setting.proxy.device), found[1]

    path.parent.mkdir(parents=True, exist_ok=True)
    checkpoint = path.with_name(f"checkpoint-{seed}.pt")
    small, anchor = setting.proxy_shape(shape), setting.proxy_shape(setting.reference)
    try:
        model, report = train(
            small, setting.corpus, setting.proxy, tokens, seed, anchor=anchor, checkpoint=checkpoint
        )
    except Infeasible as error:
        return str(error)
    if tokens == setting.tokens:
        partial = path.with_suffix(f".{os.getpid()}.part")
        save_file(
            model.state_dict(),
            partial,
            {"shape": json.dumps(small.to_dict()), "report": json.dumps(asdict(report))},
        )
        partial.replace(path)
        checkpoint.unlink(missing_ok=True)
    return model.eval(), asdict(report)
