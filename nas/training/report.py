"""What a training run found, as plain values. Nothing here loads PyTorch."""

from dataclasses import dataclass

# Stored losses and checkpoints are reused only under the same version: change it whenever results change.
RECIPE_VERSION = "3"


@dataclass(frozen=True)
class TrainingReport:
    """`loss` is in nats a token of held-out text; `bits_per_byte` is None where the text is unknown.

    `tokens`, `epochs` and the curves cover all that the model has seen, and the speed only what
    was done since the checkpoint, if the run went on from one. Each point of `curve` and `grad_norms`
    is [tokens so far, the mean since the point before]. Gradient norms are those before clipping.
    """

    loss: float
    bits_per_byte: float | None
    perplexity: float
    tokens: int
    epochs: float
    tokens_per_second: float
    curve: list[list[float]]
    grad_norms: list[list[float]]
    max_grad_norm: float
    spikes: int
    unstable: bool
    precision: str
