"""Which column of a table holds depth, width, params, tokens and loss, going by its title."""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nas.errors import BadInput, unknown
from nas.scaling.cells import SCALES, has_number, is_blank, read_cell

_COUNT = "(n |num |number of )"
_PARAMS = f"({_COUNT}?param(eter)?s|param(eter)?s? count)"
_TOKENS = f"({_COUNT}?(total )?(train |training |input )?tokens|token count)"
_SEEN = "(seen|trained|consumed|processed)"
_PART = "(active|(non|no|without|excl|excluding) emb(ed|edding)?s?)"
_HELD_OUT = "(val|valid|validation|eval|evaluation|test|dev|held out)"
_LOSS = "(lm |ce |mean |avg )?(loss|cross entropy( loss)?)( final| last| epoch| step| mean| avg)?"
_STEPS = "(train |trainer )?(global |num |max |total )?(steps?|iters?|iterations?)"
# The titles of each column, from the surest to the least sure. They are matched against a title's words.
_TITLES = {
    "depth": ["depth", f"layers|{_COUNT}(hidden )?layers?", f"{_COUNT}blocks"],
    # Beside another width, Llama's hidden_dim is that of the feed-forward layer.
    "width": [
        "width",
        "d model|model (dim|width)|n embe?d|hidden size",
        "dim",
        "hidden dim|emb(ed|edding)? (dim|size)",
    ],
    "params": [
        f"{_COUNT}?total {_PARAMS}|{_PARAMS} total",
        "params",
        f"(model )?{_PARAMS}",
        f"{_COUNT}?trainable {_PARAMS}|{_PARAMS} trainable",
        f"{_COUNT}?({_PART} )+{_PARAMS}|{_PARAMS}( {_PART})+( precise)?",
    ],
    # Beside the tokens seen so far, other counts are those that the run was to reach.
    "tokens": [f"(train )?({_TOKENS} {_SEEN}|{_SEEN} {_TOKENS})", "tokens", f"(train )?{_TOKENS}"],
    "loss": [
        f"(final )?{_HELD_OUT} (final )?{_LOSS}|(final )?{_LOSS} {_HELD_OUT}",
        # On a named set, as in eval/c4/loss. A router's auxiliary losses are something else.
        rf"(?!.*\b(aux|z|router|balance|balancing)\b).*\b{_HELD_OUT}\b.*\b{_LOSS}",
        "loss",
        f"(final )?{_LOSS}",
        f"(final )?train(ing)? (final |train )?{_LOSS}|{_LOSS} train(ing)?",
    ],
}
# Titles that a user might mean, but that are taken only on request.
_RELATED = {
    "depth": r".*\b(layers|depth)",
    "width": r".*\bwidth",
    "params": r"(?!.*\bper\b).*\bparam(eter)?s\b.*|model size",
    "tokens": rf"(?!.*\bper\b).*\btokens|{_STEPS}",
    "loss": r".*\b(loss|bpb|nll|ppl|perplexity)( (min|max|best|smooth|smoothed|ema))?",
}
# The groups that trackers put their keys in, as in `params.n_layer` and `config.n_layer.value`.
_GROUPS = re.compile(
    r"^((params|metrics|data|info|summary(_metrics)?|config|cfg|args|hparams|hyperparameters"
    r"|model(_args|_config|_cfg)?)[./])+(?=.)|\.value$"
)
# Text in brackets is a unit or a remark, unless it tells two columns apart, as in `loss (val)`.
_REMARK = re.compile(rf"[(\[](?!({_HELD_OUT}|train(ing)?|total|{_PART})[)\]]).*".replace(" ", "[ _-]?"))
_POWER = re.compile(r"[(\[]\s*[x\xd7]?\s*(?:1e|10\^)(\d\d?)\s*[)\]]")
_LONGEST_TITLE = 200


class Column(NamedTuple):
    """Where a column is, and the unit in its title, as in `params (M)`."""

    place: int
    scale: int


