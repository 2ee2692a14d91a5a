"""What an objective is given."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from nas.settings import Proxy, Serving
from nas.shape import Shape

if TYPE_CHECKING:
    from nas.data import Corpus
    from nas.model import Decoder


class Candidate(Protocol):
    """One shape, with the settings to measure it under. Models are built when first asked for."""

    @property
    def shape(self) -> Shape:
        """The full-size target."""

    @property
    def proxy_shape(self) -> Shape:
        """What is trained in the target's place: with the tokenizer's vocabulary, at `proxy.params`."""

    @property
    def reference_shape(self) -> Shape:
        """The baseline, or else the space's first shape. `reference` is a model of it."""

    @property
    def tokens(self) -> int:
        """How long to train: the rung's tokens with `fidelity=True`, and otherwise the last rung's.

        Under equal FLOPs they are this shape's share.
        """

    @property
    def seed(self) -> int:
        """The search's seed, or with `noisy=True` that of the repeat."""

    @property
    def serving(self) -> Serving:
        """The settings of `[serving]`, or of the profile that the metric names."""

    @property
    def proxy(self) -> Proxy:
        """The settings of `[proxy]`, with the device and threads for training."""

    @property
    def options(self) -> Mapping[str, Any]:
        """The objective's defaults, overridden by its table in the spec."""

    @property
    def workdir(self) -> Path:
        """A folder for this objective, shape and seed, which is kept from one rung to the next."""

    @property
    def model(self) -> "Decoder":
        """With `needs="model"`: the target with random weights, on the serving device and in its dtype."""

    @property
    def reference(self) -> "Decoder":
        """With `needs="model"`: a model like `model` that is the same for every candidate of the search."""

    @property
    def export(self) -> Path:
        """With `needs="export"`: the target's Hugging Face folder, with random weights."""

    @property
    def trained(self) -> "Decoder":
        """With `needs="trained"`: the trained proxy, on `proxy.device`. It is the objective's own copy."""

    @property
    def training(self) -> Mapping[str, Any]:
        """With `needs="trained"`: the run's report, with `loss`, `curve` and more."""

    @property
    def corpus(self) -> "Corpus":
        """With `needs="trained"`: the tokens that the proxy was trained and validated on."""
