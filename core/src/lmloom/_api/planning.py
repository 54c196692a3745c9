"""All that is settled before training: the full spec, and its corpus."""

import collections
from typing import cast

import attrs

from lmloom._api.inheritance import with_base, with_detected, with_named_splits, with_split_of
from lmloom._api.lineage import refuse_if_trained_on
from lmloom._api.loading import with_fingerprints
from lmloom._api.manifest import code_of, deciding, digest, entries_of
from lmloom._api.model import Model
from lmloom._config.dependencies import fingerprints_of
from lmloom._config.resolve import NOMINAL, RawSpec
from lmloom._config.serialize import as_table, learned_state, without_files
from lmloom._data.default_parts import open_corpus
from lmloom._errors import LmloomError, SpecError
from lmloom._interfaces.corpus import HELD_OUT, Corpus
from lmloom._interfaces.data import ExampleData
from lmloom._interfaces.preset import Statistics
from lmloom._interfaces.spec import Spec, TrainOptions
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._registry.fingerprints import code_hash
from lmloom._runtime.console import Console

_FITTED: collections.deque[tuple[object, Tokenizer]] = collections.deque(maxlen=16)


def resolve_new(
    raw: RawSpec, *, training: bool = True, console: Console | None = None
) -> tuple[Spec, Corpus | None, Model | None]:
    """The spec with its tokenizer and its head fitted, its corpus, and the model to start from.

    The preset is asked twice, so that a wrong spec is refused before a large corpus is read.
    """
    raw.refuse_unclear_options()
    console = console or Console(False)
    raw, base = with_base(with_detected(raw, console))
    spec = raw.resolve(raw.preset(), training=training)
    if spec.data is None:
        if spec.tokenizer.needs_fitting:
            raise LmloomError(
                f"{spec.tokenizer} has to be fitted. Give [data], or pass `tokenizer.fit(texts)`."
            )
        return with_fingerprints(spec, base), None, base

    def again(raw: RawSpec, corpus: Corpus, statistics: Statistics) -> tuple[Spec, Corpus]:
        spec = raw.resolve(raw.preset(statistics), training=training)
        return spec, corpus.with_data(spec.data or corpus.data)

    corpus = open_corpus(spec.data, console)
    if named := with_named_splits(raw, corpus):
        raw = named
        spec, corpus = again(raw, corpus, NOMINAL)
    statistics = corpus.statistics()
    spec, corpus = again(raw, corpus, statistics)
    if base and (cut_alike := with_split_of(base, raw, corpus)):
        raw = cut_alike
        spec, corpus = again(raw, corpus, statistics)
    splits = corpus.fingerprints()
    if training:
        refuse_if_trained_on(spec, corpus)
    for key in ("patience", "metric"):
        if getattr(spec.train, key) and "validation" not in splits:
            raise LmloomError(f"train.{key} needs validation data, and data.validation is 0")
    if spec.tokenizer.needs_fitting:
        spec = attrs.evolve(spec, tokenizer=_fitted(spec.tokenizer, corpus))
    spec = with_fitted_head(spec, corpus)
    if conflicts := [f"{raw.origins.place(key)}: {why}" for key, why in spec.conflicts()]:
        raise SpecError(raw.origins.main.label, conflicts)
    return with_fingerprints(spec, base), corpus, base


def with_fitted_head(spec: Spec, corpus: Corpus) -> Spec:
    """The spec with what its head takes from any training examples, such as their labels."""
    if not (examples := corpus.examples()):
        return spec
    return attrs.evolve(spec, head=spec.head.fit(cast(ExampleData, corpus.data), examples))


def experiment_of(spec: Spec, corpus: Corpus) -> str:
    """A fingerprint of all that decides the result but the seed: spec, inputs and code."""
    return digest([inputs_of(spec, corpus), code_of(deciding(spec))])


def inputs_of(spec: Spec, corpus: Corpus) -> str:
    """A fingerprint of the spec without its seed, of all that it names, and of its plugins."""
    spec = attrs.evolve(deciding(spec), seed=0)
    table = as_table(spec)
    for key in TrainOptions.neutral:
        table["train"].pop(key, None)
    table["train"]["batch_size"] *= table["train"].pop("accumulate")
    table["data"] = without_files(table["data"], corpus.fingerprints())
    sources = {entry.plugin.name: entry.plugin.source_hash for entry in entries_of(spec)}
    inputs = {**corpus.fingerprints(), **fingerprints_of(spec)}
    return digest([table, learned_state(spec.tokenizer), inputs, sources])


def _fitted(tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
    """Fit a tokenizer. The last few are remembered, for a series of runs on one text."""
    seen = {name: own for name, own in corpus.fingerprints().items() if name not in HELD_OUT}
    question = tokenizer, code_hash(tokenizer), seen
    for asked, answer in _FITTED:
        if asked == question:
            return answer
    # A tokenizer may stop early, and only a pass that reaches the end notices an edited file.
    answer = tokenizer.fit(iter([*corpus.sample()]))
    _FITTED.append((question, answer))
    return answer
