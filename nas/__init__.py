"""Search for transformer shapes."""
