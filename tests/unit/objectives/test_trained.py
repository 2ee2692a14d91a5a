"""The objectives that start from the trained proxy."""

import copy
import math
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nas_objectives._fine_tuning import adapt, exact_matches, fine_tune, proxy_vocabulary, word_vocabulary
from nas_objectives._rank import effective_rank
from nas_objectives._tasks import held_out_text
from nas_objectives.compositional import CompositionalOptions, compositional, load_splits
from nas_objectives.ff_rank import ff_rank
from nas_objectives.residual_rank import residual_rank
from shapes import random_shape, uniform, varying

from nas import BadInput, Infeasible, Proxy
from nas.data import prepare
from nas.model import Decoder, KVCache
from nas.training import train

PROXY = Proxy(context=16, batch_tokens=256)
OPTIONS = CompositionalOptions.read({**compositional.options, "test_pairs": 100})
SPLITS = load_splits(OPTIONS)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    sentences = (pair.target for pair in SPLITS.train[:1500])
    (folder / "text.txt").write_text("\n".join(sentences))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NAS_CACHE", str(folder / "cache"))
        return prepare(folder / "text.txt")


@pytest.fixture(scope="module")
def pretrained(corpus):
    model, report = train(uniform(), corpus, PROXY, 60 * 256, seed=0)
    return model, corpus, asdict(report)


def given(objective, model, corpus=None, training=None, **options):
    """A candidate around a model of the test's choosing."""
    return SimpleNamespace(
        proxy_shape=model.shape,
        proxy=PROXY,
        seed=0,
        trained=copy.deepcopy(model),
        corpus=corpus,
        training=training,
        options={**objective.options, **options},
    )


def fine_tuned(pretrained, **options):
    return compositional(given(compositional, *pretrained, test_pairs=100, **options))


def test_without_fine_tuning_nothing_matches(pretrained):
    found = fine_tuned(pretrained, steps=0)
    assert found.value == found.metrics["in_distribution"] == 0


def test_fine_tuning_learns_passives_and_reports_the_kinds_apart(pretrained):
    found = fine_tuned(pretrained)
    assert found.metrics.keys() == compositional.metrics.keys()
    assert found.metrics["in_distribution"] > 0.5
    assert found.metrics["lexical"] == found.details["cases"]["subject_to_object"] > 0.3
    assert found.metrics["structural"] == found.details["cases"]["pp_on_subject"]
    assert found.value == pytest.approx((found.metrics["lexical"] + found.metrics["structural"]) / 2)


@torch.no_grad()
def greedy(model, prompt, end, most):
    cache, written = KVCache(model.shape, 1, len(prompt) + most), []
    while len(written) < most and end not in written:
        written.append(model(torch.tensor([written[-1:] or prompt]), cache)[0, -1].argmax().item())
    return written


def test_exact_match_is_that_of_greedy_decoding(pretrained):
    candidate, words = given(compositional, *pretrained, steps=100), word_vocabulary(SPLITS.words())
    model, test = adapt(candidate, candidate.trained, words, 32), words.examples(SPLITS.test)
    fine_tune(
        candidate,
        CompositionalOptions.read(candidate.options),
        model,
        words.examples(SPLITS.train),
        test,
        None,
    )
    matches, _ = exact_matches(model, test)
    assert 0.05 < matches.mean() < 0.95
    assert matches.tolist() == [greedy(model, prompt, answer[-1], 20) == answer for prompt, answer in test]


def test_shapes_can_be_stopped_at_a_pre_training_loss(pretrained):
    goal = pretrained[2]["loss"] + 0.3
    assert goal - 0.1 < fine_tuned(pretrained, pretrain_loss=goal, steps=0).metrics["pretrain_loss"] <= goal
    # It is the proxy's own run, so whatever that reached is within reach.
    final = pretrained[2]["loss"]
    found = fine_tuned(pretrained, pretrain_loss=final + 1e-4, steps=0)
    assert found.metrics["pretrain_loss"] == pytest.approx(final, abs=0.01)


def test_shapes_can_be_stopped_at_an_in_distribution_loss(pretrained):
    found = fine_tuned(pretrained, in_distribution_loss=1.0)
    assert 0.9 < found.metrics["in_distribution_loss"] <= 1.0
    assert found.details["steps"] < compositional.options["steps"]


@pytest.mark.parametrize("name", ["pretrain_loss", "in_distribution_loss"])
def test_a_loss_out_of_reach_is_infeasible(pretrained, name):
    with pytest.raises(Infeasible, match=f"never reached {name} = 0.001"):
        fine_tuned(pretrained, steps=3, **{name: 0.001})


