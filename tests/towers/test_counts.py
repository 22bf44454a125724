from functools import cache

import numpy as np
import pytest

from recsys.data.counting import ANY_LENGTH, BANDS, FADE, FADED, HORIZONS, NEWEST, Counting
from recsys.data.store import NEGATIVE, SECOND
from tests.bench import catalog, histories, requests, some_requests


@pytest.mark.parametrize("candidates", [1, 9], ids=["one candidate a moment", "several"])
def test_measures_equal_a_count_by_hand(candidates, monkeypatch):
    monkeypatch.setattr("recsys.data.counting._AT_A_TIME", 300 * candidates)  # in parts, or whole
    log, known, length = histories([0, 5, 700]), catalog(), 400
    users, times, items = some_requests(log, each=12)
    items = np.resize(items, len(items) * candidates)
    rows = requests(log, users.repeat(candidates), times.repeat(candidates), items)
    source = Counting(("item_id", "category", "author_id"), "label", length)
    got = source.open(log, known, {})(rows).measures

    @cache
    def keys(column, item):
        if column in known.items:
            return set(known.items[column].take(np.array([item])).values)
        return {item} if column else {"any"}

    expected = np.zeros_like(got)
    for r, (user, cut, now) in enumerate(zip(rows.user, rows.cut, rows.time, strict=True)):
        for c, column in enumerate((None, *source.columns)):
            window = range(log.offsets[user], cut)[::-1][: length if column else ANY_LENGTH]
            matches = [j for j in window if keys(column, log.item[j]) & keys(column, rows.item[r])]
            for kind, into in enumerate(expected[r, c]):
                mine = [j for j in matches if (log.codes["label"][j] != NEGATIVE) == kind]
                ages = now - log.time[mine]
                into[:BANDS] = np.bincount((ages[:, None] >= HORIZONS).sum(1), minlength=BANDS)
                into[FADED] = sum(FADE ** matches.index(j) for j in mine)
                if mine:
                    seconds = [*(1 + ages // SECOND), 0]
                    into[NEWEST:] = seconds[0], seconds[1], seconds[-2], cut - mine[0]
    assert expected[:, 1:, :, :BANDS].sum() > 500
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)
