"""Trained proxies: trained once, shared by every objective that needs them, and kept for later ones."""

import json
import logging
import uuid
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from nas.engine.measure.checkpoints import copies, weights_file
from nas.engine.measure.request import RunContext
from nas.errors import Infeasible
from nas.hashing import digest
from nas.model import Decoder
from nas.shape import Shape
from nas.training import train

Run = tuple[Decoder, dict[str, Any]]

logger = logging.getLogger(__name__)


def trained_proxy(setting: RunContext, shape: Shape, tokens: int, seed: int) -> Run:
    """The proxy and its training report. Callers must leave both as they are."""
    run = _latest(setting, shape, tokens, seed)
    if isinstance(run, str):
        raise Infeasible(run)
    return run


def find_proxy(*paths: Path) -> Run | None:
    """The run in the first of these files that is whole."""
    for each in paths:
        with suppress(OSError, SafetensorError):  # missing, or cut short
            with safe_open(each, "pt") as file:
                facts = {key: json.loads(text) for key, text in file.metadata().items()}
            model = Decoder(Shape.from_dict(facts["shape"]))
            model.load_state_dict(load_file(each))
            return model.eval(), facts["report"]
    return None


@lru_cache(maxsize=1)
def _latest(setting: RunContext, shape: Shape, tokens: int, seed: int) -> Run | str:
    """The run, or why it is infeasible: the next objective must not pay to find that out again."""
    assert setting.corpus is not None and setting.files is not None
    path = setting.files / (name := weights_file(shape, setting.training_conditions, tokens, seed))
    if (found := find_proxy(*([path] if setting.fresh else copies(setting.files, name)))) is not None:
        return found[0].to(setting.proxy.device), found[1]

    checkpoint = path.with_name(f"checkpoint-{digest(setting.training_conditions)}.pt")
    small, anchor = setting.proxy_shape(shape), setting.proxy_shape(setting.reference)
    try:
        model, report = train(
            small, setting.corpus, setting.proxy, tokens, seed, anchor=anchor, checkpoint=checkpoint
        )
    except Infeasible as error:
        return str(error)
    if tokens == setting.tokens and _keep(path, model, asdict(report)):
        checkpoint.unlink(missing_ok=True)
    return model.eval(), asdict(report)


def _keep(path: Path, model: Decoder, report: dict[str, Any]) -> bool:
    """A full disk costs the weights, and not the run's result."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    facts = {"shape": json.dumps(model.shape.to_dict()), "report": json.dumps(report)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(model.state_dict(), partial, facts)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        logger.warning("could not keep the trained proxy in %s: %s", path.parent, error)
        partial.unlink(missing_ok=True)
        return False
    return True
