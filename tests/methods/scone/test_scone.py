import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import FORMATS, assert_same, convert_storage, load_shared_data, read_reference, to_dense, write_and_read
from scipy.stats import rankdata, spearmanr
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

import scanpy_sam as sam
from scanpy_sam._methods.scone.solver.metrics import SIGNS

METRICS = list(SIGNS)
ANNOTATIONS = {
    "qc_keys": "auto",
    "bio_key": "bio",
    "batch_key": "batch",
    "negative_controls": "negcon_ruv",
    "scoring_controls": "negcon_eval",
    "positive_controls": "poscon",
}
SMALL = {**ANNOTATIONS, "scalings": ["total", "full_quantile"], "n_ruv": 1, "n_qc_pcs": 1}
AS_IN_R = {**ANNOTATIONS, "adjust_bio": True, "allow_confounded": True, "n_clusters": range(2, 7)}


def read_r_table(name):
    table = read_reference(f"scone/{name}", index_col=0)
    return table.set_axis(table.index.str.removeprefix("none,"))


def make_r_quantile_normalizer(ties):
    """R's two kinds of full-quantile normalisation, both of which make zeros positive."""

    def normalize_quantiles(counts):
        target = np.sort(counts, axis=1).mean(axis=0)
        return np.interp(rankdata(counts, ties, axis=1) - 1, np.arange(len(target)), target)

    return normalize_quantiles


def compute_scores(adata, **options):
    return sam.pp.scone(adata, copy=True, **options).uns["scone"]["scores"]


