"""Time tl.zinbwave on the matrix that R's zinbwave was timed on, and as the cells grow.

python benchmarks/zinbwave.py r | cells | genes | olfactory

The first needs Rscript to simulate the matrix, and runs R's zinbwave too if it is installed. The last two need
the data in ../shared/data.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from anndata import AnnData, read_h5ad
from measure import measured

import scanpy_sam as sam

SIMULATORS = Path(__file__).parents[1] / "tests/reference/scripts/common.R"
DATA = Path(__file__).parents[2] / "shared/data"
R = """
a <- commandArgs(TRUE); source(a[1]); Y <- sim_counts(500, 1000, seed=62)$Y; writeBin(as.double(Y), a[2])
if (requireNamespace("zinbwave", quietly=TRUE)) {
  set.seed(1); cat(system.time(zinbwave::zinbFit(Y, K=2, epsilon=1000, BPPARAM=BiocParallel::SerialParam()))[3])
}
"""


def time_fit(name, adata, n_comps, **options):
    seconds, memory = measured(lambda: sam.tl.zinbwave(adata, n_comps, **options))
    print(f"{name}: {seconds:.2f} s, {memory:.2f} GB, {len(adata.uns['zinbwave_fit']['trace'])} iterations", flush=True)


def compare_with_r():
    with tempfile.TemporaryDirectory() as directory:
        script, counts = Path(directory) / "run.R", Path(directory) / "counts"
        script.write_text(R)
        output = subprocess.run(["Rscript", script, SIMULATORS, counts], check=True, capture_output=True, text=True)
        adata = AnnData(np.fromfile(counts).reshape(500, 1000).astype(np.float32))
    print(f"R's zinbwave: {output.stdout} s" if output.stdout else "R's zinbwave is not installed")
    time_fit("first call", adata, 2)
    time_fit("second call", adata, 2)
    time_fit("one thread", adata, 2, n_jobs=1)


def time_cell_counts():
    adata = sam.datasets.batches(20_000, 1000, unwanted=0.5)
    rng = np.random.default_rng(0)
    adata.X.data *= rng.random(adata.X.nnz, np.float32) > 0.2
    sam.tl.zinbwave(adata[:50, :50].copy(), 2)
    for step in (16, 4, 1):
        part = adata[::step].copy()
        time_fit(f"{part.n_obs:,} cells, 2 factors", part, 2)
    time_fit("20,000 cells, 10 factors, 6 batches, weights", adata, 10, batch_key="batch", weights=True)


def read_dataset(name):
    if not DATA.exists():
        raise SystemExit("skipped: the data are not distributed with the project")
    return read_h5ad(DATA / f"{name}.h5ad")


def time_all_genes():
    time_fit("1,886 cells, all 14,878 genes, 10 factors", read_dataset("baron_mouse"), 10)


def compare_olfactory_factors():
    from sklearn.decomposition import PCA
    from sklearn.neighbors import NearestNeighbors

    adata = read_dataset("fletcher_747_zinbwave")
    adata.obsm["published"] = adata.obsm["X_zinbwave"]
    time_fit("747 cells, 50 factors, 18 batches", adata, 50, batch_key="batch")
    labelled, kept = (
        adata[adata.obs["label"].notna()],
        adata[~adata.obs["rsec_consensus"].astype(str).isin(["-1", "4"])].copy(),
    )
    labels = labelled.obs["label"].cat.codes.to_numpy()
    for key in ("published", "X_zinbwave"):
        neighbors = NearestNeighbors(n_neighbors=10).fit(labelled.obsm[key]).kneighbors(return_distance=False)
        kept.obsm["X_pca"] = PCA(4, svd_solver="full").fit_transform(kept.obsm[key])
        sam.tl.slingshot_lineages(kept, "rsec_consensus", use_rep="X_pca", start="1")
        print(f"{key}: purity {(labels[neighbors] == labels[:, None]).mean():.3f}, {sam.get.lineages(kept)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cases = {
        "r": compare_with_r,
        "cells": time_cell_counts,
        "genes": time_all_genes,
        "olfactory": compare_olfactory_factors,
    }
    parser.add_argument("case", choices=cases)
    cases[parser.parse_args().case]()
