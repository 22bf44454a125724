import numpy as np
import polars as pl
import pytest

from recsys.data.order import merge
from recsys.errors import UserError
from tests.data.logs import T0, feature, history, make_log, prepared, report, table

LOG = make_log()
IDS = LOG["item_id"].unique().sort()
ROW = pl.int_range(200)


def in_log_order(dataset):
    return table(dataset).sort("timestamp")


def test_labels_by_rule_and_several_at_once(tmp_path):
    action = pl.Series(["pv", "Buy", "cart", None] * 50)
    log = LOG.drop("label").with_columns(rating=ROW % 5 + 1, action=action, like=ROW % 2 == 0)
    dataset = prepared(tmp_path, log, labels=["rating>=4", "wanted:action=buy,cart", "like"])
    assert dataset.schema.labels == ("label", "wanted", "like")
    assert dataset.schema.outcomes == ("label", "wanted", "like", "action", "rating")
    first = in_log_order(dataset)[:5]
    assert first["label"].to_list() == [1, 1, 1, 2, 2]
    assert first["wanted"].to_list() == [1, 2, 2, 0, 1]
    assert first["like"].to_list() == [2, 1, 2, 1, 2]
    stated = dataset.codec.encode([{"item_id": 1, "timestamp": T0, "label": True}])
    assert stated.codes["label"].tolist() == [2]


def test_roles_of_event_columns(tmp_path):
    log = LOG.with_columns(
        play_time=pl.Series([0, 15, 59, 600, None] * 40),
        duration=pl.when(ROW != 5).then(60).otherwise(0),
        device=pl.lit("ios"),
        trace=pl.format("t{}", ROW),
    )
    dataset = prepared(tmp_path, log)
    assert in_log_order(dataset)["completion"][:6].to_list() == [1, 6, 20, 20, 0, 0]
    assert (dataset.schema.outcomes, dataset.schema.context) == (
        ("label", "completion"),
        ("duration",),
    )
    assert "device" in dataset.schema.event_features
    assert report(dataset).columns["trace"].startswith("left out")
    assert prepared(tmp_path, log.drop("duration")).schema.outcomes == ("label", "play_time")


def test_numbers_of_any_scale_get_the_same_codes(tmp_path):
    value = pl.Series(np.random.default_rng(0).normal(size=200))
    log = LOG.with_columns(small=value * 1e-9, large=(value * 20).exp(), tab=ROW % 3 * 5)
    dataset = prepared(tmp_path, log.write_csv())
    assert table(dataset)["small"].equals(table(dataset)["large"])
    assert dataset.codec.feature("small", [1, None, -1]).tolist() == [32, 0, 1]
    assert dataset.codec.feature("tab", [0, "5.0", 7, 10]).tolist() == [1, 2, 0, 3]
    with pytest.raises(UserError, match="must be a number, not 'big'"):
        dataset.codec.feature("small", ["big"])
    with pytest.raises(UserError, match="did you mean 'small'"):
        dataset.codec.feature("smal", [1])


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (["b", "a, c", "b"], {}),
        ("b| a, c", {}),
        ('["b", "a, c"]', {}),
        ("['b', 'a, c']", {}),
        ("b;a, c", {"lists": ["category=;"]}),
    ],
)
def test_lists_of_categories(tmp_path, cell, options):
    items = pl.DataFrame({"item_id": IDS, "category": [cell] * 21 + [None]})
    dataset = prepared(tmp_path, LOG, items=items, **options)
    assert (feature(dataset, "category", "0"), feature(dataset, "category", "NA")) == (
        ["b", "a, c"],
        [],
    )


def test_a_repeated_member_counts_once_beside_empty_lists(tmp_path):
    items = pl.DataFrame({"item_id": IDS, "category": [["a", "a"]] + [[]] * 21})
    assert feature(prepared(tmp_path, LOG, items=items), "category", "0") == ["a"]


def test_what_may_be_an_unsplit_list_is_asked_about(tmp_path):
    items = pl.DataFrame({"item_id": IDS, "category": ["1,2", "2"] * 11})
    with pytest.raises(UserError, match="--list 'category=,'"):
        prepared(tmp_path, LOG, items=items)
    whole = prepared(tmp_path, LOG, items=items, categorical="category")
    assert feature(whole, "category", "0") == ["1,2"]


