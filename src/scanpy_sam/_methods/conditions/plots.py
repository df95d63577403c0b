"""Figures of the comparisons between conditions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import public_function
from ..._plotting.figures import (
    MISSING,
    create_panels,
    escape_text,
    get_axes,
    get_label_colors,
    get_palette,
    return_plot,
)
from ..markers.tables import get_gene_symbols
from .storage import DIFFERENTIAL_ABUNDANCE, DIFFERENTIAL_EXPRESSION, read_record
from .tables import select_rows

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

_MAX_PANELS = 48
#: The height of a gene's label, and the length of its leader line, as fractions of the axes.
_LABEL_HEIGHT, _LEADER_LENGTH = 0.055, 0.04


@public_function
def volcano(
    adata: AnnData,
    group: Any = None,
    *,
    condition: Any = None,
    n_genes: int = 8,
    fdr: float = 0.05,
    key: str | None = None,
    gene_symbols: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot each gene's p-value against its fold change, in one panel for each cell type and condition.

    Parameters
    ----------
    adata
        With results of :func:`~scanpy_sam.tl.differential_expression`.
    group, condition
        One or more cell types, and conditions. By default all that were tested.
    n_genes
        Label this many of the most significant genes.
    fdr
        Genes at or above this false discovery rate are grey and unlabelled.
    key
        The ``key_added`` of the call.
    gene_symbols
        A column of ``var`` that labels the genes.

    Returns
    -------
    The figure with ``return_fig=True``; otherwise the axes, or a list of several, unless the plot is shown.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> obs = {"donor": np.repeat(list("uvwx"), 30), "drug": [0, 1] * 60}
    >>> adata = AnnData(np.random.default_rng(0).poisson(5, (120, 100)), obs=obs)
    >>> sam.tl.differential_expression(adata, None, condition_key="drug", sample_key="donor", reference=0)
    >>> ax = sam.pl.volcano(adata, show=False)
    """
    _anndata.check_min_integer("n_genes", n_genes, 0)
    _anndata.check_range("fdr", fdr, 0, 1)
    record = read_record(adata, DIFFERENTIAL_EXPRESSION, key)
    table = select_rows(record, group, condition)
    if gene_symbols is not None:
        table["names"] = get_gene_symbols(adata, table["names"].to_numpy(object), gene_symbols)
    panels = list(table.groupby(["group", "condition"], observed=True))
    if len(panels) > (max_panels := _MAX_PANELS if ax is None else 1):
        raise ValueError(f"{len(panels)} comparisons exceed {max_panels} panel(s). Select with group and condition.")
    axes = [get_axes(ax, (4.6, 4))] if len(panels) == 1 else create_panels(len(panels), (3.4, 3.1))
    for panel, ((group_name, condition_name), rows) in zip(axes, panels, strict=True):
        _draw_volcano(panel, rows, n_genes, fdr)
        panel.set_title(escape_text(group_name), fontsize="medium")
        panel.set_xlabel(escape_text(f"log2 fold change, {condition_name} / {record['params']['reference']}"))
    return return_plot(axes[0] if len(axes) == 1 else axes, show, return_fig=return_fig)


def _draw_volcano(ax: Axes, rows: pd.DataFrame, n_genes: int, fdr: float) -> None:
    x, y = rows["logfoldchanges"].to_numpy(), -np.log10(np.maximum(rows["pvals"].to_numpy(), 1e-300))
    is_significant = rows["pvals_adj"].to_numpy() < fdr
    x_max, y_max = 1.8 * max(np.abs(x).max(), 0.1), 1.18 * max(y.max(), 1)
    ax.scatter(x[~is_significant], y[~is_significant], s=5, c=MISSING, linewidths=0, rasterized=True)
    labeled = np.flatnonzero(is_significant)[:n_genes]
    for sign, color, direction, side in ((-1, "tab:blue", "down", "left"), (1, "tab:red", "up", "right")):
        is_drawn = is_significant & (sign * x > 0)
        ax.scatter(x[is_drawn], y[is_drawn], s=7, c=color, linewidths=0, rasterized=True)
        count = f"{is_drawn.sum():,} {direction}"
        ax.text(0.5 + 0.48 * sign, 0.99, count, color=color, size="small", ha=side, va="top", transform=ax.transAxes)
        label_y = np.inf
        for index in labeled[is_drawn[labeled]]:  # in descending order of y, so each label goes below the last
            label_y = min(y[index], label_y - _LABEL_HEIGHT * y_max)
            ax.annotate(
                escape_text(rows["names"].iloc[index]),
                (x[index], y[index]),
                (sign * (np.abs(x[is_drawn]).max() + 2 * _LEADER_LENGTH * x_max), label_y),
                size="x-small",
                ha="left" if sign > 0 else "right",
                va="center",
                arrowprops={"arrowstyle": "-", "lw": 0.4, "color": "gray", "relpos": (sign < 0, 0.5), "shrinkA": 0},
            )
    ax.set(xlim=(-x_max, x_max), ylim=(0, y_max), ylabel="−log10 p")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(visible=False)


