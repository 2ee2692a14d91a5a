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
    """The role of each of a Decoder's parameters by name, in the order of `named_parameters`.

    A module declares them in `roles`, by names relative to itself. An undeclared vector is a bias, and an
    undeclared matrix is an input inside the blocks and an embedding outside them.
    """
    declared = {
        f"{path}.{name}" if path else name: role
        for path, module in model.named_modules()
        for name, role in getattr(module, "roles", {}).items()
    }
    in_blocks = set(model.get_submodule("blocks").parameters())

    def default(weight: nn.Parameter) -> Role:
        if weight.ndim < 2:
            return Role("bias")
        return Role("input" if weight in in_blocks else "embedding")

    return {name: declared.get(name) or default(weight) for name, weight in model.named_parameters()}
