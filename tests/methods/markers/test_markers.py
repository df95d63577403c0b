"""The rules that hold everywhere, for tl.markers and get.markers."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import STORAGE, assert_same, convert_storage, simulate_cell_types, write_and_read

import scanpy_sam as sam
from scanpy_sam._matrix import Matrix

CONTRASTS = ["one_vs_all", "pairs", "dendrogram", "F"]
MODELS = [
    {},
    {"covariates": ["donor", "score"]},
    {"method": "voom", "covariates": "score"},
    {"weights_layer": "weights"},
    {"sample_key": "donor"},
]


@pytest.fixture
def adata():
    data = simulate_cell_types(240, 300, n_types=4)
    rng = np.random.default_rng(0)
    data.obs["donor"] = pd.Categorical(rng.choice(list("uvw"), data.n_obs))
    data.obs["score"] = rng.normal(size=data.n_obs)
    data.layers["weights"] = rng.uniform(0.5, 2, data.shape)
    return data


def run_markers(adata, groupby="type", **options):
    sam.tl.markers(adata, groupby, **options)
    return sam.get.markers(adata, key=options.get("key_added"))


def assert_close(left, right, tolerance=1e-5):
    left, right = (frame.sort_values(["group", "names"]).reset_index(drop=True) for frame in (left, right))
    pd.testing.assert_frame_equal(left, right, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("options", MODELS)
def test_finds_planted_markers(adata, options):
    sam.tl.markers(adata, "type", **options)
    for code in range(4):
        best = sam.get.markers(adata, code, n_genes=20)
        assert set(best["names"]) == set(adata.var_names[20 * code : 20 * code + 20])
        assert best["scores"].is_monotonic_decreasing


@pytest.mark.parametrize("contrast", ["one_vs_all", "pairs"])
def test_genes_are_in_order_of_score_and_ties_in_order_of_index(adata, contrast):
    adata.X = adata.X.toarray() * (np.arange(adata.n_vars) % 5 > 0)
    sam.tl.markers(adata, "type", contrast=contrast)
    stored = adata.uns["markers"]["table"]
    for genes, scores in zip(stored["genes"], stored["scores"], strict=True):
        order = np.lexsort((genes, -np.abs(scores) if contrast == "pairs" else -scores))
        np.testing.assert_array_equal(order, np.arange(adata.n_vars))


def test_counts_equal_their_logarithms_in_any_base(adata):
    expected = run_markers(adata)
    for base in (None, 2):
        logged = adata.copy()
        sc.pp.normalize_total(logged)
        sc.pp.log1p(logged, base=base)
        assert_close(run_markers(logged), expected, 1e-4)
    gene, inside = logged[:, "Gene3"].X.toarray().ravel(), logged.obs["type"] == "0"
    row = expected.query("group == '0' and names == 'Gene3'").iloc[0]
    linear = np.exp2(gene) - 1
    assert row["logfoldchanges"] == pytest.approx(np.log2(linear[inside].mean() / linear[~inside].mean()), abs=0.1)
    assert row["pct_nz_group"] == pytest.approx((gene[inside] > 0).mean())
    assert row["pct_nz_reference"] == pytest.approx((gene[~inside] > 0).mean())


def test_scaled_data_falls_back_on_raw_or_counts(adata):
    counts = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    expected = run_markers(adata)
    adata.raw = adata
    scaled = convert_storage(adata[:, :100], "dense")
    sc.pp.scale(scaled)
    assert_close(run_markers(scaled), expected)
    scaled.raw = None
    with pytest.raises(ValueError, match="scaled"):
        run_markers(scaled)
    scaled = convert_storage(adata, "dense")
    sc.pp.scale(scaled)
    scaled.raw, scaled.layers["counts"] = None, counts
    assert_close(run_markers(scaled), expected, 1e-4)


@pytest.mark.parametrize("kind", STORAGE)
@pytest.mark.parametrize("options", [{}, {"method": "voom"}])
def test_storage_does_not_matter(adata, kind, options):
    assert_close(run_markers(convert_storage(adata, kind), **options), run_markers(adata, **options), 1e-9)


@pytest.mark.parametrize("options", MODELS)
def test_backed_and_dask(adata, options, tmp_path):
    pytest.importorskip("dask")
    adata.write_h5ad(tmp_path / "data.h5ad")
    expected, backed = run_markers(adata, **options), ad.read_h5ad(tmp_path / "data.h5ad", backed="r")
    assert_close(run_markers(backed, **options), expected)
    lazy = ad.AnnData(
        ad.experimental.read_elem_lazy(backed.file["X"], chunks=(70, adata.n_vars)), obs=adata.obs, var=adata.var
    )
    lazy.layers["weights"] = ad.experimental.read_elem_lazy(backed.file["layers/weights"], chunks=(50, 100))
    assert_close(run_markers(lazy, **options), expected)
    backed.file.close()


def test_on_a_cluster_of_processes(adata):
    distributed = pytest.importorskip("distributed")
    import dask.array as da

    options = {"method": "voom", "covariates": "donor", "weights_layer": "weights"}
    lazy = ad.AnnData(da.from_array(adata.X.toarray(), (120, -1)), obs=adata.obs, var=adata.var)
    lazy.layers["weights"] = da.from_array(adata.layers["weights"], (80, -1))
    with distributed.Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        result = run_markers(lazy, **options)
    assert_close(result, run_markers(adata, **options))


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, 3),
        ({"contrast": "pairs"}, 2),
        ({"covariates": "donor"}, 3),
        ({"method": "voom"}, 5),
        ({"sample_key": "donor"}, 3),
    ],
)
def test_number_of_passes(adata, options, passes, monkeypatch):
    shapes, original = [], Matrix.map
    monkeypatch.setattr(Matrix, "map", lambda self, *a, **k: shapes.append(self.shape) or original(self, *a, **k))
    sam.tl.markers(adata, "type", **options)
    assert shapes.count(adata.shape) == passes


@pytest.mark.parametrize("options", MODELS)
def test_threads_do_not_matter(adata, options):
    one, three = (sam.tl.markers(adata, "type", n_jobs=n, copy=True, **options) for n in (1, 3))
    assert_same(one, three)
    assert not adata.uns


@pytest.mark.parametrize(("contrast", "file_format"), [*((name, "h5ad") for name in CONTRASTS), ("one_vs_all", "zarr")])
def test_survives_saving_and_subsetting(adata, contrast, file_format, tmp_path):
    adata.obs["type"] = adata.obs["type"].cat.rename_categories(["T/NK", "$x$", "_β", "B cell"])
    del adata.layers["weights"]
    expected = run_markers(adata, contrast=contrast)
    loaded = write_and_read(adata, tmp_path, file_format)[:50, ::2]
    pd.testing.assert_frame_equal(sam.get.markers(loaded), expected)
    assert "exploratory" in sam.get.markers(loaded).attrs["note"]
    assert len(sam.pl.marker_heatmap(loaded, show=False).get_xticklabels()) == 4


def test_dendrogram_contrasts_follow_rsec(adata):
    adata.obsm["X_pca"] = np.array([[0, 0], [90, 0], [100, 0], [20, 0]])[
        adata.obs["type"].cat.codes
    ] + np.random.default_rng(0).normal(size=(adata.n_obs, 2))
    sam.tl.rsec_merge(adata, "type", cutoff=0)
    tree, types = adata.uns["dendrogram_rsec"], adata.obs.groupby("rsec", observed=True)["type"].first()
    nodes = run_markers(adata, "rsec", contrast="dendrogram")["group"].unique()
    sides = [{frozenset(types[side.split(", ")]) for side in node.split(" vs ")} for node in nodes]
    assert sides == [set(map(frozenset, node)) for node in (("03", "12"), ("0", "3"), ("1", "2"))]
    run_markers(adata, "rsec")
    assert adata.uns["dendrogram_rsec"] is tree


def test_reruns_and_keys(adata):
    run_markers(adata, key_added="mine")
    assert set(adata.uns) == {"mine", "dendrogram_mine", "scanpy_sam"}
    assert len(sc.get.rank_genes_groups_df(adata, "0", key="mine")) == adata.n_vars
    run_markers(adata)
    run_markers(adata, contrast="pairs")
    assert set(adata.uns) == {"mine", "dendrogram_mine", "markers", "scanpy_sam"}


def test_a_rerun_keeps_what_scanpy_has_written_since(adata):
    run_markers(adata)
    adata.uns["rank_genes_groups"] = {"params": {"groupby": "donor", "method": "t-test"}}
    run_markers(adata, contrast="F")
    assert adata.uns["rank_genes_groups"]["params"]["groupby"] == "donor"


def test_choosing_groups_and_genes(adata):
    everything = run_markers(adata, contrast="pairs").set_index(["group", "names"])
    some = run_markers(adata, contrast="pairs", groups=[1, "3"], mask_var="marker", n_genes=5)
    assert list(some["group"]) == ["1 vs 3"] * 5
    np.testing.assert_allclose(some["logfoldchanges"], everything.loc["1 vs 3", "logfoldchanges"][some["names"]])
    assert set(run_markers(adata, mask_var=[" gene1", "GENE2", ""])["names"]) == {"Gene1", "Gene2"}


def test_getter_filters(adata):
    everything = run_markers(adata, contrast="pairs")
    adata.var["symbol"] = adata.var_names.str.upper()
    kept = sam.get.markers(adata[:, ::-1], 3, pval_cutoff=0.01, log2fc_min=1, gene_symbols="symbol")
    expected = everything[everything["group"].str.contains("3")].query("pvals_adj < 0.01 and logfoldchanges > 1")
    assert len(kept) and list(kept["names"]) == list(expected["names"])
    assert list(kept["symbol"]) == list(kept["names"].str.upper())
    with pytest.raises(ValueError, match="nothing"):
        sam.get.markers(adata, "nothing")
    with pytest.raises(ValueError, match=r"sam\.tl\.markers"):
        sam.get.markers(adata, key="other")


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("contrast", CONTRASTS)
@pytest.mark.parametrize("options", [{}, {"method": "plain"}, {"method": "voom"}, {"weights_layer": "weights"}])
def test_degenerate_data_gives_no_nan(contrast, options):
    counts = np.random.default_rng(0).poisson(3, (12, 8)).astype(float)
    counts[0], counts[3], counts[:, 0], counts[1:, 1] = 0, counts[4], 0, 2
    labels = pd.Categorical([*"aaaaabbbbbc", None], categories=list("zcba"))
    adata = ad.AnnData(counts, obs={"type": labels}, var=pd.DataFrame(index=list("ghijklmm")))
    adata.layers["weights"] = np.full(adata.shape, 2.0)
    adata.layers["weights"][:5, 2] = adata.layers["weights"][:, 3] = 0
    result = run_markers(adata, contrast=contrast, **options)
    assert np.isfinite(result.select_dtypes("number")).all(axis=None)
    assert (result.query("names == 'g'")["pvals"] == 1).all()
    if "weights_layer" in options:
        assert (result.query("names == 'j'")["pvals"] == 1).all()


def test_unexpressed_genes_change_nothing(adata):
    padded = ad.AnnData(np.hstack([adata.X.toarray(), np.zeros((adata.n_obs, 500))]), obs=adata.obs)
    padded.var_names = [*adata.var_names, *padded.var_names[adata.n_vars :]]
    result = run_markers(padded)
    assert_close(result[result["names"].isin(adata.var_names)], run_markers(adata))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "absent"}, "missing"),
        ({"groupby": "same"}, "one group"),
        ({"groupby": "score"}, "no replicates"),
        ({"contrast": "all"}, "contrast must"),
        ({"method": "wilcoxon"}, "method must"),
        ({"groups": ["9"]}, "not a label"),
        ({"groups": "0", "contrast": "pairs"}, "nothing to compare"),
        ({"reference": "0", "contrast": "F"}, "reference needs"),
        ({"covariates": "type"}, "confounded"),
        ({"sample_key": "type"}, "no replicates"),
        ({"sample_key": "donor", "weights_layer": "weights"}, "only one"),
        ({"weights_layer": "absent"}, "zinbwave"),
        ({"weights_layer": "negative"}, "negative"),
        ({"weights_layer": "weights", "weight_type": "probability"}, "precision"),
        ({"method": "voom", "layer": "log"}, "needs counts"),
        ({"use_raw": True}, "raw"),
    ],
)
def test_bad_input_changes_nothing(adata, options, message):
    adata.obs["same"] = "x"
    adata.layers["negative"], adata.layers["log"] = (
        -adata.layers["weights"],
        np.log1p(100 * adata.X.toarray() / adata.X.toarray().sum(axis=1, keepdims=True)),
    )
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        run_markers(adata, **options)
    assert_same(adata, before)


def test_too_many_pairs_raise():
    adata = ad.AnnData(np.ones((20_000, 5)), obs={"type": np.arange(20_000) // 2})
    with pytest.raises(ValueError, match="GB"):
        run_markers(adata, contrast="pairs")
