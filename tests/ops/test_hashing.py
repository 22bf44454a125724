import pytest
import torch

from recsys.ops.hashing import sides


@pytest.mark.parametrize(("width", "bits"), [(64, 64), (12, 5)])
def test_sides_are_those_of_float64_even_next_to_a_plane(width, bits):
    torch.manual_seed(0)
    vectors, planes = torch.randn(500, width), torch.randn(width, bits)
    near = planes.T[torch.arange(500) % bits]
    vectors -= near * ((vectors * near).sum(1) / near.square().sum(1))[:, None]
    vectors[0] = 0
    exact = torch.where(vectors.double() @ planes.double() > 0, 1.0, -1.0)
    assert ((vectors @ planes > 0) != (exact > 0)).any()
    assert torch.equal(sides(vectors, planes), exact)
