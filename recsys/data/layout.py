"""A dataset on disk.

    manifest.json     describes every version; replacing it is what commits one
    versions/N/       never changes: the events that version N added, its vocabularies and catalogue
    views/N/          all events of version N in one order, and its splits; can be made again

Every array is a `.npy` file, so nothing that is opened can run code.
"""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from pydantic import BaseModel, ValidationError

from recsys.data.codec.rules import Rules
from recsys.data.codec.times import TimeStyle
from recsys.data.store import Array, Schema
from recsys.errors import UserError
from recsys.folders import MARKS, Kind, require

FORMAT = 1
MANIFEST = MARKS["dataset"]
CHUNK = 1 << 22  # events handled at a time


class Split(BaseModel, frozen=True):
    leave_one_out: bool
    valid_from: int
    test_from: int
    chosen: bool = False  # by the user, rather than by shares of the rows


class Version(BaseModel):
    number: int
    fingerprint: str
    sizes: Schema
    split: Split
    start: int
    end: int
    events: int
    columns: list[str]  # the arrays with a value for each event
    rules: Rules
    encoders: dict[str, str]  # "event.price" -> "text", "buckets" or "exact"
    id_types: dict[str, str]
    time_style: TimeStyle
    has_vectors: bool
    settings: dict[str, Any]  # the options that an append inherits
    report: dict[str, Any]


def read_manifest(folder: Path, kind: Kind, newest: int) -> Any:
    """The JSON that marks a folder as a `kind`, if its format is one that this version reads."""
    content = json.loads(require(folder, kind).read_bytes())
    if content["format"] > newest:
        raise UserError(
            f"{folder} has format {content['format']}, newer than this recsys reads "
            f"({newest}): upgrade recsys"
        )
    return content


class Manifest(BaseModel):
    format: int = FORMAT
    versions: list[Version]

    @classmethod
    def read(cls, dataset: Path) -> "Manifest":
        path = dataset / MANIFEST
        try:
            return cls.model_validate(read_manifest(dataset, "dataset", FORMAT))
        except (ValueError, KeyError, TypeError, ValidationError):
            raise UserError(f"{path} is damaged, or is not a dataset's manifest") from None

    def write(self, dataset: Path) -> None:
        draft = dataset / f".{MANIFEST}"
        draft.write_text(self.model_dump_json(indent=1), encoding="utf-8")
        sync(draft)
        draft.replace(dataset / MANIFEST)
        sync(dataset)


class Column:
    """A one-dimensional `.npy` file written in pieces.

    By plain writes, since a full disk kills a process that writes through a memory map.
    """

    def __init__(self, path: Path, dtype: Any) -> None:
        self.path, self.dtype, self.length = path, np.dtype(dtype), 0
        path.write_bytes(b"")
        self.append(np.zeros(0, dtype))

    def append(self, values: Array) -> None:
        self.length += len(values)
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.length,)}
        with self.path.open("r+b") as file:
            npy.write_array_header_1_0(file, header)  # padded, so that it can grow in place
            file.seek(0, os.SEEK_END)
            file.write(np.ascontiguousarray(values, self.dtype).data)


class Arrays:
    """A folder of named arrays."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.npy"

    def __getitem__(self, name: str) -> Array:
        try:
            return np.asarray(np.load(self.path(name), mmap_mode="r"))
        except (FileNotFoundError, ValueError, EOFError):
            message = f"the dataset is damaged: {self.path(name)} is missing or cut short"
            raise UserError(message) from None

    def __setitem__(self, name: str, values: Array) -> None:
        np.save(self.path(name), values, allow_pickle=False)

    def update(self, arrays: Mapping[str, Array]) -> None:
        for name, values in arrays.items():
            self[name] = values

    def column(self, name: str, dtype: Any) -> Column:
        return Column(self.path(name), dtype)


def version_folder(dataset: Path, number: int) -> Path:
    return dataset / "versions" / str(number)


def view_folder(dataset: Path, number: int) -> Path:
    return dataset / "views" / str(number)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link(source: Path, target: Path) -> None:
    """Share a file that never changes; across file systems, copy it."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A folder that becomes `target`, whole and on disk, or is removed. One writer at a time."""
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)  # what a killed writer left
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in [*draft.rglob("*"), draft]:
            sync(path)
        draft.replace(target)
        sync(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def chunks(length: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, length)) for start in range(0, length, CHUNK))
