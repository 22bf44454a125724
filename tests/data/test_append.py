import numpy as np
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recsys.data import layout
from recsys.data.dataset import Dataset
from recsys.data.ingest import prepare, spill
from recsys.data.order import sort_keys
from recsys.data.store import SECOND
from recsys.errors import UserError
from tests.data.logs import T0, feature, make_log, prepared, report, table

LOG = make_log()
NEW = make_log(50, seed=1).with_columns(
    pl.col("timestamp") + 200_000, pl.col("user_id", "item_id").str.replace("^(1?)7$", "${1}new")
)


def appended(dataset, events, **options):
    return prepare(events, dataset.path, append=True, **options)


def test_old_ids_keep_their_codes_and_old_versions_their_content(tmp_path):
    versions = [prepared(tmp_path, LOG)]
    for start in range(0, 50, 10):
        versions.append(appended(versions[-1], NEW[start : start + 10]))
    first, last = versions[0], versions[-1]
    assert table(last).equals(table(prepared(tmp_path, pl.concat([LOG, NEW]))))
    for ids in ("users", "items"):
        codes = np.arange(len(getattr(first.codec, ids)))
        assert getattr(last.codec, ids).decode(codes) == getattr(first.codec, ids).decode(codes)
    assert last.lineage == tuple(version.fingerprint for version in versions)
    assert sorted(path.name for path in (last.path / "views").iterdir()) == ["1", "5", "6"]
    for old in versions:
        again = Dataset.open(last.path, old.version)
        assert table(again).equals(table(old))
        assert again.rows("test").tolist() == old.rows("test").tolist()


def test_how_the_split_moves(tmp_path):
    shares = appended(prepared(tmp_path, LOG), NEW)
    assert [len(shares.rows(split)) for split in ("train", "valid", "test")] == [200, 25, 25]
    late = appended(shares, NEW.with_columns(pl.col("timestamp") - 199_999))
    assert (late.valid_from, late.test_from) == (shares.valid_from, shares.test_from)
    chosen = appended(prepared(tmp_path, LOG, valid_from=T0 + 190_000, test_from=T0 + 195_000), NEW)
    assert [len(chosen.rows(split)) for split in ("train", "valid", "test")] == [240, 5, 5]
    years_later = appended(chosen, NEW[:2].with_columns(pl.col("timestamp") + 10**8))
    assert [len(years_later.rows(split)) for split in ("train", "valid", "test")] == [242, 5, 5]
    at_once = appended(years_later, NEW.with_columns(timestamp=T0 + 2 * 10**8), allow="duplicates")
    assert len(at_once.rows("valid")) == 1


def test_the_same_file_twice_is_refused(tmp_path):
    dataset = appended(prepared(tmp_path, LOG), NEW)
    with pytest.raises(UserError, match="50 of 50.*already held"):
        appended(dataset, NEW)
    assert Dataset.open(dataset.path).version == 2
    assert table(appended(dataset, NEW, allow="duplicates")).equals(table(dataset))


def test_an_event_id_counts_once_and_its_latest_news_stands(tmp_path):
    log = LOG.with_columns(event_id=pl.int_range(200), label=0)
    dataset = prepared(tmp_path, pl.concat([log, log[:30]]))
    click = log[5].with_columns(label=1, outcome_time=T0 + 500_000)
    clicked = appended(dataset, click)
    retried = appended(clicked, log[:30])
    assert table(retried).equals(table(clicked))
    at, absent = retried.find_events(["5", "005"])
    assert (retried.meta.events, absent) == (200, -1)
    assert retried.describe([at]).row(0) == log.row(5)[:3]
    assert retried.histories.time[at] == (T0 + 500_000) * SECOND
    assert retried.histories.codes["label"].sum() == 201


@pytest.mark.parametrize("changed", ["user_id", "item_id"])
def test_an_event_id_of_two_events_is_refused(tmp_path, changed):
    log = LOG.with_columns(event_id=pl.int_range(200))
    other = log[0].with_columns(pl.lit("other").alias(changed))
    with pytest.raises(UserError, match="event_id '0' also belongs"):
        prepared(tmp_path, [log, other])
    with pytest.raises(UserError, match="event_id '0' also belongs"):
        appended(prepared(tmp_path, log), other)


def test_changed_metadata_holds_from_the_new_version_on(tmp_path):
    items = pl.DataFrame({"item_id": LOG["item_id"].unique(), "category": "a|b"})
    old = prepared(tmp_path, LOG, items=items)
    changes = pl.DataFrame(
        {"item_id": ["1", "2", "new", "1new"], "category": ["c", "a|b", "a", "c"]}
    )
    new = appended(old, NEW, items=changes)
    assert [feature(new, "category", i) for i in ("1", "3", "new")] == [["c"], ["a", "b"], ["a"]]
    assert feature(Dataset.open(old.path, 1), "category", "1") == ["a", "b"]
    assert report(new).notes["items whose category changed, from this version on"].count == 1


def test_a_rare_item_gains_a_row_and_the_others_keep_theirs(tmp_path):
    old = prepared(tmp_path, LOG, min_count=8)
    new = appended(old, NEW)
    before, after = (dataset.catalog.items["item_id"] for dataset in (old, new))
    assert (
        after.take(np.flatnonzero(np.diff(before.offsets))).values.tolist()
        == before.values.tolist()
    )
    assert len(set(after.values)) == len(after.values) > len(before.values)


def test_an_append_reads_the_first_files_names_or_the_roles(tmp_path):
    def renamed(log):
        return log.rename({"user_id": "visitor", "label": "stars"})

    dataset = prepared(tmp_path, renamed(LOG), columns={"user_id": "visitor"}, labels="stars>0")
    appended(dataset, renamed(NEW[:20]))
    whole = appended(dataset, NEW[20:].with_columns(event_id=pl.int_range(30)))
    assert table(whole).drop("stars").equals(table(prepared(tmp_path, [LOG, NEW])))
    with pytest.raises(UserError, match="--label cannot change"):
        appended(dataset, NEW, labels="stars>3")


EVENT = st.tuples(
    st.integers(0, 8), st.integers(0, 3), st.integers(0, 5), st.integers(0, 1), st.integers(0, 2)
)


@settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.lists(EVENT, min_size=1, max_size=25), min_size=1, max_size=3), st.booleans())
def test_appends_hold_what_one_prepare_would(tmp_path, monkeypatch, days, identified):
    """With ties, late events and updates, in parts and chunks of a few rows."""
    monkeypatch.setattr(spill, "PART", 16)
    monkeypatch.setattr(layout, "CHUNK", 7)
    frames = [LOG[:20].with_columns(user_id=pl.format("u{}", pl.int_range(20) % 4))]
    for day in days:
        user, item, time, label, delay = map(pl.Series, zip(*day, strict=True))
        events = pl.select(user_id=pl.format("u{}", user), item_id=item, timestamp=T0 + time * 1000)
        if identified:
            events = events.with_columns(event_id=pl.format("{}/{}/{}", user, item, time % 2))
        frames.append(events.with_columns(label=label, outcome_time=T0 + (time + delay) * 1000))
    cuts = {"valid_from": T0 + 10_000, "test_from": T0 + 15_000, "allow": "duplicates"}
    dataset = prepared(tmp_path, frames[0], **cuts)
    for frame in frames[1:]:
        dataset = appended(dataset, frame, **cuts)
    assert table(dataset).equals(table(prepared(tmp_path, frames, **cuts)))
    user = dataset.users_of(np.arange(dataset.meta.events))
    keys = list(zip(user, *sort_keys(dataset.histories), strict=True))
    assert keys == sorted(keys)
