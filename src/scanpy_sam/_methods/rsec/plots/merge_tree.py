"""The tree over RSEC's clusters."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy

from ...._anndata import match_labels, public_function
from ...._numerics.dendrogram import Dendrogram
from ...._plotting.figures import MISSING, escape_text, get_axes, get_label_colors, get_palette, return_plot
from .. import storage

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

_MAX_LABELED_LEAVES = 80


@public_function
def merge_tree(
    adata: AnnData,
    *,
    key: str = storage.KEY,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw the tree over the clusters, with the adjusted p-value of each split.

    Merged branches are dashed, in the colour of the cluster that they became. A split that follows a batch
    column is labelled with it. With a number as ``cutoff``, the labels are the fractions of differential genes. Branch
    lengths carry no meaning. Above 80 clusters, the leaves and nodes within a merged branch get no labels.

    Parameters
    ----------
    adata
        Annotated data after :func:`~scanpy_sam.tl.rsec` or :func:`~scanpy_sam.tl.rsec_merge`.
    key
        The ``key_added`` of the run.

    Returns
    -------
    The figure if ``return_fig``, else the axes unless they are shown.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> sam.tl.rsec(adata)
    >>> ax = sam.pl.merge_tree(adata, show=False)
    """
    fit = storage.read_section(adata, key, storage.MERGE, "sam.tl.rsec_merge(adata)")
    tree, groups, count = Dendrogram(np.asarray(fit["linkage"])), fit["merged_into"], len(fit["clusters"])
    stored_names = [str(group) for group in range(max(groups, default=-1) + 1)]
    names = match_labels(adata, fit.get("labels"), key=key, names=stored_names, call="sam.tl.rsec_merge(adata)").names
    label_colors = get_label_colors(adata, key) if key in adata.obs and adata.obs[key].notna().any() else {}
    fallback_colors = get_palette(max(groups, default=0) + 1)
    colors = [label_colors.get(names[group], fallback_colors[group]) if group >= 0 else MISSING for group in groups]
    rows, labels, y = _layout_leaves(fit, tree.leaves[:count], names)
    x, y = np.zeros(2 * tree.n_clusters - 1), np.pad(y, (0, 2 * tree.n_clusters - 1 - count))
    children, nodes = tree.linkage[:, :2].astype(int), fit["nodes"][::-1]
    segments = []
    for node, (pair, merged) in enumerate(zip(children, nodes["merged"], strict=True), count):
        x[node], y[node] = x[pair].min() - (0.25 if merged and count > _MAX_LABELED_LEAVES else 1), y[pair].mean()
        segments.append(np.column_stack([x[[pair[0], node, node, pair[1]]], y[pair.repeat(2)]]))
        colors.append(colors[pair[0]] if merged else "black")
    ax = get_axes(ax, (float(np.clip(2.5 - 0.85 * x.min(), 6, 24)), 1.2 + 0.2 * max(y.max() + 1, 8)))
    styles = ["--" if merged else "-" for merged in nodes["merged"]]
    ax.add_collection(LineCollection(segments, colors=colors[count:], linestyles=styles or "-", linewidths=1.2))
    ax.scatter(x[:count], y[:count], 36 if count <= _MAX_LABELED_LEAVES else 9, colors[:count], marker="s", zorder=3)

    has_pvals = isinstance(fit["cutoff"], str) and "pvals_adj" in nodes and nodes["pvals_adj"].notna().any()
    inner = np.append(fit["nodes"]["merged"], False)[tree.parents[::-1]] & (count > _MAX_LABELED_LEAVES)
    text_transform = offset_copy(ax.transData, ax.figure, -2, 2, "points")  # type: ignore[arg-type]
    for node, row in zip((count + np.flatnonzero(~inner)).tolist(), nodes[~inner].itertuples(), strict=True):
        text = _format_pvalue(row.pvals_adj) if has_pvals else f"{row.share:.1%}"
        if confounder := getattr(row, "confounder", ""):
            text += f" ({escape_text(confounder)})"
        ax.text(x[node], y[node], text, transform=text_transform, ha="right", fontsize=7, in_layout=False)
    ax.set_yticks(rows, labels, fontsize="small")
    ax.set(xticks=[], xlim=(x.min() - 1, 0.15), ylim=(y.max() + 0.5, -0.5))
    title = f"Adjusted p-values; level {fit['level']}" if has_pvals else f"Differential genes; cutoff {fit['cutoff']}"
    ax.set_title(title, fontsize="medium")
    ax.tick_params(left=False, labelleft=False, labelright=True)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    lines = [Line2D([], [], color="black", label="kept apart"), Line2D([], [], color="gray", ls="--", label="merged")]
    ax.legend(handles=lines, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False, fontsize="small")
    return return_plot(ax, show, return_fig=return_fig)


def _format_pvalue(pvalue: float) -> str:
    return "<1e-10" if pvalue < 1e-10 else f"{pvalue:.0e}" if pvalue < 0.001 else f"{pvalue:.2g}"


def _layout_leaves(
    fit: dict[str, Any], leaves: list[int], names: list[str]
) -> tuple[list[float], list[str], np.ndarray]:
    """The heights and texts of the labels, and each leaf's height. In a large tree, merged leaves share a label."""
    groups, is_large = fit["merged_into"], len(leaves) > _MAX_LABELED_LEAVES
    rows, labels, heights, top = [], [], np.zeros(len(leaves)), 0.0
    for _, run in groupby(leaves, lambda leaf: groups[leaf] if is_large else leaf):
        members = list(run)
        heights[members] = top + np.arange(len(members)) / 3
        top = heights[members[-1]] + 1
        name = escape_text(fit["clusters"][members[0]]) if len(members) == 1 else f"{len(members)} clusters"
        rows.append(float(heights[members].mean()))
        labels.append(f"{name} → {escape_text([*names, 'unassigned'][groups[members[0]]])}")
    return rows, labels, heights
