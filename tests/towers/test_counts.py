import numpy as np

from recsys.data.counting import ANY_LENGTH, BANDS, FADE, FADED, HORIZONS, NEWEST, Counting
from recsys.data.store import NEGATIVE, SECOND
from tests.bench import catalog, histories, requests, some_requests


def test_measures_equal_a_count_by_hand():
    log, known, length = histories([0, 5, 700]), catalog(), 400
    rows = requests(log, *some_requests(log, each=12))
    source = Counting(("item_id", "category", "author_id"), "label", length)
    got = source.open(log, known, {})(rows).measures

    def keys(column, item):
        if column in known.items:
            return set(known.items[column].take(np.array([item])).values)
        return {item} if column else {"any"}

    expected = np.zeros_like(got)
    for r, (user, cut, now) in enumerate(zip(rows.user, rows.cut, rows.time, strict=True)):
        for c, column in enumerate((None, *source.columns)):
            window = range(log.offsets[user], cut)[::-1][: length if column else ANY_LENGTH]
            matches = [j for j in window if keys(column, log.item[j]) & keys(column, rows.item[r])]
            for newer, j in reversed(list(enumerate(matches))):
                into, age = (
                    expected[r, c, int(log.codes["label"][j] != NEGATIVE)],
                    now - log.time[j],
                )
                into[(age >= HORIZONS).sum()] += 1
                into[NEWEST] = age // SECOND
                into[FADED] += FADE**newer
    assert expected[:, 1:, :, :BANDS].sum() > 500
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)
