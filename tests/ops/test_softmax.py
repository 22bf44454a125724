import pytest
import torch

from recsys.ops.softmax import shared_softmax_loss


@pytest.mark.parametrize(("rows", "count", "scale"), [(5, 3, 1), (300, 700, 1), (300, 700, 0.01)])
def test_the_loss_and_its_gradients_equal_cross_entropy(rows, count, scale):
    torch.manual_seed(0)
    given = scale * torch.randn(rows, 64), torch.randn(count, 64), 10 * torch.randn(rows)
    column, upstream = torch.randint(count + 1, (rows,)), torch.randn(rows)

    def reference(queries, keys, own, column):
        scores = (queries @ keys.T).masked_fill(torch.arange(count) == column[:, None], -torch.inf)
        return torch.cat([scores, own[:, None]], 1).logsumexp(1) - own

    def results(loss_of, dtype):
        leaves = [each.to(dtype).requires_grad_() for each in given]
        loss = loss_of(*leaves, column)
        return [x.float() for x in (loss, *torch.autograd.grad(loss, leaves, upstream.to(dtype)))]

    expected = results(reference, torch.float64)
    got = results(shared_softmax_loss, torch.float32)
    torch.testing.assert_close(got, expected, atol=5e-5, rtol=1e-4)


def test_a_nan_reaches_the_loss():
    keys = torch.ones(40, 4)
    keys[7] = torch.nan
    loss = shared_softmax_loss(torch.ones(2, 4), keys, torch.ones(2), torch.tensor([40, 40]))
    assert loss.isnan().all()
