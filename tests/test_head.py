from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
import torch.nn.functional as F

import recsys
from tests.bench import EPOCH, SCHEMA, Bench, histories, requests


@pytest.mark.parametrize(("further", "loss"), [("like", "like"), ("click", "click_label")])
def test_each_label_has_its_own_loss_and_a_missing_one_has_none(further, loss):
    model = Bench("avg-pool", schema=replace(SCHEMA, labels=("label", further)))
    log = histories([5])
    rows = requests(log, [1, 1], [2 * EPOCH] * 2, [3, 4])
    rows = replace(rows, codes={"label": np.array([2, 1]), further: np.array([1, 0])})
    model.model.train()
    output = model.run(model.batch(log, rows))
    main, other = output.logits.T
    expected = {
        "click": F.softplus(main * torch.tensor([-1, 1])),
        loss: F.softplus(other) * torch.tensor([1, 0]),
    }
    torch.testing.assert_close(output.losses, expected)
    assert model.model.loss_weights.keys() == expected.keys()


@pytest.mark.parametrize("cross", [False, True])
def test_the_head_reads_the_interest_the_candidate_and_the_profile(cross):
    model, log = Bench("avg-pool", {"model.head.cross": cross}), histories([5])
    batch = model.batch(log, requests(log, [1], [2 * EPOCH], [3]))
    output, context = model.run(batch), model.model.context(batch, model.tables.embed(batch))
    mean, candidate = output.interests["recent"].vector, context.candidate
    joined = torch.cat([mean, *[mean * candidate] * cross, candidate, context.profile], 1)
    torch.testing.assert_close(output.logits, model.model.head.mlp(joined))


def test_a_further_label_cannot_take_the_column_of_the_scores(log, tmp_path):
    events = pl.read_parquet(log / "events.parquet").with_columns(score=pl.col("label"))
    with pytest.raises(recsys.UserError, match="'score' is already in use"):
        recsys.prepare(events, tmp_path / "data", labels=["score"])
