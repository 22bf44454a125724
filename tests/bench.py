"""A model with random weights over histories made in memory: no files, no trainer."""

import copy
from dataclasses import replace

import numpy as np
import torch

from recsys import config as configs
from recsys.data.batch import Batcher
from recsys.data.rows import Rows, cuts, runs_of
from recsys.data.store import COMPLETION, SECOND, Bags, Catalog, Histories, Schema, offsets_of
from recsys.model.ranker import Ranker
from recsys.model.tables import PlainTables

PRESETS = sorted(configs.presets())
ITEMS, USERS, CATEGORIES, AUTHORS = 400, 12, 6, 20
EPOCH = 1_700_000_000 * SECOND
SCHEMA = Schema(
    users=USERS,
    items=ITEMS,
    item_features={"author_id": AUTHORS, "category": CATEGORIES, "colour": 4},
    user_features={"country": 5},
    event_features={"label": 3, COMPLETION: 21, "duration": 6},
    labels=("label",),
    outcomes=("label", COMPLETION),
    context=("duration",),
)


def catalog():
    """Items have no category, one or two."""
    rng = np.random.default_rng(0)

    def single(count, size):
        return Bags.of(np.r_[0, rng.integers(0, size, count - 1)])

    counts = np.r_[0, rng.choice(3, ITEMS - 1, p=[0.1, 0.7, 0.2])]
    categories = [rng.choice(np.arange(1, CATEGORIES), n, replace=False) for n in counts]
    items = {
        "author_id": single(ITEMS, AUTHORS),
        "category": Bags(offsets_of(counts), np.concatenate(categories).astype(np.int32)),
        "colour": single(ITEMS, 4),
    }
    users = {"country": single(USERS, 5)}
    vectors = rng.normal(size=(ITEMS, 6)).astype(np.float32)
    return Catalog(items, users, vectors, training_items=lambda: np.arange(1, ITEMS))


def random_codes(rng, count):
    sizes = SCHEMA.event_features
    return {name: rng.integers(1, size, count).astype(np.int32) for name, size in sizes.items()}


def histories(lengths, seed=0):
    """Users 1, 2, ... with repeats, equal times, sessions and long pauses."""
    rng, total = np.random.default_rng(seed), sum(lengths)
    gaps = [rng.choice([0, 1, 40, 4000, 10**5], n, p=[0.1, 0.2, 0.5, 0.1, 0.1]) for n in lengths]
    return Histories(
        offsets=offsets_of(np.r_[0, lengths]),
        item=(1 + (ITEMS - 1) * rng.random(total) ** 2).astype(np.int32),
        time=EPOCH + np.concatenate([gap.cumsum() for gap in gaps]).astype(np.int64) * SECOND,
        codes=random_codes(rng, total),
    )


def requests(log, users, times, items):
    users, times = np.asarray(users, np.int64), np.asarray(times, np.int64)
    items = np.asarray(items, np.int32)
    return Rows(
        user=users,
        user_id=users,
        cut=cuts(log, users, times),
        time=times,
        item=items,
        codes={"label": 1 + items % 2, "duration": items % 6},
        noise=users * 7919,
        groups=runs_of(users),
    )


def some_requests(log, each=4):
    """For each user: before the first event, after the last, and at the times of others."""
    rng, users, times = np.random.default_rng(1), [], []
    for user in range(1, len(log.offsets) - 1):
        past = np.r_[EPOCH, log.time[log.offsets[user] : log.offsets[user + 1]]]
        users += [user] * each
        times += [EPOCH, *np.sort(rng.choice(past, each - 2)), past[-1] + SECOND]
    return np.array(users), np.array(times), rng.integers(1, ITEMS, len(users))


class Bench:
    def __init__(self, config, overrides=(), schema=SCHEMA):
        torch.manual_seed(0)
        self.config = configs.load(config, overrides)
        self.model = Ranker(self.config, schema).eval()
        with torch.no_grad():  # off the special values that weights start at
            for parameter in self.model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        inputs = self.model.inputs
        features = [feature for group in inputs.tables.values() for feature in group]
        weights = {f.key: (0.2 * torch.randn(f.size, f.width)).requires_grad_() for f in features}
        self.tables = PlainTables(inputs, weights)

    def double(self):
        other = copy.deepcopy(self)
        other.model.double()
        weights = {k: w.detach().double().requires_grad_() for k, w in self.tables.weights.items()}
        other.tables = replace(self.tables, weights=weights)
        return other

    def batch(self, log, rows):
        batcher = Batcher(self.model.inputs, log, catalog())

        def vectors(ids):
            return self.tables.look_up(batcher.item_bags(ids)).detach().float().numpy()

        batcher.adopt(batcher.learn(vectors))
        return batcher(rows)

    def run(self, batch):
        return self.model(batch, self.tables.embed(batch))

    @torch.no_grad()
    def scores(self, log, users, times, items):
        return self.run(self.batch(log, requests(log, users, times, items))).logits[:, 0]

    def gradients(self, loss):
        """By name, of the dense weights and the tables; zero for those that took no part."""
        named = dict(self.model.named_parameters()) | dict(self.tables.weights)
        found = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        return {name: gradient.double() for name, gradient in zip(named, found, strict=True)}
