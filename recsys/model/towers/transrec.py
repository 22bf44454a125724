"""TransRec (He, Kang and McAuley, RecSys 2017): the last item, moved by the user's vector."""

from recsys.config import Settings
from recsys.model.context import Context
from recsys.model.tower import Interest, Shapes
from recsys.model.towers.bpr_mf import UserFactors


class Translation(UserFactors):
    def __init__(self, config: Settings, shapes: Shapes) -> None:
        super().__init__(config, shapes)
        self.sources = (shapes.recent(1),)

    def forward(self, context: Context) -> Interest:
        history = context.history(*self.sources)
        point = history.embed(history.positions())[:, 0] + self.as_item(context.user)
        return Interest(point, history.lengths, point)
