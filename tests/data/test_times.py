from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from recsys.data.store import SECOND
from recsys.errors import UserError
from tests.data.logs import T0, history, make_log, prepared

LOG = make_log()
INSTANT = pl.from_epoch("timestamp")


@pytest.mark.parametrize(("scale", "gap"), [(1, SECOND), (1000, 10**6), (10**9, 1)])
def test_neighbouring_times_keep_their_order_and_gaps(tmp_path, scale, gap):
    log = LOG.with_columns(user_id=pl.lit("u"), timestamp=T0 * scale + pl.int_range(200))
    dataset = prepared(tmp_path, log.reverse().write_csv())
    assert dataset.histories.time.tolist() == [T0 * SECOND + i * gap for i in range(200)]
    assert dataset.describe(history(dataset, "u"))["item_id"].equals(log["item_id"])


def test_a_request_s_time_is_read_in_any_form(tmp_path):
    codec = prepared(tmp_path, LOG).codec
    forms = [T0, T0 * 1000, T0 * 10**6, T0 * SECOND, float(T0), T0 * 1e6, str(T0), np.int64(T0)]
    forms += ["2023-11-14 22:13:20", "2023-11-14T23:13:20+01:00", "2023/11/14 22:13:20 UTC"]
    forms += [datetime.fromtimestamp(T0, UTC), "Tue, 14 Nov 2023 22:13:20 GMT"]
    assert {codec.time(form) for form in forms} == {T0 * SECOND}
    assert codec.time(T0 + 0.25) == T0 * SECOND + 250_000_000
    assert codec.time("2023-11-14T22:13:20.123456789Z") == T0 * SECOND + 123_456_789
    for wrong in ["soon", "01/02/2024", "03-04-05", "9999-12-31", 10**30, float("nan"), True, None]:
        with pytest.raises(UserError, match="is not a time"):
            codec.time(wrong)


def test_a_stated_unit_refuses_another(tmp_path):
    codec = prepared(tmp_path, LOG.with_columns(pl.col("timestamp") * 1000), time_unit="ms").codec
    assert codec.time(T0 * 1000) == T0 * SECOND
    for wrong in (T0, T0 * 10**6):
        with pytest.raises(UserError, match="'ms'"):
            codec.time(wrong)
        with pytest.raises(UserError, match="'ms'"):
            codec.events([{"item_id": "1", "timestamp": wrong}])


def test_times_without_a_zone_are_in_the_stated_one(tmp_path):
    local = INSTANT.dt.convert_time_zone("Asia/Tokyo").dt.replace_time_zone(None)
    dataset = prepared(tmp_path, LOG.with_columns(local), timezone="Asia/Tokyo")
    assert dataset.fingerprint == prepared(tmp_path, LOG).fingerprint
    assert dataset.codec.time("2023-11-15 07:13:20") == T0 * SECOND


@pytest.mark.parametrize(
    "times",
    [
        pl.col("timestamp").cast(pl.UInt32),
        pl.col("timestamp") * 1000 + 7,
        pl.col("timestamp") + 0.1234567,
        pl.col("timestamp").cast(pl.String),
        INSTANT.dt.cast_time_unit("ms"),
        INSTANT.dt.convert_time_zone("America/New_York"),
        pl.from_epoch(19_000 + pl.int_range(200), "d"),
        INSTANT.dt.strftime("%FT%T.250Z"),
        INSTANT.dt.strftime("%F %T-03:30"),
    ],
    ids=range(9),
)
def test_rows_are_described_as_the_log_had_them(tmp_path, times):
    log = LOG.select("user_id", item_id=pl.int_range(200, dtype=pl.Int16), timestamp=times)
    described = prepared(tmp_path, log).describe(np.arange(200)).sort("item_id")
    assert described.schema == log.schema
    assert described.rows() == log.rows()
