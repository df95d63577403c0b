import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import (
    FORMATS,
    STORAGE,
    assert_same,
    convert_storage,
    load_shared_data,
    read_reference,
    simulate_cell_types,
    write_and_read,
)

import scanpy_sam as sam
from scanpy_sam._methods.qc.solver.bimodality import compute_dip, compute_dip_pvalue
from scanpy_sam._methods.qc.solver.detection import compute_false_negative_area, fit_false_negative_curves


@pytest.fixture
def plate():
    counts, genes = (
        read_reference("counts/counts.csv.gz", index_col=0),
        read_reference("counts/genes.csv.gz", index_col=0),
    )
    adata = ad.AnnData(counts.astype(np.float32), obs=read_reference("counts/qc.csv.gz", index_col=0))
    adata.var["common"] = (adata.X >= 20).sum(axis=0) >= 40
    adata.var["control"] = (genes["negcon_ruv"] | genes["negcon_eval"]).astype(bool)
    return adata


def simulate_droplets(n_each=10, seed=0):
    """UMI counts that begin with shallow cells, then dying cells, then one empty barcode."""
    adata, rng = simulate_cell_types(seed=seed), np.random.default_rng(seed)
    x = adata.X.toarray().astype(int)
    x[:, -10:] = rng.poisson(x.sum(axis=1, keepdims=True) * rng.gamma(5, 0.0008, (300, 1)), (300, 10))
    x[:n_each] = rng.binomial(x[:n_each], 0.07)
    x[n_each : 2 * n_each, -10:] += 40
    x[2 * n_each] = 0
    adata.X, adata.var["mt"] = sp.csr_matrix(x, dtype=np.float32), np.arange(600) >= 590
    with np.errstate(invalid="ignore"):
        sc.pp.calculate_qc_metrics(adata, qc_vars=["mt"], percent_top=None, inplace=True)
    return adata


def make_obs_only(**columns):
    obs = pd.DataFrame(columns)
    return ad.AnnData(obs=obs.set_axis(obs.index.astype(str)))


@pytest.mark.parametrize("kind", STORAGE)
def test_gene_filter_in_any_storage(plate, kind):
    adata = convert_storage(plate, kind)
    keep, n_cells = sam.pp.filter_genes_detected(adata, min_counts=20, min_cells=40, inplace=False)
    np.testing.assert_array_equal(n_cells, (plate.X >= 20).sum(axis=0))
    assert adata.n_vars == 400
    sam.pp.filter_genes_detected(adata, min_counts=20, min_cells=40)
    assert adata.uns.pop("scanpy_sam")["calls"][-1][0] == "filter_genes_detected"
    assert_same(adata, plate[:, plate.var["common"]].copy())
    np.testing.assert_array_equal(keep, plate.var["common"])


def test_gene_filter_finds_the_counts_and_spares_droplet_genes():
    adata = simulate_cell_types()
    expected = adata.var_names[(adata.X.toarray() > 0).sum(axis=0) >= 3]
    adata.layers["counts"] = adata.X.copy()
    sc.pp.log1p(adata)
    assert list(sam.pp.filter_genes_detected(adata, copy=True).var_names) == list(expected)
    with pytest.raises(ValueError, match="Lower min_counts"):
        sam.pp.filter_genes_detected(adata, min_counts=500)
    assert adata.n_vars == 600


@pytest.mark.parametrize(
    ("run", "options"),
    [("default", {}), ("z2_nomixture", {"z": 2, "mixture": False}), ("bimodal", {"z": 2, "hard": {"NREADS": 1000}})],
)
def test_scone_flavor_flags_the_cells_that_r_does(plate, run, options):
    if run == "bimodal":
        plate.obs["NREADS"] = read_reference("qc/filter_metrics.csv", index_col=0)["nreads_bimodal"]
    lists = {"common_genes": "common", "control_genes": "control"}
    keep, reasons = sam.pp.filter_cells_qc(plate, flavor="scone", inplace=False, **lists, **options)
    expected = read_reference(f"qc/filter_{run}.csv", index_col=0).astype(bool)
    flags = [reasons.str.contains(text) for text in ("low NREADS", "low RALIGN", "low breadth", "high false_negative")]
    np.testing.assert_array_equal(np.transpose(flags), expected)
    np.testing.assert_array_equal(keep, ~expected.any(axis=1))


