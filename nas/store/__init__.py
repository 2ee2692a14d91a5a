"""The database: searches, their trials and measurements, and each one's front."""

from nas.store.journal import Journal
from nas.store.records import Reading, SearchRecord, TrialRecord
from nas.store.standings import Standings
from nas.store.store import Store

__all__ = ["Journal", "Reading", "SearchRecord", "Standings", "Store", "TrialRecord"]
