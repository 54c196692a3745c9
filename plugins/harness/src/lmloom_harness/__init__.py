"""Runs lm-evaluation-harness on any lmloom model."""

import lazy_loader

import lmloom

__getattr__, _, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"benchmarking": ["benchmark"], "backend": ["HarnessModel"]}
)


@lmloom.hookimpl
def lmloom_register(registry: lmloom.Registry) -> None:
    summary = "Run tasks of lm-evaluation-harness"
    registry.add("command", "benchmark", "lmloom_harness.commands:Benchmark", summary)
