"""The primitives of SAM's solver, against NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import STORAGE

from scanpy_sam import _matrix
from scanpy_sam._matrix import Block, Matrix, SparseRows, Transform
from scanpy_sam._matrix.stored import to_canonical
from scanpy_sam._parallel import limit_threads, split_range

COUNTS = np.random.default_rng(0).poisson(0.7, (900, 50)).astype(np.float32)
SCALE = np.random.default_rng(1).uniform(0.5, 2, 900)
LOGS = np.log1p(COUNTS * SCALE[:, None])


def open_logs(kind):
    return Matrix.from_array(STORAGE[kind](COUNTS), np.float32).with_transform(Transform(SCALE, log=True))


def test_fused_logarithm_has_single_precision():
    values = np.append(np.geomspace(1e-20, 1e20, 100_001), 0).astype(np.float32)[None]
    logs = Transform(np.ones(1), log=True)(Block.from_array(values, np.float32)).data
    np.testing.assert_allclose(logs, np.log1p(values[0].astype(float)), rtol=4e-7)


@pytest.mark.parametrize("n_columns", [1, 50, 64, 130])
@pytest.mark.parametrize("block_size", [7, 3000])
def test_products_equal_numpy_on_any_number_of_threads(n_columns, block_size):
    rng = np.random.default_rng(n_columns)
    dense = rng.random((3000, 600), np.float32) * (rng.random((3000, 600)) < 0.5)
    dense[:20] = 0
    rows = SparseRows([Block.from_array(dense, np.float32, s).select_genes() for s in split_range(3000, block_size)])
    right, left = rng.normal(size=(600, n_columns)), rng.normal(size=(3000, n_columns))
    results = []
    for n_jobs in (1, 3):
        with limit_threads(n_jobs):
            results.append(np.vstack([rows.multiply(right), rows.multiply_transposed(left)]))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], np.vstack([dense @ right, dense.T @ left]), atol=1e-3)


@pytest.mark.parametrize("kind", STORAGE)
@pytest.mark.parametrize("groups", [np.arange(900) % 3, np.arange(900) // 300], ids=["interleaved", "sorted"])
@pytest.mark.parametrize("rows", [np.arange(900), np.arange(5, 900, 7)], ids=["all", "some"])
def test_summary_equals_numpy(kind, groups, rows):
    summary = _matrix.summarize_matrix(open_logs(kind), np.e, groups, rows)
    np.testing.assert_allclose(summary.subsample.to_dense(), LOGS[rows], rtol=1e-6)
    for moments, values in ((summary.log_moments, LOGS), (summary.linear_moments, np.expm1(LOGS))):
        np.testing.assert_allclose(moments.mean[2], values[groups == 2].mean(axis=0), rtol=1e-5)
        np.testing.assert_allclose(moments.squares[1], 300 * values[groups == 1].var(axis=0), rtol=1e-5)


@pytest.mark.parametrize("kind", STORAGE)
def test_selection_and_projection_equal_numpy(kind):
    genes, rows, loadings = np.array([40, 3, 17]), np.array([0, 1, 700]), np.arange(6.0).reshape(3, 2)
    selected = _matrix.load_sparse_genes(open_logs(kind), genes, rows)
    np.testing.assert_allclose(selected.to_dense(), LOGS[rows][:, genes], rtol=1e-6)
    np.testing.assert_allclose(selected.select_genes(np.array([2])).to_dense(), LOGS[rows][:, [17]], rtol=1e-6)
    projected = _matrix.project_cells(open_logs(kind), genes, loadings)
    np.testing.assert_allclose(projected, LOGS[:, genes] @ loadings, rtol=1e-5)


@pytest.mark.parametrize("kind", STORAGE)
def test_outliers_equal_numpy(kind):
    mean, std = np.full(50, 0.1), np.linspace(0.1, 0.3, 50)
    minimum = np.where(LOGS > 0, LOGS, np.inf).min(axis=1, keepdims=True)
    expected = (np.maximum(LOGS - minimum - mean - 2 * std, 0) ** 2 / std**2).sum(axis=1)
    scores, outliers = _matrix.load_outliers(open_logs(kind), mean, std, np.full(900, 20.0))
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    assert 0 < outliers.shape[0] < 450
    np.testing.assert_allclose(outliers.to_dense(), LOGS[expected > 20], rtol=1e-6)


def test_one_duplicate_entry_in_a_large_matrix_is_added():
    indices, indptr = np.tile(np.arange(1000, dtype=np.int32), 4500), np.arange(4501) * 1000
    matrix = sp.csr_matrix((np.ones(len(indices), np.float32), indices, indptr), shape=(4500, 1000))
    assert to_canonical(matrix) is matrix
    matrix.indices[-1] = 998
    assert to_canonical(matrix)[-1, 998:].toarray().tolist() == [[2, 0]]
