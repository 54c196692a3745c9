"""A model as its user sees it: text in, figures and text out."""

import abc
import copy
import functools
import html
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload

import attrs
import torch
from torch import Tensor

from lmloom._api.run_folder import BEST, RunFolder, RunMetadata
from lmloom._api.stored_run import Training, earlier_trainings
from lmloom._config.resolve import adjusted
from lmloom._config.serialize import as_table
from lmloom._data.default_parts import NO_CORPUS, chat_template, corpora, open_corpus
from lmloom._errors import LmloomError
from lmloom._inference.decoding import Frontier, refuse_unless_generative
from lmloom._inference.engine import generate, stream
from lmloom._inference.evaluation import Evaluation, annotate, asks_objective, count_targets
from lmloom._inference.request import Generation
from lmloom._inference.scoring import Score, encodings, score
from lmloom._inference.windows import refuse_if_labelled, sliding_windows
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.conversation import Conversation
from lmloom._interfaces.corpus import Ids, Split
from lmloom._interfaces.data import Data, Example
from lmloom._interfaces.head import Input
from lmloom._interfaces.part import Part
from lmloom._interfaces.source import Files, Source
from lmloom._interfaces.spec import Spec
from lmloom._model.network import LanguageModel, inference
from lmloom._model.weights import merged_weights
from lmloom._registry.discovery import catalog
from lmloom._runtime.console import Console
from lmloom._training.checkpoints import Contents

PathLike = str | os.PathLike[str]
Texts = list[str] | tuple[str, ...] | Iterator[str]
_LENGTHS = ("data.max_length", "data.too_long")
_SHOWN = ("tokenizer", "encoder", "projection", "objective", "adapter", "regularizer", "optimizer")
_SIZES = ("width", "layers", "heads", "rank", "rate", "lr")


