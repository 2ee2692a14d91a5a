"""How well `nas fit` predicts the large Gemstones models from the small ones.

    python benchmarks/scaling_law.py GEMSTONES.csv
    python benchmarks/scaling_law.py GEMSTONES.csv --write nas/scaling/gemstones.json

The file has the columns of `nas fit`, from github.com/mcleish7/gemstone-scaling-laws. Laws see the models
under 600M parameters, and are scored on those over 900M, from 10B tokens on. The form is chosen among the
small models alone. `--write` only fits the default law of `nas advise`, on all models.
"""

import argparse
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.optimize import least_squares

from nas.scaling import Point, Target, extrapolate_ladder
from nas.scaling.fitting import fit_arrays, point_predictions
from nas.scaling.form import FULL, Form
from nas.scaling.runs import load_rows

SMALL, LARGE, SCORED = 600e6, 900e6, 10e9
SIZE, PUBLISHED = ("params", "tokens"), ("params", "tokens", "depth", "width")
FORMS = {
    "size only": Form(SIZE),
    "size and depth": Form((*SIZE, "depth")),
    "published form": Form(PUBLISHED),
    "published, tokens by params": Form((*PUBLISHED, "tokens_by_params")),
    "published, tokens by aspect": Form((*PUBLISHED, "tokens_by_aspect")),
    "published, tokens by both": Form((*PUBLISHED, "tokens_by_params", "tokens_by_aspect")),
}
CREDIT = (
    "Fitted on the Gemstones models of McLeish et al. (arXiv 2502.06857, "
    "github.com/mcleish7/gemstone-scaling-laws, MIT licence), from 10B tokens on and before any cool-down."
)
ARCHITECTURE = {"block": 15, "embedding": 2 * 50_304, "head_dim": 128, "kv_ratio": 2, "ff_ratio": 4}


def table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def error(predicted, runs):
    return np.abs(predicted / runs[:, 4] - 1).mean()


def held_out_error(form, small, hidden):
    asked = small[hidden & (small[:, 3] >= SCORED)]
    return error(point_predictions(form, small[~hidden, :4], small[~hidden, 4], asked[:, :4]), asked)


def choose(small):
    """The form with the least mean of two errors: on each model left out, and on the four largest."""
    sizes = np.unique(small[:, 2])
    scores = {
        name: (
            np.mean([held_out_error(form, small, small[:, 2] == size) for size in sizes]),
            held_out_error(form, small, small[:, 2] >= sizes[-4]),
        )
        for name, form in FORMS.items()
    }
    rows = ([name, f"{one:.2%}", f"{four:.2%}"] for name, (one, four) in scores.items())
    table("Among the small models", ["Form", "One left out", "Largest four left out"], rows)
    return min(scores, key=lambda name: sum(scores[name]))


def plain_fit(small, columns):
    """Power laws in these columns, as a paper would fit them: Huber's loss on every row, and no priors."""
    logs, rng = np.log(small), np.random.default_rng(0)
    centre, count = logs[:, columns].mean(0), len(columns)

    def law(constants, values):
        factors, exponents = constants[1:].reshape(2, count)
        terms = np.exp(factors - exponents * (np.log(values[:, columns]) - centre))
        return np.exp(constants[0]) + terms.sum(1)

    def residuals(constants):
        return np.log(law(constants, small[:, :4])) - logs[:, 4]

    starts = (np.r_[0.5, rng.uniform(-2.5, 0, count), rng.uniform(0.2, 0.8, count)] for _ in range(4))
    fits = (least_squares(residuals, start, loss="huber", f_scale=1e-3, max_nfev=200) for start in starts)
    best = min(fits, key=lambda fit: fit.cost).x
    return lambda values: law(best, values)


def pairs_of_one_size(runs):
    """Rows at one checkpoint of two models within 15% in size."""
    first, second = np.nonzero(
        (runs[:, 3, None] == runs[:, 3])
        & (runs[:, 2, None] < runs[:, 2])
        & (runs[:, 2] < 1.15 * runs[:, 2, None])
    )
    return first, second


def scores(predicted, runs, law=None):
    truth, (first, second) = runs[:, 4], pairs_of_one_size(runs)
    last = np.flatnonzero(runs[:, 3] == runs[:, 3].max())
    swapped = sum(
        (predicted[a] - predicted[b]) * (truth[a] - truth[b]) <= 0 for a, b in combinations(last, 2)
    )
    gaps = np.abs(predicted[first] - predicted[second] - truth[first] + truth[second])
    cells = [f"{error(predicted, runs):.2%}", str(swapped), f"{gaps.mean():.4f}"]
    if law is None:
        return [*cells, "", "", ""]
    band, changes = law.losses(runs[:, :4]), law.changes(runs[first, :4], runs[second, :4])
    return [
        *cells,
        f"{covered(band.low, truth, band.high):.0%}",
        f"±{np.mean((band.high - band.low) / band.value) / 2:.1%}",
        f"{covered(changes.low, truth[first] / truth[second] - 1, changes.high):.0%}",
    ]


def covered(low, truth, high):
    return np.mean((low <= truth) & (truth <= high))


