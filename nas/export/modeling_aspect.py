"""A decoder-only transformer whose layers may differ in every size. It needs only torch and transformers.

All layers share one residual stream. A layer of width w reads and writes its first w coordinates; the rest
are carried past it (`resize = "carry"`) or dropped and later padded with zeros (`"pad"`). Weights that could
only read zeros, or write what nothing reads, do not exist.
"""

# mypy: allow-untyped-calls, allow-untyped-decorators

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.masking_utils import (
    create_causal_mask,
    create_sliding_window_causal_mask,
    sliding_window_overlay,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeCausalLMOutputWithPast
from transformers.utils.generic import can_return_tuple


class AspectConfig(PreTrainedConfig):
    """`layers` gives each one's width, d_ff, heads, kv_heads, head_dim, experts, active_experts and window.

    A layer may also have shared_d_ff, or for latent attention kv_rank, q_rank, rope_dim and v_dim.
    The llama family has RMSNorm, SwiGLU and RoPE; gpt2 has LayerNorm, GELU, biases and learned `positions`.
    """

    model_type = "aspect"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "aux_loss"]

    family: str = "llama"
    vocab_size: int = 256
    hidden_size: int = 64
    layers: Any = ()
    resize: str = "carry"
    positions: int = 0
    rope_base: float = 10_000.0
    qkv_bias: bool = False
    qk_norm: bool = False
    norm_eps: float = 1e-5
    router_aux_loss_coef: float = 0.01
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        # The caches in transformers size themselves by these three.
        windows = [layer["window"] for layer in self.layers]
        self.num_hidden_layers = len(windows)
        self.layer_types = ["sliding_attention" if window else "full_attention" for window in windows]
        self.sliding_window = max(filter(None, windows), default=None)


def layer_sizes(config: AspectConfig) -> Iterator[SimpleNamespace]:
    """Each layer's sizes, and how many of its coordinates are written before it and read after it."""
    widths = [layer["width"] for layer in config.layers]
    before, after = [config.hidden_size, *widths[:-1]], [*widths[1:], config.hidden_size]
    if config.resize == "carry":
        before, after = list(accumulate(before, max)), list(accumulate(reversed(after), max))[::-1]
    for layer, width, written, read in zip(config.layers, widths, before, after, strict=True):
        sizes = {"shared_d_ff": 0, "kv_rank": None, "q_rank": None, **layer}
        yield SimpleNamespace(**sizes, reads=min(width, written), writes=min(width, read))


class Norm(nn.Module):
    """Normalises all coordinates, and returns the first `kept`."""

    def __init__(self, config: AspectConfig, kept: int) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(kept))
        self.bias = nn.Parameter(torch.zeros(kept)) if config.family == "gpt2" else None

    def forward(self, x: Tensor) -> Tensor:
        normalise: Any = F.rms_norm if self.bias is None else F.layer_norm
        normal: Tensor = normalise(x.float(), x.shape[-1:], eps=self.eps)[..., : len(self.weight)]
        return (normal * self.weight + (0 if self.bias is None else self.bias)).to(x.dtype)


