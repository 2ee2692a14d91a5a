"""This machine, and the cost model of other devices."""
