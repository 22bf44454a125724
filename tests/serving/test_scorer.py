import json
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
import torch

import recsys
from recsys import UserError
from recsys.data.store import Histories
from recsys.serving.bundle import Bundle
from recsys.serving.requests import by_role
from recsys.serving.shortlist import Catalogue, _largest
from recsys.serving.users import _without
from tests.serving.helpers import close, differ


@pytest.fixture
def scorer(bundle):
    return recsys.Scorer(bundle)


@pytest.fixture
def asked(shop):
    return {"user_id": "long", "timestamp": shop.now, "candidates": shop.items[:20]}


def event(shop, **fields):
    return {"user_id": "long", "item_id": shop.items[0], "timestamp": shop.now - 60, **fields}


def test_a_time_in_any_form_gives_the_same_scores(scorer, asked, shop):
    now = shop.before["timestamp"][-500]
    moment = datetime.fromtimestamp(now, UTC)
    wanted = scorer.score(asked | {"timestamp": now})
    for form in (now * 1000, now * 10**9, float(now), str(now), moment, moment.isoformat()):
        assert scorer.score(asked | {"timestamp": form}) == wanted
    differ(scorer.score(asked)["scores"], wanted["scores"])
    for wrong in ("yesterday", True, [now], 10**30, float("nan")):
        with pytest.raises(UserError, match="timestamp"):
            scorer.score(asked | {"timestamp": wrong})


def test_only_earlier_events_count(scorer, asked, shop):
    before = scorer.score(asked)["scores"]
    scorer.post({"events": [event(shop, timestamp=shop.now, label=1)]})
    assert scorer.score(asked)["scores"] == before
    scorer.post({"events": [event(shop, timestamp=shop.now - 1, label=1)]})
    differ(scorer.score(asked)["scores"], before)


def test_a_purchase_counts_from_when_it_became_known(scorer, asked, shop):
    noon, hour = shop.now, 3600
    before = scorer.score(asked)["scores"]
    evening = scorer.score(asked | {"timestamp": noon + 6 * hour})["scores"]
    bought = event(shop, timestamp=noon - 2 * hour, outcome_time=noon + 2 * hour, label=1)
    scorer.post({"events": [bought]})
    assert scorer.score(asked)["scores"] == before
    differ(scorer.score(asked | {"timestamp": noon + 6 * hour})["scores"], evening)
    assert scorer.score(asked | {"history": [bought]}) == scorer.score(asked | {"history": []})


def test_a_retry_counts_once_and_a_click_updates_its_impression(scorer, bundle, asked, shop):
    asked["user_id"] = "new"  # so that this one event weighs much
    shown, clicked = (event(shop, user_id="new", event_id=7, label=label) for label in (0, 1))
    only_clicked = recsys.Scorer(bundle)
    only_clicked.post({"events": [clicked]})
    assert scorer.post({"events": [shown, shown]}) == {"accepted": 1, "repeated": 1}
    differ(scorer.score(asked)["scores"], only_clicked.score(asked)["scores"])
    for events, accepted in (([clicked], 1), ([clicked], 0), ([shown], 0)):
        assert scorer.post({"events": events})["accepted"] == accepted
        assert scorer.score(asked) == only_clicked.score(asked)


@pytest.mark.parametrize("preset", ["sim-hard", "twin-v2"])
def test_an_event_in_the_bundle_is_known_and_can_be_updated(preset, trained, asked, shop):
    scorer = recsys.Scorer(trained(preset).bundle)
    history, before = shop.before.filter(user_id="long").to_dicts(), scorer.score(asked)["scores"]
    assert scorer.post({"events": history[:50]}) == {"accepted": 0, "repeated": 50}
    history[9] |= {"label": 1, "outcome_time": shop.now - 5}
    assert scorer.post({"events": [history[9]]})["accepted"] == 1
    differ(scorer.score(asked)["scores"], before)
    close(scorer.score(asked)["scores"], scorer.score(asked | {"history": history})["scores"])


def test_a_bad_event_refuses_all_that_came_with_it(scorer, asked, shop):
    before = scorer.score(asked)
    for fields, message in [
        ({"label": 7}, "event 1: label"),
        ({"timestamp": None}, "event 1: timestamp is missing"),
        ({"event_id": "e0", "user_id": "another"}, "event 1: event_id 'e0' belongs to another"),
        ({"label": 1, "Label": 0}, "event 1: two of its fields"),
    ]:
        with pytest.raises(UserError, match=message):
            scorer.post({"events": [event(shop, label=1), event(shop, **fields)]})
    assert scorer.score(asked) == before


