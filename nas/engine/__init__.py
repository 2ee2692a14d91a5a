"""Planning a search and running it: the sampler, the workers, and the driver between them."""
