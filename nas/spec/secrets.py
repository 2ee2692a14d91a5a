"""Noticing credentials, which do not belong in a spec. It goes by names and by the form of URLs."""

import re

_NAME = (
    r"(?:password|passwd|secret|(?:api|access|private|secret)[_-]?key|(?:hf|hub|api|auth|access)[_-]?token)"
)
# A lone "token" is a credential only in capitals, as in an environment: eos_token is none.
_KEY = re.compile(rf"(?i:(?:\w*_)?{_NAME})|(?:[A-Z0-9_]*_)?(?<!OS_)(?<!PAD_)TOKEN|PGPASSWORD")
_TEXT = re.compile(rf"://[^/@:\s]*:[^/@\s]+@|(?i:{_NAME}=\S|^--?[\w-]{{0,30}}{_NAME}$)")


def secret_in(value: object, place: str = "") -> str | None:
    """The dotted key of the first value that seems to be one."""
    if isinstance(value, str):
        return place if _TEXT.search(value[:2_000]) else None
    if isinstance(value, list | tuple):
        return next(filter(None, (secret_in(each, place) for each in value)), None)
    for key, each in value.items() if isinstance(value, dict) else ():
        inner = f"{place}.{key}" if place else key
        if (isinstance(each, str) and each and _KEY.fullmatch(key[:200])) or (
            inner := secret_in(each, inner)
        ):
            return str(inner)
    return None
