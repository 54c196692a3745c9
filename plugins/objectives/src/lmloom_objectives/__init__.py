"""The next-token head of a language model, and the objectives that train it."""

import lmloom

_PARTS = [
    ("head", "tokens", "heads:Tokens", "The next token"),
    ("head", "none", "heads:NoHead", "No outputs, for encodings alone"),
    ("objective", "mle", "mle:MLE", "Maximum likelihood of the next token"),
    ("objective", "kl", "kl:KL", "KL divergence from the data or a teacher"),
    ("objective", "mlm", "mle:MLM", "Masked language modelling"),
    (
        "objective",
        "scheduled-sampling",
        "mle:ScheduledSampling",
        "Likelihood after some of the model's own tokens",
    ),
]


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for kind, name, place, summary in _PARTS:
        registry.add(
            kind, name, f"lmloom_objectives.{place}", summary, default=name in ("tokens", "mle")
        )
