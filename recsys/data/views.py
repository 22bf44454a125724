"""A version's flat view: its events merged with the earlier ones, its splits and its id index."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock

from recsys.data.codec.vocabulary import Packed, hash_texts
from recsys.data.layout import Arrays, Split, Version, chunks, link, staged, version_folder
from recsys.data.store import Array

SPLITS = ("train", "valid", "test")
LABEL = "code.label"
EVENT_ID = ("event_key", "event_check")  # 128 bits of hash stand for an `event_id`


def event_keys(ids: Packed) -> tuple[Array, Array]:
    """The two halves of each id's hash; both are 0 for an absent id."""
    given = np.diff(ids[0]) > 0
    return hash_texts(ids) * given, hash_texts(ids, seed=0x9E3779B9) * given


def find_events(index: Sequence[Array], key: Array, check: Array) -> Array:
    """Positions, or -1. `index` is the sorted keys, their positions, and each event's check."""
    keys, positions, checks = index
    found = np.full(len(key), -1)
    at, asking = np.searchsorted(keys, key), np.arange(len(key))
    while len(asking := asking[at[asking] < len(keys)]):  # more than once only if keys collide
        asking = asking[keys[at[asking]] == key[asking]]
        candidates = positions[at[asking]]
        same = checks[candidates] == check[asking]
        found[asking[same]] = candidates[same]
        asking = asking[~same]
        at[asking] += 1
    return found


def write_events(view: Arrays, segment: Arrays, earlier: Arrays | None, names: list[str]) -> None:
    """Each column of the `earlier` view, less what the segment replaces, with what it adds."""
    if earlier is None:
        for name in ("offsets", *names):
            link(segment.path(name), view.path(name))
        return
    at, replaced, offsets = segment["inserted_at"], segment["replaced"], segment["offsets"]
    before = earlier["offsets"]
    before = np.pad(before, (0, len(offsets) - len(before)), mode="edge")
    view["offsets"] = before - np.searchsorted(replaced, before) + offsets
    for name in names:
        old, new = column_of(earlier, name), segment[name]
        merged = view.column(name, np.promote_types(old.dtype, new.dtype))
        for part in chunks(len(old)):
            gone = replaced[slice(*np.searchsorted(replaced, [part.start, part.stop]))]
            added = slice(*np.searchsorted(at, [part.start, part.stop]))
            kept = np.delete(old[part], gone - part.start) if len(gone) else old[part]
            points = at[added] - part.start - np.searchsorted(gone, at[added])
            merged.append(np.insert(kept.astype(merged.dtype, copy=False), points, new[added]))
        merged.append(new[np.searchsorted(at, len(old)) :])


def column_of(view: Arrays, name: str) -> Array:
    """A view's column, or what it would be if its log had had `outcome_time` or `event_id`."""
    if view.path(name).exists() or name not in ("request_time", *EVENT_ID):
        return view[name]
    time = view["time"]
    return time if name == "request_time" else np.broadcast_to(np.uint64(0), time.shape)


def scored(view: Arrays) -> Iterator[Array]:
    """The positions that can be scored, in ascending pieces: the labelled ones, or else all."""
    label = view[LABEL] if view.path(LABEL).exists() else None
    for part in chunks(len(view["time"])):
        if label is None:
            yield np.arange(part.start, part.stop)
        else:
            yield part.start + np.flatnonzero(label[part])


def held_out(users: Array) -> Array:
    """Under leave-one-out, each row's index in SPLITS, given the rows' users in order."""
    ends = np.flatnonzero(np.diff(users, append=-1)) + 1
    ends = ends[np.diff(ends, prepend=0) >= 3]  # a user with fewer rows only trains
    part = np.zeros(len(users), np.int8)
    part[ends - 2], part[ends - 1] = 1, 2
    return part


def write_indexes(view: Arrays, split: Split) -> None:
    files = [view.column(f"rows.{name}", np.int64) for name in SPLITS]
    if split.leave_one_out:
        rows = np.concatenate(list(scored(view)))
        part = held_out(np.searchsorted(view["offsets"], rows, side="right"))
        for index, file in enumerate(files):
            file.append(rows[part == index])
    else:
        time, request_time = view["time"], column_of(view, "request_time")
        for rows in scored(view):
            known, asked = time[rows], request_time[rows]
            files[0].append(rows[known < split.valid_from])
            files[1].append(rows[(asked >= split.valid_from) & (known < split.test_from)])
            files[2].append(rows[asked >= split.test_from])
    if view.path("event_key").exists():
        keys = view["event_key"]
        order = np.argsort(keys)[len(keys) - np.count_nonzero(keys) :]
        view.update({"index.positions": order, "index.keys": keys[order]})


def training_counts(view: Arrays, split: Split, items: int) -> tuple[Array, Array]:
    """The events of each user and of each item in the training period."""
    offsets, item, time = view["offsets"], view["item"], view["time"]
    of_users, of_items = np.zeros(len(offsets) - 1, np.int64), np.zeros(items, np.int64)
    for part in chunks(len(time)):
        training = time[part] < split.valid_from
        for name in ("valid", "test") if split.leave_one_out else ():
            rows = view[f"rows.{name}"]
            training[rows[(rows >= part.start) & (rows < part.stop)] - part.start] = False
        before = np.concatenate([[0], np.cumsum(training)])
        first, last = offsets.searchsorted(part.start, "right") - 1, offsets.searchsorted(part.stop)
        bounds = np.clip(offsets[first : last + 1] - part.start, 0, len(training))
        of_users[first:last] += np.diff(before[bounds])
        np.add.at(of_items, item[part][training], 1)
    return of_users, of_items


def rebuild(dataset: Path, versions: Sequence[Version], target: Path) -> None:
    """Make the view of the last of `versions` again, by replaying their segments."""
    target.parent.mkdir(exist_ok=True)
    with FileLock(target.parent / ".lock"):  # every rank of a resumed run comes here at once
        if target.exists():
            return
        with staged(target) as draft, TemporaryDirectory(dir=draft) as scratch:
            earlier: Arrays | None = None
            for version in versions:
                last = version is versions[-1]
                view = Arrays(draft if last else Path(scratch, str(version.number)))
                view.folder.mkdir(exist_ok=True)
                segment = Arrays(version_folder(dataset, version.number) / "events")
                write_events(view, segment, earlier, version.columns)
                if earlier:
                    shutil.rmtree(earlier.folder)
                earlier = view
            write_indexes(view, versions[-1].split)
