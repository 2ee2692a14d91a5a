import nas


@nas.objective(
    unit="tokens/s",
    goal="max",
    expensive=True,
    noisy=True,
    exclusive=True,
    serving=False,
    options={},
)
def train_throughput(candidate: nas.Candidate) -> float:
    """Tokens a second of whole training steps of the target, on the device that trains the proxies."""
    from nas.training import new_model, training_throughput

    return training_throughput(new_model(candidate.shape, candidate.proxy, candidate.seed), candidate.proxy)
