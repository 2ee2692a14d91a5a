import nas

from ._options import Options, flag


def _check(options: Options) -> None:
    flag(options, "proxy")


@nas.objective(
    unit="tokens/s",
    goal="max",
    expensive=True,
    noisy=True,
    exclusive=True,
    serving=False,
    source="measured",
    options={"proxy": False},
    check=_check,
)
def train_throughput(candidate: nas.Candidate) -> float:
    """Tokens a second of whole training steps of the target, on the device that trains the proxies."""
    from nas.training import new_model, training_throughput

    shape = candidate.proxy_shape if flag(candidate.options, "proxy") else candidate.shape
    if 0 < shape.positions < candidate.proxy.context:
        raise nas.Infeasible(f"the shape has {shape.positions:,} positions, fewer than proxy.context")
    return training_throughput(new_model(shape, candidate.proxy, candidate.seed), candidate.proxy)
