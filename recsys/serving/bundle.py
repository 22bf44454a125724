"""A bundle: all that scoring needs, in one folder, memory-mapped.

    bundle.json               the format, the config, and every other file's checksum
    dense.safetensors         the towers and the head
    tables/KEY.safetensors    `weight`, and each row's `scale` if it is int8
    learned.safetensors       what the sources have learned, such as clusters
    context.safetensors       each item's own context, such as its duration
    data/                     one version of the dataset: vocabularies, catalogue and histories

Nothing in it can run code, though a config may name a user's own tower, which is then imported.
"""

import json
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor
from xxhash import xxh3_128

from recsys import config as configs
from recsys.data.batch import Batcher
from recsys.data.dataset import Dataset
from recsys.data.layout import read_manifest
from recsys.data.sources import Learned, learned_by_user
from recsys.data.store import Array
from recsys.errors import UserError
from recsys.folders import MARKS
from recsys.model.ranker import Ranker
from recsys.model.tables import PlainTables

FORMAT = 1
MANIFEST = MARKS["bundle"]


class Manifest(BaseModel):
    format: int = FORMAT
    version: str = ""  # the checksum of the rest, and so of the whole bundle
    step: int  # of the checkpoint
    int8: bool
    config: dict[str, Any]
    files: dict[str, str] = {}

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            manifest = cls.model_validate(read_manifest(folder, "bundle", FORMAT))
            inside = not any(Path(n).is_absolute() or ".." in Path(n).parts for n in manifest.files)
            if inside and manifest.version == manifest._checksum():
                return manifest
        except (ValueError, KeyError, TypeError):
            pass
        raise _damaged(path, "has changed since the export")

    def seal(self, folder: Path) -> None:
        """Record every file that the folder holds."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        names = [path.relative_to(folder).as_posix() for path in paths]
        self.files = dict(zip(names, _checksums(paths), strict=True))
        self.version = self._checksum()
        (folder / MANIFEST).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    def verify(self, folder: Path) -> None:
        paths = [folder / name for name in self.files]
        for path in paths:
            if not path.is_file():
                raise _damaged(path, "is missing")
        for path, found, wanted in zip(paths, _checksums(paths), self.files.values(), strict=True):
            if found != wanted:
                raise _damaged(path, "has changed since the export")

    def copy_files(self, folder: Path, target: Path) -> bool:
        """Copy the files that it records, and tell whether they arrived as recorded."""
        copies = [target / name for name in self.files]
        for name, copy in zip(self.files, copies, strict=True):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, copy)
        return _checksums(copies) == list(self.files.values())

    def _checksum(self) -> str:
        content = json.dumps(self.model_dump(exclude={"version"}), sort_keys=True)
        return xxh3_128(content.encode()).hexdigest()[:16]


class Bundle:
    """Everything is checked and mapped on opening, so the folder may then be replaced.

    Its files may not be written into, as `cp` would, unless it was given a folder to `copy_in`:
    it then maps a copy, which has no name and frees its disk space when it is let go.
    """

    def __init__(self, path: str | Path, copy_in: Path | None = None) -> None:
        self.path = Path(path).expanduser()
        folder = self.path.resolve() if self.path.is_symlink() else self.path
        self.manifest = manifest = Manifest.read(folder)
        self.version = manifest.version
        manifest.verify(folder)
        if copy_in is None:
            self._map(folder)
            whole = Manifest.read(folder).version == self.version
        else:
            with TemporaryDirectory(dir=copy_in, ignore_cleanup_errors=True) as copy:
                if whole := manifest.copy_files(folder, Path(copy)):
                    self._map(Path(copy))
        if not whole:
            raise UserError(f"{path} was replaced while it was being opened: try again")

    def _map(self, folder: Path) -> None:
        self.config = configs.check(configs.Config, self.manifest.config)
        self.dataset = Dataset.open(folder / "data")
        self.model = Ranker(self.config, self.dataset.schema).eval().requires_grad_(False)
        try:
            self.model.load_state_dict(load(folder / "dense.safetensors"))
        except RuntimeError as error:
            raise UserError(
                f"{self.path} was made with other versions of its towers: {error}"
            ) from None
        inputs = self.model.inputs
        self.outputs = 1 if self.model.next_item else len(inputs.labels)
        self.context = {feature.column for feature in inputs.profile if feature.owner == "event"}
        if self.model.next_item:  # its head reads nothing of a request but the user
            self.context.clear()
        self.tables = load_tables(folder, self.model)
        self.item_context = _arrays(folder / "context.safetensors")  # column -> [items] codes
        self.learned: dict[str, dict[str, Array]] = {}
        self._mapped = _arrays(folder / "learned.safetensors")
        for key, array in self._mapped.items():
            source, _, name = key.rpartition("/")
            self.learned.setdefault(source, {})[name] = array
        self.learned_of = learned_by_user(self.model.inputs.sources, self.learned)

    @cached_property
    def batcher(self) -> Batcher:
        """Over every stored history. Its indexes are built on first use."""
        return Batcher(
            self.model.inputs, self.dataset.histories, self.dataset.catalog, self.learned
        )

    def maps(self, learned: Array) -> bool:
        """Whether a learned array is part of the bundle's file, and so costs no memory."""
        return any(np.may_share_memory(learned, array) for array in self._mapped.values())


def table_file(folder: Path, key: str) -> Path:
    return folder / "tables" / f"{key}.safetensors"


def load(path: Path) -> dict[str, Tensor]:
    """Mapped, not read."""
    return safetensors.torch.load_file(path)


def load_tables(folder: Path, model: Ranker) -> PlainTables:
    keys = [feature.key for group in model.inputs.tables.values() for feature in group]
    files = {key: load(table_file(folder, key)) for key in keys}
    weights = {key: file["weight"] for key, file in files.items()}
    scales = {key: file["scale"] for key, file in files.items() if "scale" in file}
    return PlainTables(model.inputs, weights, scales)


def save_parts(
    folder: Path, model: Ranker, learned: Mapping[str, Learned], item_context: Mapping[str, Array]
) -> None:
    """All but the tables, the dataset and the manifest."""
    flat = {f"{key}/{name}": array for key in learned for name, array in learned[key].items()}
    parts: dict[str, Mapping[str, Any]] = {
        "dense": {name: tensor.numpy() for name, tensor in model.state_dict().items()},
        "learned": flat,
        "context": item_context,
    }
    for part, arrays in parts.items():
        tensors = {name: torch.from_numpy(np.array(a, order="C")) for name, a in arrays.items()}
        # Through bytes: `save_file` makes files that only their owner can read.
        (folder / f"{part}.safetensors").write_bytes(safetensors.torch.save(tensors))


def _arrays(path: Path) -> dict[str, Array]:
    return {name: tensor.numpy() for name, tensor in load(path).items()}


def _checksums(paths: list[Path]) -> list[str]:
    def checksum(path: Path) -> str:
        with path.open("rb") as file:
            return file_digest(file, xxh3_128).hexdigest()

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(checksum, paths))


def _damaged(path: Path, how: str) -> UserError:
    return UserError(f"the bundle is damaged: {path} {how}. Copy or export it again")
