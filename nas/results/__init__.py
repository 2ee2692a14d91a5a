"""Answering queries about stored searches: fronts, picks, comparisons and checks."""
