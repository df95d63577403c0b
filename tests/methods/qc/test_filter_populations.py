"""Cells are compared with similar cells: planted damage fails, and unusual types stay."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import assert_same, load_shared_data, write_and_read

import scanpy_sam as sam
from scanpy_sam._methods.qc.mitochondria import find_mitochondrial_genes

N_GENES = 800
INTACT = {"common": 900, "low RNA": 80, "high mito": 100}
DAMAGED = {"nuclei": 150, "dying": 150, "empty": 600}


def simulate_tissue(sizes, seed=0, fold=6):
    """Three common types and two unusual ones, with 30 markers each. Nuclei and dying cells have 30 genes raised."""
    rng = np.random.default_rng(seed)
    baseline, gene_sets = rng.lognormal(0, 1, N_GENES), np.arange(N_GENES) // 30
    profiles = baseline * np.where(gene_sets == np.arange(5)[:, None], fold, 1)
    profiles /= profiles.sum(axis=1, keepdims=True)
    kinds = np.repeat(list(sizes), list(sizes.values()))
    means = profiles[np.select([kinds == "low RNA", kinds == "high mito"], [3, 4], rng.integers(3, size=len(kinds)))]
    means[kinds == "nuclei"] *= np.where(gene_sets == 10, 8, 1)
    means[kinds == "dying"] *= np.where(gene_sets == 11, 5, 1)
    means *= rng.gamma(8, 1 / 8, means.shape)
    means[kinds == "empty"] = np.array([0.4, 0.3, 0.2, 0.02, 0.08]) @ profiles
    depths = pd.Series(kinds).map({"low RNA": 600, "nuclei": 1500, "dying": 2500, "empty": 500}).fillna(4000)
    depths = depths.to_numpy() * rng.lognormal(0, 0.3, len(kinds))
    fractions = np.select(
        [kinds == "high mito", kinds == "nuclei", kinds == "dying"],
        [rng.beta(15, 45, len(kinds)), 0.002, rng.uniform(0.4, 0.8, len(kinds))],
        rng.beta(8, 170, len(kinds)),
    )
    means *= (depths / means.sum(axis=1))[:, None]
    counts = rng.poisson(np.c_[means, np.outer(depths * fractions / (1 - fractions), np.full(13, 1 / 13))])
    adata = ad.AnnData(sp.csr_matrix(counts, dtype=np.float32))
    adata.var_names = [*(f"gene{index}" for index in range(N_GENES)), *(f"MT-{index}" for index in range(13))]
    adata.obs["kind"] = pd.Categorical(kinds)
    return adata


def compute_kept_fractions(adata, **options):
    keep = sam.pp.filter_cells_qc(adata, inplace=False, **options)[0]
    return pd.Series(keep, adata.obs_names).groupby(adata.obs["kind"], observed=True).mean()


@pytest.mark.parametrize(
    ("damaged", "fold"), [([], 4), (["nuclei"], 4), (["dying"], 6), (["empty"], 6), (list(DAMAGED), 10)]
)
def test_damage_fails_and_unusual_types_stay(damaged, fold):
    kept = compute_kept_fractions(simulate_tissue(INTACT | {kind: DAMAGED[kind] for kind in damaged}, fold, fold))
    assert kept["common"] >= 0.99
    assert kept[["low RNA", "high mito"]].min() >= 0.95
    assert (kept[damaged] <= 0.05).all()


@pytest.mark.parametrize(("kind", "size"), [("empty", 3000), ("dying", 500)])
def test_a_majority_of_damaged_cells_is_no_reference(kind, size):
    kept = compute_kept_fractions(simulate_tissue({"common": 400, kind: size}))
    assert kept["common"] >= 0.98
    assert kept[kind] <= 0.03


def test_a_shallow_batch_keeps_its_cells_and_loses_its_empty_droplets():
    adata, rng = simulate_tissue({"common": 800, "empty": 300}), np.random.default_rng(0)
    adata.obs["batch"] = np.arange(adata.n_obs) % 2
    probabilities = np.repeat(np.where(adata.obs["batch"], 0.3, 1), np.diff(adata.X.indptr))
    adata.X.data[:] = rng.binomial(adata.X.data.astype(int), probabilities)
    kept = compute_kept_fractions(adata, batch_key="batch")
    assert kept["common"] >= 0.99
    assert kept["empty"] <= 0.03


@pytest.fixture(scope="module")
def tissue():
    return simulate_tissue({"common": 240, "high mito": 40, "dying": 20, "nuclei": 20})


@pytest.mark.parametrize(
    ("keys", "full_scale"),
    [
        (["nCount_RNA", "nFeature_RNA", "percent.mt"], 100),
        (["nUMI", "nGene", "percent.mito"], 1),
        (["sum", "detected", "subsets_Mito_percent"], 100),
    ],
)
def test_columns_of_seurat_and_scater_are_used_with_logarithms(tissue, keys, full_scale):
    adata, counts = tissue.copy(), tissue.X.toarray()
    expected = sam.pp.filter_cells_qc(adata, inplace=False)[0]
    totals = counts.sum(axis=1)
    adata.obs[keys] = np.c_[totals, (counts > 0).sum(axis=1), full_scale * counts[:, -13:].sum(axis=1) / totals]
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    assert not sam.pp.filter_cells_qc(adata, hard={"pct_counts_mt": 10}, inplace=False)[0][240:280].any()
    sam.pp.filter_cells_qc(adata)
    assert list(adata.obs_names) == list(tissue.obs_names[expected])
    metrics = adata.uns["qc_filter"]["metrics"]
    assert (list(metrics["measure"]), set(metrics["source"])) == (keys, {"obs"})


def test_a_mitochondrial_column_of_zeros_is_recomputed(tissue, caplog):
    adata = tissue.copy()
    adata.obs["pct_counts_mt"], adata.var["mt"] = 0.0, False
    assert compute_kept_fractions(adata)["dying"] == 0
    assert "pct_counts_mt (from 13 genes)" in caplog.text


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({}, ["MT-ND1", "mt-Co1", "Mt-nd4l", "mt:CoI"]),
        ({}, ["GRCh38_MT-ND1", "MT.CO1", "MTND2", "mm10___mt-Cytb"]),
        ({}, ["ND1", "COX1", "CYTB", "ATP6"]),
        ({}, ["ENSG00000198888", "ENSG00000198804.2", "ENSMUSG00000064341", "ATMG00020"]),
        ({}, ["nduo-1", "ctc-3", "MTCE.7", "Q0045"]),
        ({"gene_symbols": ["MT-ND1", "MT-ND2", "MT-CO1", "MT-CO2", "A", "B", "C", None, "E"]}, list("abcd")),
        ({"chromosome": ["MT", "chrM", "MT", "M", "1", "2", "X", "Y", "1"]}, list("abcd")),
        ({"mt": [True] * 4 + [False] * 5}, list("abcd")),
    ],
)
def test_mitochondrial_genes_are_found(columns, names):
    var = pd.DataFrame(columns, index=[*names, "MT1A", "MTOR", "MTND1P23", "MTX1", "DNMT-AS1"])
    assert list(find_mitochondrial_genes(var)) == [True] * 4 + [False] * 5


def test_a_second_call_appends_to_the_record(tissue, tmp_path):
    adata = tissue.copy()
    sam.pp.filter_cells_qc(adata)
    first = adata.uns["qc_filter"]
    adata = write_and_read(adata, tmp_path, "h5ad")
    sam.pp.filter_cells_qc(adata, hard={"total_counts": 3000})
    record = adata.uns["qc_filter"]
    assert set(record["dropped"].index) == set(tissue.obs_names) - set(adata.obs_names)
    for name in ("dropped", "limits", "metrics"):
        assert set(record[name]["run"]) == {1, 2}
        assert record[name].query("run == 1").to_numpy().tolist() == first[name].to_numpy().tolist()
    assert_same(write_and_read(adata, tmp_path, "zarr"), adata)


@pytest.mark.parametrize("name", ["baron_mouse", "pancreas_endocrinogenesis", "fletcher_1000", "mca_bladder"])
def test_published_cell_types_stay(name):
    adata = load_shared_data(name)
    adata.obs["kind"] = adata.obs["label"]
    assert compute_kept_fractions(adata).min() >= 0.9
