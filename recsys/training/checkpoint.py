"""Sharded checkpoints in safetensors, which load on any number of ranks under any plan.

    state.json               the format, the trainer's progress, and where each piece of a table is
    dense.safetensors        the towers and the head, and their optimizer
    learned.safetensors      what the sources have learned, such as clusters
    unrefreshed.safetensors  what they had before, if training goes on with that
    rank-N.safetensors       that rank's pieces of the tables, and their optimizer

Rows that were never trained are stored as zeros.
"""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from recsys.data.layout import staged, sync
from recsys.data.sources import Learned
from recsys.errors import UserError
from recsys.training.averaging import SPARE
from recsys.training.engine import Engine
from recsys.training.tables import Shard

FORMAT = 1
_BLOCK = 1 << 18  # rows read at a time


def save(
    engine: Engine,
    folder: Path,
    progress: dict[str, Any],
    unrefreshed: Mapping[str, Learned] | None = None,
) -> None:
    """Call on every rank, with the engine `as_served`. The folder appears whole or not at all."""
    world, file = engine.world, f"rank-{engine.world.rank}.safetensors"
    tensors: dict[str, Tensor] = {}
    pieces = []
    for i, shard in enumerate(engine.tables.shards()):
        tensors |= {f"{i}.weight": shard.weight, f"{i}.moment": shard.moment}
        rows, columns = ([r.start, r.stop, r.step] for r in (shard.rows, shard.columns))
        pieces.append(
            {"table": shard.table, "file": file, "key": i, "rows": rows, "columns": columns}
        )
    pieces = [piece for of_rank in world.gather(pieces) for piece in of_rank]

    with ExitStack() as staging:
        with world.together():
            name = staging.enter_context(staged(folder)).name if world.leads else ""
        draft = folder.with_name(world.gather(name)[0])
        with world.together():
            if not draft.is_dir():
                raise UserError(f"{folder.parent} must be on a file system that all nodes share")
            _write(tensors, draft / file)
        with world.together():
            if world.leads:
                _write(_dense(engine), draft / "dense.safetensors")
                _write(_flat(engine.batcher.learned), draft / "learned.safetensors")
                if unrefreshed:
                    _write(_flat(unrefreshed), draft / "unrefreshed.safetensors")
                state = {"format": FORMAT, "progress": progress, "pieces": pieces}
                state["sparse"] = engine.sparse  # it decides the order of some sums
                with naming(folder):
                    (draft / "state.json").write_text(json.dumps(state))
                    staging.close()