def test_false_negative_curves_equal_r(plate):
    expected = read_reference("qc/filter_metrics.csv")
    curves = fit_false_negative_curves(plate.X[:, plate.var["control"]].astype(float))
    np.testing.assert_allclose(compute_false_negative_area(curves), expected["fnr_auc"], rtol=1e-6, atol=1e-8)
    some_missed = (plate.X[:, plate.var["control"]] == 0).any(axis=1)
    np.testing.assert_allclose(curves[some_missed], expected[["fnr_intercept", "fnr_slope"]][some_missed], rtol=1e-6)


def test_false_negative_area_without_a_slope():
    controls = np.array([[1.0, 1, 0], [0, 0, 0], [1, 0, 0]])
    np.testing.assert_allclose(compute_false_negative_area(fit_false_negative_curves(controls)), [0, 15, 7.5])


def test_dip_test_agrees_with_r():
    metrics = read_reference("qc/filter_metrics.csv")
    pvalues = [compute_dip_pvalue(metrics[key].to_numpy()) for key in ("log10_nreads", "ralign", "breadth", "fnr_auc")]
    np.testing.assert_allclose(pvalues, [0.964902394, 1, 0.842524771, 0.317391468], atol=0.03)
    assert compute_dip_pvalue(np.log10(metrics["nreads_bimodal"].to_numpy() + 1)) == 0
    assert compute_dip(np.repeat([0.0, 1], 50)) == pytest.approx(0.25)
    assert compute_dip(np.arange(50.0)) == pytest.approx(0.01)


@pytest.mark.parametrize(("n_each", "seed"), [(10, 0), (10, 1), (55, 2)])
def test_defaults_drop_bad_droplets_and_no_others(n_each, seed):
    adata = simulate_droplets(n_each, seed)
    names = adata.obs_names
    sam.pp.filter_cells_qc(adata)
    assert list(adata.obs_names) == list(names[2 * n_each + 1 :])
    reasons = adata.uns["qc_filter"]["dropped"]["reason"]
    assert reasons[names[:n_each]].str.contains("low total_counts").all()
    assert (reasons[names[n_each : 2 * n_each]] == "high pct_counts_mt").all()
    assert reasons[names[2 * n_each]] == "low n_genes_by_counts; low total_counts"
    assert sam.pp.filter_cells_qc(adata, inplace=False)[0].all()


@pytest.mark.parametrize("scale", [1, 0.01])
def test_defaults_drop_bad_wells_and_no_others(scale):
    adata = sam.datasets.batches(200, 100, unwanted=0)
    adata.obs["RALIGN"] = adata.obs["RALIGN"].clip(lower=80)
    adata.obs.loc["cell3", "NREADS"] = 20_000
    adata.obs.loc["cell5", "RALIGN"] = 55
    adata.obs["RALIGN"] *= scale
    for qc_keys in (None, adata.uns["qc_keys"]):
        keep, reasons = sam.pp.filter_cells_qc(adata, qc_keys, inplace=False)
        assert reasons[~keep].to_dict() == {"cell3": "low NREADS", "cell5": "low RALIGN"}


def test_gene_lists_find_a_failed_well_and_no_others():
    adata = sam.datasets.batches(120, 100)
    adata.X = adata.X.toarray()
    adata.X[9] *= np.random.default_rng(0).random(100) < 0.3
    lists = {"common_genes": "negative_control", "control_genes": "negative_control"}
    keep, reasons = sam.pp.filter_cells_qc(adata, "NREADS", inplace=False, **lists)
    assert reasons[~keep].to_dict() == {"cell9": "low breadth; high false_negative_area"}


def test_computed_metrics_equal_scanpy_in_any_storage():
    adata = simulate_droplets()
    expected = sam.pp.filter_cells_qc(adata, ["total_counts", "n_genes_by_counts", "pct_counts_mt"], inplace=False)[1]
    adata.obs = adata.obs[[]]
    for kind in STORAGE:
        pd.testing.assert_series_equal(sam.pp.filter_cells_qc(convert_storage(adata, kind), inplace=False)[1], expected)


