"""Safetensors files that are filled a block at a time, which the library itself cannot do."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from recsys.data.store import Array

_TYPES: dict[str, np.dtype] = {"F32": np.dtype("<f4"), "I8": np.dtype("i1")}


class TensorFile:
    """Starts as zeros. Name wider types first, so that every tensor is aligned."""

    def __init__(self, path: Path, tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> None:
        self._path, self._header, end = path, {}, 0
        for name, (kind, shape) in tensors.items():
            start, end = end, end + math.prod(shape) * _TYPES[kind].itemsize
            self._header[name] = {"dtype": kind, "shape": shape, "data_offsets": (start, end)}
        text = json.dumps(self._header).encode()
        text += b" " * (-(8 + len(text)) % 64)  # rows then start on cache lines
        self._start = 8 + len(text)
        with path.open("xb") as file:
            # Reserved now, as a full disk kills a process that writes through a memory map.
            os.posix_fallocate(file.fileno(), 0, self._start + end)
            file.write(len(text).to_bytes(8, "little") + text)

    def write(self, name: str, block: Array, *place: range) -> None:
        """Put `block` at a range of each axis. The map is dropped at once, with what it held."""
        entry: dict = self._header[name]
        offset = self._start + entry["data_offsets"][0]
        whole = np.memmap(self._path, _TYPES[entry["dtype"]], "r+", offset, entry["shape"])
        whole[tuple(slice(axis.start, axis.stop, axis.step) for axis in place)] = block
