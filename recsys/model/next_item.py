"""The next-item head: a query for each row, against which any item's vector can be scored."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recsys.config import HeadConfig
from recsys.data.sources import Source
from recsys.model.context import Context
from recsys.model.layers import mlp
from recsys.model.tower import Interest, Shapes
from recsys.ops.indexed import gather
from recsys.ops.softmax import shared_softmax_loss


class NextItemHead(nn.Module):
    """The mean of the interests and a bias; with `hidden`, plus MLP([interests ; user])."""

    loss_names = ("next_item",)

    def __init__(self, config: HeadConfig, shapes: Shapes, widths: Sequence[int]) -> None:
        super().__init__()
        self.similarity, self.temperature = config.similarity, config.temperature
        self.bias = nn.Parameter(torch.zeros(shapes.item))  # all that an empty history gets
        self.dropout, self.mlp = nn.Dropout(config.dropout), None
        if config.hidden:
            self.mlp = mlp(sum(widths) + shapes.user, config.hidden, shapes.item, config.dropout)

    def forward(
        self, context: Context, interests: Sequence[Interest]
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The candidate's score [R, 1], in training the losses [R], and the query [R, D]."""
        query = self._query(context, interests)
        logits = (query * self.keys(context.candidate)).sum(1, keepdim=True)
        losses = {"next_item": softmax_losses(context, query, self.keys)} if self.training else {}
        return logits, losses, query

    def _query(self, context: Context, interests: Sequence[Interest]) -> Tensor:
        """Of the profile it reads the user's part only: the rest tells of the candidate."""
        query = self.bias + mean_of(interests)
        if self.mlp is not None:
            joined = torch.cat([*(interest.vector for interest in interests), context.user], 1)
            query = query + self.mlp(self.dropout(joined))
        if self.similarity == "cosine":
            return _unit(query) / self.temperature
        if self.similarity == "distance":
            return F.pad(2 * query[:, 1:], (1, 0), value=1.0)
        return query

    def keys(self, vectors: Tensor) -> Tensor:
        """[n, D] -> [n, D]: an item's score is the inner product of its key with the query.

        By distance, β - |q - e|² ranks as [1 ; 2q]·[β - |e|² ; e]; a vector's first number is β.
        """
        if self.similarity == "cosine":
            return _unit(vectors)
        if self.similarity == "distance":
            bias, point = vectors[:, :1], vectors[:, 1:]
            return torch.cat([bias - point.square().sum(1, keepdim=True), point], 1)
        return vectors


def _unit(vectors: Tensor) -> Tensor:
    """Of length 1. A zero vector stays zero, and its gradient stays moderate."""
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-4).rsqrt()


def softmax_losses(
    context: Context, query: Tensor, keys: Callable[[Tensor], Tensor] = lambda vectors: vectors
) -> Tensor:
    """[R] cross-entropy of the candidate against the batch's shared items."""
    batch, count = context.batch, len(context.batch.shared)
    columns = batch.shared.new_full((len(context.items),), count)
    columns[batch.shared] = torch.arange(count, device=columns.device)
    shared = keys(gather(context.items, batch.shared))
    own = (query * keys(context.candidate)).sum(1)
    return shared_softmax_loss(query, shared, own, columns[batch.candidate])


def mean_of(interests: Sequence[Interest]) -> Tensor:
    return torch.stack([interest.pooled for interest in interests]).mean(0)


def item2vec_query(context: Context, window: Source) -> Tensor:
    """Skip-gram: one item of the window, picked at random, is to predict the candidate.

    It is scaled as a tower's state is, so that the vectors come out at the size that suits those.
    """
    history = context.history(window)
    items = gather(context.items, history.slots_at(history.sample(1)[:, 0]))
    return F.rms_norm(items, items.shape[1:], eps=1e-6)
