import torch

import recsys
from recsys.training.checkpoint import Checkpoint
from recsys.training.run import Run
from tests.training.runs import fit


def test_checkpoints_hold_the_mean_and_training_goes_on_from_the_weights(data, tmp_path):
    settings = {"train.batch_size": 64, "train.checkpoint_every": 1, "train.keep_checkpoints": 9}
    recsys.train("din", data, tmp_path / "plain", settings | {"train.max_steps": 4})
    settings["train.average_weights"] = True
    recsys.train("din", data, tmp_path / "mean", settings | {"train.max_steps": 2})
    recsys.train("din", data, tmp_path / "mean", settings | {"train.max_steps": 4}, resume=True)

    plain, latest = Run(tmp_path / "plain"), Run(tmp_path / "mean").latest()
    steps = [Checkpoint(plain.checkpoint_folder(step)).weights() for step in range(1, 5)]
    expected = steps[0]
    for n, weights in enumerate(steps):
        expected = {name: expected[name].lerp(w, 10 / (n + 10)) for name, w in weights.items()}
    torch.testing.assert_close(latest.weights(), expected, atol=1e-7, rtol=0)


def test_pre_training_is_no_part_of_the_mean(data, tmp_path):
    one_step_more = {"item2vec_epochs": 0.2, "epochs": 1e-9, "max_steps": None}
    assert fit("din", data, tmp_path / "plain", one_step_more)["train"]["steps"] > 1
    fit("din", data, tmp_path / "mean", one_step_more | {"average_weights": True})
    plain, mean = (Run(tmp_path / name).latest().weights() for name in ("plain", "mean"))
    torch.testing.assert_close(mean, plain, atol=1e-7, rtol=0)