def test_unknown_ids_score_alike_and_are_counted(scorer, shop):
    def ask(user, candidate, seen):
        history = [{"item_id": seen, "timestamp": 5, "category": "new"}]
        request = {"user_id": user, "timestamp": 9, "history": history, "explain": True}
        return scorer.score(request | {"candidates": [candidate, shop.items[0]]})

    answer = ask("nobody", "nothing", "nothing")
    assert answer == ask(12, "other", 3.0)
    assert np.isfinite(answer["scores"]).all()
    assert answer["unknown"] == {"user": 1, "candidates": 1, "history": 1}
    assert answer["explanations"][0]["long"] == {"found": 0, "events": []}


def test_a_new_user_has_a_history_once_it_is_posted(scorer, asked, shop):
    new, seen = asked | {"user_id": 5}, event(shop, user_id="5", label=1)
    empty = scorer.score(new)["scores"]
    scorer.post({"events": [seen]})
    assert scorer.score(new)["scores"] == scorer.score(new | {"history": [seen]})["scores"] != empty
    assert scorer.score(new | {"user_id": "05"})["scores"] == empty


def test_context_is_one_value_or_one_for_each_candidate(scorer, asked, shop):
    durations = dict(shop.before["item_id", "duration"].iter_rows())
    own = [durations[item] for item in asked["candidates"]]
    assert scorer.score(asked | {"context": {"duration": own}}) == scorer.score(asked)
    short, long = (scorer.score(asked | {"context": {"duration": d}})["scores"] for d in (1, "999"))
    differ(short, long)
    mixed = scorer.score(asked | {"context": {"duration": np.repeat([1, 999.0], [5, 15])}})
    close(mixed["scores"], short[:5] + long[5:])
    for context, message in [
        ({"duraton": 1}, "did you mean 'duration'"),
        ({"duration": [1]}, "1 values for 20 candidates"),
        ({"duration": "long"}, "must be a number, not 'long'"),
    ]:
        with pytest.raises(UserError, match=message):
            scorer.score(asked | {"context": context})


def test_the_cache_keeps_to_its_budget(scorer, asked, shop):
    scorer.users.budget = 60_000
    users = shop.before["user_id"].unique().sort().to_list()
    for user in users:
        scorer.score(asked | {"user_id": user})
        assert user in scorer.users
        assert 0 < scorer.users.nbytes <= 60_000
    assert users[0] not in scorer.users


def test_explanations(trained, asked, shop):
    asked |= {"explain": True, "candidates": shop.items[:3]}
    answer = recsys.score(trained("hybrid").bundle, asked)
    past = set(shop.before.filter(user_id="long")["item_id", "timestamp"].iter_rows())
    assert len(answer["explanations"]) == 3
    for towers in json.loads(json.dumps(answer))["explanations"]:
        events = towers["long"]["events"]
        assert {(event["item_id"], event["timestamp"]) for event in events} <= past
        weights = [event["weight"] for event in events]
        assert weights == sorted(weights, reverse=True)
        assert sum(weights) >= len(weights) / towers["long"]["found"]
        assert 0 < towers["fusion"]["gate"] < 1
        assert sum(towers["short"]["sessions"]) == pytest.approx(1, abs=1e-5)
    clusters = recsys.score(trained("twin-v2").bundle, asked)["explanations"][0]["long"]["events"]
    assert max(cluster["cluster_size"] for cluster in clusters) > 1


@pytest.mark.parametrize("preset", ["sim-hard", "twin", "sasrec", "transrec"])
def test_recommend_finds_the_best_of_the_catalogue(preset, trained, shop, monkeypatch):
    monkeypatch.setattr("recsys.serving.shortlist._EACH_UNSEEN", 384)  # or it would rank them all
    scorer = recsys.Scorer(trained(preset).bundle)
    catalogue = pl.read_parquet(shop.root / "log" / "items.parquet")["item_id"].to_list()
    user = shop.before["user_id"].max()
    asked, seen = (
        {"user_id": user, "timestamp": shop.now},
        set(shop.before.filter(user_id=user)["item_id"]),
    )
    scores = dict(
        zip(catalogue, scorer.score(asked | {"candidates": catalogue})["scores"], strict=True)
    )
    for left_out in (set(), seen):
        answer = recsys.recommend(scorer, asked, k=20, exclude_seen=bool(left_out))
        assert len(set(answer["items"]) - left_out) == 20
        close(answer["scores"], [scores[item] for item in answer["items"]])
        close(answer["scores"], sorted(scores[i] for i in scores.keys() - left_out)[:-21:-1])


