import numpy as np
import pytest
import scipy.sparse as sp
from helpers import STORAGE

from scanpy_sam import _matrix
from scanpy_sam._matrix import Matrix, Transform
from scanpy_sam._parallel import limit_threads, multiply_matrices

COUNTS = np.random.default_rng(0).poisson(0.7, (700, 40)).astype(np.float32)


@pytest.mark.parametrize("kind", STORAGE)
def test_passes_equal_numpy(kind):
    rng = np.random.default_rng(1)
    scale, groups = rng.uniform(0.5, 2, 700), rng.integers(-1, 3, 700)
    expected = np.log1p(COUNTS * scale[:, None]) * 2
    matrix = Matrix.from_array(STORAGE[kind](COUNTS)).with_transform(Transform(scale, log=True, factor=2))
    rows, genes = rng.permutation(700)[:90], rng.permutation(40)[:7]
    with limit_threads(2):
        moments = _matrix.compute_gene_moments(matrix, groups)
        np.testing.assert_allclose(_matrix.scan_matrix(matrix).totals, expected.sum(axis=1))
        np.testing.assert_allclose(_matrix.load_dense(matrix, rows, genes), expected[rows][:, genes])
    for group in range(3):
        np.testing.assert_allclose(moments.mean[group], expected[groups == group].mean(axis=0))
        np.testing.assert_array_equal(moments.detected[group], (expected[groups == group] > 0).sum(axis=0))
    np.testing.assert_allclose(
        moments.pool_groups().squares[0], expected[groups >= 0].var(axis=0) * (groups >= 0).sum()
    )


def test_entries_stored_twice_are_added_without_changing_the_input():
    csr = sp.csr_matrix(([1.0, 2.0, 5.0], [1, 1, 0], [0, 2, 3]), shape=(2, 2))
    np.testing.assert_array_equal(_matrix.load_dense(Matrix.from_array(csr)), [[0, 3], [5, 0]])
    assert csr.nnz == 3


def test_constant_genes_have_no_variance():
    assert not _matrix.compute_gene_moments(Matrix.from_array(np.full((5000, 3), 7.123))).squares.any()


@pytest.mark.parametrize("shape", [(900, 300, 100), (60, 9000, 50)])
def test_matmul_is_the_same_on_any_number_of_threads(shape):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=shape[:2]), rng.normal(size=shape[1:])
    with limit_threads(1):
        one = multiply_matrices(a, b)
    with limit_threads(3):
        np.testing.assert_array_equal(multiply_matrices(a, b), one)
    np.testing.assert_allclose(one, a @ b, atol=1e-10)
