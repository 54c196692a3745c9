"""What a pass may leave behind in a module: its buffers, and attributes such as counters."""

import collections
from typing import Any

from torch import Tensor, nn

_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}


class Snapshot:
    """All that a module and those inside it hold now, but for their parameters and their modes.

    It looks inside lists, tuples, dicts and sets, and not inside any other object.
    """

    def __init__(self, module: nn.Module) -> None:
        self._attributes = {each: _attributes(each) for each in module.modules()}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[Tensor, Tensor] = {}
        for attributes in self._attributes.values():
            self._keep(tuple(attributes.values()))

    def _keep(self, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            self._tensors[value] = value.detach().clone()
        elif isinstance(value, tuple):
            for item in value:
                self._keep(item)
        elif isinstance(value, list | dict | set | collections.deque) and (
            id(value) not in self._containers
        ):
            items = dict(value) if isinstance(value, dict) else list(value)
            self._containers[id(value)] = value, items
            self._keep(tuple(items.values() if isinstance(items, dict) else items))

    def restore(self) -> None:
        """Each is the same object as it was, with the same contents."""
        for module, attributes in self._attributes.items():
            for name in _attributes(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)
        for container, items in self._containers.values():
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(items)
        for tensor, values in self._tensors.items():
            if tensor.shape != values.shape:
                tensor.data = values.clone()
            elif 0 not in tensor.stride():  # An expanded tensor cannot be written to.
                tensor.data.copy_(values)  # Autograd, which may have saved it, sees no change.


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
