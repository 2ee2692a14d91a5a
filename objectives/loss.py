import nas

_KEPT = (
    "tokens",
    "epochs",
    "tokens_per_second",
    "curve",
    "grad_norms",
    "max_grad_norm",
    "spikes",
    "precision",
    "mode",
)


@nas.objective(
    unit="nats",
    role="quality",
    needs="trained",
    fidelity=True,
    noisy=True,
    serving=False,
    options={},
    metrics={"bits_per_byte": "bits/byte", "perplexity": "", "tokens": ("", "max")},
)
def loss(candidate: nas.Candidate) -> nas.Measurement:
    """The proxy's cross-entropy on held-out text, in nats per token."""
    report = candidate.training
    warnings = []
    if report["epochs"] > 1:
        warnings.append(
            "The corpus was repeated, which favours shapes that memorise. Use more text or "
            "fewer proxy.tokens."
        )
    if report["unstable"]:
        warnings.append(
            "Training was unstable: the loss spiked, so it may be worse than the shape deserves. "
            "Try a lower proxy.lr_scale."
        )
    further = ("bits_per_byte", "perplexity", "tokens")
    return nas.Measurement(
        report["loss"],
        metrics={name: report[name] for name in further if report[name] is not None},
        details={key: report[key] for key in _KEPT if key in report},
        warnings=warnings,
    )
