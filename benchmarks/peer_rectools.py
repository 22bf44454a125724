"""Train RecTools' SASRec on a log for a given time, and print its learning curve as JSON.

This runs in the peer's own environment (`make peer-rectools`), and imports nothing of recsys:

    .venv-rectools/bin/python benchmarks/peer_rectools.py LOG --seconds 60 n_negatives=128

LOG holds events.parquet with user_id, item_id and timestamp.
Each user's last event is the test, and the one before it the validation. Either is ranked among
all the items that the user has not seen.

Model, loader and training loop are RecTools' own, unchanged, at the size of our `sasrec`. Only its
steps after the first, and their batch building, are timed. SETTINGS are the quickest to learn, by
validation, of some twenty short trials. It pads every session to `session_max_len`, which is why
that is short. With `attributes=1` it also gets the lists in items.parquet, which our `sasrec` does
not read.
"""

import argparse
import json
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.item_net import CatFeaturesItemNet, IdEmbeddingsItemNet
from rectools.models.nn.transformers.ligr import LiGRLayers
from rectools.models.nn.transformers.net_blocks import PreLNTransformerLayers
from rectools.models.nn.transformers.sasrec import SASRecTransformerLayers

LAYERS = {
    "sasrec": (SASRecTransformerLayers, {}),
    "pre-ln": (PreLNTransformerLayers, {"ff_factors_multiplier": 2}),
    "ligr": (LiGRLayers, {"ff_factors_multiplier": 2}),
}
SIZE = {"n_factors": 64, "n_blocks": 2, "n_heads": 1}
SETTINGS = {
    "loss": "sampled_softmax",
    "n_negatives": 128,
    "session_max_len": 10,
    "batch_size": 256,
    "dataloader_num_workers": 0,  # a worker was a tenth slower on two cores
    "lr": 0.003,
    "dropout_rate": 0.2,
    "distance": "cosine",
    "logits_t": 0.1,
    "use_key_padding_mask": 1,
    "use_scale_factor": 1,
    "layers": "sasrec",
    "attributes": 0,
    "deterministic": 1,  # else threads add up the items' gradients atomically, which is far slower
    "precision": "bf16-mixed",
}


def read(log: Path) -> pd.DataFrame:
    """The events, each with how many of its user's come after it."""
    events = pd.read_parquet(log / "events.parquet").sort_values("timestamp", kind="stable")
    events["after"] = events.groupby("user_id").cumcount(ascending=False)
    events[Columns.Datetime] = pd.to_datetime(np.arange(len(events)), unit="s")  # ties: file order
    events[Columns.Weight] = 1.0
    return events


def dataset_of(events: pd.DataFrame, log: Path, with_attributes: bool) -> Dataset:
    if not with_attributes:
        return Dataset.construct(events[Columns.Interactions])
    items = pd.read_parquet(log / "items.parquet").explode("attributes").dropna()
    features = pd.DataFrame({"id": items["item_id"], "feature": "a", "value": items["attributes"]})
    return Dataset.construct(
        events[Columns.Interactions], item_features_df=features, cat_item_features=["a"]
    )


