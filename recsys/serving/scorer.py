"""Requests to answers, through the trainer's own batches and towers."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from recsys.data.batch import Batcher
from recsys.data.rows import Rows, cuts, runs_of
from recsys.data.sampler import chunks, shared_costs
from recsys.data.store import Array, Histories
from recsys.errors import UserError
from recsys.model.ranker import Output
from recsys.ops.memory import reuse_freed_memory
from recsys.ops.noise import keyed
from recsys.serving.bundle import Bundle
from recsys.serving.coverage import Coverage
from recsys.serving.explain import explain
from recsys.serving.metrics import Metrics
from recsys.serving.posted import Events, Posted
from recsys.serving.requests import (
    Asked,
    EventsRequest,
    Given,
    RecommendRequest,
    ScoreRequest,
    UserRequest,
    by_role,
    parse,
    posted_events,
)
from recsys.serving.shortlist import Catalogue
from recsys.serving.users import User, Users, part_of

Answer = dict[str, Any]

# The kernels use every core, and one of Numba's thread pools aborts if two threads enter it.
_COMPUTING = threading.RLock()
_WARM_UP_EVENTS = 3000  # enough to be searched and clustered
_ROWS = 1024  # candidates ranked at a time
_EVENTS_A_USER = 10_000  # indexed in about the time that a batch for one user alone costs


class Scorer:
    """One bundle, the events posted since, and a cache of users. Threads may share it."""

    def __init__(self, bundle: str | Path | Bundle, cache_mb: int = 1024) -> None:
        reuse_freed_memory()
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
        self.version, self._codec = self.bundle.version, self.bundle.dataset.codec
        self._settings = self.bundle.dataset.meta.settings
        self._catalogue, self._coverage = Catalogue(self.bundle), Coverage(self.bundle)
        self.posted = Posted(self.bundle.dataset)
        self.users = Users(self.bundle, self.posted, cache_mb << 20)
        self.metrics: Metrics | None = None
        self._bulk_users = 0  # that `score_rows` has met

    def score(self, request: ScoreRequest | Given) -> Answer:
        """`{"scores": [...]}`, one for each candidate."""
        request = parse(ScoreRequest, request)
        asked = self._asked(request, self._codec.items.encode(request.candidates))
        with self._user(request) as user:
            answer = self._answer(request, user, asked)
            if self.metrics:
                self._coverage.sample(
                    self.metrics,
                    user.batcher,
                    len(asked.item),
                    lambda r: self._rows_of(user, asked.take(slice(r, r + 1))),
                )
        return answer

    def score_together(self, requests: Sequence[ScoreRequest]) -> list[Answer]:
        """As `score` gives them, with shared batches. None has a `history` or asks to `explain`."""
        users = pl.Series([request.user_id for request in requests], dtype=pl.String)
        lengths = [len(request.candidates) for request in requests]
        ends, candidates = np.cumsum(lengths)[:-1], [c for r in requests for c in r.candidates]
        items = np.split(self._codec.items.encode(candidates), ends)
        each = [self._asked(*pair) for pair in zip(requests, items, strict=True)]
        contexts = [self._context(asked) for asked in each]
        joined = Asked(
            np.concatenate([asked.time for asked in each]),
            np.concatenate(items),
            {name: np.concatenate([c[name] for c in contexts]) for name in self.bundle.context},
        )
        scores = self.score_rows(users.gather(np.repeat(np.arange(len(users)), lengths)), joined)
        parts = zip(each, np.split(scores, ends), self._codec.users.encode(users), strict=True)
        return [self._worded(asked, part, user=int(code == 0)) for asked, part, code in parts]

    def recommend(self, request: RecommendRequest | Given) -> Answer:
        """`{"items": [...], "scores": [...]}`, the best first."""
        request = parse(RecommendRequest, request)
        for name, value in request.context.items():
            if isinstance(value, list):
                raise UserError(f"context.{name}: one value, as there is no list of candidates")
        one = self._asked(request, np.zeros(1, np.int32))
        with self._user(request) as user:
            past = user.events.item[: user.events.time.searchsorted(one.time[0])]
            items, logits = self._catalogue.best(
                lambda items: self._outputs(user, one.about(items)),
                past,
                request.k,
                request.exclude_seen,
            )
            answer = self._answer(request, user, one.about(items), logits)
        return {"items": self._codec.items.decode(items), **answer}

    def post(
        self, request: EventsRequest | Given, record: Callable[[Events], None] | None = None
    ) -> dict[str, int]:
        """Add `{"events": [...]}` to their users' histories, in memory: all of them or none."""
        events = posted_events(request, self._settings)
        accepted = self.posted.add(events, record) if events else 0
        if self.metrics:
            items = self._codec.items.encode([event["item_id"] for event in events])
            self.metrics.unknown.labels("events").inc(int((items == 0).sum()))
        return {"accepted": accepted, "repeated": len(events) - accepted}

    def score_rows(self, users: pl.Series, asked: Asked) -> Array:
        """[rows, labels] for any users and times. Many stored users share a batch."""
        dataset, logits = self.bundle.dataset, torch.empty(len(users), self.bundle.outputs)
        code = self._codec.users.encode(users).astype(np.int64)
        alone = users.is_in([user for user in users.unique() if user in self.posted]).to_numpy()
        self._bulk_users += users.n_unique()
        # Indexing every history pays only once users have cost as much one by one.
        if self._bulk_users * _EVENTS_A_USER < dataset.meta.events and self._needs_index:
            alone = np.ones(len(users), bool)

        together = np.flatnonzero(~alone)
        together = together[np.lexsort((asked.time[together], code[together]))]
        if len(together):
            batcher, histories = self.bundle.batcher, dataset.histories
            cut = cuts(histories, code, asked.time)
            costs = batcher.cost(cut - histories.offsets[code])
            costs = shared_costs(costs[together], code[together], cut[together])
            for at in chunks(together, costs):
                rows = self._rows(asked.take(at), code[at], code[at], cut[at])
                logits[at] = self._run(batcher, rows).logits
        rows_of = pl.DataFrame({"user": users, "time": asked.time}).with_row_index().filter(alone)
        for user_id, listed in rows_of.sort("time").group_by("user").agg("index").iter_rows():
            at = np.array(listed)
            with self._user(UserRequest.model_construct(user_id=user_id)) as user:
                logits[at] = torch.cat([out.logits for out in self._outputs(user, asked.take(at))])
        return self.bundle.model.scores(logits).numpy()

    def warm_up(self) -> None:
        """Load the compiled kernels, which would otherwise delay the first requests."""
        stored, at = self.bundle.dataset.histories, np.arange(_WARM_UP_EVENTS)
        codes = {name: column.take(at, mode="wrap") for name, column in stored.codes.items()}
        events = Histories(np.array([0, len(at)]), stored.item.take(at, mode="wrap"), at, codes)
        first = self._codec.users.texts(self.bundle.dataset.users_of(at[:1]))[0]
        with _COMPUTING:  # a stored history is read-only, which makes other kernels
            for user in (self.users.supplied(None, events), self.users.take(first)):
                list(self._outputs(user, Asked(user.events.time[-1:], events.item[:1], {})))

    @cached_property
    def _needs_index(self) -> bool:
        """Whether reading histories makes anything that grows with them."""
        inputs, event = self.bundle.model.inputs, part_of(self.bundle.dataset.histories, 0, 1)
        with _COMPUTING:
            one = self.users.supplied(None, event).batcher
            readers = [
                source.open(one.histories, one.catalog, one.learned.get(source.key, {}))
                for source in inputs.sources
            ]
        return inputs.positive_only or any(hasattr(reader, "nbytes") for reader in readers)

    def _asked(self, request: UserRequest, items: Array) -> Asked:
        now = time.time_ns() if request.timestamp is None else self._codec.time(request.timestamp)
        context = {}
        for name, value in request.context.items():
            if isinstance(value, list) and len(value) != len(items):
                raise UserError(f"context.{name}: {len(value)} values for {len(items)} candidates")
            codes = self._codec.feature(name, value if isinstance(value, list) else [value])
            context[name] = np.broadcast_to(codes, len(items))
        return Asked(np.full(len(items), now), items, context)

    @contextmanager
    def _user(self, request: UserRequest) -> Iterator[User]:
        user_id, began = request.user_id or "", time.perf_counter()
        if request.history is not None:
            try:
                events = self._codec.events(by_role(request.history, self._settings))
            except UserError as error:
                raise UserError(f"history: {error}") from None
            with _COMPUTING:
                yield self.users.supplied(user_id, events)
            return
        with _COMPUTING:
            cached, user = user_id in self.users, self.users.take(user_id)
            if self.metrics:
                self.metrics.cache.labels("hit" if cached else "miss").inc()
                self.metrics.stages.labels("history").observe(time.perf_counter() - began)
            yield user
            self.users.keep(user_id, user)

    def _answer(
        self, request: UserRequest, user: User, asked: Asked, ranked: torch.Tensor | None = None
    ) -> Answer:
        parts, explanations = [torch.empty(0, self.bundle.outputs)], []
        if ranked is None or request.explain:
            for output in self._outputs(user, asked):
                parts.append(output.logits)
                if request.explain:
                    explanations += explain(self.bundle.dataset, output)
        answer = self._worded(
            asked,
            self.bundle.model.scores(torch.cat(parts) if ranked is None else ranked).numpy(),
            user=int(request.user_id is not None and user.code == 0),
            history=int((user.events.item == 0).sum()) if request.history else 0,
        )
        return answer | {"explanations": explanations} if request.explain else answer

    def _worded(self, asked: Asked, scores: Array, **counts: int) -> Answer:
        """From [rows, labels] scores, and counts of what else was unknown."""
        main, *others = scores.T.tolist()
        answer: Answer = {"scores": main}
        if others:
            answer["tasks"] = dict(zip(self.bundle.model.inputs.labels[1:], others, strict=True))
        counts |= {
            "candidates": int((asked.item == 0).sum()),
            "context": len(self.bundle.context - {*asked.context, *self.bundle.item_context}),
        }
        if unknown := {kind: count for kind, count in counts.items() if count}:
            answer["unknown"] = unknown
        for kind, count in unknown.items() if self.metrics else ():
            self.metrics.unknown.labels(kind).inc(count)  # type: ignore[union-attr]
        return answer

    def _outputs(self, user: User, asked: Asked) -> Iterator[Output]:
        for first in range(0, len(asked.item), _ROWS):
            part = asked.take(slice(first, first + _ROWS))
            yield self._run(user.batcher, self._rows_of(user, part))

    def _rows_of(self, user: User, asked: Asked) -> Rows:
        owner, cut = np.zeros_like(asked.time), user.events.time.searchsorted(asked.time)
        return self._rows(asked, owner, owner + user.code, cut)

    def _context(self, asked: Asked) -> dict[str, Array]:
        """Every feature that the model reads: as given, or else the item's own, or else unknown."""
        own = {name: codes[asked.item] for name, codes in self.bundle.item_context.items()}
        known, nothing = {**own, **asked.context}, np.zeros(len(asked.item), np.int32)
        return {name: known.get(name, nothing) for name in self.bundle.context}

    def _rows(self, asked: Asked, user: Array, user_id: Array, cut: Array) -> Rows:
        return Rows(
            user=user,
            user_id=user_id,
            cut=cut,
            time=asked.time,
            item=asked.item,
            codes=self._context(asked),
            noise=keyed(user_id),
            groups=runs_of(user),
        )

    def _run(self, batcher: Batcher, rows: Rows) -> Output:
        with _COMPUTING, torch.inference_mode():
            began = time.perf_counter()
            batch, built = batcher(rows), time.perf_counter()
            embedded, looked_up = self.bundle.tables.embed(batch), time.perf_counter()
            output, done = self.bundle.model(batch, embedded), time.perf_counter()
        if self.metrics:
            seconds = {
                "batch": built - began,
                "lookup": looked_up - built,
                "model": done - looked_up,
            }
            self.metrics.scored(batch, output, seconds | output.seconds)
        return output
