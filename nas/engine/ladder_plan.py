"""Planning the ladder: what is measured of a shape at each of several sizes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nas.engine.instruments import Chosen, choose
from nas.engine.request import Instrument, Setting
from nas.errors import BadInput, about
from nas.metric_names import MetricName
from nas.plugins.registry import Registry
from nas.spec import Spec

# What `nas savings` compares. Latency is added if the search times it here.
_COSTS = ("flops", "kv_cache")


def plan_steps(
    spec: Spec,
    registry: Registry,
    chosen: Sequence[Chosen],
    setting: Setting,
    make: Callable[[Chosen, Setting], Instrument],
) -> list[Instrument]:
    """`loss@step1` and its costs, and so on for each size."""
    if (ladder := spec.ladder) is None:
        return []
    named = {str(each.name): each for each in chosen}
    if "loss" not in named or not named["loss"].objective.fidelity:
        raise BadInput("ladder: it trains more proxies, so `loss` must be searched or tracked")
    timed = [named["latency"]] if "latency" in named and not spec.serving.timings else []
    wanted = [named["loss"], *choose(spec, registry, _COSTS), *timed]
    with about("ladder.params"):
        rules = [setting.shrinking_to(each) for each in ladder.params]
    if len({rule(setting.reference) for rule in rules}) < len(rules):
        raise BadInput("ladder.params: two sizes give the same proxy; spread them by a factor of 2 or more")

    steps = []
    for number, rule in enumerate(rules, 1):
        for each in wanted:
            own = replace(setting, shrinking=rule, tokens=ladder.tokens[-1])
            made = make(replace(each, name=MetricName(each.name.objective, None, f"step{number}")), own)
            if each.name.objective == "loss":
                metric = replace(made.metric, repeats=ladder.seeds)
            else:
                conditions = made.metric.conditions | {"shrinking": [rule.factor, rule.vocab]}
                metric = replace(made.metric, repeats=1, conditions=conditions)
            steps.append(replace(made, metric=metric, shrinking=rule))
    return steps
