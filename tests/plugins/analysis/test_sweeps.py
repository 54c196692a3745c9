import json
import re
from pathlib import Path

import attrs
import pytest

import lmloom
from lmloom_analysis import compare, sweep
from support import TAYLOR, PressControlC, assert_same_checkpoints, project, sentences, tiny, train

RATES = {"optimizer.lr": [0.01, 0.02]}


def states(spec, **options):
    return [run["state"] for run in sweep(spec, "grid", progress=False, **options)]


def test_each_run_is_the_one_that_train_gives():
    runs = sweep(tiny(seed=5), "grid", vary=RATES, seeds=2, progress=False)
    assert [(run["settings"]["optimizer.lr"], run["seed"]) for run in runs] == [
        (0.01, 5), (0.02, 5), (0.01, 6), (0.02, 6),
    ]  # fmt: skip
    train(tiny(seed=6, optimizer={"lr": 0.01}), "alone")
    assert_same_checkpoints(Path("alone"), Path(runs[2]["folder"]))


def test_arms_with_one_seed_see_the_same_batches():
    seen = {}

    class Watching(lmloom.get("objective", "mle")):
        def prepare(self, model, batch, done):
            seen.setdefault((model.spec.seed, model.spec.encoder.width), []).append(
                batch.ids.tolist()
            )
            return [batch]

    states(tiny(objective=Watching()), vary={"encoder.width": [8, 16]}, seeds=2)
    assert seen[0, 8] == seen[0, 16] != seen[1, 8] == seen[1, 16]


def test_ten_runs_fit_and_tokenise_once():
    calls = []

    @attrs.frozen
    class Counting(lmloom.get("tokenizer", "char")):
        def fit(self, sample):
            calls.append("fit")
            return super().fit(sample)

        def tokenize_many(self, texts):
            calls.append("tokenise")
            return super().tokenize_many(texts)

    spec = tiny(sentences(50, seed=77), tokenizer=Counting(), train={"steps": 1})
    assert states(spec, vary=RATES, seeds=5) == ["trained"] * 10
    assert calls == ["fit", "tokenise", "tokenise"]  # the training and the validation split


def test_a_run_is_kept_unless_its_spec_data_or_plugin_has_changed():
    project()
    Path("input.txt").write_text(sentences(50))
    spec, kinds = tiny(data={"train": "input.txt"}), {"projection.type": ["softmax", "series"]}
    assert states(spec, vary=kinds) == ["trained", "trained"]
    assert states(spec, vary=kinds, seeds=2) == ["kept", "kept", "trained", "trained"]
    project(code=TAYLOR + "# edited")
    with pytest.raises(lmloom.LmloomError, match=r"replace 1 of the runs.*series.*--overwrite"):
        states(spec, vary=kinds)
    assert states(spec, vary=kinds, overwrite=True) == ["kept", "trained"]
    shorter = {"vary": kinds, "overrides": {"train.steps": 3}, "overwrite": True}
    assert states(spec, **shorter) == ["trained", "trained"]
    Path("input.txt").write_text(sentences(51))
    assert states(spec, **shorter) == ["trained", "trained"]
    Path("grid/projection.type=softmax,seed=0/best.safetensors").write_bytes(b"")
    assert states(spec, **shorter) == ["trained", "kept"]


def test_a_forgotten_setting_costs_no_run(cli):
    grid = ["sweep", "model.toml", "--vary=optimizer.lr=0.01,0.02", "--out=grid"]
    cli(*grid, "--set=train.steps=2")
    files = {path: path.read_bytes() for path in Path("grid").rglob("*.*") if path.is_file()}
    assert "train.steps was 2 and is now 6" in cli(*grid, status=2)
    assert {path: path.read_bytes() for path in files} == files
    (data,) = cli(*grid, "--overwrite", "--json")
    assert [lmloom.read_run(run["folder"])["history"][-1]["step"] for run in data["runs"]] == [6, 6]


@pytest.mark.slow
def test_budgets_that_vary_win_over_the_steps_of_the_spec():
    budgets = {"train.budget": ["128 tokens", "192 tokens"]}
    runs = sweep(tiny(), "grid", vary=budgets, progress=False)
    assert [lmloom.read_run(run["folder"])["history"][-1]["step"] for run in runs] == [2, 3]
    assert states(tiny(), vary=budgets) == ["kept", "kept"]


