"""The machines that run a search's jobs, through Ray: this one, or a cluster."""
