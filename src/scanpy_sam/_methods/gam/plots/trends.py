"""Gene trends along lineages, as curves and as a heatmap."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D

from .... import _anndata
from ...._anndata import public_function
from ...._plotting import figures
from ...._plotting.figures import escape_text
from . import trend_data
from .styles import get_stored_colors, get_tree_colors

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

    from .. import storage

_STYLES = ("-", "--", ":", "-.")
MAX_PANELS, _MAX_POINTS, _MAX_LABELS = 100, 20_000, 80


@public_function
def gene_trends(
    adata: AnnData,
    genes: Any = None,
    *,
    lineages: Any = None,
    n_genes: int = 8,
    cells: bool = True,
    color: str | None = None,
    level: float = 0.95,
    ncols: int = 4,
    gam_key: str = "gam",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw each gene's trends with their confidence bands, over the cells.

    Parameters
    ----------
    adata
        With a fit of :func:`~scanpy_sam.tl.fit_gam`.
    genes
        One panel each; with conditions, one for each lineage.
        By default, the best ``n_genes`` of the latest :func:`~scanpy_sam.tl.lineage_genes`.
    lineages
        Only these, by name.
    n_genes
        How many genes to draw when none are named.
    cells
        Draw the cells too, at most 20,000 of them. They are not adjusted for covariates.
    color
        A column of labels in ``obs`` to colour the cells by; by default, each has its curve's colour.
    level
        Coverage of the pointwise bands.
    ncols
        Panels in a row.
    gam_key
        The ``key_added`` of the fit.
    ax
        Axes to draw a single gene on.

    Returns
    -------
    Unless shown: the axes, a list of them for several genes, or the figure.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 40)
    >>> sam.tl.fit_gam(adata, "true_time", weights="true_weights")
    >>> sam.pl.gene_trends(adata, "gene1", show=False).get_title()
    'gene1'
    """
    _anndata.check_min_integer("ncols", ncols, 1)
    fit, gene_indices, curves = trend_data.select_trends(adata, gam_key, genes, n_genes, lineages)
    if len(gene_indices) > (MAX_PANELS if ax is None else 1):
        raise ValueError(
            f"{len(gene_indices):,} genes are too many: ax takes one, and a figure {MAX_PANELS}. "
            "Name fewer, or use `sam.pl.trend_heatmap`."
        )
    times, mean, lower, upper = trend_data.compute_bands(fit, gene_indices, curves, level)
    # With conditions on several lineages, each lineage gets its own panel and color is left for the conditions.
    lineage = fit.curves.lineage[curves]
    is_faceted = ax is None and bool(fit.conditions) and len(set(lineage)) > 1
    facets = (
        [np.flatnonzero(lineage == code) for code in pd.unique(lineage)] if is_faceted else [np.arange(len(curves))]
    )
    handles = build_curve_handles(fit, curves, by_condition=is_faceted)
    legend = list({handle.get_label(): handle for handle in handles}.values())
    fit_cells = fit.cells
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(fit_cells.curve, curves)))[:_MAX_POINTS]
    point_curves = pd.Index(curves).get_indexer(fit_cells.curve[rows])
    point_values = _read_point_values(fit, rows, gene_indices) if cells and len(rows) else None
    if color is None:
        point_colors = np.array([to_rgb(handle.get_color()) for handle in handles])[point_curves]
    else:
        point_colors, label_handles = _get_label_colors(adata, color, rows)
        legend += label_handles

    ncols = len(facets) * max(ncols // len(facets), 1)
    panels = [ax] if ax is not None else figures.create_panels(len(gene_indices) * len(facets), (3.4, 2.7), ncols)
    size = figures.choose_point_size(len(rows)) / 3
    for index, panel in enumerate(panels):
        gene, facet = index // len(facets), facets[index % len(facets)]
        if point_values is not None:
            shown = np.isin(point_curves, facet)
            x, y = fit_cells.time[rows[shown]], point_values[shown, gene]
            panel.scatter(x, y, size, point_colors[shown], alpha=0.35, lw=0, rasterized=True)
        bands = np.stack([lower[gene, facet], upper[gene, facet]], axis=1)
        draw_trends(panel, times[facet], mean[gene, facet], bands, [handles[curve] for curve in facet])
        panel.set(title=escape_text(adata.var_names[gene_indices[gene]]), xlabel="pseudotime")
        if is_faceted:
            panel.set_xlabel(f"pseudotime, lineage {escape_text(fit.lineages[lineage[facet[0]]])}")
            if index % len(facets):
                panel.sharey(panels[index - 1])
                panel.autoscale()
        if index % ncols == 0:
            panel.set_ylabel("log(1 + normalised counts)" if fit.family == "nb" else "log expression")
    title = fit.record["params"]["condition_key"] if is_faceted else "lineage"
    add_legend(
        panels[0], legend, escape_text(title if color is None else f"{title}, {color}"), None if ax is None else 1
    )
    return figures.return_plot(panels[0] if len(panels) == 1 else panels, show, return_fig=return_fig)


@public_function
def trend_heatmap(
    adata: AnnData,
    genes: Any = None,
    *,
    lineages: Any = None,
    n_genes: int = 50,
    smooth: bool = True,
    sort: bool = True,
    color: str | None = None,
    cmap: Any = "viridis",
    gam_key: str = "gam",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw genes against pseudotime, with one panel for each lineage and condition.

    Each gene's logarithms are scaled from 0 to 1 over all panels together, so that the panels can be compared.

    Parameters
    ----------
    adata
        With a fit of :func:`~scanpy_sam.tl.fit_gam`.
    genes
        One row each. By default, the best genes of the latest :func:`~scanpy_sam.tl.lineage_genes`, with the
        ``n_genes`` rows divided evenly among the lineages on which significant genes end highest.
    lineages
        Only these, by name.
    n_genes
        How many genes to draw when none are named.
    smooth
        Draw the fitted trends. Otherwise draw the cells in order of pseudotime, averaged into at most 500 columns.
    sort
        Order the genes by where their trends peak. Otherwise keep their order.
    color
        A column of labels in ``obs``, drawn as a bar above each panel.
    cmap
        The colour map.
    gam_key
        The ``key_added`` of the fit.
    ax
        Axes to draw a single curve on.

    Returns
    -------
    Unless shown: the axes, a list of them for several panels, or the figure.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 40)
    >>> sam.tl.fit_gam(adata, "true_time", weights="true_weights")
    >>> sam.tl.lineage_genes(adata)
    >>> len(sam.pl.trend_heatmap(adata, n_genes=10, color="cluster", show=False))
    2
    """
    fit, gene_indices, curves = trend_data.select_trends(adata, gam_key, genes, n_genes, lineages, balance=True)
    if ax is not None and len(curves) > 1:
        raise ValueError(
            f"ax takes one curve, and there are {len(curves)}. Name one with lineages=..., or leave ax out."
        )
    times, mean, _, _ = trend_data.compute_bands(fit, gene_indices, curves, 0.5)
    if sort:
        order = trend_data.order_by_peak(mean, times)
        gene_indices, mean = gene_indices[order], mean[order]
    members = [trend_data.sort_cells(fit.cells, curve) for curve in curves]
    images = trend_data.scale_to_unit_range(
        list(mean.swapaxes(0, 1)) if smooth else trend_data.build_cell_images(fit, members, gene_indices), smooth=smooth
    )
    if color is not None:
        point_colors, legend = _get_label_colors(adata, color, np.arange(adata.n_obs))

    height = 1.6 + 0.13 * np.clip(len(gene_indices), 8, _MAX_LABELS)
    width = 2.6 * min(len(curves), 8) + 2
    figure: Any = plt.figure(figsize=(width, height), layout="constrained") if ax is None else ax.figure
    panels = [ax] if ax is not None else list(figure.subplots(1, len(curves), sharey=True, squeeze=False)[0])
    lineage_colors = get_tree_colors(adata, fit.record["params"].get("lineage_key"), fit.lineages)
    for panel, curve, image, time, rows in zip(panels, curves, images, times, members, strict=True):
        span = (time[0], time[-1] if time[-1] > time[0] else time[0] + 1e-6) if smooth else (0, max(len(rows), 1))
        extent = (span[0], span[1], len(gene_indices) - 0.5, -0.5)
        mappable = panel.imshow(image, cmap, vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent)
        panel.set_title(
            f"lineage {escape_text(fit.get_curve_name(curve))}",
            pad=6 if color is None else 16,
            color=lineage_colors[fit.curves.lineage[curve]],
        )
        panel.set(xlabel="pseudotime" if smooth else "cells, by pseudotime")
        panel.grid(visible=False)
        if color is not None and len(rows):
            nearest = np.searchsorted(fit.cells.time[rows], np.linspace(span[0], span[1], trend_data.MAX_COLUMNS))
            _draw_bar(panel, point_colors[rows.take(nearest, mode="clip") if smooth else rows], height)
    labelled = np.arange(len(gene_indices)) if len(gene_indices) <= _MAX_LABELS else np.arange(0)
    panels[0].set_yticks(labelled, [escape_text(name) for name in adata.var_names[gene_indices[labelled]]], fontsize=7)
    for panel in panels[1:]:
        panel.tick_params(left=False)
    figure.colorbar(mappable, ax=panels, label="scaled expression", shrink=min(1, 2.5 / height), aspect=15, pad=0.02)
    if color is not None:
        add_legend(panels[0], legend, escape_text(color), None if ax is None else 1.3)
    return figures.return_plot(panels[0] if len(panels) == 1 else panels, show, return_fig=return_fig)


def draw_trends(ax: Axes, times: np.ndarray, means: np.ndarray, bands: np.ndarray, handles: list[Line2D]) -> None:
    """Draw curves × points ``means`` with curves × 2 × points ``bands``, in the styles of ``handles``."""
    ax.update_datalim(np.column_stack([times.ravel(), means.ravel()]))
    # A band can be boundless where a curve has no cells, and must not flatten the rest.
    low, high = ax.dataLim.intervaly + np.array([-0.5, 0.5]) * max(np.ptp(ax.dataLim.intervaly), 2)
    for time, mean, band, handle in zip(times, means, np.clip(bands, low, high), handles, strict=True):
        ax.fill_between(time, *band, color=handle.get_color(), alpha=0.25, lw=0)
        ax.plot(time, mean, color=handle.get_color(), ls=handle.get_linestyle(), lw=2)


def _draw_bar(ax: Axes, colors: np.ndarray, figure_height: float) -> None:
    bar = ax.inset_axes((0, 1 + 0.03 / figure_height, 1, 0.18 / figure_height))
    bar.imshow(colors[None], aspect="auto", interpolation="nearest")
    bar.set_axis_off()


def add_legend(ax: Any, handles: list[Line2D], title: str, offset: float | None) -> None:
    """At the right of our own figure, or at ``offset`` from the user's axes, in units of their width."""
    options = {"handles": handles, "title": title, "frameon": False}
    if offset is None:
        ax.figure.set_figwidth(ax.figure.get_figwidth() + 1.2)
        n_columns = -(-len(handles) // int(3.6 * ax.figure.get_figheight()))
        ax.figure.legend(loc="outside right center", ncols=n_columns, **options)
    else:
        ax.legend(loc="center left", bbox_to_anchor=(offset, 0.5), ncols=-(-len(handles) // 15), **options)


def _read_point_values(fit: storage.Fit, rows: np.ndarray, genes: np.ndarray) -> np.ndarray | None:
    try:
        return trend_data.read_cell_values(fit, rows, genes)
    except ValueError as error:
        _anndata.warn_user(f"The cells are not drawn. {error}")
        return None


def build_curve_handles(fit: storage.Fit, curves: np.ndarray, *, by_condition: bool = False) -> list[Line2D]:
    """Each curve's color, line style and label. Color shows the lineage, or the condition if there is one lineage."""
    lineage, condition, params = fit.curves.lineage[curves], fit.curves.condition[curves], fit.record["params"]
    labels = [fit.conditions[code] for code in condition] if by_condition else map(fit.get_curve_name, curves)
    if by_condition or (fit.conditions and len(set(lineage)) == 1):
        colors = np.array(get_stored_colors(fit.adata, params.get("condition_key"), fit.conditions))[condition]
    else:
        colors = np.array(get_tree_colors(fit.adata, params.get("lineage_key"), fit.lineages))[lineage]
    return [
        Line2D([], [], color=str(color), ls=_STYLES[code % len(_STYLES)], lw=2, label=escape_text(label))
        for color, code, label in zip(colors, condition, labels, strict=True)
    ]


def _get_label_colors(adata: AnnData, key: str, rows: np.ndarray) -> tuple[np.ndarray, list[Line2D]]:
    """The colours of some cells' labels, and a legend."""
    labels, colors = _anndata.read_labels(adata, key), figures.get_label_colors(adata, key)
    if len(labels.names) > MAX_PANELS:
        raise ValueError(f"color={key!r} has {len(labels.names):,} different values. Name a column of labels.")
    table = np.array([*(to_rgb(colors[name]) for name in labels.names), to_rgb(figures.MISSING)])
    shown = [labels.names[code] for code in np.unique(labels.codes[rows]) if code >= 0]
    legend = [Line2D([], [], color=colors[name], marker="o", ls="", label=escape_text(name)) for name in shown]
    return table[labels.codes[rows]], legend
