import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from itertools import product

import httpx
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

import recsys
from recsys import UserError
from recsys.serving import guard
from recsys.serving.metrics import Metrics
from tests.serving.helpers import close, differ, post, server_process


@pytest.fixture
def asked(shop):
    return {"user_id": "long", "timestamp": shop.now, "candidates": shop.items[:8]}


def click(shop, i, **fields):
    event = {"user_id": "long", "item_id": shop.items[i % 50], "timestamp": shop.now - 1 - i}
    return {"events": [event | {"label": 1, **fields}]}


def logged(folder):
    texts = [path.read_text() for path in sorted(folder.glob("*.jsonl"))]
    return [json.loads(line) for text in texts for line in text.splitlines()]


def test_limits_and_malformed_requests_name_the_field(bundle, serving, asked, monkeypatch):
    with serving(bundle) as client:
        for route, body, message in [
            ("score", asked | {"candidates": ["i"] * 10_001}, "candidates: the limit is 10,000"),
            ("score", asked | {"history": [{}] * 1_000_001}, "history: the limit is 1,000,000"),
            ("score", asked | {"user_id": ["a"]}, "user_id: an id is"),
            ("score", asked | {"user_id": "\ud800"}, "not valid JSON"),
            ("recommend", {"user_id": "long", "k": 0}, "k: "),
            ("events", {"events": [{"user_id": 1, "timestamp": 1}]}, "events[0].item_id: required"),
            ("events", [], "a JSON object with events"),
        ]:
            response = client.post(f"/v1/{route}", content=json.dumps(body))
            assert (response.status_code, message in response.json()["detail"]) == (422, True)
        assert client.post("/v1/score", content="[" * 100_000).status_code == 422
        assert post(client, "score", asked | {"candidates": []}) == {"scores": []}
        monkeypatch.setattr(guard, "MAX_BODY", 100)
        for content in (b" " * 101, iter([b" " * 60] * 2)):  # the second states no length
            assert client.post("/v1/score", content=content).status_code == 413


def test_beyond_loopback_it_takes_a_token(bundle, serving, asked, monkeypatch):
    monkeypatch.delenv("RECSYS_TOKEN", raising=False)
    with pytest.raises(UserError, match="RECSYS_TOKEN"):
        recsys.serve("no-bundle", host="0.0.0.0")
    with serving(bundle, token="s3cret") as client:
        for given in (b"", b"Bearer s3cre", b"s3cret", "Bearer é".encode()):
            for route in ("score", "recommend", "events", "reload"):
                response = client.post(f"/v1/{route}", json=asked, headers={"Authorization": given})
                assert response.status_code == 401
        assert [client.get(path).status_code for path in ("/metrics", "/health")] == [401, 200]
        client.headers["Authorization"] = "Bearer s3cret"
        assert len(post(client, "score", asked)["scores"]) == 8
    with serving(bundle) as client:
        for origin, status in (("https://shop.example", 403), ("http://localhost:8000", 200)):
            assert (
                client.post("/v1/score", json=asked, headers={"Origin": origin}).status_code
                == status
            )


def test_overload_is_shed_at_once(bundle, serving, asked, monkeypatch):
    with serving(bundle, max_pending=2) as client, ThreadPoolExecutor(6) as threads:
        go = threading.Event()
        monkeypatch.setattr(client.service.scorer, "score", lambda _: go.wait(60))
        sent = as_completed(threads.submit(client.post, "/v1/score", json=asked) for _ in range(6))
        shed = [next(sent).result() for _ in range(4)]  # while the first is still being served
        assert {(r.status_code, r.headers["Retry-After"]) for r in shed} == {(503, "1")}
        assert client.get("/health").json()["status"] == "ok"
        go.set()
        assert [future.result().status_code for future in sent] == [200, 200]


