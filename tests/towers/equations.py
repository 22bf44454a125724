"""Checks a tower against a slow float64 transcription of its paper, one row at a time."""

from dataclasses import dataclass

import numpy as np
import torch

from recsys.config import Config
from recsys.data.store import SECOND
from tests.bench import Bench, catalog, histories, requests, some_requests


@dataclass
class Row:
    """One request and all T of its earlier events, read straight from the log."""

    item_ids: np.ndarray  # [T]
    times: np.ndarray  # [T] int64
    items: torch.Tensor  # [T, D]
    ages: torch.Tensor  # [T, E]
    outcomes: torch.Tensor  # [T, E]
    events: torch.Tensor  # [T, D] item plus outcome
    candidate_id: int
    candidate: torch.Tensor  # [D]
    user: torch.Tensor  # [user width]
    now: int
    label: float


def rows_by_hand(bench, log, rows):
    weights, model, known = bench.tables.weights, bench.model, catalog()

    def every(bags, table):
        ends = zip(bags.offsets, bags.offsets[1:], strict=False)
        return torch.stack([table[bags.values[a:b].tolist()].sum(0) for a, b in ends])

    parts = [every(known.items[f.column], weights[f.key]) for f in model.inputs.item_parts[1:]]
    vectors = torch.cat([weights["item_id"], *parts], 1)
    users = torch.cat(
        [weights["user_id"], every(known.users["country"], weights["user__country"])], 1
    )
    for r, user in enumerate(rows.user):
        past = np.arange(log.offsets[user], log.offsets[user + 1])
        past = past[log.time[past] < rows.time[r]]
        seconds = (rows.time[r] - log.time[past]) // SECOND
        tables = zip(model.outcomes, model.inputs.outcomes, strict=True)
        outcomes = sum(table[log.codes[feature.column][past]] for table, feature in tables)
        items = vectors[log.item[past]]
        yield Row(
            item_ids=log.item[past],
            times=log.time[past],
            items=items,
            ages=weights["age"][[int(1 + s).bit_length() - 1 for s in seconds]],
            outcomes=outcomes,
            events=items + model.outcome_as_item(outcomes),
            candidate_id=rows.item[r],
            candidate=vectors[rows.item[r]],
            user=users[user],
            now=rows.time[r],
            label=float(rows.codes["label"][r] - 1),
        )


def bench_of(tower, **model):
    return Bench(Config.model_validate({"model": {"towers": {"it": tower}, **model}}))


def check(tower, equations, lengths=(0, 1, 9, 80), loss=None):
    """`equations(module, row)` gives the row's interest vector, or its loss named `loss`."""
    fast, log = bench_of(tower), histories(lengths)
    slow, rows = fast.double(), requests(log, *some_requests(log))
    fast.model.train(loss is not None)
    interest = fast.run(fast.batch(log, rows)).interests["it"]
    got = interest.vector if loss is None else interest.losses[loss]
    module = slow.model.towers[0]
    expected = torch.stack([equations(module, row) for row in rows_by_hand(slow, log, rows)])
    torch.testing.assert_close(got.double(), expected, atol=1e-5, rtol=1e-4)
    upstream = torch.randn_like(expected)
    gradients = fast.gradients((got * upstream).sum()), slow.gradients((expected * upstream).sum())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def best_first(scores):
    """Indexes by falling score, the newest first among equals."""
    values = scores.detach().numpy().round(10)
    return sorted(range(len(values)), key=lambda j: (values[j], j), reverse=True)
