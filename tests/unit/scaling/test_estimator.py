"""The prior and the estimator of full-size loss."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from shapes import random_shape

import nas
from nas.scaling.estimator import LossEstimator
from nas.scaling.evidence import ProxyRun, raw_gap
from nas.scaling.prior import Prior
from nas.shape import Layer, Shape
from nas.shape.shrinking import Shrinking

TOKENS, CONTEXT = 100 * 10**9, 2048


def model(depth, width, d_ff=None, kv_ratio=2, **layer):
    heads = width // 64
    block = Layer(width, d_ff or 4 * width, heads, heads // kv_ratio, **layer)
    return Shape(vocab=50_304, d_model=width, layers=(block,) * depth)


# Each has about 380M non-embedding parameters.
BASELINE = model(24, 1024)
DEEP, WIDE, WIDEST = model(43, 768), model(11, 1536), model(6, 2048)
OTHERS = [DEEP, WIDE, WIDEST]
FEW_KV_HEADS = model(24, 1024, d_ff=4352, kv_ratio=8)


def like_smollm2(depth, width, kv_heads, d_ff):
    layers = (Layer(width, d_ff, width // 64, kv_heads),) * depth
    return replace(nas.load_shape("smollm2-135m"), d_model=width, layers=layers)


def estimator(runs=(), prior=None, tokens=TOKENS):
    return LossEstimator(BASELINE, tokens, CONTEXT, prior, runs)


def trained(gaps, params, tokens_per_param, context=CONTEXT, seeds=1):
    """Runs in which the proxies have these gaps in %, by target. Without `params`, they are the targets."""
    shrink = Shrinking.to(params, BASELINE, 256, context) if params else Shrinking(1.0, 50_304, context)
    tokens = round(tokens_per_param * shrink(BASELINE).params.non_embedding)
    return [
        ProxyRun(shrink(shape), shrink.factor, tokens, context, 2 * (1 + gap / 100), seed)
        for shape, gap in ({BASELINE: 0} | gaps).items()
        for seed in range(seeds)
    ]


def test_the_prior_has_a_best_depth_which_grows_with_training():
    def gaps(tokens):
        shapes = [model(3, 768), model(14, 512), model(36, 384), model(160, 128)]
        return LossEstimator(shapes[1], tokens, CONTEXT).mean(shapes)

    shallow, _, deep, deepest = gaps(350 * 10**9)
    assert 4 < shallow < 9 and -3 < deep < -0.5 and deepest > deep
    assert gaps(4 * 10**9)[2] > deep + 0.5


def test_d_ff_follows_the_published_factor():
    # As large and as deep as the baseline, whose feed-forward networks have 4 times attention's parameters.
    layer = Layer(1024, 2560, heads=40, kv_heads=20, head_dim=64)
    balanced = replace(BASELINE, layers=(layer,) * 24)
    assert balanced.params.total == BASELINE.params.total
    factor = (0.3870 + 0.0065) / (0.3870 + 0.0063 * math.log(4) + 0.0065 / 4)
    assert estimator().mean([balanced]) == pytest.approx(100 * (factor - 1), abs=1e-3)


def test_experts_help_but_less_than_dense_parameters_and_ever_less():
    routed = [model(24, 1024, experts=count) for count in (4, 16, 64)]
    four, sixteen, sixty_four = estimator().mean(routed)
    assert 0 > four > sixteen > sixty_four and sixteen - sixty_four < four - sixteen
    dense = model(36, 1536)
    assert dense.params.non_embedding == pytest.approx(routed[0].params.non_embedding, rel=0.01)
    assert estimator().mean([dense]) < four


def test_what_no_table_covers_is_wide_and_named():
    schedule = [model(8, 1280), model(8, 384), model(8, 1280)]
    uncovered = {
        "KV heads": FEW_KV_HEADS,
        "windows": model(24, 1024, window=256),
        "width schedules": replace(BASELINE, layers=sum((part.layers for part in schedule), ())),
        "tied embeddings": replace(BASELINE, tied=True),
    }
    (covered,) = estimator().gaps([DEEP])
    assert covered.uncovered == ()
    for name, gap in zip(uncovered, estimator().gaps(list(uncovered.values())), strict=True):
        assert gap.uncovered == (name,) and gap.sd > 2 * covered.sd


def test_intervals_widen_far_from_the_published_runs():
    near = estimator()
    far = LossEstimator(model(96, 8192), 15 * 10**12, CONTEXT)
    assert far.predict([model(24, 16_384)])[1] > 1.2 * near.predict([WIDEST])[1]
    assert "(48.4M to 2.01B)" in far.range_notes()[0] and not near.range_notes()
    # A model below the published sizes reaches the same stage of training sooner.
    _, by_tokens = LossEstimator(model(4, 128), TOKENS, CONTEXT).range_notes()
    assert "100B tokens is far outside the published runs (98.5M to 17.2B at this size)" in by_tokens


@pytest.mark.parametrize("seed", range(20))
def test_any_shapes_give_a_proper_distribution_with_the_baseline_at_zero(seed):
    rng, shapes = random.Random(seed), [random_shape(100 * seed + number) for number in range(8)]
    runs = [
        ProxyRun(shape, rng.choice([1, 0.01]), rng.choice([10**4, 10**6]), 16, rng.uniform(0.5, 6), run % 2)
        for run, shape in enumerate(rng.choices(shapes, k=rng.randrange(20)))
    ]
    found = LossEstimator(shapes[0], 10 ** rng.randint(3, 16), 32, runs=runs)
    own, *others = found.gaps(shapes)
    assert (own.value, own.low, own.high, own.extra_tokens) == (0, 0, 0, 0)
    assert all(-100 <= gap.low < gap.value < gap.high < math.inf for gap in others)
    assert np.linalg.eigvalsh(found.covariance(shapes)).min() > -1e-6
    before = LossEstimator(*found.target)
    assert before.expected_sd(shapes, []) ** 2 == pytest.approx(before.covariance(shapes).diagonal())
    assert (found.expected_sd(shapes, []) <= before.expected_sd(shapes, []) + 1e-9).all()
    rng.shuffle(runs)
    if len({(run.row, run.seed) for run in runs}) == len(runs):
        assert before.with_runs(runs).mean(shapes) == pytest.approx(found.mean(shapes), abs=1e-3)


def test_tiny_proxies_leave_the_prior_and_large_ones_win():
    prior = estimator().mean(OTHERS)
    truth = prior - [-1, 1, 2]  # with this recipe, wide shapes do better
    shares = []
    for params, length in ((50_000, 5), (20_000_000, 20), (None, 100)):
        runs = trained(dict(zip(OTHERS, truth, strict=True)), params, length, seeds=2)
        shares.append((estimator(runs).mean([WIDEST])[0] - prior[2]) / -2)
    assert abs(shares[0]) < 0.2 and shares[0] < shares[1] < shares[2] and shares[2] > 0.8


def test_proxies_that_exaggerate_fourfold_do_no_harm():
    prior = estimator().mean(OTHERS)
    runs = trained(dict(zip(OTHERS, 4 * prior, strict=True)), 150_000, 7)
    assert estimator(runs).mean(OTHERS) == pytest.approx(prior, abs=0.2 * prior.max())


def test_one_tiny_proxy_with_a_loss_spike_does_not_overturn_the_prior():
    prior = estimator().mean(OTHERS)
    runs = trained(dict(zip(OTHERS, prior + np.array([0, 0, 10]), strict=True)), 150_000, 7)
    assert estimator(runs).mean(OTHERS) == pytest.approx(prior, abs=0.3)


@pytest.mark.parametrize(("seeds", "factor"), [(1, 2.5), (3, 2.5), (3, 1.1)])
def test_one_diverged_run_does_not_cancel_the_others(seeds, factor):
    prior = estimator().mean(OTHERS)
    truth = dict(zip(OTHERS, prior - [-1, 1, 2], strict=True))
    large, (first, *small) = trained(truth, None, 100), trained(truth, 500_000, 20, seeds=seeds)
    spike = first._replace(loss=factor * first.loss)
    clean, found = estimator([*large, *small]), estimator([*large, spike, *small])
    assert not clean.diverged and found.diverged == {spike}
    assert found.gaps(OTHERS) == clean.gaps(OTHERS)


def test_a_noisy_trainers_runs_are_not_taken_for_diverged():
    rng, runs = random.Random(0), trained(dict.fromkeys(OTHERS, 0), 500_000, 20, seeds=3)
    assert not estimator(run._replace(loss=run.loss * rng.gauss(1, 0.05)) for run in runs).diverged


def test_a_law_that_is_used_far_from_its_runs_says_so():
    prior = Prior.of(law_that_favours_width(0.0005), published=False)
    near, far = (
        " ".join(estimator(prior=prior, tokens=tokens).range_notes()) for tokens in (TOKENS, 1000 * TOKENS)
    )
    assert "tokens" not in near and "tokens 100T is far outside the runs" in far


def test_an_early_lead_at_full_size_says_less_than_a_late_one():
    prior = estimator().mean([WIDEST])[0]
    early, late = (estimator(trained({WIDEST: prior - 1}, None, length)) for length in (5, 250))
    assert late.mean([WIDEST])[0] < early.mean([WIDEST])[0] - 0.2
    assert late.predict([WIDEST])[1] < early.predict([WIDEST])[1]


def test_a_difference_in_a_longer_run_is_not_magnified_for_a_shorter_one():
    tokens = 2 * 10**9
    prior = estimator(tokens=tokens).mean([WIDEST])[0]
    later = estimator(tokens=10 * tokens).mean([WIDEST])[0]
    runs = trained({WIDEST: later - 1}, None, 10 * tokens / BASELINE.params.non_embedding, seeds=3)
    assert -1 < estimator(runs, tokens=tokens).mean([WIDEST])[0] - prior < -0.2


def test_tiny_proxies_that_all_beat_a_deep_baseline_do_not_make_a_shallow_shape_tie():
    """The losses are from a real search. A diamond's two-layer proxy is narrower than its embedding."""
    baseline = nas.load_shape("smollm2-135m")

    def like(d_model, widths, ff_ratio):
        layers = (Layer(width, round(ff_ratio * width), width // 64, width // 192) for width in widths)
        return replace(baseline, d_model=d_model, layers=tuple(layers))

    shallow = like(768, [768] * 8, 5.9)
    losses = {
        baseline: 1.807,
        shallow: 1.778,
        like(1536, [384, 2112, 2112, 384], 4.4): 1.788,
        like(1728, [384, 2496, 2496, 384], 2.4): 1.761,
        like(1152, [384, 576, 960, 1536, 1728], 4.5): 1.757,
    }
    shrink = Shrinking.to(2**15, baseline, 256, 32)
    runs = [ProxyRun(shrink(shape), shrink.factor, 2**19, 32, loss) for shape, loss in losses.items()]
    _, gap, *others = LossEstimator(baseline, 600 * 10**9, 1024, runs=runs).gaps(list(losses))
    assert gap.low > 0.5 and all(abs(gap.value - gap.prior) < gap.sd / 2 for gap in [gap, *others])


def test_the_rounding_of_tiny_proxies_is_not_taken_for_a_better_shape():
    """The losses are real. They follow the proxies' widths, of 12 to 24, and their heads, of 4 to 8."""
    baseline = nas.load_shape("smollm2-135m")
    losses = {
        baseline: 2.391,
        like_smollm2(36, 576, 3, 1184): 2.362,
        like_smollm2(20, 768, 4, 1408): 2.198,
        like_smollm2(19, 768, 3, 1536): 2.158,
        like_smollm2(25, 576, 3, 1920): 2.2,
        like_smollm2(14, 768, 4, 2432): 2.163,
        like_smollm2(20, 512, 2, 3072): 2.327,
        like_smollm2(40, 384, 2, 2176): 2.362,
    }
    shrink = Shrinking.to(2**14, baseline, 256, 32)
    runs = [ProxyRun(shrink(shape), shrink.factor, 2**16, 32, loss) for shape, loss in losses.items()]
    gaps = LossEstimator(baseline, 600 * 10**9, 2048, runs=runs).gaps(list(losses))
    assert [gap.value for gap in gaps] == pytest.approx([gap.prior for gap in gaps], abs=0.25)


def test_on_an_uncovered_knob_proxies_count_for_more_the_larger_they_are():
    prior = estimator().mean([FEW_KV_HEADS])[0]
    tiny, large = (
        (estimator(trained({FEW_KV_HEADS: prior + 2}, params, 20, seeds=2)).mean([FEW_KV_HEADS])[0] - prior)
        / 2
        for params in (150_000, 50_000_000)
    )
    assert 0.1 < tiny < 0.5 < large


def test_more_seeds_do_not_average_away_the_bias():
    sds = [estimator(trained({WIDE: 1}, 150_000, 7, seeds=seeds)).predict([WIDE])[1] for seeds in (1, 100)]
    assert sds[1] > 0.9 * sds[0]


def test_a_run_that_two_trials_share_counts_once():
    runs = trained({WIDE: -1}, None, 100)
    assert estimator(runs + runs).gaps(OTHERS) == estimator(runs).gaps(OTHERS)


def test_a_proxy_that_came_out_too_large_earns_its_target_nothing():
    shrink, tokens = Shrinking.to(100_000_000, BASELINE, 50_304 // 16, CONTEXT), 30 * 10**9
    exact, wide = shrink(BASELINE), shrink(WIDE)
    inflated = replace(wide, layers=wide.layers + wide.layers[:3])

    def gap_after(proxy):
        """The proxies' losses are just what published runs would give models of their real sizes."""
        own = LossEstimator(exact, tokens, CONTEXT).mean([proxy])[0]
        runs = [ProxyRun(exact, shrink.factor, tokens, CONTEXT, 2.0)]
        runs.append(runs[0]._replace(proxy=proxy, loss=2 * (1 + own / 100)))
        return own, estimator(runs).mean([WIDE])[0]

    (raw, fair), (raw_inflated, after) = gap_after(wide), gap_after(inflated)
    assert raw_inflated < raw - 2 and after == pytest.approx(fair, abs=0.15)


def test_only_a_long_context_shows_what_kv_heads_cost():
    prior = estimator().gaps([FEW_KV_HEADS])[0]
    short, long = (estimator(trained({FEW_KV_HEADS: 2}, None, 100, context)) for context in (32, 1024))
    assert "KV heads" in short.unshown_knobs() and "KV heads" not in long.unshown_knobs()
    assert short.gaps([FEW_KV_HEADS])[0].sd > 0.9 * prior.sd
    found = long.gaps([FEW_KV_HEADS])[0]
    assert found.sd < 0.5 * prior.sd and found.value == pytest.approx(2, abs=0.4)


def test_a_forecast_gives_what_each_further_run_would_leave():
    known, options = trained({WIDE: 1}, 20_000_000, 20), trained({DEEP: 0, WIDE: 1}, 20_000_000, 20, seeds=2)
    options = [run._replace(loss=math.nan) for run in options if run not in known]
    before, after = estimator(known).forecast(OTHERS, [], options)
    assert (after <= before).all() and (after < before).any()
    for option, row in zip(options, after, strict=True):
        assert row == pytest.approx(estimator(known).expected_sd(OTHERS, [option]))


def test_the_raw_gap_is_that_of_the_largest_fidelity_that_both_have():
    small, large, largest = (
        trained({WIDE: gap}, size, 20) for gap, size in ((3, 10**5), (2, 10**6), (1, 10**7))
    )
    assert raw_gap([small[1], large[1], largest[1]], [small[0], large[0]])[0] == pytest.approx(2)
    assert raw_gap([small[1]], [large[0]]) is None


def law_that_favours_width(noise):
    rng = random.Random(0)
    return nas.fit(
        {
            "depth": depth,
            "width": width,
            "params": (params := model(depth, width).params.total),
            "tokens": tokens,
            "loss": (1.7 + 100 * params**-0.3 + 300 * tokens**-0.3 + 12 * width**-0.5) * rng.gauss(1, noise),
        }
        for depth in (6, 12, 24, 48)
        for width in (512, 1024, 2048)
        for tokens in (TOKENS // 4, TOKENS)
    )


def test_a_law_takes_the_priors_place_or_adds_to_it_by_its_precision():
    exact, noisy = law_that_favours_width(0.0005), law_that_favours_width(0.02)
    published, alone, with_exact, with_noisy = (
        estimator(prior=prior).mean([WIDEST])[0]
        for prior in (None, Prior.of(exact, published=False), Prior.of(exact), Prior.of(noisy))
    )
    rows = [
        {"depth": s.depth, "width": s.d_model, "params": s.params.total, "tokens": TOKENS}
        for s in (WIDEST, BASELINE)
    ]
    ours, theirs = (row["loss"] for row in exact.predict(rows))
    assert alone == pytest.approx(100 * (ours / theirs - 1), abs=0.01)
    assert alone < 0 < published and alone < with_exact < with_noisy < published


def test_extra_tokens_follow_what_more_tokens_gave_the_published_runs():
    # Twice the tokens lowered the loss of the 500M models by about 1.5%.
    fewer, none, double, hopeless = estimator().extra_tokens(np.array([-1, 0, 1.5, 30]))
    assert -0.5 < fewer < -0.2 and none == 0 and 0.6 < double < 1.4 and math.isnan(hopeless)


def test_deep_proxies_that_fall_behind_at_a_long_context_do_not_overturn_the_prior():
    """The losses are real, at a context of 512."""
    baseline = nas.load_shape("smollm2-135m")
    losses = {  # by seed, and then of a proxy twice as large
        baseline: ([1.612, 1.67, 1.613], [1.51]),
        like_smollm2(26, 512, 2, 2560): ([1.826], []),
        like_smollm2(21, 512, 2, 3072): ([1.745, 1.743], []),
        like_smollm2(14, 768, 4, 2304): ([1.562, 1.576, 1.582], [1.443]),
        like_smollm2(12, 768, 3, 2816): ([1.635, 1.605, 1.632], [1.476]),
        like_smollm2(11, 768, 3, 3584): ([1.618, 1.629, 1.622], [1.468]),
        like_smollm2(10, 768, 6, 3584): ([1.59, 1.575, 1.609], [1.471]),
        like_smollm2(9, 768, 4, 4352): ([1.61, 1.604], [1.52]),
    }
    sizes = [Shrinking.to(size, baseline, 256, 512) for size in (2**16, 2**17)]
    runs = [
        ProxyRun(shrink(shape), shrink.factor, 2**20, 512, loss, seed)
        for shape, by_size in losses.items()
        for shrink, by_seed in zip(sizes, by_size, strict=True)
        for seed, loss in enumerate(by_seed)
    ]
    gaps = LossEstimator(baseline, 600 * 10**9, 4096, runs=runs).gaps(list(losses))
    assert all(-0.35 < gap.value - gap.prior <= gap.sd for gap in gaps)
