import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics.functional.classification import binary_auroc

from recsys import UserError
from recsys.evaluation.click import report


def measure(labels, scores, users=None, lengths=None):
    users = np.zeros(len(labels), int) if users is None else np.array(users)
    lengths = np.zeros(len(labels), int) if lengths is None else np.array(lengths)
    return report(np.array(labels), np.array(scores), users, lengths)


def test_gauc_leaves_out_users_with_one_label():
    found = measure([1, 0, 0, 0], [0.9, 0.1, 0.95, 0.2], users=[1, 1, 2, 2])
    assert (found["gauc"], found["gauc_users_left_out"]) == (1.0, 1)
    assert measure([1, 0], [0.9, 0.1], users=[1, 2])["gauc"] is None


def test_gauc_weighs_users_by_their_rows():
    found = measure([1, 0, 1, 0, 0, 0], [0.9, 0.1, 0.1, 0.2, 0.3, 0.4], users=[1, 1, 2, 2, 2, 2])
    assert found["gauc"] == pytest.approx(2 / 6)


def test_a_constant_scorer_is_chance():
    found = measure([1, 0, 0, 0], [0.5] * 4)
    assert (found["auc"], found["gauc"], found["calibration"]) == (0.5, 0.5, 2.0)
    assert (found["logloss"], found["ece"]) == pytest.approx((np.log(2), 0.25))


def test_a_score_that_is_no_number_is_an_error():
    with pytest.raises(UserError, match="1 of 2 scores are not finite"):
        measure([1, 0], [0.5, np.nan])


def test_bands_of_history_length():
    found = measure([1, 0, 1, 0, 1], [0.9, 0.1, 0.1, 0.9, 0.5], lengths=[1, 9, 10, 99, 0])
    bands = [(band["from"], band["rows"], band["auc"]) for band in found["by_history_length"]]
    assert bands == [(0, 1, None), (1, 2, 1.0), (10, 2, 0.0)]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 8)), max_size=60))
def test_auc_with_ties_equals_torchmetrics(rows):
    labels, scores = np.array([(1, 3), (0, 3), *rows]).T
    expected = binary_auroc(torch.tensor(scores / 8), torch.tensor(labels))
    assert measure(labels, scores / 8)["auc"] == pytest.approx(float(expected), abs=1e-6)
