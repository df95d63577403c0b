import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import STORAGE, assert_same, convert_storage, read_reference, to_dense
from scipy.stats import rankdata

import scanpy_sam as sam
from scanpy_sam._numerics.order_statistics import compute_row_quantiles
from scanpy_sam._numerics.size_factors import estimate_size_factors

METHODS = ("total", "upper_quartile", "tmm", "deseq", "full_quantile", "loess")


def read_r_table(name):
    return read_reference(f"normalisation/{name}", index_col=0)


def run_log_normalize(adata, method, **options):
    return to_dense(sam.pp.log_normalize(adata, method, copy=True, **options).layers["normalized"]).astype(float)


@pytest.mark.parametrize(
    ("method", "column"), [("total", "sum"), ("upper_quartile", "uq"), ("tmm", "tmm"), ("deseq", "deseq")]
)
def test_scaling_equals_scone(adata, method, column):
    expected = read_r_table("factors.csv.gz")[f"scone_{column}"].to_numpy()
    counts = adata.X.copy()
    sam.pp.log_normalize(adata, method)
    np.testing.assert_allclose(adata.obs["size_factor"], expected, rtol=1e-7)
    np.testing.assert_allclose(adata.layers["normalized"], np.log1p(counts / expected[:, None]), rtol=1e-6)
    np.testing.assert_array_equal(adata.X, counts)


@pytest.mark.parametrize(("method", "column"), [("upper_quartile", "uq"), ("tmm", "tmm"), ("deseq", "rle")])
def test_factors_equal_edger_with_unseen_genes(adata, method, column):
    actual = estimate_size_factors(adata.X[:8], method).composition
    np.testing.assert_allclose(actual, read_r_table("factors_c8.csv")[f"edger_{column}"], rtol=1e-7)


def test_tmm_equals_edger_on_heavy_ties():
    actual = estimate_size_factors(sp.csr_matrix(read_r_table("sparse_counts.csv.gz").to_numpy()), "tmm").composition
    np.testing.assert_allclose(actual, read_r_table("sparse_factors.csv")["edger_tmm"], rtol=1e-7)


@pytest.mark.parametrize("seed", range(20))
def test_upper_quartile_and_quantiles_equal_numpy(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.gamma(2, 10.0 ** rng.integers(1, 5), (6, rng.integers(3, 60)))) * rng.choice([1, 0.37])
    counts[:, 0] = [0, 0, 0, 5, 5, 5]
    quartiles = np.quantile(counts, 0.75, axis=1)
    np.testing.assert_allclose(estimate_size_factors(counts, "upper_quartile").divisors, quartiles / quartiles.mean())
    target = np.sort(counts, axis=1).mean(axis=0)
    expected = np.interp(rankdata(counts, axis=1) - 1, np.arange(len(target)), target) * (counts > 0)
    actual = run_log_normalize(ad.AnnData(sp.csr_matrix(counts)), "full_quantile", units="linear")
    np.testing.assert_allclose(actual, np.log1p(expected), rtol=1e-6)


@pytest.mark.parametrize("method", ["upper_quartile", "deseq"])
def test_factors_follow_depth_and_not_composition_where_r_has_none(method, caplog):
    rng = np.random.default_rng(0)
    depth, rate = rng.lognormal(0, 0.6, 300), np.tile(rng.lognormal(-3, 1.1, 4000), (300, 1))
    rate[:150, :10] = 30  # these ten genes nearly double the library of half the cells
    adata = ad.AnnData(sp.csr_matrix(rng.poisson(rate * depth[:, None])))
    sam.pp.log_normalize(adata, method)
    error = np.log(adata.obs["size_factor"].to_numpy() / depth)
    assert error.std() < 0.15
    assert abs(error[:150].mean() - error[150:].mean()) < 0.1
    assert np.log(estimate_size_factors(adata.X).divisors / depth).std() > 0.25
    assert "pools" in caplog.text or "around the upper quartile" in caplog.text


def test_full_quantile_equals_r_except_that_zeros_stay(adata):
    expected = read_r_table("fq_ties.csv.gz").to_numpy() * (adata.X > 0)
    np.testing.assert_allclose(run_log_normalize(adata, "full_quantile"), np.log1p(expected), rtol=1e-6)


@pytest.mark.parametrize(("cycle", "name"), [("fast", "fast_g40"), ("pairs", "pairs_c8"), ("affy", "affy_c8")])
def test_loess_equals_limma(adata, cycle, name):
    expected = read_r_table(f"loess_{name}.csv.gz").to_numpy()
    adata = adata[: len(expected)]
    expected = expected * adata.X.any(axis=0)[: expected.shape[1]]
    actual = run_log_normalize(adata, "loess", cycle=cycle)[:, : expected.shape[1]] / np.log(2)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_lengths_and_target_give_rpkm(adata):
    adata.var["length"] = lengths = np.linspace(300, 9000, adata.n_vars)
    rpkm = adata.X / adata.X.sum(axis=1, keepdims=True) / lengths * 1e9
    for data, given in ((adata, "length"), (convert_storage(adata, "csr"), adata.var["length"][::-1])):
        np.testing.assert_allclose(
            run_log_normalize(data, "total", gene_lengths=given, target_sum=1e6), np.log1p(rpkm), 1e-6
        )


