"""Reproduce Figures 1b, 3b and 5 of Tarashansky et al. (2019), for both flavours.

Give it an h5ad file of counts with known labels; the paper used Darmanis et al. (2015). Without one it simulates.
"""

import argparse
import logging
import warnings
from itertools import combinations
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc

import scanpy_sam as sam

FLAVORS = ("adaptive", "paper")


def read_log_expression(path, label):
    """log2 of normalised counts, without the genes seen in under 1% of cells."""
    if path is None:
        adata, label = sam.datasets.batches(400, 4000, n_groups=6, unwanted=0), "bio"
    else:
        adata = ad.read_h5ad(path)
    adata = adata[adata.obs[label].notna()]
    adata = ad.AnnData(adata.X.astype(np.float32), obs=adata.obs[[label]].set_axis(["label"], axis=1))
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata, base=2)
    sc.pp.filter_genes(adata, min_cells=max(adata.n_obs // 100, 1))
    return adata


def compare_iterations(adata, flavor, n_starts, n_iterations):
    """Figure 1b: differences between successive iterations, and between runs."""
    runs = []
    for seed in range(n_starts):
        fit, states = adata.copy(), []
        for i in range(n_iterations):
            sam.tl.sam(fit, flavor=flavor, init="neighbors" if i else "random", max_iter=1, rng=seed)
            states.append((fit.var["sam_weight"].to_numpy(), fit.obsp["distances"]))
        runs.append(states)
    for i in range(n_iterations):
        pairs = {
            "between runs": list(combinations([run[i] for run in runs], 2)),
            "between iterations": [(run[i - 1], run[i]) for run in runs if i],
        }
        for kind, state_pairs in pairs.items():
            for (w, graph), (v, other) in state_pairs:
                yield flavor, kind, i + 1, np.sqrt(np.mean((w - v) ** 2)), sam.metrics.adjacency_error(graph, other)


def measure_convergence(adata, args):
    rows = [row for flavor in FLAVORS for row in compare_iterations(adata, flavor, args.starts, args.iterations)]
    table = pd.DataFrame(rows, columns=["flavor", "kind", "Iteration", "Weight RMSE", "Adjacency error"])
    means = table.groupby(["flavor", "kind", "Iteration"]).mean()
    figure, axes = plt.subplots(1, 2, figsize=(7.2, 3), layout="constrained")
    for ax, measure in zip(axes, means, strict=True):
        for (flavor, kind), curve in means[measure].groupby(["flavor", "kind"]):
            style = f"C{FLAVORS.index(flavor)}" + ("-" if kind == "between runs" else ":")
            ax.plot(curve.index.get_level_values("Iteration"), curve, style, label=f"{flavor}, {kind}")
        ax.set(xlabel="Iteration", ylabel=measure, ylim=0)
    axes[1].legend(frameon=False, fontsize="small")
    return means.unstack("Iteration").stack(0), figure


def measure_stability(adata, args):
    """Figure 3b."""
    sets = {"labelled": adata, **{f"noise, {n} cells": sam.datasets.noise(n, 3000) for n in (200, 500)}}
    results = {
        (name, flavor): sam.metrics.stability(data, n_starts=args.starts, flavor=flavor)
        for name, data in sets.items()
        for flavor in FLAVORS
    }
    return pd.DataFrame(results).T, None


def build_scanpy_graph(adata, genes=None):
    """The paper's baseline: 3,000 genes, the 6 to 50 PCs that explain 30% of the variance, correlation distance."""
    if genes is None:
        sc.pp.highly_variable_genes(adata, n_top_genes=3000)
    else:
        adata.var["highly_variable"] = genes
    sc.pp.pca(adata, n_comps=50)
    n_pcs = int(np.clip(np.searchsorted(np.cumsum(adata.uns["pca"]["variance_ratio"]), 0.3) + 1, 6, 50))
    sc.pp.neighbors(adata, n_neighbors=20, n_pcs=n_pcs, metric="correlation")
    sam.tl.hdbknn(adata, n_pcs=n_pcs, metric="correlation")
    return adata


def fit_methods(adata, seed):
    yield "Scanpy", build_scanpy_graph(adata.copy())
    for flavor in FLAVORS:
        fit = sam.tl.sam(adata, flavor=flavor, rng=seed, copy=True)
        sam.tl.hdbknn(fit)
        yield f"SAM, {flavor}", fit
        yield f"Scanpy, {flavor} genes", build_scanpy_graph(adata.copy(), fit.var["sam_rank"] < 3000)


def measure_corruption(adata, args):
    """Figure 5."""
    rows = []
    for fraction in np.linspace(0, 1, args.fractions):
        for seed in range(args.replicates):
            noisy = sam.datasets.corrupt(adata, fraction, rng=seed)
            run = {"fraction": fraction, "replicate": seed}
            rows.append(run | {"method": "Data", "Sensitivity": sam.metrics.sensitivity(noisy, n_repeats=5, rng=seed)})
            for method, fit in fit_methods(noisy, seed):
                measures = {
                    "ARI": sam.metrics.ari_by_label(fit, "label", "hdbknn")["ari"].sum(),
                    "NACC": sam.metrics.nacc(fit),
                    "Modularity": sam.metrics.modularity(fit),
                    "Spatial dispersion": sam.metrics.spatial_dispersion(fit),
                }
                rows.append(run | {"method": method} | measures)
    table = pd.DataFrame(rows)
    curves = table.drop(columns="replicate").groupby(["method", "fraction"]).mean().unstack().stack(0).dropna()
    curves["area"] = np.trapezoid(curves, curves.columns.to_numpy(float))
    return curves.swaplevel().sort_index(), sam.pl.corruption(table, return_fig=True)


def main():
    figures = {"1b": measure_convergence, "3b": measure_stability, "5": measure_corruption}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--label", default="label", help="the column of obs with the known labels")
    parser.add_argument("--figures", nargs="+", choices=figures, default=list(figures))
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=8)
    parser.add_argument("--fractions", type=int, default=6, help="the number of steps from 0 to 1")
    parser.add_argument("--replicates", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a directory for the pictures")
    args = parser.parse_args()
    # Noise and single iterations are meant to set off SAM's warnings.
    warnings.simplefilter("ignore")
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    adata = read_log_expression(args.file, args.label)
    print(f"{args.file or 'A simulation'}: {adata.n_obs} cells, {adata.n_vars} genes")
    for name in args.figures:
        table, figure = figures[name](adata, args)
        print(f"\nFigure {name}\n{table.round(4).to_string()}", flush=True)
        if figure and args.out:
            figure.savefig(args.out / f"paper_{name}.png", dpi=80)


if __name__ == "__main__":
    main()
