"""The list of runs, and the callback for Weights & Biases."""

import json
from pathlib import Path

import pytest

import lmloom
from lmloom_analysis import list_runs
from support import PressControlC, interrupt, tiny, train


def test_runs_are_listed_at_any_depth_with_their_state(cli):
    seen = []

    class Looking(lmloom.Callback):
        def on_evaluate(self, progress):
            seen.append(list_runs("runs/a")[0]["state"])

    done = train(tiny(train={"keep": 2}, callback=[Looking()]), "runs/a")
    interrupt(tiny(), "runs/deep/b", at=3)
    train(tiny(), "runs/c")
    Path("runs/c/tokenizer.json").write_text("")
    a, c, b = cli("runs", "--json")[0]["runs"]
    assert set(seen) == {"running"}
    assert [run["state"] for run in (a, b, c)] == ["finished", "stopped", "damaged"]
    assert (a["step"], a["value"]) == (6, done.summary["validation"]["loss"])
    assert "runs/deep/b  stopped   2 of 6" in cli("runs", "runs")
    assert "no folder" in cli("runs", "nowhere", status=2)


@pytest.mark.slow
def test_wandb_gets_the_spec_and_the_whole_history_of_a_resumed_run(monkeypatch, tmp_path, request):
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    request.addfinalizer(wandb.teardown)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    callback = {"type": "wandb", "offline": True}
    with pytest.raises(lmloom.Interrupted):
        train(tiny(callback=[callback, PressControlC(3)]), "run")
    history = train(tiny(callback=[callback]), "run", resume=True).history

    (log,) = Path("run/wandb/latest-run").glob("*.wandb")
    content, records = log.read_bytes()[7:], []  # Each has a checksum, a length and a type first.
    while content:
        size = int.from_bytes(content[4:6], "little")
        records.append(Record.FromString(content[7 : 7 + size]))
        content = content[7 + size :]

    def values(items):
        return {
            each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items
        }

    run = next(each.run for each in records if each.HasField("run"))
    assert (run.display_name, values(run.config.update)["encoder"]["width"]) == ("run", 16)
    rows = [values(each.history.item) for each in records if each.HasField("history")]
    sent = {row["_step"]: row["validation/loss"] for row in rows if "validation/loss" in row}
    assert sent == {row["step"]: row["validation"]["loss"] for row in history if "best" in row}
