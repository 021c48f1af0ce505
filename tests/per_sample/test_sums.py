import pytest
import torch

from camber.per_sample.sums import outer_products, summed_squares


@pytest.mark.parametrize("rows", [(0,), (5,), (2, 3), (4096,), (4097,), (2, 2051)])
@pytest.mark.parametrize("groups", [1, 3])
def test_outer_products_of_strided_rows_into_a_strided_sum(rows, groups):
    generator = torch.Generator().manual_seed(0)
    both = torch.randn(*rows, groups, 9, generator=generator, dtype=torch.float64)
    left, right = both[..., :4], both[..., 4:]
    expected = torch.einsum("...go,...gi->goi", left, right)
    torch.testing.assert_close(outer_products(left, right), expected)

    whole = torch.ones(groups, 6, 7, dtype=torch.float64)
    outer_products(left, right, whole[:, 2:, :5])
    torch.testing.assert_close(whole, 1 + torch.nn.functional.pad(expected, (0, 2, 2, 0)))


@pytest.mark.parametrize("shape", [(1, 7), (3, 7), (3, 2**15)])
def test_squared_rows_are_added_and_left_as_they_are(shape):
    rows, total = torch.full(shape, -2.0), torch.ones(shape[1])
    assert (summed_squares(rows) == 4 * shape[0]).all()
    summed_squares(rows, total)
    assert (total == 1 + 4 * shape[0]).all()
    assert (rows == -2).all()
