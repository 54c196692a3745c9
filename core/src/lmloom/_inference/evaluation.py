"""Held-out metrics, with every token and every EOS scored exactly once."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lmloom._config.spec import Spec
from lmloom._data.corpus import RunningText
from lmloom._data.lengths import document_spans
from lmloom._data.tokens import Tokens
from lmloom._data.windows import Passage, SlidingWindows
from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Batch
from lmloom._interfaces.evaluator import Evaluator
from lmloom._interfaces.objective import perplexity
from lmloom._interfaces.source import Source
from lmloom._model.network import Network, inference
from lmloom._registry.discovery import catalog
from lmloom._runtime.distributed import SINGLE_PROCESS, World

OnProgress = Callable[[int], None]
"""Hears how many targets are done."""


def quiet(done: int) -> None:
    pass


def evaluate_text(
    model: Network,
    text: RunningText,
    windows: SlidingWindows,
    on_progress: OnProgress,
    pseudo: bool = False,
    world: World = SINGLE_PROCESS,
) -> dict[str, Any]:
    """The metrics of running text. Those of a mixture are of all its text, whatever the weights."""
    if pseudo and not model.spec.objective.masked:
        raise LmloomError("only a masked model has a pseudo-perplexity. This one has a true one.")
    sources, found, done = text if isinstance(text, dict) else {"": text}, {}, 0
    lost: collections.Counter[str] = collections.Counter()
    for name, tokens in sources.items():
        passages, own = _passages(tokens, model.spec)
        lost.update(own)
        batches = windows.batches(passages)
        sums = _summed(model, batches, on_progress, pseudo, world, done)
        found[name], done = (tokens.totals, sums), done + len(tokens)

    def figures(names: Iterable[str]) -> dict[str, Any]:
        totals, sums = zip(*(found[name] for name in names), strict=True)
        pooled = {key: sum(each[key] for each in totals) for key in totals[0]}
        metrics = _figures(model, pooled, functools.reduce(_added, sums))
        if (unknown := model.tokenizer.unknown) is not None:
            counts = (sources[name].frequencies(unknown + 1)[unknown] for name in names)
            metrics["unknown_tokens"] = int(sum(counts))
        return metrics

    by_source = (
        {"by_source": {name: figures([name]) for name in sources}} if text is sources else {}
    )
    return figures(sources) | lost | by_source


def _passages(tokens: Tokens, spec: Spec) -> tuple[Iterable[Passage], Mapping[str, int]]:
    """All of the text, unless it is prompts, and how many of those are dropped or cut."""
    if spec.data is None or (spec.data.stream and not spec.data.pack):
        return [Passage(tokens)], {}
    spans: Iterable[tuple[int, int]] = itertools.pairwise(tokens.edges())
    lost: Mapping[str, int] = {}
    if spec.objective.answer_tokens and spec.data.too_long != "legacy":
        _, starts, stops, lost = document_spans(tokens, spec)
        spans = zip(starts, stops, strict=True)
    return (Passage(tokens[start:stop]) for start, stop in spans), lost


def measure(
    model: Network,
    batches: Iterable[Batch],
    totals: Mapping[str, int],
    on_progress: OnProgress,
    world: World = SINGLE_PROCESS,
) -> dict[str, Any]:
    """The objective's metrics and the projection's, always in full precision."""
    return _figures(model, totals, _summed(model, batches, on_progress, False, world))


def _summed(
    model: Network,
    batches: Iterable[Batch],
    on_progress: OnProgress,
    pseudo: bool,
    world: World,
    done: int = 0,
) -> dict[str, Any]:
    objective = model.spec.objective
    sums: dict[str, Any] = {}
    with inference(model):
        for number, batch in enumerate(batches):
            done += len(batch.pick(batch.targets))
            # Each batch goes to one process, and those that carry a state on all to the same.
            if world.rank == (0 if batch.carry else number % world.size):
                batch = batch.to(model.device)
                sums = _added(sums, objective.measure(model, batch))
                if pseudo:
                    own = batch.pick(batch.targets) != model.tokenizer.eos
                    nats = -objective.token_log_probs(model, batch)[own].sum()
                    sums = _added(sums, {"pseudo_nats": nats, "pseudo_tokens": own.sum()})
            on_progress(done)
    return functools.reduce(_added, world.all_gather(sums))


def _figures(model: Network, totals: Mapping[str, int], sums: Mapping[str, Any]) -> dict[str, Any]:
    metrics = model.spec.objective.figures({**totals, **sums})
    if "pseudo_nats" in sums:
        metrics["pseudo_perplexity"] = perplexity(
            sums["pseudo_nats"] / max(sums["pseudo_tokens"], 1)
        )
    return metrics | (model.spec.projection.figures(sums) if "rows" in sums else {})


def _added(sums: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: each if isinstance(each, list) else float(each) for name, each in more.items()}
    return {**sums, **{k: sums[k] + each if k in sums else each for k, each in plain.items()}}


def evaluator_for(sources: Sequence[Source]) -> Evaluator | None:
    """The one that recognises the first of some files."""
    broken = None
    for entry in catalog().entries if sources and sources[0].table is None else ():
        try:
            part = entry.load()() if entry.kind == Evaluator.kind else None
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
