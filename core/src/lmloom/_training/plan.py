"""All that is settled before training: the full spec, the splits and the fitted tokenizer."""

import collections
import math
from collections.abc import Iterator

import attrs

from lmloom._corpus.audit import warn_of_misleading
from lmloom._corpus.cache import cached_tokens
from lmloom._corpus.examples import ExampleSet
from lmloom._corpus.labels import find_labels
from lmloom._corpus.order import Order, training_order
from lmloom._corpus.pieces import Piece, utf8
from lmloom._corpus.splits import SPLITS, Split, find_split, unlabelled_split
from lmloom._corpus.survey import Survey, survey
from lmloom._corpus.tokens import Tokens
from lmloom._display import Display
from lmloom._errors import LmloomError, SpecError
from lmloom._files.sources import Source
from lmloom._interfaces.data import Data
from lmloom._interfaces.example import Example, ExampleData
from lmloom._interfaces.part import learned_of
from lmloom._interfaces.tokenizer import Tokenizer
from lmloom._spec.dependencies import fingerprints_of
from lmloom._spec.resolve import Draft
from lmloom._spec.schema import Spec, TrainOptions
from lmloom._spec.write import as_table, learned_state
from lmloom._storage.manifest import digest, entries_of

_FITTED: collections.deque[tuple[object, Tokenizer]] = collections.deque(maxlen=16)


@attrs.frozen(kw_only=True)
class Course:
    """A plan with its data tokenised, which settles its length. `spec` has the intervals too."""

    spec: Spec
    data: Tokens | ExampleSet
    validation: Tokens | ExampleSet | None
    order: Order
    steps: int


@attrs.frozen
class Plan:
    """`intervals` are those that a resumed run has had, for any that its spec leaves out."""

    spec: Spec
    splits: dict[str, Split]
    intervals: tuple[int | None, int | None] = (None, None)

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: split.fingerprint for name, split in self.splits.items()}

    @property
    def experiment(self) -> str:
        """A fingerprint of all that decides the result but the seed: spec, data and plugins."""
        spec = attrs.evolve(self.spec, seed=0, callback=())
        table = as_table(spec)
        for key in TrainOptions.neutral:
            table["train"].pop(key, None)
        table["train"]["batch_size"] *= table["train"].pop("accumulate")
        table["data"] = {key: v for key, v in table["data"].items() if key not in self.splits}
        plugins = {entry.plugin for entry in entries_of(spec)}
        sources = {plugin.name: plugin.source_hash for plugin in plugins}
        inputs = self.fingerprints | fingerprints_of(spec)
        return digest([table, learned_state(spec.tokenizer), inputs, sources])

    def course(self, display: Display) -> Course:
        data = self.data("train", display)
        validation = self.data("validation", display) if "validation" in self.splits else None
        order = training_order(data, self.spec)
        steps = self.spec.train.total_steps(order.per_epoch / order.rows)
        spec = attrs.evolve(
            self.spec, train=_with_intervals(self.spec.train, steps, *self.intervals)
        )
        return Course(spec=spec, data=data, validation=validation, order=order, steps=steps)

    def data(self, name: str, display: Display) -> Tokens | ExampleSet:
        examples = isinstance(self.spec.data, ExampleData)
        return self.examples(name) if examples else self.tokens(name, display)

    def examples(self, name: str) -> ExampleSet:
        spec, examples = self.spec, self.splits[name].examples()
        if name == "train" and (more := self.splits.get("unlabelled")):
            examples += (
                each for source in more.whole.sources for each in _unlabelled(spec, source)
            )
            collections.deque(more.pieces(), maxlen=0)  # An edited file is refused.
        return ExampleSet(examples, spec)

    def tokens(self, name: str, display: Display) -> Tokens:
        def watch(split: Split) -> Iterator[Piece]:
            with display.bar(f"tokenising {name}", split.size) as update:
                done = 0
                for count, piece in enumerate(split.pieces()):
                    done += len(utf8(piece.text))
                    if count % 64 == 0:
                        update(done)
                    yield piece

        return cached_tokens(self.splits[name], self.spec.tokenizer, watch)


