"""Figures of a SAM fit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from ... import _anndata
from ..._anndata import check_names_unchanged, public_function
from ..._plotting.figures import (
    MISSING,
    choose_point_size,
    create_panels,
    escape_text,
    get_axes,
    get_label_colors,
    return_plot,
)
from .solver.variability import normalize_dispersions
from .storage import LINEAR_MEAN, LINEAR_VARIANCE, read_fit
from .tables import gene_weights

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes


@public_function
def weights(
    adata: AnnData,
    *,
    n_genes: int = 15,
    genes: Any = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot every gene's weight against its rank, and label the highest-weighted genes.

    Parameters
    ----------
    adata
        With a fit of :func:`scanpy_sam.tl.sam`.
    n_genes
        How many of the highest-weighted genes to label.
    genes
        Name these instead.
    key
        The fit's ``key_added``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> ax = sam.pl.weights(adata, show=False)
    """
    _anndata.check_min_integer("n_genes", n_genes, 0)
    table = gene_weights(adata, key=key)
    named = table.iloc[:n_genes]
    if genes is not None:
        named = table[table["names"].isin(adata.var_names[_anndata.select_genes(adata, genes, "genes")])]
    ax = get_axes(ax, (5.5, max(3.6, 0.16 * len(named) + 1)))
    ax.plot(table["rank"] + 1, table["scores"], color="0.35")
    ax.scatter(named["rank"] + 1, named["scores"], s=14, color="C3", zorder=3)
    for i, (name, score, rank) in enumerate(zip(named["names"], named["scores"], named["rank"], strict=True)):
        text_position = (0.02, 0.88 - i * min(0.055, 0.86 / len(named)))
        line = {"arrowstyle": "-", "color": MISSING, "relpos": (1, 0.5)} if genes is not None else None
        text = f"{rank + 1}. {escape_text(name)}"
        ax.annotate(
            text, (rank + 1, score), text_position, textcoords="axes fraction", fontsize=8, va="top", arrowprops=line
        )
    ax.set(xscale="log", xlabel="gene, by rank", ylabel="SAM weight", ylim=(0, 1.05))
    return return_plot(ax, show, return_fig=return_fig)


@public_function
def convergence(
    adata: AnnData,
    *,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot how much the weights changed in each iteration, with the tolerance and the structure above the null.

    Parameters
    ----------
    adata, key
        As in :func:`weights`.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> ax = sam.pl.convergence(adata, show=False)
    """
    _, fit = read_fit(adata, key)
    ax = get_axes(ax, (4.5, 3.4))
    ax.plot(np.arange(1, len(fit["changes"]) + 1), np.maximum(fit["changes"], 1e-9), "o-")
    ax.axhline(fit["params"]["tol"], color="0.5", linestyle="--", label="tolerance")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    change = "root mean square change" if fit["params"]["flavor"] == "paper" else "relative change"
    state = "converged" if fit["converged"] else "not converged"
    ax.set(yscale="log", xlabel="iteration", ylabel=f"{change} in weights")
    ax.set_title(f"{state}; structure {fit['structure']:.1f}× the null")
    ax.legend(frameon=False)
    return return_plot(ax, show, return_fig=return_fig)


@public_function
def weights_vs_dispersion(
    adata: AnnData,
    *,
    n_top_genes: int = 2000,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot SAM's weights against Scanpy's normalised dispersions, coloured by which of the two would choose a gene.

    Parameters
    ----------
    adata, key
        As in :func:`weights`.
    n_top_genes
        How many genes each chooses; at most a third of all.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> ax = sam.pl.weights_vs_dispersion(adata, show=False)
    """
    _anndata.check_min_integer("n_top_genes", n_top_genes, 1)
    keys, _ = read_fit(adata, key)
    moments, top = np.asarray(adata.varm[keys.moments]), min(n_top_genes, adata.n_vars // 3)
    table = normalize_dispersions(moments[:, LINEAR_MEAN], moments[:, LINEAR_VARIANCE], "seurat")
    dispersions = table["dispersions_norm"].to_numpy()
    ours = adata.var[keys.rank].rank().to_numpy() <= top
    theirs = pd.Series(-dispersions).rank(method="first").to_numpy() <= top
    kinds = {
        "neither": (~ours & ~theirs, MISSING),
        "both": (ours & theirs, "0.3"),
        "Scanpy only": (theirs & ~ours, "C0"),
        "SAM only": (ours & ~theirs, "C3"),
    }
    ax, size = get_axes(ax, (5.8, 3.8)), choose_point_size(adata.n_vars)
    for name, (chosen, color) in kinds.items():
        x, y = dispersions[chosen], adata.var[keys.weight].to_numpy()[chosen]
        ax.scatter(x, y, size, color=color, linewidths=0, label=f"{name} ({chosen.sum():,})", rasterized=True)
    ax.set(xlabel="Scanpy's normalised dispersion", ylabel="SAM weight")
    ax.legend(title=f"top {top:,} in", markerscale=(30 / size) ** 0.5, frameon=False, bbox_to_anchor=(1, 1))
    return return_plot(ax, show, return_fig=return_fig)


@public_function
def assembly(
    adata: AnnData,
    *,
    basis: str | None = None,
    color: str | None = None,
    key: str | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw the graph as it assembles: a sample of each iteration's edges, on one layout of the cells.

    Edges across the layout vanish as neighbours are found. With ``init="random"``, the first panel is the start.

    Parameters
    ----------
    adata, key
        As in :func:`weights`.
    basis
        The layout: by default ``X_umap`` if there is one, else the first two SAM components.
    color
        A column of labels in ``obs``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata, init="random")
    >>> axes = sam.pl.assembly(adata, show=False)
    """
    keys, fit = read_fit(adata, key)
    check_names_unchanged(adata, "cells", fit["cells"], "sam.tl.sam(adata)")
    basis = basis or ("X_umap" if {"X_umap", "umap"} & set(adata.obsm) else keys.embedding)
    coordinates = _anndata.read_embedding(adata, basis, 2).values
    colors: Any = "C0"
    if color is not None:
        colors = np.array([*get_label_colors(adata, color).values(), MISSING])[_anndata.read_labels(adata, color).codes]
    graphs = fit["edges"]
    first = len(fit["changes"]) + 1 - len(graphs)
    shown = sorted({*range(min(len(graphs), 7)), len(graphs) - 1})
    axes = create_panels(len(shown), (2.8, 2.8))
    for ax, i in zip(axes, shown, strict=True):
        ax.add_collection(
            LineCollection(list(coordinates[graphs[i]]), colors="0.2", linewidths=0.3, alpha=0.3, zorder=2)
        )
        ax.scatter(
            coordinates[:, 0],
            coordinates[:, 1],
            s=choose_point_size(adata.n_obs) / 2,
            c=colors,
            linewidths=0,
            rasterized=True,
        )
        ax.set(title=f"iteration {first + i}" if first + i else "random start", xticks=[], yticks=[])
    return return_plot(axes, show, return_fig=return_fig)
