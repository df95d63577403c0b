"""Figures of RSEC: the clusterings, their co-clustering, and silhouettes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator

from .... import _anndata
from ...._anndata import public_function
from ...._anndata.clusters import read_clustered_embedding, read_clusters
from ...._numerics.partitions import count_overlaps
from ...._numerics.silhouette import compute_silhouette_from_points
from ...._parallel import limit_threads
from ...._plotting.figures import escape_text, get_axes, get_label_colors, get_palette, return_plot
from .. import storage
from ..solver import tight

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

_UNASSIGNED = (1.0, 1.0, 1.0)


@public_function
def clusterings(
    adata: AnnData,
    keys: str | Sequence[str] | None = None,
    *,
    key: str = storage.KEY,
    max_cells: int = 5000,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw clusterings of the same cells as rows, with matched colours. Unassigned cells are white.

    The first row orders the cells. A cluster takes the colour of the one above that it overlaps most.

    Parameters
    ----------
    adata
        Annotated data.
    keys
        Columns of ``obs`` and names of candidates. By default the result of RSEC, its consensus and its clusterings.
    key
        The ``key_added`` of the run.
    max_cells
        Larger data are thinned evenly to this many cells.

    Returns
    -------
    The figure if ``return_fig``, else the axes unless they are shown.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> sam.tl.rsec(adata)
    >>> ax = sam.pl.clusterings(adata, show=False)
    """
    if keys is None:
        keys = [*_list_result_keys(adata, key), *storage.read_votes(adata, key)]
    rows = _read_rows(adata, [keys] if isinstance(keys, str) else list(keys), key)
    codes = rows.to_numpy()[_order_cells(rows.to_numpy(), max_cells)]
    ax = get_axes(ax, (10, 1 + 0.22 * rows.shape[1]))
    image = _match_colors(codes, _get_colors(adata, rows.columns[0]))
    ax.imshow(image, aspect="auto", interpolation="nearest")
    ax.hlines(np.arange(len(image) - 1) + 0.5, -0.5, len(codes) - 0.5, color="white", linewidth=1)
    ax.set_yticks(range(len(image)), [escape_text(name) for name in rows], fontsize="small")
    ax.set(xticks=[], xlabel=_format_cell_count(len(codes), adata.n_obs))
    ax.grid(False)
    return return_plot(ax, show, return_fig=return_fig)


