"""The pairs that `compositional` reads or generates."""

import os
import random
from collections import Counter
from pathlib import Path

import pytest
from nas_objectives._pairs import Pair, read_pairs
from nas_objectives.compositional import CompositionalOptions, compositional, load_splits

from nas import BadInput

PAIRS = [Pair("Zoë ran .", "run ( Zoë )", "plain"), Pair('a "big" cat sat .', "sit ( 'cat' )", "odd")]
TEXT = "".join("\t".join(pair) + "\n" for pair in PAIRS)


@pytest.fixture
def write(tmp_path):
    def write(content, name="pairs"):
        path = tmp_path / f"{name}.tsv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def numbered(numbers, case=""):
    return "".join(f"say {number}\t{number}\t{case}\n" for number in numbers)


def splits(**options):
    return load_splits(CompositionalOptions.read({**compositional.options, **options}))


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("cp1252"),
        "\ufeffSentence\tLogical form\tCase\n" + TEXT,
        TEXT.replace("\n", "\t\t\n\n\t\t\n").replace(" ", "  "),
        TEXT.replace('a "big" cat sat .', '"a ""big"" cat sat ."'),
    ],
)
def test_files_are_read_as_people_save_them(write, content):
    assert read_pairs(write(content)) == PAIRS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", " holds no pairs"),
        ("a\tb\n\nc,d\n", ", line 3: no tab and output follow 'c,d'"),
        ("a\tb\tc\td\n", ", line 1: there are 4 columns"),
        ("a\tb\n\tc\n", ", line 2: the input is empty"),
        ("a\t\tcase\n", ", line 1: the output is empty"),
        ("a\tb\tcase\nc\td\n", ", line 2: there are 2 columns, and 3 on line 1"),
        ("a\t" + "b " * 1024, ", line 1: the pair has 1,025 words"),
        ("output\tinput\nb\ta\n", ", line 1: the columns are output, input"),
        ("case\tb\ta\ncase\td\tc\n", " has more cases than inputs"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(write, content, message):
    with pytest.raises(BadInput, match=f"pairs.tsv{message}"):
        read_pairs(write(content))


def test_any_text_is_read_whole_or_refused(write):
    rng, read = random.Random(0), 0
    for _ in range(300):
        text = "".join(rng.choices(["a", "é", " ", "\t", "\n", '"', "a\tb\n"], k=rng.randint(0, 6)))
        try:
            pairs = read_pairs(write(text))
        except BadInput:
            continue
        read += 1
        assert all(pair.source and pair.target for pair in pairs)
        assert "".join(map("".join, pairs)).count("a") == text.count("a")
    assert read > 30


def test_without_a_test_file_a_tenth_is_held_out_but_no_exposure_example(write):
    train = write(numbered(range(50), "in_distribution") * 2 + numbered(range(50, 100), "primitive"), "train")
    found = splits(train=train, gen=write(numbered([100]), "gen"))
    assert Counter(pair.case for pair in found.test) == {"in_distribution": 10}
    assert len(found.train) == 140
    assert not {pair.source for pair in found.train} & {pair.source for pair in found.test}


def test_inputs_that_were_trained_on_are_not_tested(write):
    numbers = {"train": range(5), "test": range(4, 7), "gen": range(3, 9)}
    found = splits(**{name: write(numbered(values), name) for name, values in numbers.items()})
    assert [pair.target for pair in found.test + found.gen] == ["5", "6", "5", "6", "7", "8"]
    assert found.overlapping == 3


def test_a_sample_keeps_the_cases_in_proportion(write):
    gen = write(numbered(range(100, 400), "common") + numbered(range(400, 500), "rare"), "gen")
    found = splits(train=write(numbered(range(20)), "train"), gen=gen, test_pairs=20)
    assert Counter(pair.case for pair in found.gen) == {"common": 15, "rare": 5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "many.tsv"}, "option gen is missing"),
        ({"train": "many.tsv", "gen": "none.tsv"}, "none.tsv does not exist"),
        (
            {"train": "many.tsv", "test": "one.tsv", "gen": "many.tsv"},
            "every input in many.tsv is in many.tsv",
        ),
        ({"train": "one.tsv", "gen": "many.tsv"}, "too few to hold a tenth out"),
        ({"train": ["many.tsv"]}, "the path of one file"),
        ({"structural": ["recursion"]}, "choose from pp_on_subject, subject_to_object"),
        ({"structural": "pp_on_subject"}, "give a list"),
        ({"tokenizer": "word"}, "give words or proxy"),
        ({"pretrain_loss": -1}, "option pretrain_loss"),
    ],
)
def test_bad_options_are_refused(write, monkeypatch, options, message):
    write(numbered(range(20)), "many")
    monkeypatch.chdir(write(numbered([20]), "one").parent)
    with pytest.raises(BadInput, match=message):
        compositional.check({**compositional.options, **options})


def test_passives_hold_out_what_they_say():
    found = splits()
    everything = found.train + found.test + found.gen
    assert len({pair.source for pair in everything}) == len(everything) == 9500

    def cases(pair):
        if pair.source.startswith("repeat"):
            assert pair.source == f"repeat : {pair.target}"
            return set()
        patient, agent = (part.split() for part in pair.target.split(" by "))
        *patient, auxiliary, _ = patient
        words = pair.source.split()[2:]
        assert words[: len(agent)] + words[len(agent) + 1 :] == agent + patient
        assert auxiliary == ("were" if patient[1].endswith("s") else "was")
        novel = {
            "pp_on_subject": len(agent) > 2,
            "subject_to_object": patient[1].removesuffix("s") in ("bear", "crab", "mole", "toad"),
        }
        return {case for case, holds in novel.items() if holds}

    assert not any(map(cases, found.train + found.test))
    assert found.gen and all(cases(pair) == {pair.case} for pair in found.gen)
    assert set(found.words()) == {word for pair in found.train for word in " ".join(pair[:2]).split()}


@pytest.mark.skipif("NAS_TEST_DATA" not in os.environ, reason="needs COGS-vf in NAS_TEST_DATA")
def test_cogs():
    folder = Path(os.environ["NAS_TEST_DATA"], "cogs-vf")
    found = splits(**{name: folder / f"{name}.tsv" for name in ("train", "test", "gen")})
    cases = Counter(pair.case for pair in found.gen)
    assert (len(found.train), found.overlapping, len(cases), set(cases.values())) == (24155, 0, 21, {100})
    assert set(found.structural) < cases.keys()
