"""Time Scanpy's UMAP routes on SAM's graph, and score their layouts. Needs Scanpy 1.13 and umap-learn 0.6.

    python benchmarks/umap_routes.py labelled.h5ad

The file has counts or a SAM graph, and cell types in `obs['label']`.
"""

import sys
import time

import anndata as ad
import numpy as np
import scanpy as sc
from scipy.spatial import KDTree

import scanpy_sam as sam

ROUTES = [{"compatibility_layout": False}, {"compatibility_layout": False, "rng": None}, {"rng": None}, {}]


def score_layout(adata):
    """Return the label purity of 15 layout neighbours, and the fraction of graph edges among the nearest 100."""
    layout, labels = adata.obsm["X_umap"], adata.obs["label"].astype("category").cat.codes.to_numpy()
    nearest = KDTree(layout).query(layout, 101)[1][:, 1:]
    graph_neighbors = adata.obsp["distances"].indices.reshape(adata.n_obs, -1)
    recall = (graph_neighbors[:, :, None] == nearest[:, None]).any(axis=2).mean()
    return np.mean(labels[nearest[:, :15]] == labels[:, None]), recall


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    adata = ad.read_h5ad(sys.argv[1])
    if "X_sam" not in adata.obsm:
        sam.tl.sam(adata)
    for options in ROUTES:
        start = time.perf_counter()
        sc.tl.umap(adata, maxiter=11, **options)  # compiles the kernels
        middle = time.perf_counter()
        sc.tl.umap(adata, **options)
        seconds = time.perf_counter() - middle
        purity, recall = score_layout(adata)
        print(f"{options}: {seconds:.1f} s (warm-up {middle - start:.1f} s), {purity=:.3f}, {recall=:.3f}", flush=True)
