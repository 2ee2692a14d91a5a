"""Metric names: `objective`, `.field` for a further value, and `@profile` for other serving settings."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from nas.errors import BadInput

_NAME = re.compile(r"([A-Za-z_]\w*)(?:\.(\w+))?(?:@([\w-]+))?", re.ASCII)
# The profiles that name a ladder's metrics. What a metric is, its `kind` says, and never its name.
TARGET_PROFILE = "target"
RESERVED_PROFILE = re.compile(r"target|step\d+")
# After the built-in quality objective's name, it names the gap to the baseline at full size.
GAP_SUFFIX = "_gap"


def step_profile(number: int) -> str:
    return f"step{number}"


# Where a value comes from.
Source = Literal["exact", "measured", "proxy", "predicted"]


class MetricName(NamedTuple):
    objective: str
    field: str | None = None
    profile: str | None = None

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> "MetricName":
        if (match := _NAME.fullmatch(text.strip())) is None:
            raise BadInput(f"{text!r} is not a metric; write it like loss, loss.perplexity or latency@laptop")
        return MetricName(match[1], match[2], match[3])

    @property
    def base(self) -> str:
        """The name of what is measured to get this value."""
        return f"{self.objective}@{self.profile}" if self.profile else self.objective

    def __str__(self) -> str:
        value = f"{self.objective}.{self.field}" if self.field else self.objective
        return f"{value}@{self.profile}" if self.profile else value
