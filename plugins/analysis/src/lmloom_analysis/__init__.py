"""Trials, sweeps, comparisons, diagnostics and reports."""

import lazy_loader

import lmloom

__getattr__, _, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "sweeps": ["sweep"],
        "trials.trial": ["trial"],
        "comparisons": ["compare"],
        "listing": ["list_runs"],
        "reports": ["report"],
        "diagnostics.measures": ["tightness", "gradients", "exposure", "neighbors"],
    },
)


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for name, place, summary in (
        ("trial", "commands:Trial", "Find out whether an idea is better, on a budget"),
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
