"""A generated task: repeat a sentence, or turn it into the passive.

    passive : a cat saw two dogs near every hen  ->  two dogs near every hen were seen by a cat

Training leaves out two things. No subject with a phrase attached is made passive, so "move the second
noun" fits it as well as "move the object" does; and a few nouns are never an object.
"""

import random

from ._pairs import Pair

STRUCTURAL, LEXICAL = "pp_on_subject", "subject_to_object"
TRAIN, TEST = 8000, 500

_NOUNS = ("bird", "cat", "cow", "dog", "duck", "frog", "goat", "hen", "lion", "pig", "rat", "seal")
_ONLY_SUBJECTS = ("bear", "crab", "mole", "toad")
_DETERMINERS = (("a", "every"), ("some", "two"))
_PREPOSITIONS = ("behind", "beside", "near", "with")
_VERBS = (
    ("bit", "bitten"),
    ("chased", "chased"),
    ("drew", "drawn"),
    ("forgot", "forgotten"),
    ("helped", "helped"),
    ("hid", "hidden"),
    ("saw", "seen"),
    ("woke", "woken"),
)


def passives() -> tuple[list[Pair], list[Pair], list[Pair]]:
    """The training, in-distribution and out-of-distribution pairs: always the same, and none twice."""
    rng = random.Random(0)
    familiar = _distinct(rng, "in_distribution", TRAIN + TEST)
    novel = _distinct(rng, LEXICAL, TEST) + _distinct(rng, STRUCTURAL, TEST)
    return familiar[:TRAIN], familiar[TRAIN:], novel


def _distinct(rng: random.Random, case: str, count: int) -> list[Pair]:
    pairs: dict[Pair, None] = {}
    while len(pairs) < count:
        pairs[_pair(rng, case)] = None
    return list(pairs)


def _pair(rng: random.Random, case: str) -> Pair:
    passive = case in (LEXICAL, STRUCTURAL) or rng.random() < 0.5
    long_subject = case == STRUCTURAL or (not passive and rng.random() < 0.5)
    subjects = _NOUNS if case in (LEXICAL, STRUCTURAL) else _NOUNS + _ONLY_SUBJECTS
    subject, _ = _phrase(rng, subjects, long_subject)
    patient, plural = _phrase(rng, _ONLY_SUBJECTS if case == LEXICAL else _NOUNS, rng.random() < 0.5)
    past, participle = rng.choice(_VERBS)
    sentence = f"{subject} {past} {patient}"
    if not passive:
        return Pair(f"repeat : {sentence}", sentence, case)
    turned = f"{patient} {'were' if plural else 'was'} {participle} by {subject}"
    return Pair(f"passive : {sentence}", turned, case)


def _phrase(rng: random.Random, nouns: tuple[str, ...], long: bool) -> tuple[str, bool]:
    """A noun phrase, and whether it is plural."""
    plural = rng.random() < 0.5
    text = f"{rng.choice(_DETERMINERS[plural])} {rng.choice(nouns)}{'s' if plural else ''}"
    if long:
        text += f" {rng.choice(_PREPOSITIONS)} {_phrase(rng, _NOUNS, long=False)[0]}"
    return text, plural
