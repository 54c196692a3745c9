"""Training objectives for lmloom."""

import lmloom


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    registry.add(
        "objective",
        "mle",
        "lmloom_objectives.mle:MLE",
        "Maximum likelihood of the next token",
        default=True,
    )
    registry.add("embedding", "learned", "lmloom.defaults:LearnedEmbedding", "A table of vectors")
    registry.add("embedding", "one-hot", "lmloom.defaults:OneHotEmbedding", "Basis vectors")
    registry.add("head", "tokens", "lmloom.defaults:TokenHead", "The next token")
    registry.add("head", "none", "lmloom.defaults:NoHead", "No outputs, for encodings alone")
    registry.add(
        "objective", "kl", "lmloom_objectives.kl:KL", "KL divergence from the data or a teacher"
    )
    registry.add("objective", "mlm", "lmloom_objectives.mlm:MLM", "Masked language modelling")
    registry.add(
        "objective",
        "scheduled-sampling",
        "lmloom_objectives.scheduled_sampling:ScheduledSampling",
        "Likelihood after some of the model's own tokens",
    )
