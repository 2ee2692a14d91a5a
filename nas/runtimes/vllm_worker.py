"""A script for vLLM's own Python, so it imports nothing of this package.

With no arguments, it prints vLLM's version. With an engine's options and a device, it starts that engine,
and answers each line `decode` or `prefill` with the seconds of one such step.
"""

import json
import os
import random
import sys
import time
from importlib import import_module, metadata
from typing import Any

# Tokens decoded for one reading, at the end of the context.
DECODED = 8


class Bench:
    def __init__(self, options: dict[str, Any]) -> None:
        self._vllm = import_module("vllm")
        self._llm = self._vllm.LLM(
            load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=True, **options
        )
        self._batch, self._context = options["max_num_seqs"], options["max_model_len"]
        self._random = random.Random(0)
        self._cached: list[Any] = []

    def prefill(self) -> float:
        """New prompts, so the prefix cache holds none of them. One position is left for the first token."""
        self._cached, prompts = [], self._prompts(self._context - 1)
        start = time.perf_counter()
        self._llm.generate(prompts, self._sampling(1), use_tqdm=False)
        return time.perf_counter() - start

    def decode(self) -> float:
        """The clock runs only from when every sequence has a token until one of them ends."""
        count = DECODED + 2 + self._batch // 16  # a large batch takes several steps to start
        if not self._cached:  # the prompts are read once, and then come from the prefix cache
            self._cached = self._prompts(self._context - count)
            self._llm.generate(self._cached, self._sampling(1), use_tqdm=False)
        engine = self._llm.llm_engine
        decoded: dict[str, int] = {}
        marks: list[tuple[float, int]] = []
        for number, prompt in enumerate(self._cached):
            engine.add_request(str(number), prompt, self._sampling(count))
        while engine.has_unfinished_requests():
            outputs = engine.step()
            decoded |= {output.request_id: len(output.outputs[0].token_ids) for output in outputs}
            if outputs and len(decoded) == self._batch and max(decoded.values()) < count:
                marks.append((time.perf_counter(), sum(decoded.values())))
        (start, before), (end, after) = marks[0], marks[-1]
        return (end - start) * len(decoded) / (after - before)

    def _prompts(self, length: int) -> list[Any]:
        vocab = range(self._llm.llm_engine.model_config.get_vocab_size())
        return [{"prompt_token_ids": self._random.choices(vocab, k=length)} for _ in range(self._batch)]

    def _sampling(self, tokens: int) -> Any:
        return self._vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def main() -> None:
    if len(sys.argv) == 1:
        package = metadata.packages_distributions()["vllm"][0]
        print(f"{metadata.version(package)} ({package}, torch {metadata.version('torch')})")
        return
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output
    options, device = json.loads(sys.argv[1]), sys.argv[2]
    if (found := import_module("vllm.platforms").current_platform.device_type) != device:
        sys.exit(
            f"this vLLM is built for {found or 'a device that is not here'}, and serving.device is {device}"
        )
    bench = Bench(options)
    print(0, file=replies)
    for line in sys.stdin:
        print(bench.decode() if line.strip() == "decode" else bench.prefill(), file=replies)


if __name__ == "__main__":
    main()
