"""The click head: an MLP over the interests, the candidate and the profile."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recsys.config import HeadConfig
from recsys.model.context import Context
from recsys.model.layers import mlp
from recsys.model.tower import Interest, Shapes


def click_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """[R, L] binary cross-entropy; zero where a label is missing."""
    targets = labels.nan_to_num().to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * ~labels.isnan()


class ClickHead(nn.Module):
    def __init__(self, config: HeadConfig, shapes: Shapes, widths: Sequence[int]) -> None:
        super().__init__()
        self.cross = config.cross
        # `click` is the main label's loss, whatever a further label is called.
        further = ("click_label" if name == "click" else name for name in shapes.inputs.labels[1:])
        self.loss_names = ("click", *further)
        inputs = sum(widths) + shapes.item * (1 + config.cross * len(widths)) + shapes.profile
        self.mlp = mlp(inputs, config.hidden, len(self.loss_names), config.dropout)

    def forward(
        self, context: Context, interests: Sequence[Interest]
    ) -> tuple[Tensor, dict[str, Tensor], None]:
        """The logits [R, labels] and, in training, each label's losses [R]. It has no query."""
        parts = [interest.vector for interest in interests]
        if self.cross:
            parts += [interest.pooled * context.candidate for interest in interests]
        logits = self.mlp(torch.cat([*parts, context.candidate, context.profile], 1))
        if not self.training:
            return logits, {}, None
        losses = click_losses(logits, context.batch.labels).unbind(1)
        return logits, dict(zip(self.loss_names, losses, strict=True)), None
