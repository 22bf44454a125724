"""Matrix factorisation, as in BPR (Rendle et al., UAI 2009): the user's vector, and no history."""

from torch import nn

from recsys.config import Settings
from recsys.errors import UserError
from recsys.model.context import Context
from recsys.model.tower import Interest, Shapes, Tower


class UserFactors(Tower):
    sees_candidate = False

    def __init__(self, config: Settings, shapes: Shapes) -> None:
        super().__init__()
        if not shapes.user:
            raise UserError("it needs a vector of the user: set features.user_id=true")
        self.width = shapes.item
        # Features make the two sides' widths differ. The map starts as the identity.
        self.as_item = nn.Linear(shapes.user, shapes.item, bias=False)
        nn.init.eye_(self.as_item.weight)

    def forward(self, context: Context) -> Interest:
        user = self.as_item(context.user)
        return Interest(user, context.batch.seen, user)
