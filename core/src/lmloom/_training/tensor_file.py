"""Writes a safetensors file one tensor at a time. The library's writer needs them all at once."""

import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from lmloom._runtime.shards import whole

_OTHER_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], texts: Mapping[str, str]) -> None:
    """The header has the `texts`, and under "checksums" one for each tensor and text."""
    places, end = {}, 0
    for name in _order(tensors):
        tensor, start = tensors[name], end
        end += tensor.numel() * tensor.element_size()
        form = {"dtype": _name_of(tensor.dtype), "shape": [*tensor.shape]}
        places[name] = form | {"data_offsets": [start, end]}

    def header() -> bytes:
        metadata = {**texts, "checksums": json.dumps(checksums)}
        return json.dumps({"__metadata__": metadata, **places}).encode()

    checksums = dict.fromkeys(tensors, 2**32) | {key: checksum(texts[key]) for key in texts}
    room = -(-len(header()) // 8) * 8  # No checksum has more digits than its stand-in.
    with path.open("wb") as file:
        file.seek(8 + room)
        for name, tensor in gathered(tensors):
            checksums[name] = checksum(tensor := tensor.cpu())
            file.write(_bytes(tensor))
        file.seek(0)
        file.write(struct.pack("<Q", room) + header().ljust(room))


def gathered(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each whole, in the file's order. Any process that holds shards of them has to follow."""
    return ((name, whole(tensors[name])) for name in _order(tensors))


def checksum(value: Tensor | str) -> int:
    if isinstance(value, str):
        return zlib.crc32(value.encode())
    return zlib.crc32(_bytes(value), checksum(f"{value.dtype} {[*value.shape]}"))


def _name_of(dtype: torch.dtype) -> str:
    """Most are a letter and the bits, as F32 and U8."""
    letter = str(dtype).removeprefix("torch.")[0].upper()
    return _OTHER_DTYPES.get(dtype, f"{letter}{8 * dtype.itemsize}")


def _order(tensors: Mapping[str, Tensor]) -> list[str]:
    """With the widest types first, every tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data
