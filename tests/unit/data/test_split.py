import random
from collections import Counter

import numpy as np
import pytest
from corpora import prose, save

from nas.data import prepare, split


def runs(tokens, length):
    data, width = tokens.tobytes(), tokens.itemsize
    return {data[at : at + length * width] for at in range(0, len(data) - length * width + 1, width)}


def assert_apart(corpus, length=80):
    assert corpus.validation_tokens > 500
    assert runs(corpus.validation, length).isdisjoint(runs(corpus.train, length))


def test_the_split_never_changes(tmp_path):
    assert prepare(save(tmp_path / "a.txt", prose(200_000))).fingerprint == "608343da5d28d717"


@pytest.mark.parametrize("size", [10_500, 20_000, 3_000_000])
def test_lines_land_whole_on_one_side_and_hardly_any_is_lost(tmp_path, size):
    text = prose(size)
    corpus = prepare(save(tmp_path / "a.txt", text))
    sides = corpus.train.tobytes().decode().split("\n") + corpus.validation.tobytes().decode().split("\n")
    kept, lines = Counter(filter(None, sides)), Counter(text.splitlines())
    assert kept <= lines
    assert kept.total() > 0.99 * lines.total()
    assert 0.04 < corpus.validation_tokens / size < 0.11
    assert corpus.notes == ()


def test_validation_comes_from_every_part(tmp_path):
    text = prose(500_000)
    place = {line: n for n, line in enumerate(text.splitlines())}
    held_out = prepare(save(tmp_path / "a.txt", text)).validation.tobytes().decode().splitlines()
    counts, _ = np.histogram([place[line] for line in held_out], bins=8, range=(0, len(place)))
    assert counts.min() > 0.7 * counts.mean()


@pytest.mark.parametrize("copies", [2, 40])
def test_copied_files_do_not_leak(tmp_path, copies):
    for n in range(copies):
        save(tmp_path / "corpus" / f"{n}.txt", f"Copy {n} " + prose(20_000))
    corpus = prepare(tmp_path / "corpus")
    assert_apart(corpus)
    assert "repeats itself" in corpus.notes[0]


@pytest.mark.parametrize("seed", range(12))
def test_excerpts_repeated_anywhere_do_not_leak(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(split, "_BLOCK", 1000)
    rng = random.Random(seed)
    text = "".join(rng.choices(["ab é😀\n", "ab é😀", "天地玄黄"][seed % 3], k=20_000))
    starts = rng.choices(range(len(text)), k=200)
    text += "".join(text[start : start + rng.randint(20, 300)] for start in starts)
    corpus = prepare(save(tmp_path / "a.txt", text))
    assert_apart(corpus)
    assert set(corpus.train.tobytes().decode() + corpus.validation.tobytes().decode()) == {*text, "\n"}


def test_repeated_token_ids_do_not_leak(tmp_path):
    ids = np.random.default_rng(0).integers(70_000, size=20_001)
    np.save(tmp_path / "a.npy", np.tile(ids, 3))
    assert_apart(prepare(tmp_path / "a.npy", "ids:70000"))


def test_lines_from_a_template_are_not_copies(tmp_path):
    template = "level=info service=checkout region=north message='the request was served from the cache' "
    text = "".join(f"{template}{line}\n" for line in prose(30_000).splitlines())
    corpus = prepare(save(tmp_path / "log.txt", text))
    assert corpus.train_tokens > 0.9 * len(text)
    assert_apart(corpus, 320)
