"""Run SAM on Scanpy's bundled PBMCs, or on an h5ad file, and write the result and a figure to demo/."""

import argparse
import inspect
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import scanpy as sc

import scanpy_sam as sam

#: umap-learn's new optimizer is several times as fast, but compiles for minutes on its first call after installing.
MIN_CELLS_FOR_NEW_OPTIMIZER = 20_000


def compute_umap(adata):
    if (
        adata.n_obs >= MIN_CELLS_FOR_NEW_OPTIMIZER
        and "compatibility_layout" in inspect.signature(sc.tl.umap).parameters
    ):
        sc.tl.umap(adata, compatibility_layout=False)
    else:
        sc.tl.umap(adata)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="counts or log-normalised values in X")
    path = parser.parse_args().data
    if path and not path.is_file():
        parser.error(f"{path} is not a file")
    # The bundled X is scaled; its .raw holds the log-normalised values.
    adata = ad.read_h5ad(path) if path else sc.datasets.pbmc68k_reduced().raw.to_adata()

    sam.tl.sam(adata)
    compute_umap(adata)
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2)

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    sc.pl.umap(
        adata, color="leiden", legend_loc="on data", title="Leiden clusters of the SAM graph", ax=left, show=False
    )
    sam.pl.weights(adata, ax=right, show=False).set_title("Gene weights")

    stem = Path("demo") / f"{path.stem if path else 'pbmc'}_sam"
    stem.parent.mkdir(exist_ok=True)
    ad.settings.allow_write_nullable_strings = True
    adata.write_h5ad(f"{stem}.h5ad")
    figure.savefig(f"{stem}.png", dpi=110)
    print(sam.get.gene_weights(adata, n_genes=10).to_string(index=False))
    print(f"Wrote {stem}.h5ad and {stem}.png")


if __name__ == "__main__":
    main()