def test_grid_equals_r(adata):
    scalings = {"none": "none", "sum": "total", "uq": "upper_quartile", "tmm": "tmm", "deseq": "deseq"}
    scalings |= {"fq": make_r_quantile_normalizer("ordinal"), "fqt": make_r_quantile_normalizer("average")}
    sam.pp.scone(adata, scalings=scalings, n_ruv=2, n_qc_pcs=2, **AS_IN_R)
    ranking, expected = adata.uns["scone"]["scores"], read_r_table("grid_metrics.csv.gz")
    assert set(ranking.index) == set(expected.index)
    np.testing.assert_allclose(ranking.loc[expected.index, METRICS], expected, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(
        ranking.loc[expected.index, "score"], read_r_table("grid_scores.csv.gz")["mean_score_rank"]
    )
    assert ranking.index[0] == adata.uns["scone"]["procedure"] == "fq,qc_k=2,bio,batch"
    assert ranking["score"].is_monotonic_decreasing

    def check_layer(layer, name):
        expected = read_reference(f"scone/adjusted/{name}_g40.csv.gz", index_col=0)
        np.testing.assert_allclose(adata.layers[layer][:, :40], expected, rtol=1e-6, atol=1e-7)

    sam.pp.scone_apply(adata, "tmm,ruv_k=2,bio,no_batch", key_added="other")
    check_layer("other", "tmm-ruv_k-2-bio-no_batch")
    check_layer("scone", "fq-qc_k-2-bio-batch")
    with pytest.raises(ValueError, match="function="):
        sam.pp.scone_apply(adata, "fq,qc_k=2,no_bio,no_batch")
    sam.pp.scone_apply(adata, "fq, qc_k=2, no_bio, no_batch", function=scalings["fq"])
    check_layer("scone", "fq-qc_k-2-no_bio-no_batch")
    assert adata.uns["scone"]["procedure"] == "fq,qc_k=2,no_bio,no_batch"
    assert "other" in adata.layers


@pytest.mark.parametrize("batch", ["crossed", "uneven_nested"])
def test_other_designs_equal_r(adata, batch):
    ranking = compute_scores(adata, **AS_IN_R | {"batch_key": batch}, scalings={"sum": "total"}, n_ruv=1, n_qc_pcs=1)
    expected = read_r_table(f"{batch}_metrics.csv")
    np.testing.assert_allclose(ranking.loc[expected.index, METRICS], expected, rtol=1e-6, atol=1e-9)


def test_the_slides_grid_has_172_procedures(adata):
    ranking = compute_scores(adata[::3, :150], scalings=["none", "deseq", "tmm", "full_quantile"], **AS_IN_R)
    assert len(ranking) == 172


def test_slides_definitions_and_weights(adata):
    ranking = compute_scores(adata, **SMALL, definitions="slides", weights={"BIO_SIL": 3, "pam_sil": 0})
    weights = np.array([3, 1, 0, 1, 1, 1, 1, 1])
    np.testing.assert_allclose(ranking["score"], ranking[METRICS] @ (weights * list(SIGNS.values())) / 9, atol=1e-9)
    logs = sam.pp.log_normalize(adata, copy=True).layers["normalized"].astype(float)
    pcs = PCA(3, svd_solver="full").fit_transform((logs - logs.mean(axis=0)) / logs.std(axis=0))
    row = ranking.loc["total,no_uv,no_bio,no_batch"]
    assert row["EXP_QC_COR"] == pytest.approx((spearmanr(pcs, adata.obs[adata.uns["qc_keys"]])[0][:3, 3:] ** 2).max())
    quartiles = np.quantile(logs - np.median(logs, axis=0), [0.25, 0.75], axis=1)
    assert row["RLE_IQR"] == pytest.approx(np.diff(quartiles, axis=0).mean())


def test_defaults_protect_nested_biology(adata):
    adata.obs.loc[adata.obs_names[:2], "bio"] = "bio3"  # nearly nested is as harmful as nested
    sam.pp.scone(adata, **SMALL | {"batch_key": "uneven_nested", "scoring_controls": None})
    ranking = adata.uns["scone"]["scores"]
    assert not ranking["bio"].any()
    assert set(ranking["batch"]) == {"no_batch"}
    assert "erase the biology" in adata.uns["scone"]["notes"]
    roles = adata.var["scone_control"][adata.var["negcon_ruv"]]
    assert roles.value_counts().to_dict() == {"fitting": 20, "scoring": 20, "positive": 0}
    with pytest.warns(UserWarning, match="erases the biology"):
        sam.pp.scone_apply(adata, "total,no_uv,no_bio,batch")
    opted = compute_scores(adata, **SMALL, adjust_bio=True, combat=True)
    assert set(opted["batch"][opted["bio"]]) == {"no_batch", "batch", "combat"}
    assert set(opted["batch"][~opted["bio"]]) == {"no_batch"}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("seed", [0, 1])
def test_winner_recovers_more_biology_than_total_counts(nested, seed):
    adata = sam.datasets.batches(180, 400, nested=nested, rng=seed)
    sam.pp.log_normalize(adata)
    sam.pp.scone(adata, "auto", "bio", "batch", "negative_control", "positive_control", scalings=["total", "tmm"])
    plain, best = (
        silhouette_score(PCA(10, random_state=0).fit_transform(to_dense(adata.layers[key])), adata.obs["bio"])
        for key in ("normalized", "scone")
    )
    assert best > plain + 0.05


def test_failures_are_recorded_and_the_rest_ranked(adata):
    def raise_error(counts):
        counts[:] = 0
        raise RuntimeError("no luck")

    scalings = {
        "own": lambda x: x.sum(axis=1),
        "broken": raise_error,
        "nan": lambda x: x * np.nan,
        "shape": np.transpose,
    }
    adata.obs.loc[adata.obs_names[0], "crossed"] = "alone"
    counts = adata.X.copy()
    with pytest.warns(UserWarning, match="10 of 12 procedures failed"):
        sam.pp.scone(adata, None, batch_key="crossed", scalings=scalings, combat=True)
    reasons = adata.uns["scone"]["failed"]["reason"]
    assert reasons["broken,no_uv,no_bio,batch"] == "RuntimeError: no luck"
    assert "NaN" in reasons["nan,no_uv,no_bio,batch"]
    assert "two cells in every batch" in reasons["own,no_uv,no_bio,combat"]
    assert list(adata.uns["scone"]["scores"]["scaling"]) == ["own", "own"]
    np.testing.assert_array_equal(adata.X, counts)


@pytest.mark.parametrize(
    ("argument", "metric"),
    [
        (None, None),
        ("qc_keys", "EXP_QC_COR"),
        ("bio_key", "BIO_SIL"),
        ("batch_key", "BATCH_SIL"),
        ("negative_controls", "EXP_UV_COR"),
        ("positive_controls", "EXP_WV_COR"),
    ],
)
def test_any_annotation_may_be_absent(adata, argument, metric):
    ranking = compute_scores(
        adata, scalings="tmm", **{"qc_keys": None} | ({argument: ANNOTATIONS[argument]} if argument else {})
    )
    assert set(ranking.columns) & set(METRICS) == {"PAM_SIL", "RLE_MED", "RLE_IQR", metric} - {None}
    assert ranking.notna().all(axis=None)


@pytest.mark.parametrize("procedure", ["tmm,ruv_k=1,no_bio,batch", "tmm,qc_k=1,bio,combat"])
def test_the_sample_scores_the_matrix_that_is_delivered(adata, procedure):
    adata.obs.loc[adata.obs_names[:2], "bio"] = "rare"
    options = SMALL | {"batch_key": "crossed", "scalings": "tmm"}
    sam.pp.scone(adata, **options, max_cells=60, combat=True, adjust_bio=True)
    scored = adata.obs["scone_scored"].to_numpy()
    assert scored.sum() == adata.uns["scone"]["params"]["n_scored_cells"] == 60
    assert scored[:2].all()
    sam.pp.scone_apply(adata, procedure)
    logs = adata.layers["scone"][scored].astype(float)
    medians = np.median(logs - np.median(logs, axis=0), axis=1)
    assert adata.uns["scone"]["scores"].loc[procedure, "RLE_MED"] == pytest.approx(np.mean(medians**2), rel=1e-4)


def test_storage_and_threads_do_not_matter(adata):
    expected = sam.pp.scone(adata, **SMALL, n_jobs=1, copy=True)
    assert_same(sam.pp.scone(adata, **SMALL, n_jobs=3, copy=True), expected)
    for kind in ("csc", "unsorted"):
        assert_same(sam.pp.scone(convert_storage(adata, kind), **SMALL, copy=True), expected, rtol=1e-6, atol=1e-9)
    assert sp.issparse(sam.pp.scone(convert_storage(adata, "csr"), copy=True).layers["scone"])


def test_twelve_awkward_cells(adata):
    adata = adata[::10].copy()
    adata.X[0], adata.X[1], adata.X[:, :3] = 0, adata.X[2], 0
    adata.obs["bio"] = ["a"] * 5 + ["b"] * 5 + ["T/NK", None]
    sam.pp.scone(adata, **ANNOTATIONS | {"batch_key": "crossed"}, scalings=["deseq", "loess"])
    assert adata.uns["scone"]["scores"].notna().all(axis=None)
    assert np.isfinite(adata.layers["scone"]).all()


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("options", [{}, SMALL])
def test_saved_results_can_be_applied_and_drawn_after_subsetting(adata, tmp_path, file_format, options):
    sam.pp.scone(adata, **options)
    loaded = write_and_read(adata, tmp_path, file_format)
    assert_same(loaded, adata)
    loaded = loaded[10:, 20:].copy()
    sam.pp.scone_apply(loaded, loaded.uns["scone"]["scores"].index[1])
    assert np.isfinite(loaded.layers["scone"]).all()
    table = loaded.uns["scone"]["scores"]
    assert sam.pl.scone_ranking(loaded, show=False).get_yticklabels()[0].get_text().startswith(table.index[0])
    assert len(sam.pl.scone_biplot(loaded, show=False).collections[0].get_offsets()) == len(table)
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scalings": ["fq"]}, "must be one of"),
        ({"scalings": [lambda x: x, lambda x: x]}, "Two scalings"),
        ({"scalings": np.transpose}, "Every procedure failed"),
        ({"weights": {"BIO_SIL": 2}}, "Pass its annotation"),
        ({"weights": {"RLE_MED": -1}}, "must be a number"),
        ({"adjust_bio": True}, "bio_key"),
        ({"negative_controls": "poscon", "positive_controls": "poscon"}, "both negative and positive"),
        ({"negative_controls": "negcon_ruv", "scoring_controls": "negcon_ruv"}, "favour RUV"),
        ({"n_clusters": 1}, "at least 2"),
    ],
)
def test_bad_options_change_nothing(adata, options, message):
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        sam.pp.scone(adata, **options)
    assert_same(adata, before)


