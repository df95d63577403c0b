import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import FORMATS, assert_same, convert_storage, read_reference, write_and_read

import scanpy_sam as sam
from scanpy_sam._anndata import get_source
from scanpy_sam._methods.normalization.solver.residuals import estimate_dispersions
from scanpy_sam._numerics.size_factors import estimate_size_factors


def read_r_table(name):
    return read_reference(name, index_col=0).to_numpy()


def run_adjust(adata, **options):
    return sam.pp.adjust(adata, copy=True, **options).layers["adjusted"].astype(float)


def group_means(values, labels):
    return pd.DataFrame(values).groupby(np.asarray(labels)).mean().to_numpy()


def compute_canonical_correlations(a, b):
    left, right = (np.linalg.qr(x - x.mean(axis=0))[0] for x in (a, b))
    return np.linalg.svd(left.T @ right, compute_uv=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sum-no_uv-no_bio-batch", {"batch_key": "batch"}),
        ("sum-no_uv-bio-batch", {"batch_key": "batch", "bio_key": "bio"}),
        ("crossed_sum-qc_k-1-bio-batch", {"batch_key": "crossed", "bio_key": "bio", "n_qc_pcs": 1}),
        ("uneven_nested_sum-qc_k-1-bio-batch", {"batch_key": "uneven_nested", "bio_key": "bio", "n_qc_pcs": 1}),
    ],
)
@pytest.mark.parametrize("kind", ["dense", "csr"])
def test_adjust_equals_scone(adata, name, options, kind):
    actual = run_adjust(convert_storage(adata, kind), **options)[:, :40]
    np.testing.assert_allclose(actual, read_r_table(f"scone/adjusted/{name}_g40.csv.gz"), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("combat", [False, True])
def test_nested_biology_is_kept(adata, combat):
    sam.pp.log_normalize(adata)
    actual = run_adjust(adata, layer="normalized", batch_key="batch", bio_key="bio", combat=combat)
    before, bio = adata.layers["normalized"], adata.obs["bio"]
    assert np.abs(group_means(actual, bio) - group_means(before, bio)).mean() < (0.02 if combat else 1e-5)
    gaps = [np.abs(np.diff(group_means(x, adata.obs["batch"]), axis=0)[::2]).mean() for x in (actual, before)]
    assert gaps[0] < gaps[1] * (0.7 if combat else 1e-5)


def test_partly_nested_and_unlabelled_cells_keep_planted_biology():
    bio = np.repeat(["a", "b", "a", "b", "c", "c"], 6).astype(object)
    batch = np.repeat([0, 0, 1, 1, 2, 3], 6)
    truth = pd.Series(bio).map({"a": 1.0, "b": 3.0, "c": 8.0}).to_numpy()
    values = truth + np.array([0.5, -0.5, 0.25, -0.25])[batch]
    bio[[0, 12, 24, 30]] = None
    adata = ad.AnnData(values[:, None], obs=pd.DataFrame({"bio": bio, "batch": batch}, index=map(str, range(36))))
    np.testing.assert_allclose(run_adjust(adata, batch_key="batch", bio_key="bio", units="log")[:, 0], truth, atol=1e-6)


def test_covariates_are_removed_whatever_their_scale_and_rank(adata):
    adata.obsm["z"] = z = adata.obs[["z1", "z2"]].to_numpy() * [1e9, 1e-9] + [1e10, 0]
    adata.X = logs = np.log2(adata.X + 1)
    adata.uns["log1p"] = {"base": 2}
    sam.pp.adjust(adata, covariates=["z", "z1"], units="log")
    centred = (z - z.mean(axis=0)) / z.std(axis=0)
    np.testing.assert_allclose(adata.layers["adjusted"], logs - centred @ np.linalg.lstsq(centred, logs)[0], atol=1e-5)
    source = get_source(adata, "layers", "adjusted")
    assert (source.layer, source.units, source.base) == (None, "log", 2)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:The argument inplace")
def test_combat_agrees_with_scanpy(adata):
    adata.X = np.log1p(adata.X.astype(float))
    adata.obs["uneven_nested"] = adata.obs["uneven_nested"].astype("category")
    expected = sc.pp.combat(adata, "uneven_nested", inplace=False)
    actual = run_adjust(adata, batch_key="uneven_nested", combat=True, units="log")
    np.testing.assert_allclose(actual, expected, atol=5e-3)


@pytest.mark.parametrize("method", ["g", "s"])
@pytest.mark.parametrize("kind", ["dense", "csc"])
def test_ruv_equals_ruvseq(adata, method, kind):
    adata = convert_storage(adata, kind)
    sam.pp.ruv(adata, method, n_comps=3, negative_controls="negcon_ruv", bio_key="bio")
    factors, expected = adata.obsm["X_ruv"], read_r_table(f"normalisation/ruv{method}_W.csv")
    np.testing.assert_allclose(factors * np.sign((factors * expected).sum(axis=0)), expected, rtol=1e-6, atol=1e-8)
    counts = read_r_table(f"normalisation/ruv{method}_unrounded_g40.csv.gz")
    np.testing.assert_allclose(adata.layers["ruv"][:, :40], np.log1p(counts), rtol=1e-6, atol=1e-6)


def test_ruvr_agrees_with_edger_and_ruvseq(adata):
    design = pd.get_dummies(adata.obs["bio"]).to_numpy(float)
    actual = estimate_dispersions(adata.X, design, estimate_size_factors(adata.X, "upper_quartile").divisors)
    ratio = actual / read_r_table("normalisation/ruvr_dispersion.csv")[:, 0]
    assert np.abs(np.log(ratio)).max() < 0.03
    sam.pp.ruv(adata, "r", n_comps=3, bio_key="bio", scale=False)
    assert compute_canonical_correlations(adata.obsm["X_ruv"], read_r_table("normalisation/ruvr_W.csv")).min() > 0.9999
    counts = read_r_table("normalisation/ruvr_unrounded_g40.csv.gz")
    np.testing.assert_allclose(adata.layers["ruv"][:, :40], np.log1p(counts), atol=0.01)


def test_ruvr_finds_the_counts_behind_a_layer(adata):
    direct = sam.pp.ruv(adata, "r", bio_key="bio", copy=True)
    adata.layers["reads"], adata.X = adata.X.copy(), np.log1p(adata.X)
    sam.pp.log_normalize(adata, "upper_quartile", layer="reads")
    sam.pp.ruv(adata, "r", bio_key="bio", layer="normalized")
    np.testing.assert_allclose(adata.layers["ruv"], direct.layers["ruv"], atol=1e-5)


@pytest.mark.parametrize("method", ["g", "r", "s"])
def test_ruv_finds_planted_factors_without_given_controls(method):
    adata = sam.datasets.batches(180, 400, rng=3)
    sam.pp.ruv(adata, method, n_comps=3, bio_key="bio")
    assert compute_canonical_correlations(adata.obsm["X_ruv"], adata.obsm["true_unwanted"]).min() > 0.85
    if method == "g":
        assert adata.var["true_de"][adata.var["ruv_control"]].mean() < 0.05


def test_ruv_removes_known_cell_and_gene_covariates(adata):
    rng = np.random.default_rng(0)
    adata.var["gc"] = gc = rng.uniform(0.3, 0.7, adata.n_vars)
    adata.X = np.log1p(adata.X.astype(float))
    options = {"negative_controls": "negcon_ruv", "covariates": "z1", "gene_covariates": "gc", "units": "log"}
    clean = sam.pp.ruv(adata, copy=True, **options)
    bias, z1 = rng.normal(0, 3, adata.n_obs), adata.obs["z1"] - adata.obs["z1"].mean()
    adata.X = adata.X + np.outer(bias - bias.mean(), gc - gc.mean()) + np.outer(z1, rng.normal(size=adata.n_vars))
    sam.pp.ruv(adata, **options)
    np.testing.assert_allclose(adata.layers["ruv"], clean.layers["ruv"], atol=1e-5)
    assert abs(adata.obsm["X_ruv"][:, 0] @ z1) < 1e-8


@pytest.mark.parametrize("method", ["g", "r", "s"])
def test_ruv_survives_empty_cells_lone_groups_and_constant_genes(adata, method):
    adata = adata[::10].copy()
    adata.X[0], adata.X[:, :3] = 0, 0
    adata.obs["bio"] = ["a"] * 5 + ["b"] * 5 + ["T/NK", None]
    sam.pp.ruv(adata, method, bio_key="bio", n_comps=2)
    assert np.isfinite(adata.layers["ruv"]).all()
    assert not adata.layers["ruv"][:, :3].any()


@pytest.mark.parametrize("file_format", FORMATS)
def test_results_survive_saving(adata, tmp_path, file_format):
    sam.pp.log_normalize(adata, "tmm")
    sam.pp.ruv(adata, bio_key="bio", layer="normalized", key_added="w")
    sam.pp.adjust(adata, layer="normalized", covariates="X_w", bio_key="bio")
    assert_same(write_and_read(adata, tmp_path, file_format), adata)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("adjust", {}, "nothing to adjust"),
        ("adjust", {"batch_key": "name"}, "as many terms"),
        ("adjust", {"n_qc_pcs": 9}, "8 components"),
        ("adjust", {"combat": True, "n_qc_pcs": 1}, "batch_key"),
        ("ruv", {}, "negative_controls"),
        ("ruv", {"method": "r"}, "needs bio_key"),
        ("ruv", {"method": "s", "replicate_key": "name"}, "no replicates"),
        ("ruv", {"negative_controls": ["g001", "g002"], "n_comps": 3}, "only 2 directions"),
        ("ruv", {"bio_key": "bio", "gene_covariates": "gc"}, r"var\['gc'\] is missing"),
    ],
)
def test_bad_options_change_nothing(adata, function, options, message):
    adata.obs["name"] = adata.obs_names
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        getattr(sam.pp, function)(adata, **options)
    assert_same(adata, before)