def test_every_label_is_served(log, tmp_path):
    events = pl.read_parquet(log / "events.parquet").rename({"label": "clicked", "user_id": "who"})
    options = {"labels": ["clicked", "long:play_time>=20"], "columns": {"user_id": "who"}}
    recsys.prepare(events, tmp_path / "data", **options)
    recsys.train("din", tmp_path / "data", tmp_path / "run", ["train.max_steps=1"])
    recsys.evaluate(tmp_path / "run", predictions=tmp_path / "wanted.parquet")
    recsys.export(tmp_path / "run", tmp_path / "bundle")
    wanted, scorer = (
        pl.read_parquet(tmp_path / "wanted.parquet"),
        recsys.Scorer(tmp_path / "bundle"),
    )
    names = ["score", "long_score"]
    close(recsys.score(scorer, wanted.rename({"user_id": "who"}))[names], wanted[names])
    user, item, time = wanted.row(0)[:3]
    answer = scorer.score({"user_id": user, "timestamp": time, "candidates": [item]})
    close([*answer["scores"], *answer["tasks"]["long"]], wanted[names].row(0))


def test_a_retry_does_not_undo_an_update_of_another_outcome(scorer, asked, shop):
    begun, ended = (event(shop, event_id=7, label=0, duration=60, play_time=t) for t in (1, 60))
    scorer.post({"events": [begun]})
    before = scorer.score(asked)["scores"]
    scorer.post({"events": [ended]})
    after = scorer.score(asked)["scores"]
    assert scorer.post({"events": [begun]}) == {"accepted": 0, "repeated": 1}
    assert scorer.score(asked)["scores"] == after != before


def test_an_event_id_by_another_name_is_an_id_like_any(scorer, shop):
    events = [event(shop, eventId=key) for key in (0, "0", 0.0)]
    assert scorer.post({"events": events}) == {"accepted": 1, "repeated": 2}
    with pytest.raises(UserError, match=r"events\[0\].event_id: an id is"):
        scorer.post({"events": [event(shop, eventId=[1])]})


def test_fields_are_named_as_the_log_s_format_names_them():
    given = [{"item_id": 1, "play_time_ms": 5, "Shown": 2}]
    settings = {"format": "kuairand", "columns": {"duration": "shown"}}
    assert by_role(given, settings) == [{"item_id": 1, "play_time": 5, "duration": 2}]


@pytest.mark.parametrize("share", [1, 0.5, 0.001])
def test_the_shortlist_is_the_largest_allowed_products(share):
    rng = np.random.default_rng(0)
    products, allowed = rng.standard_normal(50_000), rng.random(50_000) < share
    wanted = np.flatnonzero(allowed)[products[allowed].argsort()[-20:]]
    assert _largest(products, allowed, 20).tolist() == sorted(wanted)


def test_each_removal_takes_the_first_equal_event_that_is_left():
    def history(rows):
        time, item, label = np.array(rows).T
        return Histories(np.array([0, len(rows)]), item, time, {"label": label.astype(np.uint8)})

    rng = np.random.default_rng(0)
    rows = sorted(rng.integers(0, 3, (200, 3)).tolist(), key=lambda row: row[0])
    removed = [rows[i] for i in rng.permutation(150)[:80]]
    left = _without(history(rows), history(removed))
    for row in removed:
        rows.remove(row)
    assert np.column_stack([left.time, left.item, left.codes["label"]]).tolist() == rows


@pytest.mark.parametrize("int8", [False, True])
def test_the_catalogue_s_products_are_those_of_its_vectors(int8, trained, tmp_path):
    recsys.export(trained("sim-hard").run, tmp_path / "bundle", int8)
    catalogue = Catalogue(Bundle(tmp_path / "bundle"))
    vectors = catalogue._vectors(np.arange(catalogue.size))
    query = torch.randn(vectors.shape[1], generator=torch.Generator().manual_seed(0))
    close(catalogue._products(query), (vectors @ query).numpy())
