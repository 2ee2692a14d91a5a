"""The first answer, with nothing trained or timed: a predicted front, and the search that tests it."""
