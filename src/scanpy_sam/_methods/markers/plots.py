"""The marker heatmap."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.collections import LineCollection

from ... import _anndata
from ..._anndata import public_function
from ..._plotting.figures import escape_text, get_axes, return_plot
from .storage import MarkerTable, read_markers
from .tables import get_gene_symbols, select_contrasts

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

_MAX_CONTRASTS, _MAX_ROWS, _LABEL_WIDTH = 120, 2000, 22


@public_function
def marker_heatmap(
    adata: AnnData,
    *,
    groups: Any = None,
    n_genes: int | None = None,
    key: str | None = None,
    gene_symbols: str | None = None,
    scale: bool = True,
    cmap: Any = "viridis",
    figsize: tuple[float, float] | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw each group's mean expression of the best genes, in one block of rows for each contrast.

    For pairs and dendrogram nodes, a red frame marks the first side of the contrast and a white frame the second.

    Parameters
    ----------
    adata
        With results of :func:`~scanpy_sam.tl.markers`.
    groups
        The contrasts to draw, as in :func:`~scanpy_sam.get.markers`. By default all; where there are more than 120
        pairs, the 60 whose best genes separate them least.
    n_genes
        Genes for each contrast. By default, as many as stay legible.
    key
        The ``key_added`` of the call.
    gene_symbols
        A column of ``var`` that labels the genes.
    scale
        Whether each gene runs from 0 in its lowest group to 1 in its highest. Otherwise, mean log2 expression.
    cmap, figsize, ax
        As in Matplotlib.

    Returns
    -------
    The figure with ``return_fig=True``; otherwise the axes, unless the plot is shown.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> adata = AnnData(np.random.default_rng(0).poisson(5, (60, 40)), obs={"type": list("ABC") * 20})
    >>> sam.tl.markers(adata, "type", contrast="dendrogram")
    >>> ax = sam.pl.marker_heatmap(adata, n_genes=4, show=False)
    """
    table, params = read_markers(adata, key)
    selected, title = select_contrasts(table, params["groupby"], groups, "groups"), ""
    if groups is None and params["contrast"] == "pairs" and len(selected) > _MAX_CONTRASTS:
        title = f"The {_MAX_CONTRASTS // 2} closest of {len(selected):,} pairs"
        selected = np.sort(np.argsort(np.abs(table.scores[:, 0]), kind="stable")[: _MAX_CONTRASTS // 2])
    elif groups is None and params["contrast"] == "one_vs_all":
        selected = np.argsort(table.contrasts[:, table.group_order].argmax(axis=1))
    genes = _select_top_genes(table, selected, n_genes)
    names = table.gene_names if gene_symbols is None else get_gene_symbols(adata, table.gene_names, gene_symbols)
    values = table.means[np.ix_(table.group_order, genes.ravel())].T
    if scale:
        values = (values - values.min(axis=1, keepdims=True)) / np.maximum(np.ptp(values, axis=1, keepdims=True), 1e-6)

    n_rows, n_groups = values.shape
    size = 8 if max(n_rows, 2 * n_groups) <= 80 else 6.5
    group_names = [escape_text(_truncate_label(name)) for name in table.group_names[table.group_order]]
    margin = max(map(len, group_names)) * size / 110  # inches that a label takes
    width = 3.5 + 1.5 * margin + np.clip(n_groups * size / 60, 2.5, 30)
    ax = get_axes(ax, figsize or (width, 1.2 + margin * (1 + (n_rows > 60)) + n_rows * size / 62))
    image = ax.imshow(values, aspect="auto", cmap=cmap, interpolation="nearest")
    is_horizontal = n_groups <= 25 and max(map(len, group_names)) <= 2
    ax.set_xticks(range(n_groups), group_names, fontsize=size, rotation=0 if is_horizontal else 90)
    ax.set_yticks(range(n_rows), [escape_text(name) for name in names[genes.ravel()]], fontsize=size)
    ax.tick_params(length=0, labeltop=n_rows > 60)
    ax.grid(visible=False)
    ax.set(xlabel=escape_text(params["groupby"]), title=title)
    if params["contrast"] != "F":
        _mark_blocks(ax, table, selected, genes.shape[1], size, frames=params["contrast"] in {"pairs", "dendrogram"})
    label = "mean expression, scaled per gene" if scale else "mean log2 expression"
    shrink = min(1, 25 / n_rows)
    bar = ax.figure.colorbar(image, ax=ax, shrink=shrink, aspect=20, anchor=(0, 1), pad=0.02)
    bar.set_label(label, size=8)
    bar.ax.tick_params(labelsize=8)
    return return_plot(ax, show, return_fig=return_fig)


def _select_top_genes(table: MarkerTable, selected: np.ndarray, n_genes: int | None) -> np.ndarray:
    """Contrasts × genes, with those higher on the first side on top; for F, by the group in which they peak."""
    if n_genes is None:
        n_genes = max(60 // len(selected), 2 if len(selected) <= 80 else 1)
        n_genes = min(n_genes, 10 if len(selected) > 1 else 40)
    _anndata.check_min_integer("n_genes", n_genes, 1)
    genes, scores = table.genes[selected, :n_genes], table.scores[selected, :n_genes]
    if genes.size > _MAX_ROWS:
        raise ValueError(f"{genes.size:,} rows are too many to draw. Lower n_genes, or choose some groups.")
    if not table.contrasts.any():
        scores = -table.means[np.ix_(table.group_order, genes[0])].argmax(axis=0)[None]
    return np.take_along_axis(genes, np.argsort(-scores, axis=1, kind="stable"), axis=1)


def _mark_blocks(ax: Axes, table: MarkerTable, selected: np.ndarray, height: int, size: float, *, frames: bool) -> None:
    edges = np.arange(len(selected) + 1) * height - 0.5
    ax.hlines(edges[1:-1], -0.5, len(table.group_names) - 0.5, color="white", linewidth=0.4)
    labels = [
        " vs ".join(_format_side(table.group_names[side]) for side in (row > 0, row < 0))
        if frames
        else _truncate_label(name)
        for name, row in zip(table.contrast_names[selected], table.contrasts[selected], strict=True)
    ]
    right = ax.secondary_yaxis("right")
    right.set_yticks(edges[:-1] + height / 2, [escape_text(label) for label in labels], fontsize=size)
    right.tick_params(length=0)
    for sign, color in ((-1, "white"), (1, "red")) if frames else ():
        boxes = []
        for top, row in zip(edges, table.contrasts[np.ix_(selected, table.group_order)], strict=False):
            runs = np.flatnonzero(np.diff(sign * row > 0, prepend=False, append=False)).reshape(-1, 2) - 0.5
            bottom = top + height
            boxes += [[(a, top), (b, top), (b, bottom), (a, bottom), (a, top)] for a, b in runs]
        ax.add_collection(LineCollection(boxes, colors=color, linewidths=1.2, zorder=3), autolim=False)


def _format_side(names: np.ndarray) -> str:
    joined = ", ".join(names)
    return _truncate_label(joined) if len(names) == 1 or len(joined) <= _LABEL_WIDTH else f"{len(names)} groups"


def _truncate_label(name: str) -> str:
    """Cut from the middle, since long labels often differ only at one end."""
    return name if len(name) <= 2 * _LABEL_WIDTH else f"{name[: _LABEL_WIDTH - 1]}…{name[-_LABEL_WIDTH:]}"
