"""From counts on disk to a graph: tl.sam beside Scanpy's Dask route, each in a process of its own.

A million cells need 18 GB in the temporary directory, which is emptied afterwards.
"""

import argparse
import json
import tempfile
import warnings
from pathlib import Path

import anndata as ad
import atlas
import h5py
import numpy as np
import psutil
from measure import in_fresh_process, measured, neighbours, purity

import scanpy_sam as sam


def open_lazily(path):
    file = h5py.File(path, "r")
    adata = ad.AnnData(obs=ad.io.read_elem(file["obs"]), var=ad.io.read_elem(file["var"]))
    adata.X = ad.experimental.read_elem_lazy(file["X"], chunks=(5000, adata.n_vars))
    return adata


def run_scanpy(adata):
    import scanpy as sc

    sc.settings.n_jobs = -1
    sc.pp.normalize_total(adata, target_sum=4000)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    sc.pp.pca(adata, n_comps=50)
    adata.obsm["X_pca"] = adata.obsm["X_pca"].compute()
    sc.pp.neighbors(adata, n_neighbors=20)


ROUTES = {
    "backed": (lambda path: ad.read_h5ad(path, backed="r"), sam.tl.sam),
    "dask": (open_lazily, sam.tl.sam),
    "scanpy": (open_lazily, run_scanpy),
}


def run_child(route, path):
    warnings.simplefilter("ignore")
    open_file, run = ROUTES[route]
    adata, before = open_file(path), psutil.Process().memory_info().rss / 1e9
    seconds, extra = measured(lambda: run(adata))
    params = adata.uns["neighbors"]["params"]
    exact = neighbours(adata.obsm[params.get("use_rep", "X_pca")], params["metric"], slice(2000), 19)
    approximate = adata.obsp["distances"][:2000].tolil().rows
    recall = np.mean([np.isin(a, b).mean() for a, b in zip(exact, approximate, strict=True)])
    score = purity(adata.obs["label"], exact[:, :15])
    print(json.dumps({"seconds": seconds, "peak_gb": before + extra, "recall": recall, "purity": score}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", type=int, default=[100_000])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the files, for another run")
    args = parser.parse_args()
    if args.child:
        return run_child(*args.child)
    for n_cells in args.cells:
        with tempfile.TemporaryDirectory() as directory:
            path = (args.keep or Path(directory)) / f"atlas{n_cells}.h5ad"
            if not path.exists():
                atlas.write_atlas(path, n_cells)
            for route in args.routes:
                print(n_cells, route, in_fresh_process(__file__, "--child", route, path), flush=True)


if __name__ == "__main__":
    main()
