"""An outside trainer. It imports nothing of nas: it reads a request, and writes a result.

It trains a stock transformers model on the bytes of Python's own documentation, at a constant
learning rate, so that each rung can go on from the checkpoint of the one before.
"""

import json
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def train(request: dict) -> dict:
    if "auto_map" in request["proxy_hf_config"]:
        return {"infeasible": "this trainer has only stock model classes"}
    torch.manual_seed(request["seed"])
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**request["proxy_hf_config"]), dtype="float32"
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=request["settings"]["lr"])

    context, batch_tokens = request["proxy"]["context"], request["proxy"]["batch_tokens"]
    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, context, context)
    held_out, windows = windows[:256], windows[256:]
    batches = windows[torch.randperm(len(windows))].split(batch_tokens // context)

    checkpoint, done = Path(request["checkpoint_dir"]) / "state.pt", 0
    steps = math.ceil(request["tokens"] / batch_tokens)
    if checkpoint.exists() and (state := torch.load(checkpoint))["steps"] <= steps:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["steps"]
    for step in range(done, steps):
        batch = batches[step % len(batches)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": steps}, checkpoint)

    with torch.no_grad():
        loss = model(held_out, labels=held_out).loss.item()
    if not math.isfinite(loss):
        return {"infeasible": "diverged"}
    return {"value": loss, "metrics": {"perplexity": math.exp(loss)}}


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    Path(request["result"]).write_text(json.dumps(train(request)))
