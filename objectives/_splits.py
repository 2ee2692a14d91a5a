"""The three sets of pairs that `compositional` works with, from files or generated."""

import random
from pathlib import Path
from typing import NamedTuple

from nas import BadInput

from . import _passives
from ._options import Options, count
from ._pairs import Pair, read_pairs

FILES = ("train", "test", "gen")
COGS_STRUCTURAL = ["cp_recursion", "obj_pp_to_subj_pp", "pp_recursion"]
MAX_VOCAB = 2**16
_HELD_OUT_ONE_IN = 10


class Splits(NamedTuple):
    """`test` is in distribution and `gen` out of it. `overlapping` counts those left out as trained on."""

    train: list[Pair]
    test: list[Pair]
    gen: list[Pair]
    structural: list[str]
    overlapping: int = 0

    def words(self) -> list[str]:
        pairs = self.train + self.test + self.gen
        return sorted({word for pair in pairs for word in f"{pair.source} {pair.target}".split()})


def load_splits(options: Options) -> Splits:
    most = count(options, "test_pairs", 1, 10**6)
    for name in FILES:
        if not isinstance(options[name], str | Path | None):
            raise BadInput(f"option {name}: give the path of one file, not {options[name]!r}")
    if any(options[name] for name in FILES):
        splits = _from_files(options)
    else:
        splits = Splits(*_passives.passives(), structural=[_passives.STRUCTURAL])
    if options["structural"] is not None:
        splits = splits._replace(structural=_cases(options["structural"], splits.gen))
    splits = splits._replace(test=_sample(splits.test, most), gen=_sample(splits.gen, most))
    if (size := len(splits.words())) > MAX_VOCAB:
        raise BadInput(f"the pairs hold {size:,} distinct words, and the limit is {MAX_VOCAB:,}; use fewer")
    return splits


def _from_files(options: Options) -> Splits:
    if missing := [name for name in ("train", "gen") if not options[name]]:
        raise BadInput(
            f"option {missing[0]} is missing; give train, the pairs to learn, and gen, those to generalise to"
        )
    train, gen = read_pairs(Path(options["train"])), read_pairs(Path(options["gen"]))
    if options["test"]:
        test = read_pairs(Path(options["test"]))
    else:
        train, test = _hold_out(train, options["train"])
    seen = {pair.source for pair in train}
    new = {
        name: [pair for pair in pairs if pair.source not in seen]
        for name, pairs in (("test", test), ("gen", gen))
    }
    for name, pairs in new.items():
        if not pairs:
            raise BadInput(f"every input in {options[name]} is in {options['train']} too; test on others")
    overlapping = len(test) + len(gen) - len(new["test"]) - len(new["gen"])
    return Splits(train, new["test"], new["gen"], COGS_STRUCTURAL, overlapping)


def _hold_out(pairs: list[Pair], path: str) -> tuple[list[Pair], list[Pair]]:
    # COGS shows some words just once, in pairs of other cases. Those have to stay in training.
    plain = sorted({pair.source for pair in pairs if pair.case in ("", "in_distribution")})
    if len(plain) < _HELD_OUT_ONE_IN:
        raise BadInput(
            f"{path} has only {len(plain)} inputs with no case or the case in_distribution, too few to hold "
            "a tenth out; name in-distribution pairs with the option test"
        )
    held = set(random.Random(0).sample(plain, len(plain) // _HELD_OUT_ONE_IN))
    return [pair for pair in pairs if pair.source not in held], [
        pair for pair in pairs if pair.source in held
    ]


def _cases(names: object, gen: list[Pair]) -> list[str]:
    known = sorted({pair.case for pair in gen if pair.case})
    if not isinstance(names, list | tuple):
        raise BadInput(f'option structural: give a list of cases, like ["pp_recursion"], not {names!r}')
    for name in names:
        if name not in known:
            hint = f"choose from {', '.join(known[:30])}" if known else "gen has no third column"
            raise BadInput(f"option structural: no pair in gen has the case {name!r}; {hint}")
    return list(names)


def _sample(pairs: list[Pair], most: int) -> list[Pair]:
    """At most `most` pairs, the same for every shape, with the cases in proportion."""
    if len(pairs) <= most:
        return pairs
    mixed = sorted(random.Random(0).sample(pairs, len(pairs)), key=lambda pair: pair.case)
    return [mixed[index * len(mixed) // most] for index in range(most)]
