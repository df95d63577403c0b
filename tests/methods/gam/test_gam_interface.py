"""Storage, reruns, staleness, awkward data and refusals."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import FORMATS, STORAGE, assert_same, convert_storage, to_dense, write_and_read

import scanpy_sam as sam

TESTS = ("association", "start_end", "end", "pattern", "early")
TRUTH = {"pseudotime": "true_time", "weights": "true_weights"}


@pytest.fixture
def adata():
    yield sam.datasets.branching(300, 40)
    plt.close("all")


def fit_and_test(adata, test="pattern", **options):
    sam.tl.fit_gam(adata, **TRUTH | options)
    sam.tl.lineage_genes(adata, test)
    return adata


def assert_same_results(left, right, atol=1e-6):
    for name in ("gam_coefficients", "gam_pattern"):
        np.testing.assert_allclose(left.varm[name], right.varm[name], rtol=atol, atol=atol)


def test_defaults_after_slingshot():
    adata = sam.datasets.branching(600, 200)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 10)
    sam.tl.slingshot(adata, "cluster", start="0")
    sam.tl.fit_gam(adata)
    assert adata.uns["gam"]["params"]["family"] == "nb"
    for test, truth in {"association": "true_changing", "end": "true_differs", "pattern": "true_differs"}.items():
        sam.tl.lineage_genes(adata, test=test)
        table = sam.get.lineage_genes(adata)
        assert not table.isna().any(axis=None)
        assert "exploratory" in table.attrs["note"]
        assert adata.var[truth][table["names"][: adata.var[truth].sum()]].mean() > 0.9


def test_dpt_is_the_fallback_and_unreachable_cells_are_left_out(adata):
    adata.obs["dpt_pseudotime"] = np.where(np.arange(300) < 10, np.inf, adata.obs["true_time"])
    sam.tl.fit_gam(adata)
    assert adata.uns["gam"]["n_cells"] == 290
    assert sam.get.gene_trends(adata, "GENE1 ")["group"].unique().tolist() == ["dpt_pseudotime"]


@pytest.mark.parametrize("kind", STORAGE)
def test_storage_does_not_matter(adata, kind):
    assert_same_results(fit_and_test(convert_storage(adata, kind)), fit_and_test(adata))


@pytest.mark.parametrize("family", ["nb", "gaussian"])
def test_backed_and_dask(adata, tmp_path, family):
    da = pytest.importorskip("dask.array")
    adata.write_h5ad(tmp_path / "a.h5ad")
    lazy = adata.copy()
    lazy.X = da.from_array(to_dense(adata.X), chunks=(70, -1))
    fit_and_test(adata, family=family)
    for other in (ad.read_h5ad(tmp_path / "a.h5ad", backed="r"), lazy):
        assert_same_results(fit_and_test(other, family=family), adata)
        assert len(sam.pl.gene_trends(other, "gene1", show=False).collections[0].get_offsets()) == 300


def test_a_gene_depends_neither_on_the_others_nor_on_threads_or_cell_order():
    all_genes = fit_and_test(sam.datasets.branching(300, 300), n_jobs=2)
    assert_same(fit_and_test(all_genes.copy(), n_jobs=1), all_genes)
    few = fit_and_test(all_genes.copy(), genes=["gene7", "gene200"])
    assert few.var["gam_status"].value_counts()["skipped"] == 298
    for name, columns in {"gam_coefficients": slice(None), "gam_pattern": slice(2)}.items():
        np.testing.assert_allclose(
            few.varm[name][[7, 200], columns], all_genes.varm[name][[7, 200], columns], atol=1e-7
        )
    assert_same_results(fit_and_test(all_genes[::-1].copy()), all_genes)


def test_pseudotime_has_no_unit(adata):
    other = adata.copy()
    other.obs["true_time"] = other.obs["true_time"] * 1e6 - 5e5
    assert_same_results(fit_and_test(other), fit_and_test(adata))


def test_fold_changes_of_logarithms_are_in_base_2(adata):
    tables = []
    for base in (None, 10):
        logs = adata.copy()
        sc.pp.normalize_total(logs)
        sc.pp.log1p(logs, base=base)
        tables.append(sam.get.lineage_genes(fit_and_test(logs, "end")))
    assert_same(*tables, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("file_format", FORMATS)
def test_results_survive_saving(adata, tmp_path, file_format):
    adata.obs["arm"] = np.resize(["T/NK", "$b$"], 300)
    adata.obs["donor"] = np.resize(list("abc"), 300)
    fit_and_test(adata, "condition", condition_key="arm", sample_key="donor", covariates="true_size_factor")
    sam.tl.lineage_genes(adata, "early", separately=True)
    loaded = write_and_read(adata, tmp_path, file_format)
    assert_same(sam.get.lineage_genes(loaded, "condition"), sam.get.lineage_genes(adata, "condition"))
    assert_same(sam.get.gene_trends(loaded), sam.get.gene_trends(adata))
    assert_same_results(*(sam.tl.lineage_genes(x, "pattern", copy=True) for x in (loaded, adata)))
    part = loaded[::3, 5:20]
    sam.pl.gene_trends(part, color="arm", return_fig=True).canvas.draw()
    sam.pl.trend_heatmap(part, smooth=False, color="arm", return_fig=True).canvas.draw()


def test_a_new_fit_removes_its_own_tests_only(adata):
    fit_and_test(adata)
    sam.tl.lineage_genes(adata, "end", key_added="mine")
    sam.tl.fit_gam(adata, **TRUTH, key_added="other")
    sam.tl.lineage_genes(adata, gam_key="other")
    assert sam.get.lineage_genes(adata, key="mine").attrs["test"] == "end"
    assert sam.get.lineage_genes(adata, "pattern").attrs["test"] == "pattern"
    sam.tl.fit_gam(adata, **TRUTH)
    assert {key for key in adata.varm if "_co" not in key} == {"other_association"}
    with pytest.raises(ValueError, match=r"Run `sam.tl.lineage_genes\(adata, test='pattern'\)`"):
        sam.get.lineage_genes(adata, "pattern")


def test_key_added_spares_other_results(adata):
    adata.obsm["X_pca"] = adata.obsm["true_weights"] * adata.obs[["true_time"]].to_numpy()
    adata.varm["PCs"] = np.ones((adata.n_vars, 2))
    sam.tl.slingshot(adata, "cluster", start="0", key_added="x")
    for _ in range(2):
        sam.tl.fit_gam(adata, **TRUTH, key_added="y")
    before = adata.copy()
    with pytest.raises(ValueError, match=r"overwrite adata.uns\['x'\]"):
        sam.tl.fit_gam(adata, slingshot_key="x", key_added="x")
    with pytest.raises(ValueError, match=r"overwrite adata.uns\['y'\]"):
        sam.tl.slingshot(adata, "cluster", start="0", key_added="y")
    with pytest.raises(ValueError, match=r"overwrite adata.varm\['PCs'\]"):
        sam.tl.lineage_genes(adata, gam_key="y", key_added="PCs")
    with pytest.raises(ValueError, match="holds no lineages"):
        sam.get.lineages(adata, key="y")
    assert_same(adata, before)


def test_a_table_is_found_by_its_test_whatever_its_key(adata):
    sam.tl.fit_gam(adata, **TRUTH)
    sam.tl.lineage_genes(adata, "end", key_added="mine")
    sam.tl.lineage_genes(adata, "association", key_added="gam_end")
    for test in ("end", "association"):
        assert sam.get.lineage_genes(adata, test).attrs["test"] == test


@pytest.mark.parametrize("step", ["slingshot", "slingshot_lineages"])
def test_tables_are_stale_after_other_lineages(adata, step):
    adata.obsm["X_pca"] = adata.obsm["true_weights"] * adata.obs[["true_time"]].to_numpy()
    sam.tl.slingshot(adata, "cluster", start="0")
    table = sam.get.lineage_genes(fit_and_test(adata, pseudotime=None, weights=None))
    assert adata.uns["gam"]["tests"]["gam_pattern"]["aligned"]
    sam.tl.slingshot(adata, "cluster", start="0")
    assert_same(sam.get.lineage_genes(adata), table)
    getattr(sam.tl, step)(adata, "cluster", start="4")
    with pytest.raises(ValueError, match="stale"):
        sam.get.lineage_genes(adata)


def test_stale_fits_are_named(adata):
    fit_and_test(adata)
    with pytest.raises(ValueError, match="stale: the cells"):
        sam.tl.lineage_genes(adata[:200].copy())
    moved = adata.copy()
    moved.obs["true_time"] = 1 - moved.obs["true_time"]
    for call in (sam.tl.lineage_genes, sam.pl.gene_trends, sam.get.lineage_genes, sam.get.gene_trends):
        with pytest.raises(ValueError, match=r"stale: adata.obs\['true_time'\]"):
            call(moved)
    doubled = adata.copy()
    doubled.X = doubled.X * 2
    with pytest.raises(ValueError, match="stale: the values of 40 genes"):
        sam.tl.lineage_genes(doubled)

    logged = adata.copy()
    sc.pp.log1p(logged)  # log1p of the counts is inverted, so the fit is still valid
    assert_same_results(sam.tl.lineage_genes(logged, "pattern", copy=True), adata)

    logged = adata.copy()
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    with pytest.raises(ValueError, match="stale: the matrix"):
        sam.tl.lineage_genes(logged)
    with pytest.warns(UserWarning, match="cells are not drawn"):
        sam.pl.gene_trends(logged, show=False)
    logged.layers["counts"] = adata.X
    assert_same_results(sam.tl.lineage_genes(logged, "pattern", copy=True), adata)


@pytest.mark.parametrize("family", ["nb", "gaussian"])
@pytest.mark.parametrize("seed", range(8))
def test_degenerate_data_give_finite_results(seed, family):
    rng = np.random.default_rng(seed)
    n_cells = [12, 40, 150, 400][seed % 4]
    time = [rng.random(n_cells), rng.lognormal(0, 3, n_cells), rng.integers(4, size=n_cells)][seed % 3]
    lineage = rng.integers(2, size=n_cells)
    lineage[0] = 2 * (seed % 2)  # a lineage of one cell
    x = rng.poisson(rng.lognormal(0, 3, 40) * rng.gamma(0.3, 3, (n_cells, 40))).astype(np.float64)
    x[:, :4] = [0, 0, 7, 1]
    x[1, 1] = x[2, 3] = 1e6
    x[:, 4] *= lineage == 0
    x[:, 5] = 5000 * (time > np.median(time))
    x[3] = 0
    obs = pd.DataFrame({"time": time, "lineage": lineage}, index=np.arange(n_cells).astype(str))
    adata = ad.AnnData(x, obs=obs)
    sam.tl.fit_gam(adata, "time", lineage_key="lineage", family=family)
    assert adata.var["gam_status"][:3].tolist() == ["nearly_empty", "nearly_empty", "fitted"]
    assert (adata.var["gam_status"] != "not_converged").all()
    assert np.isfinite(sam.get.gene_trends(adata).select_dtypes("number")).all(axis=None)
    for test in TESTS:
        sam.tl.lineage_genes(adata, test)
        table = sam.get.lineage_genes(adata).set_index("names")
        assert np.isfinite(table.select_dtypes("number")).all(axis=None)
        assert table["pvals_adj"].between(table["pvals"], 1).all()
        assert table.loc["1", ["pvals", "logfoldchanges"]].tolist() == [1, 0]


def test_a_few_genes_are_not_their_own_size_factors(adata):
    with pytest.warns(UserWarning, match="Cannot estimate size factors"):
        few = sam.tl.fit_gam(adata[:, :1].copy(), **TRUTH, copy=True)
    assert (few.obsm["gam_cells"][:, 2] == 1).all()


def test_covariates_that_repeat_each_other_are_harmless(adata):
    adata.obs["donor"] = np.resize(list("abcd"), 300)
    adata.obs["sex"], adata.obs["constant"] = adata.obs["donor"].isin(["a", "b"]), 3.0
    both = fit_and_test(adata.copy(), covariates=["donor", "sex", "constant"])
    assert_same_results(both, fit_and_test(adata, covariates="donor"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pseudotime": None, "weights": None}, "sam.tl.slingshot"),
        ({"pseudotime": "absent"}, "is missing"),
        ({"pseudotime": "same"}, "pseudotime that varies"),
        ({"pseudotime": np.ones(300)}, "must name a column"),
        ({"pseudotime": ["true_time"] * 3}, "3 pseudotime columns for 2"),
        ({"weights": -np.ones((300, 2))}, "600 negative"),
        ({"lineage_key": "true_lineage"}, "not both"),
        ({"genes": ["gene1", "nope"]}, "'nope'"),
        ({"covariates": "true_time"}, "confounded"),
        ({"condition_key": "cluster", "replicates": "cells", "covariates": "cluster"}, "confounded"),
        ({"condition_key": "true_time", "replicates": "cells"}, "too many"),
        ({"condition_key": "cluster"}, "needs sample_key"),
        ({"sample_key": "cluster"}, "need condition_key"),
        ({"condition_key": "true_lineage", "sample_key": "true_lineage"}, "at least 2 samples"),
        ({"condition_key": "true_lineage", "sample_key": "cluster", "replicates": "cells"}, "not both"),
        ({"size_factors": "median"}, "size_factors must be"),
        ({"size_factors": np.full(300, -1.0)}, "not logarithms"),
        ({"smoothing": "gcv"}, "for family='gaussian'"),
        ({"family": "nb", "layer": "logs"}, "needs counts"),
        ({"n_knots": 2}, "at least 3"),
    ],
)
def test_invalid_fit_arguments_raise(adata, options, message):
    adata.obs["same"], adata.layers["logs"] = 1.0, adata.X.multiply(300 / adata.X.sum(axis=1)).tocsr().log1p()
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        sam.tl.fit_gam(adata, **TRUTH | options)
    assert_same(adata, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": "ends"}, "must be one of"),
        ({"test": "condition"}, "condition_key"),
        ({"test": "end", "lineages": 1}, "needs two lineages"),
        ({"lineages": [1, 3]}, "'1', '2'"),
        ({"test": "early", "window": (5, 6)}, "Too few cells"),
        ({"test": "early", "window": 0.5}, "two pseudotimes"),
        ({"window": (0, 1)}, "is for test='early'"),
        ({"align": True}, "align is for"),
        ({"test": "pattern", "align": "yes"}, "align must be"),
        ({"key_added": "gam_covariance"}, "overwrite the fit"),
        ({"gam_key": "absent"}, "fit_gam"),
    ],
)
def test_invalid_test_arguments_raise(adata, options, message):
    before = fit_and_test(adata).copy()
    with pytest.raises(ValueError, match=message):
        sam.tl.lineage_genes(adata, **options)
    assert_same(adata, before)


def test_trend_plot_draws_the_stored_trends_in_scanpys_colours(adata):
    adata.uns["true_lineage_colors"] = ["#112233", "#445566"]
    fit_and_test(adata, weights=None, lineage_key="true_lineage")
    panel = sam.pl.gene_trends(adata, "gene3", cells=False, ax=plt.subplots()[1], show=False)
    trends = sam.get.gene_trends(adata, "gene3", lineages=2)
    np.testing.assert_allclose(panel.lines[1].get_xydata().T, [trends["pseudotime"], np.log1p(trends["mean"])])
    assert [line.get_color() for line in panel.lines] == ["#112233", "#445566"]
    assert panel.collections[1].get_paths()[0].vertices[:, 1].max() == pytest.approx(np.log1p(trends["upper"].max()))
    titles = [panel.get_title() for panel in sam.pl.gene_trends(adata, n_genes=3, show=False)]
    assert titles == sam.get.lineage_genes(adata)["names"][:3].tolist()


def test_heatmap_rows_follow_their_peaks():
    adata = sam.tl.fit_gam(sam.datasets.branching(400, 40, n_lineages=1), "true_time", copy=True)
    panel = sam.pl.trend_heatmap(adata, "true_changing", show=False)
    image = panel.images[0].get_array()
    assert (np.diff(image.argmax(axis=1)) >= 0).all()
    trend = sam.get.gene_trends(adata, panel.get_yticklabels()[10].get_text())["mean"]
    assert np.corrcoef(image[10], np.log1p(trend))[0, 1] == pytest.approx(1)
    plt.close("all")
