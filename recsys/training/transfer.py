"""Copying a batch to a GPU while the step before it runs."""

from functools import cache
from typing import Any

import torch

from recsys.data.batch import Batch


def beside_step(batch: Batch, device: torch.device) -> Batch:
    """Through pinned memory, on a stream of its own. Only the calling thread waits for it."""
    stream = _side_stream(device)

    def move(value: Any) -> Any:
        moved = value.pin_memory().to(device, non_blocking=True)
        moved.record_stream(torch.cuda.default_stream(device))  # or the next copy may overwrite it
        return moved

    with torch.cuda.device(device), torch.cuda.stream(stream):
        batch = batch.moved(move)
    stream.synchronize()
    return batch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
