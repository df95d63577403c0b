"""Slingshot's tree and curves on an embedding, and the order of clusters along each lineage."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from matplotlib import patheffects
from matplotlib.colors import to_rgb, to_rgba_array

from .... import _anndata
from ...._anndata import public_function
from ...._plotting import figures
from ...._plotting.arrows import draw_arrow
from ...._plotting.labels import LabelLayout
from .. import storage
from ..api import inputs
from ..solver.projection import PaddedCoordinates, interpolate_polyline
from ..solver.smoother import smooth_lineage
from .colors import get_lineage_colors
from .scatter import draw_cells, read_view

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

_TEXT_OUTLINE = [patheffects.withStroke(linewidth=2.5, foreground="white")]
_LINE_OUTLINE = [patheffects.withStroke(linewidth=4, foreground="black")]
_LABEL_OFFSET = 0.05
_ARROW_FRACTION = 0.04  # fraction of a curve that its arrow covers


@public_function
def slingshot_tree(
    adata: AnnData,
    basis: str | None = None,
    *,
    key: str = storage.KEY,
    color: str | None = None,
    projection: Literal["2d", "3d"] = "2d",
    dimensions: Sequence[int] | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
    **kwargs: Any,
) -> Any:
    """Draw the tree of clusters over the cells.

    Arrows point away from the roots, which are squares. An edge of a single lineage has its color, and each lineage
    ends in its name and support. After a bootstrap, edges show their support too. Dotted lines lead from clusters
    that are on no lineage to those that they were merged into.

    Parameters
    ----------
    adata
        The result of :func:`~scanpy_sam.tl.slingshot` or :func:`~scanpy_sam.tl.slingshot_lineages`.
    basis
        Any embedding, such as ``'umap'``. By default, the one that was fitted.
    key
        The ``key_added`` of that call.
    color
        An ``obs`` column or a gene. By default, the clusters.
    projection, dimensions
        Two or three dimensions, and which columns of the embedding, counted from 0.
    **kwargs
        Passed to :func:`scanpy.pl.embedding`.

    Returns
    -------
    The axes, unless shown; the figure with ``return_fig``.

    Examples
    --------
    >>> import scanpy as sc, scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 200)
    >>> sc.pp.log1p(adata)
    >>> sc.pp.pca(adata, n_comps=5)
    >>> sam.tl.slingshot_lineages(adata, "cluster", start="0")
    >>> ax = sam.pl.slingshot_tree(adata, show=False)
    """
    record, clusters = inputs.read_current_record(adata, key)
    basis, columns, points = read_view(adata, basis or record["params"]["use_rep"], projection, dimensions)
    options = {} if color else {"legend_loc": "none"}
    ax = draw_cells(adata, basis, columns, points, color, clusters.key, ax, options | kwargs)
    centers = {
        name: points[clusters.codes == i].mean(axis=0) for i, name in enumerate(clusters.names) if clusters.sizes[i]
    }
    paths, layout = storage.get_paths(record), LabelLayout(ax)
    lineage_colors = dict(zip(paths, get_lineage_colors(adata, list(paths), key), strict=True))
    roots, colors = {path[0] for path in paths.values()}, figures.get_label_colors(adata, clusters.key)
    for name, center in centers.items():
        shape = "square,pad=0.3" if name in roots else "round,pad=0.2,rounding_size=0.6"
        box = {"boxstyle": shape, "facecolor": "white", "edgecolor": colors[name], "linewidth": 1.5}
        layout.add_label(center, name, fontsize="small", fontweight="bold" if name in roots else "normal", bbox=box)
    for name, host in zip(clusters.names, record["hosts"], strict=True):
        if name != host and name in centers and host in centers:
            ax.plot(*np.column_stack([centers[name], centers[host]]), ":", color="black", zorder=3)
    for index, (name, path) in enumerate(paths.items()):
        if path[-1] in centers:
            support = f": {record['support']['support'].iloc[index]:.0%}" if "support" in record else ""
            _add_lineage_label(layout, centers[path[-1]], name + support, lineage_colors[name])
    for edge in record["edges"].to_dict("records"):
        if edge["source"] in centers and edge["target"] in centers:
            tail, head = centers[edge["source"]], centers[edge["target"]]
            names = [name for name, path in paths.items() if (edge["source"], edge["target"]) in pairwise(path)]
            style = {"color": lineage_colors[names[0]], "path_effects": _LINE_OUTLINE} if len(names) == 1 else {}
            draw_arrow(
                ax,
                tail,
                head,
                **{"color": "black", "linewidth": 2, "mutation_scale": 10, "shrinkB": 9, "zorder": 3} | style,
            )
            if "support" in edge:
                layout.add_label(
                    (tail + head) / 2, f"{edge['support']:.0%}", fontsize="x-small", path_effects=_TEXT_OUTLINE
                )
    return figures.return_plot(ax, show, return_fig=return_fig)


@public_function
def slingshot_curves(
    adata: AnnData,
    basis: str | None = None,
    *,
    key: str = storage.KEY,
    color: str | None = None,
    lineages: str | int | Sequence[str | int] | None = None,
    projection: Literal["2d", "3d"] = "2d",
    dimensions: Sequence[int] | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
    **kwargs: Any,
) -> Any:
    """Draw each lineage's curve over the cells in its color, with an arrow and its name at the end.

    On an embedding other than the fitted one, a curve is the smoothed position of its cells along pseudotime.

    Parameters
    ----------
    adata
        The result of :func:`~scanpy_sam.tl.slingshot`.
    basis
        Any embedding, such as ``'umap'``. By default, the one that was fitted.
    key
        The ``key_added`` of that call.
    color
        An ``obs`` column, such as ``'slingshot_pseudotime'``, or a gene. By default, the clusters; after a fit
        without ``groupby``, the pseudotime.
    lineages
        The names of the lineages to draw; all by default.
    projection, dimensions
        Two or three dimensions, and which columns of the embedding, counted from 0.
    **kwargs
        Passed to :func:`scanpy.pl.embedding`.

    Returns
    -------
    The axes, unless shown; the figure with ``return_fig``.

    Examples
    --------
    >>> import scanpy as sc, scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 200)
    >>> sc.pp.log1p(adata)
    >>> sc.pp.pca(adata, n_comps=5)
    >>> sam.tl.slingshot(adata, "cluster", start="0")
    >>> ax = sam.pl.slingshot_curves(adata, color="slingshot_pseudotime", projection="3d", show=False)
    """
    record, cells = inputs.read_current_record(adata, key, curves=True)[0], storage.read_pseudotimes(adata, key)
    selected, params = _select_lineages(cells.names, lineages), record["params"]
    basis, columns, points = read_view(adata, basis or params["use_rep"], projection, dimensions)
    is_fitted_view = (
        basis == params["use_rep"] and max(columns) < params["n_pcs"] and inputs.is_embedding_unchanged(adata, key)
    )
    if color is None and params["groupby"] == storage.get_segment_key(key):
        color = storage.get_pseudotime_key(key)
    ax = draw_cells(adata, basis, columns, points, color, params["groupby"], ax, kwargs)
    layout, lineage_colors = LabelLayout(ax), get_lineage_colors(adata, cells.names, key)
    curves, coordinates = inputs.read_curves(record), PaddedCoordinates(points)
    for i in selected:
        time, weights = cells.pseudotime[:, i], cells.weights[:, i]
        if not weights.any():
            continue
        if is_fitted_view:
            grid = np.linspace(np.nanmin(time), np.nanmax(time), 200)
            line = interpolate_polyline(
                grid, curves[i].pseudotime, (curves[i].points / storage.get_scales(record))[:, columns]
            )
        else:
            line = smooth_lineage(coordinates, time, weights)
        _add_lineage_label(layout, _draw_curve(ax, line, lineage_colors[i]), cells.names[i], lineage_colors[i])
    return figures.return_plot(ax, show, return_fig=return_fig)


@public_function
def lineage_order(
    adata: AnnData,
    *,
    key: str = storage.KEY,
    lineages: str | int | Sequence[str | int] | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Show where the cells of each cluster fall along each lineage.

    A lineage has one row for each of its clusters, in the tree's order, and one for its other cells. A line joins
    the clusters' medians, and runs backwards where the curve disagrees with the tree.

    Parameters
    ----------
    adata
        The result of :func:`~scanpy_sam.tl.slingshot`.
    key
        The ``key_added`` of that call.
    lineages
        The names of the lineages to draw; all by default.

    Returns
    -------
    The axes, unless shown; the figure with ``return_fig``.

    Examples
    --------
    >>> import scanpy as sc, scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 200)
    >>> sc.pp.log1p(adata)
    >>> sc.pp.pca(adata, n_comps=5)
    >>> sam.tl.slingshot(adata, "cluster", start="0")
    >>> ax = sam.pl.lineage_order(adata, show=False)
    """
    record, clusters = inputs.read_current_record(adata, key, curves=True)
    cells, paths = storage.read_pseudotimes(adata, key), list(storage.get_paths(record).values())
    lineage_colors = get_lineage_colors(adata, cells.names, key)
    selected, label_colors = _select_lineages(cells.names, lineages), figures.get_label_colors(adata, clusters.key)
    colors = to_rgba_array([*(label_colors.get(name, figures.MISSING) for name in clusters.names), figures.MISSING])
    ax = figures.get_axes(ax, (6.5, min(1 + 0.2 * sum(len(paths[i]) + 2 for i in selected), 60)))
    jitter, size = np.random.default_rng(0).uniform(-0.3, 0.3, adata.n_obs), figures.choose_point_size(4 * adata.n_obs)
    ticks: dict[int, str] = {}
    for i in selected:
        top, on, path = max(ticks, default=-2) + 2, cells.weights[:, i] > 0, paths[i]
        step = np.array([*(path.index(name) if name in path else len(path) for name in clusters.names), len(path)])
        time, rows = cells.pseudotime[on, i], top + step[clusters.codes[on]]
        ax.scatter(time, rows + jitter[on], size, colors[clusters.codes[on]], linewidths=0, rasterized=True)
        medians = pd.Series(time).groupby(rows).median().drop(top + len(path), errors="ignore")
        ax.plot(
            medians.to_numpy(),
            medians.index.to_numpy(),
            "o-",
            color=lineage_colors[i],
            markersize=4,
            linewidth=2,
            path_effects=_LINE_OUTLINE,
        )
        ticks |= dict(enumerate([*path, "other"] if top + len(path) in rows else path, top))
        title = figures.escape_text(f"Lineage {cells.names[i]}")
        ax.text(
            0.99,
            top,
            title,
            transform=ax.get_yaxis_transform(),
            ha="right",
            va="center",
            fontweight="bold",
            color=lineage_colors[i],
        )
        if top:
            ax.axhline(top - 1, color="gray", linewidth=0.5)
    ax.set_yticks(list(ticks), list(map(figures.escape_text, ticks.values())), fontsize="small")
    ax.set(xlabel="pseudotime", ylabel=figures.escape_text(clusters.key), ylim=(max(ticks) + 1, -1))
    ax.grid(False)
    return figures.return_plot(ax, show, return_fig=return_fig)


