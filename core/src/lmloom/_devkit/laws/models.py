"""The laws of any part that trains, and a small model to try it in."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import attrs
import numpy as np
import torch
from torch import Tensor

from lmloom._api.building import build
from lmloom._api.loading import load
from lmloom._api.migrations import implied_by
from lmloom._api.model import Model
from lmloom._api.run_folder import BEST, LATEST, RunFolder
from lmloom._api.training import train
from lmloom._config.layers import combine, read_layers
from lmloom._config.resolve import RawSpec
from lmloom._devkit.laws.causality import add_noise
from lmloom._devkit.laws.law import law, require, require_same
from lmloom._devkit.laws.parts import Bench
from lmloom._devkit.laws.stand_ins import CONTEXT, TEXT, Answered, stand_ins
from lmloom._devkit.laws.strays import refusing_strays
from lmloom._errors import SpecError
from lmloom._inference.windows import Window, collate
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.callback import Callback, Progress
from lmloom._interfaces.data import Example, ExampleData
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.part import Part, options_of
from lmloom._interfaces.spec import parts_of
from lmloom._runtime.devices import pick_device
from lmloom._training.checkpoints import Checkpoint
from lmloom._training.step import Step


class Crash(Callback):
    """Ends a run one step after its first checkpoint."""

    def on_step(self, progress: Progress) -> None:
        if progress.step == 3:
            raise InterruptedError


@attrs.define
class ModelBench(Bench):
    def surroundings(self) -> dict[str, Any]:
        """What this kind of part needs changed in the stand-ins."""
        return {}

    def spec(self, **tables: Any) -> dict[str, Any]:
        """Each has its own copy of the part, so that nothing can hide there between runs.

        What the part implies takes the place of a stand-in, or sets those options which that has.
        """
        needs = [part.law_spec() for _, part in parts_of(self.part)]
        implied = {k: v for k, v in self.implied().items() if k != "data"}
        base, changes = stand_ins(), [self.surroundings(), implied, *needs, tables]
        reader = RawSpec(read_layers(combine([base, *changes]))).class_at("data")
        has_examples = bool(reader and issubclass(reader, ExampleData))
        if has_examples and reader is not Answered:  # Such data implies its head.
            del base["head"]
        spec = combine([base, *changes])
        if isinstance(spec.get("data"), dict):  # Their few texts recur, and may not fit.
            cut = {"too_long": "cut"} if has_examples else {}
            spec["data"] = {"held_out_copies": "keep"} | cut | spec["data"]
        for key in self.implied().keys() & base.keys():
            if isinstance(spec[key], dict) and (cls := RawSpec(read_layers(spec)).class_at(key)):
                known = {k: v for k, v in spec[key].items() if k in ("type", *options_of(cls))}
                spec[key] = RawSpec(read_layers({key: known})).read(cls, key)
        return self.placed(copy.deepcopy(self.part), spec)

    def placed(self, part: Part, spec: dict[str, Any]) -> dict[str, Any]:
        return spec | {part.kind: part}

    def implied(self) -> Mapping[str, Any]:
        return implied_by(type(self.part))

    def refused(self, **tables: Any) -> bool:
        try:
            build(self.spec(**tables))
        except SpecError:
            return True
        except Exception:
            pass  # The laws will show it.
        return False

    def model(self, **tables: Any) -> Model:
        """In evaluation mode, with noise on every weight. Fresh zeros would hide most faults."""
        add_noise(model := build(self.spec(**tables)).eval())
        model.spec.objective.set_up(model)
        return model

    def batch(self, model: Model) -> Batch:
        """Rows of different lengths, one of them with a prompt."""
        if isinstance(data := model.spec.data, ExampleData):
            return model.batch(list(data.examples(data.train.sources()))[:5])
        ids = np.array(model.tokenizer.encode(TEXT))
        spans = [(0, CONTEXT - 1, 0), (20, 29, 0), (7, 20, 11), (30, 31, 0), (33, 35, 0)]
        return collate([Window(ids, *span) for span in spans], model.tokenizer.bos)

    def random_batch(self, model: Model, rows: int) -> Batch:
        if isinstance(model.spec.data, ExampleData):
            return self.batch(model)
        return Batch.from_ids(torch.randint(model.tokenizer.size, (rows, CONTEXT)))

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for runs, which takes their token cache too."""
        with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, LMLOOM_CACHE=name):
            yield Path(name)

    def require_plain_held_out_loss(self, model: Model) -> None:
        if isinstance(model.spec.data, ExampleData):
            return
        text, tokenizer = TEXT[: CONTEXT - 2], model.tokenizer
        ids = torch.tensor([tokenizer.bos, *tokenizer.encode(text), tokenizer.eos])
        log_probs = model.log_probs(model.advance(ids[None, :-1])[0][0])
        plain = -log_probs.gather(-1, ids[1:, None]).mean()
        if "perplexity" in (figures := model.evaluate({"text": text})):
            story = f"the held-out loss of {text!r}, beside its cross-entropy"
            require_same(story, plain, torch.tensor(figures["loss"]))

    def require_learning(self) -> None:
        with self.scratch():
            fresh = build(self.spec())
            before = fresh.spec.objective.criterion(fresh.evaluate())
            model = train(self.spec(train={"steps": 100, "eval_every": 100}), progress=False)
        after = model.spec.objective.criterion(model.summary["validation"])
        require(after < before - abs(before) / 10, f"it went from {before:.4g} to {after:.4g}")

    def require_gradients(self) -> None:
        model = self.model().train()
        for _ in range(4):  # Some weights serve few tokens.
            batch = self.random_batch(model, 8)
            for prepared in model.spec.objective.prepare(model, batch, 0.5):
                model(prepared, _prepared=True).total.backward()
        for weight in model.weights():
            gradient = weight.parameter.grad
            require(gradient is not None and gradient.any(), f"{weight.name} gets no gradient")
            assert gradient is not None
            require(gradient.isfinite().all(), f"the gradient of {weight.name} is not finite")

    def require_blindness_to_padding(
        self, story: str, result: Callable[[Model, Batch], Tensor]
    ) -> None:
        """In training, whatever ids the padding holds."""

        def padded_with(symbol: int) -> Tensor:
            model = self.model().train()
            batch = self.batch(model)
            assert batch.real is not None
            ids, targets = (each.where(batch.real, symbol) for each in (batch.ids, batch.targets))
            torch.manual_seed(0)
            return result(model, attrs.evolve(batch, ids=ids, targets=targets))

        require_same(f"{story}, with other ids in the padding", padded_with(1), padded_with(2))

    @law("tensors made without `device=`, or kept outside nn.Parameter and nn.Buffer")
    def device(self) -> None:
        """It takes a training step wherever the model is moved."""
        device = pick_device("auto")
        self._step(self.model().to(device))
        if device.type == "cpu":
            model = self.model()
            rows = attrs.evolve(self.random_batch(model, 2), real=None, scored=None).to("meta")
            model.spec.objective.set_up(model.to("meta"))
            with refusing_strays():
                for batch in model.spec.objective.prepare(model, rows, 0.5):
                    model.train()(batch)

    @law("in-place sums of tensors of two types, and fixed dtypes")
    def precision(self) -> None:
        """It takes a training step in bfloat16 autocast, and the weights stay finite."""
        self._step(self.model(train={"precision": "bfloat16"}).to(pick_device("auto")))

    def _step(self, model: Model) -> None:
        step, batch = Step(Replica(model.train())), self.batch(model)
        for prepared in model.spec.objective.prepare(model, batch.to(model.device), 0.5):
            step.update(prepared)
        for name, parameter in model.named_parameters():
            require(parameter.isfinite().all(), f"after one step, {name} is not finite")

    @law("state outside parameters, buffers and `optimizer.state`, or randomness not from torch")
    def resumes(self) -> None:
        """A run that is stopped and resumed ends bit for bit as an unbroken one, and reloads."""
        options = {"eval_every": 2}
        with self.scratch() as folder:
            unbroken = train(self.spec(train=options), folder / "unbroken", progress=False)
            with contextlib.suppress(InterruptedError):
                train(self.spec(train=options, callback=Crash()), folder / "run", progress=False)
            again = self.spec(train=options)  # Using a part may change values that it reads.
            train(again, folder / "run", resume=True, allow_code_change=True, progress=False)
            parts = [type(part) for _, part in parts_of(unbroken.spec)]
            model = load(folder / "unbroken", device="cpu", parts=parts, allow_code_change=True)
            before, after = (_scores(each, TEXT[:9]) for each in (unbroken, model))
            require_same(f"the score of {TEXT[:9]!r} after reloading", before, after)
            for file in (LATEST, BEST):
                expected, found = (
                    _weights(RunFolder(folder / run).checkpoint(file), model)
                    for run in ("unbroken", "run")
                )
                for name in expected:
                    story = f"{name} at step 4, when resumed from step 2"
                    require_same(story, expected[name], found[name], 0)


def _scores(model: Model, text: str) -> Tensor:
    if model.spec.head.judges:
        return model.label_logits([Example((text, text))])[0]
    return torch.tensor(model.score(text).log_prob)


def _weights(checkpoint: Checkpoint, model: Model) -> dict[str, Tensor]:
    checkpoint.fill(model)
    return copy.deepcopy(model.state_dict())
