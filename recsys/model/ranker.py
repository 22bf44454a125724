"""The dense model: towers, a fusion and a head, over embeddings that someone else looked up."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from recsys.config import Config
from recsys.data.batch import Batch
from recsys.data.draws import SAMPLED_LABEL
from recsys.data.inputs import Inputs
from recsys.data.store import Schema
from recsys.errors import UserError, suggest
from recsys.model.context import Context
from recsys.model.head import ClickHead
from recsys.model.next_item import NextItemHead, Similarity, item2vec, mean_of
from recsys.model.tower import Fusion, Interest, Shapes, Tower, build
from recsys.ops.indexed import gather

# For each collection in `Inputs.tables`, its features' sums joined: `item` [U, D], `profile`
# [R, P] and `time` [B, E]. Sharded tables give them in training, and a bundle's in serving.
Embedded = Mapping[str, Tensor]


@dataclass(frozen=True)
class Output:
    logits: Tensor  # [R, labels]
    losses: dict[str, Tensor]  # name -> [R], unweighted; in training only
    interests: dict[str, Interest]  # by tower, and `fusion`
    seconds: dict[str, float]  # by stage
    query: Tensor | None = None  # [R, D] of a next-item model: see `Ranker.item_keys`


class Ranker(nn.Module):
    def __init__(self, config: Config, schema: Schema) -> None:
        super().__init__()
        inputs = Inputs.of(config, schema)
        inputs = replace(inputs, labels=inputs.labels or (SAMPLED_LABEL,))
        self.shapes = shapes = Shapes(
            item=sum(feature.width for feature in inputs.item_parts),
            time=inputs.age.width,
            user=sum(feature.width for feature in inputs.profile if feature.owner == "user"),
            profile=sum(feature.width for feature in inputs.profile),
            max_length=config.history.max_length,
            inputs=inputs,
            schema=schema,
        )
        # Zero, so that an outcome that training never met adds nothing.
        self.outcomes = nn.ParameterList(torch.zeros(f.size, f.width) for f in inputs.outcomes)
        self.outcome_as_item = nn.Linear(shapes.time, shapes.item, bias=False)

        towers = {
            name: build(Tower, part, f"model.towers.{name}", config, shapes)
            for name, part in config.model.towers.items()
        }
        self.names = list(towers)
        self.towers = nn.ModuleList(towers.values())
        parts: dict[str, Tower | Fusion] = dict(towers)
        self.fusion = None
        if config.model.fusion:
            self.fusion = build(Fusion, config.model.fusion, "model.fusion", config, shapes, towers)
            parts["fusion"] = self.fusion
        self.joined = [name for name in parts if not self.fusion or name not in self.fusion.joins]
        self.next_item = config.model.head.type == "next-item"
        if self.next_item:
            _check_blind(parts)
        head = NextItemHead if self.next_item else ClickHead
        self.head = head(config.model.head, shapes, [parts[name].width for name in self.joined])

        # The epochs of each stage that comes before the main one, in order.
        stages = {
            "item2vec": config.train.item2vec_epochs,
            "pretrain": max((tower.pretrain_epochs for tower in towers.values()), default=0),
        }
        self.stages = {name: epochs for name, epochs in stages.items() if epochs}
        self._similarity = Similarity(config.model.head)
        self._item2vec_window = shapes.recent(config.train.item2vec_window)

        sources = [source for part in parts.values() for source in part.sources]
        sources += [self._item2vec_window] * ("item2vec" in self.stages)
        self.inputs = replace(inputs, sources=tuple(dict.fromkeys(sources)))
        names = [name for part in (self.head, *parts.values()) for name in part.loss_names]
        names += self.stages
        self.loss_weights = {name: config.loss.get(name, 1.0) for name in names}
        # A preset's weights stay valid when an override replaces the part that they weigh.
        known = {*names, "click", "gsu", "contrastive", "next_event"}
        for name in config.loss.keys() - known:
            raise UserError(f"loss.{name}: this model has no such loss; {suggest(name, known)}")

    def forward(self, batch: Batch, embedded: Embedded) -> Output:
        context = self.context(batch, embedded)
        if batch.stage in self.stages:
            return self._warm_up(context, batch.stage)
        interests = {n: tower(context) for n, tower in zip(self.names, self.towers, strict=True)}
        if self.fusion is not None:
            interests["fusion"] = self.fusion(context, interests)
        with context.timed("head"):
            logits, losses, query = self.head(context, [interests[name] for name in self.joined])
        for interest in interests.values():
            for name, loss in interest.losses.items():
                losses[name] = losses.get(name, 0) + loss
        return Output(logits, losses, interests, context.seconds, query)

    def scores(self, logits: Tensor) -> Tensor:
        """As they are reported and served: probabilities of clicks, or next items' logits."""
        return logits if self.next_item else logits.sigmoid()

    def item_keys(self, vectors: Tensor) -> Tensor:
        """[n, D] -> [n, D]. A next-item model scores those items as `query @ keys.T`."""
        return self._similarity.keys(vectors)

    def _warm_up(self, context: Context, stage: str) -> Output:
        """Whatever the head, the earlier stages predict the next item, with part of the model."""
        if stage == "item2vec":
            interest = item2vec(context, self._item2vec_window)
        else:
            interest = mean_of([tower(context) for tower in self.towers if tower.pretrain_epochs])
        query = self._similarity.query(interest)
        scores = self._similarity.scores(context, query)
        losses = {stage: self._similarity.losses(context, query, scores)}
        return Output(scores, losses, {}, context.seconds)

    def context(self, batch: Batch, embedded: Embedded) -> Context:
        items, ages = embedded["item"], embedded["time"]
        profile = embedded.get("profile", items.new_zeros(len(batch), 0))
        outcomes = ages.new_zeros(len(batch.outcome_codes), self.shapes.time)
        for table, codes in zip(self.outcomes, batch.outcome_codes.T, strict=True):
            outcomes = outcomes + gather(table, codes.masked_fill(codes == 0, -1))
        return Context(
            batch=batch,
            items=items,
            candidate=gather(items, batch.candidate),
            profile=profile,
            user=profile[:, : self.shapes.user],
            ages=ages,
            outcomes=outcomes,
            outcomes_as_items=self.outcome_as_item(outcomes),
        )


def _check_blind(parts: Mapping[str, Tower | Fusion]) -> None:
    if not parts:
        raise UserError("model.towers: a next-item head needs a tower, such as sasrec")
    for name, part in parts.items():
        if part.sees_candidate:
            raise UserError(
                f"model.head.type: next-item ranks every item with one query, but '{name}' looks "
                "at the candidate; use the click head, or a tower such as sasrec"
            )
