"""The arithmetic of results: intervals, dominance, scores and conditions."""
