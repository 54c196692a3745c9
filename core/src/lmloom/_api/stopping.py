"""Whether a model that is to be tuned on conversations can learn to end its turn."""

import torch
from torch import Tensor

from lmloom._api.model import Model
from lmloom._data.splits import Split, TextSplit
from lmloom._errors import LmloomError
from lmloom._inference.examples import chat_template
from lmloom._interfaces.conversation import Conversation
from lmloom._interfaces.example import ExampleData
from lmloom._model.weights import HOLLOW

# In SmolLM2-135M, a row that was never trained lies 0.02 from its nearest neighbour, in units of
# the usual row's distance from the mean. Tuning for chat makes that 0.2, and a word has 0.9.
_ALIKE = 0.08
_SAMPLE = 4096  # rows


def refuse_unless_able_to_stop(model: Model, train: Split) -> None:
    """A frozen output matrix can predict the end of a turn only if it has learned to already."""
    spec, tokenizer = model.spec, model.tokenizer
    if HOLLOW.get() or not isinstance(spec.data, ExampleData) or spec.head.outputs != "tokens":
        return
    assert isinstance(train, TextSplit)
    matrix = model.output_matrix
    if matrix.requires_grad or not isinstance(next(train.rows(), None), Conversation):
        return
    if _is_untrained(matrix, ending := chat_template().ending(tokenizer)):
        name = next((k for k, i in tokenizer.special_ids.items() if i == ending), ending)
        advice = (
            "Set embeddings = true in the LoRA's table, or start from the model's chat version."
            if spec.model.freeze is None
            else "Leave out model.freeze, or set model.tie = false."
        )
        raise LmloomError(
            f"the tuned model would never stop: its template ends a turn with {name}, which "
            f"model.from was never trained to predict, and the output matrix is frozen. {advice}"
        )


def _is_untrained(matrix: Tensor, symbol: int) -> bool:
    """Tokens that never came got the same gradients. So the row is another's, the mean or zero."""
    row, sample = matrix[symbol], matrix[:: max(len(matrix) // _SAMPLE, 1)]
    distances = torch.cdist(row[None], matrix, compute_mode="donot_use_mm_for_euclid_dist")[0]
    distances[symbol] = min(row.norm(), (row - matrix.mean(0)).norm())
    return bool(distances.min() < _ALIKE * (sample - sample.mean(0)).norm(dim=1).median())
