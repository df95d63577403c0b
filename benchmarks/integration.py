"""Score batch integration and projection on labelled files, or time integration beside Scanpy's PCA and harmonypy."""

import argparse
import logging
import time
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse as sp
from sklearn.neighbors import NearestNeighbors

import scanpy_sam as sam

N_NEIGHBORS, MAX_CELLS, MIN_LABEL_SIZE = 15, 6000, 10


def run_sam(adata, seed=0):
    sam.tl.sam(adata, batch_key="batch", rng=seed)
    return adata.obsm["X_sam"], "cosine"


def run_uncorrected(adata, seed=0):
    sam.tl.sam(adata, rng=seed)
    return adata.obsm["X_sam"], "cosine"


def run_harmony(adata, seed=0):
    import harmonypy

    if adata.uns.get("units") != "log":
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, batch_key="batch")
    sc.pp.pca(adata, n_comps=min(50, adata.n_obs - 2), random_state=seed)
    points = adata.obsm["X_pca"].astype(float)
    if adata.obs["batch"].nunique() > 1:
        points = np.asarray(harmonypy.run_harmony(points, adata.obs, "batch", random_state=seed, verbose=False).Z_corr)
    return (points if len(points) == adata.n_obs else points.T), "euclidean"


METHODS = {"sam": run_sam, "uncorrected": run_uncorrected, "harmony": run_harmony}


def find_neighbors(adata, method, seed=0):
    adata = adata.copy()
    adata.obs["batch"] = adata.obs["batch"].astype(str).astype("category")
    points, metric = METHODS[method](adata, seed)
    return NearestNeighbors(n_neighbors=N_NEIGHBORS, metric=metric).fit(points).kneighbors(return_distance=False)


def compute_purity(labels, indices):
    """Return the mean over labels of the fraction of neighbours with the same label."""
    groups = pd.Series((labels[indices] == labels[:, None]).mean(axis=1)).groupby(labels)
    return groups.mean()[groups.size() >= MIN_LABEL_SIZE].mean()


def compute_mixing(labels, batches, indices):
    """Return the mean over labels of the fraction of same-label neighbours from other batches, over its expectation."""
    ratios = []
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        expected = 1 - np.square(np.bincount(batches[rows]) / len(rows)).sum()
        is_other_batch = batches[indices[rows]] != batches[rows, None]
        if len(rows) >= 30 and expected > 0.1:
            ratios.append(min(is_other_batch[labels[indices[rows]] == label].mean() / expected, 1))
    return np.mean(ratios)


def score_integration(adata, method):
    labels, batches = (pd.factorize(adata.obs[key])[0] for key in ("label", "batch"))
    table, indices = pd.crosstab(labels, batches), find_neighbors(adata, method)
    scores = {"purity": compute_purity(labels, indices), "mixing": compute_mixing(labels, batches, indices)}
    is_present, purities = table >= MIN_LABEL_SIZE, []
    for label in table[is_present.sum(axis=1) > 1].sum(axis=1).nlargest(3).index:
        rows = (labels != label) | (batches == table.loc[label][is_present.loc[label]].idxmin())
        is_label = labels[rows] == label
        purities.append(is_label[find_neighbors(adata[rows], method)[is_label]].mean())
    scores["unshared_purity"] = np.mean(purities)
    first, second = table.sum().nlargest(2).index
    rows = batches == np.where(np.isin(labels, table.sum(axis=1).sort_values().index[::2]), first, second)
    scores["disjoint_purity"] = compute_purity(labels[rows], find_neighbors(adata[rows], method))
    single = adata[batches == first].copy()
    baseline, rerun = (find_neighbors(single, method, seed) for seed in (0, 1))
    single.obs["batch"] = np.random.default_rng(0).integers(3, size=single.n_obs)
    overlaps = [(baseline[:, :, None] == other[:, None]).sum() for other in (find_neighbors(single, method), rerun)]
    return scores | {"null_overlap": overlaps[0] / overlaps[1]}


def score_projection(adata):
    """Project a third of the cells onto the others, without each of the second to fourth largest labels in turn."""
    labels, is_query, rows = adata.obs["label"].astype(str), np.arange(adata.n_obs) % 3 == 0, []
    for label in labels.value_counts().index[1:4]:
        reference = sam.tl.sam(adata[~is_query & (labels != label)], copy=True)
        query = sam.tl.project(adata[is_query], reference, labels="label", copy=True)
        predicted, is_missing = query.obs["label_projected"].astype(str), labels[is_query] == label
        rows.append(
            {
                "accuracy": (predicted == labels[is_query])[~is_missing].mean(),
                "false_unknown": (predicted == "unknown")[~is_missing].mean(),
                "true_unknown": (predicted == "unknown")[is_missing].mean(),
            }
        )
    return pd.DataFrame(rows).mean().to_dict()


def simulate_batches(n_cells, n_batches, n_genes=4000, n_types=12):
    """Return counts in which batches differ in composition and scale every gene, partly by type."""
    rng = np.random.default_rng(0)
    markers = np.where(rng.random((n_types, n_genes)) < 0.03, 5, 1)
    type_rates, blocks, labels = rng.lognormal(-2, 1.3, n_genes) * markers, [], []
    for _ in range(n_batches):
        types = rng.choice(n_types, n_cells // n_batches, p=rng.dirichlet(np.full(n_types, 2)))
        rates = type_rates * rng.lognormal(0, 0.4, n_genes) * rng.lognormal(0, 0.2, type_rates.shape)
        blocks.append(sp.csr_matrix(rng.poisson(rates[types] * rng.lognormal(0, 0.3, (len(types), 1))), dtype="f4"))
        labels.append(types)
    adata = ad.AnnData(sp.vstack(blocks, format="csr"))
    adata.obs["label"] = np.concatenate(labels)
    adata.obs["batch"] = pd.Categorical(np.repeat(np.arange(n_batches), n_cells // n_batches).astype(str))
    return adata


def time_methods(adata, methods):
    """Return the seconds from counts to the embedding; SAM's include its neighbour graph."""
    seconds = {}
    for method in methods:
        METHODS[method](simulate_batches(600, 3))  # loads compiled kernels
        copy, start = adata.copy(), time.perf_counter()
        METHODS[method](copy)
        seconds[method] = time.perf_counter() - start
    return seconds


def read_labeled(path):
    adata = ad.read_h5ad(path)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(adata.obs["label"].notna()))[:MAX_CELLS]
    return adata[np.sort(rows)].copy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="h5ad files with obs['label'] and obs['batch']")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--projection", action="store_true", help="score tl.project; needs no obs['batch']")
    parser.add_argument("--time", nargs="+", default=[], metavar="CELLSxBATCHES", help="for example 20000x20")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = {size: time_methods(simulate_batches(*map(int, size.split("x"))), args.methods) for size in args.time}
    for path in args.files:
        adata = read_labeled(path)
        if args.projection:
            rows[path.stem] = score_projection(adata)
        else:
            rows |= {f"{method}, {path.stem}": score_integration(adata, method) for method in args.methods}
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