def test_a_split_with_no_cases_and_the_proxys_own_tokens(pretrained, tmp_path):
    for name, numbers in {"train": range(30), "gen": range(28, 40)}.items():
        (tmp_path / name).write_text("".join(f"river {n} ?\tanswer(r('{n}'))\n" for n in numbers))
    files = {name: tmp_path / name for name in ("train", "gen")}
    before, after = (fine_tuned(pretrained, tokenizer="proxy", batch=4, steps=n, **files) for n in (0, 30))
    assert after.metrics["in_distribution_loss"] < before.metrics["in_distribution_loss"] / 2
    assert not {"lexical", "structural"} & after.metrics.keys()
    assert after.details["pairs"] == {"train": 27, "test": 3, "gen": 10}
    assert after.warnings[0].startswith("2 test pairs were left out")


@pytest.mark.parametrize("seed", range(6))
def test_adapting_keeps_what_was_learned(seed, corpus):
    model = Decoder(random_shape(seed)).eval()
    size, tokens = model.shape.vocab, torch.arange(10)[None]
    own = adapt(given(compositional, model), model, proxy_vocabulary(corpus.tokenizer_json(), size), 40)
    torch.testing.assert_close(own.eval()(tokens)[..., :size], model(tokens))
    words = adapt(given(compositional, model), model, word_vocabulary(SPLITS.words()), 40)
    torch.testing.assert_close(words.blocks.state_dict(), model.blocks.state_dict())
    assert words(torch.zeros(1, 40, dtype=torch.long)).shape == (1, 40, len(SPLITS.words()) + 2)


def test_token_ids_with_no_tokenizer_cannot_spell_the_pairs():
    with pytest.raises(BadInput, match='set the option tokenizer to "words"'):
        proxy_vocabulary(None, 100)


@pytest.mark.parametrize(("values", "rank"), [([3, 3, 3, 0], 3), ([0, 0], 0), ([2, 1, 1], 2 * math.sqrt(2))])
def test_effective_rank(values, rank):
    assert effective_rank(np.array(values)) == pytest.approx(rank)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ff_rank_finds_a_planted_rank(family):
    model = Decoder(uniform(width=20, d_ff=10, family=family))
    with torch.no_grad():
        for block, rank in zip(model.blocks, (2, 10), strict=True):
            for matrix in (*block.ff.up.weight.split(10), block.ff.down.weight.T):
                matrix.copy_(torch.eye(10, 20) * (torch.arange(20) < rank))
    found = ff_rank(given(ff_rank, model))
    assert (found.value, found.metrics["rank"]) == pytest.approx((0.6, 6))
    assert found.details["layers"][0]["cumulative"] == pytest.approx([0.5] + [1] * 9)


def test_residual_rank_is_that_of_the_centred_stream(pretrained):
    model, corpus, _ = pretrained
    found = residual_rank(given(residual_rank, *pretrained, tokens=512))
    outputs, twin = [], copy.deepcopy(model)
    twin.blocks[-1].register_forward_hook(lambda _, __, output: outputs.append(output.detach().flatten(0, 1)))
    twin(torch.from_numpy(held_out_text(corpus.validation, 16, 512).inputs))
    expected = effective_rank(torch.linalg.svdvals(outputs[0] - outputs[0].mean(0)).numpy())
    assert found.metrics["last"] == pytest.approx(expected, rel=1e-4)


def test_a_bottleneck_caps_the_rank_unless_the_rest_is_carried(corpus):
    torch.manual_seed(0)
    carried, padded = (
        residual_rank(given(residual_rank, Decoder(varying(resize=how)), corpus)) for how in ("carry", "pad")
    )
    assert carried.details["layers"][1]["own_rank"] <= 16 < carried.metrics["least"]
    assert padded.metrics["least"] <= padded.details["layers"][1]["rank"] <= 16


@pytest.mark.parametrize("seed", range(8))
def test_ranks_of_any_shape_are_within_their_bounds(seed):
    shape = random_shape(seed)
    model, text = Decoder(shape).eval(), SimpleNamespace(validation=np.arange(300) % shape.vocab)
    assert 0.5 < ff_rank(given(ff_rank, model)).value <= 1
    layers = residual_rank(given(residual_rank, model, text)).details["layers"]
    assert len(layers) == shape.depth
    for layer in layers:
        assert 1 < layer["own_rank"] <= layer["width"]
