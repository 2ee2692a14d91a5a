"""How a model is served and how its proxy is trained, as plain values that any floor can take."""

import os
from dataclasses import dataclass
from typing import Literal

PathLike = str | os.PathLike[str]
Dtype = Literal["float32", "bfloat16", "float16"]
KVDtype = Literal["float32", "bfloat16", "float16", "float8"]
Runtime = Literal["eager", "compiled"]
RecipeName = Literal["muon", "adamw"]
Basis = Literal["tokens", "flops", "time"]


@dataclass(frozen=True)
class Serving:
    """Where and how the finished model will run."""

    device: str = "cpu"
    dtype: Dtype = "float32"
    kv_dtype: KVDtype = "float32"
    batch: int = 1
    context: int = 1024
    runtime: Runtime = "eager"
    threads: int = 1


@dataclass(frozen=True)
class Proxy:
    """What all of a search's training runs have in common."""

    context: int = 32
    batch_tokens: int = 1024
    recipe: RecipeName = "muon"
    equal: Basis = "tokens"
    lr_scale: float = 1.0
    device: str = "cpu"
    threads: int = 1