def check_choices(chosen: object) -> dict[str, str]:
    """Validate the titles that the user gave for columns, as `--column` or `columns`."""
    if chosen is None:
        return {}
    if not isinstance(chosen, Mapping):
        raise BadInput('columns must map names to titles, as in {"depth": "numl"}')
    for name in chosen:
        if name not in _TITLES:
            raise BadInput(
                f"--column takes {_either(list(_TITLES))} before the =, not {name!r}; "
                "write it like --column depth=numl"
            )
    return {name: str(title).strip() for name, title in chosen.items()}


def count_known(titles: Sequence[str], chosen: Mapping[str, str]) -> int:
    """How many of the five columns these titles provide."""
    named = {name for title in titles for name in _ranks(title)}
    given = set(map(str.lower, titles))
    return len(named | {name for name, title in chosen.items() if title.lower() in given})


def find_columns(
    header: Sequence[str], rows: Sequence[Sequence[Any]], needed: Sequence[str], chosen: Mapping[str, str]
) -> tuple[dict[str, Column], list[str]]:
    """Locate the columns, and return notes on what was chosen and what was passed over."""
    places = {name: _place_of(title, header, name) for name, title in chosen.items()}
    if len(set(places.values())) < len(places):
        raise BadInput("--column gives one title to two names; each needs a column of its own")
    free = [place for place in range(len(header)) if place not in places.values()]
    numeric = {place for place in free if any(has_number(row[place]) for row in rows)}
    notes, inferred = [], []
    for name in (name for name in _TITLES if name not in chosen):
        # A column without numbers comes last: `loss` may name a function, and `eval_loss` may be empty.
        ranks = {
            place: (place not in numeric, _ranks(header[place])[name])
            for place in free
            if name in _ranks(header[place])
        }
        if not ranks:
            continue
        best = [place for place in ranks if ranks[place] == min(ranks.values())]
        title = header[best[0]]
        units = {_parse(header[place])[1] for place in best}
        same = all(_agree(row[place], row[best[0]], name) for place in best[1:] for row in rows)
        if len(units) > 1 or not same:
            doubt = f"the columns {_listed([header[place] for place in best])} could each be {name}"
            if len({header[place] for place in best}) == 1:
                doubt += "; give them different titles, and choose one with --column"
            else:
                doubt += f"; choose one, as in {_flag(name, title)}"
            if name in needed:
                raise BadInput(doubt)
            notes.append(f"No {name} was read, as {doubt}.")
            continue
        places[name] = best[0]
        related = [place for place in sorted(numeric) if _is_related(header[place], name)]
        others = [header[place] for place in dict.fromkeys([*sorted(ranks, key=ranks.__getitem__), *related])]
        if others := others[1:]:
            notes.append(f"Read {name} from {title!r}, not {_listed(others)}; --column {name}=TITLE chooses.")
        elif _needs_mention(title, name):
            inferred.append(f"{name} from {title!r}")
    if missing := [name for name in needed if name not in places]:
        unused = sorted(set(free) - set(places.values()), key=lambda place: (place not in numeric, place))
        found = {name: header[place] for name, place in places.items()}
        raise _missing(missing, found, [header[place] for place in unused if header[place]])
    if inferred:
        notes.insert(0, f"Read {', '.join(inferred)}.")
    columns = {
        name: Column(places[name], _parse(header[places[name]])[1] if name in ("params", "tokens") else 1)
        for name in _TITLES
        if name in places
    }
    return columns, notes


def status_places(header: Sequence[str]) -> list[int]:
    """The columns in which MLflow and Weights & Biases say how a run ended."""
    titles = ("status", "state", "run status", "run state", "lifecycle stage")
    return [place for place, title in enumerate(header) if _parse(_ungrouped(title))[0] in titles]


def _agree(cell: object, other: object, name: str) -> bool:
    """A tracker may hold one count twice: as the parameter 12, and as the metric 12.0."""
    try:
        return not set(read_cell(cell, name).values()).isdisjoint(read_cell(other, name).values())
    except BadInput:
        return str(cell) == str(other) or (is_blank(cell) and is_blank(other))


