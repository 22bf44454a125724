"""Small layers that several towers use."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from recsys.ops.activation import activate
from recsys.ops.dense import Linear
from recsys.ops.dropout import Dropout
from recsys.ops.windows import Windows


def mlp(inputs: int, hidden: Sequence[int], outputs: int, dropout: float = 0.0) -> nn.Sequential:
    widths = [inputs, *hidden]
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [Linear(before, after), nn.ReLU(inplace=True), Dropout(dropout)]
    return nn.Sequential(*layers, Linear(widths[-1], outputs))


def near_identity(heads: int, rows: int, columns: int) -> nn.Parameter:
    """[H, rows, columns] projections under which like attends to like from the first step.

    A little noise lets the heads part ways.
    """
    return nn.Parameter(torch.eye(rows, columns) + 0.02 * torch.randn(heads, rows, columns))


class ActivationUnit(nn.Module):
    """MLP([e_j ; q ; e_j - q ; e_j * q]) with one hidden layer: [M, D], [R, D] -> [R, T]."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.first = nn.Linear(4 * width, hidden)
        self.last = nn.Linear(hidden, 1)

    def forward(self, events: Tensor, windows: Windows, query: Tensor) -> Tensor:
        # Given the query the first layer is linear in the event: the four parts are never joined.
        of_event, of_query, of_difference, of_product = self.first.weight.T.chunk(4)  # [D, hidden]
        layer = torch.stack([of_event + of_difference, of_product])
        bias = torch.addmm(self.first.bias, query, of_query - of_difference)
        return activate(events, windows, query, layer, bias, self.last.weight[0]) + self.last.bias