def test_rle_draws_each_cells_median(adata):
    adata.obs["batch"] = pd.Categorical(adata.obs["batch"].replace({"b01": r"$\bad$", "b02": None}))
    ax = sam.pl.rle(adata, "batch", show=False)
    ax.figure.canvas.draw()
    logs = np.log1p(adata.X)
    drawn = [segment[0, 1] for segment in ax.collections[-1].get_segments()]
    np.testing.assert_allclose(sorted(drawn), np.sort(np.median(logs - np.median(logs, axis=0), axis=1)), atol=1e-6)
    assert "50 of 120" in sam.pl.rle(adata, max_cells=50, show=False).get_xlabel()
    plt.close("all")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fletcher_96_qc", {"batch_key": "batch", "negative_controls": "housekeeping"}),
        ("fluidigm", {}),
    ],
)
def test_real_data_feed_sam(name, options):
    adata = load_shared_data(name)
    adata = adata[:, np.asarray((adata.X >= 20).sum(axis=0)).ravel() >= 20].copy()
    sam.pp.scone(adata, qc_keys="auto", bio_key="label", scalings=["total", "full_quantile"], **options)
    assert adata.uns["scone"]["failed"].empty
    sam.tl.sam(adata, layer="scone")
    assert np.isfinite(adata.obsm["X_sam"]).all()


