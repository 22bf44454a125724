import numpy as np
import polars as pl
import pytest

from recsys.data.store import POSITIVE, SECOND
from recsys.errors import UserError
from tests.data.logs import T0, history, make_log, prepared, table

LOG = make_log()
SPLITS = ("train", "valid", "test")


def times(dataset, split):
    return sorted(dataset.describe(dataset.rows(split))["timestamp"])


def test_the_split_is_by_global_time(tmp_path):
    days = np.arange(200) // 10
    dataset = prepared(tmp_path, LOG.with_columns(user_id=np.where(days < 10, "early", "late")))
    train, valid, test = (times(dataset, split) for split in SPLITS)
    assert (len(train), len(valid), len(test)) == (160, 20, 20)
    assert train + valid + test == LOG["timestamp"].to_list()
    assert dataset.end == test[-1] * SECOND + 1


def test_a_row_on_a_cut_belongs_to_the_later_part(tmp_path):
    dataset = prepared(
        tmp_path, LOG, valid_from="2023-11-15 12:06:40", test_from=(T0 + 70_000) * 1000
    )
    assert (times(dataset, "valid")[0], times(dataset, "test")[0]) == (T0 + 50_000, T0 + 70_000)
    between = dataset.rows_between(dataset.valid_from, dataset.test_from)
    assert between.tolist() == dataset.rows("valid").tolist()


@pytest.mark.parametrize(
    ("cut", "sizes"),
    [({"valid_from": T0 + 100_000}, [100, 50, 50]), ({"test_from": T0 + 90_000}, [80, 10, 110])],
)
def test_one_cut_implies_the_other(tmp_path, cut, sizes):
    dataset = prepared(tmp_path, LOG, **cut)
    assert [len(dataset.rows(split)) for split in SPLITS] == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_from": "2030-01-01"}, "test split would be empty: the log runs from 2023-11-14"),
        ({"valid_from": T0}, "train split would be empty"),
        ({"valid_from": T0 + 9000, "test_from": T0 + 5000}, "must be before"),
        ({"valid_from": "March"}, "--valid-from 'March' is not a time"),
        ({"valid_from": T0, "leave_one_out": True}, "does not split by time"),
    ],
)
def test_a_bad_split_is_refused_and_leaves_nothing(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, LOG, **options)
    assert list(tmp_path.iterdir()) == []


def test_rows_without_a_label_are_history_only(tmp_path):
    log = LOG.with_columns(pl.when(pl.int_range(200) % 2 == 0).then("label"))
    dataset = prepared(tmp_path, log.write_csv())
    assert len(dataset.histories.item) == 200
    assert [len(dataset.rows(split)) for split in SPLITS] == [80, 10, 10]
    assert len(dataset.rows_between(0, dataset.end)) == 100


def test_an_event_joins_the_history_when_its_outcome_is_known(tmp_path):
    shown, bought = T0 + 150_500, T0 + 165_500  # on either side of the validation cut
    late = {"user_id": "7", "item_id": "late", "timestamp": shown, "label": 1}
    log = pl.concat([LOG, pl.DataFrame([{**late, "outcome_time": bought}])], how="diagonal")
    dataset = prepared(tmp_path, log, valid_from=T0 + 160_000)
    events, positions = dataset.histories, history(dataset, "7")
    (at,) = np.flatnonzero(events.item == dataset.codec.items.encode(["late"]))
    assert (events.time[at], dataset.request_time[at]) == (bought * SECOND, shown * SECOND)
    assert events.codes["label"][at] == POSITIVE
    assert np.all(np.diff(events.time[positions]) >= 0)
    assert not any(at in dataset.rows(split) for split in SPLITS)
    assert at in dataset.rows_between(dataset.valid_from, dataset.end)
    assert dataset.describe([at]).row(0) == ("7", "late", shown)


def test_leave_one_out_goes_by_file_order(tmp_path):
    log = pl.DataFrame({"user_id": list("aaaabb"), "item_id": list("zxywpq"), "timestamp": T0})
    unused = pl.DataFrame({"item_id": list("zxywpqr")})
    dataset = prepared(tmp_path, log, items=unused, leave_one_out=True)
    assert dataset.describe(history(dataset, "a"))["item_id"].to_list() == list("zxyw")
    parts = [sorted(dataset.describe(dataset.rows(split))["item_id"]) for split in SPLITS]
    assert parts == [list("pqxz"), ["y"], ["w"]]
    assert dataset.schema.items == 7


@pytest.mark.parametrize("options", [{}, {"leave_one_out": True}])
def test_held_out_rows_do_not_shape_the_buckets(tmp_path, options):
    log = LOG.with_columns(user_id=pl.int_range(200) % 10, price=pl.int_range(200) * 1.5)
    wild = log.with_columns(pl.when(pl.int_range(200) < 180).then("price").otherwise(-1e30))
    a, b = (table(prepared(tmp_path, x, **options)).sort("timestamp")[:180] for x in (log, wild))
    assert a["price"].n_unique() == 32
    assert a.equals(b)
