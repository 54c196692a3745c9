"""How an example is laid out as the inputs of an encoder, and which positions answer for it.

    labels    BOS text EOS, or BOS first EOS second EOS    one position
    tags      BOS word word ... EOS                        one piece of each word
    tokens    BOS context [EOS] answer                     the answer and its EOS
    reward    BOS context EOS answer EOS                   one position

The EOS after labels and tags is for encoders that look ahead. The others would gain nothing.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmloom._corpus.labels import label_ids
from lmloom._corpus.tokens import Ids
from lmloom._errors import LmloomError
from lmloom._interfaces.example import Example
from lmloom._spec.schema import Spec

UNLABELLED = -1

Pieces = list[list[int]]  # the ids of each text or word


class Row(NamedTuple):
    """The outputs at `places` predict `targets`, which are its example's from number `first`."""

    ids: Ids
    places: Ids
    targets: Ids
    prefix: int
    first: int = 0
    cut: bool = False


def _row(
    ids: list[int], places: Sequence[int], targets: Sequence[int], prefix: int, **others: int
) -> Row:
    arrays = (np.array(each, np.int32) for each in (ids, places, targets))
    return Row(*arrays, prefix, **others)  # type: ignore[call-arg, arg-type]


class Framer:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.tokenizer, self.context = spec, spec.tokenizer, spec.model.context
        self.causal = spec.encoder.direction == "causal"
        self.end = [] if self.causal else [spec.tokenizer.eos]

    def rows(self, examples: Sequence[Example]) -> Iterator[list[Row]]:
        """One for each example or answer, but for words that outgrow the context."""
        texts = [self._texts(example) for example in examples]
        encoded = iter(self.tokenizer.tokenize_many([text for each in texts for text in each]))
        frames = {"labels": self._labelled, "tags": self._tagged, "reward": self._rewarded}
        frame = frames.get(self.spec.head.outputs, self._answered)
        for example, own in zip(examples, texts, strict=True):
            pieces = [list(ids) for ids in itertools.islice(encoded, len(own))]
            yield list(frame(example, pieces))

    def _texts(self, example: Example) -> Sequence[str]:
        outputs, texts, targets = self.spec.head.outputs, len(example.texts), len(example.targets)
        fits = {
            "labels": texts in (1, 2) and targets <= 1,
            "tags": targets in (0, texts),
            "tokens": texts == 1 <= targets,
            "reward": texts == 1 <= targets or (texts, targets) == (2, 0),
        }
        if not fits.get(outputs):
            raise LmloomError(
                f"{example.place()}: {texts} texts and {targets} targets make no example for "
                f'head.outputs = "{outputs}"'
            )
        if outputs == "tags":
            return [f" {word}" for word in example.texts]
        return example.texts if outputs == "labels" else example.texts + example.targets

    def _labelled(self, example: Example, pieces: Pieces) -> Iterator[Row]:
        """If they are too long, the longer text loses its end."""
        between = list(self.tokenizer.separator) if pieces[1:] else []
        first, second = pieces[0], pieces[1] if pieces[1:] else []
        room = max(self.context - 1 - len(between) - len(self.end), 0)
        kept = min(len(first), max(room - len(second), (room + 1) // 2))
        ids = [self.tokenizer.bos, *first[:kept], *between, *second[: room - kept], *self.end]
        yield _row(
            ids,
            [self._read(ids)],
            label_ids(self.spec.head, example) or [UNLABELLED],
            kept + 2 if between else len(ids),
            cut=len(first) + len(second) > room,
        )

    def _tagged(self, example: Example, pieces: Pieces) -> Iterator[Row]:
        """Each word is read once: at its first piece, or its last if the encoder is causal.

        Windows overlap, so that a word near the edge of one is read in the next.
        """
        room, unknown = max(self.context - 1 - len(self.end), 1), self.tokenizer.unknown
        pieces = [
            ids[:room] or [self.tokenizer.eos if unknown is None else unknown] for ids in pieces
        ]
        edges = [0, *itertools.accumulate(map(len, pieces))]
        tags, done = label_ids(self.spec.head, example) or [UNLABELLED] * len(pieces), 0
        while done < len(pieces):
            start = bisect.bisect_left(edges, max(edges[done] - room // 4, edges[done + 1] - room))
            stop = until = bisect.bisect_right(edges, edges[start] + room) - 1
            if stop < len(pieces) and not self.causal:
                until = max(bisect.bisect_right(edges, edges[stop] - room // 4) - 1, done + 1)
            ids = [self.tokenizer.bos, *itertools.chain(*pieces[start:stop]), *self.end]
            reads = (edges[i + 1] if self.causal else edges[i] + 1 for i in range(done, until))
            places = [place - edges[start] for place in reads]
            yield _row(ids, places, tags[done:until], len(ids), first=done)
            done = until

    def _answered(self, example: Example, pieces: Pieces) -> Iterator[Row]:
        context, done = self.spec.as_prompt(pieces[0]), 0
        answers = [[*answer, self.tokenizer.eos] for answer in pieces[1:]]
        for prompt, targets, cut in self._fitted(context, answers, self.context):
            ids = [self.tokenizer.bos, *prompt, *targets[:-1]]
            yield _row(
                ids, range(len(prompt), len(ids)), targets, len(prompt) + 1, first=done, cut=cut
            )
            done += len(targets)

    def _rewarded(self, example: Example, pieces: Pieces) -> Iterator[Row]:
        between, end = self.tokenizer.separator, self.tokenizer.eos
        room = max(self.context - 2 - len(between), 0)
        for number, (prompt, answer, cut) in enumerate(self._fitted(pieces[0], pieces[1:], room)):
            ids = [self.tokenizer.bos, *prompt, *between, *answer, end]
            yield _row(ids, [self._read(ids)], [0], len(prompt) + 2, first=number, cut=cut)

    def _fitted(
        self, context: list[int], answers: Pieces, room: int
    ) -> Iterator[tuple[list[int], list[int], bool]]:
        """The context loses its start, down to a quarter of the room. Then answers lose their ends.

        All of them get the same context.
        """
        kept = min(len(context), max(room - max(map(len, answers)), room // 4))
        for answer in answers:
            cut = kept < len(context) or kept + len(answer) > room
            yield context[len(context) - kept :], answer[: room - kept], cut

    def _read(self, ids: list[int]) -> int:
        return len(ids) - 1 if self.spec.head.reads == "last" else 0
