import errno
import json
import os
import shutil
import tomllib
from pathlib import Path

import attrs
import pytest
import safetensors.torch
import torch

import lmloom
from releases.kinds import Sharp
from support import scrambled, sentences, tiny, train


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


def test_a_run_holds_its_spec_manifest_tokenizer_weights_and_metrics():
    train(tiny(), "run")
    files = contents("run")
    assert set(files) == {
        "spec.toml", "manifest.json", "tokenizer.json", "metrics.jsonl",
        "best.safetensors", "latest.safetensors",
    }  # fmt: skip
    spec, manifest = tomllib.loads(files["spec.toml"].decode()), json.loads(files["manifest.json"])
    assert (spec["projection"], spec["train"]["eval_every"]) == (
        {"type": "softmax", "temperature": 1},
        2,
    )
    assert {"transformer", "optimizers"} < {part["plugin"] for part in manifest["parts"]}
    assert set(manifest["data"]) == {"train", "validation"}
    last = json.loads(files["metrics.jsonl"].splitlines()[-1])
    assert (last["step"], last["tokens"]) == (6, 6 * 4 * 16)
    assert last["seconds"] > 0


@pytest.mark.parametrize("tokenizer", [{"type": "char"}, {"type": "bpe", "vocab_size": 270}])
def test_a_moved_run_works_without_its_data(encoder, tokenizer):
    Path("input.txt").write_text(sentences(100))
    model = train(tiny(encoder=encoder, tokenizer=tokenizer, data={"train": "input.txt"}), "run")
    shutil.move("run", "moved [é]")
    Path("input.txt").unlink()
    loaded = lmloom.load("moved [é]", device="cpu")
    assert loaded.score("the owl hums") == model.score("the owl hums")
    assert loaded.history == model.history
    with pytest.raises(lmloom.LmloomError, match="cannot read the validation split"):
        loaded.evaluate()


def test_changed_validation_data_is_not_passed_off_as_the_runs_own():
    Path("input.txt").write_text(sentences(100))
    model = train(tiny(data={"train": "input.txt"}))
    Path("input.txt").write_text(sentences(100, seed=1))
    with pytest.raises(lmloom.LmloomError, match="has changed since training"):
        model.evaluate()


def test_a_run_is_replaced_only_on_request():
    train(tiny(), "run")
    before = contents("run")
    with pytest.raises(lmloom.LmloomError, match=r"--resume.*--overwrite"):
        train(tiny(), "run")
    with pytest.raises(lmloom.LmloomError):
        train(tiny("", seed=1), "run", overwrite=True)
    assert contents("run") == before
    assert (
        train(tiny(train={"steps": 2}), "run", overwrite=True).history == lmloom.load("run").history
    )


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"resume": True}])
@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "spec.toml"])
def test_a_folder_of_other_files_is_never_written_to(options, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("{}")
    with pytest.raises(lmloom.LmloomError, match="is not a run"):
        train(tiny(), "mine", **options)
    assert contents("mine") == {name: b"{}"}


def test_a_missing_folder_is_called_that_where_no_plugin_opens_other_models():
    Path("registry.toml").write_text("[plugins.huggingface]\nenabled = false")
    with pytest.raises(lmloom.LmloomError, match=r"is not a run: there is no such folder$"):
        lmloom.load("nowhere")


def test_a_model_saved_by_hand_opens_and_is_not_restarted_by_resume():
    model = scrambled(tiny())
    model.save("run")
    with pytest.raises(lmloom.LmloomError, match="cannot be resumed"):
        train(tiny(), "run", resume=True)
    assert lmloom.load("run", device="cpu").score("abc") == model.score("abc")


def test_a_second_writer_is_refused():
    with (
        lmloom.locked_folder(Path("run"), ""),
        pytest.raises(lmloom.LmloomError, match="another process"),
    ):
        train(tiny(), "run")


def test_a_full_disk_leaves_the_checkpoint_whole(monkeypatch):
    train(tiny(), "run")
    before = contents("run")

    def fill_up(descriptor):
        if os.fstat(descriptor).st_size >= len(before["best.safetensors"]):
            os.ftruncate(descriptor, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(lmloom.LmloomError, match="No space left"):
        train(tiny(train={"steps": 12}), "run", resume=True)
    with pytest.raises(lmloom.LmloomError, match="No space left"):
        train(tiny(seed=1), "run", overwrite=True)
    assert all(contents("run")[name] == before[name] for name in before if "safetensors" in name)


def test_tied_embeddings_are_still_one_parameter_after_loading():
    train(tiny(model={"tie": True}), "run")
    model = lmloom.load("run", device="cpu")
    model(lmloom.Batch.from_ids(torch.tensor([[1, 2, 3]]))).mean.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert model.output_matrix is model.embedding.weight
    assert [p.shape for p in model.parameters()].count((257, 16)) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_saves_plain_names():
    model = lmloom.build(tiny())
    names = set(model.state_dict())
    model.encoder = torch.compile(model.encoder, backend="eager")
    torch.compile(model, backend="eager").save("run")
    assert set(safetensors.torch.load_file("run/best.safetensors")) == names
    assert lmloom.load("run")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.pop("head.bias"), "lacks the weight head.bias"),
        (lambda w: w.update(stray=torch.ones(1)), "has a weight stray"),
        (lambda w: w.update({"head.bias": torch.ones(3)}), "head.bias does not match"),
        (lambda w: w["head.bias"][7].add_(1e-4), "head.bias does not match its checksum"),
    ],
)
def test_a_wrong_weight_is_named(edit, message):
    lmloom.build(tiny()).save("run")
    weights = safetensors.torch.load(Path("run/best.safetensors").read_bytes())
    edit(weights)
    with safetensors.safe_open("run/best.safetensors", "pt") as stored:
        header = stored.metadata()
    safetensors.torch.save_file(weights, "run/best.safetensors", header)
    with pytest.raises(lmloom.LmloomError, match=message):
        lmloom.load("run")


