"""The numbers behind the figures of gene trends."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .... import _anndata
from ...._matrix import load_dense
from ...._parallel import limit_threads
from .. import storage
from ..api import lineage_inputs
from ..tables import evaluate_log_trends

if TYPE_CHECKING:
    from anndata import AnnData

    from ..solver.curves import Cells

MAX_COLUMNS = 500
_N_POINTS = 100


def select_trends(
    adata: AnnData, key: str, genes: Any, n_genes: int, lineages: Any, *, balance: bool = False
) -> tuple[storage.Fit, np.ndarray, np.ndarray]:
    """The fit, and the indices of the genes and curves to draw. ``balance`` divides the top genes among lineages."""
    _anndata.check_min_integer("n_genes", n_genes, 1)
    fit = storage.read_fit(adata, key)
    fit.require_same_pseudotime()
    gene_indices, curves = lineage_inputs.select_fitted_genes(fit, genes), lineage_inputs.select_curves(fit, lineages)
    if genes is None and (scores := fit.get_latest_column("scores")) is not None:
        gene_indices = gene_indices[np.argsort(-scores[gene_indices], kind="stable")]
        gene_indices = (_interleave_by_lineage(fit, gene_indices, curves) if balance else gene_indices)[:n_genes]
    elif genes is None and len(gene_indices) > n_genes:
        raise ValueError("Name the genes to draw, or run `sam.tl.lineage_genes(adata)` first to rank them.")
    return fit, gene_indices, curves


def _interleave_by_lineage(fit: storage.Fit, ranked_genes: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Reorder the significant genes round-robin by the lineage on which each one ends highest."""
    adjusted: Any = fit.get_latest_column("pvals_adj")
    n_significant = np.count_nonzero(adjusted[ranked_genes] < 0.05)
    if not n_significant or len(set(fit.curves.lineage[curves])) == 1:
        return ranked_genes
    significant = ranked_genes[:n_significant]
    trends = evaluate_log_trends(fit, significant, curves, 5, 0.5)[1][0]
    lineage = fit.curves.lineage[curves][trends[:, :, -1].argmax(axis=1)]
    # Genes that are highest at the start belong to no lineage, and form a group of their own.
    lineage[trends[:, :, 0].mean(axis=1) > trends[:, :, -1].max(axis=1)] = -1
    rank_in_lineage = pd.Series(lineage).groupby(lineage).cumcount().to_numpy()
    return np.append(significant[np.argsort(rank_in_lineage, kind="stable")], ranked_genes[n_significant:])


def compute_bands(
    fit: storage.Fit, gene_indices: np.ndarray, curves: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Curves × points pseudotimes, and genes × curves × points logarithms of the trends and their bands."""
    times, (mean, lower, upper) = evaluate_log_trends(fit, gene_indices, curves, _N_POINTS, level)
    return times, mean, lower, upper


def read_cell_values(fit: storage.Fit, rows: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Cells × genes logarithms, on the scale of the trends."""
    with limit_threads():
        values = load_dense(lineage_inputs.read_fitted_response(fit), rows, genes)
    return np.log1p(values * (fit.mean_size_factor / fit.cells.size[rows, None])) if fit.family == "nb" else values


def order_by_peak(mean: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Genes that peak early come first, then each curve's late genes; ties go by the centre of the trend."""
    genes = np.arange(len(mean))
    curve = mean.max(axis=2).argmax(axis=1)
    peak_trend = mean[genes, curve]
    peak = peak_trend.argmax(axis=1)
    mass = (peak_trend - peak_trend.min(axis=1, keepdims=True)) ** 2 + 1e-12
    center = (mass * times[curve]).sum(axis=1) / mass.sum(axis=1)
    # A gene that is nearly as high on every curve belongs to none.
    is_curve_specific = np.ptp(mean.max(axis=2), axis=1) > 0.25 * np.ptp(mean, axis=(1, 2))
    return np.lexsort((center, peak, np.where(is_curve_specific & (peak > 0.2 * mean.shape[2]), curve, -1)))


def sort_cells(cells: Cells, curve: int) -> np.ndarray:
    """The rows of a curve's cells, by pseudotime."""
    rows = np.flatnonzero(cells.curve == curve)
    return rows[np.argsort(cells.time[rows], kind="stable")]


def build_cell_images(fit: storage.Fit, members: list[np.ndarray], genes: np.ndarray) -> list[np.ndarray]:
    """Genes × columns for each curve, where a column is the mean of consecutive cells."""
    rows = np.concatenate(members)
    _anndata.require_memory(24 * len(rows) * len(genes), "This heatmap", "Draw fewer genes, or use smooth=True.")
    parts = np.split(read_cell_values(fit, rows, genes), np.cumsum([len(curve_rows) for curve_rows in members])[:-1])
    return [
        np.column_stack([run.mean(axis=0) for run in np.array_split(part, min(len(part), MAX_COLUMNS))])
        if len(part)
        else np.full((len(genes), 1), np.nan)
        for part in parts
    ]


def scale_to_unit_range(images: list[np.ndarray], *, smooth: bool) -> list[np.ndarray]:
    """Scale each gene over all images. Among cells, the top percent saturates."""
    combined = np.hstack(images)
    low, high = np.nanquantile(combined, [0, 1 if smooth else 0.99], axis=1, keepdims=True)
    return [(image - low) / np.maximum(high - low, 1e-6) for image in images]
