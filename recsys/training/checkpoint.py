"""Sharded checkpoints in safetensors, which load on any number of ranks under any plan.

    state.json            the format, the trainer's progress, and where each piece of a table lies
    dense.safetensors     the towers and the head, and their optimizer
    learned.safetensors   what the sources have learned, such as clusters
    rank-N.safetensors    that rank's pieces of the tables, and their optimizer

Rows that were never trained are stored as zeros.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from recsys.data.sources import Learned
from recsys.errors import UserError
from recsys.training.engine import Engine
from recsys.training.tables import Shard

FORMAT = 1
_BLOCK = 1 << 18  # rows read at a time


def save(engine: Engine, folder: Path, progress: dict[str, Any]) -> None:
    """Call on every rank, with the tables `as_served`. The folder appears whole or not at all."""
    world, partial = engine.world, folder.with_name(f".{folder.name}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    file, tensors, pieces = f"rank-{world.rank}.safetensors", {}, []
    for i, shard in enumerate(engine.tables.shards()):
        tensors |= {f"{i}.weight": shard.weight, f"{i}.moment": shard.moment}
        rows, columns = ([r.start, r.stop, r.step] for r in (shard.rows, shard.columns))
        pieces.append(dict(table=shard.table, file=file, key=i, rows=rows, columns=columns))  # noqa: C408
    _write(tensors, partial / file)
    everyone = world.gather(pieces)
    if world.leads:
        dense = {f"model/{name}": value for name, value in engine.model.state_dict().items()}
        for name, parameter in engine.model.named_parameters():
            dense |= {f"{key}/{name}": v for key, v in engine.optimizer.state[parameter].items()}
        _write(dense, partial / "dense.safetensors")
        learned = engine.batcher.learned
        arrays = {f"{k}/{name}": torch.tensor(a) for k in learned for name, a in learned[k].items()}
        _write(arrays, partial / "learned.safetensors")
        state = {"format": FORMAT, "progress": progress, "pieces": sum(everyone, [])}  # noqa: RUF017
        (partial / "state.json").write_text(json.dumps(state))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    world.gather(None)


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        state = json.loads((folder / "state.json").read_text())
        if state["format"] > FORMAT:
            raise UserError(f"{folder} was written by a newer recsys (format {state['format']})")
        self.progress: dict[str, Any] = state["progress"]
        self._pieces = state["pieces"]

    def weights(self) -> dict[str, Tensor]:
        """The dense model's `state_dict`."""
        return self._groups("dense")["model"]

    def learned(self) -> dict[str, Learned]:
        groups = self._groups("learned")
        return {key: {name: t.numpy() for name, t in groups[key].items()} for key in groups}

    def blocks(self, table: str) -> Iterator[Shard]:
        """A table, a bounded block at a time, in no particular order."""
        for piece in (piece for piece in self._pieces if piece["table"] == table):
            rows, columns = range(*piece["rows"]), range(*piece["columns"])
            with safe_open(self.folder / piece["file"], "pt") as file:
                parts = [file.get_slice(f"{piece['key']}.{part}") for part in ("weight", "moment")]
                for first in range(0, len(rows), _BLOCK):
                    block = slice(first, min(first + _BLOCK, len(rows)))
                    yield Shard(table, rows[block], columns, parts[0][block], parts[1][block])

    def restore(self, engine: Engine) -> None:
        """Weights, both optimizers and what the sources learned. Untrained rows come as zeros."""
        dense = self._groups("dense")
        engine.model.load_state_dict(dense.pop("model"))
        for name, parameter in engine.model.named_parameters():
            state = {key: tensors[name].to(parameter.device) for key, tensors in dense.items()}
            engine.optimizer.state[parameter] = state
        engine.batcher.adopt(self.learned())
        for shard in engine.tables.shards():
            for block in self.blocks(shard.table):
                _copy_overlap(block, shard)

    def _groups(self, file: str) -> dict[str, dict[str, Tensor]]:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in load_file(self.folder / f"{file}.safetensors").items():
            group, _, name = key.rpartition("/")
            groups.setdefault(group, {})[name] = tensor
        return groups


def _copy_overlap(block: Shard, shard: Shard) -> None:
    low = max(block.columns.start, shard.columns.start)
    high = min(block.columns.stop, shard.columns.stop)
    ids = np.arange(block.rows.start, block.rows.stop, block.rows.step)
    place, off = np.divmod(ids - shard.rows.start, shard.rows.step)
    held = torch.from_numpy((off == 0) & (place >= 0) & (place < len(shard.rows)))
    if low < high and held.any():
        to, device = torch.from_numpy(place)[held], shard.weight.device
        weight = block.weight[held, low - block.columns.start : high - block.columns.start]
        shard.weight[to, low - shard.columns.start : high - shard.columns.start] = weight.to(device)
        shard.moment[to] = block.moment[held].to(device)