def _select_lineages(names: list[str], lineages: Any) -> list[int]:
    requested = list(dict.fromkeys(map(str, inputs.as_list(lineages)))) or names
    for name in requested:
        _anndata.check_option("lineages", name, names)
    return [names.index(name) for name in requested]


def _add_lineage_label(layout: LabelLayout, point: np.ndarray, text: str, color: str) -> None:
    box = {"boxstyle": "round,pad=0.2", "facecolor": color, "edgecolor": "black", "linewidth": 0.6}
    is_light = np.dot(to_rgb(color), [0.299, 0.587, 0.114]) > 0.55
    layout.add_label(point, text, fontsize="small", fontweight="bold", color="black" if is_light else "white", bbox=box)


def _draw_curve(ax: Axes, line: np.ndarray, color: str) -> np.ndarray:
    """Draw ``line`` with an arrow at its end, and return the position for its label."""
    along = np.append(0, np.cumsum(np.linalg.norm(np.diff(line, axis=0), axis=1)))
    arrow_start = min(int(np.searchsorted(along, (1 - _ARROW_FRACTION) * along[-1])), len(line) - 2)
    style: dict[str, Any] = {"color": color, "linewidth": 2.5, "path_effects": _LINE_OUTLINE}
    ax.plot(*line[: arrow_start + 1].T, zorder=3, **style)
    if along[-1] > 0:
        draw_arrow(ax, line[arrow_start], line[-1], zorder=4, **style)
    # The label lies beyond the arrow by a fraction of the axes, whatever the length of the curve.
    extents = np.ptp([getattr(ax, f"get_{axis}lim")() for axis in "xyz"[: line.shape[1]]], axis=1)
    direction = (line[-1] - line[arrow_start]) / extents
    position = line[-1] + _LABEL_OFFSET * extents * direction / (np.linalg.norm(direction) or 1)
    ax.plot(*position[:, None], alpha=0)  # text alone does not widen the axes
    return position
