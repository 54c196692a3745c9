"""All that is settled before training: the full spec, its splits, and their tokens."""

import collections
import itertools
from collections.abc import Iterator, Mapping

import attrs

from lmloom._api.inheritance import with_base, with_detected, with_named_splits, with_split_of
from lmloom._api.lineage import refuse_if_trained_on
from lmloom._api.loading import with_fingerprints
from lmloom._api.manifest import code_of, deciding, digest, entries_of
from lmloom._api.model import Model
from lmloom._config.dependencies import fingerprints_of
from lmloom._config.resolve import RawSpec
from lmloom._config.serialize import as_table, learned_state, without_files
from lmloom._config.spec import Spec, TrainOptions
from lmloom._data.cache import cached
from lmloom._data.chunks import utf8
from lmloom._data.copies import in_words, without_held_out_files
from lmloom._data.corpus import RunningText, find_splits, fingerprints, statistics_of, tokens_of
from lmloom._data.datasets import ExampleDataset
from lmloom._data.scan import Scans
from lmloom._data.splits import Split, TextSplit, Unlabelled
from lmloom._data.spool import Spool, spooled
from lmloom._errors import LmloomError, SpecError
from lmloom._inference.examples import framer_of
from lmloom._interfaces.conversation import Conversation
from lmloom._interfaces.data import Data
from lmloom._interfaces.example import Example, ExampleData
from lmloom._interfaces.source import Files, Source
from lmloom._interfaces.tokenizer import Tokenizer, is_unfitted
from lmloom._registry.fingerprints import code_hash
from lmloom._runtime.console import Console

Splits = Mapping[str, Split]

_TURN = 16  # tokens

_FITTED: collections.deque[tuple[object, Tokenizer]] = collections.deque(maxlen=16)


def resolve_new(
    raw: RawSpec, *, training: bool = True, console: Console | None = None
) -> tuple[Spec, Splits, Model | None]:
    """The spec with its tokenizer and its head fitted, its splits, and the model to start from.

    The preset is asked twice, so that a wrong spec is refused before a large corpus is read.
    """
    raw.refuse_unclear_options()
    console = console or Console(False)
    raw, base = with_base(with_named_splits(with_detected(raw, console), console))
    spec = raw.resolve(raw.preset(), training=training)
    if spec.data is None:
        if is_unfitted(spec.tokenizer):
            raise LmloomError(
                f"{spec.tokenizer} has to be fitted. Give [data], or pass `tokenizer.fit(texts)`."
            )
        return with_fingerprints(spec, base), {}, base

    data, scans = without_held_out_files(spec.data), Scans(console=console)
    statistics = attrs.evolve(statistics_of(data, scans), longest=_longest(data, scans))
    spec = raw.resolve(raw.preset(statistics), training=training)
    splits = find_splits(spec.data, scans)
    if base and (cut_alike := with_split_of(base, raw, spec, splits["train"])):
        raw = cut_alike
        spec = raw.resolve(raw.preset(statistics), training=training)
        splits = find_splits(spec.data, scans)
    if training:
        refuse_if_trained_on(spec, splits)
    for line in in_words(splits):
        scans.console.say(line)
    for key in ("patience", "metric"):
        if getattr(spec.train, key) and "validation" not in splits:
            raise LmloomError(f"train.{key} needs validation data, and data.validation is 0")
    if is_unfitted(spec.tokenizer):
        seen = [splits[name] for name in ("train", "unlabelled") if name in splits]
        spec = attrs.evolve(spec, tokenizer=_fitted(spec.tokenizer, seen))
    spec = with_fitted_head(spec, splits)
    if conflicts := [f"{raw.origins.place(key)}: {why}" for key, why in spec.conflicts()]:
        raise SpecError(raw.origins.main.label, conflicts)
    return with_fingerprints(spec, base), splits, base


