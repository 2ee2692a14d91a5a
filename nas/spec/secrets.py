"""Noticing credentials, which do not belong in a spec. It goes by names and by the form of URLs."""

import re
from itertools import pairwise

# Models have tokens too.
_MODELS = (
    r"(?i)(?:^|[_-])(?:[be]os|eo[dt]|pad|unk|sep|cls|mask|per|special|stop|start|end|first|last)[_-]token$"
)
_NAME = re.compile(
    r"(?i)(?:password|passwd|(?:^|[_-])(?:secret|token|authorization)|(?:api|access|private|secret)[_-]?key)$"
)
_INLINE = re.compile(r"(?i)://[^/@:\s]*:[^/@\s]+@|https?://[^/@\s]{16,}@|\bbearer\s+[\w.~+/=-]{8}")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=[^\s&]")
_LOOKED_AT = 2_000


def secret_in(value: object, place: str = "") -> str | None:
    """The dotted key of the first value that seems to be one."""
    if isinstance(value, str):
        text = value[:_LOOKED_AT]
        return place if _INLINE.search(text) or any(map(_is_name, _ASSIGNMENT.findall(text))) else None
    if isinstance(value, list | tuple):
        words = pairwise(each for each in value if isinstance(each, str))
        if any(flag.startswith("-") and not word.startswith("-") and _is_name(flag) for flag, word in words):
            return place
        return next(filter(None, (secret_in(each, place) for each in value)), None)
    for key, each in value.items() if isinstance(value, dict) else ():
        inner = f"{place}.{key}" if place else str(key)
        if type(each) in (str, int) and each and _is_name(key):
            return inner
        if found := secret_in(each, inner):
            return found
    return None


def _is_name(name: str) -> bool:
    return bool(_NAME.search(name[-100:])) and not re.search(_MODELS, name[-100:])