def test_mostly_empty_barcodes():
    rng = np.random.default_rng(0)
    adata = make_obs_only(total_counts=np.r_[rng.poisson(8, 20_000), rng.lognormal(8.5, 0.3, 300)])
    np.testing.assert_array_equal(
        sam.pp.filter_cells_qc(adata, "total_counts", inplace=False)[0], np.arange(20_300) >= 20_000
    )


def test_batches_get_their_own_limits():
    depth = np.random.default_rng(0).lognormal(0, 0.2, 205) * np.repeat([1e5, 4e3, 1e5], [160, 40, 5])
    depth[[0, 200]] = 4e3
    adata = make_obs_only(depth=depth, batch=np.repeat(["deep", "shallow/2", "tiny"], [160, 40, 5]))
    sam.pp.filter_cells_qc(adata, {"depth": "reads"}, batch_key="batch")
    record = adata.uns["qc_filter"]
    assert list(record["dropped"].index) == ["0", "200"]
    assert record["limits"].set_index("batch")["n_failed"].to_dict() == {"deep": 1, "shallow/2": 0, "tiny": 1}


def test_users_limits_and_directions():
    adata = make_obs_only(score=np.r_[-50, np.linspace(0, 1, 101), 50], total_counts=np.r_[20, np.full(102, 5000)])

    def get_failed_indices(qc_keys, **options):
        return list(np.flatnonzero(~sam.pp.filter_cells_qc(adata, qc_keys, inplace=False, **options)[0]))

    assert get_failed_indices("score") == [0, 102]
    assert get_failed_indices({"score": "high"}) == [102]
    assert get_failed_indices({"score": "high"}, hard={"score": 0.985}) == [100, 101, 102]
    assert get_failed_indices({"score": "high"}, sufficient={"score": 50}) == []
    assert get_failed_indices("score", z=np.inf) == []
    assert get_failed_indices("total_counts") == [0]
    assert get_failed_indices("total_counts", sufficient={"total_counts": 20}) == []


@pytest.mark.parametrize("flavor", ["robust", "scone"])
@pytest.mark.parametrize("n_cells", [1, 2, 12])
def test_identical_cells_all_pass(flavor, n_cells):
    adata = make_obs_only(NREADS=[123_457] * n_cells, RALIGN=[91.7] * n_cells, other=[0.1] * n_cells)
    assert sam.pp.filter_cells_qc(adata, list(adata.obs), flavor=flavor, inplace=False)[0].all()


def test_missing_measures_drop_nothing_unasked(plate):
    plate.obs.loc["c002", "RALIGN"] = np.nan
    with pytest.raises(ValueError, match=r"RALIGN.*1 cells"):
        sam.pp.filter_cells_qc(plate)
    assert sam.pp.filter_cells_qc(plate, missing="keep", inplace=False)[1]["c002"] == ""
    assert sam.pp.filter_cells_qc(plate, missing="drop", inplace=False)[1]["c002"] == "missing RALIGN"


@pytest.mark.parametrize("file_format", FORMATS)
def test_record_survives_saving(tmp_path, file_format):
    adata = simulate_droplets()
    sam.pp.filter_cells_qc(adata)
    sam.pp.filter_cells_qc(adata, key_added="again")
    assert (len(adata.uns["qc_filter"]["dropped"]), len(adata.uns["again"]["dropped"])) == (21, 0)
    assert_same(write_and_read(adata, tmp_path, file_format), adata)


def test_views_copies_and_backed_files(tmp_path):
    adata = simulate_droplets()
    before, view = adata.copy(), adata[:200]
    sam.pp.filter_cells_qc(view)
    assert (view.n_obs, sam.pp.filter_cells_qc(adata, copy=True).n_obs) == (179, 279)
    assert_same(adata, before)
    adata.obs = adata.obs[[]]
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    assert sam.pp.filter_cells_qc(backed, inplace=False)[0].sum() == 279
    with pytest.raises(ValueError, match="inplace=False"):
        sam.pp.filter_genes_detected(backed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qc_keys": ["absent"]}, "lacks 1 of the QC metrics"),
        ({"qc_keys": []}, "No QC metrics"),
        ({"qc_keys": "type"}, "must be numeric"),
        ({"qc_keys": {"total_counts": "up"}}, "must be one of"),
        ({"hard": {"NREADS": 1}}, "Each key of hard"),
        ({"hard": 5}, "maps metrics"),
        ({"qc_keys": "total_counts_mt", "hard": {"total_counts_mt": 1}}, "which values are bad"),
        ({"z": -1}, "z must be"),
        ({"flavor": "scone"}, "No cell would be left"),
        ({"control_genes": ["nothing"]}, "not in adata.var_names"),
        ({"copy": True, "inplace": False}, "Choose one"),
        ({"key_added": "a/b"}, "key_added"),
    ],
)
def test_bad_options_change_nothing(options, message):
    adata = simulate_droplets()
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        sam.pp.filter_cells_qc(adata, **options)
    assert_same(adata, before)


