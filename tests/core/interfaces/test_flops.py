"""Runs without a meter of FLOPs."""

from pathlib import Path

import pytest

import lmloom
from support import interrupt, tiny, train


def disable_the_meter():
    Path("registry.toml").write_text("[plugins.flops]\nenabled = false")


def on_budget(budget):
    return tiny() | {"train": {"batch_size": 4, "device": "cpu", "budget": budget}}


def test_a_run_has_no_flops_and_whatever_needs_them_says_what_to_install():
    disable_the_meter()
    summary = train(on_budget("640 tokens")).summary
    assert (summary["tokens"], summary["flops"]) == (640, None)
    with pytest.raises(lmloom.LmloomError, match="Install lmloom-flops, or give a budget of"):
        train(on_budget("1e9 FLOPs"))
    with pytest.raises(lmloom.LmloomError, match="Install lmloom-flops"):
        lmloom.cost(tiny())


def test_a_run_whose_first_steps_were_not_counted_has_no_count():
    disable_the_meter()
    interrupt(tiny(), "run", at=2)
    Path("registry.toml").unlink()
    assert train(tiny(), "run", resume=True).summary["flops"] is None
