"""A running mean of the dense weights. It lives in the optimizer's state, and is saved with it."""

import torch
from torch.optim import Optimizer

SPARE = "spare"  # the mean while training, and the trained weights while the mean is in use
_POWER = 10  # step n weighs as n^9, which favours about the last tenth of a run of any length


@torch.no_grad()
def update(optimizer: Optimizer, step: int) -> None:
    for weight, state in optimizer.state.items():
        if SPARE not in state:
            state[SPARE] = weight.detach().clone()
        state[SPARE].lerp_(weight, _POWER / (step + _POWER))


@torch.no_grad()
def swap(optimizer: Optimizer) -> None:
    for weight, state in optimizer.state.items():
        if SPARE in state:
            held = weight.detach().clone()
            weight.copy_(state[SPARE])
            state[SPARE] = held
