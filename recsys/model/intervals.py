"""TiSASRec's time intervals, in units of the smallest gap so far. Times stay int64."""

import torch
from torch import Tensor

_NO_GAP = torch.iinfo(torch.int64).max


def scaled_intervals(times: Tensor, most: int) -> Tensor:
    """[S, T] -> [S, T, T]: from event j to event i, in i's unit and at most `most`."""
    return _scaled(times[:, :, None] - times[:, None], _units(times)[:, :, None], most)


def scaled_gaps(times: Tensor, most: int) -> Tensor:
    """[S, T] -> [S, T]: the same, only from each event's predecessor."""
    return _scaled(_gaps(times), _units(times), most)


def _gaps(times: Tensor) -> Tensor:
    return times.diff(dim=1, prepend=times[:, :1]).abs_()


def _units(times: Tensor) -> Tensor:
    """The smallest non-zero gap up to each event. Over a whole sequence it would see the future."""
    gaps = _gaps(times)
    return gaps.masked_fill_(gaps == 0, _NO_GAP).cummin(1).values


def _scaled(intervals: Tensor, units: Tensor, most: int) -> Tensor:
    return intervals.abs_().div_(units, rounding_mode="trunc").clamp_(max=most)
