"""The database: searches, their trials and measurements, each one's front, and the queue of jobs."""

from nas.store.board import Board
from nas.store.journal import Journal
from nas.store.records import Reading, SearchRecord, TrialRecord
from nas.store.standings import Standings
from nas.store.store import Store
from nas.store.view import View

__all__ = ["Board", "Journal", "Reading", "SearchRecord", "Standings", "Store", "TrialRecord", "View"]
