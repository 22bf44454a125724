"""Where the GPU's paths are tested: on a GPU if there is one, and else on the CPU."""

import copy
import os
from dataclasses import replace

import numpy as np
import torch

from tests.bench import histories, requests, some_requests

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PATHS = ["torch", "triton"] if DEVICE.type == "cuda" or INTERPRETED else ["torch"]


def some_batch(model, lengths=(0, 3, 101, 700), each=4):
    log = histories(list(lengths))
    rows = requests(log, *some_requests(log, each))
    return model.batch(log, replace(rows, shared=np.arange(1, 9, dtype=np.int32)))


def moved(model, device):
    """A copy on the device, set to train without dropout, whose draws differ between devices."""
    other = copy.deepcopy(model)
    other.model.to(device).train()
    for module in other.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.eval()
    weights = {k: w.detach().to(device).requires_grad_() for k, w in model.tables.weights.items()}
    other.tables = replace(model.tables, weights=weights)
    return other


def step(model, batch, halved=False):
    """The logits, the losses and every gradient."""
    device = batch.now.device.type
    with torch.autocast(device, torch.bfloat16, halved):
        output = model.run(batch)
    loss = sum(each.float().sum() for each in output.losses.values())
    return model.gradients(loss) | {"logits": output.logits, **output.losses}


def on_host(results):
    return {name: tensor.detach().cpu().double() for name, tensor in results.items()}
