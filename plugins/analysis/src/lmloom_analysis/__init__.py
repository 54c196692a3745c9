"""Sweeps, comparisons, diagnostics and reports."""

import lazy_loader

import lmloom

__getattr__, _, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "sweeping": ["sweep"],
        "trials.conducting": ["trial"],
        "comparing": ["compare"],
        "listing": ["list_runs"],
        "reporting": ["report"],
        "diagnostics.tightness": ["tightness"],
        "diagnostics.gradients": ["gradients"],
        "diagnostics.exposure": ["exposure"],
        "diagnostics.neighbors": ["neighbors"],
    },
)


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    for name, place, summary in (
        ("trial", "trials.commands:Trial", "Find out whether an idea is better, on a budget"),
        ("sweep", "commands:Sweep", "Train a grid of specs over several seeds"),
        ("compare", "commands:Compare", "Rank runs, with intervals over seeds"),
        ("runs", "commands:ListRuns", "List the runs under a folder, with their state"),
        ("report", "commands:Report", "Write a page with the curves and samples of some runs"),
        ("inspect", "diagnostics.commands:Inspect", "Look into one model"),
    ):
        registry.add("command", name, f"lmloom_analysis.{place}", summary)
    registry.add(
        "callback", "tensorboard", "lmloom_analysis.board:TensorBoard", "Logs for TensorBoard"
    )
    registry.add(
        "callback", "wandb", "lmloom_analysis.board:WeightsAndBiases", "Logs for Weights & Biases"
    )
