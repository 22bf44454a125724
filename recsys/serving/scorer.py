"""Requests to scores, through the trainer's own batches and towers."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recsys.data.batch import Batcher
from recsys.data.rows import Rows
from recsys.data.sources import learned_by_user
from recsys.data.store import Histories
from recsys.ops.noise import keyed
from recsys.serving.bundle import Bundle
from recsys.serving.requests import ScoreRequest, parse


class Scorer:
    def __init__(self, bundle: str | Path) -> None:
        self.bundle = Bundle(bundle)
        self._learned = learned_by_user(self.bundle.model.inputs.sources, self.bundle.learned)

    @torch.no_grad()
    def score(self, request: Mapping[str, Any] | str) -> dict[str, Any]:
        asked, bundle = parse(ScoreRequest, request), self.bundle
        if not asked.candidates:
            return {"scores": []}
        codec, stored = bundle.dataset.codec, bundle.dataset.histories
        user = int(codec.users.encode([asked.user_id or ""])[0])
        if asked.history is None:
            own = slice(*stored.offsets[user : user + 2])
            codes = {name: column[own] for name, column in stored.codes.items()}
            unchanged = own.stop - own.start
            events = Histories(np.array([0, unchanged]), stored.item[own], stored.time[own], codes)
        else:
            events, unchanged = codec.events(asked.history), 0
        learned = self._learned(user if unchanged else 0)
        batcher = Batcher(bundle.model.inputs, events, bundle.dataset.catalog, learned)
        batcher.extend(unchanged, lambda ids: bundle.tables.look_up(batcher.item_bags(ids)).numpy())
        now = time.time_ns() if asked.timestamp is None else codec.time(asked.timestamp)
        item = codec.items.encode(asked.candidates)
        each = np.ones(len(item), np.int64)
        context = {name: codes[item] for name, codes in bundle.item_context.items()}
        context |= {name: code * each for name, code in codec.context(asked.context).items()}
        rows = Rows(
            user=0 * each,
            user_id=user * each,
            cut=events.time.searchsorted(now) * each,
            time=now * each,
            item=item,
            codes=context,
            noise=keyed(user) * each,
            groups=np.array([0, len(item)]),
        )
        batch = batcher(rows)
        logits = bundle.model(batch, bundle.tables.embed(batch)).logits
        return {"scores": logits[:, 0].sigmoid().tolist()}