class Model(LanguageModel):
    """A language model: an `nn.Module` that maps a `Batch` to its `Loss`, and knows its text.

    `history` has the rows of the run's metrics.jsonl.
    """

    history: list[dict[str, Any]]

    def __init__(self, spec: Spec, fingerprints: Mapping[str, str]) -> None:
        super().__init__(spec)
        self.history = []
        self._fingerprints = dict(fingerprints)

    @property
    def summary(self) -> dict[str, Any]:
        """What the run spent, its `parameters` and how many are `trainable`, and its best figures.

        `active_parameters` are those that a token uses, which leaves out idle experts. `flops` is
        None if they could not be counted. They can be compared only within a `flops_version`.
        """
        last = self.history[-1] if self.history else {"step": 0, "tokens": 0, "flops": 0}
        best = [row for row in self.history if row.get("best")]
        return {
            "steps": last["step"],
            "tokens": last["tokens"],
            "flops": last.get("flops"),
            "flops_version": self.flops_version,
            "parameters": sum(parameter.numel() for parameter in self.parameters()),
            "active_parameters": self._active(self.parameters()),
            "trainable": sum(weight.parameter.numel() for weight in self.weights()),
            "validation": best[-1]["validation"] if best else None,
        }

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align: right">{html.escape(name)}</th>'
            f'<td style="text-align: left">{html.escape(text)}</td></tr>'
            for name, text in _card(self.spec, self.summary)
        )
        return f"<table><caption>lmloom model</caption>{rows}</table>"

    def evaluate(
        self,
        files: PathLike | Sequence[PathLike] | Mapping[str, Any] | None = None,
        *,
        split: Literal["validation", "test"] = "validation",
        stride: int | None = None,
        context: int | None = None,
        pseudo_perplexity: bool = False,
        overrides: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> dict[str, Any]:
        """Figures on `files`, read as the run read its data, or else on one of the run's splits.

        `files` is anything that `data.train` can be, `{"text": "..."}` included. Windows of
        `context` tokens begin every `stride`, and by default do not overlap. A masked
        model's `pseudo_perplexity` takes a pass for each token. Files that an `Evaluator`
        recognises, such as minimal pairs, get its figures instead. `overrides` may change the
        tables `data` and `task`: `{"data.text": "sentence"}`. `trained_on` is the share of the
        text that the run, or one that it began from, was trained on, and is left out if that is 0.
        """
        model, overrides = self._with_lengths(overrides or {})
        named = None if files is None else Files.parse(files)
        sources = named.sources() if named else []
        reader, task = adjusted(model.spec, overrides)
        if not named and any(key.startswith("data") for key in overrides):
            raise LmloomError(
                "a split is read as it was in training. Name a file to read otherwise."
            )
        if named and split != "validation":
            raise LmloomError("give files or a split, not both")
        evaluator = _evaluator_for(sources) if sources else None
        is_text = not evaluator and not (reader and reader.has_examples)
        if not is_text and (stride or context or pseudo_perplexity):
            raise LmloomError("this is not plain text, and takes no options for windows")
        if evaluator and overrides:
            raise LmloomError(f"{named} has a format of its own, and takes no settings")
        if evaluator:
            return evaluator.evaluate(model, sources)
        if is_text:
            refuse_if_labelled(model)

        windows, console = sliding_windows(model, stride, context), Console(progress)
        held_out = _split_of(named, reader, console) if named else model._own_split(split, console)
        spec = attrs.evolve(model.spec, data=reader) if is_text else model.spec
        tokenised = held_out.tokenised(spec)
        for source in tokenised.values() if asks_objective(model) else ():
            annotate(model, source)
        with console.bar("evaluating", count_targets(tokenised)) as on_progress:
            evaluation = Evaluation(model, windows, on_progress)
            figures = evaluation.figures(tokenised, task, pseudo=pseudo_perplexity)
        trainings = [training for _, training in earlier_trainings(model.spec)]
        if model.history and model.spec.data and "train" in model._fingerprints:
            trainings.append(Training(model.spec.data, model._fingerprints))
        share = max((training.share_of(held_out) for training in trainings), default=0)
        return figures | {"trained_on": share} if share else figures

    def evaluate_blocks(self, count: int) -> list[dict[str, Any]]:
        """The figures of each of `count` equal blocks of the validation data.

        Their spread shows how much a figure owes to the choice of that data. Each starts afresh, so
        blocks of under a few hundred tokens score worse than the whole. The list is empty if there
        is too little to divide.
        """
        if not isinstance(count, numbers.Integral) or count < 1:
            raise LmloomError(f"the count of blocks must be a whole number from 1, got {count!r}")
        sources = self._own_split("validation", Console(False)).tokenised(self.spec)
        figures = []
        for blocks in zip(*(source.blocks(count) for source in sources.values()), strict=False):
            for block in blocks if asks_objective(self) else ():
                annotate(self, block)
            named = dict(zip(sources, blocks, strict=True))
            figures.append(Evaluation(self).figures(named, self.spec.task))
        return figures

    def _with_lengths(self, overrides: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The same weights under any overrides of an example's length, and the other overrides."""
        own = {key: overrides[key] for key in _LENGTHS if key in overrides}
        if not own:
            return self, dict(overrides)
        model = copy.copy(self)
        model.spec = attrs.evolve(self.spec, data=self.reader(own))
        return model, {key: value for key, value in overrides.items() if key not in own}

    def reader(self, overrides: Mapping[str, Any] | None = None) -> Data | None:
        """What `evaluate` reads files with. It is None if no reader is installed."""
        return adjusted(self.spec, overrides or {})[0]

    def passages(self, files: PathLike | Sequence[PathLike] | None = None) -> Iterator[str]:
        """The documents of `files`, or of the validation split. A long one comes in chunks."""
        return self._held_out(files).passages(self.tokenizer)

    def examples(self, files: PathLike | Sequence[PathLike] | None = None) -> Iterator[Example]:
        """The examples of `files`, or of the validation split, if the model learns from any."""
        reader = self.reader()
        if not (reader and reader.has_examples):
            raise LmloomError("this model reads plain text, which `passages` gives")
        return iter(self._held_out(files).examples())

    def split_ids(
        self, split: Literal["train", "validation", "test"], *, progress: bool = False
    ) -> Mapping[str, Ids]:
        """The ids of one split of the run's plain text, with an EOS after each document.

        There is an entry for each source of a mixture, or else the one entry "". Those of "train"
        are what the run could train on, with nothing that is held out.
        """
        if not (self.spec.data and self._fingerprints):
            raise LmloomError("this model was not trained here, so its text is not known")
        if self.spec.data.has_examples:
            raise LmloomError("this model learned from examples, and not from plain text")
        if split not in self._fingerprints:
            raise LmloomError(f"this model has no {split} split: see data.{split} in its spec")
        corpus = open_corpus(self.spec.data, Console(progress))
        try:
            found = corpus.fingerprints()
        except LmloomError as error:
            raise LmloomError(f"cannot read the run's data: {error}") from None
        if found.get(split) != self._fingerprints[split]:
            raise LmloomError(f"the {split} split has changed since training")
        return corpus.split_ids(split, self.spec)

    def _held_out(self, files: object) -> Split:
        if files is None:
            return self._own_split("validation", Console(False))
        return _split_of(Files.parse(files), self.reader(), Console(False))

    def _own_split(self, name: str, console: Console) -> Split:
        if not self.spec.data or name not in self._fingerprints:
            raise LmloomError(f"this model has no {name} split. Name a file to evaluate on.")
        corpus = open_corpus(self.spec.data, console, training=False)
        try:
            split = corpus.split(name)
        except LmloomError as error:
            raise LmloomError(
                f"cannot read the {name} split: {error}. Name a file instead."
            ) from None
        if split is None or split.fingerprint != self._fingerprints[name]:
            raise LmloomError(f"the {name} data has changed since training. Name a file instead.")
        return split

    @overload
    def predict(self, text: Input, **options: Any) -> dict[str, Any]: ...
    @overload
    def predict(self, text: list[Input] | Iterator[Input], **options: Any) -> list[Any]: ...
    def predict(self, text: Input | list[Input] | Iterator[Input], **options: Any) -> Any:
        """The task's answer for a text, for a pair in a tuple, or for each in a list.

        `options` change those of the task, or the data's `max_length` and `too_long`.
        """
        if self.spec.data and self.spec.data.too_long == "truncate":  # It is for training data.
            options.setdefault("too_long", "refuse")
        tables = {key: "data" if f"data.{key}" in _LENGTHS else "task" for key in options}
        model, changes = self._with_lengths({f"{tables[k]}.{k}": v for k, v in options.items()})
        _, task = adjusted(self.spec, changes)
        if task is None:
            raise LmloomError("this model has no task. Use `generate`, `score` or `fill`.")
        many = isinstance(text, Iterable) and not isinstance(text, str | tuple)
        inputs: list[Any] = [*text] if many else [text]
        inputs = [item if isinstance(item, str) else Example(item).texts for item in inputs]
        answers = task.predict(model, inputs)
        return answers if many else answers[0]

    def label_logits(
        self, examples: Sequence[Example], *, too_long: str | None = None
    ) -> list[Tensor]:
        """[targets, labels] for each example, on the CPU: one row, or a row for each word.

        A reward model takes a prompt and an answer as a pair of texts, and has one column.
        `too_long` stands in for the run's `data.too_long`, but no example is ever dropped.
        """
        if not self.spec.head.judges:
            raise LmloomError("this model has no labels")
        dataset = corpora().inputs(self.spec, examples, too_long)
        logits, _, counts = Evaluation(self).by_example(
            dataset, lambda batch: self.logits(batch.pick(self.encode(batch)))
        )
        return list(logits.view(-1, self.head.size).split(counts))

    def answer_log_probs(self, examples: Sequence[Example]) -> list[Tensor]:
        """For each example, the log-probabilities of its answers' tokens, on the CPU."""
        dataset = corpora().dataset(self.spec, examples, may_drop=False)
        refuse_if_labelled(self)
        function = functools.partial(self.spec.objective.token_log_probs, self)
        log_probs, _, counts = Evaluation(self).by_example(dataset, function)
        return list(log_probs.split(counts))

    def batch(self, examples: Sequence[Example]) -> Batch:
        """Some examples as training would have them, for a loop of your own."""
        dataset = corpora().dataset(self.spec, examples)
        if not dataset:
            raise LmloomError("a batch needs an example")
        unlabelled = any(example.texts and not example.targets for example in examples)
        if unlabelled and self.spec.head.takes != "tokens" and not self.spec.objective.has_teacher:
            raise LmloomError("every example needs its targets, as the objective has no teacher")
        annotate(self, dataset)
        batch: Batch = dataset.batch(range(len(dataset)))
        return batch.to(self.device)

    @overload
    def score(
        self,
        text: str,
        *,
        given: str = "",
        bos: bool = True,
        eos: bool = True,
        special_tokens: bool = False,
    ) -> Score: ...
    @overload
    def score(
        self,
        text: Texts,
        *,
        given: str = "",
        bos: bool = True,
        eos: bool = True,
        special_tokens: bool = False,
    ) -> list[Score]: ...
    def score(
        self,
        text: str | Texts,
        *,
        given: str = "",
        bos: bool = True,
        eos: bool = True,
        special_tokens: bool = False,
    ) -> Score | list[Score]:
        """The log-probability of a text, or of each of several, after BOS and the context `given`.

        It is that of the tokenizer's own way to cut the text, and without `eos` that of a prefix.
        Without `bos` or a context, the first token has nothing to follow, and is not scored.
        A masked model sees the EOS, and scores the text's own tokens alone.
        With `special_tokens`, text that spells a special token is read as that token.
        """
        texts = [text] if isinstance(text, str) else list(text)
        scores = score(self, texts, given=given, bos=bos, eos=eos, special_tokens=special_tokens)
        return scores[0] if isinstance(text, str) else scores

    @overload
    def encodings(self, text: str, *, last: bool = False) -> Tensor: ...
    @overload
    def encodings(self, text: Texts, *, last: bool = False) -> list[Tensor]: ...
    def encodings(self, text: str | Texts, *, last: bool = False) -> Tensor | list[Tensor]:
        """The encoder's vectors for a text, or for each of several, on the CPU.

        They are [1 + tokens, width], from BOS on, with one more for EOS if a model reads one.
        With `last` there is the last alone, [width].
        """
        found = encodings(self, [text] if isinstance(text, str) else list(text), last=last)
        return found[0] if isinstance(text, str) else found

    def next_log_probs(self, context: str | Texts = "") -> Tensor:
        """The next symbol's distribution, on the CPU: [vocabulary], or a row for each context."""
        refuse_unless_generative(self)
        hidden = self.encodings(context, last=True)
        with inference(self):
            rows = hidden if isinstance(hidden, Tensor) else torch.stack(hidden)
            log_probs = self.log_probs(rows.to(self.device)).cpu()
        return log_probs[0] if isinstance(context, str) else log_probs

    @overload
    def generate(self, prompt: str = "", **options: Any) -> Generation: ...
    @overload
    def generate(self, prompt: Texts, **options: Any) -> list[Generation]: ...
    def generate(self, prompt: str | Texts = "", **options: Any) -> Generation | list[Generation]:
        """Continue a prompt, or each of several, until EOS, a `stop` string or `max_tokens` (200).

        With a `seed`, a prompt gets the same text each time and in any batch.
        `decoder` is a name or a part, and the other options are its own: by default `temperature`,
        where 0 is greedy, `top_k`, `top_p` and `min_p`. Under any decoder, `processors` change the
        distribution, as does `repetition_penalty`. `json_schema` or `regex` allows only what fits.
        With `bos=False` no BOS comes before the prompt, and `special_tokens` is as for `score`.
        `stop` may have ids too. A hub model brings its own `repetition_penalty`, unless you give
        another or `model_defaults=False`. A `reply` does not start with a space that joins it on.
        A `draft` only changes the speed. It is a drafter, such as "lookup", or a smaller model.
        """
        texts = generate(self, [prompt] if isinstance(prompt, str) else [*prompt], **options)
        return texts[0] if isinstance(prompt, str) else texts

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generation:
        """The assistant's next message, after some such as {"role": "user", "content": "Hello"}.

        If the last is the assistant's own, it gives the rest of that. The chat template gets the
        `tools` and the `variables`, and the `options` are those of `generate`.
        """
        template, stop = chat_template(self.spec), options.pop("stop", ())
        stop = [*([stop] if isinstance(stop, str) else stop), template.ending(self.tokenizer)]
        talk = Conversation.of(messages, tools=tools, variables=variables)
        ids = template.prompt(self.tokenizer, talk.messages, **talk.keywords_for(template))
        if len(ids) > (context := self.spec.model.context) and not self.spec.encoder.recurrent:
            raise LmloomError(
                f"the conversation has {len(ids):,} tokens, and this model's context is {context:,}"
            )
        options |= {"bos": False, "reply": talk.messages[-1]["role"] != "assistant", "stop": stop}
        return generate(self, [ids], **options)[0]

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """The text of `generate`, piece by piece as it is written."""
        return stream(self, prompt, **options)

    def frontier(self, prompts: Sequence[str], max_tokens: int) -> Frontier:
        """The start of a search of your own over continuations, with cached state."""
        return Frontier(self, [*map(self.tokenizer.encode, prompts)], max_tokens)

    def merged_weights(self) -> dict[str, Tensor]:
        """Its state dict with the adapters merged. It raises if that would be another model."""
        return merged_weights(self, self.spec.adapter)

    def save(self, out: PathLike, *, overwrite: bool = False) -> None:
        """Write the model as it is now to a folder that `lmloom.load` and every command open."""
        run = RunFolder(out)
        run.refuse_if_taken(replace=overwrite)
        metadata = RunMetadata.of(self, self._fingerprints)
        with run.locked():
            run.replace(metadata, self.history, BEST, Contents.of(self))
            run.finish(metadata)


def _split_of(files: Files, reader: Data | None, console: Console) -> Split:
    if reader is None:
        raise LmloomError(NO_CORPUS)
    return open_corpus(reader, console, training=False).split_of(files)


class Evaluator(Part):
    """Takes over `eval MODEL FILE` for one format. Implement `accepts` and `evaluate`."""

    kind = "evaluator"

    @abc.abstractmethod
    def accepts(self, source: Source) -> bool:
        """Whether a file is of its format. Any file may come, so look at its start alone."""

    @abc.abstractmethod
    def evaluate(self, model: Model, sources: Sequence[Source]) -> dict[str, Any]:
        """The figures, over all of `sources`."""


def _evaluator_for(sources: Sequence[Source]) -> Evaluator | None:
    """Find the evaluator that recognises the first of some files."""
    if sources[0].table is not None:
        return None
    broken = None
    for entry in catalog().kinds.get(Evaluator.kind, ()):
        try:
            part = entry.load()()
        except LmloomError as error:
            broken = entry.plugin.name, error
            continue
        if isinstance(part, Evaluator) and part.accepts(sources[0]):
            return part
    if broken:
        raise LmloomError(
            f"{broken[1]} It may be the one that reads {sources[0].name}. Mend it, or put "
            f"enabled = false under [plugins.{broken[0]}] in registry.toml."
        )
    return None


def _card(spec: Spec, summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the rows of the table that a notebook shows for a model."""
    parameters = summary["parameters"]
    counts = {"active": summary["active_parameters"], "trainable": summary["trainable"]}
    note = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count < parameters)
    yield "parameters", f"{parameters:,}" + (note and f" ({note})")
    yield "vocabulary", f"{spec.tokenizer.size:,} tokens"
    yield "context", f"{spec.model.context:,} tokens"
    for kind in _SHOWN:
        if parts := getattr(spec, kind):
            tables = map(as_table, parts if isinstance(parts, tuple) else [parts])
            yield kind, " + ".join(map(_briefly, tables))
    if summary["steps"]:
        yield "training", f"{summary['steps']:,} steps, {summary['tokens']:,} tokens"
    for name, value in (summary["validation"] or {}).items():
        if isinstance(value, float):
            yield f"validation {name.replace('_', ' ')}", f"{value:,.4f}"


def _briefly(part: Mapping[str, Any]) -> str:
    sizes = [f"{key} {part[key]:.4g}" for key in _SIZES if isinstance(part.get(key), int | float)]
    return f"{part['type']} ({', '.join(sizes)})" if sizes else str(part["type"])
