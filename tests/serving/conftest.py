import shutil
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import polars as pl
import pytest
from fastapi.testclient import TestClient

import recsys
from recsys.serving.app import create_app
from recsys.serving.service import Service

# The user "long" has one block of TWIN-V2's clusters, and gets a second from the later events.
LONG_BEFORE, LONG_LATER = 4300, 100


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A dataset, the events that came after it, and a copy that has had those appended."""
    root = tmp_path_factory.mktemp("shop")
    log = recsys.generate(root / "log", users=60, events=100, items=3000, equal_lengths=True)
    events = pl.read_parquet(log / "events.parquet").sort("timestamp", maintain_order=True)
    joined = pl.col("user_id").rank("dense") <= (LONG_BEFORE + LONG_LATER) // 100
    events = events.with_columns(
        user_id=pl.when(joined).then(pl.lit("long")).otherwise("user_id"),
        event_id=pl.format("e{}", pl.int_range(pl.len())),
    )
    end = events.filter(user_id="long")["timestamp"][LONG_BEFORE]
    before, later = (
        events.filter(pl.col("timestamp") < end),
        events.filter(pl.col("timestamp") >= end),
    )
    cuts = {"valid_from": before["timestamp"][-260], "test_from": before["timestamp"][-200]}
    recsys.prepare(
        before,
        root / "data",
        items=log / "items.parquet",
        users=log / "users.parquet",
        **cuts,
    )
    shutil.copytree(root / "data", root / "appended")
    recsys.prepare(later, root / "appended", append=True, **cuts)
    return SimpleNamespace(
        root=root,
        data=root / "data",
        appended=root / "appended",
        cuts=cuts,
        before=before,
        later=later,
        now=events["timestamp"].max() + 1,
        items=events["item_id"].unique(maintain_order=True).to_list(),
    )


@pytest.fixture(scope="session")
def trained(shop):
    """A preset's run and bundle, made once. Do not change them."""

    @cache
    def make(preset, *overrides):
        folder = shop.root / "-".join([preset, *overrides])
        quick = ["train.max_steps=4", "train.batch_size=256", "train.validations_per_epoch=0.01"]
        quick.append("train.lr=0.005")  # so that a few steps give the outcomes some weight
        recsys.train(preset, shop.data, folder / "run", [*quick, *overrides])
        recsys.export(folder / "run", folder / "bundle")
        return SimpleNamespace(run=folder / "run", bundle=folder / "bundle")

    return make


@pytest.fixture(scope="session")
def bundle(trained):
    return trained("sim-hard").bundle


@pytest.fixture
def serving(tmp_path):
    """Start a server in this process. Those of one test share an event log."""

    @contextmanager
    def start(bundle, **options):
        service = Service(bundle, tmp_path / "events", cache_mb=64)
        with TestClient(create_app(service, **options)) as client:
            client.service = service
            yield client

    return start
