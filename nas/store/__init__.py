"""The database: searches, their trials and measurements, each one's front, and the queue of jobs."""

from nas.store.estimator import Estimator
from nas.store.metric_table import MetricTable
from nas.store.read import Snapshot
from nas.store.records import Reading, SearchRecord, TrialRecord
from nas.store.store import Store
from nas.store.write import SearchWriter

__all__ = [
    "Estimator",
    "MetricTable",
    "Reading",
    "SearchRecord",
    "SearchWriter",
    "Snapshot",
    "Store",
    "TrialRecord",
]
