"""Training and decoding speed beside transformers' Llama with the same shape, weights and optimisers.

    python benchmarks/training_speed.py

Everything runs on one thread and is timed in process CPU time. The two models take turns, and each
ratio is the median over those turns, with its quartiles.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median, quantiles

import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from nas.model import Decoder, KVCache
from nas.settings import Proxy
from nas.shape import Layer, Shape
from nas.shape.families import FAMILIES
from nas.training.batches import batch_rows
from nas.training.recipes import Muon, new_model, optimizers_for
from nas.training.trainer import Trainer

# For each size: the shape, its batches, and how many turns to time.
CASES = {
    "200k": (Shape(vocab=256, d_model=64, layers=(Layer(64, 200, 4),) * 3), Proxy(), 100),
    "5M": (
        Shape(vocab=256, d_model=256, layers=(Layer(256, 704, 8),) * 6),
        Proxy(context=256, batch_tokens=2048),
        6,
    ),
}
DECODING_CONTEXT, DECODING_TURNS = 256, 200
Work = Callable[[], object]


def llama(model: Decoder) -> LlamaForCausalLM:
    """The same function as `model`, in transformers, with its fused attention."""
    from nas.export.tensors import renamed  # gpu_speed.py runs where its libraries are missing

    shape, layer = model.shape, model.shape.layers[0]
    config = LlamaConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.d_model,
        intermediate_size=layer.d_ff,
        num_hidden_layers=shape.depth,
        num_attention_heads=layer.heads,
        rms_norm_eps=1e-5,
        attn_implementation="sdpa",
    )
    peer = LlamaForCausalLM(config)
    peer.load_state_dict(dict(renamed(shape, model.state_dict().items(), FAMILIES["llama"])))
    tokens = torch.arange(32)[None]
    torch.testing.assert_close(peer(tokens).logits, model(tokens), rtol=1e-3, atol=1e-3)
    return peer


def updater(peer: LlamaForCausalLM, proxy: Proxy) -> Work:
    """Clips the peer's gradients, and steps the same optimisers as ours."""
    weights = list(peer.parameters())
    hidden = [
        weight for weight in peer.model.layers.parameters() if weight.ndim == 2 and proxy.recipe == "muon"
    ]
    others = [weight for weight in weights if all(weight is not matrix for matrix in hidden)]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(others, lr=1e-3, fused=True)]
    if hidden:
        optimizers.append(Muon([(weight, [len(weight)]) for weight in hidden], lr=3e-3))

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
        for weight in weights:
            weight.grad = None

    return update


def training(shape: Shape, proxy: Proxy) -> tuple[Work, Work]:
    """One whole step of each model: forward, backward, clipping and the optimisers."""
    model = new_model(shape, proxy, seed=0)
    trainer = Trainer(model, optimizers_for(model, proxy))

    def batch() -> torch.Tensor:
        return torch.randint(shape.vocab, (batch_rows(proxy), proxy.context + 1))

    def ours() -> None:
        tokens = batch()
        trainer.step(tokens[:, :-1], tokens[:, 1:], rate=0.1)

    ours()  # so that no matrix is still zero when the two models are compared
    peer = llama(model).train()
    update = updater(peer, proxy)

    def theirs() -> None:
        tokens = batch()
        logits = peer(tokens[:, :-1], use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        update()

    return ours, theirs


def decoding(shape: Shape) -> tuple[Work, Work]:
    """One cached step of each model, at batch 1, going on from a prompt of DECODING_CONTEXT tokens."""
    model = Decoder(shape).eval()
    peer = llama(model).eval()
    cache, peer_cache = KVCache(shape, 1, 2 * DECODING_CONTEXT), DynamicCache(config=peer.config)
    prompt, token = torch.randint(shape.vocab, (1, DECODING_CONTEXT)), torch.zeros(1, 1, dtype=torch.long)
    model(prompt, cache)
    peer(prompt, cache=peer_cache)
    return lambda: model(token, cache), lambda: peer(token, cache=peer_cache)


def seconds(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def in_turns(works: tuple[Work, Work], turns: int) -> tuple[float, float, str]:
    """The median seconds of ours and of theirs, and how many times faster ours is."""
    times = [[seconds(work) for work in works] for _ in range(turns + 2)][2:]
    low, middle, high = quantiles([theirs / ours for ours, theirs in times], n=4)
    ours, theirs = map(median, zip(*times, strict=True))
    return ours, theirs, f"{middle:.2f} ({low:.2f} to {high:.2f})"


def matmul_rate() -> float:
    """The best FLOP/s of a large float32 product."""
    a, b = torch.randn(2, 1024, 1024)
    return 2 * 1024**3 / min(seconds(lambda: a @ b) for _ in range(20))


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    peak = matmul_rate()
    print(f"Matrix product: {peak / 1e9:.0f} GFLOP/s\n")
    print("| Size | Task | Tokens a second | transformers | Ratio (quartiles) | Share of matrix rate |")
    print("|---|---|---|---|---|---|")
    for size, (shape, proxy, turns) in CASES.items():
        for recipe in ("muon", "adamw"):
            ours, theirs, ratio = in_turns(training(shape, replace(proxy, recipe=recipe)), turns)
            tokens = proxy.batch_tokens
            share = 3 * shape.flops_per_token(proxy.context) * tokens / ours / peak
            speeds = f"{tokens / ours:,.0f} | {tokens / theirs:,.0f}"
            print(f"| {size} | training, {recipe} | {speeds} | {ratio} | {share:.0%} |", flush=True)
        with torch.inference_mode():
            ours, theirs, ratio = in_turns(decoding(shape), DECODING_TURNS)
        print(f"| {size} | decoding | {1 / ours:,.0f} | {1 / theirs:,.0f} | {ratio} | |", flush=True)


if __name__ == "__main__":
    main()
