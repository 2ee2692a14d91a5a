"""Compositional generalisation after fine-tuning, as in Petty et al. (arXiv 2310.19956)."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

import nas
from nas.units import parse_quantity

from . import _passives
from ._options import Count, count_field, quantity_field
from ._pairs import Pair, read_pairs
from ._tasks import TrainingOptions

COGS_STRUCTURAL = ["cp_recursion", "obj_pp_to_subj_pp", "pp_recursion"]
MAX_VOCAB = 2**16
_HELD_OUT_ONE_IN = 10

_File = Annotated[str | Path | None, Field(description="the path of one file")]
_Nats = Annotated[float, BeforeValidator(lambda value: parse_quantity(value, "nats"))]


class CompositionalOptions(TrainingOptions):
    train: _File
    test: _File
    gen: _File
    structural: list[str] | None = Field(description='a list of cases, like ["pp_recursion"]')
    test_pairs: Count = count_field(1, 10**6)
    tokenizer: Literal["words", "proxy"] = Field(description="words or proxy")
    pretrain_loss: _Nats | None = quantity_field(1e-6, 20, "nats")
    in_distribution_loss: _Nats | None = quantity_field(1e-6, 20, "nats")


class Splits(NamedTuple):
    """`test` is in distribution, `gen` out of it. `overlapping` counts pairs dropped for being in `train`."""

    train: list[Pair]
    test: list[Pair]
    gen: list[Pair]
    structural: list[str]
    overlapping: int = 0

    def words(self) -> list[str]:
        pairs = self.train + self.test + self.gen
        return sorted({word for pair in pairs for word in f"{pair.source} {pair.target}".split()})


def _check(options: Mapping[str, Any]) -> None:
    load_splits(CompositionalOptions.read(options))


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
    inputs=("train", "test", "gen"),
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
    from ._fine_tuning import (
        adapt,
        exact_matches,
        fine_tune,
        pretrain_until,
        proxy_vocabulary,
        word_vocabulary,
    )

    options = CompositionalOptions.read(candidate.options)
    splits = load_splits(options)
    if options.tokenizer == "words":
        vocabulary = word_vocabulary(splits.words())
    else:
        vocabulary = proxy_vocabulary(candidate.corpus.tokenizer_json(), candidate.corpus.vocab)
    train, test, gen = (vocabulary.examples(pairs) for pairs in (splits.train, splits.test, splits.gen))

    if options.pretrain_loss is None:
        pretrained, pretrain_loss = candidate.trained, candidate.training["loss"]
    else:
        pretrained, pretrain_loss = pretrain_until(candidate, options.pretrain_loss)
    model = adapt(candidate, pretrained, vocabulary, max(example.length for example in train + test + gen))
    steps = fine_tune(candidate, options, model, train, test, options.in_distribution_loss)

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


def load_splits(options: CompositionalOptions) -> Splits:
    """The training and test pairs, from the files that the options name, or else generated."""
    if options.train or options.test or options.gen:
        splits = _from_files(options)
    else:
        splits = Splits(*_passives.passives(), structural=[_passives.STRUCTURAL])
    if options.structural is not None:
        splits = splits._replace(structural=_cases(options.structural, splits.gen))
    most = options.test_pairs
    splits = splits._replace(test=_sample(splits.test, most), gen=_sample(splits.gen, most))
    if (size := len(splits.words())) > MAX_VOCAB:
        raise nas.BadInput(
            f"the pairs hold {size:,} distinct words, and the limit is {MAX_VOCAB:,}; use fewer"
        )
    return splits


def _from_files(options: CompositionalOptions) -> Splits:
    if not options.train or not options.gen:
        raise nas.BadInput(
            f"option {'gen' if options.train else 'train'} is missing; "
            "give train, the pairs to learn, and gen, those to generalise to"
        )
    train, gen = read_pairs(Path(options.train)), read_pairs(Path(options.gen))
    if options.test:
        test = read_pairs(Path(options.test))
    else:
        train, test = _hold_out(train, options.train)
    seen = {pair.source for pair in train}
    new_test = [pair for pair in test if pair.source not in seen]
    new_gen = [pair for pair in gen if pair.source not in seen]
    if not new_test or not new_gen:
        path = options.gen if new_test else options.test
        raise nas.BadInput(f"every input in {path} is in {options.train} too; test on others")
    overlapping = len(test) + len(gen) - len(new_test) - len(new_gen)
    return Splits(train, new_test, new_gen, COGS_STRUCTURAL, overlapping)


def _hold_out(pairs: list[Pair], path: str | Path) -> tuple[list[Pair], list[Pair]]:
    # COGS shows some words just once, in pairs of other cases. Those have to stay in training.
    plain = sorted({pair.source for pair in pairs if pair.case in ("", "in_distribution")})
    if len(plain) < _HELD_OUT_ONE_IN:
        raise nas.BadInput(
            f"{path} has only {len(plain)} inputs with no case or the case in_distribution, too few to hold "
            "a tenth out; name in-distribution pairs with the option test"
        )
    held = set(random.Random(0).sample(plain, len(plain) // _HELD_OUT_ONE_IN))
    train = [pair for pair in pairs if pair.source not in held]
    test = [pair for pair in pairs if pair.source in held]
    return train, test


def _cases(names: list[str], gen: list[Pair]) -> list[str]:
    known = sorted({pair.case for pair in gen if pair.case})
    for name in names:
        if name not in known:
            hint = f"choose from {', '.join(known[:30])}" if known else "gen has no third column"
            raise nas.BadInput(f"option structural: no pair in gen has the case {name!r}; {hint}")
    return names


def _sample(pairs: list[Pair], most: int) -> list[Pair]:
    """At most `most` pairs, the same for every shape, with the cases in proportion."""
    if len(pairs) <= most:
        return pairs
    mixed = sorted(random.Random(0).sample(pairs, len(pairs)), key=lambda pair: pair.case)
    return [mixed[index * len(mixed) // most] for index in range(most)]