def test_metrics_of_a_large_matrix_equal_numpy():
    """From this size on, components come from single-precision products and an iteration."""
    adata = sam.datasets.batches(700, 2100)
    row = compute_scores(adata, qc_keys="auto", bio_key="bio", scalings="none", n_qc_pcs=0).iloc[0]
    logs = np.log1p(adata.X.toarray().astype(float))
    standard = (logs - logs.mean(axis=0)) / logs.std(axis=0)
    pcs = np.linalg.eigh(standard @ standard.T)[1][:, -3:]
    qc = adata.obs[adata.uns["qc_keys"]].to_numpy()
    basis = np.linalg.qr(qc - qc.mean(axis=0))[0]
    assert row["BIO_SIL"] == pytest.approx(silhouette_score(pcs, adata.obs["bio"]), rel=1e-6)
    assert row["EXP_QC_COR"] == pytest.approx(np.square(basis.T @ pcs).sum() / 3, rel=1e-6)


def test_rle_boxes_show_on_white_with_many_batches():
    ax = sam.pl.rle(sam.datasets.batches(96, 40, n_batches=24), "batch", show=False)
    colours = ax.collections[1].get_facecolors()[:, :3]
    assert len(np.unique(colours, axis=0)) == 24
    assert colours.mean(axis=1).max() < 0.8


def simulate_confounded_quality(seed):
    """Three types and no technical effect, but QC measures that tell the types apart."""
    adata, rng = sam.datasets.batches(150, 300, unwanted=0, rng=seed), np.random.default_rng(seed)
    codes = adata.obs["bio"].cat.codes.to_numpy()
    adata.obs["RALIGN"], adata.obs["TOTAL_DUP"] = (80 + 5 * (codes == code) + rng.normal(size=150) for code in (0, 1))
    return adata


@pytest.mark.parametrize(("bio_key", "seed"), [("bio", 0), (None, 1)])
def test_factors_that_stand_for_the_biology_do_not_win(bio_key, seed):
    adata = simulate_confounded_quality(seed)
    options = {
        "qc_keys": ["RALIGN", "TOTAL_DUP"],
        "bio_key": bio_key,
        "scalings": "total",
        "weights": {"EXP_QC_COR": 9},
    }
    as_in_r = compute_scores(adata, allow_confounded=True, **options)
    sam.pp.scone(adata, **options)
    ranking = adata.uns["scone"]["scores"]
    assert (as_in_r["k"].iloc[0], ranking["k"].iloc[0]) == (2, 0)
    assert list(ranking["confounded"]) == [False, True, True]
    assert "confounded" not in as_in_r
    pd.testing.assert_series_equal(ranking["score"], as_in_r["score"][ranking.index])
    assert as_in_r.index[0] in adata.uns["scone"]["notes"]
    assert as_in_r.index[0] in sam.pl.scone_ranking(adata, 1, show=False).get_yticklabels()[1].get_text()
    assert len(sam.pl.scone_biplot(adata, show=False).collections[-1].get_offsets()) == 2
    plt.close("all")