class Split:
    """One held-out event of each user, ranked as `recommend` does, but sooner."""

    def __init__(self, model: SASRecModel, events: pd.DataFrame, after: int) -> None:
        self.model, known = model, model.data_preparator.item_id_map.to_internal
        item = events["item_id"].map(known).fillna(0).to_numpy(np.int64)  # 0: never trained on
        events = events.assign(item=item, row=pd.factorize(events["user_id"])[0])
        held = events[events["after"] == after]
        self.own = torch.tensor(held.sort_values("row")["item"].to_numpy())
        seen = events[(events["after"] > after) & (events["item"] > 0)]
        self.row, self.item = torch.tensor(seen[["row", "item"]].to_numpy()).T
        back = torch.tensor(seen.groupby("row").cumcount(ascending=False).to_numpy())
        self.sessions = torch.zeros(len(self.own), model.session_max_len, dtype=torch.int64)
        recent = back < model.session_max_len
        self.sessions[self.row[recent], -1 - back[recent]] = self.item[recent]

    @torch.no_grad()
    def ndcg(self) -> float:
        net, gains = self.model.torch_model.eval(), []
        items = net.item_model.get_all_embeddings()
        for first in range(0, len(self.own), 256):
            rows = slice(first, first + 256)
            queries = net.encode_sessions({"x": self.sessions[rows]}, items)[:, -1]
            scores, own = net.similarity_module(queries, items), self.own[rows]
            seen = (self.row >= first) & (self.row < rows.stop)
            scores[self.row[seen] - first, self.item[seen]] = scores[:, 0] = -torch.inf
            above = scores.gt_(scores.gather(1, own[:, None])).sum(1)
            gains.append(((above < 10) & (own > 0)) / torch.log2(above + 2))
        net.train()
        return torch.cat(gains).mean().item()


class Curve(Callback):
    """Stops the clock `points` times to validate and test, more often at first; then it ends."""

    def __init__(self, events: pd.DataFrame, seconds: float, points: int) -> None:
        self.events, self.due = events, seconds * np.linspace(0, 1, points + 1)[1:] ** 1.5
        self.model: SASRecModel
        self.points: list[dict[str, float]] = []

    def __deepcopy__(self, _: object) -> "Curve":
        return self  # `fit` works on a copy of the trainer

    def on_train_start(self, *_: object) -> None:
        self.valid, self.test = (Split(self.model, self.events, after) for after in (1, 0))

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step == 1:  # it warms up, as a run before the timed one does for ours
            self.began = time.perf_counter()
        seconds = time.perf_counter() - self.began
        if seconds < self.due[len(self.points)]:
            return
        point = {"seconds": seconds, "epochs": trainer.global_step / trainer.num_training_batches}
        self.points.append(point | {"valid": self.valid.ndcg(), "test": self.test.ndcg()})
        trainer.should_stop = len(self.points) == len(self.due)
        self.began = time.perf_counter() - seconds


def train(log: Path, settings: dict, seconds: float, points: int, seed: int) -> Curve:
    seed_everything(seed, verbose=False)
    events = read(log)
    settings, curve = dict(settings), Curve(events, seconds, points)
    layers, layer_settings = LAYERS[settings.pop("layers")]
    dataset = dataset_of(events[events["after"] > 1], log, settings.pop("attributes"))
    blocks = IdEmbeddingsItemNet, *[CatFeaturesItemNet] * (dataset.item_features is not None)
    curve.model = model = SASRecModel(
        item_net_block_types=blocks,
        transformer_layers_type=layers,
        transformer_layers_kwargs=layer_settings,
        pos_encoding_kwargs={"use_scale_factor": settings.pop("use_scale_factor")},
        similarity_module_kwargs={"distance": settings.pop("distance")},
        lightning_module_kwargs={"logits_t": settings.pop("logits_t")},
        get_trainer_func=Trainer,
        get_trainer_func_kwargs={
            "precision": settings.pop("precision"),
            "deterministic": bool(settings.pop("deterministic")),
            "accelerator": "cpu",
            "max_epochs": -1,
            "barebones": True,
        },
        **SIZE | settings,
    )
    model._trainer.callbacks.append(curve)
    model.fit(dataset)
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help=", ".join(SETTINGS))
    parser.add_argument("--seconds", type=float, default=60, help="of training")
    parser.add_argument("--points", type=int, default=10, help="on the curve")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_intermixed_args()
    pairs = (each.split("=") for each in args.settings)
    settings = SETTINGS | {key: type(SETTINGS[key])(value) for key, value in pairs}
    curve = train(args.log, settings, args.seconds, args.points, args.seed)
    report = {"version": metadata.version("rectools"), "settings": settings}
    print(json.dumps(report | {"curve": curve.points}))


if __name__ == "__main__":
    main()
