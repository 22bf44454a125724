import pytest
import torch

import recsys

torch.set_num_threads(1)  # the tensors are tiny, and tests also start processes of their own


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    """A folder with a small generated log."""
    folder = tmp_path_factory.mktemp("log") / "log"
    recsys.generate(folder, users=40, events=60, items=300, seed=0)
    return folder


@pytest.fixture(scope="session")
def data(log):
    """The folder of that log's dataset. Do not change it."""
    out = log.parent / "data"
    recsys.prepare(
        log / "events.parquet", out=out, items=log / "items.parquet", users=log / "users.parquet"
    )
    return out
