"""The loop: validation, early stopping, checkpoints, resuming and callbacks."""

import gc
import json
import math
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import pytest
import torch

import lmloom
from support import (
    DROPOUT,
    ENCODERS,
    PressControlC,
    assert_same_checkpoints,
    assert_same_weights,
    python,
    sentences,
    tiny,
    train,
)

MLE = lmloom.get("objective", "mle")


def validations(model):
    return [row for row in model.history if "validation" in row]


UNLIKE = {"text": "a text that is quite unlike the others"}


def overfitting(**options):
    return tiny(data={"validation": UNLIKE}, train={"steps": 200, "eval_every": 5, **options})


def test_early_stopping_returns_the_best_and_keeps_the_latest():
    model = train(overfitting(patience=3), "run")
    losses = [row["validation"]["loss"] for row in validations(model)]
    assert model.summary["steps"] == 5 * (losses.index(min(losses)) + 1 + 3) < 200
    assert model.evaluate()["loss"] == model.summary["validation"]["loss"] == min(losses)
    for checkpoint, loss in [("best", min(losses)), ("latest", losses[-1])]:
        assert (
            lmloom.load("run", device="cpu", checkpoint=checkpoint).evaluate(UNLIKE)["loss"] == loss
        )


def test_without_a_folder_the_best_is_returned_and_nothing_is_written():
    model = train(overfitting(patience=3))
    assert model.evaluate()["loss"] == min(row["validation"]["loss"] for row in validations(model))
    assert not list(Path().iterdir())


def test_without_validation_data_the_last_weights_are_the_best():
    model = train(tiny(data={"validation": 0}), "run")
    latest = lmloom.load("run", device="cpu", checkpoint="latest")
    torch.testing.assert_close(latest.state_dict(), model.state_dict())
    assert model.summary["validation"] is None
    with pytest.raises(lmloom.LmloomError, match="patience needs validation"):
        train(tiny(data={"validation": 0}, train={"patience": 2}))


def test_test_data_touches_nothing():
    one, other = (
        train(tiny(tokenizer={"type": "char"}, data={"test": {"text": text}}))
        for text in ("the dog", "the owl hoots")
    )
    assert_same_weights(one, other)
    assert other.evaluate(split="test")["bytes"] == 13


def timeless(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


RESUMABLE = {
    "windows": {"optimizer": "muon"},
    "lanes": {"encoder": ENCODERS["lstm"], "optimizer": "adamw"},
    "examples": {"data": {"documents": "line", "stream": False}, "train": {"accumulate": 2}},
}


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_equals_the_unbroken_one():
    """Step 8 ends the first epoch, 11 is inside the second, and 12 is due for validation."""
    jobs = []
    for name, tables in RESUMABLE.items():
        spec = tiny(
            "the dog barks a\n" * 31 + "the cat purrs a" if name != "examples" else sentences(64),
            regularizer=DROPOUT,
            **tables,
        )
        spec["data"]["validation"] = {"text": sentences(5)}
        spec["train"] |= {"steps": 20, "eval_every": 6}
        train(spec, name)
        for step in (8, 11, 12):
            with pytest.raises(KeyboardInterrupt, match=f"Stopped at step {step} of 20"):
                train(spec | {"callback": [PressControlC(step)]}, f"{name}-{step}")
            jobs.append((spec, f"{name}-{step}"))
    python("-c", f"import lmloom\nfor job in {jobs}: lmloom.train(*job, resume=True)")
    for _, out in jobs:
        unbroken = out.partition("-")[0]
        assert_same_checkpoints(Path(out), Path(unbroken))
        assert timeless(out) == timeless(unbroken)


@attrs.frozen
class Crash(lmloom.Callback):
    at: int

    def on_step(self, progress):
        if progress.step == self.at:
            raise RuntimeError("the machine went down")


def test_a_crash_between_checkpoints_is_made_good():
    spec = tiny(regularizer=DROPOUT, train={"steps": 14, "eval_every": 4, "save_every": 7})
    train(spec, "unbroken")
    with pytest.raises(RuntimeError):
        train(spec | {"callback": [Crash(11)]}, "broken")
    with Path("broken/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 2')
    train(spec, "broken", resume=True)
    assert_same_checkpoints("broken", "unbroken")
    assert timeless("broken") == timeless("unbroken")


def test_a_crash_between_the_two_weight_files_is_made_good(monkeypatch):
    spec = tiny(train={"eval_every": 6})
    train(spec, "unbroken")
    replace = os.replace

    def crash_at_the_best(draft, target):
        if Path(target).name == "best.safetensors":
            raise RuntimeError
        replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", crash_at_the_best)
        with pytest.raises(RuntimeError):
            train(spec, "broken")
    assert Path("broken/latest.safetensors").exists()
    train(spec, "broken", resume=True)
    assert_same_checkpoints("broken", "unbroken")


def test_the_callers_signal_handlers_come_back():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    train(tiny())
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


def test_resume_starts_a_missing_run_leaves_a_finished_one_and_extends_on_request():
    first = train(tiny(), "run", resume=True)
    assert train(tiny(), "run", resume=True).history == first.history
    assert train(tiny(train={"steps": 9}), "run", resume=True).summary["steps"] == 9
    with pytest.raises(lmloom.LmloomError, match="at step 9, past the 6"):
        train(tiny(), "run", resume=True)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tiny(encoder={"width": 32}), "encoder.width was 16 and is now 32"),
        (tiny(sentences(200, seed=1)), "the train data is not the same"),
        (tiny(data={"validation": 0.2}), "the validation data is not the same"),
    ],
)
def test_resuming_something_else_says_what_changed(spec, message):
    train(tiny(), "run")
    with pytest.raises(lmloom.LmloomError, match=message):
        train(spec, "run", resume=True)


