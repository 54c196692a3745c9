"""The locally normalised model, in the order in which a batch goes through it.

inputs = embedding(ids)
hidden = encoder(inputs)
logits = E · transform(hidden) + bias
p(next symbol | context) = projection(logits)
loss = objective(model, batch) + penalties
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast, get_args

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from lmloom._errors import LmloomError, suggest
from lmloom._interfaces.batch import Batch, Layout, Loss, State
from lmloom._interfaces.encoder import Blueprint, Site
from lmloom._interfaces.head import OutputLayer
from lmloom._interfaces.network import Network, RowLoss
from lmloom._interfaces.optimizer import Role, Weight
from lmloom._interfaces.parallel import Replica
from lmloom._interfaces.projection import Projection
from lmloom._interfaces.regularizer import Regularizer, collecting, having, penalised
from lmloom._interfaces.spec import Spec
from lmloom._model.added_rows import AddedRows
from lmloom._model.inputs import (
    build_embedding,
    completed,
    encode_windows,
    input_width,
    pack,
    with_history,
)
from lmloom._model.narrow import Narrow
from lmloom._model.output import HeadFunction, SoftmaxLoss, chunked_loss, map_chunks, row_chunks
from lmloom._model.snapshot import evaluation_mode
from lmloom._model.updates import AfterUpdate, Clocks, Tallies
from lmloom._runtime.devices import current, true_float32
from lmloom._runtime.distributed import SINGLE_PROCESS, World

_MISSING = object()


class LanguageModel(Network):
    """The network that a spec describes. `Network` documents its methods."""

    _is_reference = False  # of another model, whose batches it reads

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        options, tokenizer, site = spec.model, spec.tokenizer, _SiteBuilder(spec.regularizer)

        inputs = Blueprint(
            width=input_width(spec),
            context=options.context,
            vocab_size=tokenizer.size,
            site=site,
            tied=options.tie,
        )
        self.embedding = build_embedding(spec, inputs)
        self._look_back = options.embedding.look_back
        self._input_scale = options.embedding.input_scale(inputs.width)
        self.mask_embedding = None  # It is apart, so that a tied matrix has no row for the mask.
        if spec.objective.masked and tokenizer.mask >= tokenizer.size:
            self.mask_embedding = nn.Embedding(1, inputs.width)
            nn.init.normal_(self.mask_embedding.weight, std=0.1)
        self.embedding_site = site("embedding", inputs.width)
        self.encoder = spec.encoder.build(inputs)

        hidden = attrs.evolve(inputs, width=spec.encoder.output_width, vocab_size=spec.classes)
        self.output_site: Site = site("output", hidden.width)
        self._at_output = site.builders["output"]
        size = spec.head.size(tokenizer.size)
        self.head = OutputLayer(spec.head, hidden, size, tie=options.tie, bias=options.bias)
        self.projection = spec.projection.build(hidden)
        self.objective = spec.objective.build(hidden)
        self.input_rows: AddedRows | None = None
        self.output_rows: AddedRows | None = None  # A tied matrix has the `input_rows`.

        # Most optimizers cannot take sparse gradients, so only a trainer switches them on.
        tables = {name: m for name, m in self.named_modules() if isinstance(m, nn.Embedding)}
        self._sparse = {f"{name}.weight" for name, table in tables.items() if table.sparse}
        for table in tables.values():
            table.sparse = False

        self._tallies = Tallies()  # of a loop that is not the trainer's
        _declared_roles(self)  # A wrong one is refused here, and not first by an optimizer.
        site.refuse_unknown_sites()
        _refuse_if_unnormalised(spec.projection, tokenizer.size)

    # From ids to hidden states

    def encode(self, batch: Batch, *, pool: bool = True) -> Tensor:
        if self._is_reference and (batch.carry or torch.is_grad_enabled()):
            with torch.no_grad():
                return self.encode(attrs.evolve(batch, carry=None), pool=pool)
        if "windows" in batch.extras:
            return encode_windows(lambda windows: self.encode(windows, pool=pool), batch, pool=pool)
        packed = pack(batch) if self.training and self.spec.data and self.spec.data.pack else None
        if packed:
            hidden, state = packed.unpack(self.advance(packed.ids, None, packed.layout)[0]), None
        else:
            before = batch.carry and batch.carry.before
            hidden, state = self.advance(batch.ids, before, batch.layout)
        if batch.carry:
            batch.carry.after = state
        pooled = self.spec.head.pool(self.head.transform, hidden, batch) if pool else None
        return hidden if pooled is None else pooled[:, None].expand(hidden.shape)

    def advance(
        self, ids: Tensor, state: State = None, layout: Layout | None = None
    ) -> tuple[Tensor, State]:
        masks = None if self.mask_embedding is None else ids == self.tokenizer.mask
        ids = ids if masks is None else ids.masked_fill(masks, 0)
        layout = completed(layout or Layout(), ids, state, self.spec)
        if self._look_back:  # The last few ids join the encoder's state.
            recent, state = state or (self._first_history(ids, layout), None)
            ids = with_history(ids, recent, layout.documents, self.tokenizer.bos)

        inputs = self.embedding_site(self._embed(ids, masks), layout)
        hidden, state = self._encoder()(inputs, layout, state)

        if self._look_back and state is not None:
            state = ids[:, -1, 1:], state
        return self.output_site(hidden, layout), state

    def _first_history(self, ids: Tensor, layout: Layout) -> Tensor:
        """The ids before a pass with no state. Those that are not known are BOS."""
        known = layout.history if self.spec.history and layout.history is not None else ids[:, :0]
        return F.pad(known, (self._look_back - known.shape[1], 0), value=self.tokenizer.bos)

    def _embed(self, ids: Tensor, masks: Tensor | None) -> Tensor:
        inputs: Tensor = self.embedding(ids)
        if self.input_rows:
            inputs = self.input_rows.embed(inputs, ids)
        if self._input_scale != 1:
            inputs = inputs * self._input_scale
        if masks is not None and self.mask_embedding is not None:
            inputs = torch.where(masks[..., None], self.mask_embedding.weight, inputs)
        return inputs

    def _encoder(self) -> Callable[..., tuple[Tensor, State]]:
        """The encoder, with any weights that regularizers swap in for this pass."""
        regularizers = having("perturb", self.spec.regularizer) if self.training else []
        if not regularizers:
            return self.encoder
        own = {w.name: w for w in self.weights() if w.name.startswith("encoder.")}
        for regularizer in regularizers:
            for name, tensor in regularizer.perturb(list(own.values())).items():
                own[name] = attrs.evolve(own[name], parameter=tensor)
        swapped = {name.removeprefix("encoder."): weight.parameter for name, weight in own.items()}
        return lambda *arguments: functional_call(self.encoder, swapped, arguments)

    # From hidden states to probabilities

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.head

        def output(hidden: Tensor) -> Tensor:
            owner, added = self._output_module, self._added_outputs
            if isinstance(owner, Narrow) and head.size:
                logits = owner.times(hidden, head.bias)
            else:
                logits = head.linear(hidden, self._plain_matrix, head.bias)
            return added.project(logits, hidden) if added else logits

        return _upcast(self._logits(head.transform(hidden), output))

    def map_logits(self, hidden: Tensor, function: Callable[[Tensor, slice], Tensor]) -> Tensor:

        def chunk(part: Tensor, rows: slice) -> Tensor:
            with collecting(pass_on=len(part) / max(len(hidden), 1)):
                return function(self.logits(part), rows)

        return torch.cat(map_chunks(chunk, self._chunks(hidden), hidden, self._after_encoder))

    def _logits(self, hidden: Tensor, output: HeadFunction) -> Tensor:
        return output(hidden) if self.projection is None else self.projection(hidden, output)

    def _chunks(self, hidden: Tensor) -> list[slice]:
        if rows := self.chunk_rows:
            return [slice(start, start + rows) for start in range(0, max(len(hidden), 1), rows)]
        return row_chunks(hidden, self.spec.classes)

    def measure(
        self, hidden: Tensor, targets: Tensor, *, accuracy: bool = False
    ) -> dict[str, Tensor]:
        projection = self.spec.projection

        def chunk(rows: slice) -> dict[str, Tensor]:
            logits = self.logits(hidden[rows])
            sums = projection.measure(logits, targets[rows])
            if accuracy:
                sums["right"] = (projection.log_probs(logits).argmax(-1) == targets[rows]).sum()
            return sums

        parts = [chunk(rows) for rows in self._chunks(hidden)]
        sums = {name: torch.stack([part[name] for part in parts]).sum() for name in parts[0]}
        return sums | {"rows": torch.tensor(len(hidden))}

    # From probabilities to the loss

    def loss(
        self,
        hidden: Tensor,
        targets: Tensor | Callable[[slice], Tensor],
        row_loss: RowLoss | None = None,
    ) -> Loss:
        chunks, hidden = self._chunks(hidden), self.head.transform(hidden)
        weight, bias = self.output_matrix, self.head.bias
        if row_loss is None and isinstance(targets, Tensor) and self._is_plain(targets, chunks):
            fused: Callable[..., Tensor] = SoftmaxLoss.apply
            return Loss(fused(targets, chunks, hidden, weight, bias), len(hidden))

        targets_of = targets if callable(targets) else targets.__getitem__
        head, projection = self.spec.head, self.spec.projection
        row_loss = row_loss or (head.loss if head.has_own_loss else projection.loss)

        def chunk(hidden: Tensor, output: HeadFunction, rows: slice) -> Tensor:
            with collecting() as reports:
                total = self._summed_loss(self._logits(hidden, output), targets_of(rows), row_loss)
            return penalised(total, reports, len(hidden)) if self.training else total

        total = chunked_loss(chunk, chunks, hidden, weight, bias, self._after_encoder)
        return Loss(total, len(hidden))

    def _is_plain(self, targets: Tensor, chunks: list[slice]) -> bool:
        """Whether the loss is the softmax's cross-entropy and no more, of many rows on a CPU."""
        spec, hooks = self.spec, ("retarget", "logit_penalty", "prediction_penalty")
        if len(chunks) == 1 or self.device.type != "cpu" or not torch.is_grad_enabled():
            return False
        if spec.head.has_own_loss or spec.projection.has_own_loss or self.projection is not None:
            return False
        if self.training and any(having(hook, spec.regularizer) for hook in hooks):
            return False
        are_ids = not targets.is_floating_point() and bool(targets.min() >= 0)
        return are_ids and spec.projection.is_softmax

    def _summed_loss(self, logits: Tensor, targets: Tensor, row_loss: RowLoss) -> Tensor:
        projection, logits = self.spec.projection, _upcast(logits)
        regularizers = self.spec.regularizer if self.training else ()
        for regularizer in regularizers:
            targets = regularizer.retarget(targets, logits.shape[-1])
        total = row_loss(logits, targets).sum()
        for regularizer in having("logit_penalty", regularizers):
            total = total + regularizer.logit_penalty(logits).sum()
        for regularizer in having("prediction_penalty", regularizers):
            total = total + regularizer.prediction_penalty(projection.log_probs(logits)).sum()
        return total

    def forward(self, batch: Batch, *, _prepared: bool = False) -> Loss:
        # With `_prepared`, the caller has run the objective's `prepare`, and adds weight penalties.
        objective = self.spec.objective
        is_whole_step = self.training and torch.is_grad_enabled() and not _prepared
        if is_whole_step and objective.needs_prepare:
            raise LmloomError(
                f"{type(objective).__name__} has to prepare each batch, which model(batch) cannot "
                "do. In a loop of your own, write `for loss in model.training_losses(batch):`."
            )
        with collecting() as reports:
            total, terms = objective.loss(self, batch)
        if self.training:
            total = penalised(total, reports, terms)
        if is_whole_step:
            self._tallies.add(reports.tallies)
            total = sum((penalty * terms for penalty in self._weight_penalties()), total)
        return Loss(total, terms)

    def training_losses(self, batch: Batch, done: float = 0.0) -> Iterator[Tensor]:
        for prepared in self.spec.objective.prepare(self, batch, done):
            with collecting(pass_on=1) as reports:
                loss = self(prepared, _prepared=True)
            self._tallies.add(reports.tallies)
            yield sum(self._weight_penalties(), loss.mean)

    def after_update(self, done: float | None = None, world: World = SINGLE_PROCESS) -> None:
        clocks = Clocks(self)
        if clocks and done is None:
            raise LmloomError("this model has a Clock, so write model.after_update(step / steps)")
        if done is not None and not 0 <= done <= 1:
            raise LmloomError(f"after_update takes the share of the run, from 0 to 1, not {done}")
        tallies, self._tallies = self._tallies, Tallies()
        AfterUpdate(Replica(self, world))(tallies)
        clocks.set(done or 0)

    def _weight_penalties(self) -> Iterator[Tensor]:
        for regularizer in having("weight_penalty", self.spec.regularizer):
            yield regularizer.weight_penalty(self.weights())

    # Its weights

    def bound(self) -> float:
        norm = self.spec.encoder.bound(self.encoder)
        for regularizer, module in zip(self._at_output, self.output_site, strict=True):
            norm = regularizer.bound(module, norm)
        return self.head.bound(norm)

    @property
    def output_matrix(self) -> Tensor:
        added = self._added_outputs
        return added.merged(self._plain_matrix) if added else self._plain_matrix

    @property
    def _added_outputs(self) -> AddedRows | None:
        return self.input_rows if self.head.tied else self.output_rows

    def _train_added_rows(self) -> None:
        """Keep the rows of added tokens learning in the matrices that adapters have frozen."""
        if not (ids := self.tokenizer.added_ids):
            return
        if not any(weight.requires_grad for weight in self.embedding.parameters()):
            self.input_rows = AddedRows("embedding.weight", self.state_dict(), ids)
        matrix = self.head.weight if self.spec.head.outputs == "tokens" else None
        if matrix is not None and not matrix.requires_grad:
            self.output_rows = AddedRows("head.weight", self.state_dict(), ids)

    @property
    def _plain_matrix(self) -> Tensor:
        if not self.head.size:
            raise LmloomError(
                "this model is an encoder with no head, so it predicts no tokens. Use its "
                "`encodings`, or train a head on it with model.from."
            )
        return cast(Tensor, self.embedding.weight) if self.head.weight is None else self.head.weight

    @property
    def _output_module(self) -> nn.Module:
        return self.embedding if self.head.tied else self.head

    @property
    def _after_encoder(self) -> list[nn.Module]:
        modules = self.head, self.projection, self.objective
        return [module for module in modules if module is not None]

    def weights(self) -> list[Weight]:
        tables = [module for module in self.modules() if isinstance(module, nn.Embedding)]
        trained = (table for table in tables if not isinstance(table, Narrow))
        roles: dict[Tensor, Role] = {table.weight: "embedding" for table in trained}
        roles |= _declared_roles(self)
        if self.head.size and not isinstance(self._output_module, Narrow):
            roles[self._plain_matrix] = "output"
        weights = []
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                role = roles.get(parameter, "hidden" if parameter.ndim > 1 else "vector")
                weights.append(Weight(name, parameter, role, name in self._sparse))
        return weights


