"""A row may hold several documents only if the model really keeps them apart."""

import torch
from torch import Tensor

from lmloom._errors import LmloomError
from lmloom._interfaces.batch import Layout
from lmloom._model.network import Network, inference
from lmloom._runtime.devices import RNG_LOCK
from lmloom._training.experiments import undone, with_noise_for_zeros

_LONGEST = 16  # tokens


def refuse_if_documents_mix(model: Network) -> None:
    """An encoder answers for itself, but not for a regularizer or an embedding that mixes time."""
    time = min(model.spec.model.context, _LONGEST)
    ids, other = torch.randint(model.tokenizer.size, (2, 1, time), generator=torch.Generator())
    second = torch.arange(time)[None] >= time // 2
    documents = second.long().to(model.device)

    def outputs(ids: Tensor) -> Tensor:
        with RNG_LOCK, undone(model.device, model), inference(model):
            hidden = model.advance(ids.to(model.device), None, Layout(documents=documents))[0]
        return hidden.cpu()

    with with_noise_for_zeros(model.parameters()):
        before = outputs(ids)
        for same in (second, ~second):
            after = outputs(ids.where(same, other))
            if (after - before)[same].norm() > 1e-4 * before[same].norm():
                raise LmloomError(
                    "data.pack: in this model the documents of a row see each other, as a part "
                    "mixes positions and ignores layout.documents. Set data.pack = false."
                )
