"""Finds tensors that are left on the CPU without a GPU: the meta device stands in for one."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch.overrides import TorchFunctionMode

from lmloom._devkit.laws.law import Unchecked, Violation, require
from lmloom._interfaces.batch import tensors_in

_MAY_CROSS = {"to", "copy_", "type_as", "view_as", "expand_as", "__getitem__", "__setitem__"}


class _OneDevice(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        tensors = tensors_in(args, kwargs)
        if func.__name__ not in _MAY_CROSS and any(tensor.is_meta for tensor in tensors):
            for tensor in tensors:
                stray = f"a tensor of shape {list(tensor.shape)} on the CPU"
                require(
                    tensor.is_meta or not tensor.ndim, f"off the CPU, {func.__name__} gets {stray}"
                )
        return func(*args, **kwargs or {})


def _no_autocast(*_: object, **__: object) -> contextlib.nullcontext[None]:
    """The meta device has none, not even one to turn off."""
    return contextlib.nullcontext()


@contextlib.contextmanager
def refusing_strays() -> Iterator[None]:
    """Meta tensors have no values, so the search ends at the first step that needs one."""
    try:
        with _OneDevice(), mock.patch("torch.autocast", _no_autocast):
            yield
    except Violation:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
        if re.search("same device|expected device", reason):
            raise Violation(f"off the CPU, it raises {reason}") from None
        raise Unchecked(
            f"There is no GPU, and on the meta device, which has no values, it stops at {reason}"
        ) from None
