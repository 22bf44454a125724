"""Requests and rows as people save and type them, through the command line."""

import json

import polars as pl
import pytest
from typer.testing import CliRunner

import recsys
from recsys import UserError
from recsys.cli import app
from recsys.data.dataset import Dataset
from tests.serving.helpers import close, request_for


def run(*arguments, stdin=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def rows(shop):
    return shop.before.tail(6)["user_id", "item_id", "timestamp"]


@pytest.fixture(scope="module")
def wanted(bundle, rows):
    return recsys.score(bundle, [request_for(row) for row in rows.iter_rows(named=True)])


@pytest.mark.parametrize(
    ("start", "between", "end"),
    [("", "\n", ""), ("\ufeff", "\r\n", "\r\n\r\n"), ("\n ", " \r", "")],
)
def test_marks_line_ends_and_blank_lines(start, between, end, bundle, rows, wanted, tmp_path):
    lines = [json.dumps(request_for(row)) for row in rows.iter_rows(named=True)]
    content = (start + between.join(lines) + end).encode()
    (tmp_path / "requests.txt").write_bytes(content)
    assert run("score", bundle, tmp_path / "requests.txt") == wanted
    one_by_one = recsys.score(bundle, iter(lines))
    assert run("score", bundle, "-", stdin=content) == one_by_one


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{'user_id': 'u1'}", "line 2: the request is not valid JSON"),
        (b'{\n"user_id": "u1"}', "line 2: write each request on one line"),
        (b'[{"user_id": "u1"}]', "line 2: a request is a JSON object"),
        (b'{"user_id": "u1"}', "line 2: candidates: required"),
        (b'{"candidates": []}', "line 2: user_id: required"),
        (b'{"user_id": "u1", "candidates": "i1"}', "line 2: candidates: "),
        (b'{"user_id": "u1", "candidates": ["i1", 1.5]}', r"line 2: candidates\[1\]: an id is"),
        (b'{"user_id": 1, "candidates": [], "timestmap": 5}', "did you mean 'timestamp'"),
        (b'{"history": [{"item_id": 1}], "candidates": []}', "history: event 0: timestamp is"),
        ('{"user_id": "é"}'.encode("cp1252"), "is not UTF-8"),
    ],
)
def test_a_bad_request_is_named(line, message, bundle, tmp_path):
    (tmp_path / "requests.jsonl").write_bytes(b'{"user_id": 1, "candidates": []}\n' + line)
    with pytest.raises(UserError, match=message):
        run("score", bundle, tmp_path / "requests.jsonl")


def test_tables_of_rows(bundle, rows, wanted, tmp_path):
    scores = [answer["scores"][0] for answer in wanted]
    typed = rows.with_columns(pl.from_epoch("timestamp").dt.strftime("%Y-%m-%d %H:%M:%S"))
    typed.rename({"user_id": "User ID", "item_id": "Product"}).write_csv(
        tmp_path / "rows.csv", separator=";", include_bom=True, line_terminator="\r\n"
    )
    printed = run("score", bundle, tmp_path / "rows.csv", "--column", "item_id=Product")
    close([row["score"] for row in printed], scores)
    assert [row["timestamp"] for row in printed] == typed["timestamp"].to_list()
    close(recsys.score(bundle, rows.to_pandas())["score"], scores)

    rows.write_parquet(tmp_path / "rows.parquet")
    command = "score", bundle, tmp_path / "rows.parquet", "--out", tmp_path / "scores.parquet"
    assert run(*command) == []
    written = pl.read_parquet(tmp_path / "scores.parquet")
    assert written[rows.columns].equals(rows)
    close(written["score"], scores)
    with pytest.raises(UserError, match="--overwrite"):
        run(*command)

    (tmp_path / "bad.csv").write_text("user_id,item_id,timestamp\nu1,i1,5\nu1,i1,soon\n")
    with pytest.raises(UserError, match="bad.csv, line 3: timestamp 'soon'"):
        run("score", bundle, tmp_path / "bad.csv")


