"""Agreement with limma, through the public call."""

import numpy as np
import pytest
import scipy.sparse as sp
from anndata import AnnData
from helpers import read_reference

import scanpy_sam as sam
from scanpy_sam._numerics.linear_model import fit_groups, moderate_variances

R_METHOD = {"plain": "limma", "trend": "trend", "voom": "voom"}
R_CONTRAST = {"one_vs_all": "OneAgainstAll", "pairs": "Pairs_g100", "dendrogram": "Dendro"}
R_COLUMNS = {"logfoldchanges": "logFC", "scores": "t", "pvals": "P.Value", "pvals_adj": "adj.P.Val"}


@pytest.fixture
def adata():
    counts = read_reference("counts/counts.csv.gz", index_col=0).astype(float)
    data = AnnData(np.log2(counts + 1), obs=read_reference("limma_designs/cells.csv", index_col=0))
    cluster = read_reference("limma/clusters.csv", index_col=0)["cluster"]
    data.obs["cluster"] = cluster.where(cluster > 0)
    data.layers["counts"] = sp.csr_matrix(counts)
    data.layers["weights"] = (7 * np.arange(1, 121)[:, None] + 13 * np.arange(1, 401)) % 11 / 4
    return data


def run_markers(adata, **options):
    """R's input was the logarithms of counts that are not normalized, which `units="log"` reads as they are."""
    reads_counts = options.get("method") == "voom" or "sample_key" in options
    sam.tl.markers(adata, "cluster", units="auto" if reads_counts else "log", **options)


def assert_equal(actual, reference, columns=R_COLUMNS):
    actual = actual.set_index("names").loc[reference["gene"]]
    for column, name in columns.items():
        if name in reference:
            np.testing.assert_allclose(actual[column], reference[name], rtol=1e-6, err_msg=column)


@pytest.mark.parametrize("method", R_METHOD)
@pytest.mark.parametrize("contrast", R_CONTRAST)
def test_contrasts(adata, method, contrast):
    if method == "voom":  # R's tree is that of the logarithms in X: hand it over as the user's own
        run_markers(adata, method="trend")
        del adata.uns["dendrogram_cluster"]["method"]
    run_markers(adata, contrast=contrast, method=method)
    expected = read_reference(f"limma/{R_METHOD[method]}_{R_CONTRAST[contrast]}.csv.gz").groupby("contrast", sort=False)
    coefficients = read_reference(f"limma/contrasts_{R_CONTRAST[contrast].removesuffix('_g100')}.csv", index_col=0)
    table = adata.uns["markers"]["table"]
    assert len(table["contrasts"]) == len(expected)
    for name, reference in expected:
        (actual,) = table["contrast_names"][np.isclose(table["contrasts"], coefficients.loc[name]).all(axis=1)]
        assert_equal(sam.get.markers(adata, actual), reference)


@pytest.mark.parametrize(
    ("options", "file"),
    [
        ({"method": "plain"}, "limma/limma_F.csv.gz"),
        ({"check_rare": False}, "limma/trend_F.csv.gz"),
        ({"method": "voom"}, "limma/voom_F_exact.csv"),
        ({"method": "trend", "covariates": ["score", "plate"]}, "limma_designs/trend_covariates_F.csv.gz"),
    ],
)
def test_f(adata, options, file):
    run_markers(adata, contrast="F", **options)
    assert_equal(sam.get.markers(adata), read_reference(file), R_COLUMNS | {"scores": "F"})


@pytest.mark.parametrize("method", ["trend", "voom"])
@pytest.mark.parametrize("design", ["covariates", "weights", "covariates_weights"])
def test_covariates_and_weights(adata, method, design):
    covariates = ["score", "plate"] if "covariates" in design else None
    weights = "weights" if "weights" in design else None
    run_markers(adata, reference=1, method=method, covariates=covariates, weights_layer=weights)
    assert_equal(sam.get.markers(adata, 2), read_reference(f"limma_designs/{method}_{design}.csv.gz"))


def test_pseudobulk_equals_the_edger_and_voom_workflow(adata):
    run_markers(adata, groups=2, reference="1", sample_key="donor", min_cells=1, check_rare=False)
    expected, table = read_reference("limma_designs/pseudobulk.csv.gz"), sam.get.markers(adata)
    assert_equal(table, expected)
    assert set(table["names"][table["pvals"] < 1]) == set(expected["gene"])


@pytest.mark.parametrize(("adjust", "name"), [("per_contrast", "PerContrast"), ("after_f", "AfterF")])
def test_other_adjustments(adata, adjust, name):
    run_markers(adata, contrast="dendrogram", method="plain", adjust=adjust, n_genes=20)
    expected = read_reference(f"limma/limma_Dendro_top20_{name}.csv").rename(columns={"Feature": "gene"})
    assert_equal(sam.get.markers(adata, "1, 4, 5 vs 2, 3"), expected.head(20))


@pytest.mark.parametrize("method", R_METHOD)
def test_posterior_variances(adata, method):
    codes = adata.obs["cluster"].fillna(0).to_numpy(int) - 1
    model = fit_groups(adata.layers["counts"] if method == "voom" else adata.X, codes, method=method)
    expected = read_reference(f"limma/ebayes_{method}.csv.gz")
    np.testing.assert_allclose(model.fit.variance**0.5, expected["sigma"], rtol=1e-6)
    np.testing.assert_allclose(model.moderation.prior_variance, expected["s2_prior"], rtol=1e-6)
    np.testing.assert_allclose(model.moderation.variance, expected["s2_post"], rtol=1e-6)


def test_moderation_recovers_a_planted_prior():
    rng = np.random.default_rng(0)
    df = rng.integers(0, 8, 50_000)
    variance = 3 * 6 / rng.chisquare(6, len(df)) * rng.chisquare(np.maximum(df, 1)) / np.maximum(df, 1)
    result = moderate_variances(variance, df)
    assert result.prior_df == pytest.approx(6, rel=0.1)
    np.testing.assert_allclose(result.variance[df == 0], 3, rtol=0.05)
    assert moderate_variances(np.full(100, 2.0), 5).prior_df == np.inf
