import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import STORAGE, assert_same, convert_storage, simulate_cell_types, to_dense

import scanpy_sam as sam


def test_noise_is_poisson_about_its_means():
    adata = sam.datasets.noise(2000, 300)
    counts, means = adata.X.toarray(), adata.var["true_mean"].to_numpy()
    seen = means > 0.05
    assert isinstance(adata.X, sp.csr_matrix)
    assert np.abs((counts.mean(axis=0) - means)[seen] / np.sqrt(means[seen] / 2000)).max() < 4.5
    assert np.mean(counts.var(axis=0)[seen] / means[seen]) == pytest.approx(1, abs=0.02)
    assert_same(adata, sam.datasets.noise(2000, 300))
    assert (adata.X != sam.datasets.noise(2000, 300, rng=1).X).nnz


@pytest.mark.parametrize("density", [0.1, 0.7, 1.0])
@pytest.mark.parametrize("fraction", [0.0, 0.3, 1.0])
def test_corruption_is_distributed_as_a_dense_permutation(fraction, density):
    rng = np.random.default_rng(0)
    clean = (1 + np.arange(60_000.0)) * (rng.random(60_000) < density * np.repeat([1, density], 30_000))
    expected, chosen = clean.copy(), np.flatnonzero(rng.random(60_000) < fraction)
    expected[chosen] = clean[rng.permutation(chosen)]
    actual = sam.datasets.corrupt(ad.AnnData(sp.csr_matrix(clean.reshape(200, 300))), fraction).X
    assert actual.has_canonical_format
    actual = actual.toarray().ravel()

    def compute_summary(x):
        refilled = (clean != 0) & (x != 0) & (x != clean)
        return [(x == clean).mean(), refilled.mean(), (x[:30_000] != 0).mean(), (x[:30_000] > 30_000).mean()]

    np.testing.assert_array_equal(np.sort(actual), np.sort(clean))
    np.testing.assert_allclose(compute_summary(actual), compute_summary(expected), atol=0.01)


@pytest.mark.parametrize("kind", STORAGE)
def test_storage_does_not_matter(kind):
    adata = simulate_cell_types(40, 80)
    given = convert_storage(adata, kind)
    result = sam.datasets.corrupt(given, 0.4)
    assert sp.issparse(result.X) == sp.issparse(given.X)
    assert_same(result, sam.datasets.corrupt(adata, 0.4))
    assert_same(given, adata)


def test_zeros_are_never_visited():
    rng = np.random.default_rng(0)
    matrix = sp.csr_matrix((np.ones(5000, np.int32), rng.integers(100_000, size=(2, 5000))), shape=(100_000, 100_000))
    result = sam.datasets.corrupt(ad.AnnData(matrix), 0.5).X
    assert (result.nnz, result.dtype) == (5000, np.int32)
    assert result.multiply(matrix).nnz == pytest.approx(2500, abs=150)


def test_nothing_of_the_clean_matrix_is_carried_over():
    adata = simulate_cell_types(60, 100)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.log1p(adata, base=2)
    sc.pp.pca(adata, n_comps=3)
    result = sam.datasets.corrupt(adata, 1)
    assert (list(result.obsm), "counts" in result.layers, result.uns) == ([], False, {"log1p": {"base": 2}})
    assert_same(result.obs, adata.obs)
    assert_same(to_dense(sam.datasets.corrupt(adata, 0, layer="counts").X), adata.layers["counts"])


def test_bad_input():
    with pytest.raises(ValueError, match="fraction must be a number from 0 to 1"):
        sam.datasets.corrupt(simulate_cell_types(20, 80), 50)
    with pytest.raises(ValueError, match="GB of memory"):
        sam.datasets.noise(10**9, 10**5)


def test_corruption_leaves_the_clean_choice_of_genes_behind():
    adata = simulate_cell_types()
    sam.tl.sam(adata)
    adata.var["highly_variable"] = adata.var["marker"]
    assert list(sam.datasets.corrupt(adata, 0.5).var) == ["marker"]
