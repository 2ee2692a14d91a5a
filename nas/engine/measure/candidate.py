"""The Candidate that objectives are given. It builds, exports or trains what they need."""

import copy
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas.data import Corpus
from nas.data.cache import cache_dir, scratch_folder
from nas.engine.measure.request import Request
from nas.errors import BadInput
from nas.settings import Serving
from nas.shape import Shape
from nas.shape.stand_in import stand_in

if TYPE_CHECKING:
    from nas.model import Decoder


class LiveCandidate:
    def __init__(self, request: Request) -> None:
        self._request, self._stack = request, ExitStack()
        self.shape = request.shape
        self.reference_shape = request.setting.reference
        self._tokens = request.tokens or request.setting.tokens
        self.seed = request.seed
        self.serving = request.instrument.serving
        self.proxy = request.setting.proxy
        self.options = copy.deepcopy(request.instrument.options)

    def prepare(self) -> None:
        """Do the slow part now, so that it does not count against the objective's time limit."""
        if (needs := self._request.instrument.needs) != "shape":
            import torch

            torch.set_num_threads(self.proxy.threads if needs == "trained" else self.serving.threads)
            if 0 < (share := self._request.instrument.resources.get("GPU", 0)) < 1:
                # Or one shape could make the others on its GPU run out of memory, and count as infeasible.
                torch.cuda.set_per_process_memory_fraction(share)
            torch.manual_seed(self.seed)
            getattr(self, needs)
            torch.manual_seed(self.seed)  # alike whether the model was made or found

    def close(self) -> None:
        self._stack.close()

    @cached_property
    def proxy_shape(self) -> Shape:
        return self._request.setting.proxy_shape(self.shape)

    @property
    def tokens(self) -> int:
        if self.proxy.equal != "flops":
            return self._tokens
        setting = self._request.setting
        anchor, ours = (
            each.flops_per_token(self.proxy.context)
            for each in (setting.proxy_shape(setting.reference), self.proxy_shape)
        )
        return max(1, round(self._tokens * anchor / ours))

    @cached_property
    def workdir(self) -> Path:
        assert self._request.setting.files is not None
        folder = self._request.setting.files / self._request.folders[0]
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @cached_property
    def model(self) -> "Decoder":
        from nas.model.timer import served_model

        self._require("model", "model")
        return served_model(self._served(self.shape), self.serving)

    @property
    def reference(self) -> "Decoder":
        self._require("model", "reference")
        return _reference(self._served(self.reference_shape), self.serving)

    def _served(self, shape: Shape) -> Shape:
        allowed = self._request.instrument.allowance
        return stand_in(shape, self.serving, allowed) if allowed else shape

    @cached_property
    def export(self) -> Path:
        from nas.export import write_model

        self._require("export", "export")
        corpus = self._request.setting.corpus
        folder = self._stack.enter_context(scratch_folder(cache_dir() / "scratch")) / "model"
        tokenizer = None if corpus is None else corpus.tokenizer_json()
        write_model(self.shape, folder, context=self.serving.context, tokenizer_json=tokenizer)
        return folder

    @cached_property
    def trained(self) -> "Decoder":
        return copy.deepcopy(self._run("trained")[0])

    @property
    def training(self) -> Mapping[str, Any]:
        return copy.deepcopy(self._run("training")[1])

    @property
    def corpus(self) -> Corpus:
        self._require("trained", "corpus")
        assert self._request.setting.corpus is not None
        return self._request.setting.corpus

    def _run(self, attribute: str) -> tuple["Decoder", dict[str, Any]]:
        from nas.engine.measure.proxy import trained_proxy

        self._require("trained", attribute)
        return trained_proxy(self._request.setting, self.shape, self._tokens, self.seed)

    def _require(self, needs: str, attribute: str) -> None:
        if self._request.instrument.needs != needs:
            raise BadInput(f'candidate.{attribute} is only there for an objective with needs="{needs}"')


@lru_cache(maxsize=1)
def _reference(shape: Shape, serving: Serving) -> "Decoder":
    from nas.model.timer import served_model

    return served_model(shape, serving)


def release_memory() -> None:
    """Give back the GPU's memory between jobs: another worker may be next on this device."""
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        _reference.cache_clear()
        torch.cuda.empty_cache()
