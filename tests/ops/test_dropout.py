import pytest
import torch

from recsys.ops.dropout import Dropout


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_it_drops_its_share_independently_and_keeps_the_mean(share):
    torch.manual_seed(0)
    first, second = (Dropout(share)(torch.ones(4096, 64)) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
    dropped = (first == 0).float()
    assert dropped.mean() == pytest.approx(share, abs=0.004)
    assert (dropped.mean(0) - share).abs().max() < 0.035
    others = dropped.roll(1, 0), dropped.roll(1, 1), (second == 0).float()
    correlations = torch.stack([dropped, *others]).flatten(1).corrcoef()[0, 1:]
    assert correlations.abs().max() < 0.01


def test_the_gradient_has_the_same_mask_whatever_the_layout():
    values = (torch.rand(7, 9, 5) + 1).requires_grad_()
    out = Dropout(0.5)(values.mT)
    upstream = torch.randn(7, 9, 5).mT
    out.backward(upstream)
    torch.testing.assert_close(out, 2 * values.mT * (out != 0))
    torch.testing.assert_close(values.grad.mT, 2 * upstream * (out != 0))


def test_it_follows_torchs_seed_and_is_off_in_scoring():
    values, dropout, masks = torch.ones(999), Dropout(0.5), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(dropout(values))
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])
    assert torch.equal(dropout.eval()(values), values)
