"""An automatic plan, once it is chosen: what is trained, and how the compute is expected to be spent.

A search stores it, and never plans again, since another machine or a busier one would choose otherwise.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from nas.engine.fidelity import Fidelity
from nas.engine.plan.speed import Gpu, Speed
from nas.settings import Proxy
from nas.shape import Shape
from nas.shape.shrinking import Shrinking
from nas.units import format_count, format_duration


@dataclass(frozen=True)
class Step:
    """A proxy size and its lengths in tokens, shortest first. `params` is None at full size."""

    params: int | None
    tokens: list[int]

    def fidelities(self, base: Fidelity, reference: Shape) -> list[Fidelity]:
        if self.params is None:
            size = replace(base, shrinking=Shrinking(1.0, base.vocab or reference.vocab, base.contexts[1]))
        else:
            size = base.resized(self.params, reference)
        return [replace(size, tokens=tokens) for tokens in self.tokens]

    def __str__(self) -> str:
        size = "full size" if self.params is None else f"{format_count(self.params)} parameters"
        return f"{size} on {' or '.join(map(format_count, self.tokens))} tokens"


@dataclass(frozen=True)
class ProxyPlan:
    """What the planner chose.

    Attributes:
        compute: The workers' seconds in all.
        first: What every trial is trained as. It has one length.
        steps: The larger or longer runs that the scheduler may choose from.
        larger_steps: Further ones, in case a user's trainer is faster than was assumed.
        split: The seconds that are expected to go to each purpose.
        detectable_gap: The half-width of a gap's 90% interval after the planned runs, in % of the loss.
        prior_gap: The same, with no runs.
        muon_share: On a GPU, the most of a step's time that Muon is expected to take in any of the runs.
        text_wanted: If the corpus limits the runs, the tokens of the longest that the compute would afford.
    """

    compute: float
    trials: int
    first: Step
    steps: list[Step]
    speed: Speed
    split: dict[str, float]
    notes: list[str]
    larger_steps: list[Step] = field(default_factory=list)
    detectable_gap: float | None = None
    prior_gap: float | None = None
    muon_share: float | None = None
    text_wanted: int | None = None

    def seconds(self, proxy: Shape, tokens: int) -> float:
        """The expected compute of one run."""
        return self.speed.seconds(proxy, tokens)

    def to_dict(self) -> dict[str, Any]:
        """As JSON. `proxy` has the keys of a spec's [proxy] that were chosen."""
        settings = self.speed.settings
        return {
            "compute": self.compute,
            "trials": self.trials,
            "proxy": {
                "params": self.first.params,
                "tokens": self.first.tokens[0],
                "context": settings.context,
                "batch_tokens": settings.batch_tokens,
                "lr_scale": settings.lr_scale,
            },
            "steps": [asdict(step) for step in self.steps],
            "larger_steps": [asdict(step) for step in self.larger_steps],
            "slowdown": self.speed.slowdown,
            "gpu": self.speed.gpu and self.speed.gpu.to_dict(),
            "split": self.split,
            "notes": self.notes,
            "detectable_gap": self.detectable_gap,
            "prior_gap": self.prior_gap,
            "muon_share": self.muon_share,
            "text_wanted": self.text_wanted,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], settings: Proxy) -> "ProxyPlan":
        """`settings` are those of training, with the planned context and batch."""
        return cls(
            compute=data["compute"],
            trials=data["trials"],
            first=Step(data["proxy"]["params"], [data["proxy"]["tokens"]]),
            steps=[Step(**step) for step in data["steps"]],
            larger_steps=[Step(**step) for step in data["larger_steps"]],
            speed=Speed(settings, data["slowdown"], Gpu.from_dict(data["gpu"]) if data["gpu"] else None),
            split=data["split"],
            notes=data["notes"],
            detectable_gap=data["detectable_gap"],
            prior_gap=data["prior_gap"],
            muon_share=data["muon_share"],
            text_wanted=data["text_wanted"],
        )

    def __str__(self) -> str:
        text = f"Planned for {format_duration(self.compute)} of compute: {self.trials} trials at {self.first}"
        if self.steps:
            largest = replace(self.steps[-1], tokens=self.steps[-1].tokens[-1:])
            text += f", and the best of them at up to {largest}"
        if self.detectable_gap is not None:
            text += (
                f". It expects to detect a gap of {self.detectable_gap:.2f}% "
                f"(the prior alone: {self.prior_gap:.2f}%)"
            )
        return " ".join([f"{text}.", *self.notes])
