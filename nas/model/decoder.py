"""The decoder. Tensor names end in their dimensions: Batch, Time, Width, Heads, head Dimension."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.arguments import checked
from nas.errors import BadInput, brief
from nas.model.attention import Attention, KVCache, LayerCache, Rotation, rotation
from nas.model.feed_forward import Experts, FeedForward
from nas.model.latent import LatentAttention
from nas.model.norm import Norm
from nas.model.roles import Kind, Role
from nas.shape import Layer, Shape
from nas.shape.parts.attention import AttentionPart
from nas.shape.parts.base import Part, Site
from nas.shape.parts.experts import ExpertsPart
from nas.shape.parts.feed_forward import FeedForwardPart
from nas.shape.parts.hybrid import NOT_SEARCHABLE
from nas.shape.parts.latent import LatentAttentionPart

# The module for each kind of part. It is built from the part and its site.
MODULES: dict[type[Part], type[nn.Module]] = {
    AttentionPart: Attention,
    LatentAttentionPart: LatentAttention,
    FeedForwardPart: FeedForward,
    ExpertsPart: Experts,
}


class Block(nn.Module):
    """A layer that works on the first `width` coordinates of a stream of any width."""

    def __init__(self, layer: Layer, site: Site, carry: bool) -> None:
        super().__init__()
        self.layer, self.writes = layer, site.writes
        # If no later layer reads all of this one, none reads what lies beyond it either.
        self.carries = carry and site.writes == layer.width
        before, after = site.traits.pre_norms, site.traits.post_norms
        self.attention_norm = Norm(layer.width, site.reads, centred=site.gpt2) if before else None
        self.attention = MODULES[type(layer.attention)](layer.attention, site)
        self.attention_post_norm = Norm(layer.width, layer.width, centred=site.gpt2) if after else None
        self.ff_norm = Norm(layer.width, layer.width, centred=site.gpt2) if before else None
        self.ff = MODULES[type(layer.feed_forward)](layer.feed_forward, site)
        self.ff_post_norm = Norm(site.writes, site.writes, centred=site.gpt2) if after else None

    def forward(
        self, stream_BTW: Tensor, by: Rotation | None = None, cache: LayerCache | None = None, start: int = 0
    ) -> Tensor:
        x_BTW, spare = stream_BTW, stream_BTW.size(-1) - self.layer.width
        if spare > 0:
            x_BTW, carried_BTW = stream_BTW.split_with_sizes([self.layer.width, spare], -1)
        elif spare < 0:
            x_BTW = F.pad(stream_BTW, (0, -spare))
        update_BTW = self.attention(_normed(x_BTW, self.attention_norm), by, cache, start)
        x_BTW = x_BTW + _normed(update_BTW, self.attention_post_norm)
        update_BTW = self.ff(_normed(x_BTW, self.ff_norm))
        x_BTW = _first(x_BTW, self.writes) + _normed(update_BTW, self.ff_post_norm)
        return torch.cat([x_BTW, carried_BTW], -1) if spare > 0 and self.carries else x_BTW


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    normed: Tensor = x if norm is None else norm(x)
    return normed


def _first(x: Tensor, count: int) -> Tensor:
    return x if x.size(-1) == count else x[..., :count]


class Decoder(nn.Module):
    """The language model for a shape, with exactly the parameters that the shape counts."""

    @checked
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        if shape.hybrid:
            raise BadInput(f"cannot build this shape: {NOT_SEARCHABLE}")
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocab, shape.d_model)
        self.positions = nn.Embedding(shape.positions, shape.d_model) if shape.positions else None
        self.blocks = nn.ModuleList(
            Block(layer, site, carry=shape.resize == "carry")
            for layer, site in zip(shape.layers, shape.sites, strict=True)
        )
        # A tied embedding is too large to be a head as it is, so the last gain takes on the head's scale.
        gain: Kind = "tied_gain" if shape.tied else "gain"
        self.norm = Norm(shape.d_model, shape.d_model, centred=shape.family == "gpt2", kind=gain)
        self.head = None if shape.tied else nn.Linear(shape.d_model, shape.vocab, bias=False)
        self.roles = {
            "embedding.weight": Role("embedding"),
            "positions.weight": Role("embedding"),
            "head.weight": Role("head"),
        }
        attentions = [layer.attention for layer in shape.layers]
        self._rope_heads = max(part.rope_heads for part in attentions)
        self._rope_dims = () if shape.positions else sorted({part.rope_dim for part in attentions})

    @property
    def unembedding(self) -> Tensor:
        """The output matrix, which is the embedding's if they are tied."""
        return (self.embedding if self.head is None else self.head).weight

    def forward(self, tokens_BT: Tensor, cache: KVCache | None = None) -> Tensor:
        """Logits for the token after each one. With a cache, the tokens follow those already in it."""
        return F.linear(self.hidden(tokens_BT, cache), self.unembedding)

    def hidden(self, tokens_BT: Tensor, cache: KVCache | None = None) -> Tensor:
        """The final hidden states, which the unembedding reads."""
        # Not `checked`, which torch.compile would have to trace.
        if not isinstance(tokens_BT, Tensor):
            raise BadInput(f"tokens_BT must be a Tensor, not {brief(tokens_BT)}")
        if cache is not None and not isinstance(cache, KVCache):
            raise BadInput(f"cache must be a KVCache or None, not {brief(cache)}")
        return self._through(self.blocks, tokens_BT, cache)

    def _through(
        self, blocks: Iterable[nn.Module], tokens_BT: Tensor, cache: KVCache | None = None
    ) -> Tensor:
        """`blocks` are its own, or the trainer's compiled versions of them."""
        count = tokens_BT.size(1)
        start = 0 if cache is None else cache.advance(count)
        positions_T = torch.arange(start, start + count, device=tokens_BT.device)
        stream_BTW = self.embedding(tokens_BT)
        if self.positions is not None:
            if start + count > self.shape.positions:
                raise BadInput(f"the model has {self.shape.positions} positions, not {start + count}")
            stream_BTW = stream_BTW + self.positions(positions_T)
        rotations = {
            size: rotation(positions_T, self._rope_heads, size, self.shape.rope_base, stream_BTW.dtype)
            for size in self._rope_dims
        }
        for index, (block, layer) in enumerate(zip(blocks, self.shape.layers, strict=True)):
            layer_cache = None if cache is None else cache.layers[index]
            stream_BTW = block(stream_BTW, rotations.get(layer.attention.rope_dim), layer_cache, start)
        hidden_BTW: Tensor = self.norm(_first(stream_BTW, self.shape.d_model))
        return hidden_BTW

    def take_imbalance(self) -> Tensor | None:
        """The last training pass's load-balancing loss, averaged over expert layers, if there are any."""
        losses = []
        for block in self.blocks:
            if isinstance(block.ff, Experts) and block.ff.imbalance is not None:
                losses.append(block.ff.imbalance)
                block.ff.imbalance = None
        return torch.stack(losses).mean() if losses else None
