"""The decoder. Tensor names end in their dimensions: Batch, Time, Width, Heads, head Dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nas.errors import BadInput
from nas.model.attention import Attention, Rotation, rotation
from nas.model.cache import KVCache, LayerCache
from nas.model.feed_forward import Experts, FeedForward
from nas.model.norm import Norm
from nas.shape import Layer, Shape


class Block(nn.Module):
    """A pre-norm layer that works on the first `width` coordinates of a stream of any width."""

    def __init__(self, shape: Shape, layer: Layer, reads: int, writes: int) -> None:
        super().__init__()
        self.layer, self.writes = layer, writes
        # If no later layer reads all of this one, none reads what lies beyond it either.
        self.carries = shape.resize == "carry" and writes == layer.width
        gpt2 = shape.family == "gpt2"
        self.attention_norm = Norm(layer.width, reads, centred=gpt2)
        self.attention = Attention(shape, layer, reads)
        self.ff_norm = Norm(layer.width, layer.width, centred=gpt2)
        self.ff = Experts(layer, writes) if layer.experts > 1 else FeedForward(layer, writes, gated=not gpt2)

    def forward(
        self, stream_BTW: Tensor, by: Rotation | None = None, cache: LayerCache | None = None, start: int = 0
    ) -> Tensor:
        x_BTW, spare = stream_BTW, stream_BTW.size(-1) - self.layer.width
        if spare > 0:
            x_BTW, carried_BTW = stream_BTW.split_with_sizes([self.layer.width, spare], -1)
        elif spare < 0:
            x_BTW = F.pad(stream_BTW, (0, -spare))
        x_BTW = x_BTW + self.attention(self.attention_norm(x_BTW), by, cache, start)
        x_BTW = _first(x_BTW, self.writes) + self.ff(self.ff_norm(x_BTW))
        return torch.cat([x_BTW, carried_BTW], -1) if spare > 0 and self.carries else x_BTW


def _first(x: Tensor, count: int) -> Tensor:
    return x if x.size(-1) == count else x[..., :count]


class Decoder(nn.Module):
    """The language model for a shape, with exactly the parameters that the shape counts."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocab, shape.d_model)
        self.positions = nn.Embedding(shape.positions, shape.d_model) if shape.positions else None
        self.blocks = nn.ModuleList(
            Block(shape, layer, *span) for layer, span in zip(shape.layers, shape.spans, strict=True)
        )
        self.norm = Norm(shape.d_model, shape.d_model, centred=shape.family == "gpt2")
        self.head = None if shape.tied else nn.Linear(shape.d_model, shape.vocab, bias=False)
        self._rotated_heads = max(layer.heads + layer.kv_heads for layer in shape.layers)
        self._rotated_sizes = () if shape.positions else sorted({layer.head_dim for layer in shape.layers})

    @property
    def unembedding(self) -> Tensor:
        """The output matrix, which is the embedding's if they are tied."""
        return (self.embedding if self.head is None else self.head).weight

    def forward(self, tokens_BT: Tensor, cache: KVCache | None = None) -> Tensor:
        """Logits for the token after each one. With a cache, the tokens follow those already in it."""
        return F.linear(self.hidden(tokens_BT, cache), self.unembedding)

    def hidden(self, tokens_BT: Tensor, cache: KVCache | None = None) -> Tensor:
        """What the unembedding reads."""
        count = tokens_BT.size(1)
        start = 0 if cache is None else cache.advance(count)
        positions_T = torch.arange(start, start + count, device=tokens_BT.device)
        stream_BTW = self.embedding(tokens_BT)
        if self.positions is not None:
            if start + count > self.shape.positions:
                raise BadInput(f"the model has {self.shape.positions} positions, not {start + count}")
            stream_BTW = stream_BTW + self.positions(positions_T)
        rotations = {
            size: rotation(positions_T, self._rotated_heads, size, self.shape.rope_base, stream_BTW.dtype)
            for size in self._rotated_sizes
        }
        for index, (block, layer) in enumerate(zip(self.blocks, self.shape.layers, strict=True)):
            layer_cache = None if cache is None else cache.layers[index]
            stream_BTW = block(stream_BTW, rotations.get(layer.head_dim), layer_cache, start)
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