def rotate(x_BHTD: Tensor, positions_BT: Tensor, base: float) -> Tensor:
    """Half-split RoPE."""
    size = x_BHTD.size(-1)
    angles = positions_BT[:, None, :, None] * base ** (-torch.arange(0, size, 2, device=x_BHTD.device) / size)
    cos, sin = angles.cos().to(x_BHTD.dtype), angles.sin().to(x_BHTD.dtype)
    first, second = x_BHTD.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, config: AspectConfig, size: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.size, self.index = size, index
        gpt2 = config.family == "gpt2"
        self.rope_base = None if gpt2 else config.rope_base
        all_heads = size.heads + 2 * size.kv_heads
        self.qkv = nn.Linear(size.reads, all_heads * size.head_dim, bias=gpt2 or config.qkv_bias)
        self.out = nn.Linear(size.heads * size.head_dim, size.width, bias=gpt2)
        self.q_norm = Norm(config, size.head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = Norm(config, size.head_dim) if config.qk_norm else nn.Identity()

    def forward(self, x_BTW: Tensor, mask: Tensor | None, positions_BT: Tensor, cache: Cache | None) -> Any:
        size = self.size
        qkv_BHTD = self.qkv(x_BTW).unflatten(-1, (-1, size.head_dim)).transpose(1, 2)
        q, k, v = qkv_BHTD.split([size.heads, size.kv_heads, size.kv_heads], 1)
        q, k = self.q_norm(q), self.k_norm(k)
        if self.rope_base:
            q, k = rotate(q, positions_BT, self.rope_base), rotate(k, positions_BT, self.rope_base)
        if cache is not None:
            k, v = cache.update(k, v, self.index)
        # transformers leaves the mask out when a plain causal one will do.
        causal, grouped = mask is None and q.size(2) > 1, size.heads != size.kv_heads
        mixed_BHTD = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
        return self.out(mixed_BHTD.transpose(1, 2).flatten(2))


class LatentAttention(nn.Module):
    """Keys and values are projections of a latent, and only that and one rotary key are cached."""

    def __init__(self, config: AspectConfig, size: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.size, self.index, self.rope_base = size, index, config.rope_base
        queries = size.heads * (size.head_dim + size.rope_dim)
        self.pieces = [size.q_rank or queries, size.kv_rank, size.rope_dim]
        self.down = nn.Linear(size.reads, sum(self.pieces), bias=False)
        self.q_norm = Norm(config, size.q_rank) if size.q_rank else nn.Identity()
        self.q_up = nn.Linear(size.q_rank, queries, bias=False) if size.q_rank else nn.Identity()
        self.kv_norm = Norm(config, size.kv_rank)
        self.kv_up = nn.Linear(size.kv_rank, size.heads * (size.head_dim + size.v_dim), bias=False)
        self.out = nn.Linear(size.heads * size.v_dim, size.width, bias=False)

    def forward(self, x_BTW: Tensor, mask: Tensor | None, positions_BT: Tensor, cache: Cache | None) -> Any:
        size = self.size

        def by_head(x_B1TW: Tensor) -> Any:
            return x_B1TW[:, 0].unflatten(-1, (size.heads, -1)).transpose(1, 2)

        q, latent, k_rope = self.down(x_BTW)[:, None].split(self.pieces, -1)
        q, q_rope = by_head(self.q_up(self.q_norm(q))).split([size.head_dim, size.rope_dim], -1)
        q = torch.cat([q, rotate(q_rope, positions_BT, self.rope_base)], -1)
        latent, k_rope = self.kv_norm(latent), rotate(k_rope, positions_BT, self.rope_base)
        if cache is not None:
            latent, k_rope = cache.update(latent, k_rope, self.index)
        k, v = map(by_head, self.kv_up(latent).tensor_split([size.heads * size.head_dim], -1))
        k = torch.cat([k, k_rope.expand(-1, size.heads, -1, -1)], -1)
        mixed_BHTD = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None and q.size(2) > 1)
        return self.out(mixed_BHTD.transpose(1, 2).flatten(2))


def swiglu(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, -1)
    return F.silu(gate) * value


class FeedForward(nn.Module):
    def __init__(self, size: SimpleNamespace, d_ff: int, gated: bool) -> None:
        super().__init__()
        self.up = nn.Linear(size.width, (2 if gated else 1) * d_ff, bias=not gated)
        self.activation = swiglu if gated else nn.GELU(approximate="tanh")
        self.down = nn.Linear(d_ff, size.writes, bias=not gated)

    def forward(self, x_BTW: Tensor, real_BT: Tensor) -> tuple[Tensor, None]:
        return self.down(self.activation(self.up(x_BTW))), None


class Experts(nn.Module):
    """Top-k routing among SwiGLU experts, with the chosen ones' weights renormalised to sum to one."""

    def __init__(self, size: SimpleNamespace) -> None:
        super().__init__()
        self.active = size.active_experts
        self.router = nn.Linear(size.width, size.experts, bias=False)
        self.up = nn.Parameter(torch.empty(size.experts, 2 * size.d_ff, size.width))
        self.down = nn.Parameter(torch.empty(size.experts, size.writes, size.d_ff))
        self.shared = FeedForward(size, size.shared_d_ff, gated=True) if size.shared_d_ff else None

    def forward(self, x_BTW: Tensor, real_BT: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the balancing loss over tokens that are not padding: 1 for an even load."""
        x_NW = x_BTW.flatten(0, 1)
        odds_NE = self.router(x_NW).float().softmax(-1)
        weights_NK, chosen_NK = odds_NE.topk(self.active, -1)
        weights_NK = weights_NK / weights_NK.sum(-1, keepdim=True)
        out_NW = x_NW.new_zeros(len(x_NW), self.down.size(1))
        ups, downs = self.up.unbind(), self.down.unbind()
        for expert in chosen_NK.unique().tolist():
            rows, ranks = torch.where(chosen_NK == expert)
            output = F.linear(swiglu(F.linear(x_NW[rows], ups[expert])), downs[expert])
            out_NW.index_add_(0, rows, (output * weights_NK[rows, ranks, None]).to(out_NW.dtype))
        if self.shared is not None:
            out_NW = out_NW + self.shared(x_NW, real_BT)[0]

        share_N1 = real_BT.reshape(-1, 1) / real_BT.sum().clamp(min=1)
        load_E = (torch.zeros_like(odds_NE).scatter_(1, chosen_NK, 1 / self.active) * share_N1).sum(0)
        imbalance = len(load_E) * (load_E * (odds_NE * share_N1).sum(0)).sum()
        return out_NW.unflatten(0, x_BTW.shape[:2]), imbalance


class Block(GradientCheckpointingLayer):
    def __init__(self, config: AspectConfig, size: SimpleNamespace, index: int) -> None:
        super().__init__()
        self.size = size
        # If no later layer reads all of this one, none reads what lies beyond it either.
        self.carries = config.resize == "carry" and size.writes == size.width
        self.attention_norm = Norm(config, size.reads)
        self.attention = (LatentAttention if size.kv_rank else Attention)(config, size, index)
        self.ff_norm = Norm(config, size.width)
        self.ff = (
            Experts(size) if size.experts > 1 else FeedForward(size, size.d_ff, config.family == "llama")
        )

    def forward(
        self, stream: Tensor, mask: Tensor | None, positions_BT: Tensor, real_BT: Tensor, cache: Cache | None
    ) -> tuple[Tensor, Tensor | None]:
        width = self.size.width
        x_BTW = F.pad(stream, (0, width - stream.size(-1)))  # negative padding cuts
        x_BTW = x_BTW + self.attention(self.attention_norm(x_BTW), mask, positions_BT, cache)
        update_BTW, imbalance = self.ff(self.ff_norm(x_BTW), real_BT)
        x_BTW = x_BTW[..., : self.size.writes] + update_BTW
        return torch.cat([x_BTW, stream[..., width:]], -1) if self.carries else x_BTW, imbalance


@dataclass
class AspectOutput(BaseModelOutputWithPast):
    aux_loss: Tensor | None = None


class AspectPreTrainedModel(PreTrainedModel):
    config: AspectConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _supports_sdpa = True
    _input_embed_layer = "embedding"

    def _init_weights(self, module: nn.Module) -> None:
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() > 1:
                init.normal_(weight, std=self.config.initializer_range)
            else:
                init.constant_(weight, 0.0 if name == "bias" else 1.0)


class AspectModel(AspectPreTrainedModel):
    def __init__(self, config: AspectConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.positions = nn.Embedding(config.positions, config.hidden_size) if config.positions else None
        self.blocks = nn.ModuleList(Block(config, size, i) for i, size in enumerate(layer_sizes(config)))
        self.norm = Norm(config, config.hidden_size)
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> AspectOutput:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        stream = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        batch, count = stream.shape[:2]
        cache = kwargs.get("past_key_values", cache)  # its older name
        if cache is None and (
            self.config.use_cache and not self.training if use_cache is None else use_cache
        ):
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            start = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(count, device=stream.device)[None] + start
        if self.positions is not None:
            stream = stream + self.positions(position_ids)
        real_BT = stream.new_ones(batch, count, dtype=torch.bool)
        if attention_mask is not None and attention_mask.dim() == 2:
            real_BT = attention_mask[:, -count:].bool()

        windows = [layer["window"] for layer in self.config.layers]
        masks = {size: self._mask(size, stream, attention_mask, cache, position_ids) for size in set(windows)}
        states, imbalances = [], []
        for block, window in zip(self.blocks, windows, strict=True):
            states += [stream] if output_hidden_states else []
            stream, imbalance = block(stream, masks[window], position_ids, real_BT, cache=cache)
            imbalances += [] if imbalance is None else [imbalance]
        hidden = self.norm(stream[..., : self.config.hidden_size])
        return AspectOutput(
            last_hidden_state=hidden,
            cache=cache,
            hidden_states=(*states, hidden) if output_hidden_states else None,
            aux_loss=torch.stack(imbalances).mean() if imbalances else None,
        )

    def _mask(self, window: int | None, *inputs: Any) -> Any:
        if window is None:
            return create_causal_mask(self.config, *inputs)
        narrower = None if window == self.config.sliding_window else sliding_window_overlay(window)
        return create_sliding_window_causal_mask(self.config, *inputs, and_mask_function=narrower)


class AspectForCausalLM(AspectPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embedding.weight"}  # noqa: RUF012

    def __init__(self, config: AspectConfig) -> None:
        super().__init__(config)
        self.model = AspectModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """With a static cache `generate` would build the masks itself, and it knows of only one window."""
        return attention_mask

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """In training mode, the loss includes `router_aux_loss_coef` times the experts' balancing loss."""
        out = self.model(input_ids, attention_mask, position_ids, cache, inputs_embeds, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(out.last_hidden_state[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, logits.size(-1), **kwargs)
        if loss is not None and out.aux_loss is not None and self.training:
            loss = loss + self.config.router_aux_loss_coef * out.aux_loss
        return MoeCausalLMOutputWithPast(
            loss=loss, aux_loss=out.aux_loss, logits=logits, cache=out.cache, hidden_states=out.hidden_states
        )