def test_metrics_and_openapi(bundle, serving, asked, shop):
    with serving(bundle) as client:
        post(client, "events", click(shop, 0))
        post(client, "score", asked | {"candidates": [shop.items[0], "<new>"]})
        found = {
            (sample.name.removeprefix("recsys_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(client.get("/metrics").text)
            for sample in family.samples
        }
        schema, version = (
            client.get("/openapi.json").json(),
            client.get("/health").json()["version"],
        )
    wanted = {
        ("requests_total", "score", "200"): 1,
        ("candidates_total",): 2,
        ("empty_searches_total", "long"): 1,
        ("events_found_sum", "short"): 100,
        ("attention_entropy_count", "long"): 1,
        ("history_length_sum",): len(shop.before.filter(user_id="long")) + 1,
        ("unknown_ids_total", "candidates"): 1,
        ("event_write_seconds_count",): 1,
        ("stage_seconds_count", "esu"): 1,
        ("posted_events",): 1,
        ("model_info", "4", version): 1,
    }
    assert {key: found.get(key) for key in wanted} == wanted
    assert {"/v1/score", "/v1/recommend", "/v1/events", "/health"} <= schema["paths"].keys()
    assert "candidates" in schema["components"]["schemas"]["ScoreRequest"]["required"]


def test_weights_are_read_for_the_metrics_only_now_and_then(bundle, asked, shop, monkeypatch):
    monkeypatch.setattr("recsys.serving.metrics._WEIGHED_EVERY", 3600)
    scorer = recsys.Scorer(bundle)
    scorer.metrics = Metrics()
    for _ in range(3):
        scorer.score(asked | {"candidates": [shop.items[0]]})
    count = partial(scorer.metrics.registry.get_sample_value, labels={"tower": "short"})
    assert (count("recsys_events_found_count"), count("recsys_attention_entropy_count")) == (3, 1)


def test_every_acknowledged_event_survives_sigkill(bundle, serving, asked, shop, tmp_path):
    acknowledged, enough = [], threading.Event()

    def keep_posting(client, first):
        with suppress(httpx.TransportError):
            for i in range(first, 10**6, 4):
                post(client, "events", click(shop, i, event_id=f"k{i}"))
                acknowledged.append(f"k{i}")
                if len(acknowledged) >= 40:
                    enough.set()

    with (
        server_process(bundle, tmp_path / "events") as (process, client),
        ThreadPoolExecutor(4) as threads,
    ):
        with pytest.raises(UserError, match="another server"), serving(bundle):
            pass
        for first in range(4):
            threads.submit(keep_posting, client, first).add_done_callback(lambda _: enough.set())
        enough.wait()
        process.kill()
    with max((tmp_path / "events").glob("*.jsonl")).open("a") as file:
        file.write('{"user_id":"long","item_')  # as a power cut may leave it
    with serving(bundle) as client:
        post(client, "events", click(shop, 999))
        events, scorer = logged(tmp_path / "events"), recsys.Scorer(bundle)
        assert len(acknowledged) >= 40
        assert set(acknowledged) <= {event["event_id"] for event in events}
        scorer.post({"events": events})
        assert post(client, "score", asked) == scorer.score(asked)


def test_an_event_that_cannot_be_written_does_not_count(
    bundle, serving, asked, shop, tmp_path, monkeypatch
):
    def full(_):
        raise OSError(28, "No space left on device")

    with serving(bundle) as client:
        before = post(client, "score", asked)
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", full)
            response = client.post("/v1/events", json=click(shop, 0, event_id=1))
        assert (response.status_code, "No space" in response.text) == (503, True)
        assert (post(client, "score", asked), logged(tmp_path / "events")) == (before, [])
        assert post(client, "events", click(shop, 0, event_id=1))["accepted"] == 1


def test_a_bundle_knows_which_logged_events_it_holds(trained, serving, asked, shop, tmp_path):
    run, data = trained("sim-hard").run, shutil.copytree(shop.data, tmp_path / "data")
    recsys.export(run, tmp_path / "bundle")
    with serving(tmp_path / "bundle") as client:
        post(client, "events", click(shop, 0, event_id=1, label=0))
        post(client, "events", click(shop, 0, event_id=1))
        post(client, "events", click(shop, 1, timestamp=str(shop.now - 2) + "000", note='"\n,é'))
        post(client, "events", click(shop, 2, event_id="late", label=0))
        recsys.prepare(tmp_path / "events", data, append=True, **shop.cuts)
        post(client, "events", click(shop, 2, event_id="late", outcome_time=shop.now - 1))
        post(client, "events", click(shop, 3))
        before = post(client, "score", asked)["scores"]
        new = recsys.export(run, tmp_path / "bundle", newest=True, data=data, overwrite=True)
        assert post(client, "reload", None)["version"] == new["version"]
        assert len(client.service.scorer.posted) == 2
        close(post(client, "score", asked)["scores"], before)


def test_swaps_drop_no_request_lose_no_event_and_mix_no_versions(
    trained, serving, asked, shop, tmp_path
):
    bundles = [trained(preset).bundle for preset in ("sim-hard", "twin-v2")]
    scorers, link = [recsys.Scorer(bundle) for bundle in bundles], tmp_path / "current"
    other = asked | {"user_id": shop.before["user_id"].max()}
    wanted = {scorer.version: scorer.score(other) for scorer in scorers}
    differ(*(answer["scores"] for answer in wanted.values()))

    def point(bundle):
        (tmp_path / "next").symlink_to(bundle)
        (tmp_path / "next").replace(link)

    def keep_asking(first):
        for i in range(first, 10**6, 2):
            post(client, "events", click(shop, i))
            response = client.post("/v1/score", json=other)
            assert response.json() == wanted[response.headers["X-Model-Version"]]
            if done.is_set():
                return (i - first) // 2 + 1

    point(bundles[0])
    done = threading.Event()
    with serving(link) as client, ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(keep_asking, first) for first in range(2)]
        try:
            for turn in (1, 0, 1):
                point(bundles[turn])
                assert post(client, "reload", None)["version"] == scorers[turn].version
            point(shutil.copytree(bundles[0], tmp_path / "bad", ignore=lambda *_: ["item.npy"]))
            refused = client.post("/v1/reload")
        finally:
            done.set()
        assert (refused.status_code, "item.npy is missing" in refused.text) == (422, True)
        assert sum(each.result() for each in clients) == len(client.service.scorer.posted)
        scorers[1].post({"events": logged(tmp_path / "events")})
        close(post(client, "score", asked)["scores"], scorers[1].score(asked)["scores"])


def test_odd_values_are_refused_or_leave_a_log_that_appends(bundle, serving, asked, shop, tmp_path):
    odd = [
        None,
        True,
        "",
        " ",
        "NULL",
        "é\0\n",
        -1,
        1.5,
        1e300,
        float("nan"),
        10**30,
        [],
        [[1]],
        {},
    ]
    fields = "user_id item_id timestamp event_id outcome_time label duration category author_id @"
    with serving(bundle) as client:
        for i, (field, value) in enumerate(product(fields.split(), odd)):
            events = click(shop, i, **{field: value})
            supplied = asked | {"history": events["events"], "context": {"duration": value}}
            for route, body in [("events", events), *[("score", supplied)] * (field == "duration")]:
                assert client.post(f"/v1/{route}", content=json.dumps(body)).status_code in (
                    200,
                    422,
                )
        before = post(client, "score", asked)
    with serving(bundle) as client:
        assert post(client, "score", asked) == before
    data = shutil.copytree(shop.data, tmp_path / "data")
    allow = "stray-times,unreadable"  # the two events dated around 1970; all others must be there
    new = recsys.prepare(tmp_path / "events", data, append=True, allow=allow, **shop.cuts)
    timely = [event for event in logged(tmp_path / "events") if event["timestamp"] > 2]
    assert new.meta.events == len(shop.before) + len(timely)


def test_integer_ids_stay_integers_through_the_event_log(log, serving, tmp_path):
    numbered = pl.col("user_id", "item_id").str.slice(1).cast(int)
    events = pl.read_parquet(log / "events.parquet").with_columns(numbered)
    recsys.prepare(events, tmp_path / "data")
    recsys.train("avg-pool", tmp_path / "data", tmp_path / "run", ["train.max_steps=1"])
    recsys.export(tmp_path / "run", tmp_path / "bundle")
    with serving(tmp_path / "bundle") as client:
        post(client, "events", {"events": events.tail(1).with_columns(item_id=9999).to_dicts()})
        recsys.prepare(tmp_path / "events", tmp_path / "data", append=True)
        recsys.export(tmp_path / "run", tmp_path / "bundle", newest=True, overwrite=True)
        post(client, "reload", None)
        assert 9999 in post(client, "recommend", {"user_id": 1, "k": 1000})["items"]


def test_a_new_bundle_is_noticed(trained, serving, tmp_path, monkeypatch):
    monkeypatch.setattr("recsys.serving.app.WATCH_EVERY", 0.01)
    recsys.export(trained("sim-hard").run, tmp_path / "bundle")
    recsys.Scorer(trained("twin").bundle).warm_up()  # no kernel is compiled during the wait
    with serving(tmp_path / "bundle") as client:
        new = recsys.export(trained("twin").run, tmp_path / "bundle", overwrite=True)["version"]
        versions = (
            time.sleep(0.05) or client.get("/health").json()["version"] for _ in range(2000)
        )
        assert new in versions
