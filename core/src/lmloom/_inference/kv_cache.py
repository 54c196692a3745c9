"""Contexts that grow by a token at a time, each encoded once where the encoder has a state."""

import math

import torch
from torch import Tensor

from lmloom._inference.context import batch_tokens, half_window
from lmloom._interfaces.batch import Layout
from lmloom._interfaces.state import State, map_state
from lmloom._model.network import Network, inference


class KVCache:
    """Rows of one length, so that no encoder ever has to step over padding."""

    def __init__(self, model: Network, ids: Tensor, prefixes: list[int]) -> None:
        self.model = model
        self.prefixes = torch.tensor(prefixes)  # inputs of the window that are a prompt
        self.prompted = max(prefixes) > 1
        self.window = ids.to(model.device)  # [rows, time]
        self.state: State = None
        self.encoded = 0  # tokens of the window that the state stands for

    def logits(self) -> Tensor:
        """Those of each row's next token. Call it once after appending."""
        with inference(self.model):
            hidden = (
                self._step_recurrent()
                if self.model.spec.encoder.recurrent
                else self._step_windowed()
            )
            return self.model.logits(hidden[:, -1])

    def append(self, ids: list[int], rows: list[int]) -> None:
        """Go on with `rows` alone, each followed by its token in `ids`."""
        if rows != list(range(len(self.window))):
            own = self.window, self.prefixes, self.state
            self.window, self.prefixes, self.state = map_state(lambda t: t[rows], own)
        self.window = torch.cat([self.window, self.window.new_tensor(ids)[:, None]], dim=1)

    def _step_recurrent(self) -> Tensor:
        for ids in self.window.split(batch_tokens(self.model), dim=1):
            hidden, self.state = self.model.advance(ids, self.state)
        self.window = self.window[:, :0]
        return hidden

    def _step_windowed(self) -> Tensor:
        excess, half = self.window.shape[1] - self.model.spec.model.context, half_window(self.model)
        if excess > 0:
            moves = math.ceil(excess / half)
            self.window, self.state = self.window[:, moves * half :], None
            self.prefixes -= moves * half
        if self.model.spec.encoder.direction == "prefix" and self.prefixes.max() > self.encoded:
            self.state = None  # A prompt has grown, and its start sees that.
        start = 0 if self.state is None else self.encoded
        prefix = (self.prefixes - start).clamp(min=0).to(self.model.device)
        layout = Layout(prefix=prefix if self.prompted else None)
        hidden, self.state = self.model.advance(self.window[:, start:], self.state, layout)
        self.encoded = self.window.shape[1]
        return hidden
