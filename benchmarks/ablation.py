"""Undo each choice of the default flavour in turn, and score purity on labelled data, clean and half corrupted.

Give h5ad files with obs['label']; a simulated atlas of 3,000 cells is always added.
"""

import argparse
import logging
import random
from dataclasses import replace

import anndata as ad
import atlas
import igraph
import numpy as np
import pandas as pd
import scanpy as sc
from measure import neighbours, purity

import scanpy_sam as sam
from scanpy_sam._methods.sam.api.inputs import read_sam_data
from scanpy_sam._methods.sam.solver import FLAVORS, fit_sam
from scanpy_sam._parallel import limit_threads

CHANGES = {
    "default": {},
    "Fano factor as the score": {"dispersion": "fano"},
    "no saturating curve": {"half_saturation": 100},
    "no overdispersion term": {"overdispersion": 0},
    "no variance floor": {"variance_floor": 0},
    "weight exponent 1": {"weight_exponent": 1},
    "no diagonal correction": {"correct_diagonal": False},
    "components scaled as in the paper": {"components": "eigenvalue"},
    "origin at the centre": {"offset": 0},
    "no whitening of noise": {"whiten_noise": False},
}


def find_graph(adata, change):
    settings = replace(FLAVORS["adaptive"].adapt_to_size(adata.n_obs), **change)
    with limit_threads():
        data, _ = read_sam_data(adata, settings, layer=None, units="log")
        fit = fit_sam(data, settings, settings.init, np.random.default_rng(0))
        return neighbours(fit.manifold.embedding, settings.metric)


def log_normalize(adata):
    if "label" in adata.obs:
        adata = adata[adata.obs["label"].notna()].copy()
    if adata.uns.get("units") != "log":
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    return adata[:, adata.X.getnnz(axis=0) >= 3].copy()


def compute_modularity(lists):
    random.seed(0)
    edges = [(i, j) for i, row in enumerate(lists.tolist()) for j in row]
    return igraph.Graph(len(lists), edges).simplify().community_leiden("modularity").modularity


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    logging.disable(logging.WARNING)
    clean = [
        log_normalize(adata) for adata in (*map(ad.read_h5ad, parser.parse_args().files), atlas.simulate_atlas(3000))
    ]
    corrupted = [sam.datasets.corrupt(adata, 0.5) for adata in clean]
    noise, rows = log_normalize(sam.datasets.noise(2000, 8000)), {}
    for name, change in CHANGES.items():
        scores = [
            [purity(a.obs["label"].astype(str), find_graph(a, change)) for a in sets] for sets in (clean, corrupted)
        ]
        rows[name] = [
            np.mean(scores[0]),
            np.mean(scores[1]),
            scores[0][-1],
            compute_modularity(find_graph(noise, change)),
        ]
    print(pd.DataFrame(rows, ["clean", "corrupted", "atlas", "modularity on noise"]).T.round(3).to_string())


if __name__ == "__main__":
    main()
