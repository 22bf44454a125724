from itertools import pairwise

import numpy as np
import pytest
import torch

from recsys.ops.cluster import assign, cluster, k_means

SPLITS = ["adaptive", "binary", "balanced"]


def topics(count, width=64, seed=0):
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(30, width))
    return np.float32(centres[rng.integers(30, size=count)] + 0.7 * rng.normal(size=(count, width)))


def whole(vectors, gamma=20, split="adaptive"):
    return cluster(vectors, np.arange(len(vectors)), np.array([0, len(vectors)]), gamma, split)


def parts(found):
    return [found.members[low:high].tolist() for low, high in pairwise(found.bounds)]


@pytest.mark.parametrize("width", [4, 40, 64])
@pytest.mark.parametrize("split", SPLITS)
def test_compiled_equals_reference(split, width):
    vectors, offsets = topics(500, width), np.array([0, 0, 1, 3, 23, 44, 44, 700])
    slots = (500 * np.random.default_rng(1).random(700) ** 2).astype(int)
    fast, slow = (cluster(v, slots, offsets, 20, split) for v in (vectors, np.float64(vectors)))
    assert parts(fast) == parts(slow)
    assert fast.nearest.tolist() == slow.nearest.tolist()
    np.testing.assert_allclose(fast.cosine, slow.cosine, atol=1e-4)
    assert set(offsets) <= set(fast.bounds)


def test_more_centres_than_lanes():
    vectors = topics(600)
    centres = k_means(np.float64(vectors), 37)
    np.testing.assert_allclose(k_means(vectors, 37), centres, atol=1e-5)
    assert (assign(vectors, np.float32(centres)) == assign(np.float64(vectors), centres)).all()


def test_it_compresses_about_tenfold_and_keeps_topics_apart():
    found = whole(topics(20_000))
    sizes = np.diff(found.bounds)
    assert sorted(found.members) == list(range(20_000))
    assert sizes.max() <= 20
    assert 9 < sizes.mean() < 13
    assert found.cosine @ sizes / 20_000 > (1 + 0.7**2) ** -0.5  # that of the topics themselves


def test_balanced_splits_are_even():
    assert set(np.diff(whole(topics(1024), split="balanced").bounds)) == {16}


@pytest.mark.parametrize("value", [0, 1, np.nan, np.inf])
@pytest.mark.parametrize("split", SPLITS)
def test_repeats_of_one_vector_end_as_runs_in_time(split, value):
    found = whole(np.full((5000, 16), value, np.float32), split=split)
    assert found.members.tolist() == list(range(5000))
    assert set(np.diff(found.bounds)) <= {19, 20}


def test_one_stranger_among_repeats_stands_alone():
    vectors = np.ones((5000, 16), np.float32)
    vectors[7] = -1  # not in the sample that k-means is fitted on
    assert [7] in parts(whole(vectors))


def test_vectors_that_differ_only_by_rounding_end():
    vectors = 1000 + 1e-4 * topics(20_000)
    assert np.diff(whole(vectors).bounds).max() <= 20


def test_a_segment_is_clustered_alike_whatever_is_beside_it_and_the_threads():
    vectors, offsets = topics(900), np.array([0, 300, 600, 900])
    alone = parts(whole(vectors[300:600]))
    torch.set_num_threads(3)
    try:
        together = parts(cluster(vectors[::-1], np.arange(900)[::-1], offsets, 20))
    finally:
        torch.set_num_threads(1)
    assert [[i - 300 for i in part] for part in together if 300 <= part[0] < 600] == alone
