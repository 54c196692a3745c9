"""Trials, sweeps, comparisons, diagnostics and reports."""

import lazy_loader

import lmloom

__getattr__, _, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "sweeps": ["sweep"],
        "trials.trial": ["trial"],
        "campaigns.improve": ["improve"],
        "probes": ["Probe", "ProbeRun"],
        "comparisons": ["compare"],
        "listing": ["list_runs"],
        "reports": ["report"],
        "diagnostics.attention": ["attention"],
        "diagnostics.baselines": ["baselines"],
        "diagnostics.measures": ["tightness", "gradients", "exposure", "neighbors"],
    },
)


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for name, place, summary in (
        ("trial", "commands:Trial", "Find out whether an idea is better, on a budget"),
        ("improve", "commands:Improve", "Try many ideas, and keep those that really help"),
        ("sweep", "commands:Sweep", "Train a grid of specs over several seeds"),
        ("compare", "commands:Compare", "Rank runs, with intervals over seeds"),
        ("runs", "commands:ListRuns", "List the runs under a folder, with their state"),
        ("report", "commands:Report", "Write a page with the curves and samples of some runs"),
        ("inspect", "diagnostics.commands:Inspect", "Look into one model"),
    ):
        registry.add("command", name, f"lmloom_analysis.{place}", summary)
    for name, place, summary in (
        ("tensorboard", "dashboards:TensorBoard", "Logs for TensorBoard"),
        ("wandb", "dashboards:WeightsAndBiases", "Logs for Weights & Biases"),
    ):
        registry.add("callback", name, f"lmloom_analysis.{place}", summary)
    for name, place, summary in (
        ("recall", "Recall", "A synthetic task that needs a look into the context"),
        ("in_context", "InContext", "The loss on rare pairs that have come earlier in the window"),
        ("longer", "Longer", "The loss after four times the tokens, at a smaller size"),
        ("lr_sensitivity", "LRSensitivity", "What too high a learning rate costs"),
        ("longer_context", "LongerContext", "The loss at four times the context"),
        ("cache_bytes", "CacheBytes", "What generation holds for one row"),
        ("tokens_per_second", "TokensPerSecond", "How fast the model writes"),
    ):
        registry.add("probe", name, f"lmloom_analysis.probes:{place}", summary)
