"""Placement, and what `recsys plan` makes of it."""

import numpy as np
import pytest
from typer import Typer
from typer.testing import CliRunner

from recsys import UserError
from recsys.cli import ranks
from recsys.config import ShardingConfig
from recsys.data.inputs import Feature
from recsys.training.placement import GB, Cluster, place, table_bytes
from recsys.training.plan import plan


def cluster_plan(data, nodes, *overrides):
    rows = f"train.batch_size={512 * 8 * nodes}"
    return plan("sim-soft", data, [rows, *overrides], nodes=nodes, gpus=8, items=10**9)


@pytest.mark.parametrize("split", ["auto", "table", "columns", "rows"])
@pytest.mark.parametrize(("size", "width"), [(2, 4), (11, 12), (50, 32), (7, 20)])
def test_every_weight_lies_on_exactly_one_rank(split, size, width):
    collections = {"item": [Feature("item", "item_id", size, width)]}
    (table,) = place(collections, ShardingConfig(default=split), Cluster(3, "cpu", GB)).values()
    holders = np.zeros((size, width))
    for piece in table.pieces:
        holders[np.ix_(piece.rows, piece.columns)] += 1
        assert len(piece.columns) % 4 == 0
    assert (holders == 1).all()


def test_whole_tables_are_spread_so_that_they_fit():
    collections = {"profile": [Feature("user", f"f{i}", 10**7, 16) for i in range(4)]}
    placed = place(collections, ShardingConfig(default="table"), Cluster(4, "cuda", GB))
    assert table_bytes(placed.values(), 4) == [4 * 17 * 10**7] * 4


@pytest.mark.parametrize(
    ("items", "ranks", "split"),
    [(10**7, 1, "table"), (1000, 2, "table"), (1000, 3, "rows"), (10**7, 2, "rows")],
)
def test_tables_are_striped_when_they_are_large_or_fewer_than_the_ranks(items, ranks, split):
    features = [Feature("item", "item_id", items, 32), Feature("item", "category", 10, 32)]
    placed = place({"item": features}, ShardingConfig(), Cluster(ranks, "cuda", 80 * GB))
    assert placed["item_id"].split == split
    assert {rank for table in placed.values() for rank in table.ranks} == set(range(ranks))


def test_a_ranks_traffic_stays_flat_from_8_gpus_to_64(data):
    def busiest(nodes, *overrides):
        return max(rank["sent_bytes"] for rank in cluster_plan(data, nodes, *overrides)["ranks"])

    # A rank keeps 1/8 of its lookups at home, or 1/64; and short stripes are padded more.
    assert busiest(8) < 1.4 * busiest(1)
    assert busiest(8, "sharding.default=table") > 4 * busiest(1, "sharding.default=table")


def test_a_billion_items_fit_on_64_gpus_in_stripes(data):
    found = cluster_plan(data, 8)
    assert found["problem"] is None
    assert found["tables"][0] | {"lookups_per_rank": 0} == {
        "table": "item_id",
        "rows": 10**9,
        "width": 32,
        "split": "rows",
        "ranks": list(range(64)),
        "bytes": 132 * GB,
        "lookups_per_rank": 0,
    }
    held = [rank["table_bytes"] for rank in found["ranks"]]
    assert held == pytest.approx([132 * GB / 64] * 64, rel=1e-3)


def test_the_command_says_when_it_does_not_fit(data):
    app = Typer()
    app.command()(ranks.plan)
    arguments = [
        "sim-cluster",
        "--data",
        str(data),
        "--items",
        "1e9",
        "sharding.tables.item_id=table",
    ]
    result = CliRunner().invoke(app, arguments)
    assert "1,000,000,000" in result.stdout
    assert isinstance(result.exception, UserError)
    assert "needs 132 GB and has 80 GB" in str(result.exception)
