"""Inverses and determinants of matrices that are singular or badly scaled."""

import numpy as np
import pytest
from helpers import assert_close

import opwright as ow

RANK_2 = np.arange(1.0, 10).reshape(3, 3)


@pytest.mark.parametrize("a", [RANK_2, np.ones((3, 3)), np.diag([0.0, 2, 3]), np.zeros((3, 3))])
def test_a_singular_matrix_has_no_inverse_and_its_determinant_has_a_gradient(a):
    with pytest.raises(ow.Error, match="singular"):
        ow.inv(a)
    value, gradient = ow.value_and_grad(ow.det)(ow.tensor(a))
    cofactors = np.cross(np.roll(a, -1, 0), np.roll(a, -2, 0))
    np.testing.assert_allclose([value, *gradient.numpy().flat], [0, *cofactors.flat], atol=1e-13)


def test_compiled_code_gives_nan_for_only_the_singular_matrix():
    singular, unit = ow.jit(ow.inv)(np.stack([RANK_2, np.eye(3)]))
    assert np.isnan(singular).all() and (unit == np.eye(3)).all()


def test_the_units_of_rows_and_columns_do_not_matter():
    a, rows, columns = RANK_2 + np.eye(3), np.array([[1e30], [1], [1e-30]]), np.array([1, 1e-20, 1])
    assert_close(ow.inv(a * rows * columns) * rows.T * columns[:, None], np.linalg.inv(a), 1e-12)
    assert_close(ow.det(a * rows * columns) * 1e20, np.linalg.det(a), 1e-12)
