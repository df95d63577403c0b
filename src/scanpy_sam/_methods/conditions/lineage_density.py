"""The distribution of each sample's cells along lineages, and among them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.lines import Line2D
from scipy.ndimage import gaussian_filter1d

from ..._anndata import Labels, public_function
from ..._plotting import figures
from ..._plotting.figures import escape_text
from ..gam.plots.styles import get_stored_colors
from .lineage_abundance import read_record
from .lineage_tables import lineage_abundance

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData
    from matplotlib.axes import Axes


@public_function
def lineage_density(
    adata: AnnData,
    lineages: Any = None,
    *,
    key: str = "lineage_abundance",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw the density of cells along each lineage, with a thin line per sample and a thick one per condition.

    With several lineages, a last panel shows each sample's fate fractions. The smallest adjusted p-value of each
    lineage is printed.

    Parameters
    ----------
    adata
        With the results of :func:`~scanpy_sam.tl.lineage_abundance`.
    lineages
        Only these, by name.
    key
        The ``key_added`` of that call.
    ax
        Axes to draw a single lineage on.

    Returns
    -------
    Unless shown: the axes, a list of them for several panels, or the figure.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> adata = sam.datasets.branching(600, 20)
    >>> adata.obs["mouse"], adata.obs["drug"] = np.arange(600) % 6, np.arange(600) % 2
    >>> lineages = {"pseudotime": "true_time", "weights": "true_weights"}
    >>> sam.tl.lineage_abundance(adata, condition_key="drug", sample_key="mouse", **lineages)
    >>> len(sam.pl.lineage_density(adata, show=False))
    3
    """
    record, table = read_record(adata, key), lineage_abundance(adata, key=key)
    names, conditions = (list(map(str, record[field])) for field in ("lineages", "conditions"))
    indices = Labels(key, np.arange(len(names)), names).find_all(lineages, "lineages") or list(range(len(names)))
    if ax is not None and len(indices) > 1:
        raise ValueError(f"ax takes one lineage, and there are {len(indices)}. Name one with lineages=..., or omit ax.")
    colors = get_stored_colors(adata, record["params"]["condition_key"], conditions)
    n_panels = len(indices) + (len(indices) > 1)
    panels = [ax] if ax is not None else figures.create_panels(n_panels, (3.6, 2.9))
    for panel, index in zip(panels, indices, strict=False):
        _draw_densities(panel, record, index, colors)
        title = f"lineage {escape_text(names[index])}\n{_format_pvalue(table, 'progression', names[index])}"
        panel.set_title(title)
    if len(indices) > 1:
        _draw_fate_fractions(panels[-1], record, indices, colors)
        labels = [f"{escape_text(names[index])}\n{_format_pvalue(table, 'fate', names[index])}" for index in indices]
        panels[-1].set_xticks(range(len(indices)), labels, size="small", rotation=90 * (len(indices) > 3))
    handles = [Line2D([], [], color=c, lw=2, label=escape_text(n)) for n, c in zip(conditions, colors, strict=True)]
    title = escape_text(record["params"]["condition_key"])
    if ax is None:
        panels[0].figure.legend(handles=handles, title=title, frameon=False, loc="outside right center")
    else:
        ax.legend(handles=handles, title=title, frameon=False)
    return figures.return_plot(panels[0] if len(panels) == 1 else panels, show, return_fig=return_fig)


def _format_pvalue(table: pd.DataFrame, test: str, lineage: str) -> str:
    value = table.loc[(table["test"] == test) & (table["group"] == lineage), "pvals_adj"].min()
    return "not tested" if np.isnan(value) else f"FDR {value:.2g}"


def _draw_densities(ax: Axes, record: Mapping[str, Any], lineage: int, colors: list[str]) -> None:
    histograms, edges = record["histograms"][lineage], record["edges"][lineage]
    totals, centers = histograms.sum(axis=1), (edges[1:] + edges[:-1]) / 2
    for code, color in enumerate(colors):
        rows = (record["samples"]["condition"] == code) & (totals >= 1)
        if rows.any():
            densities = gaussian_filter1d(histograms[rows] / totals[rows, None] / np.diff(edges), 2, axis=1)
            ax.plot(centers, densities.T, color=color, lw=0.6, alpha=0.5)
            ax.plot(centers, densities.mean(axis=0), color=color, lw=2.5, zorder=3)
    ax.set(xlabel="pseudotime", ylabel="density of cells", ylim=(0, None))


def _draw_fate_fractions(ax: Axes, record: Mapping[str, Any], lineages: list[int], colors: list[str]) -> None:
    width = 0.8 / len(colors)
    for code, color in enumerate(colors):
        fractions = record["fate_fractions"][lineages][:, record["samples"]["condition"] == code]
        centers = np.arange(len(lineages)) - 0.4 + (code + 0.5) * width
        offsets = np.linspace(-0.4, 0.4, fractions.shape[1] + 2)[1:-1] * width
        ax.scatter(centers[:, None] + offsets, fractions, s=14, color=color, lw=0, clip_on=False)
        ax.hlines(np.ma.masked_invalid(fractions).mean(axis=1), centers - 0.45 * width, centers + 0.45 * width, color)
    ax.set(title="fate choice", xlabel="lineage", ylabel="fraction of committed cells", ylim=(0, None))
