"""Logs and options that look odd to a program, but that people bring every day."""

import json

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from recsys.data.ingest import prepare
from recsys.data.inspect import inspect
from recsys.data.store import POSITIVE, SECOND
from recsys.errors import UserError
from tests.data.logs import T0, feature, make_log, prepared, report, saved, table

LOG = make_log()
ROW = pl.int_range(pl.len())
IDS = LOG["item_id"].unique().sort()


def sizes(dataset):
    return [len(dataset.rows(split)) for split in ("train", "valid", "test")]


def at_times(times):
    return pl.DataFrame({"user_id": "u", "item_id": range(len(times)), "timestamp": times})


@pytest.mark.parametrize(
    ("times", "options", "wanted"),
    [
        (range(10), {}, [8, 1, 1]),
        (range(3), {}, [1, 1, 1]),
        ([0] * 97 + [1, 2, 3], {}, [97, 1, 2]),
        ([0] + [1] * 98 + [2], {}, [1, 98, 1]),
        ([*range(9)] + [9] * 91, {}, [8, 1, 91]),
        ([0] + [5] * 8 + [6], {"valid_from": 3}, [1, 8, 1]),
        ([0] * 18 + [1, 2], {"test_from": 2}, [18, 1, 1]),
    ],
)
def test_three_different_times_are_enough_to_split(tmp_path, times, options, wanted):
    dataset = prepared(tmp_path, at_times(list(times)), **options)
    assert sizes(dataset) == wanted
    assert f"{len(times)}" in str(inspect(dataset))


@pytest.mark.parametrize(
    ("log", "options", "cause"),
    [
        (at_times([0, 0, 1, 1]), {}, "three different times; --leave-one-out"),
        (LOG, {"valid_from": "2030-01-01"}, "--to-end"),
        (LOG.with_columns(outcome_time=pl.col("timestamp") + 30_000), {}, "outcome_time is past"),
    ],
)
def test_an_empty_split_names_its_cause(tmp_path, log, options, cause):
    with pytest.raises(UserError, match=cause):
        prepared(tmp_path, log, **options)


def test_rows_in_no_split_are_counted(tmp_path):
    dataset = prepared(tmp_path, LOG.with_columns(outcome_time=pl.col("timestamp") + 3_000))
    assert sizes(dataset) == [157, 17, 20]
    assert [finding.count for finding in report(dataset).notes.values()].count(6) == 1


@pytest.mark.parametrize("cut", [{"test_from": T0 + 170_000}, {"valid_from": T0 + 100_000}])
def test_the_cut_that_an_append_does_not_give_never_moves_back(tmp_path, cut):
    old = prepared(tmp_path, LOG[:-1], valid_from=T0 + 160_000, test_from=T0 + 180_000)
    new = prepare(LOG[-1], old.path, append=True, **cut)
    wanted = {"valid_from": T0 + 160_000, "test_from": T0 + 180_000} | cut
    assert [new.valid_from, new.test_from] == [time * SECOND for time in wanted.values()]


def test_milliseconds_from_a_recent_zero_are_not_scrambled(tmp_path):
    log = LOG.with_columns(timestamp=ROW * 50_000_000)  # 116 days
    with pytest.raises(UserError, match="--time-unit"):
        prepared(tmp_path, log)
    dataset = prepared(tmp_path, log, time_unit="ms")
    assert sorted(dataset.histories.time) == (log["timestamp"] * 10**6).to_list()


def test_a_stated_date_order_holds_for_dots(tmp_path):
    log = at_times(["01.02.2024", "01.03.2024", "01.04.2024"])
    times = prepared(tmp_path, log, date_order="mdy").histories.time
    assert times[2] - times[0] == 2 * 86_400 * SECOND


def test_every_role_is_known_however_it_is_spelt(tmp_path):
    log = LOG.with_columns(outcome_time=pl.col("timestamp") + 5, play_time=ROW, duration=300)
    names = {"outcome_time": "outcomeTime", "play_time": "PlayTime", "timestamp": "Time Stamp"}
    assert prepared(tmp_path, log.rename(names)).fingerprint == prepared(tmp_path, log).fingerprint


def test_options_may_use_the_files_own_names(tmp_path):
    log = LOG.with_columns(kind=pl.col("label").replace_strict({0: "view", 1: "buy"})).drop("label")
    dataset = prepared(
        tmp_path,
        log,
        items=pl.DataFrame({"item_id": IDS, "tags": "a/b"}),
        columns={"action": "kind", "category": "tags"},
        labels="kind=buy",
        lists={"tags": "/"},
    )
    assert feature(dataset, "category", "0") == ["a", "b"]
    assert (dataset.histories.codes["label"] == POSITIVE).sum() == LOG["label"].sum()


def test_a_column_has_one_role_and_one_that_is_displaced_is_reported(tmp_path):
    log = LOG.with_columns(click=1 - pl.col("label"), me=1, extra=2).write_csv()
    log = log.replace(",me,", ",self,")
    with pytest.raises(UserError, match="'click' can have only one role"):
        prepared(tmp_path, log, columns=["label=click", "action=click"])
    dataset = prepared(tmp_path, log, columns="label=click", ignore="extra")
    assert report(dataset).columns["not read"] == "extra, label"


def test_the_advice_for_a_key_binds_that_file_only(tmp_path):
    with pytest.raises(UserError, match=r"--column users\.user_id=NAME"):
        prepared(tmp_path, LOG.with_columns(id=ROW), users=pl.DataFrame({"id": ["7"]}))