@public_function
def composition(
    adata: AnnData,
    *,
    groups: Any = None,
    fdr: float = 0.05,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot each cell type's percentage in every sample, by condition.

    A point is a sample, and a bar is the mean of a condition. In a paired design, lines join a subject's samples.

    Parameters
    ----------
    adata
        With results of :func:`~scanpy_sam.tl.differential_abundance`.
    groups
        The cell types to draw. By default all.
    fdr
        A condition whose false discovery rate is below this is labelled with it.
    key
        The ``key_added`` of the call.

    Returns
    -------
    The figure with ``return_fig=True``; otherwise the axes, unless the plot is shown.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> types = np.random.default_rng(0).choice(list("ABC"), 600)
    >>> adata = AnnData(obs={"type": types, "mouse": np.arange(600) // 100, "drug": np.arange(600) // 300})
    >>> sam.tl.differential_abundance(adata, "type", condition_key="drug", sample_key="mouse", reference=0)
    >>> ax = sam.pl.composition(adata, show=False)
    """
    _anndata.check_range("fdr", fdr, 0, 1)
    record = read_record(adata, DIFFERENTIAL_ABUNDANCE, key)
    params, results, has_cells = record["params"], record["results"], record["counts"].any(axis=1)
    labels = _anndata.Labels(params["groupby"], np.zeros(0, int), list(results["group"].cat.categories))
    selected = labels.find_all(groups, "groups") or list(range(len(labels.names)))
    samples, counts = record["samples"][has_cells], record["counts"][has_cells]
    percentages = 100 * counts[:, selected] / counts.sum(axis=1, keepdims=True)
    conditions, codes = list(samples["condition"].cat.categories), samples["condition"].cat.codes.to_numpy()
    width, subjects = 0.8 / len(conditions), pd.factorize(samples["subject"], sort=True)[0]
    centers = np.arange(len(selected)) + width * (np.arange(len(conditions))[:, None] - (len(conditions) - 1) / 2)
    x = centers[codes] + 0.4 * width * ((subjects[:, None] + 0.5) / (subjects.max() + 1) - 0.5)
    names = [labels.names[code] for code in selected]
    size = min(2.5 + 0.3 * centers.size, 30), 3.4 + 0.05 * min(max(map(len, names)), 40)
    ax = get_axes(ax, size)
    for subject in np.flatnonzero(np.bincount(subjects) > 1):
        ax.plot(x[subjects == subject], percentages[subjects == subject], color=MISSING, linewidth=0.6, zorder=1)
    for code, (condition, color) in enumerate(zip(conditions, _get_colors(adata, params, conditions), strict=True)):
        if not (is_drawn := codes == code).any():
            continue
        ax.scatter(x[is_drawn], percentages[is_drawn], s=14, c=color, linewidths=0, label=escape_text(condition))
        ax.hlines(percentages[is_drawn].mean(axis=0), centers[code] - 0.45 * width, centers[code] + 0.45 * width, color)
        significant = results[(results["condition"] == condition) & (results["pvals_adj"] < fdr)]
        for name, value in zip(significant["group"], significant["pvals_adj"], strict=True):
            if name in names:
                anchor = centers[code, names.index(name)], percentages[:, names.index(name)].max()
                text = f"FDR {value:.1g}"
                ax.annotate(text, anchor, (0, 5), textcoords="offset points", size="x-small", ha="center", rotation=90)
    # The axis is linear below one cell of the median sample, so that zeros can be drawn.
    one_cell = 10 ** np.ceil(np.log10(100 / np.median(counts.sum(axis=1))))
    ax.set_yscale("symlog", linthresh=one_cell, linscale=0.4)
    ax.set(ylabel="% of the sample's cells", ylim=(-0.2 * one_cell, 4 * percentages.max() + one_cell))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_xticks(range(len(names)), map(escape_text, names), rotation=45, ha="right", rotation_mode="anchor")
    ax.legend(title=escape_text(params["condition_key"]), frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(visible=False)
    return return_plot(ax, show, return_fig=return_fig)


def _get_colors(adata: AnnData, params: dict[str, Any], conditions: list[str]) -> list[str]:
    """Scanpy's colors of the conditions, if ``adata`` still has them all."""
    key = params["condition_key"]
    colors = get_label_colors(adata, key) if key in adata.obs and adata.obs[key].notna().any() else {}
    return [colors[name] for name in conditions] if set(conditions) <= set(colors) else get_palette(len(conditions))
