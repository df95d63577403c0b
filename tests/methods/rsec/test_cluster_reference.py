"""The deterministic steps against clusterExperiment and cluster::pam, and the whole against the truth."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import load_shared_data, read_reference
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score as ari

import scanpy_sam as sam
from scanpy_sam._methods.rsec.solver.space import Space, cluster_samples
from scanpy_sam._methods.rsec.solver.tight import compute_coclustering, cut_tight_clusters
from scanpy_sam._numerics.pam import fit_pam
from scanpy_sam._numerics.silhouette import compute_silhouette


def read_table(name):
    return read_reference(f"clustering/{name}", index_col=0)


def assert_same_partition(actual, expected):
    actual = (
        actual.cat.codes.to_numpy()
        if isinstance(actual, pd.Series) and actual.dtype == "category"
        else np.asarray(actual)
    )
    np.testing.assert_array_equal(actual < 0, np.asarray(expected) < 0)
    np.testing.assert_array_equal(pd.factorize(actual)[0], pd.factorize(np.asarray(expected))[0])


@pytest.fixture
def adata():
    adata = ad.AnnData(
        read_table("counts.csv.gz").astype(float), obs=read_table("truth.csv").join(read_table("oversplit.csv"))
    )
    adata.layers["log2"] = np.log2(adata.X + 1)
    adata.obsm["X_pca"] = read_table("pca.csv.gz").to_numpy()
    return adata


@pytest.mark.parametrize(
    ("k", "medoids", "cost", "width"),
    [
        (2, [54, 102], 0.121856893, 0.352019124),
        (4, [8, 61, 49, 102], 0.0758308594, 0.490392726),
        (6, [40, 26, 57, 68, 98, 87], 0.0601506549, 0.442111729),
    ],
)
def test_pam_and_silhouettes(k, medoids, cost, width):
    block = read_reference("scone/pam_block.csv.gz", index_col=0)
    distances = cdist(block.iloc[:, :3], block.iloc[:, :3])
    result = fit_pam(distances, k)
    assert (result.medoids + 1).tolist() == medoids
    np.testing.assert_array_equal(result.labels + 1, block[f"k{k}"])
    assert (result.cost, compute_silhouette(distances, result.labels).mean()) == pytest.approx((cost, width))


def test_subsamples_and_their_coclustering(adata):
    space, samples = Space(adata.obsm["X_pca"][:, :10]), read_reference("clustering/subsample_indices.csv.gz") - 1
    labels = cluster_samples(space, "pam", samples.to_numpy().T, 7, None)
    for actual, expected in zip(labels.T, read_table("subsample_labels.csv.gz").to_numpy().T, strict=True):
        assert_same_partition(actual, expected)
    np.testing.assert_allclose(compute_coclustering(labels), read_table("coclustering.csv.gz"), atol=1e-7)


@pytest.mark.parametrize("ties", [True, False])
def test_cuts(ties):
    similarities = read_table("coclustering.csv.gz") if ties else 1 - read_table("dissimilarity_notie.csv.gz")
    for name, expected in read_table("cuts.csv.gz" if ties else "cuts_notie.csv").items():
        cut, alpha, size = name.removeprefix("hier_").split("_")
        assert_same_partition(
            cut_tight_clusters(similarities.to_numpy(), float(alpha[5:]), cut, int(size[3:])), expected
        )


def test_sequential_search(adata):
    sam.tl.rsec_cluster_many(adata, n_pcs=10, k=[4, 6, 9], method="pam", resampling=None, sequential=True, min_size=1)
    for k in (4, 6, 9):
        assert_same_partition(adata.obsm["rsec_clusterings"][f"k={k}"], read_table("sequential.csv")[f"k0_{k}"])


@pytest.mark.parametrize("name", ["p0.5", "p0.7", "p0.9", "p1", "p0.7_maximum", "p0.7_tight"])
def test_consensus(name):
    adata = ad.AnnData(obs=read_table("consensus_input.csv.gz"))
    proportion, _, cut = name[1:].partition("_")
    sam.tl.rsec_consensus(adata, list(adata.obs), proportion=float(proportion), cut=cut or "average", assign=False)
    assert_same_partition(adata.obs["rsec"], read_table("consensus.csv.gz")[name])


@pytest.mark.parametrize(("name", "n_genes"), [("dendrogram.csv", None), ("dendrogram_mad100.csv", 100)])
def test_dendrogram(adata, name, n_genes):
    adata.uns["log1p"] = {"base": 2}
    sam.tl.rsec_merge(adata, "cluster", tree="genes", n_genes=n_genes, layer="log2", units="log")
    actual, expected = adata.uns["rsec"]["merge"]["nodes"], read_table(name).sort_values("height", ascending=False)
    assert actual[["left", "right"]].to_numpy().tolist() == expected[["left", "right"]].to_numpy().tolist()
    np.testing.assert_allclose(actual["height"], expected["height"], rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "options"),
    [("limma", {"test": "plain", "layer": "log2", "units": "log"}), ("limma-voom", {"test": "voom"})],
)
def test_merging(adata, name, options):
    adata.uns["log1p"] = {"base": 2}
    expected = read_table(f"merge_nodes_{name}.csv").iloc[np.argsort(-read_table("dendrogram.csv")["height"])]
    variants = {
        "Storey": {"estimator": "storey"},
        "PC": {"estimator": "pounds_cheng"},
        "adjP_1.0": {"min_logfc": 1},
        "adjP": {},
    }
    for column, variant in variants.items():
        sam.tl.rsec_merge(adata, "cluster", tree="genes", **options, **variant)
        np.testing.assert_allclose(adata.uns["rsec"]["merge"]["nodes"]["share"], expected[column], atol=1e-7)
    for cutoff in (0.2, 0.05):
        sam.tl.rsec_merge(adata, cutoff=cutoff, assign=False)
        assert_same_partition(adata.obs["rsec"], read_table("merged.csv")[f"{name}_cutoff{cutoff}"])


def test_default_merging_finds_the_same_groups(adata):
    sam.tl.rsec_merge(adata, "cluster", assign=False)
    assert_same_partition(adata.obs["rsec"], read_table("merged.csv")["limma_cutoff0.05"])


SMALL_TYPE = pytest.mark.xfail(
    strict=True, reason="SAM's 20 neighbours exceed a type of 15 cells, which merges with another: ARI 0.943"
)


@pytest.mark.parametrize("embedding", ["R", "pca", pytest.param("sam", marks=SMALL_TYPE)])
def test_defaults_recover_the_truth_on_any_seed(adata, embedding):
    if embedding == "pca":
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
        sc.pp.pca(adata)
    if embedding == "sam":
        sam.tl.sam(adata)
    truth = adata.obs["truth"].to_numpy()
    runs = [sam.tl.rsec(adata, rng=seed, copy=True).obs["rsec"].cat.codes.to_numpy() for seed in (1, 2)]
    assert ari(*runs) > 0.95
    for labels in runs:
        assert ari(truth[truth > 0], labels[truth > 0]) > 0.95


def test_brain_types_are_not_shattered_on_sam():
    adata = load_shared_data("darmanis")
    sam.tl.sam(adata)
    sam.tl.rsec(adata)
    assert ari(adata.obs["label"], adata.obs["rsec"].cat.codes) > 0.55


def test_olfactory_clusters_agree_with_the_published_ones_better_than_r():
    adata = load_shared_data("fletcher_747_zinbwave")
    expected = adata.obs["rsec_consensus"].copy()
    sam.tl.rsec(adata, "X_zinbwave")
    assert adata.obs["rsec_consensus"].equals(expected)
    labelled = adata.obs[adata.obs["label"].notna()]
    assert ari(labelled["label"], labelled["rsec"].cat.codes) > ari(labelled["label"], labelled["rsec_consensus"])


def test_resampling_leaves_the_planted_outliers_uncertain(adata):
    sam.tl.rsec(adata, method="kmeans", n_subsamples=30)
    is_outlier = adata.obs["truth"] < 0
    assert adata.obs["rsec_uncertain"][is_outlier].mean() >= 0.5
    assert ari(adata.obs["truth"][~is_outlier], adata.obs["rsec"][~is_outlier]) > 0.95