def tried(seen, asked, form=None):
    law = fit_arrays(seen[:, :4], seen[:, 4], form)
    return scores(law.losses(asked[:, :4]).value, asked, law)


def few_rows(small, large):
    """Subsets as papers publish them, and the rows of the large models that each can be asked about."""
    tokens, rng = np.unique(small[:, 3]), np.random.default_rng(0)
    final, asked = small[small[:, 3] == tokens[-1]], large[large[:, 3] == tokens[-1]]
    yield "16 final losses", [(final, asked)]
    yield "10 final losses, 20 draws", [(rng.permutation(final)[:10], asked) for _ in range(20)]
    models = [small[small[:, 2] == size] for size in np.unique(small[:, 2])]
    for count in (1, 2):
        draws = (
            np.vstack([rng.permutation(model[model[:, 3] >= SCORED])[:count] for model in models])
            for _ in range(10)
        )
        yield f"{16 * count} rows at random lengths, 10 draws", [(seen, large) for seen in draws]


def few_rows_scores(cases):
    figures = []
    for seen, asked in cases:
        band = fit_arrays(seen[:, :4], seen[:, 4]).losses(asked[:, :4])
        size_only = point_predictions(
            Form(SIZE[: 1 + (np.ptp(seen[:, 3]) > 0)]), seen[:, :4], seen[:, 4], asked[:, :4]
        )
        half_width = np.mean((band.high - band.low) / band.value) / 2
        figures.append(
            [
                error(band.value, asked),
                error(size_only, asked),
                covered(band.low, asked[:, 4], band.high),
                half_width,
            ]
        )
    ours, size_only, held, half_width = np.mean(figures, axis=0)
    return [f"{ours:.2%}", f"{size_only:.2%}", f"{held:.0%}", f"±{half_width:.1%}"]


def ladders(runs):
    """Gemstones has no scaled copies, but three lines of models keep a rough aspect ratio as they grow."""
    lines = {
        "deep": [(36, 384), (45, 768), (50, 1536)],
        "usual": [(12, 512), (15, 1280), (27, 2048)],
        "wide": [(3, 768), (7, 1792), (12, 3072)],
    }
    tokens = np.unique(runs[:, 3])

    def run(shape, length):
        _, width, params, _, loss = runs[(runs[:, :2] == shape).all(1) & (runs[:, 3] == length)][0]
        return params - ARCHITECTURE["embedding"] * width, length, loss

    ends = {name: run(line[-1], tokens[-1]) for name, line in lines.items()}
    points = [
        Point(name, *run(shape, length))
        for name, line in lines.items()
        for shape in line[:-1]
        for length in tokens[[4, 9, 19]]
    ]
    found = extrapolate_ladder(points, {name: Target(*end[:2]) for name, end in ends.items()})
    for name, predicted in found.candidates.items():
        yield [
            name,
            f"{predicted.loss:.3f} ({predicted.low:.3f} to {predicted.high:.3f})",
            f"{ends[name][2]:.3f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gemstones")
    parser.add_argument("--write", metavar="LAW.json")
    arguments = parser.parse_args()
    rows = load_rows(arguments.gemstones, need_loss=True)
    runs = np.column_stack([rows.values, rows.losses])
    late = runs[runs[:, 3] >= SCORED]
    if arguments.write:
        law = fit_arrays(late[:, :4], late[:, 4])
        replace(law, credit=CREDIT, architecture=ARCHITECTURE).save(arguments.write)
        return

    small, large = runs[runs[:, 2] < SMALL], late[late[:, 2] > LARGE]
    chosen = choose(small)
    print(f"\nChosen: {chosen}. It is {'' if FORMS[chosen] == FULL else 'not '}the form of `nas fit`.")
    first, second = pairs_of_one_size(large)
    gap = np.abs(large[first, 4] - large[second, 4]).mean()
    table(
        f"On the large models, where shapes of one size differ by {gap:.4f} nats",
        [
            "Law",
            "Mean error",
            "Swapped pairs",
            "Error of differences",
            "Held",
            "Interval",
            "Differences held",
        ],
        [
            ["`nas fit`", *tried(small, large)],
            ["`nas fit`, runs from 10B tokens on", *tried(late[late[:, 2] < SMALL], large)],
            ["Published form, our fit", *tried(small, large, Form(PUBLISHED))],
            ["Published form, plain Huber fit", *scores(plain_fit(small, [0, 1, 2, 3])(large), large)],
            ["Size only, our fit", *tried(small, large, Form(SIZE))],
            ["Size only, plain Huber fit", *scores(plain_fit(small, [2, 3])(large), large)],
        ],
    )
    table(
        "From few rows",
        ["Runs", "Mean error", "Size only", "Held", "Interval"],
        ([name, *few_rows_scores(cases)] for name, cases in few_rows(small, large)),
    )
    table(
        "From ladders of two sizes at 10B, 20B and 40B tokens, to 2B parameters at 350B",
        ["Line", "Predicted", "Real"],
        ladders(runs),
    )


if __name__ == "__main__":
    main()
