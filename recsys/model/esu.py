"""SIM's Exact Search Unit: time-aware multi-head attention of the candidate over chosen events."""

from torch import Tensor, nn

from recsys.model.context import Context, History
from recsys.model.layers import near_identity
from recsys.model.tower import Attention, Interest, Shapes, Tower
from recsys.ops.attention import attend
from recsys.ops.dense import matmul


class ExactSearch(nn.Module):
    """z_j = [e_j ; age_j + outcome_j]; s_j = (W_b z_j)·(W_a e_a); a head is Σ softmax(s)_j z_j."""

    def __init__(self, shapes: Shapes, heads: int) -> None:
        super().__init__()
        event = shapes.item + shapes.time
        self.w_a = near_identity(heads, shapes.item, shapes.item)
        self.w_b = near_identity(heads, shapes.item, event)
        self.width = heads * event

    def forward(self, history: History, positions: Tensor) -> Interest:
        context = history.context
        # Both projections fold into the query, so that no event is ever projected.
        query = by_head(context.candidate, self.w_a.mT @ self.w_b)
        return over_events(history, positions, query, context.outcomes[:, None] + context.ages)


def by_head(vectors: Tensor, matrices: Tensor) -> Tensor:
    """[R, D], [H, D, Z] -> [R, H, Z]."""
    joined = matmul(vectors, matrices.transpose(0, 1).flatten(1))
    return joined.unflatten(1, matrices.shape[::2])


def over_events(
    history: History, positions: Tensor, query: Tensor, crosses: Tensor, bias: Tensor | None = None
) -> Interest:
    """Attend over [item ; cross features]. The interest's vector is the heads' pools, joined.

    Outcomes and ages are few, so one small table, `crosses` [O, B, width], holds every pair.
    """
    items = history.context.items
    cross = history.outcomes_at(positions) * crosses.shape[1] + history.ages_at(positions)
    halves = (items, history.slots_at(positions)), (crosses.flatten(0, 1), cross.clamp_(min=-1))
    pooled, weights = attend(query, *halves, bias)
    return Interest(
        vector=pooled.flatten(1),
        found=(positions >= 0).sum(1),
        pooled=pooled[..., : items.shape[1]].mean(1),
        attention=Attention(history, positions, weights),
    )


class SearchTower(Tower):
    """A search, and then the exact unit. Unless it overrides `forward`, its source searches."""

    def attend_with(self, shapes: Shapes, heads: int) -> None:
        self.esu = ExactSearch(shapes, heads)
        self.width = self.esu.width

    def forward(self, context: Context) -> Interest:
        with context.timed("esu"):
            return self.opened(context.history(*self.sources))

    def opened(self, history: History) -> Interest:
        return self.esu(history, history.positions())