def _longest(data: Data, scans: Scans) -> int:
    """In bytes, of which a token has at least one. A template adds a little to each turn."""
    if not isinstance(data, ExampleData):
        return 0

    def size(example: Example) -> int:
        turns = len(example.messages) + 1 if isinstance(example, Conversation) else 0
        return len(utf8(data.text_of(example))) + _TURN * turns

    files = [each for each in (data.train, data.validation, data.test) if isinstance(each, Files)]
    return max((size(x) for each in files for x in scans.of(data, each).examples), default=0)


def with_fitted_head(spec: Spec, splits: Splits) -> Spec:
    if not isinstance(spec.data, ExampleData):
        return spec
    train = splits["train"]
    assert isinstance(train, TextSplit)
    return attrs.evolve(spec, head=spec.head.fit(spec.data, train.whole.examples))


def experiment_of(spec: Spec, splits: Splits) -> str:
    """A fingerprint of all that decides the result but the seed: spec, inputs and code."""
    return digest([inputs_of(spec, splits), code_of(deciding(spec))])


def inputs_of(spec: Spec, splits: Splits) -> str:
    """A fingerprint of the spec without its seed, of all that it names, and of its plugins."""
    spec = attrs.evolve(deciding(spec), seed=0)
    table = as_table(spec)
    for key in TrainOptions.neutral:
        table["train"].pop(key, None)
    table["train"]["batch_size"] *= table["train"].pop("accumulate")
    table["data"] = without_files(table["data"], splits)
    sources = {entry.plugin.name: entry.plugin.source_hash for entry in entries_of(spec)}
    inputs = fingerprints(splits) | fingerprints_of(spec)
    return digest([table, learned_state(spec.tokenizer), inputs, sources])


def tokenised(
    spec: Spec, splits: Splits, name: str, console: Console
) -> RunningText | ExampleDataset:
    """All goes to the token cache, but for examples so few that they stay in memory."""
    if not isinstance(spec.data, ExampleData):
        return tokens_of(splits[name], spec.tokenizer, console)
    split = splits[name]
    assert isinstance(split, TextSplit)
    split.refuse_if_empty()
    rows = split.rows()
    if name == "train" and isinstance(more := splits.get("unlabelled"), Unlabelled):
        rows = itertools.chain(
            rows, *(_unlabelled(spec, more, each) for each in more.whole.sources)
        )
        collections.deque(more.chunks(), maxlen=0)  # An edited file is refused.
    examples, framer = spooled(rows), framer_of(spec)
    spec.objective.vet(examples)
    job = framer.job(examples, name, str(split.files)) if isinstance(examples, Spool) else None
    return ExampleDataset(examples, framer, cached(job, console) if job else None)


def _unlabelled(spec: Spec, split: Unlabelled, source: Source) -> Iterator[Example]:
    """The rows of a table with the data's own columns, or else the lines."""
    assert isinstance(spec.data, ExampleData)
    assert spec.task
    lines = (
        (f"line {n}", line.strip()) for n, line in enumerate(source.lines(), 1) if line.strip()
    )
    table = spec.data.inputs(source)
    rows = ((f"row {n}", row) for n, row in enumerate(table or (), 1))
    for place, text in lines if table is None else rows:
        if not split.allows([text] if isinstance(text, str) else text):
            continue
        try:
            yield spec.task.example(spec, text)
        except LmloomError as error:
            raise LmloomError(f"{source.name}, {place}: {error}") from None


def _fitted(tokenizer: Tokenizer, splits: list[Split]) -> Tokenizer:
    """The last few are remembered, so that a series of runs on one text fits it once."""
    question = tokenizer, code_hash(tokenizer), [split.fingerprint for split in splits]
    for asked, answer in _FITTED:
        if asked == question:
            return answer
    # A tokenizer may stop early, and only a pass that reaches the end notices an edited file.
    answer = tokenizer.fit(iter([text for split in splits for text in split.sample()]))
    _FITTED.append((question, answer))
    return answer
