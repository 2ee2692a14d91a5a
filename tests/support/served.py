"""Running exported files as their users would, without this package's runtimes."""

import llama_cpp
import numpy as np
import onnxruntime
import torch

from nas.model import Decoder


def perturbed(shape):
    """A model whose norms and biases are off the values that would hide a mix-up."""
    torch.manual_seed(0)
    model = Decoder(shape).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    return model


def open_gguf(path, **options):
    """In float32 throughout. By default, llama.cpp's cache and its fused attention are 16-bit."""
    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32, "flash_attn": False}
    threads = {"n_threads": 1, "n_threads_batch": 1}
    return llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False, **exact, **threads, **options)


def gguf_logits(path, tokens, prompt):
    """The first `prompt` tokens are read at once, and the rest one at a time from the cache."""
    model = open_gguf(path)
    for piece in [tokens[:prompt], *([token] for token in tokens[prompt:])]:
        model.eval(piece)
    return np.array(model.scores[: len(tokens)])


def onnx_logits(path, tokens_BT, prompt, dtype="float32"):
    """As `gguf_logits`, for a batch."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, (batch, length) = onnxruntime.InferenceSession(path, options), tokens_BT.shape
    past = {
        port.name: np.zeros((batch, port.shape[1], 0, port.shape[3]), dtype)
        for port in session.get_inputs()[2:]
    }
    pieces, start = [], 0
    for end in range(prompt, length + 1):
        new = {
            "input_ids": np.array(tokens_BT[:, start:end]),
            "attention_mask": np.ones((batch, end), np.int64),
        }
        logits, *present = session.run(None, new | past)
        past, start = dict(zip(past, present, strict=True)), end
        pieces.append(logits)
    return np.concatenate(pieces, 1)


def relative_error(found, wanted):
    return float(np.linalg.norm(found - np.asarray(wanted)) / np.linalg.norm(wanted))
