"""Time and accuracy of RSEC: python benchmarks/rsec.py {olfactory,large,accuracy,many_types} [labelled .h5ad files].

`accuracy` runs SAM, RSEC and hdbknn at their defaults with two seeds, on files whose obs['label'] is the truth.
"""

import logging
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse as sp
from atlas import simulate_atlas
from measure import measured
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import adjusted_rand_score

import scanpy_sam as sam

MAX_CELLS = 6000


def compute_ari(first, second):
    """Unassigned cells count as one more cluster."""
    return adjusted_rand_score(pd.factorize(first)[0], pd.factorize(second)[0])


def time_call(title, function, adata, **options):
    seconds, extra = measured(lambda: function(adata, **options))
    print(f"{title}: {seconds:.1f} s, {extra:.2f} GB extra", flush=True)


def add_pca(adata):
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    if adata.n_vars > 2000:
        sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    sc.pp.pca(adata)
    return adata


def print_accuracy(adata, truth="label"):
    clusters, is_labelled = adata.obs["rsec"], adata.obs[truth].notna()
    print(
        f"  {clusters.nunique()} clusters, {clusters.isna().mean():.1%} unassigned, "
        f"ARI {compute_ari(adata.obs[truth][is_labelled], clusters[is_labelled]):.3f}",
        flush=True,
    )


def benchmark_olfactory():
    """The settings of the olfactory study, on a simulation of its size."""
    adata = add_pca(sam.datasets.batches(636, 9133, n_groups=7, n_batches=14, nested=True))
    grid = {"n_pcs": [25, 50], "k": range(5, 16), "method": "pam", "sequential": True, "alpha": 0.3}
    time_call(
        "22 sequential PAM clusterings", sam.tl.rsec, adata, **grid, similarity="pairs", cut="maximum", cutoff=0.05
    )
    time_call("Defaults", sam.tl.rsec, adata)


def benchmark_large():
    adata = sam.tl.sam(simulate_atlas(100_000, seed=7), copy=True)
    time_call("Defaults, 100,000 cells", sam.tl.rsec, adata)
    print_accuracy(adata)
    time_call("Another level", sam.tl.rsec_merge, adata, level="broad")


def benchmark_many_types():
    """300 types of 20 cells, each with 20 genes raised eightfold."""
    rng = np.random.default_rng(0)
    types, rates = np.arange(6000) % 300, np.tile(rng.lognormal(-0.5, 1, 3000), (300, 1))
    for row in rates:
        row[rng.choice(3000, 20, replace=False)] *= 8
    counts = rng.poisson(rates[types] * rng.lognormal(0, 0.3, (6000, 1)))
    adata = sam.tl.sam(ad.AnnData(sp.csr_matrix(counts, dtype=np.float32), obs={"label": types}), copy=True)
    sam.tl.rsec(adata)
    print_accuracy(adata)


def compute_matched_f1(labels, clusters):
    """The mean over labels of the F1 score of the cluster that is matched to each."""
    table = pd.crosstab(labels, clusters).to_numpy()
    scores = 2 * table / (table.sum(axis=1, keepdims=True) + table.sum(axis=0))
    return scores[linear_sum_assignment(-scores)].sum() / len(table)


def benchmark_accuracy(*files):
    rows = {}
    for file in files:
        adata = ad.read_h5ad(file)
        cells = np.random.default_rng(0).permutation(np.flatnonzero(adata.obs["label"].notna()))[:MAX_CELLS]
        adata = ad.AnnData(adata.X[np.sort(cells)], obs=adata.obs.iloc[np.sort(cells)].filter(["label", "batch"]))
        batch_key = "batch" if "batch" in adata.obs and adata.obs["batch"].nunique() > 1 else None
        runs = [sam.tl.sam(adata, batch_key=batch_key, rng=seed, copy=True) for seed in range(2)]
        for seed, result in enumerate(runs):
            sam.tl.rsec(result, rng=seed)
            sam.tl.hdbknn(result)
        for key in ("rsec", "hdbknn"):
            labels, clusterings = adata.obs["label"], [result.obs[key] for result in runs]
            rows[key, Path(file).stem] = {
                "ari": np.mean([compute_ari(labels, clusters) for clusters in clusterings]),
                "f1": np.mean([compute_matched_f1(labels, clusters) for clusters in clusterings]),
                "seed_ari": compute_ari(*clusterings),
            }
    table = pd.DataFrame(rows).T.sort_index()
    print(table.round(2).to_string(), table.groupby(level=0).mean().round(3).to_string(), sep="\n")


if __name__ == "__main__":
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    globals()[f"benchmark_{sys.argv[1]}"](*sys.argv[2:])
