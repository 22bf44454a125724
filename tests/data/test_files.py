"""Each ordinary way of saving a log gives the same dataset, or a message that names the cause."""

import gzip
import json
from uuid import UUID

import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recsys.errors import UserError
from tests.data.logs import T0, feature, make_log, prepared, report, saved, table

LOG = make_log().with_columns(play_time=pl.int_range(200) * 7.25, duration=pl.lit(1500))
CSV = LOG.write_csv()
HEADER, BODY = CSV.split("\n", 1)
INSTANT = pl.from_epoch("timestamp")


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("plain"), LOG).fingerprint


def timed(times):
    return LOG.with_columns(timestamp=times)


def labelled(no, yes):
    return LOG.with_columns(pl.col("label").replace_strict({0: no, 1: yes})).write_csv()


FILES = {
    "plain.csv": CSV,
    "tabs.tsv": LOG.write_csv(separator="\t"),
    "semicolons.csv": LOG.write_csv(separator=";"),
    "bars.txt": LOG.write_csv(separator="|"),
    "quoted.csv": LOG.write_csv(quote_style="always"),
    "padded.csv": LOG.write_csv(quote_style="always").replace(",", ", "),
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "unended.csv": CSV.rstrip(),
    "header.csv": " User ID,itemId ,TIMESTAMP,Label,Play-Time,duration\n" + BODY,
    "titled.csv": "Clicks, March\n\nsep=,\n" + CSV,
    "gaps.csv": CSV.replace("\n", "\n\n,,,,,\n  \n", 5) + "\n\n",
    "indexed.csv": LOG.to_pandas().to_csv(),
    "true-false.csv": labelled("False", "TRUE"),
    "float-labels.csv": labelled("0.0", "1.0"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": LOG.write_ndjson(),
    "zipped.json.gz": gzip.compress(LOG.write_ndjson().encode()),
    "milliseconds.csv": timed(pl.col("timestamp") * 1000).write_csv(),
    "nanoseconds.csv": timed(pl.col("timestamp") * 10**9).write_csv(),
    "fractions.csv": timed(pl.col("timestamp") * 1.0).write_csv(float_precision=3),
    "iso.csv": timed(INSTANT).write_csv(),
    "utc.csv": timed(INSTANT.dt.strftime("%FT%TZ")).write_csv(),
    "zoned.csv": timed(INSTANT.dt.convert_time_zone("Asia/Kolkata")).write_csv(),
    "words.csv": timed(INSTANT.dt.strftime("%d %b %Y %I:%M:%S %p")).write_csv(),
    "dotted.csv": timed(INSTANT.dt.strftime("%d.%m.%Y %T")).write_csv(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_saved_log_gives_the_same_dataset(tmp_path, expected, name):
    dataset = prepared(tmp_path, saved(tmp_path / name, FILES[name]))
    assert dataset.fingerprint == expected
    assert not report(dataset).dirt


SETTLED = {  # the file, what is said about it, and the option that settles it
    "day first": (
        timed(INSTANT.dt.strftime("%d/%m/%Y %T")).write_csv(),
        "line 2.*--date-order dmy",
        {"date_order": "dmy"},
    ),
    "month first": (
        timed(INSTANT.dt.strftime("%-m/%-d/%y %T")).write_csv(),
        "--date-order mdy",
        {"date_order": "mdy"},
    ),
    "digits": (
        timed(INSTANT.dt.strftime("%Y%m%d%H%M%S")).write_csv(),
        "--time-format %Y%m%d%H%M%S",
        {"time_format": "%Y%m%d%H%M%S"},
    ),
    "utf-16": (CSV.encode("utf-16"), "--encoding utf-16", {"encoding": "utf-16"}),
    "gb18030": (CSV.encode("gb18030"), "--encoding", {"encoding": "gb18030"}),
    "decimal comma": (
        LOG.write_csv(separator=";", decimal_comma=True),
        "--decimal-comma",
        {"decimal_comma": True},
    ),
    "no header": (BODY, "--header", {"header": HEADER}),
    "separator": (CSV.replace(",", "::"), "--separator", {"separator": "::"}),
    "other names": (
        CSV.replace("user_id", "Visitor"),
        "'Visitor'.*--column user_id=NAME",
        {"columns": {"user_id": "Visitor"}},
    ),
}


@pytest.mark.parametrize("name", SETTLED)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, expected, name):
    content, message, options = SETTLED[name]
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, content)
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]
    assert prepared(tmp_path, content, **options).fingerprint == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", "", "is empty"),
        ("log.csv", HEADER, "no events"),
        ("log.csv", CSV.replace("label", "user id"), "two columns for user_id"),
        ("log.csv", CSV.replace(",1500\n", ',"1500\n', 1), "line 2: a quote is not closed"),
        ("log.csv", timed(pl.lit("1.7E+09")).write_csv(), "spreadsheet has rounded"),
        ("log.csv", timed(45000 + pl.int_range(200) / 8).write_csv(), "spreadsheet's date"),
        ("log.csv", labelled(1, 5), "--label 'label>=4'"),
        ("log.csv.gz", gzip.compress(CSV.encode())[:-99], "cannot be read"),
        ("log.parquet", CSV, "cannot be read"),
        ("log.json", json.dumps(LOG.to_dicts()), "JSON array"),
        ("log.xlsx", "PK", "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, saved(tmp_path / name, content))


def test_frames_give_the_same_dataset(tmp_path, expected):
    frames = [LOG.lazy(), LOG.to_pandas(), LOG.to_pandas().set_index("user_id"), timed(INSTANT)]
    frames.append(LOG.cast({"user_id": pl.Categorical, "label": pl.Boolean}))
    assert {prepared(tmp_path, frame).fingerprint for frame in frames} == {expected}


def test_pandas_objects_are_read_as_their_text(tmp_path):
    log = LOG.to_pandas().assign(user_id=UUID(int=7), item_id=[1, "a"] * 100)
    rows = table(prepared(tmp_path, log))
    assert (set(rows["user_id"]), set(rows["item_id"])) == ({str(UUID(int=7))}, {"1", "a"})


def test_a_log_shuffled_into_three_files_gives_the_sorted_file_s_dataset(tmp_path):
    log = LOG.with_columns(pl.col("timestamp") // 20_000 * 20_000)  # many ties
    shuffled, folder = log.sample(fraction=1, shuffle=True, seed=0), tmp_path / "parts"
    (folder / "later").mkdir(parents=True)
    shuffled[:70].write_csv(folder / "a.csv")
    shuffled[70:90].select(reversed(log.columns)).write_parquet(folder / "later" / "b.parquet")
    shuffled[90:].write_ndjson(folder / "c.jsonl")
    (folder / "_SUCCESS").touch()
    ways = [log, folder, str(folder / "*"), [folder, folder / "a.csv"]]
    assert len({prepared(tmp_path, way).fingerprint for way in ways}) == 1


def test_items_and_users_are_found_beside_the_events(tmp_path):
    folder = tmp_path / "log"
    folder.mkdir()
    LOG.write_csv(folder / "events.csv")
    LOG.select(pl.col("item_id").unique(), category=pl.lit("a")).write_csv(folder / "items.csv")
    LOG.select(pl.col("user_id").unique(), city=pl.lit("b")).write_parquet(folder / "users.parquet")
    schema = prepared(tmp_path, folder).schema
    assert (schema.item_features, schema.user_features) == ({"category": 2}, {"city": 2})


def test_ids_match_between_a_csv_and_a_typed_file(tmp_path):
    ids = [7, 2**53 + 1, 2**53]
    events = LOG.with_columns(item_id=pl.Series(ids * 67)[:200])
    items = pl.DataFrame({"sku": ids, "category": ["a", "b", "c"]})
    dataset = prepared(tmp_path, events.write_csv(), items=items, columns=["items.item_id=sku"])
    assert [feature(dataset, "category", item) for item in ids] == [["a"], ["b"], ["c"]]
    assert set(table(dataset)["item_id"]) == set(ids)
    assert dataset.codec.items.encode(["7", 7, "007"]).astype(bool).tolist() == [True, True, False]


TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc", "Z"]), min_size=1, max_size=6)


@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    ids=st.lists(st.tuples(TEXT | st.just('a,"b";c\td|'), TEXT), min_size=10, max_size=30),
    form=st.sampled_from([",", "\t", ";", "jsonl", "parquet"]),
)
def test_any_ids_come_back_as_written(tmp_path, ids, form):
    rows = [(f"u{user}", f"i{item}", T0 + i) for i, (user, item) in enumerate(ids)]
    log = pl.DataFrame(rows, ["user_id", "item_id", "timestamp"], orient="row")
    path = tmp_path / f"log.{form if len(form) > 1 else 'csv'}"
    if len(form) == 1:
        log.write_csv(path, separator=form)
    else:
        (log.write_ndjson if form == "jsonl" else log.write_parquet)(path)
    assert table(prepared(tmp_path, path)).drop("known").rows() == sorted(rows)
