"""The next-item head: a query for each row, against which any item's vector can be scored."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recsys.config import HeadConfig
from recsys.data.sources import Source
from recsys.model.context import Context
from recsys.model.layers import mlp
from recsys.model.tower import Interest, Shapes
from recsys.ops.dropout import Dropout
from recsys.ops.indexed import gather
from recsys.ops.softmax import shared_softmax_loss


class Similarity:
    """Each kind is an inner product of a query and a key, so one product ranks all items.

    By distance, β - |q - e|² ranks as [1 ; 2q]·[β - |e|² ; e]; a vector's first number is its β.
    """

    def __init__(self, config: HeadConfig) -> None:
        self.kind, self.temperature = config.similarity, config.temperature

    def query(self, interest: Tensor) -> Tensor:
        if self.kind == "cosine":
            return _unit(interest) / self.temperature
        if self.kind == "distance":
            return F.pad(2 * interest[:, 1:], (1, 0), value=1.0)
        return interest

    def keys(self, vectors: Tensor) -> Tensor:
        if self.kind == "cosine":
            return _unit(vectors)
        if self.kind == "distance":
            bias, point = vectors[:, :1], vectors[:, 1:]
            return torch.cat([bias - point.square().sum(1, keepdim=True), point], 1)
        return vectors

    def scores(self, context: Context, query: Tensor) -> Tensor:
        """[R, 1], of the candidates."""
        return (query * self.keys(context.candidate)).sum(1, keepdim=True)

    def losses(self, context: Context, query: Tensor, scores: Tensor) -> Tensor:
        """[R] cross-entropy of the candidate against the batch's shared items."""
        batch, count = context.batch, len(context.batch.shared)
        columns = batch.shared.new_full((len(context.items),), count)
        columns[batch.shared] = torch.arange(count, device=columns.device)
        shared = self.keys(gather(context.items, batch.shared))
        return shared_softmax_loss(query, shared, scores[:, 0], columns[batch.candidate])


def _unit(vectors: Tensor) -> Tensor:
    """Of length 1. A zero vector stays zero, and its gradient stays moderate."""
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-4).rsqrt()


class NextItemHead(nn.Module):
    """The mean of the interests and a bias; with `hidden`, plus MLP([interests ; user])."""

    loss_names = ("next_item",)

    def __init__(self, config: HeadConfig, shapes: Shapes, widths: Sequence[int]) -> None:
        super().__init__()
        self.similarity = Similarity(config)
        self.bias = nn.Parameter(torch.zeros(shapes.item))  # all that an empty history gets
        self.dropout, self.mlp = Dropout(config.dropout), None
        if config.hidden:
            self.mlp = mlp(sum(widths) + shapes.user, config.hidden, shapes.item, config.dropout)

    def forward(
        self, context: Context, interests: Sequence[Interest]
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The candidate's score [R, 1], in training the losses [R], and the query [R, D]."""
        interest = self.bias + mean_of(interests)
        if self.mlp is not None:
            # Of the profile, the user's part only: the rest tells of the candidate.
            joined = torch.cat([*(each.vector for each in interests), context.user], 1)
            interest = interest + self.mlp(self.dropout(joined))
        query = self.similarity.query(interest)
        scores = self.similarity.scores(context, query)
        if not self.training:
            return scores, {}, query
        return scores, {"next_item": self.similarity.losses(context, query, scores)}, query


def mean_of(interests: Sequence[Interest]) -> Tensor:
    return torch.stack([interest.pooled for interest in interests]).mean(0)


def item2vec(context: Context, window: Source) -> Tensor:
    """Skip-gram: one item of the window, picked at random, is to predict the candidate.

    It is scaled as a tower's state is, so that the vectors come out at the size that suits those.
    """
    history = context.history(window)
    items = gather(context.items, history.slots_at(history.sample(1)[:, 0]))
    return F.rms_norm(items, items.shape[1:], eps=1e-6)
