"""The Candidate that objectives are given. It builds, exports or trains what they need."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas.data import Corpus
from nas.data.cache import cache_dir, scratch_folder
from nas.engine.fidelity import Fidelity
from nas.engine.measure.checkpoints import TrainedProxy, copies, load_proxy, save_proxy
from nas.engine.measure.gpu import cap_memory, references
from nas.engine.measure.request import Request, RunContext
from nas.engine.measure.stand_in import stand_in
from nas.errors import BadInput, Infeasible
from nas.hardware.cost_model import CostModel
from nas.plugins import Runtime
from nas.settings import PYTORCH_RUNTIMES
from nas.shape import Shape

if TYPE_CHECKING:
    from nas.model import Decoder


class LiveCandidate:
    """Implements `nas.Candidate`, which documents the attributes.

    `read_target` is whether the objective has used the full-size shape, and not only the proxy.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._stack = request, ExitStack()
        self._context, self._objective, self._fidelity = request.context, request.objective, request.fidelity
        self.read_target = False
        self.reference_shape = request.context.reference
        self.seed = request.seed
        self.serving = request.objective.serving
        self.proxy = request.context.proxy
        self.options = copy.deepcopy(request.objective.options)

    def prepare(self) -> None:
        """Build what the objective needs now, so that this does not count against its timeout.

        The model of another runtime than PyTorch's is built when it is used, as loading it may hang too.
        """
        needs = self._objective.needs
        if self._objective.runtime:
            self._check_runtime()
        if "GPU" in self._objective.resources and needs != "trained":
            _train_once.cache_clear()
        references.make_room_for(self._objective)
        cap_memory(self._objective)
        if needs != "shape" and (needs != "model" or self._objective.load_runtime().uses_pytorch):
            import torch

            torch.set_num_threads(self.proxy.threads if needs == "trained" else self.serving.threads)
            torch.manual_seed(self.seed)
            getattr(self, needs)
            torch.manual_seed(self.seed)  # the same state whether the model was built or loaded

    def _check_runtime(self) -> None:
        name, planned = self.serving.runtime, self._objective.metric.conditions.get("runtime_version")
        if self._objective.resources and planned and (found := self.runtime.version()) != planned:
            raise BadInput(f"this worker has {name} {found}, and the search uses {planned}; install that one")
        if reason := self.runtime.objection(self.shape):
            raise Infeasible(f"{name} cannot run it: {reason}")
        if self.serving.hardware and (reason := self.cost_model.objection(self.shape)):
            raise Infeasible(reason)

    def close(self) -> None:
        self._stack.close()
        if self._objective.runtime and self.serving.gpu_layers and "GPU" not in self._objective.resources:
            references.clear()  # its layers are on a GPU that this worker does not hold

    def keep_for_twins(self) -> None:
        """An objective that read the target is called for each twin, so even a short rung's weights stay."""
        if self.read_target and self._objective.needs == "trained" and self._fidelity.shrinking:
            assert self._context.files is not None
            if not (path := self._context.files / self._request.proxy_files[0]).exists():
                save_proxy(path, self._trained_proxy("trained"))

    @cached_property
    def shape(self) -> Shape:
        self.read_target = True
        return self._request.shape

    @cached_property
    def proxy_shape(self) -> Shape:
        return self._fidelity.proxy_shape(self._request.shape)

    @property
    def tokens(self) -> int:
        if self.proxy.equal != "flops":
            return self._fidelity.tokens
        reference = self._fidelity.proxy_shape(self.reference_shape)
        budget = self._fidelity.tokens * reference.flops_per_token(self.proxy.context)
        return max(1, round(budget / self.proxy_shape.flops_per_token(self.proxy.context)))

    @cached_property
    def workdir(self) -> Path:
        assert self._context.files is not None
        folder = self._context.files / self._request.folders[0]
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def runtime(self) -> Runtime:
        if not (self._objective.runtime or self.serving.runtime in PYTORCH_RUNTIMES):
            raise BadInput(
                f"only an objective with runtime_method can use the runtime {self.serving.runtime}"
            )
        return self._objective.load_runtime()

    @cached_property
    def cost_model(self) -> CostModel:
        if not (self.serving.hardware and self._objective.modelled):
            raise BadInput("candidate.cost_model is only there with serving.hardware")
        return self._objective.load_cost_model()

    @cached_property
    def model(self) -> Any:
        self._require("model", "model")
        return self._objective.load_runtime().prepare(self._served(self.shape))

    @property
    def reference(self) -> Any:
        self._require("model", "reference")
        return references.get(self._objective, self._served(self.reference_shape))

    def _served(self, shape: Shape) -> Shape:
        allowance = self._objective.allowance
        return stand_in(shape, self._objective.load_runtime(), allowance) if allowance else shape

    @cached_property
    def export(self) -> Path:
        from nas.export import write_model

        self._require("export", "export")
        corpus = self._context.corpus
        folder = self._stack.enter_context(scratch_folder(cache_dir() / "scratch")) / "model"
        write_model(
            self.shape,
            folder,
            context=self.serving.context,
            tokenizer_json=corpus.tokenizer_json() if corpus else None,
            special_tokens=corpus.special_tokens() if corpus else None,
        )
        return folder

    @cached_property
    def trained(self) -> "Decoder":
        return copy.deepcopy(self._trained_proxy("trained").model)

    @property
    def training(self) -> Mapping[str, Any]:
        return copy.deepcopy(self._trained_proxy("training").report)

    @property
    def corpus(self) -> Corpus:
        self._require("trained", "corpus")
        assert self._context.corpus is not None
        return self._context.corpus

    def _trained_proxy(self, attribute: str) -> TrainedProxy:
        self._require("trained", attribute)
        keep = self._fidelity == self._objective.full_fidelity
        files = tuple(self._request.proxy_files)
        result = _train_once(self._context, self._request.shape, files, self._fidelity, self.seed, keep)
        if isinstance(result, str):
            raise Infeasible(result)
        return result

    def _require(self, needs: str, attribute: str) -> None:
        if self._objective.needs != needs:
            raise BadInput(f'candidate.{attribute} is only there for an objective with needs="{needs}"')


@lru_cache(maxsize=1)
def _train_once(
    context: RunContext,
    shape: Shape,
    files: tuple[str, ...],
    fidelity: Fidelity,
    seed: int,
    keep: bool,
) -> TrainedProxy | str:
    """The trained proxy, or why it is infeasible. The cache lets several objectives share one run."""
    from nas.training import train

    assert context.corpus is not None and context.files is not None
    name, checkpoint_name = files
    path, checkpoint = context.files / name, context.files / checkpoint_name
    if stored := load_proxy(*([path] if context.fresh else copies(context.files, name))):
        return TrainedProxy(stored.model.to(context.proxy.device), stored.report)

    small, anchor = fidelity.proxy_shape(shape), fidelity.proxy_shape(context.reference)
    try:
        model, report = train(
            small, context.corpus, context.proxy, fidelity.tokens, seed, anchor=anchor, checkpoint=checkpoint
        )
    except Infeasible as error:
        return str(error)
    trained = TrainedProxy(model.eval(), asdict(report))
    if keep and save_proxy(path, trained):
        checkpoint.unlink(missing_ok=True)
    return trained
