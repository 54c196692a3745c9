"""The parts and rates of a new model's run. docs/explanation/budgets.md supports the rules."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

import lmloom
from lmloom_presets.given import declared, number, uses, value, whole_layers
from lmloom_presets.sizes import EXPANSION, Sizes, heads_for, width_near

BATCH_SIZE = 16  # of a spec with a length of its own, whose steps mean the same on any corpus

_LR, _TABLE_LR, _REACH = 0.02, 0.04, 8192

# A table of n-grams learns a text by heart on its second pass. So it is used for a pass and a half,
# unless the run may take so many that weight decay and a larger vocabulary do better without it.
_TABLE_PASSES, _FRESH_PASSES, _PASSES_WITHOUT = 1.5, 2, 3
_WIDEST_WITH_TABLE, _TABLE_ENTRIES = 384, 2**26
_TRIAL_CORPUS = 250_000  # tokens, with which three sizes fit into the table's passes
_FEWEST_BYTES = 50_000  # for a larger vocabulary

# A time buys about twice the FLOPs that its shape is chosen for, and so twice the tokens.
_SPARE_TIME = 2

# In so short a run, the table does the work of a first layer, unless there is no more text to read.
_ONE_LAYER_FLOPS, _NARROW = 3e12, 64

# A run with no budget has the sizes of so many FLOPs: two layers of width 96.
_USUAL = lmloom.Budget(flops=4e12)
_FEWEST_STEPS = 50
_FEWEST_TOKENS = 200_000  # A spec whose own length is less is only being tried out.


@attrs.frozen
class Recipe:
    """The rules for a `corpus` and the spec that is `given`. `ngrams` allows that embedding."""

    corpus: lmloom.Statistics
    given: Mapping[str, Any]
    most_passes: float
    ngrams: bool

    def on_budget(self, budget: lmloom.Budget) -> dict[str, Any]:
        """The tables of a spec. Their `epochs` is a limit, as the core fits the length."""
        given = self.given
        sizes = self._sizes(budget, given)
        has_table = self._suits_a_table(sizes, budget, _PASSES_WITHOUT)
        is_open = not (given.get("encoder") or budget.for_trial)
        if has_table and is_open and sizes.flops <= _ONE_LAYER_FLOPS and sizes.passes < 1:
            shape = {"width": min(sizes.width, _NARROW), "layers": 1}
            sizes = self._sizes(budget, {**given, "encoder": shape})
        elif not budget.for_trial:
            sizes = self._sizes(budget, self._with_more_symbols(sizes, given))
        most = _TABLE_PASSES if has_table else self.most_passes
        sizes = sizes.up_to(most)
        train: dict[str, Any] = {**sizes.batch(self.corpus, given, budget), "epochs": most}
        if budget.bfloat16 and budget.device == "cpu" and _is_transformer(given):
            train["precision"] = "bfloat16"
        # In a trial, copying would do the work by which attentions are told apart.
        copies = not budget.for_trial and self._suits_ngrams(sizes)
        return self._tables(sizes, train, has_table=has_table, copies=copies)

    def without_budget(self, tokens: float, most_steps: int) -> dict[str, Any]:
        """The tables for a run of so many tokens, unless the spec has a length of its own.

        The encoder changes no other size, so specs that differ in it read the same batches.
        """
        corpus, given, usual = self.corpus, self.given, {**self.given, "encoder": {}}
        sizes = attrs.evolve(self._sizes(_USUAL, usual), tokens=tokens)
        is_scarce = sizes.passes >= _PASSES_WITHOUT
        sizes = self._sizes(_USUAL, self._with_more_symbols(sizes, usual))
        width = width_near(max(sizes.width, _NARROW), given)
        layers = math.ceil(number(given, "encoder", "layers", whole_layers(given, sizes.layers)))
        sizes = attrs.evolve(sizes, tokens=tokens)
        has_table = not is_scarce and self._suits_a_table(sizes, _USUAL, _PASSES_WITHOUT)
        sizes = sizes.up_to(_TABLE_PASSES if has_table else self.most_passes)

        steps, epochs = (number(given, "train", key, 0) for key in ("steps", "epochs"))
        has_length = bool(steps or epochs)
        train = {"batch_size": BATCH_SIZE} if has_length else sizes.batch(corpus, given, _USUAL)
        step_tokens = sizes.step_tokens(corpus, given, train)
        train["steps"] = min(max(round(sizes.tokens / step_tokens), _FEWEST_STEPS), most_steps)
        tokens = epochs * sizes.corpus_tokens or (steps or train["steps"]) * step_tokens
        # A run of the usual length is a small one at any width, and so keeps the embedding.
        scale = attrs.evolve(sizes, width=width if has_length else sizes.width, tokens=tokens)
        sizes = attrs.evolve(scale, width=width, layers=layers)
        is_short = has_length and tokens < _FEWEST_TOKENS
        is_a_try = is_short and not value(given, "model", "embedding")
        has_table = not is_a_try and self._suits_a_table(scale, _USUAL, _FRESH_PASSES)
        copies = not is_a_try and self._suits_ngrams(scale)
        tables = self._tables(sizes, train, has_table=has_table, copies=copies, is_short=is_short)
        return tables if _is_transformer(given) else tables | {"encoder": {}}  # Any width will do.

    def _sizes(self, budget: lmloom.Budget, given: Mapping[str, Any]) -> Sizes:
        sizes = Sizes.of(budget, self.corpus, given, self.most_passes)
        return attrs.evolve(sizes, tokens=sizes.tokens * (_SPARE_TIME if budget.seconds else 1))

    def _with_more_symbols(self, sizes: Sizes, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Where text is scarcer than arithmetic, the sizes are those for twice the vocabulary."""
        is_scarce = sizes.passes >= _PASSES_WITHOUT and self.corpus.bytes >= _FEWEST_BYTES
        if "tokenizer" in given or not (is_scarce and self.ngrams) or _is_masked(given):
            return given
        return {**given, "tokenizer": {"vocab_size": 2 * sizes.vocab_size}}

    def _suits_ngrams(self, sizes: Sizes) -> bool:
        given = self.given
        causal = value(given, "encoder", "direction") in (None, "causal") and not _is_masked(given)
        is_open = self.ngrams and _leaves_ngrams_open(given)
        return causal and is_open and sizes.width <= _WIDEST_WITH_TABLE

    def _suits_a_table(self, sizes: Sizes, budget: lmloom.Budget, passes: float) -> bool:
        """A trial's sizes never go beyond the table's passes, and any other's may reach these."""
        if budget.for_trial:
            is_fresh = sizes.corpus_tokens >= _TRIAL_CORPUS and _is_transformer(self.given)
        else:
            is_fresh = sizes.passes < passes
        alone = budget.processes == 1  # Several would exchange the whole table in each step.
        in_batches = declared(self.given, "optimizer", "full_batch") is not True
        return is_fresh and alone and in_batches and self._suits_ngrams(sizes)

    def _tables(
        self,
        sizes: Sizes,
        train: dict[str, Any],
        *,
        has_table: bool,
        copies: bool,
        is_short: bool = False,
    ) -> dict[str, Any]:
        given, model = self.given, dict[str, Any](context=sizes.context, bias=True)
        in_pieces = value(given, "data", "stream") is False or value(given, "data", "pack")
        reach = _REACH if copies and not in_pieces else 0
        if sizes.flops <= _ONE_LAYER_FLOPS and sizes.layers == 1:  # The search is much of its step.
            reach //= 2
        if has_table or reach:
            table = _table(sizes, given) if has_table else {"rows": 0}
            model["embedding"] = {"type": "n-gram", "order": 3, "reach": reach} | table
        steps_per_pass = sizes.corpus_tokens / sizes.step_tokens(self.corpus, given, train)
        is_repeated = sizes.passes > 2 / 3 * self.most_passes
        # A short run, or a masked one, learns too slowly to afford forgetting.
        decays = sizes.passes > _FRESH_PASSES and not (is_short or _is_masked(given))
        return {
            "tokenizer": {"type": "bpe", "vocab_size": sizes.vocab_size},
            "model": model,
            "encoder": _encoder(sizes, given),
            "projection": {"type": "softmax"},
            "objective": {"type": "mle"},
            "regularizer": [{"type": "dropout", "rate": 0.1 if is_repeated else 0.0}],
            "optimizer": _optimizer(sizes, given, steps_per_pass if decays else math.inf),
            "train": train,
        }


