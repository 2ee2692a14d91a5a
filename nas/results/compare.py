"""How two trials of a search differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nas.metric_names import MetricName
from nas.pareto.estimate import Difference
from nas.results.types import Trial


@dataclass(frozen=True)
class Comparison:
    """`trial` less `against`, in each metric that both have under the same conditions."""

    trial: Trial
    against: Trial
    metrics: Mapping[str, Difference]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `nas compare` prints as JSON."""
        ours, theirs = self.trial.metrics, self.against.metrics
        rows = [
            {
                "metric": name,
                "unit": ours[name].unit,
                "value": ours[name].value,
                "against": theirs[name].value,
            }
            | vars(each)
            for name, each in self.metrics.items()
        ]
        pair = {"search": self.trial.search, "trial": self.trial.id, "against": self.against.id}
        return pair | {"metrics": rows, "warnings": self.warnings}


def compare(ours: Trial, theirs: Trial, definitions: Mapping[str, Mapping[str, Any]]) -> Comparison:
    """`definitions` are the metrics of the search's summary."""
    found, unlike, unsure = {}, [], []
    for name, each in ours.metrics.items():
        if (other := theirs.metrics.get(name)) is None:
            continue
        parsed = MetricName.parse(name)
        definition = definitions[parsed.base]
        if each.conditions != other.conditions:
            unlike.append(parsed.base)
            continue
        found[name] = each.against(other, definition["fields"].get(parsed.field, definition)["goal"])
        if definition["noisy"] and found[name].low is None:
            unsure.append(parsed.base)
    notes = {
        "Left out, as the two were not trained equally long": unlike,
        "Not repeated, so the verdict may be luck": unsure,
    }
    warnings = [f"{text}: {', '.join(dict.fromkeys(names))}." for text, names in notes.items() if names]
    return Comparison(ours, theirs, found, warnings)
