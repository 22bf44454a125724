"""Nothing is dropped or changed in silence."""

import polars as pl
import pytest

from recsys.errors import UserError
from tests.data.logs import T0, feature, make_log, prepared, report

LOG = make_log()
LINES = LOG.write_csv().splitlines(keepends=True)
ITEMS = pl.DataFrame({"item_id": LOG["item_id"].unique().sort(), "category": "a"})
DIRTY = [
    ("malformed", "7,3\n"),
    ("malformed", f"7,3,{T0},1,extra\n"),
    ("missing", f",3,{T0},1\n"),
    ("missing", "7,3,,1\n"),
    ("unreadable", "7,3,yesterday,1\n"),
    ("unreadable", f"7,3,{T0},2\n"),
    ("stray-times", "new user,new item,15,1\n"),
    ("duplicates", LINES[1]),
]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("clean"), LOG).fingerprint


@pytest.mark.parametrize(("kind", "line"), DIRTY)
def test_a_trace_is_left_out_and_reported_with_its_line(tmp_path, clean, kind, line):
    dataset = prepared(tmp_path, "".join(["title\n", *LINES[:50], "\n", line, *LINES[50:]]))
    assert dataset.fingerprint == clean
    ((found, finding),) = report(dataset).dirt.items()
    assert (found, finding.count) == (kind, 1)
    assert "log.csv, line 53" in finding.example


@pytest.mark.parametrize(("kind", "line"), DIRTY[::2] + DIRTY[-1:])
def test_more_than_a_trace_stops_the_run_unless_allowed(tmp_path, clean, kind, line):
    content = "".join(LINES) + line * 9
    with pytest.raises(UserError, match=f"(?s)9 of 209.*line 202.*--allow {kind}"):
        prepared(tmp_path, content)
    assert prepared(tmp_path, content, allow=kind).fingerprint == clean


def test_lines_are_counted_past_a_malformed_one(tmp_path):
    dataset = prepared(tmp_path, "".join([*LINES[:9], "7,3\n", *LINES[9:], "7,3,never,1\n"]))
    assert "line 203" in report(dataset).dirt["unreadable"].example


def test_a_cut_off_json_line_is_reported(tmp_path, clean):
    path = tmp_path / "log.jsonl"
    path.write_text(LOG.write_ndjson() + '{"user_id": "7", "it', encoding="utf-8")
    dataset = prepared(tmp_path, path)
    assert dataset.fingerprint == clean
    assert "line 201" in report(dataset).dirt["malformed"].example


def test_a_text_cut_inside_an_emoji_does_not_cost_its_json_line(tmp_path, clean):
    path = tmp_path / "log.jsonl"
    path.write_text(LOG.write_ndjson().replace("}", r',"review":"so good \ud83d"}', 1))
    assert prepared(tmp_path, path, ignore=["review"]).fingerprint == clean


def test_rows_that_differ_anywhere_are_not_duplicates(tmp_path):
    twice = pl.concat([LOG.with_columns(slot=1), LOG.with_columns(slot=2)])
    assert prepared(tmp_path, twice).meta.events == 400
    assert prepared(tmp_path, twice.drop("slot"), keep_duplicates=True).meta.events == 400


def test_items_without_metadata(tmp_path):
    with pytest.raises(UserError, match=r"not in the items file: 1 of 22.*row \d+: '0'"):
        prepared(tmp_path, LOG, items=ITEMS[1:])
    dataset = prepared(tmp_path, LOG, items=ITEMS[1:], allow=["no-metadata"])
    assert (feature(dataset, "category", "0"), feature(dataset, "category", "1")) == ([], ["a"])


def test_items_with_two_rows(tmp_path):
    assert not report(prepared(tmp_path, LOG, items=[ITEMS, ITEMS])).dirt
    items = pl.concat([ITEMS, ITEMS[0].with_columns(category=pl.lit("b"))])
    with pytest.raises(UserError, match="row 23: item_id '0' is listed again"):
        prepared(tmp_path, LOG, items=items)
    assert feature(prepared(tmp_path, LOG, items=items, allow="all"), "category", "0") == ["b"]


def test_an_id_that_looks_missing_is_kept_and_pointed_out(tmp_path):
    dataset = prepared(tmp_path, LOG.write_csv())
    assert dataset.codec.items.encode(["NA"])[0] > 0
    assert "may stand for a missing one" in str(report(dataset))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["lable=click"]}, "did you mean 'label'"),
        ({"columns": ["label=clik"]}, "no file has a column 'clik'"),
        ({"columns": ["label"]}, "ROLE=NAME"),
        ({"labels": ["ratng>=4"]}, "no such column"),
        ({"labels": ["label>=high"]}, "not a number"),
        ({"categorical": ["zip"]}, "no file has a column 'zip'"),
        ({"allow": "duplicate"}, "did you mean 'duplicates'"),
        ({"format": "movielense"}, "did you mean 'movielens'"),
        ({"timezone": "Mars"}, "--timezone"),
        ({"min_count": 0}, "--min-count"),
        ({"valid_form": 1}, "did you mean 'valid_from'"),
        ({"items": "nowhere.csv"}, "no such file"),
    ],
)
def test_a_mistaken_option_is_named(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, LOG, **options)
