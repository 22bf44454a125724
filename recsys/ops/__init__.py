"""Operators on plain tensors: each has one signature, a torch path and a compiled CPU path.

Shapes, here and in the model: R rows, H heads, K events chosen for a row, N events in the batch,
U distinct items, O distinct outcomes, B age buckets, D item width, E width of time and outcome.
An index of -1 is padding.
"""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
