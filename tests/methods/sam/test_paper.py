"""flavor='paper' against a dense transcription of the equations of Tarashansky et al. (2019)."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import simulate_cell_types, to_dense
from scipy.spatial.distance import cdist

import scanpy_sam as sam

K = 15


def build_adjacency(lists):
    N = np.zeros((len(lists), len(lists)))
    np.put_along_axis(N, lists, 1, axis=1)
    return N


def compute_gene_weights(N, E, n_saturated):
    C = N @ E / K
    F = C.var(axis=0) / C.mean(axis=0)
    z = np.sort(F)[-n_saturated:].mean()
    return F, np.minimum(F, z) / z


def run_reference_sam(E, N, scaling, metric, n_saturated, features=None):
    E_bar = E if features is None else features
    E_bar = (
        (E_bar - E_bar.mean(0)) / E_bar.std(0) if scaling == "genes" else E_bar / np.linalg.norm(E_bar, axis=1)[:, None]
    )
    errors, (F, W) = [], compute_gene_weights(N, E, n_saturated)
    while True:
        E_hat = E_bar * np.sqrt(W)
        U, S, Vt = np.linalg.svd(E_hat - E_hat.mean(axis=0), full_matrices=False)
        # Correlation depends on the signs of components, which the paper leaves open.
        U = U * np.sign(Vt[np.arange(len(Vt)), np.abs(Vt).argmax(axis=1)])
        P_hat = (U * S * np.sqrt(S**2 / (len(E) - 1)))[:, : len(E) - 1]
        N = build_adjacency(np.argsort(cdist(P_hat, P_hat, metric), axis=1)[:, :K])
        if errors and (errors[-1] < 5e-3 or len(errors) == 15):
            return F, W, P_hat, N, errors
        previous, (F, W) = W, compute_gene_weights(N, E, n_saturated)
        errors.append(np.sqrt(np.mean((W - previous) ** 2)))


@pytest.fixture(scope="module")
def problem():
    counts = to_dense(simulate_cell_types(120, 300).X).astype(float)
    counts = counts[:, counts.any(axis=0)]
    rng = np.random.default_rng(0)
    lists = np.array([[i, *rng.choice(np.delete(np.arange(120), i), K - 1, replace=False)] for i in range(120)])
    return np.log2(1 + counts / counts.sum(axis=1, keepdims=True) * 500), build_adjacency(lists)


@pytest.mark.parametrize(
    ("scaling", "metric", "n_saturated"),
    [("genes", "correlation", 50), ("cells", "correlation", 50), ("genes", "euclidean", 10), ("cells", "cosine", 20)],
)
def test_equals_the_equations(problem, scaling, metric, n_saturated):
    E, N = problem
    F, W, P_hat, N_final, errors = run_reference_sam(E, N, scaling, metric, n_saturated)
    adata = ad.AnnData(sp.csr_matrix(E))
    sam.tl.sam(adata, flavor="paper", n_neighbors=K, init=N, scaling=scaling, metric=metric, n_saturated=n_saturated)
    np.testing.assert_allclose(adata.uns["sam"]["changes"], errors, atol=1e-5)
    np.testing.assert_allclose(adata.var["sam_weight"], W, atol=1e-5)
    np.testing.assert_allclose(adata.var["sam_dispersion"], F, rtol=1e-4)
    np.testing.assert_allclose(adata.obsm["X_sam"], P_hat, atol=1e-3 * np.abs(P_hat).max())
    np.testing.assert_array_equal((adata.obsp["distances"].toarray() > 0) + np.eye(120), N_final)


def test_dispersions_from_a_separate_layer(problem):
    E, N = problem
    corrected = E - np.random.default_rng(1).normal(size=(120, 1)) * np.random.default_rng(2).random(E.shape[1])
    W = run_reference_sam(E, N, "genes", "correlation", 50, corrected)[1]
    adata = ad.AnnData(corrected, layers={"logs": E})
    with pytest.raises(ValueError, match=r"negative values.*dispersion_layer"):
        sam.tl.sam(adata, flavor="paper")
    sam.tl.sam(adata, flavor="paper", n_neighbors=K, init=N, dispersion_layer="logs")
    np.testing.assert_allclose(adata.var["sam_weight"], W, atol=1e-5)


def test_random_starts_agree_with_iterated_components(problem):
    E, N = problem
    W = run_reference_sam(E, N, "genes", "correlation", 50)[1]
    for seed in range(2):
        adata = ad.AnnData(E)
        sam.tl.sam(adata, flavor="paper", n_neighbors=K, n_comps=40, rng=seed)
        assert np.corrcoef(adata.var["sam_weight"], W)[0, 1] > 0.99
