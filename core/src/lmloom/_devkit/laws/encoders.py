"""The laws of encoders."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from lmloom._devkit.laws.activations import ActivationBench
from lmloom._devkit.laws.law import law, require, require_same
from lmloom._devkit.laws.stand_ins import CONTEXT, Table
from lmloom._inference.decoding import Frontier, Hypothesis, Processor
from lmloom._interfaces.batch import Layout, map_state, tensors_in
from lmloom._interfaces.encoder import Encoder


@attrs.define
class EncoderBench(ActivationBench):
    part: Encoder

    @law("what `forward` returns, `output_width`, and whether inputs have `blueprint.width`")
    def shapes(self) -> None:
        """It returns [batch, time, output width] and a state whose tensors are batch-first."""
        for width in (None, 129) if self.part.any_input_width else (None,):
            model = self.model(model={"embedding": Table(width)})
            for rows, time in ((3, CONTEXT), (1, 1), (2, 5)):
                inputs = model.embedding(ids := self.ids(model, rows, time))
                result = model.encoder(inputs, Layout(ids=ids), None)
                story = f"for inputs of {list(inputs.shape)}"
                paired = isinstance(result, tuple) and len(result) == 2
                require(paired, f"{story} it returns no pair of outputs and state")
                shape, wanted = list(result[0].shape), [rows, time, self.part.output_width]
                require(shape == wanted, f"{story} the outputs are {shape}, not {wanted}")
                tensors: list[Tensor] = []
                tensors.extend(tensors_in(result[1]))
                for shape in (list(tensor.shape) for tensor in tensors):
                    require(shape[:1] == [rows], f"{story} the state has a tensor of {shape}")

    @law("what the state leaves out, and where positions and masks start after it")
    def stepping(self) -> None:
        """Tokens fed a few at a time with the state give one pass's outputs, in any row order."""
        model = self.model()
        sizes = [5, 1, 6, 1, *[2 * CONTEXT] * self.part.recurrent]
        ids, state, start = self.ids(model, time=sum(sizes)), None, 0
        whole = model.advance(ids)[0]
        for size in sizes:
            span = slice(start, start + size)
            outputs, state = model.advance(ids[:, span], state)
            if state is None and not start:
                require(not self.part.recurrent, "it claims to be recurrent, but returns no state")
                return
            story = f"[row, time, feature] for {size} more after the state of {start} tokens"
            require_same(story, whole[:, span], outputs)
            ids, whole, state = map_state(lambda tensor: tensor[[1, 2, 0]], (ids, whole, state))
            start += size

    @law("how `layout.prefix` enters the mask", applies=lambda bench: bench.is_causal)
    def prefix(self) -> None:
        """Unless bidirectional, it sees no later token beyond each row's own prefix."""
        model, lengths = self.model(), [4, 9, 1]
        ids, layout = self.ids(model), Layout(prefix=torch.tensor(lengths))
        whole = model.advance(ids, None, layout)[0]
        for row, length in enumerate(lengths):
            for end in (length, length + 2):
                alone = model.advance(
                    ids[row, None, :end], None, Layout(prefix=torch.tensor([length]))
                )
                story = (
                    f"[time, feature] of {end} tokens with a prefix of {length}, when more follow"
                )
                require_same(story, alone[0][0], whole[row, :end])

    @law(
        "places that come from `arange` or a shape, and not from `layout.positions`",
        applies=lambda bench: "positions" in bench.part.honours,
    )
    def positions(self) -> None:
        """If it honours positions, each row may have its own, and by default they count from 0."""
        model, places = self.model(), torch.arange(5)[None]
        ids, positions = self.ids(model, time=5), torch.cat([places, 3 * places, places + 7])
        together = model.advance(ids, None, Layout(positions=positions))[0]
        for row, own in enumerate(positions):
            layout = Layout(positions=own[None] if row else None)
            story = f"[time, feature] at the positions {own.tolist()}, beside rows at others"
            require_same(story, model.advance(ids[row, None], None, layout)[0][0], together[row])

    @law(
        "sums and shifts along time that ignore `layout.documents`",
        applies=lambda bench: "documents" in bench.part.honours,
    )
    def documents(self) -> None:
        """If it honours documents, each of those in one row gets the outputs that it gets alone."""
        model, lengths = self.model(), [6, 1, 8]
        ids = self.ids(model, rows=1, time=sum(lengths))
        layout = Layout(documents=torch.repeat_interleave(torch.tensor(lengths))[None])
        alone = torch.cat([model.advance(each)[0] for each in ids.split(lengths, 1)], 1)
        story = f"[row, time, feature] of documents of {lengths} tokens in one row"
        require_same(story, alone, model.advance(ids, None, layout)[0])

    @law(
        "a state that grows or holds a Python number, and whatever takes one row's place for all",
        applies=lambda bench: "capacity" in bench.part.honours and bench.is_causal,
    )
    def capacity(self) -> None:
        """If it honours capacity, rows at different positions share a step that can be replayed."""
        model, prompts = self.model(), [2, 5, 4]
        ids = self.ids(model)
        ids[ids == model.tokenizer.eos] = 0  # It would end its row.
        layout = Layout(prefix=None if self.part.recurrent else torch.tensor(prompts))
        with torch.no_grad():
            hidden = model.advance(ids, None, layout)[0]
            whole = model.logits(hidden.flatten(0, 1)).unflatten(0, ids.shape)

        class Checking(Processor):
            def adjust_logits(self, logits: Tensor, hypotheses: Sequence[Hypothesis]) -> Tensor:
                story = f"[row, symbol] of the logits after {places[1]} tokens, in one batch"
                require_same(story, whole.roll(1, 1)[places], logits)
                return logits

        # Under a hook the engine makes no check of its own, and so cannot step round a fault.
        model.register_forward_hook(lambda *_: None)
        starts = [ids[row, :size].tolist() for row, size in enumerate(prompts)]
        frontier = Frontier(model, starts, CONTEXT, processors=[Checking()], bos=False, rows=3)
        for step in range(4):
            places = [0, 1, 2], [size + step for size in prompts]
            frontier.log_probs()
            frontier.advance(frontier.extend(range(3), ids[places]))

    @law(
        "tables of `blueprint.context` rows. With one, declare `extrapolates = False`",
        applies=lambda bench: bench.part.extrapolates,
    )
    def lengths(self) -> None:
        """If it extrapolates, it reads a text of several times its context."""
        model = self.model()
        outputs = model.advance(self.ids(model, time=3 * CONTEXT))[0]
        require(outputs.isfinite().all(), f"the outputs for {3 * CONTEXT} tokens are not finite")

    @law("`bound`, and the last step of `forward`")
    def bound(self) -> None:
        """No output is longer than the `bound` that it claims."""
        model = self.model()
        bound = self.part.bound(model.encoder)
        for scale in (1, 30, 1000) if bound != math.inf else ():
            inputs = scale * torch.randn(8, CONTEXT, self.part.width)
            norm = model.encoder(inputs, Layout(ids=self.ids(model, 8)), None)[0].norm(dim=-1).max()
            story = f"inputs of about {scale} give an output of norm {norm:.4g}"
            require(norm <= bound * (1 + 1e-4), f"{story}, and the bound is {bound:.4g}")

    @law("a module that is never called, `detach`, and steps with no slope such as argmax")
    def gradients(self) -> None:
        """Every parameter gets a gradient, and it is finite."""
        self.require_gradients()
