"""The stored dataset: opening it, copying it, and failing to write it."""

import errno
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from recsys.data.codec.vocabulary import VocabularyBuilder, hash_texts, pack
from recsys.data.dataset import Dataset
from recsys.data.ingest import prepare, spill
from recsys.data.views import training_counts
from recsys.errors import UserError
from tests.data.logs import make_log, prepared, table

LOG = make_log()
NEW = LOG.with_columns(pl.col("timestamp") + 200_000)


def test_a_snapshot_stands_alone(tmp_path):
    dataset = prepare(NEW, prepared(tmp_path, LOG).path, append=True)
    expected = table(pickle.loads(pickle.dumps(dataset)))
    dataset.snapshot(tmp_path / "copy")
    shutil.rmtree(dataset.path)
    copy = Dataset.open(tmp_path / "copy")
    assert copy.lineage == dataset.lineage
    assert table(copy).equals(expected)


def test_the_size_of_the_parts_changes_nothing(tmp_path, monkeypatch):
    log = LOG.with_columns(user_id=pl.int_range(200) % 37, category="item_id", device="user_id")
    whole = prepared(tmp_path, log)
    monkeypatch.setattr(spill, "PART", 20)
    assert prepared(tmp_path, list(log.iter_slices(30))).fingerprint == whole.fingerprint


def test_training_events_are_counted_across_chunks(tmp_path, monkeypatch):
    data = prepare(make_log(), tmp_path / "data")
    monkeypatch.setattr("recsys.data.layout.CHUNK", 7)
    users, items = training_counts(data.view, data.meta.split, data.schema.items)
    at = np.flatnonzero(data.histories.time < data.valid_from)
    assert np.array_equal(users, np.bincount(data.users_of(at), minlength=len(users)))
    assert np.array_equal(items, np.bincount(data.histories.item[at], minlength=len(items)))


def test_a_wrong_damaged_or_newer_dataset_is_refused_by_name(tmp_path):
    path = prepared(tmp_path, LOG).path
    with pytest.raises(UserError, match="is not a dataset"):
        Dataset.open(tmp_path)
    with pytest.raises(UserError, match="no version 2"):
        Dataset.open(path, 2)
    with pytest.raises(UserError, match="already exists; pass --append"):
        prepare(LOG, path)
    os.truncate(path / "views" / "1" / "time.npy", 500)
    with pytest.raises(UserError, match=r"damaged.*time\.npy"):
        Dataset.open(path)
    for content, message in [(json.dumps({"format": 99}), "newer"), ('{"form', "damaged")]:
        (path / "manifest.json").write_text(content)
        with pytest.raises(UserError, match=message):
            Dataset.open(path)


def test_two_appends_at_once_are_refused(tmp_path):
    path = prepared(tmp_path, LOG).path
    with FileLock(path / ".lock"), pytest.raises(UserError, match="another prepare"):
        prepare(NEW, path, append=True)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_earlier_dataset_whole(tmp_path, monkeypatch, failure):
    before = prepared(tmp_path, LOG)
    raised = UserError if isinstance(failure, OSError) else KeyboardInterrupt

    def fail(*arguments, **options):
        raise failure

    for target in ("pyarrow.ipc.new_file", "numpy.save", "os.fsync", "pathlib.Path.write_text"):
        with monkeypatch.context() as patch:
            patch.setattr(target, fail)
            with pytest.raises(raised):
                prepare(NEW, before.path, append=True)
            with pytest.raises(raised):
                prepare(LOG, tmp_path / "other")
        assert list(tmp_path.iterdir()) == [before.path]
        assert table(Dataset.open(before.path)).equals(table(before))
    assert prepare(NEW, before.path, append=True).meta.events == 400


KILLED = """
import os, sys
from recsys.data import layout
from recsys.data.ingest import prepare
layout.Manifest.write = lambda *_: os.kill(os.getpid(), 9)
prepare(sys.argv[1], sys.argv[2], append=True)
"""


def test_an_append_killed_just_before_it_commits_can_be_run_again(tmp_path):
    before = prepared(tmp_path, LOG)
    NEW.write_parquet(new := tmp_path / "new.parquet")
    assert subprocess.run([sys.executable, "-c", KILLED, new, before.path]).returncode == -9
    assert Dataset.open(before.path).lineage == before.lineage
    assert prepare(new, before.path, append=True).meta.events == 400


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.text(max_size=3), max_size=30), min_size=1, max_size=4))
def test_a_vocabulary_is_a_dict_that_only_grows(batches):
    vocabulary, expected = None, {"": 0}
    for batch in batches:
        builder = VocabularyBuilder(vocabulary)
        provisional = builder.add(pl.Series(batch, dtype=pl.String))
        vocabulary, final = builder.finish()
        for text, code in zip(batch, final[provisional], strict=True):
            assert expected.setdefault(text, code) == code
        assert sorted(expected.values()) == list(range(len(vocabulary)))
        assert vocabulary.encode([*expected, "unseen"]).tolist() == [*expected.values(), 0]
        assert vocabulary.texts(np.array([*expected.values()])).to_list() == [*expected]


def test_the_hash_that_stored_datasets_depend_on_has_not_changed():
    assert hash_texts(pack(["7", "用户"])).tolist() == [18029174976841448220, 6281320154924982726]
