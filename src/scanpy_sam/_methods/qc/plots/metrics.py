"""Figures of zeros and of QC metrics."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata
from ...._anndata import public_function
from ...._matrix import compute_gene_moments
from ...._parallel import limit_threads
from ...._plotting.figures import choose_point_size, escape_text, return_plot
from ..columns import classify_metric, read_qc
from ..solver.detection import compute_poisson_zero_fractions, count_detections
from .batches import DEFAULT_COLOR, Batches, get_panels

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes


@public_function
def zero_inflation(
    adata: AnnData,
    batch_key: str | None = None,
    *,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    n_jobs: int | None = None,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Show the fraction of zeros in each cell and each gene, and the zeros that sampling alone would give.

    Genes above the curve of the third panel have more zeros than Poisson sampling at each cell's depth explains:
    through dropouts, overdispersion or differences between cell types. That panel needs counts.

    Parameters
    ----------
    adata
        Cells by genes.
    batch_key
        Column of ``obs`` that splits the cells into boxes; without it they form a histogram.
    layer, units
        The matrix, and what it holds. By default the counts are looked for.
    ax
        Three axes to draw on, or two if there are no counts.

    Returns
    -------
    The axes if the figure is not shown, or the figure if it is asked for.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> len(sam.pl.zero_inflation(sam.datasets.batches(120, 100), "batch", show=False))
    3
    """
    batches = Batches(adata, batch_key)
    with limit_threads(n_jobs):
        try:
            expression = _anndata.read_expression(
                adata, layer, units, need="counts", dtype=np.float32, out_of_core=True
            )
        except ValueError:  # other faults are raised again
            expression = _anndata.read_expression(adata, layer, units, need="any", out_of_core=True)
        expression.check_non_negative("Zeros mean nothing after centring or correction: name the counts with layer=...")
        by_cell, by_gene = count_detections(expression.matrix)
        means = (
            compute_gene_moments(expression.matrix).mean[0]
            if expression.source.units == "counts" and by_gene.any()
            else None
        )
    zeros, detected = 1 - by_cell / adata.n_vars, by_gene / adata.n_obs
    axes = get_panels(ax, 2 if means is None else 3, (max(3.8, batches.width), 3.5))
    if batch_key is None:
        axes[0].hist(zeros, min(40, len(np.unique(zeros))), color=DEFAULT_COLOR)
        axes[0].set(xlabel="Fraction of genes that are zero", ylabel="Cells")
    else:
        batches.draw_boxes(axes[0], zeros, "Fraction of genes that are zero")
    axes[1].hist(detected, min(40, adata.n_obs + 1), range=(0, 1), color=DEFAULT_COLOR)
    axes[1].set(xlabel="Fraction of cells that detect the gene", ylabel="Genes")
    if means is not None:
        is_detected = means > 0
        axes[2].scatter(
            means[is_detected],
            1 - detected[is_detected],
            s=min(choose_point_size(is_detected.sum()), 10),
            c=DEFAULT_COLOR,
            linewidths=0,
            rasterized=True,
        )
        grid = np.geomspace(means[is_detected].min(), means.max(), 100)
        axes[2].plot(
            grid, compute_poisson_zero_fractions(grid, expression.library_sizes), color="crimson", label="Poisson"
        )
        axes[2].set(xscale="log", xlabel="Mean count of the gene", ylabel="Fraction of cells that are zero")
        axes[2].legend(frameon=False, loc="upper right")
    return return_plot(axes, show, return_fig=return_fig)


@public_function
def qc_by_batch(
    adata: AnnData,
    batch_key: str | None = "batch",
    qc_keys: str | Iterable[str] | None = None,
    *,
    ncols: int = 4,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw box plots of each QC metric by batch.

    Parameters
    ----------
    adata
        Cells by genes.
    batch_key
        Column of ``obs``, or ``None`` for one box.
    qc_keys
        Numeric columns of ``obs``; by default those that :func:`~scanpy_sam.pp.qc_pca` would take.
    ncols
        Panels in a row.
    ax
        One axes for each metric.

    Returns
    -------
    The axes if the figure is not shown, or the figure if it is asked for.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> axes = sam.pl.qc_by_batch(sam.datasets.batches(120, 100), "batch", ["NREADS", "RALIGN"], show=False)
    >>> [ax.get_ylabel() for ax in axes]
    ['NREADS', 'RALIGN']
    """
    _anndata.check_min_integer("ncols", ncols, 1)
    batches, metrics = Batches(adata, batch_key), read_qc(adata, qc_keys, allow_missing=True)
    axes = get_panels(ax, metrics.shape[1], (batches.width, 3.0 if metrics.shape[1] == 1 else 2.3), ncols)
    for panel, (key, column) in zip(axes, metrics.items(), strict=True):
        batches.draw_boxes(panel, column.to_numpy(), escape_text(key))
        if classify_metric(key) in {"reads", "genes"} and 0 < 30 * column.min() < column.max():
            panel.set_yscale("log")
    if ax is None and len(axes) > 1:
        batches.label_once(axes, ncols)
    return return_plot(axes, show, return_fig=return_fig)