def test_profiles_and_an_item_with_no_events(tmp_path):
    items = pl.DataFrame({"item_id": [*IDS, "new"], "author_id": 720.0}).with_columns(
        title=pl.format("Title {}", "item_id")
    )
    users = pl.DataFrame({"user_id": ["7", "007"], "zip": ["02139", "2139"]})
    dataset = prepared(tmp_path, LOG, items=items, users=users)
    assert (dataset.schema.item_features, dataset.schema.user_features) == (
        {"author_id": 2},
        {"zip": 3},
    )
    assert feature(dataset, "author_id", "new") == ["720"]
    assert report(dataset).columns["item title"].startswith("left out")
    assert dataset.catalog.items["author_id"].offsets[1] == dataset.histories.offsets[1] == 0


def test_a_later_event_cannot_change_an_item_s_category(tmp_path):
    log = LOG.with_columns(category=pl.when(ROW < 150).then("item_id").otherwise(pl.lit("later")))
    with pytest.raises(UserError, match="row 151.*another category"):
        prepared(tmp_path, log)
    dataset = prepared(tmp_path, log.reverse(), allow="two-metadata")
    assert [feature(dataset, "category", item) for item in IDS] == [[item] for item in IDS]


def test_item_vectors(tmp_path):
    wide = pl.DataFrame({"item_id": ["3", "5", "unknown"], "x": [0.5, 1.5, 9], "y": [-1.0, 2, 9]})
    lists = wide.select("item_id", vector=pl.concat_list("x", "y"))
    written = wide.select("item_id", vector=pl.format("[{}, {}]", "x", "y"))
    ways = [{"item_vectors": v} for v in (wide, lists, written)] + [
        {"items": lists, "allow": "all"}
    ]
    for options in ways:
        dataset = prepared(tmp_path, LOG, **options)
        vectors = dataset.catalog.vectors[dataset.codec.items.encode([5, 3, 4, "nothing"])]
        assert vectors.tolist() == [[1.5, 2], [0.5, -1], [0, 0], [0, 0]]
    with pytest.raises(UserError, match="row 2: this vector has 1 numbers, others 2"):
        prepared(
            tmp_path, LOG, item_vectors=lists[:2].with_columns(vector=pl.Series([[1.0, 2], [3.0]]))
        )


def test_a_minimum_count_is_counted_on_the_training_period(tmp_path):
    item = pl.Series(["common"] * 158 + ["rare"] * 2 + ["later"] * 40)
    dataset = prepared(tmp_path, LOG.with_columns(item_id=item), min_count=3)
    rows = dataset.catalog.items["item_id"].take(
        dataset.codec.items.encode(["common", "rare", "later"])
    )
    assert (rows.offsets.tolist(), dataset.schema.item_features) == ([0, 1, 1, 1], {"item_id": 2})
    assert in_log_order(dataset)["item_id"].equals(item)


def test_hashed_ids_share_rows_but_keep_their_identity(tmp_path):
    dataset = prepared(tmp_path, LOG, hash_items=4, hash_users=2)
    assert (dataset.schema.item_features, dataset.schema.user_features) == (
        {"item_id": 5},
        {"user_id": 3},
    )
    assert set(dataset.catalog.items["item_id"].values) == {1, 2, 3, 4}
    assert table(dataset).equals(table(prepared(tmp_path, LOG)))


def test_supplied_events_are_encoded_and_ordered_as_logged_ones(tmp_path):
    log = LOG.drop("label").with_columns(
        pl.col("timestamp") // 30_000 * 30_000,
        rating=ROW % 5 + 0.5,
        play_time=ROW,
        duration=ROW % 7 * 30,
        action=pl.format("a{}", ROW % 3),
        outcome_time=pl.when(ROW % 4 == 0).then(pl.col("timestamp") + 9),
    )
    dataset = prepared(tmp_path, log, labels="rating>=3")
    records, at = log.filter(user_id="7").reverse().to_dicts(), history(dataset, "7")
    encode, logged = dataset.codec.events, dataset.histories
    for events in (encode(records), merge(encode(records[::2]), encode(records[1::2]))):
        assert events.offsets.tolist() == [0, len(at)]
        assert events.item.tolist() == logged.item[at].tolist()
        assert events.time.tolist() == logged.time[at].tolist()
        assert {name: codes.tolist() for name, codes in events.codes.items()} == {
            name: codes[at].tolist() for name, codes in logged.codes.items()
        }


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"timestamp": T0}, "event 1: item_id is missing"),
        ({"item_id": 1, "timestamp": "soon"}, "event 1: timestamp 'soon'"),
        ({"item_id": 1, "timestamp": T0, "label": 3}, "event 1: label 3"),
        ({"item_id": [1], "timestamp": T0}, "item_id must be one value"),
        ({"item_id": "\ud800", "timestamp": T0}, "item_id is not valid Unicode"),
    ],
)
def test_a_bad_supplied_event_is_named(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, LOG).codec.events([{"item_id": "1", "timestamp": T0}, record])
