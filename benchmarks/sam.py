"""Time counts → neighbour graph: tl.sam beside brisc, Scanpy and sc-sam (pip install brisc sc-sam).

Give h5ad files of counts with obs['label']; without any, atlases are simulated. Each method keeps 20 neighbours, and is
called once beforehand on up to 20,000 cells. Purity is measured on the graph that it returns.
"""

import argparse
import logging
import warnings
from pathlib import Path

import anndata as ad
import atlas
import pandas as pd
import scanpy as sc
from measure import measured, purity

import scanpy_sam as sam


def get_neighbor_indices(adata):
    return adata.obsp["distances"].indices.reshape(adata.n_obs, -1)[:, -19:]


def run_ours(adata):
    sam.tl.sam(adata)
    return get_neighbor_indices(adata)


def run_brisc(adata):
    import polars as pl
    from brisc import SingleCell

    obs, var = (pl.DataFrame({"name": list(names)}) for names in (adata.obs_names, adata.var_names))
    cells = SingleCell(X=adata.X, obs=obs, var=var, num_threads=-1).skip_qc().hvg().normalize().pca().neighbors()
    return cells.obsm["neighbors"][:, :19]


def run_scanpy(adata):
    sc.settings.n_jobs = -1
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    sc.pp.pca(adata, n_comps=50)
    sc.pp.neighbors(adata, n_neighbors=20)
    return get_neighbor_indices(adata)


def run_sc_sam(adata):
    from samalg import SAM

    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata, base=2)
    SAM(counts=adata, inplace=True).run(projection=None, verbose=False)
    sc.pp.neighbors(adata, n_neighbors=20, use_rep="X_pca", metric="cosine")
    return get_neighbor_indices(adata)


METHODS = {"ours": run_ours, "brisc": run_brisc, "scanpy": run_scanpy, "sc_sam": run_sc_sam}


def read_counts(path):
    adata = ad.read_h5ad(path)
    if adata.obs["label"].isna().any():
        adata = adata[adata.obs["label"].notna()].copy()
    adata.X.sort_indices()
    return ad.AnnData(adata.X, obs=adata.obs[["label"]])


def time_method(method, adata):
    method(adata[:20_000].copy())
    counts, results = adata.copy(), []
    seconds, extra = measured(lambda: results.append(method(counts)))
    return f"{seconds:.2f} s, {extra:.2f} GB more, purity {purity(adata.obs['label'], results[0]):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--cells", nargs="+", type=int, default=[3000, 20_000])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["ours", "scanpy"])
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for source in args.files or args.cells:
        adata = read_counts(source) if args.files else atlas.simulate_atlas(source, args.seed)
        print(
            source,
            pd.Series({name: time_method(METHODS[name], adata) for name in args.methods}).to_string(),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
