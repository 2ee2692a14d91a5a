"""The database: searches, their trials and measurements, and each one's front."""

from nas.store.journal import Journal
from nas.store.records import Metric, Outcome, Reading, SearchRecord, TrialRecord
from nas.store.standings import Standings
from nas.store.store import Store

__all__ = ["Journal", "Metric", "Outcome", "Reading", "SearchRecord", "Standings", "Store", "TrialRecord"]
