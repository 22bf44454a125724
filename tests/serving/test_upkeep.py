"""What happens around a server that keeps running: copies, folded logs, sampled searches."""

import shutil

import pytest

import recsys
from recsys import UserError
from tests.serving.helpers import close, post


@pytest.fixture
def asked(shop):
    return {"user_id": "long", "timestamp": shop.now, "candidates": shop.items[:8]}


def events(shop, *items, **fields):
    shared = {"user_id": "long", "timestamp": shop.now - 5, "label": 1, **fields}
    return {"events": [shared | {"item_id": item} for item in items]}


def test_a_bundle_may_be_copied_onto_the_one_being_served(trained, serving, asked, tmp_path):
    old, new = (trained(preset).bundle for preset in ("sim-hard", "twin"))
    served = shutil.copytree(old, tmp_path / "bundle")
    with serving(served) as client:
        before = post(client, "score", asked)
        for path in served.rglob("*.*"):  # as far as `cp` may have come
            path.write_bytes(bytes(path.stat().st_size))
        assert post(client, "score", asked) == before
        shutil.copytree(new, served, dirs_exist_ok=True)
        post(client, "reload", None)
        assert post(client, "score", asked) == recsys.Scorer(new).score(asked)
        assert not any((tmp_path / "events" / ".copies").iterdir())


def test_a_full_disk_refuses_a_swap(trained, serving, asked, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (link := tmp_path / "bundle").symlink_to(trained("sim-hard").bundle)
    new = trained("twin").bundle
    with serving(link) as client:
        before = post(client, "score", asked)
        monkeypatch.setattr("shutil.copyfile", full)
        link.unlink()
        link.symlink_to(new)
        response = client.post("/v1/reload")
        assert (response.status_code, "No space" in response.text) == (422, True)
        assert post(client, "score", asked) == before


def test_a_log_folded_in_twice_counts_once(serving, asked, shop, tmp_path):
    data, run, bundle = (tmp_path / name for name in ("data", "run", "bundle"))
    recsys.prepare(shop.before, data, ignore="event_id", **shop.cuts)  # but not the server's
    recsys.train("avg-pool", data, run, ["train.max_steps=1"])
    recsys.export(run, bundle)
    with serving(bundle) as client:
        post(client, "events", events(shop, shop.items[0], "novelty"))
        before = post(client, "score", asked)["scores"]
        for _ in range(2):
            recsys.prepare(tmp_path / "events", data, append=True)
            recsys.export(run, bundle, newest=True, overwrite=True)
            post(client, "reload", None)
            assert len(client.service.scorer.posted) == 0
            close(post(client, "score", asked)["scores"], before)


def test_events_that_are_never_folded_in_have_a_limit(bundle, serving, shop, monkeypatch):
    monkeypatch.setattr("recsys.serving.service.MAX_POSTED", 2)
    with serving(bundle) as client:
        post(client, "events", events(shop, 1, 2))
        response = client.post("/v1/events", json=events(shop, 3))
        assert (response.status_code, "prepare --append" in response.text) == (503, True)


def test_other_files_in_the_log_s_folder_are_left_alone(bundle, serving, shop, tmp_path):
    (tmp_path / "events").mkdir()
    (own := tmp_path / "events" / "events-raw.jsonl").write_text("[\n{")
    with serving(bundle) as client:
        post(client, "events", events(shop, 1))
    assert own.read_text() == "[\n{"
    own.with_name("events-2020-01-01.jsonl").write_text('{"user_id": "u1"}\n')
    with pytest.raises(UserError, match="damaged: .*2020-01-01.* lacks"), serving(bundle):
        pass


@pytest.mark.parametrize("preset", ["sim-hard", "twin-v2", "hybrid"])
def test_coverage_is_sampled(preset, trained, serving, asked, shop, monkeypatch):
    def measured(part):
        name, labels = f"recsys_search_coverage_{part}", {"tower": "long", "of": "weight"}
        return client.service.metrics.registry.get_sample_value(name, labels)

    monkeypatch.setattr("recsys.serving.coverage.EVERY", 0)
    ages = range(600, 1000)  # of one bucket
    alike = [{"item_id": shop.items[0], "timestamp": shop.now - age, "label": 1} for age in ages]
    asked["candidates"] = shop.items[:1]
    with serving(trained(preset).bundle) as client:
        post(client, "score", asked | {"history": alike[:50]})  # the search keeps them all
        assert measured("sum") == pytest.approx(1)
        post(client, "score", asked | {"history": alike})  # 100 of 400 equal weights
        assert measured("sum") == pytest.approx(1.25)
        monkeypatch.setattr("recsys.serving.coverage.EVERY", 3600)
        assert post(client, "score", asked) == post(client, "score", asked)
        assert measured("count") == 3