def test_label_rules(tmp_path):
    log = LOG.with_columns(liked=ROW < 50, label=ROW % 5)
    dataset = prepared(tmp_path, log, labels=["fan:liked=1", "label>=4", "none:liked=maybe"])
    positives = [(dataset.histories.codes[name] == POSITIVE).sum() for name in ("label", "fan")]
    assert positives == [40, 50]
    assert "Every train row has the same none" in str(inspect(dataset))


def test_prose_over_several_lines_is_not_an_open_quote(tmp_path):
    items = pl.DataFrame({"item_id": IDS, "category": "a", "about": "Soft.\nRed, green, blue\nNew"})
    dataset = prepared(tmp_path, LOG, items=saved(tmp_path / "items.csv", items.write_csv()))
    assert feature(dataset, "category", "0") == ["a"]
    swallowed = 'item_id,about,category\n0,x,a\n1,"x,a\n2,x,a\n3,"x",a\n'
    with pytest.raises(UserError, match="line 3: a quote is not closed"):
        prepared(tmp_path, LOG, items=saved(tmp_path / "items.csv", swallowed))


def test_a_decimal_comma_spares_lists_and_json_and_holds_in_an_append(tmp_path):
    log = LOG.with_columns(price=ROW % 4 + 0.125 * (ROW % 2))
    text = log[:160].write_csv(separator=";", decimal_comma=True)
    items = pl.DataFrame({"item_id": IDS, "tags": "1,2"})
    first = prepared(tmp_path, text, items=items, lists="tags=,", decimal_comma=True)
    assert feature(first, "tags", "0") == ["1", "2"]
    text = log[160:180].write_csv(separator=";", decimal_comma=True)
    prepare(saved(tmp_path / "more.csv", text), first.path, append=True)
    lines = "\n".join(json.dumps(row).replace(".0}", "}") for row in log[180:].to_dicts())
    whole = prepare(saved(tmp_path / "more.jsonl", lines), first.path, append=True)
    assert table(whole).equals(table(prepared(tmp_path, log)))


def test_an_append_adds_to_the_first_options_and_may_repeat_them(tmp_path):
    log = LOG.rename({"label": "rating"}).with_columns(a=1, b=2, c=3)
    options = {"format": "movielens", "categorical": "c"}
    first = prepared(tmp_path, log[:100], ignore="a", **options)
    second = prepare(log[100:150], first.path, append=True, ignore="b", **options)
    assert report(second).columns["not read"] == "a, b"
    assert report(prepare(log[150:], first.path, append=True)).columns["not read"] == "a"


def test_the_same_file_twice_is_refused_even_if_duplicates_are_kept(tmp_path):
    dataset = prepared(tmp_path, LOG[:190], keep_duplicates=True)
    with pytest.raises(UserError, match="every row is already held"):
        prepare(LOG[:190], dataset.path, append=True)
    overlapping = prepare(LOG[185:], dataset.path, append=True)
    assert overlapping.meta.events == 205
    assert "already held, kept: 5" in str(report(overlapping))


def test_vectors_without_an_item_are_counted(tmp_path):
    vectors = pl.DataFrame({"item_id": ["0", "elsewhere"], "x": [0.5, 0.25]})
    assert "items file, left out: 1" in str(report(prepared(tmp_path, LOG, item_vectors=vectors)))


def test_numbers_that_get_no_code_are_counted_or_refused(tmp_path):
    dataset = prepared(tmp_path, LOG.with_columns(day=ROW // 10, price=ROW * 1.5))
    assert "day that the training period lacks, taken as missing: 40" in str(report(dataset))
    later = LOG.with_columns(pl.col("timestamp") + 10**6, price=pl.format("${}", ROW))
    with pytest.raises(UserError, match="price was numbers"):
        prepare(later, dataset.path, append=True)


def test_options_may_be_numpy_and_pandas_values(tmp_path):
    frame = LOG.with_columns(extra=1).to_pandas().set_axis(range(5), axis=1)
    options = {
        "columns": dict(zip(LOG.columns, range(4), strict=True)),
        "ignore": frame.columns[4:],
    }
    dataset = prepared(tmp_path, frame, valid_from=np.int64(T0 + 160_000), **options)
    assert dataset.fingerprint == prepared(tmp_path, LOG).fingerprint


@pytest.mark.parametrize("kept", [False, True])
def test_the_folders_of_partitioned_parquet_are_columns(tmp_path, kept):
    log = LOG.with_columns(label=pl.when(ROW > 5).then("label"))
    if kept:  # Polars writes the columns into the files too; Arrow and Spark do not
        log.write_parquet(tmp_path / "log", partition_by=["label", "user_id"])
    else:
        pq.write_to_dataset(log.to_arrow(), tmp_path / "log", ["label", "user_id"])
    assert prepared(tmp_path, tmp_path / "log").fingerprint == prepared(tmp_path, log).fingerprint


@pytest.mark.parametrize("folder", ["lr=0.1", "a=b=c", "=x", "x=", "[a]=1"])
def test_any_other_folder_with_an_equals_sign_is_harmless(tmp_path, folder):
    (tmp_path / folder).mkdir()
    LOG.write_parquet(path := tmp_path / folder / "log.parquet")
    wanted = table(prepared(tmp_path, LOG))
    assert table(prepared(tmp_path, path)).select(wanted.columns).equals(wanted)


def test_a_servers_log_keeps_its_ids_where_the_first_files_were_ignored(tmp_path):
    first = prepared(tmp_path, LOG[:190].with_columns(event_id=1), ignore="event_id")
    posted = tmp_path / "events-2024-01-01.jsonl"
    LOG[190:].with_columns(event_id=ROW + 1000).write_ndjson(posted)
    assert prepare(posted, first, append=True).find_events([1000, 1009]).min() >= 0
