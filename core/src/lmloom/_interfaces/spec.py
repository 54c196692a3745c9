"""The tables of a spec."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, get_args

import attrs

from lmloom._errors import counted, suggest
from lmloom._interfaces.callback import Callback
from lmloom._interfaces.conversation import ChatTemplate
from lmloom._interfaces.corpus import Loader
from lmloom._interfaces.data import Data
from lmloom._interfaces.encoder import Embedding, Encoder
from lmloom._interfaces.head import Head, Task
from lmloom._interfaces.network import Adapter
from lmloom._interfaces.objective import Objective
from lmloom._interfaces.optimizer import Optimizer, Role, Schedule
from lmloom._interfaces.parallel import Parallel
from lmloom._interfaces.part import Key, Part, inline_of, option, options_of
from lmloom._interfaces.preset import Budget
from lmloom._interfaces.projection import Projection
from lmloom._interfaces.regularizer import Regularizer, having
from lmloom._interfaces.source import ModelName
from lmloom._interfaces.tokenizer import Tokenizer

MOST_ROWS = 2**20  # of one step


@attrs.frozen
class ModelOptions:
    """What the core builds around the encoder."""

    from_: ModelName | None = option(
        None, 'A run folder or "hf:NAME" to fine-tune. Its parts and weights are the start.'
    )
    freeze: int | Literal["all"] | None = option(
        None,
        'Freeze the embedding, a tied output matrix and this many lower layers, or "all".',
        at_least=0,
    )
    context: int = option(
        128,
        "The context length in tokens. For a recurrent encoder, how far back the gradient goes.",
        at_least=1,
        at_most=2**21,
    )
    end_prompt: bool = option(False, "An EOS ends each prompt, in training and afterwards.")
    embedding: Embedding = option("default", 'How a token becomes a vector, by default "learned".')
    tie: bool = option(False, "Weight tying: use the embedding as the output matrix too.")
    bias: bool = option(
        False,
        "Add a bias to the logits. It starts as the unigram model, which spares RNNs a plateau.",
    )
    init: Literal["default", "normal", "uniform", "xavier", "kaiming", "orthogonal"] = option(
        "default", "How every matrix is initialised. By default each part chooses for its own."
    )
    init_scale: float = option(0.02, 'Standard deviation of "normal" and "uniform".', above=0)

    def __attrs_post_init__(self) -> None:
        unchanged = self.init_scale == attrs.fields(ModelOptions).init_scale.default
        if not unchanged and self.init not in ("normal", "uniform"):
            raise ValueError('init_scale needs init = "normal" or "uniform"')


@attrs.frozen
class TrainOptions:
    """How long to train, in what batches, and where."""

    budget: str | None = option(
        None, 'A time, tokens or FLOPs to plan the run for, as "10min" or "200M tokens".'
    )
    plan_for: Literal["trial"] | None = option(
        None, "Plan the budget as a trial does: to tell ideas apart, and not for the lowest loss."
    )
    steps: int | None = option(None, "The length of the run in optimizer steps.", at_least=1)
    epochs: float | None = option(
        None,
        "The length in passes over the data. With neither, it is one epoch.",
        above=0,
        at_most=1e12,
    )
    batch_size: int = option(
        16, "Windows or examples in one forward pass, over all processes.", at_least=1
    )
    window: int | None = option(
        None,
        "Train on windows shorter than model.context, to save memory. The context stays.",
        at_least=2,
    )
    accumulate: int = option(
        1,
        "Gradient accumulation: batches in one step. Every token weighs the same either way.",
        at_least=1,
    )
    pass_tokens: int | None = option(
        None,
        "On a CPU, split a batch into passes of about this many tokens, or of one row, with no "
        "padding. It saves memory, and the step is the same.",
        at_least=1,
    )
    clip: float = option(1.0, "Gradient clipping: the largest norm, or 0 for none.", at_least=0)
    eval_every: int | None = option(
        None,
        "Steps between validations: by default a fifth of the run, and at most 1,000.",
        at_least=1,
    )
    save_every: int | None = option(
        None,
        "Steps between checkpoints, by default eval_every. A new best is always saved.",
        at_least=1,
    )
    keep: int | None = option(
        None, "Keep this many of the latest checkpoints, each as a run of its own.", at_least=1
    )
    patience: int | None = option(
        None, "Early stopping: stop after this many validations with no new best.", at_least=1
    )
    metric: str | None = option(
        None, 'The metric that picks the best checkpoint: "loss", or one of the task\'s.'
    )
    device: str = option("auto", 'A torch device; "auto" takes CUDA, then MPS, then the CPU.')
    precision: Literal["auto", "float32", "bfloat16"] = option(
        "auto",
        'Mixed precision: "auto" takes bfloat16 autocast on CUDA from Ampere on. Evaluation is '
        "always in float32.",
    )
    weights: Literal["float32", "auto", "bfloat16"] = option(
        "float32",
        'How frozen matrices are held. "auto" takes 16 bits where no value changes, and '
        '"bfloat16" rounds them.',
    )
    compile: bool | Literal["auto"] = option(
        "auto", 'Train through torch.compile; "auto" does in long runs on a GPU.'
    )
    recompute: bool = option(
        False, "Gradient checkpointing: save memory by running each layer again for its gradient."
    )
    count_every_step: bool = option(
        False, "Count the FLOPs of every step, which is slower, and not those of a sample."
    )
    parallel: Parallel | None = option(
        None, 'How the processes under torchrun share the model: by default "ddp", or "fsdp".'
    )

    neutral: ClassVar = (
        "device", "compile", "recompute", "count_every_step", "parallel", "pass_tokens",
        "save_every", "keep",
    )  # fmt: skip
    """The options that change nothing but rounding and random draws."""

    def __attrs_post_init__(self) -> None:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.plan_for and not self.budget:
            raise ValueError("plan_for needs a budget to plan")
        if self.budget is not None:
            Budget.parse(self.budget)

    @property
    def rows(self) -> int:
        """The rows of one step, over all of its batches."""
        return self.batch_size * self.accumulate

    def total_steps(self, steps_per_epoch: float) -> int:
        return self.steps or math.ceil(round((self.epochs or 1) * steps_per_epoch, 6))


@attrs.frozen(kw_only=True)
class Spec:
    """Every part and setting of one model. Only training needs `data` and `optimizer`."""

    seed: int = option(0, "Seeds the weights, the data order and dropout.", at_least=0, below=2**63)
    data: Data | None = None
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None = None
    model: ModelOptions = ModelOptions()
    encoder: Encoder
    head: Head = option("default", "What the model predicts, by default the next token.")
    projection: Projection
    objective: Objective
    task: Task | None = None
    regularizer: tuple[Regularizer, ...] = ()
    adapter: tuple[Adapter, ...] = ()
    loader: Loader | None = None
    optimizer: Optimizer | None = None
    schedule: Schedule | None = None
    train: TrainOptions = TrainOptions()
    callback: tuple[Callback, ...] = ()

    @property
    def classes(self) -> int:
        """The number of logits at one position."""
        return self.head.size(self.tokenizer.size) or self.tokenizer.size

    @property
    def metric(self) -> str:
        """The name of the figure that picks the best checkpoint."""
        return self.train.metric or (self.task.metrics(self)[0] if self.task else "loss")

    @property
    def window(self) -> int:
        """The most tokens of text in one row of a training batch."""
        caps = self.model.context, self.train.window, self.data and self.data.max_length
        return min(cap for cap in caps if cap)

    @property
    def history(self) -> int:
        """The ids before a window that it is given: 0, unless the embedding looks beyond it."""
        look_back = self.model.embedding.look_back
        return look_back if look_back > self.model.context else 0

    def as_prompt(self, ids: Sequence[int]) -> list[int]:
        """The ids of a prompt as the model reads them, with an EOS if `model.end_prompt`."""
        return [*ids, self.tokenizer.eos] if self.model.end_prompt and len(ids) > 0 else [*ids]

    def conflicts(self) -> Iterator[tuple[Key, str]]:
        """Each reason why its tables cannot work together."""
        for key, part in parts_of(self):
            yield from ((key, conflict) for conflict in part.conflicts(self))
        if self.data:
            yield from self._data_conflicts(self.data)
        yield from self._head_conflicts()
        yield from self._update_conflicts()
        yield from self._train_conflicts()

    def _data_conflicts(self, data: Data) -> Iterator[tuple[Key, str]]:
        if not data.has_examples and (self.head.judges or self.task):
            yield ("data",), "a task needs examples. Text for a teacher goes in data.unlabelled."
        if self.objective.answers not in (None, getattr(data, "answers", 1)):
            wanted = counted(self.objective.answers or 1, "answer")
            yield ("objective",), f"it needs data with {wanted} to each context"
        if data.stream and data.too_long in ("drop", "cut"):
            yield ("data", "too_long"), "no text of a stream is too long. Set data.stream = false."
        if data.pack and "documents" not in self.encoder.honours:
            yield ("data", "pack"), "the encoder cannot keep the documents of a row apart"
        elif data.pack and data.stream and self.objective.masked:
            yield ("data", "pack"), "a masked model is packed with data.stream = false"

    def _head_conflicts(self) -> Iterator[tuple[Key, str]]:
        head = self.head
        for method in ("retarget", "prediction_penalty"):
            if head.has_own_loss and having(method, self.regularizer):
                yield ("regularizer",), f"{head.outputs} are no distribution for {method} to act on"
        if head.judges and self.model.tie:
            yield ("model", "tie"), f"the embedding cannot be the output matrix of {head.outputs}"
        if head.reads == "first" and self.encoder.direction == "causal":
            yield ("head", "reads"), "the first position of a causal encoder has seen nothing"

    def _update_conflicts(self) -> Iterator[tuple[Key, str]]:
        for key, part in parts_of(self):
            for name in _of_modules(part):
                yield key, f"{type(part).__name__}.{name} belongs to the module that a part builds"
        merging = (part for part in self.adapter if type(part).merged is not Adapter.merged)
        if having("constrain", self.regularizer) and (adapter := next(merging, None)):
            name = type(adapter).__name__
            yield ("regularizer",), f"it would constrain {name}'s own weights, and not the model's"
        if self.loader and self.loader.varies and self.optimizer and self.optimizer.full_batch:
            yield ("loader",), "its batches vary, and this optimizer takes all data in each step"

    def _train_conflicts(self) -> Iterator[tuple[Key, str]]:
        train = self.train
        if train.parallel:  # It decides no result, so `parts_of` leaves it out.
            yield from ((("train", "parallel"), why) for why in train.parallel.conflicts(self))
        if train.rows > MOST_ROWS and not (self.optimizer and self.optimizer.full_batch):
            larger = "batch_size" if train.batch_size >= train.accumulate else "accumulate"
            yield ("train", larger), f"a step takes up to {MOST_ROWS:,} rows, not {train.rows:,}"
        metrics = ["loss", *(self.task.metrics(self) if self.task else ())]
        if (metric := self.metric) not in metrics:
            yield ("train", "metric"), f'there is no "{metric}". {suggest(metric, metrics)}'

    def targets_in(self, window: int) -> int:
        """The targets in a window of so many tokens. A masked one holds its first input too."""
        return window - 1 if self.objective.masked else window


def _of_modules(part: Part) -> Iterator[str]:
    """The names that a part declares in vain, as only a module's are read."""
    if callable(getattr(type(part), "after_update", None)):
        yield "after_update"
    roles = getattr(type(part), "roles", None)
    if isinstance(roles, dict) and any(role in get_args(Role) for role in roles.values()):
        yield "roles"


def parts_of(value: object, key: Key = ()) -> Iterator[tuple[Key, Part]]:
    """Each part of a spec, those inside others included, with its key."""
    if isinstance(value, Part):
        yield key, value
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from parts_of(item, (*key, index))
    elif (inner := inline_of(type(value))) or isinstance(value, Part | Spec | ModelOptions):
        for name, field in options_of(type(value)).items():
            yield from parts_of(getattr(value, field.name), key if name == inner else (*key, name))
