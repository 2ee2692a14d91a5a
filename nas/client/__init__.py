"""The Python API. The commands are thin fronts over it."""

from nas.client.catalogue import list_objectives, list_spaces
from nas.client.handle import Search, delete, load, searches
from nas.client.results import Check, Trial, Trials
from nas.client.running import dry_run, resume, search, time_shapes

__all__ = [
    "Check",
    "Search",
    "Trial",
    "Trials",
    "delete",
    "dry_run",
    "list_objectives",
    "list_spaces",
    "load",
    "resume",
    "search",
    "searches",
    "time_shapes",
]