@contextmanager
def naming(path: Path, action: str = "write") -> Iterator[None]:
    """A full disk's error does not say which file met it."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot {action} {path}: {error}") from None


def _dense(engine: Engine) -> dict[str, Tensor]:
    dense = {f"model/{name}": value for name, value in engine.model.state_dict().items()}
    for name, parameter in engine.model.named_parameters():
        dense |= {f"{key}/{name}": v for key, v in engine.optimizer.state[parameter].items()}
    return dense


def _flat(learned: Mapping[str, Learned]) -> dict[str, Tensor]:
    return {f"{k}/{name}": torch.tensor(a) for k in learned for name, a in learned[k].items()}


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    with naming(path):
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)
        path.chmod(path.parent.stat().st_mode & 0o666)  # the library makes it private
        sync(path)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            state = json.loads((folder / "state.json").read_bytes())
            if state["format"] > FORMAT:
                raise UserError(f"{folder} has format {state['format']}: upgrade recsys to read it")
            self.progress: dict[str, Any] = state["progress"]
            self._pieces, self._sparse = state["pieces"], state.get("sparse", True)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise UserError(f"{folder / 'state.json'} is missing or damaged") from None

    def weights(self) -> dict[str, Tensor]:
        """The dense model's `state_dict`."""
        return self._groups("dense")["model"]

    def learned(self) -> dict[str, Learned]:
        return self._arrays("learned")

    def unrefreshed(self) -> dict[str, Learned]:
        """What training goes on with, in place of `learned`; mostly nothing."""
        kept = (self.folder / "unrefreshed.safetensors").exists()
        return self._arrays("unrefreshed") if kept else {}

    def blocks(self, table: str) -> Iterator[Shard]:
        """A table, a bounded block at a time, in no particular order."""
        for piece in self._pieces_of(table):
            yield from self._blocks(piece)

    def restore(self, engine: Engine) -> None:
        """Weights, both optimizers and what the sources learned. Untrained rows come as zeros.

        Collective. Where the engine's vocabularies have grown, the new rows keep their start.
        """
        shards = list(engine.tables.shards())
        with engine.world.together():
            for shard in shards:
                self._restore_shard(shard)
            self._restore_dense(engine)
            engine.batcher.adopt(self.learned())
        engine.sparse = self._sparse

    def _restore_dense(self, engine: Engine) -> None:
        dense = self._groups("dense")

        def into(live: Tensor, group: str, name: str) -> Tensor:
            saved = dense.get(group, {}).get(name)
            grows = saved is not None and name.startswith("outcomes.") and group != "step"
            old_rows = live[: len(dense[group][name])] if grows else live
            if saved is None or saved.shape != old_rows.shape:
                raise UserError(
                    f"{self.folder} is of another model: it differs in {group}/{name}. "
                    "Some towers' shapes follow history.max_length: keep that as it was"
                )
            old_rows.copy_(saved)
            return live

        for name, tensor in engine.model.state_dict().items():
            into(tensor, "model", name)
        for name, parameter in engine.model.named_parameters():
            state = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state["step"] = torch.zeros((), device=parameter.device)
            if engine.config.train.average_weights and SPARE in dense:
                state[SPARE] = parameter.detach().clone()
            engine.optimizer.state[parameter] = {k: into(v, k, name) for k, v in state.items()}

    def _restore_shard(self, shard: Shard) -> None:
        """A row's moment is a mean over columns, so that of joined slices is the mean of theirs."""
        shard.moment.zero_()
        for piece in self._pieces_of(shard.table):
            columns = _common(range(*piece["columns"]), shard.columns)
            if not columns or not _common(range(*piece["rows"]), shard.rows):
                continue
            for block in self._blocks(piece):
                if rows := _common(block.rows, shard.rows):
                    source = _within(block.rows, rows), _within(block.columns, columns)
                    target = _within(shard.rows, rows), _within(shard.columns, columns)
                    shard.weight[target] = block.weight[source]
                    moment = block.moment[source[0]].to(shard.moment.device)
                    shard.moment[target[0]] += moment * (len(columns) / len(shard.columns))

    def _pieces_of(self, table: str) -> list[dict[str, Any]]:
        if pieces := [piece for piece in self._pieces if piece["table"] == table]:
            return pieces
        raise UserError(f"{self.folder} is of another model: it has no table '{table}'")

    def _blocks(self, piece: dict[str, Any]) -> Iterator[Shard]:
        rows, columns = range(*piece["rows"]), range(*piece["columns"])
        path, key = self.folder / piece["file"], piece["key"]
        for first in range(0, len(rows), _BLOCK):
            block = slice(first, min(first + _BLOCK, len(rows)))
            # Opened anew for each block, or the pages that were read would all stay mapped.
            with naming(path, "read"), safe_open(path, "pt") as file:
                parts = [file.get_slice(f"{key}.{part}")[block] for part in ("weight", "moment")]
            yield Shard(piece["table"], rows[block], columns, *parts)

    def _arrays(self, file: str) -> dict[str, Learned]:
        groups = self._groups(file)
        return {key: {name: t.numpy() for name, t in groups[key].items()} for key in groups}

    def _groups(self, file: str) -> dict[str, dict[str, Tensor]]:
        groups: dict[str, dict[str, Tensor]] = {}
        with naming(path := self.folder / f"{file}.safetensors", "read"):
            tensors = load_file(path)
        for key, tensor in tensors.items():
            group, _, name = key.rpartition("/")
            groups.setdefault(group, {})[name] = tensor
        return groups


def _common(a: range, b: range) -> range:
    later = a[bisect_left(a, b.start) :]
    first = next((i for i in later[: b.step] if i in b), a.stop)
    return range(first, min(a.stop, b.stop), math.lcm(a.step, b.step))


def _within(whole: range, part: range) -> slice:
    return slice(whole.index(part[0]), whole.index(part[-1]) + 1, part.step // whole.step)
