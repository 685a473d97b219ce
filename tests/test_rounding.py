import numpy as np
import pytest

from jaxdp.models.rounding import remainder_error, written_error


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_error_is_half_a_unit_of_the_last_decimal_from_three_up(dtype):
    rows = np.array([[0.333, 0.1667, 0.333333, 33.3 / 100], [0, 0.5, 0.33, np.nan]], dtype)
    np.testing.assert_allclose(written_error(rows), [[5e-4, 5e-5, 5e-7, 5e-4], [0, 0, 0, 0]])
    assert written_error(dtype(1 / 3)) < 1e-14
    assert not written_error([0, 1]).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_of_two_decimals_are_within_the_remainder_error(dtype):
    first = np.arange(101)
    remainders = 1 - (first / 100).astype(dtype) - ((100 - first) / 100).astype(dtype)
    assert -remainder_error(dtype) <= remainders.min() < 0
    assert remainder_error(dtype) < 1e-6
