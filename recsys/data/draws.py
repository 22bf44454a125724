"""Items that a row's user did not choose. Each draw is a function of its keys, and none retries."""

from dataclasses import dataclass, replace

import numpy as np

from recsys.data.rows import Rows
from recsys.data.store import NEGATIVE, POSITIVE, Array, Histories, offsets_of, ranges
from recsys.ops.noise import keyed

SAMPLED_LABEL = "label"  # what a model calls its target where the log has none


def shared_sample(pool: Array, count: int, *seed: int) -> Array:
    """`count` distinct items of the pool, or all of it."""
    if len(pool) <= count:
        return pool
    return pool[np.random.default_rng(keyed(*seed)).choice(len(pool), count, replace=False)]


def with_negatives(rows: Rows, pool: Array, count: int, of_candidate: tuple[str, ...]) -> Rows:
    """Each row as a positive, then `count` copies with other items of the ascending pool.

    A user's earlier items stay eligible, or a repeat would give its label away. So would the
    event columns `of_candidate`, which describe the logged item: no row gets those.
    """
    own = pool.searchsorted(rows.item)[:, None]
    items = pool[(own + 1 + _draws(rows, count) % max(len(pool) - 1, 1)) % len(pool)]
    each = np.repeat(np.arange(len(rows)), 1 + count)
    codes = {name: codes[each] for name, codes in rows.codes.items() if name not in of_candidate}
    return replace(
        rows,
        user=rows.user[each],
        user_id=rows.user_id[each],
        cut=rows.cut[each],
        time=rows.time[each],
        item=np.column_stack([rows.item, items]).ravel(),
        codes=codes | {SAMPLED_LABEL: np.tile([POSITIVE, *[NEGATIVE] * count], len(rows))},
        noise=rows.noise[each],
        groups=rows.groups * (1 + count),
    )


@dataclass(frozen=True)
class Pairs:
    """Distinct items of each row, ordered by row and then by item."""

    row: Array
    item: Array


def seen_items(rows: Rows, histories: Histories, items: int) -> Pairs:
    """Each row's earlier items. None if its candidate is a repeat: that must beat the others."""
    firsts = histories.offsets[rows.user]
    row = np.repeat(np.arange(len(rows)), rows.cut - firsts)
    item = histories.item[ranges(firsts, rows.cut - firsts)]
    kept = (item > 0) & ~np.isin(row, row[item == rows.item[row]])
    return Pairs(*np.divmod(np.unique(row[kept] * items + item[kept]), items))


def rivals(rows: Rows, barred: Pairs, items: int, count: int) -> Array:
    """[R, count] uniform draws from the items that are neither the row's own nor barred to it.

    A row with no such item gets its own.
    """
    every = np.arange(len(rows))
    pairs = np.union1d(barred.row * items + barred.item, every * items + rows.item)
    row = pairs // items
    bounds = offsets_of(np.bincount(row, minlength=len(rows)))
    free = (items - 1 - np.diff(bounds))[:, None]
    nth = 1 + _draws(rows, count) % np.maximum(free, 1)
    # The nth free item is n plus the number of barred ones with fewer than n free items below.
    lowered = pairs - (np.arange(len(pairs)) - bounds[row])
    skipped = lowered.searchsorted(every[:, None] * items + nth, side="right") - bounds[:-1, None]
    return np.where(free > 0, nth + skipped, rows.item[:, None])


def _draws(rows: Rows, count: int) -> Array:
    return keyed(keyed(rows.noise, rows.cut, rows.item)[:, None], np.arange(count))
