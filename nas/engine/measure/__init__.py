"""Taking one measurement of one shape."""