@attrs.frozen
class Poisoned(MLE):
    """From `after` of the way on, the loss is NaN or, more quietly, only its gradient."""

    after: float
    gradient_only: bool

    def prepare(self, model, batch, done):
        yield attrs.evolve(
            batch, extras={"late": torch.full((len(batch.ids),), done >= self.after)}
        )

    def loss(self, model, batch):
        total, terms = super().loss(model, batch)
        if batch.extras["late"].any():
            total = total + ((total - total).sqrt() if self.gradient_only else math.nan)
        return lmloom.Loss(total, terms)


@pytest.mark.parametrize(("after", "gradient_only"), [(0.6, False), (0.7, True)])
def test_nan_stops_the_run_and_spares_its_checkpoint(after, gradient_only):
    spec = tiny(objective=Poisoned(after, gradient_only), train={"steps": 20, "eval_every": 5})
    with pytest.raises(lmloom.LmloomError, match=r"diverged: by step 15 .*is in run.*optimizer.lr"):
        train(spec, "run")
    for checkpoint in ("best", "latest"):
        model = lmloom.load("run", parts=[Poisoned], checkpoint=checkpoint)
        assert math.isfinite(model.evaluate({"text": "the dog"})["loss"])


def test_callbacks_hear_each_event_in_order():
    heard = []

    class Listener(lmloom.Callback):
        pass

    for event in ("start", "step", "evaluate", "save", "end"):
        setattr(
            Listener, f"on_{event}", lambda _, p, event=event: heard.append(f"{event} {p.step}")
        )
    train(tiny(callback=[Listener()], train={"steps": 2, "eval_every": 1}))
    each_step = [f"{event} {step}" for step in (1, 2) for event in ("step", "evaluate", "save")]
    assert heard == ["start 0", *each_step, "end 2"]


def test_a_hook_on_the_model_sees_the_loss_of_each_step():
    losses = []

    class Hooking(lmloom.Callback):
        def on_start(self, progress):
            progress.model.register_forward_hook(lambda _, batch, loss: losses.append(loss.mean))

    model = train(tiny(callback=[Hooking()], train={"steps": 3}))
    assert len(losses) == 3
    assert losses[0].item() == pytest.approx(model.history[0]["loss"])


def test_an_interrupted_run_without_a_folder_hands_over_its_model():
    with pytest.raises(lmloom.Interrupted) as stop:
        train(tiny(callback=PressControlC(3)))
    assert stop.value.model.evaluate()["perplexity"] < 257


def test_an_extended_run_validates_at_the_pace_of_its_new_length():
    train(tiny(), "run")
    assert train(tiny(train={"steps": 50}), "run", resume=True).spec.train.eval_every == 10


def test_a_run_that_keeps_its_length_keeps_its_pace():
    with pytest.raises(lmloom.Interrupted):
        train(tiny(train={"eval_every": 3}, callback=[PressControlC(1)]), "run")
    assert train({"data": tiny()["data"]}, "run", resume=True).spec.train.eval_every == 3


def test_the_advice_on_memory_can_be_taken_on_resuming():
    class Greedy(lmloom.Callback):
        def on_step(self, progress):
            if progress.step == 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")

    spec = tiny(optimizer="sgd", train={"batch_size": 9, "accumulate": 2})
    with pytest.raises(lmloom.LmloomError, match=r"train\.batch_size=3 --set train\.accumulate=6"):
        train(spec | {"callback": [Greedy()]}, "run")
    with pytest.raises(lmloom.LmloomError, match="batch_size was 9"):
        train(spec, "run", resume=True, overrides={"train.batch_size": 3})
    model = train(
        spec, "run", resume=True, overrides={"train.batch_size": 3, "train.accumulate": 6}
    )
    torch.testing.assert_close(model.state_dict(), train(spec).state_dict())


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_training_ignores_the_mode_that_torch_was_left_in(mode):
    expected = train(tiny())
    with mode():
        found = train(tiny())
    assert_same_weights(found, expected)
    assert found.summary == expected.summary


def test_threads_with_one_seed_get_the_same_weights():
    spec, over = tiny(regularizer=DROPOUT, train={"steps": 12}), threading.Event()
    alone = train(spec, "run").state_dict()

    def meddle():
        while not over.wait(0.01):
            lmloom.load("run"), lmloom.build(spec | {"seed": 5})

    with ThreadPoolExecutor(3) as pool:
        meddling = pool.submit(meddle)
        try:
            models = list(pool.map(train, [spec] * 2))
        finally:
            over.set()
        meddling.result()
    for model in models:
        torch.testing.assert_close(model.state_dict(), alone, rtol=0, atol=0)


def test_tokens_count_what_the_objective_prepared():
    class Twice(lmloom.get("objective", "mle")):
        def prepare(self, model, batch, done):
            return [batch, attrs.evolve(batch, scored=batch.real_mask.cumsum(1) <= 3)]

    assert train(tiny(objective=Twice())).history[-1]["tokens"] == 6 * 4 * (16 + 3)


@pytest.mark.parametrize("out", [None, "run"])
def test_a_trained_model_is_freed_as_soon_as_it_is_dropped(out):
    """A series of runs would otherwise fill a GPU, on which no collection is ever set off."""
    gc.disable()
    try:
        weight = weakref.ref(next(train(tiny(), out).encoder.parameters()))
        assert weight() is None
    finally:
        gc.enable()