def plan_new(draft: Draft, *, training: bool = True) -> Plan:
    """The preset is asked twice, so that a wrong spec is refused before a large corpus is read."""
    spec = draft.resolve(draft.preset(), training=training)
    if spec.data is None:
        if _unfitted(spec.tokenizer):
            raise LmloomError(
                f"{spec.tokenizer} has to be fitted. Give [data], or pass `tokenizer.fit(texts)`."
            )
        return Plan(spec, {})
    corpus = survey(spec.data, spec.data.train, sketched=True)
    spec = draft.resolve(draft.preset(corpus.statistics), training=training)
    splits = find_splits(spec.data, corpus)
    warn_of_misleading(splits)
    for key in ("patience", "metric"):
        if getattr(spec.train, key) and "validation" not in splits:
            raise LmloomError(f"train.{key} needs validation data, and data.validation is 0")
    if _unfitted(spec.tokenizer):
        seen = [splits[name] for name in ("train", "unlabelled") if name in splits]
        spec = attrs.evolve(spec, tokenizer=_fitted(spec.tokenizer, seen))
    if isinstance(data := spec.data, ExampleData) and data.outputs != "tokens":
        found = spec.head.labels or data.labels(find_labels(splits["train"].whole.examples))
        spec = attrs.evolve(spec, head=attrs.evolve(spec.head, labels=tuple(found)))
        if conflicts := [f"{draft.origins.place(key)}: {why}" for key, why in spec.conflicts()]:
            raise SpecError(draft.origins.main.label, conflicts)
    return Plan(spec, splits)


def _unlabelled(spec: Spec, source: Source) -> Iterator[Example]:
    """The rows of a table with the data's own columns, or else the lines."""
    assert isinstance(spec.data, ExampleData)
    assert spec.task
    lines = (
        (f"line {n}", line.strip()) for n, line in enumerate(source.lines(), 1) if line.strip()
    )
    table = spec.data.inputs(source)
    rows = ((f"row {n}", row) for n, row in enumerate(table or (), 1))
    for place, text in lines if table is None else rows:
        try:
            yield spec.task.example(spec, text)
        except LmloomError as error:
            raise LmloomError(f"{source.name}, {place}: {error}") from None


def _with_intervals(
    options: TrainOptions, steps: int, evaluating: int | None, saving: int | None
) -> TrainOptions:
    """Unless told otherwise, validate and save five times, and at least every 1,000 steps."""
    eval_every = options.eval_every or evaluating or min(math.ceil(steps / 5), 1000)
    return attrs.evolve(
        options, eval_every=eval_every, save_every=options.save_every or saving or eval_every
    )


def find_splits(data: Data | None, corpus: Survey | None = None) -> dict[str, Split]:
    if data is None:
        return {}
    if not (corpus and corpus.serves(data)):
        corpus = survey(data, data.train, sketched=bool(corpus and corpus.sketch))
    splits = {name: split for name in SPLITS if (split := find_split(data, name, corpus))}
    if isinstance(data, ExampleData) and data.unlabelled:
        splits["unlabelled"] = unlabelled_split(data.unlabelled)
    return splits


def _fitted(tokenizer: Tokenizer, splits: list[Split]) -> Tokenizer:
    """The last few are remembered, so that a series of runs on one text fits it once."""
    question = tokenizer, [split.fingerprint for split in splits]
    for asked, answer in _FITTED:
        if asked == question:
            return answer
    # A tokenizer may stop early, and only a pass that reaches the end notices an edited file.
    answer = tokenizer.fit(iter([text for split in splits for text in split.sample()]))
    _FITTED.append((question, answer))
    return answer


def _unfitted(tokenizer: Tokenizer) -> bool:
    fields = learned_of(type(tokenizer)).values()
    return bool(fields) and all(getattr(tokenizer, field.name) == field.default for field in fields)
