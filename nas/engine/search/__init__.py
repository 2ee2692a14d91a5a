"""Running a planned search: deciding what to measure next, and storing the results."""