@pytest.mark.parametrize("name", ["best.safetensors", "manifest.json", "tokenizer.json"])
def test_a_truncated_file_is_named(name):
    lmloom.build(tiny(tokenizer="char")).save("run")
    Path("run", name).write_bytes(contents("run")[name][:-9])
    with pytest.raises(lmloom.LmloomError, match=f"{name} is damaged"):
        lmloom.load("run")


def test_a_newer_format_is_refused():
    lmloom.build(tiny()).save("run")
    Path("run/manifest.json").write_text('{"format": 99, "lmloom": "9"}')
    with pytest.raises(lmloom.LmloomError, match=r"format 99.*Upgrade"):
        lmloom.load("run")


def test_an_unregistered_part_is_saved_and_taken_back_on_request():
    model = train(tiny(projection=Sharp(power=2)), "run")
    with pytest.raises(lmloom.LmloomError, match=r"parts=\[Sharp\]"):
        lmloom.load("run")
    assert lmloom.load("run", device="cpu", parts=[Sharp]).score("a") == model.score("a")
    longer = tiny(projection=Sharp(power=2), train={"steps": 8})
    assert train(longer, "run", resume=True).summary["steps"] == 8


class ByHand(Sharp):
    def __init__(self, exponent):
        super().__init__(power=exponent)


@attrs.frozen
class Capped(Sharp):
    cap: float | None = 1.0


@pytest.mark.parametrize(("part", "message"), [(Capped(cap=None), "no None"), (ByHand(2), "attrs")])
def test_a_part_that_would_reload_as_another_is_not_saved(part, message):
    with pytest.raises(lmloom.LmloomError, match=message):
        train(tiny(projection=part), "run")
    assert not Path("run").exists()


def test_a_run_opens_without_the_parts_that_only_trained_it():
    class Halved(lmloom.Schedule):
        def factor(self, step, steps, losses):
            return 0.5

    model = train(tiny(schedule=Halved(), callback=[lmloom.Callback()]), "run")
    assert lmloom.load("run", device="cpu").score("a") == model.score("a")


def test_overwriting_spares_the_old_run_until_the_new_has_a_checkpoint():
    class Faulty(lmloom.Callback):
        def on_step(self, progress):
            raise RuntimeError

    train(tiny(), "run")
    before = contents("run")
    with pytest.raises(RuntimeError):
        train(tiny(seed=1, callback=[Faulty()]), "run", overwrite=True)
    assert contents("run") == before


def test_a_run_inside_its_data_folder_is_not_data():
    Path("input.txt").write_text(sentences(100))
    model = train(tiny(data={"train": "."}), "run")
    assert train({}, "run", resume=True).evaluate() == model.summary["validation"]
