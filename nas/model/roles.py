"""The roles of parameters, from which the recipe sets their initial values and learning rates."""

from typing import Literal, NamedTuple

from torch import nn

# "input" and "output" are the matrices inside a layer, of which the latter write to the residual stream.
Kind = Literal["embedding", "input", "output", "router", "head", "gain", "tied_gain", "bias"]


class Role(NamedTuple):
    kind: Kind
    rows: tuple[int, ...] = ()  # of each matrix, if the parameter joins several
    query_key_rows: int = 0  # how many of the first rows produce attention scores


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    """Each parameter's role by name, in the order of `named_parameters`.

    A module declares them in `roles`, by names relative to itself. A parameter that none declares is a
    bias if it is a vector, and otherwise an input matrix.
    """
    declared = {
        f"{path}.{name}" if path else name: role
        for path, module in model.named_modules()
        for name, role in getattr(module, "roles", {}).items()
    }
    return {
        name: declared.get(name, Role("input" if weight.ndim > 1 else "bias"))
        for name, weight in model.named_parameters()
    }
