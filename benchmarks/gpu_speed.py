"""Training speed on a GPU beside transformers' Llama, with the same shape, batch and optimisers.

    PYTHONPATH=. python benchmarks/gpu_speed.py

It needs only PyTorch and transformers. Both use bfloat16 products and the same micro-batches.
"""

import torch
from training_speed import updater
from transformers import LlamaConfig, LlamaForCausalLM

from nas.doctor import speeds
from nas.model import cuda
from nas.settings import Proxy
from nas.shape import Shape, hf_config
from nas.training import new_model
from nas.training.batches import batch_rows
from nas.training.costs import micro_batch_rows
from nas.training.device import autocast
from nas.training.run import step_throughput


def peer_throughput(shape: Shape, proxy: Proxy, compiled: bool) -> float:
    device = torch.device(proxy.device)
    config = LlamaConfig.from_dict(hf_config(shape, proxy.context), attn_implementation="sdpa")
    peer = LlamaForCausalLM(config).to(device, torch.float32).train()
    assert peer.num_parameters() == shape.params.total
    update, forward = updater(peer, proxy), torch.compile(peer, dynamic=False) if compiled else peer
    tokens = torch.randint(shape.vocab, (batch_rows(proxy), proxy.context), device=device)
    pieces = tokens.split(micro_batch_rows(shape, proxy, "graph", cuda.usable_memory()))

    def step() -> None:
        for piece in pieces:
            with autocast(device):
                loss = forward(piece, labels=piece, use_cache=False).loss
            (loss / len(pieces)).backward()
        update()

    return tokens.numel() / speeds.seconds_of(step)


def main(shape: Shape = speeds.TRAINED, proxy: Proxy = speeds.TRAINING) -> None:
    peak = speeds.ceilings(proxy.device)["peak_flops"]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Mode | Tokens a second | Share of peak | transformers | Ratio |\n|---|---|---|---|---|")
    for mode in ("eager", "graph", "compiled"):
        ours, ran = step_throughput(new_model(shape, proxy, 0), proxy, mode)
        cuda.release_memory()
        theirs = peer_throughput(shape, proxy, compiled=mode == "compiled")
        cuda.release_memory()
        share = 3 * shape.flops_per_token(proxy.context) * ours / peak
        print(f"| {ran} | {ours:,.0f} | {share:.0%} | {theirs:,.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