@public_function
def coclustering(
    adata: AnnData,
    groupby: str | Sequence[str] | None = None,
    *,
    key: str = storage.KEY,
    max_cells: int = 1500,
    cmap: str = "Blues",
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw how often each pair of cells is clustered together, under colour bars of their clusters.

    Parameters
    ----------
    adata
        Annotated data after :func:`~scanpy_sam.tl.rsec` or one of its first two steps.
    groupby
        Columns of ``obs`` that order the cells. By default the result of RSEC and its consensus.
    key
        The ``key_added`` of the run.
    max_cells
        Larger data are thinned evenly to this many cells.
    cmap
        Colour map.

    Returns
    -------
    The figure if ``return_fig``, else the axes unless they are shown.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> sam.tl.rsec(adata)
    >>> ax = sam.pl.coclustering(adata, show=False)
    """
    votes = storage.read_votes(adata, key).to_numpy()
    names = (
        _list_result_keys(adata, key) if groupby is None else [groupby] if isinstance(groupby, str) else list(groupby)
    )
    bars = [read_clusters(adata, name).codes for name in names]
    cells = _order_cells(np.column_stack([*bars, votes]), max_cells)
    _anndata.require_memory(40 * len(cells) ** 2, f"A heatmap of {len(cells):,} cells", "Lower max_cells.")
    with limit_threads():
        frequencies = tight.compute_coclustering(votes[cells])
    ax = get_axes(ax, (7.5, 6))
    heatmap = ax.imshow(frequencies, cmap=cmap, vmin=0, vmax=1)
    ax.figure.colorbar(heatmap, ax=ax, shrink=0.6, label="Share of clusterings together")
    ax.set(xticks=[], yticks=[], xlabel=_format_cell_count(len(cells), adata.n_obs))
    ax.grid(False)
    if names:
        strip = ax.inset_axes((0, 1.01, 1, 0.035 * len(names)))
        image = [_map_colors(bar[cells], _get_colors(adata, name)) for bar, name in zip(bars, names, strict=True)]
        strip.imshow(np.array(image), aspect="auto", interpolation="nearest")
        strip.set_yticks(range(len(names)), [escape_text(name) for name in names], fontsize="small")
        strip.set_xticks([])
        strip.grid(False)
    return return_plot(ax, show, return_fig=return_fig)


@public_function
def silhouettes(
    adata: AnnData,
    groupby: str | None = None,
    *,
    kind: Literal["cells", "candidates"] | None = None,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    key: str = storage.KEY,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw the silhouette widths of the cells in each cluster, or the mean width of each candidate against k.

    Cells' widths use Euclidean distance, after scaling cells to unit length if the metric is an angle. On large
    data, distances to a cluster are averaged over a sample of its cells.

    Parameters
    ----------
    adata
        Annotated data.
    groupby
        A column of ``obs``, or the name of a candidate. By default the result of RSEC.
    kind
        ``"cells"`` or ``"candidates"``. By default the first, unless there are only candidates.
    use_rep, n_pcs
        The embedding. By default that of the run, else ``X_sam``, else ``X_pca``.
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
    >>> ax = sam.pl.silhouettes(adata, show=False)
    """
    _anndata.check_option("kind", kind, ("cells", "candidates", None))
    if kind == "candidates" or (kind is None and groupby is None and key not in adata.obs):
        table = storage.read_section(adata, key, storage.CANDIDATES, "sam.tl.rsec_cluster_many(adata)")
        return return_plot(_draw_candidates(table, get_axes(ax, (6.5, 4))), show, return_fig=return_fig)
    groupby = groupby or key
    codes = _read_rows(adata, [groupby], key).to_numpy()[:, 0]
    points = read_clustered_embedding(adata, storage.read_run(adata, key).params, use_rep, n_pcs).values
    present = np.unique(codes[codes >= 0])
    with limit_threads():
        limit = max(100, 5000 // max(len(present), 1)) if adata.n_obs > 5000 else None
        widths = compute_silhouette_from_points(points, codes, max_per_cluster=limit)
    names = read_clusters(adata, groupby).names if groupby in adata.obs else range(codes.max() + 1)
    colors = _get_colors(adata, groupby) or get_palette(len(names))
    ax = get_axes(ax, (6, max(3.5, 1 + 0.17 * len(present))))
    for row, code in enumerate(present):
        cluster_widths = np.sort(widths[codes == code])[::-1]
        cluster_widths = np.repeat(cluster_widths[:: -(-len(cluster_widths) // 500)], 2)
        heights = row - 0.45 + 0.9 * ((np.arange(len(cluster_widths)) + 1) // 2) / (len(cluster_widths) // 2)
        ax.fill_betweenx(heights, cluster_widths, color=colors[code], linewidth=0)
    labels = [f"{escape_text(names[code])} ({np.count_nonzero(codes == code):,})" for code in present]
    ax.set_yticks(range(len(present)), labels, fontsize="small")
    mean = widths[codes >= 0].mean() if len(present) else 0.0
    ax.axvline(0, color="black", linewidth=0.8)
    ax.axvline(mean, color="black", linestyle="--", linewidth=0.8)
    ax.set(xlabel=f"Silhouette width (mean {mean:.2f})", ylabel=f"{escape_text(groupby)} (cells)")
    ax.set_ylim(max(len(present), 1) - 0.4, -0.6)
    ax.grid(False)
    return return_plot(ax, show, return_fig=return_fig)


def _draw_candidates(table: pd.DataFrame, ax: Axes) -> Axes:
    varying = [column for column in ("method", "n_pcs", "alpha", "beta") if table[column].nunique() > 1]
    for values, rows in table.sort_values("k").groupby(varying, observed=True) if varying else [((), table)]:
        label = ", ".join(f"{column}={value}" for column, value in zip(varying, values, strict=True))
        ax.plot(*rows.sort_values("k")[["k", "silhouette"]].to_numpy().T, marker="o", label=escape_text(label))
    ax.set(xlabel="k", ylabel="Mean silhouette width")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if varying:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    return ax


def _list_result_keys(adata: AnnData, key: str) -> list[str]:
    return [name for name in (key, storage.get_unmerged_key(key)) if name in adata.obs]


def _read_rows(adata: AnnData, names: list[str], key: str) -> pd.DataFrame:
    """Codes of candidates and of columns of ``obs``."""
    if not names:
        raise ValueError("keys is empty: name columns of adata.obs, or candidates.")
    table = storage.read_run(adata, key).clusterings
    stored = {} if table is None else {name: table[name].to_numpy() for name in names if name in table}
    return pd.DataFrame(
        {n: stored[n] if n in stored and n not in adata.obs else read_clusters(adata, n).codes for n in names}
    )


def _order_cells(codes: np.ndarray, limit: int) -> np.ndarray:
    """At most ``limit`` cells, sorted by each column in turn with the unassigned last."""
    _anndata.check_min_integer("max_cells", limit, 1)
    order = np.lexsort(np.where(codes < 0, codes.max(initial=0) + 1, codes).T[::-1])
    return order if len(order) <= limit else order[np.arange(limit) * len(order) // limit]


def _format_cell_count(shown: int, total: int) -> str:
    return f"{total:,} cells" if shown == total else f"{shown:,} of {total:,} cells"


def _get_colors(adata: AnnData, name: str) -> list[str]:
    """Scanpy's colours of a column of ``obs``, by code; none for a candidate."""
    names = read_clusters(adata, name).names if name in adata.obs else []
    label_colors = get_label_colors(adata, name) if names else {}
    return [label_colors[label] for label in names]


def _map_colors(codes: np.ndarray, colors: Sequence[str]) -> np.ndarray:
    return np.array([*map(to_rgb, colors), _UNASSIGNED])[codes]


def _match_colors(codes: np.ndarray, first: list[str]) -> np.ndarray:
    """Rows × cells × RGB. Each row's clusters are matched, one to one, to the colours that their cells have above."""
    from scipy.optimize import linear_sum_assignment

    n_colors = max(int(codes.max(initial=0)) + 1, len(first))
    used_colors = _map_colors(np.arange(len(first) + 1), first)
    others = dict.fromkeys(get_palette(n_colors) + get_palette(102))
    colors = [*first, *(c for c in others if np.linalg.norm(used_colors - to_rgb(c), axis=1).min() > 0.2)]
    colors = [colors[i % len(colors)] for i in range(n_colors)]
    rows = [codes[:, 0]]
    for column in codes.T[1:]:
        scores = np.zeros((column.max() + 1, n_colors))
        # The first row decides, and the previous one settles the colours of the further pieces of a split cluster.
        for above, weight in ((rows[0], 1), (rows[-1], 0.3)):
            shared = count_overlaps(column, above)
            scores[:, : shared.shape[1]] += weight * shared
        scores[:, : rows[0].max() + 1] -= 0.01  # without any overlap, prefer a colour that the first row lacks
        rows.append(np.append(linear_sum_assignment(scores, maximize=True)[1], -1)[column])
    return _map_colors(np.array(rows), colors)