def test_an_interrupted_sweep_resumes_and_shows_no_stale_run():
    states(tiny(train={"steps": 2}), vary=RATES)
    with pytest.raises(lmloom.Interrupted):
        states(tiny(callback=[PressControlC(3)]), vary=RATES, overwrite=True)
    reasons = [each["reason"] for each in compare("grid")["left_out"]]
    assert reasons == ["it is at step 2", "it is from before the sweep was changed"]
    states(tiny(), vary=RATES, overwrite=True)
    train(tiny(optimizer={"lr": 0.01}), "alone")
    assert_same_checkpoints("alone", "grid/optimizer.lr=0.01,seed=0")


def test_it_goes_on_past_a_run_that_fails(cli):
    grid = ["--set=optimizer=sgd", "--set=train.clip=0", "--vary=optimizer.lr=1e30,0.1"]
    output = cli("sweep", "model.toml", *grid, "--out=grid", status=1)
    assert "Left out as failed: grid/optimizer.lr=1e+30,seed=0: training diverged" in output
    assert len(compare("grid")["arms"]) == 1


def test_whole_tables_switch_a_regularizer_on_and_off(cli):
    values = '[], [{type = "dropout", rate = 0.3}],[{type="entropy"}, {type="weight-decay"}]'
    (data,) = cli("sweep", "model.toml", f"--vary=regularizer={values}", "--out=grid", "--json")
    specs = [lmloom.read_run(run["folder"])["spec"] for run in data["runs"]]
    assert [len(spec["regularizer"]) for spec in specs] == [0, 1, 2]
    assert {arm["name"] for arm in data["arms"]} == {
        "none", "dropout(rate=0.3)", "entropy + weight-decay",
    }  # fmt: skip
    assert set(data["arms"][0]["settings"]) == {"regularizer"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary=encoder.type=lstm,lsmt"], 'with encoder.type=lsmt.*Did you mean "lstm"'),
        (["--vary=optimizer.lr=1,2", "--seeds=501"], "1,002 runs.*--max-runs 1002"),
        (["--vary=optimizer.lr"], "takes key=a,b"),
        (["--vary=regularizer=[],[{type=dropout}]"], "is not TOML"),
        (["--seeds=0"], "at least 1 seed"),
        (["--out=."], "is not a sweep"),
    ],
)
def test_a_bad_grid_is_refused_before_any_run(cli, flags, message):
    assert re.search(message, cli("sweep", "model.toml", "--out=grid", *flags, status=2))
    assert not Path("grid").exists()


def test_values_that_no_file_system_could_tell_apart_get_their_own_folders():
    names = ["a/b.txt", "a b.txt", "A b.txt"]
    Path("a").mkdir()
    for seed, name in enumerate(names):
        Path(name).write_text(sentences(30, seed))
    states(tiny(train={"steps": 1}), vary={"data.train": names})
    folders = [run["folder"] for run in json.loads(Path("grid/sweep.json").read_text())["runs"]]
    assert len({folder.lower() for folder in folders}) == 3
    assert all(Path("grid", folder).parent == Path("grid") for folder in folders)


def test_tensorboard_gets_the_history_once_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(lmloom.Interrupted):
        train(tiny(callback=[{"type": "tensorboard"}, PressControlC(3)]), "run")
    history = train(tiny(callback=[{"type": "tensorboard"}]), "run", resume=True).history
    events = EventAccumulator("run/tensorboard").Reload().Scalars("validation/loss")
    expected = {row["step"]: row["validation"]["loss"] for row in history if "best" in row}
    assert [event.step for event in events] == [2, 4, 6]
    assert {event.step: event.value for event in events} == pytest.approx(expected)


def test_the_order_of_the_keys_and_the_way_of_computing_change_no_run():
    sizes = {"encoder.width": [8]}
    states(tiny(), vary=RATES | sizes)
    frugal = {"train.recompute": True, "train.batch_size": 2, "train.accumulate": 2}
    assert states(tiny(), vary=sizes | RATES, overrides=frugal) == ["kept", "kept"]


def test_what_a_sweep_cannot_read_it_does_not_destroy():
    states(tiny())
    Path("grid/seed=0/metrics.jsonl").write_text("")
    assert states(tiny()) == ["trained"]
    assert len([*Path("grid").glob("*/best.safetensors")]) == 2
    Path("grid/sweep.json").write_text('{"format": 2}')
    with pytest.raises(lmloom.LmloomError, match="Upgrade"):
        states(tiny())
