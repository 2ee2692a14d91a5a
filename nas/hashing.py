"""The hash behind every stored id and key."""

import hashlib
import json


def digest(data: object) -> str:
    """A short, stable hash of JSON data. Stored ids and keys are made with it, so it must never change."""
    text = json.dumps(data, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