def test_recommend(bundle):
    named = run("recommend", bundle, "--user", "long", "--user", "new", "-k", 3, "--explain")
    assert [(len(each["items"]), len(each["explanations"])) for each in named] == [(3, 3)] * 2
    [piped] = run("recommend", bundle, "-", stdin='{"user_id": "long", "k": 3}')
    assert piped["items"] == named[0]["items"]


def test_requests_of_a_file_share_batches_and_keep_their_answers(trained, shop, tmp_path):
    scorer, batches = recsys.Scorer(trained("hybrid").bundle), []
    scorer.post({"events": shop.later.filter(user_id="long").to_dicts()})
    requests = [request_for(row) for row in shop.before.tail(30).iter_rows(named=True)]
    requests[3] |= {"context": {"duration": (1, 999)}, "candidates": [shop.items[0], "<new>"]}
    requests[5] |= {"user_id": "<new>"}
    requests[7] |= {"candidates": []}
    requests[9] |= {"user_id": "long", "timestamp": shop.now}
    requests[20] |= {"history": []}
    alone = [scorer.score(request) for request in requests]
    scorer.bundle.model.register_forward_hook(lambda *_: batches.append(1))
    for found, wanted in zip(recsys.score(scorer, requests), alone, strict=True):
        close(found.pop("scores"), wanted.pop("scores"))
        assert found == wanted
    assert len(batches) <= 5

    for mistake in ({"timestamp": "soon"}, {"candidates": 5}):
        lines = map(json.dumps, [*requests[:4], requests[4] | mistake, *requests[5:]])
        (tmp_path / "requests.jsonl").write_text("\n".join(lines))
        command = ["score", str(scorer.bundle.path), str(tmp_path / "requests.jsonl")]
        result = CliRunner().invoke(app, command)
        assert (len(result.stdout.splitlines()), "line 5: " in str(result.exception)) == (4, True)


def test_a_table_says_how_it_writes_times(bundle, rows, wanted, tmp_path):
    local = pl.from_epoch("timestamp").dt.convert_time_zone("Asia/Tokyo")
    rows.with_columns(local.dt.strftime("%d/%m/%Y %H:%M:%S")).write_csv(tmp_path / "rows.csv")
    options = "--date-order", "dmy", "--timezone", "Asia/Tokyo"
    printed = run("score", bundle, tmp_path / "rows.csv", *options)
    close([row["score"] for row in printed], [answer["scores"][0] for answer in wanted])
    with pytest.raises(UserError, match="row 1: .* long before the log"):
        recsys.score(bundle, rows.head(1), time_unit="ms")
    with pytest.raises(UserError, match="is for a table"):
        run("score", bundle, "-", *options)


@pytest.mark.parametrize(("preset", "batches"), [("twin-v2", [1, 1]), ("sim-hard", [3, 1])])
def test_every_history_is_indexed_only_once_that_pays(preset, batches, trained, shop, monkeypatch):
    monkeypatch.setattr("recsys.serving.scorer._EVENTS_A_USER", len(shop.before) // 5)
    scorer, run = recsys.Scorer(trained(preset).bundle), []
    rows = shop.before.unique("user_id", keep="last", maintain_order=True).head(3)
    wanted = [scorer.score(request_for(row))["scores"][0] for row in rows.iter_rows(named=True)]
    scorer.bundle.model.register_forward_hook(lambda *_: run.append(1))
    for count in batches:
        run.clear()
        close(recsys.score(scorer, rows)["score"], wanted)
        assert len(run) == count


def test_one_row_indexes_one_history_even_if_items_lack_a_category(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("recsys.serving.scorer._EVENTS_A_USER", 1)
    dataset = Dataset.open(shop.data)
    (first,) = dataset.codec.items.decode(dataset.histories.item[:1])
    items = pl.read_parquet(shop.root / "log" / "items.parquet").filter(pl.col("item_id") != first)
    recsys.prepare(shop.before, tmp_path / "data", items=items, **shop.cuts)
    recsys.train("sim-hard", tmp_path / "data", tmp_path / "run", ["train.max_steps=1"])
    recsys.export(tmp_path / "run", tmp_path / "bundle")
    scorer = recsys.Scorer(tmp_path / "bundle")
    assert len(recsys.score(scorer, shop.before.tail(1))) == 1
    assert scorer.bundle.batcher.nbytes == 0