def _place_of(title: str, header: Sequence[str], name: str) -> int:
    """The column with this title. Its case and a tracker's group may be left off, if no doubt remains."""
    for spell in (str, str.lower, _ungrouped):
        places = [place for place, other in enumerate(header) if other and spell(other) == spell(title)]
        if len(places) == 1:
            return places[0]
        if places:
            raise BadInput(f"{_flag(name, title)} could mean {_listed([header[place] for place in places])}")
    raise BadInput(f"{_flag(name, title)}: {unknown('column', title, filter(None, header))}")


def _missing(names: Sequence[str], found: Mapping[str, str], unused: Sequence[str]) -> BadInput:
    lines = [f"no column for {_either(names)}."]
    if found:
        lines.append(f"Found {', '.join(f'{name} in {title!r}' for name, title in found.items())}.")
    if unused:
        lines.append(f"The {'other ' if found else ''}columns are {_listed(unused, 15)}.")
    steps = [title for title in unused if _matches(_STEPS, _parse(_ungrouped(title))[0])]
    if steps and "tokens" in names:
        lines.append(f"{steps[0]!r} counts steps: multiply it by the tokens of a step, in a new column.")
    guesses = (
        _flag(name, title)
        for name in names
        for title in unused
        if title not in steps and _is_related(title, name)
    )
    example = next(guesses, f"--column {names[0]}=TITLE")
    return BadInput(
        f"{' '.join(lines)} Add what is missing, or name it, as in {example} (columns= in Python)"
    )


@lru_cache(maxsize=2**14)
def _ranks(title: str) -> dict[str, int]:
    """The columns that a title can stand for, and how surely: 0 is the surest."""
    if len(title) > _LONGEST_TITLE:
        return {}
    spellings = {_parse(title)[0], _parse(_ungrouped(title))[0]}
    last_part = _parse(re.split("[./]", _ungrouped(title))[-1])[0]
    ranks = {}
    for name, patterns in _TITLES.items():
        matched = [
            rank for rank, pattern in enumerate(patterns) for words in spellings if _matches(pattern, words)
        ]
        if matched:
            ranks[name] = matched[0]
        # In an unknown group, `width` may be that of anything, and `eval/tokens` were not trained on.
        elif _matches("|".join(patterns), last_part) and not re.search(rf"\b{_HELD_OUT}\b", title.lower()):
            ranks[name] = len(patterns)
    return ranks


def _is_related(title: str, name: str) -> bool:
    return len(title) <= _LONGEST_TITLE and _matches(_RELATED[name], _parse(_ungrouped(title))[0])


def _needs_mention(title: str, name: str) -> bool:
    """Whether a title without rivals is worth a note: it is in a group, or a last resort."""
    last_resort = name in ("params", "loss") and _ranks(title)[name] >= len(_TITLES[name]) - 1
    return last_resort or bool(re.search(r"\w[./]\w", title))


def _matches(pattern: str, words: str) -> bool:
    """A pattern's spaces are optional, so that `val loss` matches `valLoss` too."""
    return re.fullmatch(pattern.replace(" ", " ?"), words) is not None


def _ungrouped(title: str) -> str:
    return _GROUPS.sub("", title.lower())


def _parse(title: str) -> tuple[str, int]:
    """A title's words without its unit, and the unit: `Params (M)` gives params and 10**6."""
    title = title.lower()
    words = re.findall(r"[^\W_]+", title)
    # In `params.T`, the letter is a name.
    scale = SCALES.get(words[-1]) if len(words) > 1 and _ungrouped(title) != words[-1] else None
    if scale:
        words = words[: -2 if words[-2] == "in" else -1]
    elif power := _POWER.search(title):
        scale = 10 ** int(power[1])
    bare = re.findall(r"[^\W_]+", _REMARK.sub("", title))
    return " ".join(bare if len(bare) < len(words) else words), scale or 1


def _flag(name: str, title: str) -> str:
    return f"--column {name}={shlex.quote(title)}"


def _listed(titles: Sequence[str], most: int = 4) -> str:
    shown = [repr(title[:60]) for title in titles[:most]]
    if len(titles) > most:
        shown.append(f"{len(titles) - most:,} more")
    return _either(shown, "and")


def _either(items: Sequence[str], conjunction: str = "or") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
