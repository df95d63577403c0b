"""Time `tl.hdbknn` on a simulated embedding, beside the hdbscan package alone, and score it on labelled files."""

import argparse
import time

import anndata as ad
import numpy as np
from sklearn.metrics import adjusted_rand_score

import scanpy_sam as sam


def simulate_embedding(n_cells):
    """24 types of uneven size in 50 dimensions, and one of 100 cells."""
    rng = np.random.default_rng(0)
    types = rng.choice(24, n_cells, p=rng.dirichlet(np.full(24, 1.5)))
    types[:100] = 24
    points = rng.normal(size=(25, 50))[types] + rng.normal(size=(n_cells, 50))
    return ad.AnnData(np.zeros((n_cells, 1)), obsm={"X_pca": points}), types


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="h5ad files with obs['label']")
    parser.add_argument("--cells", type=int, nargs="*", default=[10_000, 20_000, 100_000])
    parser.add_argument("--peer-up-to", type=int, default=20_000)
    args = parser.parse_args()
    for n_cells in args.cells:
        adata, types = simulate_embedding(n_cells)
        start = time.perf_counter()
        sam.tl.hdbknn(adata)
        seconds, clusters = time.perf_counter() - start, adata.obs["hdbknn"]
        rare = (clusters == clusters.iloc[0]).sum()
        print(
            f"{n_cells:,} cells: {seconds:.1f} s, ARI {adjusted_rand_score(types, clusters):.3f}, rare cluster {rare}"
        )
        if n_cells <= args.peer_up_to:
            from hdbscan import HDBSCAN

            start = time.perf_counter()
            clusters = HDBSCAN(10).fit_predict(adata.obsm["X_pca"])
            print(
                f"  hdbscan alone: {time.perf_counter() - start:.1f} s, ARI {adjusted_rand_score(types, clusters):.3f}"
            )
    for path in args.files:
        adata = ad.read_h5ad(path)
        sam.tl.sam(adata)
        sam.tl.hdbknn(adata)
        sam.tl.hdbknn(adata, smooth=False, emphasis=0, key_added="plain")
        default, plain = (sam.metrics.ari_by_label(adata, "label", key)["ari"].sum() for key in ("hdbknn", "plain"))
        print(f"{path}: ARI {default:.2f}; without smoothing and emphasis {plain:.2f}")


if __name__ == "__main__":
    main()