def test_defaults_on_real_data():
    plates, published = load_shared_data("fletcher_1000"), load_shared_data("fletcher_747_zinbwave").obs_names
    assert (sam.pp.filter_cells_qc(plates, inplace=False)[0] == plates.obs_names.isin(published)).mean() > 0.95
    for name in ("pbmc_facs", "paul15"):
        assert sam.pp.filter_cells_qc(load_shared_data(name), inplace=False)[0].mean() > 0.995


def test_filters_read_the_counts_behind_scaled_values():
    adata = ad.AnnData(simulate_droplets().X)
    cells = sam.pp.filter_cells_qc(adata, inplace=False)[1]
    genes = sam.pp.filter_genes_detected(adata, min_counts=5, inplace=False)[1]
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.multiply(1e4 / np.maximum(adata.X.sum(axis=1), 1)).tocsr()
    assert cells.str.contains("low total_counts")[:10].all()
    assert_same(sam.pp.filter_cells_qc(adata, inplace=False)[1], cells)
    assert_same(sam.pp.filter_genes_detected(adata, min_counts=5, inplace=False)[1], genes)


def test_small_cell_types_survive_the_defaults():
    adata = load_shared_data("paul15")
    keep = pd.Series(sam.pp.filter_cells_qc(adata, inplace=False)[0], adata.obs_names)
    assert keep.groupby(adata.obs["label"], observed=True).mean().min() > 0.9


def simulate_profiles(seed):
    """Two types with 40 markers each, and a third set of markers that no cell uses."""
    rng = np.random.default_rng(seed)
    profiles = rng.gamma(0.5, size=600) * np.where(np.arange(600) < 120, 0.01, 1) + np.zeros((3, 1))
    profiles[:, :120] += 2 * (np.arange(120) // 40 == np.arange(3)[:, None])
    return rng, profiles / profiles.sum(axis=1, keepdims=True), np.arange(400) % 2


def test_sound_cells_of_widely_varying_depth_stay():
    rng, profiles, types = simulate_profiles(0)
    depth = 20_000 * np.exp(rng.normal(size=400).clip(-2.4))
    adata = ad.AnnData(rng.poisson(profiles[types] * depth[:, None]).astype(np.float32))
    assert sam.pp.filter_cells_qc(adata, inplace=False)[0].all()


@pytest.mark.parametrize("rate", [0.3, 1])
def test_stray_reads_are_no_small_type(rate):
    rng, profiles, types = simulate_profiles(1)
    counts = rng.poisson(profiles[types] * 10_000 * rng.lognormal(0, 0.2, (400, 1)))
    counts[:40] = rng.poisson(rate, (40, 600))
    keep = sam.pp.filter_cells_qc(ad.AnnData(counts.astype(np.float32)), inplace=False)[0]
    assert list(np.flatnonzero(~keep)) == list(range(40))


@pytest.mark.parametrize("kind", ["dense", "csr"])
def test_a_rare_type_with_little_rna_passes_where_damaged_cells_fail(kind):
    rng, profiles, types = simulate_profiles(2)
    depth = 5000 * rng.lognormal(0, 0.2, 400)
    types[:10], depth[:50] = 2, 400
    adata = convert_storage(ad.AnnData(rng.poisson(profiles[types] * depth[:, None]).astype(np.float32)), kind)
    assert list(np.flatnonzero(~sam.pp.filter_cells_qc(adata, inplace=False)[0])) == list(range(10, 50))
    assert not sam.pp.filter_cells_qc(adata, hard={"total_counts": 1000}, inplace=False)[0][:50].any()
