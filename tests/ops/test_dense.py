import pytest
import torch
import torch.nn.functional as F

from recsys.ops.dense import linear


@pytest.mark.parametrize("rows", [(3,), (1100,), (20, 55)])
@pytest.mark.parametrize("widths", [(64, 160), (160, 64)])
@pytest.mark.parametrize("layout", ["dense", "transposed", "strided"])
def test_linear_is_torchs_in_outputs_and_gradients(rows, widths, layout):
    torch.manual_seed(0)
    (inputs, outputs), step = widths, 1 + (layout == "strided")
    x = torch.randn(*rows, step * inputs)[..., ::step]
    weight = torch.randn(outputs, step * inputs)[:, ::step]
    weight = weight.T.contiguous().T if layout == "transposed" else weight
    given = [t.requires_grad_() for t in (x, weight, torch.randn(step * outputs)[::step])]
    grad = torch.randn(*rows, outputs)
    results = []
    for function in (linear, F.linear):
        out = function(*given).relu_()
        results.append([out, *torch.autograd.grad(out, given, grad)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