def test_housekeeping_genes_become_equal(adata):
    names = [f" {name.upper()}" for name in adata.var_names[adata.var["negcon_ruv"]]]
    adata.X[0, adata.var["negcon_ruv"].to_numpy()] = 0
    actual = run_log_normalize(adata, "housekeeping", housekeeping=[*names, "", "absent"])
    sums = np.expm1(actual[1:, adata.var["negcon_ruv"]]).sum(axis=1)
    np.testing.assert_allclose(sums, sums[0], rtol=1e-5)
    assert 0.3 < np.expm1(actual[0]).sum() / np.expm1(actual[1:]).sum(axis=1).mean() < 3


@pytest.mark.parametrize("method", METHODS)
def test_storage_and_threads_do_not_matter(adata, method):
    expected = run_log_normalize(adata, method, n_jobs=1)
    for kind in STORAGE:
        result = sam.pp.log_normalize(convert_storage(adata, kind), method, n_jobs=3, copy=True)
        assert sp.issparse(result.layers["normalized"]) == (sp.issparse(result.X) and method != "loess")
        np.testing.assert_allclose(to_dense(result.layers["normalized"]), expected, rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_empty_cells_and_genes_stay_zero_and_change_nothing(adata, method):
    padded = run_log_normalize(ad.AnnData(np.pad(adata.X, ((1, 0), (2, 0)))), method)
    # As in limma, all-zero genes count towards the span of loess.
    expected = run_log_normalize(ad.AnnData(np.pad(adata.X, ((0, 0), (2 * (method == "loess"), 0)))), method)
    np.testing.assert_allclose(padded[1:, -400:], expected[:, -400:], rtol=1e-6, atol=1e-6)
    assert not padded[0].any()
    assert not padded[:, :2].any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "counts", [np.zeros((3, 4)), np.eye(4), np.ones((1, 5)), np.arange(5.0)[:, None], np.ones((3, 3))]
)
def test_degenerate_counts_stay_finite(method, counts):
    assert np.isfinite(run_log_normalize(ad.AnnData(counts), method)).all()


def test_rerun_replaces_its_own_and_finds_the_counts(adata):
    sam.pp.log_normalize(adata, "tmm", key_added="tmm")
    sam.pp.log_normalize(adata, "total")
    expected = run_log_normalize(adata, "full_quantile")
    adata.layers["counts"], adata.X = adata.X.copy(), np.log1p(adata.X)
    sam.pp.log_normalize(adata, "full_quantile")
    assert "size_factor" not in adata.obs
    assert "tmm_size_factor" in adata.obs
    np.testing.assert_array_equal(adata.layers["normalized"], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "TMM"}, "must be one of"),
        ({"method": "housekeeping"}, "go together"),
        ({"method": "loess", "target_sum": 1e4}, "scaling methods"),
        ({"gene_lengths": [1, 2]}, "one number for each"),
        ({"gene_lengths": pd.Series({"g001": 5})}, "399 genes"),
        ({"layer": "logs"}, "needs counts"),
        ({"layer": "counts", "key_added": "counts"}, "overwrite its input"),
    ],
)
def test_bad_options_change_nothing(adata, options, message):
    adata.layers["counts"], adata.layers["logs"] = adata.X.copy(), np.log1p(1e4 * adata.X / adata.X.sum(1)[:, None])
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        sam.pp.log_normalize(adata, **options)
    assert_same(adata, before)


def test_loess_of_too_many_pairs_is_refused():
    with pytest.raises(ValueError, match="cycle='fast'"):
        sam.pp.log_normalize(ad.AnnData(sp.eye(3000, 500, format="csr")), "loess", cycle="pairs")


@pytest.mark.parametrize("width", [1, 2, 3, 17, 100, 101, 3000])
def test_row_quantiles_equal_numpy(width):
    rng, levels = np.random.default_rng(width), np.array([0, 0.05, 0.25, 0.5, 0.75, 1])
    rows = [rng.normal(size=width), rng.poisson(0.5, width), rng.standard_cauchy(width) ** 5, np.ones(width)]
    values = np.array([*rows, np.sort(rows[0]), (np.arange(width) % 16) * rows[0]])
    np.testing.assert_allclose(compute_row_quantiles(values, levels), np.quantile(values, levels, axis=1).T, rtol=1e-9)


def test_deseq_does_not_rest_on_one_gene_among_thousands():
    rng = np.random.default_rng(0)
    depth = rng.lognormal(0, 0.5, 100)
    counts = rng.poisson(np.outer(depth, rng.gamma(1, 0.3, 2000)))
    counts[:, 0] = np.repeat([10, 100], 50)
    assert np.log(estimate_size_factors(counts, "deseq").divisors / depth).std() < 0.1


@pytest.mark.parametrize(("function", "key"), [("log_normalize", "normalized"), ("scone", "scone")])
def test_counts_are_preferred_to_scaled_values(function, key):
    adata, run = sam.datasets.batches(40, 60), getattr(sam.pp, function)
    expected = run(adata, copy=True).layers[key]
    counts, adata.X = adata.X, adata.X.multiply(1e6 / adata.X.sum(axis=1)).tocsr()
    from_scaled = run(adata, copy=True).layers[key]
    adata.layers["counts"] = counts
    assert_same(run(adata, copy=True).layers[key], expected)
    assert_same(run(adata, units="linear", copy=True).layers[key], from_scaled)
    assert from_scaled.max() > expected.max() + 1
