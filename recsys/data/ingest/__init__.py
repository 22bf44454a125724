"""`prepare`: from a user's files to a dataset.

The log is read once and set aside on disk by user (`spill`), checked and sampled (`survey`), then
encoded and sorted a few users at a time (`segment`). `version` runs those passes; this file makes
the result appear whole or not at all.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recsys.data.dataset import Dataset
from recsys.data.ingest.formats import format_named
from recsys.data.ingest.options import FIXED, INHERITED, Options, flag
from recsys.data.ingest.reading import Reader
from recsys.data.ingest.report import Report
from recsys.data.ingest.sources import Source, find_sources
from recsys.data.ingest.version import build_version
from recsys.data.layout import MANIFEST, Manifest, staged, version_folder, view_folder
from recsys.errors import UserError

__all__ = ["prepare"]


def prepare(
    events: Any,
    out: str | os.PathLike[str],
    *,
    items: Any = None,
    users: Any = None,
    item_vectors: Any = None,
    append: bool = False,
    progress: Callable[[str], None] = lambda step: None,
    **options: Any,
) -> Dataset:
    """Make the dataset `out`, or with `append` its next version, and open it.

    `events`, `items`, `users` and `item_vectors` are each a file, a folder, a glob, a Polars or
    pandas frame, or a list of those. `options` are the command's, as `Options` names them.
    `recsys.inspect` gives the report.
    """
    out, given = Path(out).expanduser(), Options.of(options)
    if append:
        Manifest.read(out)
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        more = "pass --append to add to it, " if (out / MANIFEST).exists() else ""
        raise UserError(f"{out} already exists; {more}name a new folder, or remove it")
    try:
        with _locked(out), ExitStack() as stack:
            held = Dataset.open(out) if append else None
            reader = Reader(_complete(given, held), Report())
            layout = format_named(reader.options.format)
            found = find_sources(
                {"events": events, "items": items, "users": users}, layout, reader.report
            )
            vectors = find_sources({"items": item_vectors}, format_named(None), reader.report)
            sources: dict[str, list[Source]] = {"vectors": vectors["items"]}
            sources.update(found.items())
            root = out if held else stack.enter_context(staged(out.resolve()))
            _add_version(root, sources, reader, held, progress)
    except OSError as error:
        kept = "it is as it was" if append else "nothing is left of it"
        raise UserError(f"{out} cannot be written ({error}); {kept}") from error
    return Dataset.open(out)


def _add_version(
    root: Path,
    sources: Mapping[str, list[Source]],
    reader: Reader,
    held: Dataset | None,
    progress: Callable[[str], None],
) -> None:
    earlier = held.manifest.versions if held else []
    number = len(earlier) + 1
    tables, view, scratch = version_folder(root, number), view_folder(root, number), root / ".spill"
    for folder in (tables, view, scratch):  # of an append that was killed before it committed
        shutil.rmtree(folder, ignore_errors=True)
    scratch.mkdir()
    try:
        with staged(tables) as new_tables, staged(view) as new_view:
            version = build_version(
                sources, reader, held, (new_tables, new_view, scratch), progress
            )
    finally:
        shutil.rmtree(scratch)
    Manifest(versions=[*earlier, version]).write(root)
    # The first view shares its segment's files. The one before this may be being opened just now.
    for old in range(2, number - 1):
        if (stale := view_folder(root, old)).exists():
            shutil.rmtree(trash := stale.with_name(".stale"), ignore_errors=True)
            shutil.rmtree(stale.rename(trash), ignore_errors=True)


def _complete(given: Options, held: Dataset | None) -> Options:
    """With what an append inherits, and what the format declares."""
    if held is None:
        return _with_format(given)
    if held.leave_one_out or given.leave_one_out:
        raise UserError("--append needs a dataset that is split by time, not --leave-one-out")
    earlier = Options.of(held.meta.settings)
    stated = earlier.model_dump(include=INHERITED | FIXED) | given.model_dump(exclude_unset=True)
    stated["columns"], stated["lists"] = (
        earlier.columns | given.columns,
        earlier.lists | given.lists,
    )
    stated["ignore"] = tuple(dict.fromkeys((*earlier.ignore, *given.ignore)))
    options = _with_format(Options.of(stated))
    for name in FIXED & given.model_fields_set:
        if getattr(options, name) != getattr(earlier, name):
            raise UserError(f"{flag(name)} cannot change in an append: prepare a new dataset")
    return options


def _with_format(options: Options) -> Options:
    layout, role_of = format_named(options.format), options.role_of
    categorical = (*map(role_of, options.categorical), *layout.categorical)
    declared = {
        "labels": options.labels or (() if options.leave_one_out else layout.labels),
        "categorical": tuple(dict.fromkeys(categorical)),
        "lists": {**layout.lists, **{role_of(name): by for name, by in options.lists.items()}},
        "allow": (*options.allow, *layout.allow),
    }
    return options.model_copy(update=declared)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    """The system frees the lock of a process that dies."""
    out = out.resolve()
    exists = (out / MANIFEST).exists()
    path = out / ".lock" if exists else out.with_name(f".{out.name}.lock")
    try:
        with FileLock(path, blocking=False):
            try:
                yield
            finally:
                if not exists:
                    path.unlink(missing_ok=True)
    except Timeout:
        raise UserError(f"another prepare is writing {out}") from None
