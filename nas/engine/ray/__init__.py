"""Running measurements on Ray Tune, embedded or on a cluster."""