@pytest.mark.parametrize("unwanted", [1, 2])
def test_true_factors_and_batches_are_removed_without_labels(unwanted):
    adata = sam.datasets.batches(240, 300, unwanted=unwanted, rng=2)
    ranking = compute_scores(adata, qc_keys="auto", batch_key="batch", scalings="total")
    assert ranking["score"].idxmax() == ranking.index[0]
    assert not ranking.loc[["total,qc_k=5,no_bio,no_batch", "total,qc_k=5,no_bio,batch"], "confounded"].any()


@pytest.mark.parametrize("annotation", ["qc_keys", "negative_controls"])
@pytest.mark.parametrize(("n_types", "steps"), [(1, False), (2, False), (3, True)])
def test_a_factor_that_makes_clusters_of_its_own_is_removed_without_labels(n_types, steps, annotation):
    rng = np.random.default_rng(0)
    quality = 2.0 * (rng.random(180) < 0.4) if steps else rng.normal(size=180)
    types = rng.normal(size=(n_types, 300))[np.arange(180) % n_types] * (np.arange(300) < 60)
    logs = rng.normal(2, 0.8, 300) + types + np.outer(quality, rng.normal(0, 0.6, 300))
    adata = ad.AnnData(rng.poisson(np.exp(logs) * rng.gamma(5, 0.2, logs.shape)).astype(np.float32))
    adata.obs["quality"] = quality + rng.normal(0, 0.1, 180)
    argument = {"qc_keys": "quality", "negative_controls": np.arange(300) >= 200}[annotation]
    sam.pp.scone(adata, **{annotation: argument}, scalings="total", n_ruv=1)
    assert np.mean(np.corrcoef(quality, adata.layers["scone"].T)[0, 1:] ** 2) < 0.02


def test_batches_that_only_differ_in_composition_stay():
    adata = sam.datasets.batches(150, 300, unwanted=0)
    first = (adata.obs["bio"] == "group1") ^ (np.random.default_rng(0).random(150) < 0.15)
    adata.obs["batch"] = np.where(first, "a", "b")
    ranking = compute_scores(adata, qc_keys=None, batch_key="batch", scalings="total")
    assert ranking["confounded"].to_dict() == {"total,no_uv,no_bio,no_batch": False, "total,no_uv,no_bio,batch": True}


def test_dense_counts_of_mostly_zeros_give_what_sparse_ones_do(adata):
    adata.X *= np.random.default_rng(0).random(adata.shape) < 0.15
    adata.X[0] = 0
    for options in ({"scalings": "tmm"}, SMALL):
        result = sam.pp.scone(adata, **options, copy=True)
        assert isinstance(result.layers["scone"], np.ndarray)
        assert_same(result, sam.pp.scone(convert_storage(adata, "csr"), **options, copy=True), rtol=1e-6, atol=1e-9)


def test_the_default_uses_the_recognized_complete_qc_columns(adata):
    adata.obs.loc[adata.obs_names[0], "RALIGN"] = np.nan
    expected = [key for key in adata.uns["qc_keys"] if key != "RALIGN"]
    sam.pp.scone(adata, scalings="total", n_qc_pcs=1)
    assert list(adata.uns["scone"]["params"]["qc_keys"]) == expected
    assert_same(adata.uns["scone"]["scores"], compute_scores(adata, qc_keys=expected, scalings="total", n_qc_pcs=1))
    adata.obs = adata.obs[["bio"]]
    assert "EXP_QC_COR" not in compute_scores(adata, scalings="total")
