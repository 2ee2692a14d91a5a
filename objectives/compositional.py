"""Compositional generalisation after fine-tuning, as in Petty et al. (arXiv 2310.19956)."""

import numpy as np
from numpy.typing import NDArray

import nas

from ._options import Options, quantity
from ._splits import FILES, Splits, load_splits
from ._tasks import Lessons

TOKENIZERS = ("words", "proxy")


def _goal(options: Options, name: str) -> float | None:
    return None if options[name] is None else quantity(options, name, 1e-6, 20, "nats")


def _check(options: Options) -> None:
    Lessons.read(options)
    _goal(options, "pretrain_loss")
    _goal(options, "in_distribution_loss")
    if options["tokenizer"] not in TOKENIZERS:
        raise nas.BadInput(f"option tokenizer: choose words or proxy, not {options['tokenizer']!r}")
    load_splits(options)


@nas.objective(
    goal="max",
    needs="trained",
    noisy=True,
    pooled=False,
    serving=False,
    version=2,
    options={
        "train": None,
        "test": None,
        "gen": None,
        "structural": None,
        "test_pairs": 2100,
        "tokenizer": "words",
        "steps": 400,
        "batch": 32,
        "lr_scale": 0.5,
        "pretrain_loss": None,
        "in_distribution_loss": None,
    },
    inputs=FILES,
    metrics={
        "in_distribution": "",
        "lexical": "",
        "structural": "",
        "in_distribution_loss": ("nats", "min"),
        "pretrain_loss": ("nats", "min"),
    },
    check=_check,
)
def compositional(candidate: nas.Candidate) -> nas.Measurement:
    """Exact match out of distribution, after fine-tuning the proxy on pairs of input and output."""
    from ._equal_loss import pretrain_until
    from ._fine_tuning import adapt, exact_matches, fine_tune, proxy_vocabulary, word_vocabulary

    options, splits = candidate.options, load_splits(candidate.options)
    if options["tokenizer"] == "words":
        vocabulary = word_vocabulary(splits)
    else:
        vocabulary = proxy_vocabulary(candidate.corpus.tokenizer_json(), candidate.corpus.vocab)
    train, test, gen = (vocabulary.examples(pairs) for pairs in (splits.train, splits.test, splits.gen))

    if (goal := _goal(options, "pretrain_loss")) is None:
        pretrained, pretrain_loss = candidate.trained, candidate.training["loss"]
    else:
        pretrained, pretrain_loss = pretrain_until(candidate, goal)
    model = adapt(candidate, pretrained, vocabulary, max(example.length for example in train + test + gen))
    steps = fine_tune(candidate, model, train, test, _goal(options, "in_distribution_loss"))

    familiar, loss = exact_matches(model, test)
    novel, _ = exact_matches(model, gen)
    by_kind, by_case = _break_down(splits, novel)
    overlap = (
        f"{splits.overlapping:,} test pairs were left out, because their inputs are in the training file."
    )
    return nas.Measurement(
        float(novel.mean()),
        metrics={
            "in_distribution": float(familiar.mean()),
            **by_kind,
            "in_distribution_loss": loss,
            "pretrain_loss": pretrain_loss,
        },
        details={
            "cases": by_case,
            "steps": steps,
            "pairs": {"train": len(train), "test": len(test), "gen": len(gen)},
        },
        warnings=[overlap] if splits.overlapping else [],
    )


def _break_down(splits: Splits, matches: NDArray[np.bool_]) -> tuple[dict[str, float], dict[str, float]]:
    """The scores of the lexical and the structural pairs, where there are any, and of each case."""
    cases = np.array([pair.case for pair in splits.gen])
    structural = np.isin(cases, splits.structural)
    kinds = {"lexical": (cases != "") & ~structural, "structural": structural}
    return (
        {kind: float(matches[chosen].mean()) for kind, chosen in kinds.items() if chosen.any()},
        {case: float(matches[cases == case].mean()) for case in np.unique(cases).tolist() if case},
    )
