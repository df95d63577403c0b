"""RSEC as users call it."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import FORMATS, STORAGE, assert_same, convert_storage, simulate_cell_types, write_and_read
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

import scanpy_sam as sam
from scanpy_sam._numerics.svd import compute_pca

QUICK = {"n_subsamples": 20, "n_pcs": 10, "k": [3, 4, 6]}
PLOTS = (sam.pl.clusterings, sam.pl.coclustering, sam.pl.merge_tree, sam.pl.silhouettes)


def compute_ari(first, second):
    return adjusted_rand_score(pd.factorize(first)[0], pd.factorize(second)[0])


def add_pca(adata, n_comps=20):
    counts = adata.X.toarray()
    svd = compute_pca(np.log1p(counts / counts.mean(axis=1, keepdims=True)), n_comps)
    adata.obsm["X_pca"] = svd.u * svd.s
    return adata


@pytest.fixture
def adata():
    return add_pca(simulate_cell_types(150, 300, fold=6))


@pytest.fixture
def fitted(adata):
    sam.tl.rsec(adata, **QUICK)
    return adata


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def cluster_by_ward(points, k):
    return AgglomerativeClustering(k).fit_predict(points)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": ["pam", "kmeans"], "alpha": [0.1, 0.3]},
        {"method": cluster_by_ward},
        {"method": "pam", "metric": "correlation"},
        {"metric": "cosine", "resampling": "bootstrap"},
        {"method": "pam", "resampling": "bootstrap"},
        {"resampling": None, "min_silhouette": -0.2},
        {"sequential": True, "beta": [0.8, 0.9], "k": [3, 4]},
        {"similarity": "pairs", "cut": "tight", "alpha": 0.3, "k": [2, 3, 3, 4]},
        {"test": "voom", "tree": "genes", "cutoff": 0.05},
    ],
)
def test_every_route_finds_planted_types(adata, options):
    sam.tl.rsec(adata, **QUICK | options)
    assert compute_ari(adata.obs["rsec"], adata.obs["type"]) > 0.9
    assert adata.obs["rsec_confidence"].between(0, 1).all()
    assert list(adata.obsm["rsec_clusterings"]) == list(adata.uns["rsec"]["candidates"].index)


@pytest.mark.parametrize("max_cells", [60, 150])
def test_given_distances(adata, max_cells, tmp_path):
    points = adata.obsm.pop("X_pca")
    adata.obsp["manhattan"] = cdist(points, points, "cityblock")

    def cluster_by_average_linkage(distances, k):
        return AgglomerativeClustering(k, metric="precomputed", linkage="average").fit_predict(distances)

    options = {"method": ["pam", cluster_by_average_linkage], "k": [3, 4], "n_subsamples": 10, "max_cells": max_cells}
    sam.tl.rsec(adata, distances="manhattan", assign=True, **options)
    assert compute_ari(adata.obs["rsec"], adata.obs["type"]) > 0.95
    assert_same(write_and_read(adata, tmp_path, "h5ad").uns, adata.uns)


@pytest.mark.parametrize(("n_cells", "n_genes", "depth"), [(60, 500, 0.3), (300, 1000, 0.6), (600, 150, 0.4)])
def test_one_population_is_not_split(n_cells, n_genes, depth):
    rng = np.random.default_rng(n_cells)
    means = rng.lognormal(0, 1.3, n_genes) * rng.lognormal(0, depth, (n_cells, 1))
    adata = add_pca(ad.AnnData(sp.csr_matrix(rng.negative_binomial(4, 4 / (4 + means)))))
    sam.tl.rsec(adata)
    assert adata.obs["rsec"].nunique() <= 1


def test_many_types_with_few_markers_stay_apart():
    adata = add_pca(simulate_cell_types(800, 1200, n_types=40, n_markers=12, fold=12), 50)
    sam.tl.rsec(adata)
    assert compute_ari(adata.obs["rsec"], adata.obs["type"]) > 0.95


def test_landmarks_agree_with_the_exact_route_and_keep_a_rare_type():
    adata = simulate_cell_types(3000, 200, n_types=4, fold=8)
    adata = add_pca(adata[(adata.obs["type"] != "3") | (np.arange(3000) < 80)].copy())
    options = {"n_subsamples": 20, "n_pcs": 20, "k": [5, 8], "copy": True}
    exact, sketched = (sam.tl.rsec(adata, max_cells=limit, **options).obs["rsec"] for limit in (2500, 300))
    assert compute_ari(exact, sketched) > 0.95
    assert compute_ari(sketched, adata.obs["type"]) > 0.95
    assert compute_ari(sketched == "3", adata.obs["type"] == "3") > 0.9


@pytest.mark.parametrize("options", [{}, QUICK])
def test_steps_add_up_to_the_whole_on_any_number_of_threads(adata, options):
    whole = sam.tl.rsec(adata, **options, n_jobs=3, copy=True)
    assert "rsec" not in adata.uns
    sam.tl.rsec_cluster_many(adata, **options, n_jobs=1)
    sam.tl.rsec_consensus(adata)
    sam.tl.rsec_merge(adata)
    assert_same(adata, whole)


def test_another_cutoff_does_not_read_the_matrix(fitted):
    first, fitted.X = fitted.obs["rsec"].copy(), None
    sam.tl.rsec_merge(fitted, cutoff=1, key_added="coarse")
    assert fitted.obs["coarse"].nunique() == 1
    sam.tl.rsec_merge(fitted, cutoff=0)
    assert compute_ari(fitted.obs["rsec"], fitted.obs["rsec_unmerged"]) == 1
    sam.tl.rsec_merge(fitted)
    assert fitted.obs["rsec"].equals(first)


def test_merging_a_subset_fits_again_with_the_same_options(adata):
    sam.tl.rsec(adata, **QUICK, test="plain", mask_var=["gene0", " GENE21", *adata.var_names[30:]])
    subset = adata[adata.obs["type"] != "0", 10:].copy()
    sam.tl.rsec_merge(subset, cutoff=0.02)
    assert compute_ari(subset.obs["rsec"], subset.obs["type"]) > 0.95
    assert subset.uns["rsec"]["merge"]["options"]["test"] == "plain"


def test_a_redone_step_removes_what_depended_on_it(fitted):
    fitted.obs["rsec_mine"] = 1
    sam.tl.rsec_cluster_many(fitted, **QUICK)
    assert list(fitted.obs) == ["type", "rsec_mine"]
    assert set(fitted.uns["rsec"]) == {"params", "candidates"}
    assert "dendrogram_rsec" not in fitted.uns


def test_consensus_of_own_columns_keeps_the_candidates(fitted):
    fitted.obs["names"] = fitted.obs["type"].map({"0": "T/NK", "1": "$B$", "2": "_x"}).astype(object)
    fitted.obs["numbers"] = fitted.obs["type"].cat.codes.astype(float)
    fitted.obs.loc[fitted.obs_names[:4], ["names", "numbers"]] = [None, -1]
    sam.tl.rsec_consensus(fitted, ["names", "numbers", "k=3"], assign=False)
    assert fitted.obs["rsec"].isna().tolist() == [True] * 4 + [False] * 146
    assert not fitted.obs["rsec_confidence"].iloc[:4].any()
    sam.tl.rsec_merge(fitted, assign=True)
    assert compute_ari(fitted.obs["rsec"], fitted.obs["type"]) == 1
    sam.tl.rsec_consensus(fitted)
    assert list(fitted.obsm["rsec_clusterings"]) == ["k=3", "k=4", "k=6"]


def test_consensus_of_a_table_with_assignment(adata):
    codes = adata.obs["type"].cat.codes.to_numpy()
    adata.obsm["labels"] = np.column_stack([codes, codes * 7, 2 - codes])
    adata.obsm["labels"][:3] = -1
    sam.tl.rsec_consensus(adata, "labels", assign=True)
    assert adata.obs["rsec_unmerged"].isna().sum() == 3
    assert compute_ari(adata.obs["rsec"], codes) == 1


def test_surplus_clusters_are_dropped_unless_they_keep_to_themselves():
    sizes = [40, 30, 8, 6]
    adata = ad.AnnData(obs={"a": np.repeat([0, 1, 2, 3], sizes), "b": np.repeat([0, 1, 0, 3], sizes)})
    sam.tl.rsec_consensus(adata, ["a", "b"], max_clusters=2, assign=False)
    np.testing.assert_array_equal(adata.obs["rsec"].cat.codes, np.repeat([0, 1, -1, 2], sizes))


def test_coclustering_table(fitted):
    votes, cells = fitted.obsm["rsec_clusterings"], ["cell7", "cell2", "cell9"]
    table = sam.get.coclustering(fitted)
    for other in fitted.obs_names[1:20]:
        pair = votes.loc[["cell0", other]]
        both = (pair >= 0).all()
        assert table.loc["cell0", other] == pytest.approx((pair.nunique() == 1)[both].sum() / max(both.sum(), 1))
    pd.testing.assert_frame_equal(sam.get.coclustering(fitted, cells), table.loc[cells, cells])


def test_coclustering_of_too_many_cells_is_refused():
    adata = ad.AnnData(obs=pd.DataFrame({"a": np.arange(1_000_000) % 3}).rename(index=str))
    sam.tl.rsec_consensus(adata, "a")
    with pytest.raises(ValueError, match="cells="):
        sam.get.coclustering(adata)


@pytest.mark.parametrize("kind", [*STORAGE, "backed", "dask"])
def test_storage_does_not_matter(adata, kind, tmp_path):
    adata.obs["halves"] = 2 * adata.obs["type"].cat.codes + np.arange(150) % 2
    other = convert_storage(adata, kind if kind in STORAGE else "csr")
    if kind == "backed":
        other.write_h5ad(tmp_path / "backed.h5ad")
        other = ad.read_h5ad(tmp_path / "backed.h5ad", backed="r")
    if kind == "dask":
        other.X = pytest.importorskip("dask.array").from_array(adata.X.toarray(), chunks=(40, -1))
    for data in (adata, other):
        sam.tl.rsec_merge(data, "halves", tree="genes")
    assert_same(other.uns["rsec"], adata.uns["rsec"], rtol=1e-6)
    assert compute_ari(other.obs["rsec"], adata.obs["type"]) == 1


def test_tree_on_genes_samples_a_large_matrix(adata, monkeypatch):
    monkeypatch.setattr("scanpy_sam._methods.rsec.solver.nodes._MAX_DENSE_ENTRIES", 8000)
    monkeypatch.setattr("scanpy_sam._methods.rsec.solver.nodes._N_CANDIDATE_GENES", 100)
    adata.obs["halves"] = 2 * adata.obs["type"].cat.codes + np.arange(150) % 2
    sam.tl.rsec_merge(adata, "halves", tree="genes", n_genes=80)
    assert compute_ari(adata.obs["rsec"], adata.obs["type"]) == 1


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("options", [{}, {"k": 1}, {"min_size": 200}], ids=["three", "one", "none"])
def test_results_survive_saving_and_subsetting(adata, options, file_format, tmp_path):
    sam.tl.rsec(adata, **QUICK | options, covariates=[])
    loaded = write_and_read(adata, tmp_path, file_format)
    assert_same(loaded, adata)
    for plot in PLOTS:
        assert plot(loaded[::2, :50], show=False).has_data()
    sam.tl.rsec_merge(loaded, assign=True)
    assert loaded.obs["rsec"].notna().all()
    assert loaded.obs["rsec"].nunique() == (1 if options else 3)


def test_scanpy_and_markers_carry_on(adata):
    sc.pp.log1p(adata)
    sam.tl.rsec(adata, **QUICK, assign=True, key_added="stable")
    assert not [key for key in (*adata.obs, *adata.obsm, *adata.uns) if "rsec" in key]
    tree = adata.uns["dendrogram_stable"]["linkage"].copy()
    sam.tl.markers(adata, "stable", contrast="dendrogram")
    sc.pl.dotplot(adata, adata.var_names[:3], "stable", dendrogram=True, show=False)
    np.testing.assert_array_equal(adata.uns["dendrogram_stable"]["linkage"], tree)
    assert sam.get.markers(adata)["group"].nunique() == 2


@pytest.mark.parametrize("case", ["twelve", "two", "identical", "repeated_names", "empty_cell"])
@pytest.mark.parametrize(
    "options", [{}, {"n_subsamples": 10}, {"n_subsamples": 10, "method": "pam", "sequential": True, "metric": "cosine"}]
)
@pytest.mark.filterwarnings("ignore:.*not unique")
def test_awkward_data(adata, case, options):
    rows = {"twelve": np.arange(12), "two": np.arange(2), "identical": np.zeros(40, int)}.get(case, np.arange(60) % 40)
    adata = adata[rows].copy()
    if case == "empty_cell":
        adata.X = sp.diags(np.r_[0.0, np.ones(59)]) @ adata.X
        adata.obsm["X_pca"][0] = 0
    sam.tl.rsec(adata, **options)
    assert adata.obs[["rsec", "rsec_confidence"]].notna().all(axis=None)
    assert 1 <= adata.obs["rsec"].nunique() <= (1 if case in {"two", "identical"} else 4)


def test_a_cluster_of_one_cell_can_be_merged(adata):
    adata.obs["own"] = ["alone", *adata.obs["type"].iloc[1:]]
    sam.tl.rsec_merge(adata, "own")
    assert compute_ari(adata.obs["rsec"], adata.obs["type"]) == 1


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (sam.tl.rsec, {"use_rep": "X_nothing"}, "X_nothing"),
        (sam.tl.rsec, {"n_pcs": [5, 500]}, "Lower n_pcs"),
        (sam.tl.rsec, {"k": 151}, "Lower k"),
        (sam.tl.rsec, {"k": []}, "k is empty"),
        (sam.tl.rsec, {"alpha": 2}, "alpha"),
        (sam.tl.rsec, {"method": "leiden"}, "method"),
        (sam.tl.rsec, {"method": lambda x, k: [0]}, "one label for each"),
        (sam.tl.rsec, {"metric": "correlation", "n_pcs": 2}, "3 dimensions"),
        (sam.tl.rsec, {"distances": np.ones((150, 150))}, "diagonal"),
        (sam.tl.rsec, {"distances": sp.eye(150, format="csr")}, "neighbour graph"),
        (sam.tl.rsec, {"distances": np.zeros((150, 150)), "method": "kmeans"}, "method='pam'"),
        (sam.tl.rsec, {"cutoff": 5}, "cutoff"),
        (sam.tl.rsec, {"level": "fine"}, "subtypes"),
        (sam.tl.rsec, {"level": 0}, "level"),
        (sam.tl.rsec, {"level": "broad", "cutoff": 0.1}, "Leave one out"),
        (sam.tl.rsec, {"resolution": 1, "k": 3}, "cannot be combined"),
        (sam.tl.rsec, {"method": ["louvain", "pam"]}, "cannot be combined"),
        (sam.tl.rsec, {"resolution": -1}, "resolution"),
        (sam.tl.rsec, {"batch_key": "nothing"}, "nothing"),
        (sam.tl.rsec, {"layer": "nothing"}, "nothing"),
        (sam.tl.rsec_consensus, {}, "rsec_cluster_many"),
        (sam.tl.rsec_consensus, {"clusterings": ["type", "nothing"]}, "nothing"),
        (sam.tl.rsec_consensus, {"clusterings": "X_pca"}, "not labels"),
        (sam.tl.rsec_merge, {}, "rsec_consensus"),
        (sam.get.coclustering, {}, "rsec_cluster_many"),
        (sam.pl.merge_tree, {}, "rsec_merge"),
    ],
)
def test_bad_input_changes_nothing(adata, call, options, message):
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        call(adata, **options)
    assert_same(adata, before)


def test_colours_follow_clusters_whatever_their_names(adata):
    adata.obs["renamed"] = adata.obs["type"].map({"0": "z", "1": "y", "2": "x"}).astype(str)
    adata.obs["split"] = adata.obs["renamed"].where(np.arange(150) % 5 > 0, "w" + adata.obs["renamed"])
    image = sam.pl.clusterings(adata, ["type", "renamed", "split"], show=False).images[0].get_array()
    np.testing.assert_array_equal(image[0], image[1])
    assert (image[0] == image[2]).all(axis=1).mean() == pytest.approx(0.8)
    assert len(np.unique(image[2], axis=0)) == 6


def test_plots_show_75_clusters_with_any_names():
    adata = add_pca(simulate_cell_types(450, 200))
    adata.obs["many"] = [rf"$\x{i % 75}$/" for i in range(450)]
    sam.tl.rsec_consensus(adata, ["many", "type"], min_size=1)
    sam.tl.rsec_merge(adata, "many", cutoff=0)
    axes = [plot(adata, show=False) for plot in PLOTS]
    for ax in [*axes, sam.pl.silhouettes(adata, "many", show=False)]:
        ax.figure.draw_without_rendering()
    assert len(np.unique(axes[0].images[0].get_array()[0], axis=0)) == 75
    assert (len(axes[2].get_yticklabels()), len(axes[2].texts), len(axes[3].get_yticklabels())) == (75, 74, 75)


def simulate_depths(types, depths, fold, seed):
    rng = np.random.default_rng(seed)
    mean = rng.lognormal(-0.5, 1.2, 800) * np.where(np.arange(800) // 20 == types[:, None], fold, 1)
    mean *= (rng.lognormal(0, 0.15, len(types)) * depths)[:, None]
    adata = ad.AnnData(sp.csr_matrix(rng.poisson(mean * rng.gamma(4, 0.25, mean.shape)), dtype=np.float32))
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 20)
    return adata


@pytest.mark.parametrize("n_types", [1, 2])
@pytest.mark.parametrize("options", [{}, QUICK])
def test_clusters_that_differ_only_in_depth_merge(n_types, options):
    types = np.arange(400) % n_types
    adata = simulate_depths(types, np.repeat([0.7, 4], 200), 8, seed=0)
    sam.tl.rsec(adata, **options)
    assert adata.obs["rsec"].nunique() == n_types
    assert compute_ari(types, adata.obs["rsec"]) > 0.95


def test_a_small_type_with_many_markers_stays_apart():
    types = np.repeat([0, 1, 2], [200, 100, 8])
    adata = simulate_depths(types, 1, 7, seed=2)
    adata.obs["type"] = types
    sam.tl.rsec_merge(adata, "type")
    assert adata.obs["rsec"].nunique() == 3


def test_a_large_merge_tree_labels_merged_branches_once():
    adata = add_pca(simulate_cell_types(450, 200, fold=6))
    adata.obs["many"] = [f"{name}_{i // 3 % 30}" for i, name in enumerate(adata.obs["type"])]
    sam.tl.rsec_merge(adata, "many", cutoff=0.05)
    sizes = adata.obs.groupby("rsec", observed=True)["many"].nunique()
    ax = sam.pl.merge_tree(adata, show=False)
    assert sorted(label.get_text() for label in ax.get_yticklabels()) == sorted(
        f"{n} clusters → {i}" for i, n in sizes.items()
    )
    assert len(ax.texts) == 5


def test_plots_of_candidates_alone(adata):
    sam.tl.rsec_cluster_many(adata, n_pcs=[5, 10], k=[4, 2, 3], resampling=None)
    lines = sam.pl.silhouettes(adata, show=False).lines
    assert [line.get_xdata()[line.get_ydata().argmax()] for line in lines] == [3, 3]
    assert sam.pl.clusterings(adata, show=False).images[0].get_array().shape == (6, 150, 3)
    assert sam.pl.coclustering(adata, max_cells=50, show=False).images[0].get_array().shape == (50, 50)
    assert len(sam.pl.silhouettes(adata, "n_pcs=5,k=3", show=False).collections) == 3


def test_merging_never_overwrites_the_only_copy_of_its_input(adata):
    adata.obs["halves"] = [f"{name}{i % 2}" for i, name in enumerate(adata.obs["type"])]
    with pytest.raises(ValueError, match="would overwrite"):
        sam.tl.rsec_merge(adata, "halves", key_added="halves")
    sam.tl.rsec_consensus(adata, ["halves"])
    sam.tl.rsec_merge(adata, "rsec")
    assert compute_ari(adata.obs["rsec"], adata.obs["type"]) == 1
    with pytest.raises(ValueError, match="would overwrite"):
        sam.tl.rsec_merge(adata, "rsec", cutoff=1)
    sam.tl.rsec_merge(adata, cutoff=0)
    assert compute_ari(adata.obs["rsec"], adata.obs["halves"]) == 1


def test_a_rare_type_that_is_noisier_than_the_rest_is_kept():
    rng = np.random.default_rng(0)
    kinds = np.repeat(np.arange(3), [200, 200, 7])
    points = rng.normal(size=(len(kinds), 30)) / 2 + np.array([[5], [5], [15]])[kinds] * np.eye(30)[kinds]
    points[kinds == 2, 10:17] += 20 * np.eye(7)  # each is nearer to the common types than to its own
    adata = ad.AnnData(
        np.abs(points @ rng.normal(size=(30, 100))) / 10,
        uns={"log1p": {"base": None}},
        obs={"kind": kinds},
        obsm={"X_pca": points},
    )
    sam.tl.rsec_consensus(adata, "kind")
    sam.tl.rsec_merge(adata)
    assert compute_ari(adata.obs["rsec"], kinds) == 1
    assert adata.obs["rsec"].notna().all()
