"""The progress bar, which is a callback like any other."""

import contextlib
from typing import Any

from lmloom._display import Display
from lmloom._interfaces.callback import Callback, Progress
from lmloom._training.meter import Throughput


class Reporter(Callback):
    """Shows the loss, the speed and the time left, and a line for each validation."""

    def __init__(self, display: Display) -> None:
        self.display = display
        self.stack = contextlib.ExitStack()
        self.throughput = Throughput()

    def on_start(self, progress: Progress) -> None:
        model = progress.model
        parameters = sum(weight.parameter.numel() for weight in model.weights())
        classes = model.spec.head.outputs if model.spec.head.judges else "symbols"
        self.display.say(
            f"Training {parameters:,} parameters over {model.spec.classes:,} {classes} "
            f"on {model.device}, from step {progress.step:,} to {progress.steps:,}"
        )
        bar = self.display.bar("training", progress.steps, progress.step)
        self.update = self.stack.enter_context(bar)

    def on_step(self, progress: Progress) -> None:
        self.update(progress.step, self._pace(progress))

    def on_evaluate(self, progress: Progress) -> None:
        row, digits = progress.history[-1], len(f"{progress.steps:,}")
        words = [f"step {progress.step:>{digits},}", self._pace(progress)]
        if figures := row["validation"]:
            spec = progress.model.spec
            words.append(f"validation {spec.objective.criterion(figures):#.5g}")
            if spec.metric != "loss":
                words.append(f"{spec.metric} {figures[spec.metric]:#.4g}")
            words.append("best" * row["best"])
        self.display.say("  ".join(words).rstrip())

    def on_end(self, progress: Progress) -> None:
        self.stack.close()

    def _pace(self, progress: Progress) -> str:
        row: dict[str, Any] = next((row for row in reversed(progress.history) if "loss" in row), {})
        figures = [name for name in row if name not in ("step", "tokens", "seconds", "lr")]
        words = [f"{name} {row[name]:#.{5 if name == 'loss' else 3}g}" for name in figures[:3]]
        if seconds := self.throughput.seconds:
            unit = progress.model.spec.head.outputs.removesuffix("s") + "s"
            words.append(f"{self.throughput.tokens / seconds:,.0f} {unit}/s")
        return "  ".join(words)