class _SiteBuilder:
    """Builds the regularizers' modules at each site that a part offers, and remembers the names."""

    def __init__(self, regularizers: Sequence[Regularizer]) -> None:
        self.regularizers = regularizers
        self.builders: dict[str, list[Regularizer]] = {}  # of the modules at each site

    def __call__(self, name: str, width: int) -> Site:
        modules = Site()
        self.builders[name] = []
        for regularizer in self.regularizers:
            applies = regularizer.sites is None or name in regularizer.sites
            module = regularizer.build(name, width) if applies else None
            if module is not None:
                modules.append(module)
                self.builders[name].append(regularizer)
        return modules

    def refuse_unknown_sites(self) -> None:
        for index, regularizer in enumerate(self.regularizers):
            for name in regularizer.sites or ():
                if name not in self.builders:
                    raise LmloomError(
                        f'regularizer[{index}].sites: this model has no site "{name}". '
                        + suggest(name, self.builders)
                    )


def _declared_roles(model: nn.Module) -> dict[Tensor, Role]:
    """The roles that modules give in `roles`: to a parameter, or to the matrices of a child."""
    declared: dict[Tensor, Role] = {}
    for module in model.modules():
        roles = getattr(module, "roles", None)
        for name, role in roles.items() if isinstance(roles, Mapping) else ():
            place = f"{type(module).__name__}.roles"
            if role not in get_args(Role):
                raise LmloomError(f'{place}: "{role}" is no role. {suggest(role, get_args(Role))}')
            try:
                found = operator.attrgetter(name)(module)
            except AttributeError:
                found = _MISSING
            if isinstance(found, Tensor) and not isinstance(found, nn.Parameter):
                found = _source_of(module, name)
            if isinstance(found, nn.Module):
                declared |= {weight: role for weight in found.parameters() if weight.ndim > 1}
            elif isinstance(found, nn.Parameter):
                if role == "hidden" and found.ndim < 2:
                    raise LmloomError(f'{place}: {name} is no matrix, so it cannot be "hidden".')
                declared[found] = role
            elif found is not None:  # An option may leave it None.
                hint = suggest(name, dict(module.named_parameters()))
                raise LmloomError(f'{place}: it has no parameter "{name}". {hint}')
    return declared


def _source_of(module: nn.Module, name: str) -> object:
    """The module from whose parameters a weight is worked out, as by LoRA or `weight_norm`."""
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    if leaf in getattr(owner, "parametrizations", ()):
        return owner.get_submodule(f"parametrizations.{leaf}")
    return owner if leaf == "weight" and leaf not in owner._buffers else _MISSING


def _upcast(logits: Tensor) -> Tensor:
    return logits if logits.dtype == torch.float64 else logits.float()


def _refuse_if_unnormalised(projection: Projection, size: int) -> None:
    """Refuse a projection that forgets its logarithm, as its figures would look wonderful."""
    logits = torch.linspace(-1, 1, size)[None]
    total = projection.log_probs(logits).exp().sum().item()
    if abs(total - 1) > 1e-3:
        raise LmloomError(
            f"{type(projection).__name__}.log_probs must give log-probabilities, but their "
            f"exponentials sum to {total:g}"
        )


@contextlib.contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, after which the model is as its owner had it."""
    device = current(model.device) if isinstance(model, Network) else contextlib.nullcontext()
    with collecting(pass_on=1), evaluation_mode(model), torch.no_grad(), true_float32(), device:
        yield