def _table(sizes: Sizes, given: Mapping[str, Any]) -> dict[str, Any]:
    rows = 2 ** math.ceil(math.log2(max(sizes.tokens / 4, 2)))
    table: dict[str, Any] = {"rows": min(rows, 2**18, _TABLE_ENTRIES // sizes.width)}
    if not value(given, "optimizer", "table_scale"):
        table["optimizer"] = {"type": "row-adam", "lr": _TABLE_LR}
    return table


def _leaves_ngrams_open(given: Mapping[str, Any]) -> bool:
    """Whether the spec names no embedding. It may still set options of the planned one."""
    own = value(given, "model", "embedding") or {}
    return isinstance(own, Mapping) and own.keys() <= {"order", "rows", "reach", "optimizer"}


def _is_masked(given: Mapping[str, Any]) -> bool:
    return declared(given, "objective", "masked") is True


def _is_transformer(given: Mapping[str, Any]) -> bool:
    named = value(given, "encoder", "type") or not isinstance(given.get("encoder", {}), Mapping)
    return not named or uses(given, "encoder", "transformer:transformer")


def _encoder(sizes: Sizes, given: Mapping[str, Any]) -> dict[str, Any]:
    """Another encoder gets the width, if it has such an option."""
    if not _is_transformer(given):
        name = str(value(given, "encoder", "type"))
        try:
            options = lmloom.describe("encoder", name)
        except lmloom.LmloomError:
            return {}
        has_width = any(option["name"] == "width" for option in options["options"])
        return {"type": name} | ({"width": sizes.width} if has_width else {})
    return {
        "type": value(given, "encoder", "type") or "transformer",
        "width": sizes.width,
        "layers": sizes.layers,
        "direction": "bidirectional" if _is_masked(given) else "causal",
        "feed_forward": {"type": "mlp", "expansion": EXPANSION},
    } | heads_for(sizes.width, given)


def _optimizer(sizes: Sizes, given: Mapping[str, Any], steps_per_pass: float) -> dict[str, Any]:
    """On text that comes round again, weight decay forgets within two thirds of a pass."""
    if uses(given, "optimizer", "optimizers:adamw"):  # It gets separate rates too, to be fair.
        return {"type": "adamw", "embedding_scale": 8.0, "output_scale": 1.5}
    lr = number(given, "optimizer", "lr", _LR)
    decay = min(1.5 / (lr * steps_per_pass), 0.05 / lr)
    return {
        "type": "muon",
        "lr": _LR,
        "embedding_scale": 2.0,
        "output_scale": float(f"{0.2 * math.sqrt(96 / sizes.width):.2g}"),
        "weight_decay": float(f"{decay:.2g}"),
    }
