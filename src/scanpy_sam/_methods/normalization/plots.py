"""Relative log expression."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_hex, to_rgb
from matplotlib.patches import Patch

from ... import _anndata
from ..._anndata import get_source, public_function
from ..._anndata.counts import read_values
from ..._matrix import Matrix, Transform, load_dense
from ..._numerics.order_statistics import compute_row_quantiles
from ..._numerics.sampling import sample_cells
from ..._parallel import limit_threads
from ..._plotting import figures

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_QUANTILE_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_MAX_LABELED_GROUPS = 40
_MAX_LUMINANCE = 0.72


@public_function
def rle(
    adata: AnnData,
    groupby: str | None = None,
    *,
    layer: str | None = None,
    mask_var: Any = None,
    units: _anndata.Units = "auto",
    max_cells: int = 500,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure | None:
    """Draw one box for each cell, of its genes' logarithms minus their medians over the cells.

    After a good normalisation the boxes are centred on zero and equally tall. Whiskers span 5% to 95%. Where most
    values are zero, so that the boxes would be flat, only the best-detected genes are used, and the label says so.

    Parameters
    ----------
    adata
        Logarithms; or counts, which are logged but not normalised.
    groupby
        ``obs`` column, such as the batch, by which cells are grouped and coloured.
    layer, units
        The matrix to read, and what it holds.
    mask_var
        The genes to use, such as housekeeping genes: names, a mask, or a Boolean ``var`` column.
    max_cells
        Use a random sample of at most this many cells.

    Returns
    -------
    The axes unless they are shown, or the figure with ``return_fig=True``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(60, 100)
    >>> sam.pp.log_normalize(adata, method="full_quantile")
    >>> ax = sam.pl.rle(adata, "batch", layer="normalized", show=False)
    """
    _anndata.check_min_integer("max_cells", max_cells, 2)
    labels = None if groupby is None else _anndata.read_labels(adata, groupby)
    codes = np.zeros(adata.n_obs, int) if labels is None else labels.codes
    genes = _anndata.read_gene_mask(adata, mask_var)
    cells = sample_cells([codes], np.ones(adata.n_obs, bool), max_cells, _anndata.create_generator(rng))
    _anndata.require_memory(24 * len(cells) * genes.sum(), f"Drawing {len(cells):,} cells", "Lower max_cells.")
    with limit_threads(n_jobs):
        expression = read_values(adata, layer, units, out_of_core=True)
        logs = (
            expression.matrix
            if expression.source.units == "log"
            else expression.matrix.with_transform(Transform(log=True))
        )
        values = load_dense(logs, cells, genes)
        # A corrected layer has no zeros left, so they are counted in the matrix that it came from.
        parent = _find_uncorrected_matrix(adata, layer) if expression.scan.n_negative else None
        detected = np.count_nonzero(values if parent is None else load_dense(parent, cells, genes), axis=0)
    values, label_suffix = _select_informative_genes(values, detected, select_detected=mask_var is None)
    values -= compute_row_quantiles(values.T.copy(), np.array([0.5])).T
    quantiles = compute_row_quantiles(values, _QUANTILE_LEVELS).T
    order = np.lexsort((quantiles[2], np.where(codes[cells] < 0, codes.max() + 1, codes[cells])))
    codes = codes[cells][order]

    colors = ["tab:blue"] if groupby is None else [*figures.get_label_colors(adata, groupby).values(), figures.MISSING]
    colors = [_limit_luminance(color) for color in colors]
    ax = figures.get_axes(ax, (9, 3.5))
    _draw_boxes(ax, quantiles[:, order], [colors[code] for code in codes])
    cell_label = "Cells" if len(cells) == adata.n_obs else f"{len(cells):,} of {adata.n_obs:,} cells"
    ax.set(
        xticks=[],
        xlabel=cell_label,
        ylabel=f"Relative log expression{label_suffix}",
        title=figures.escape_text(layer or "X"),
    )
    if labels is not None:
        _label_groups(ax, codes, [*labels.names, "missing"], colors)
        ax.set_xlabel(f"{cell_label}, by {figures.escape_text(groupby)}")
    return figures.return_plot(ax, show, return_fig=return_fig)


def _find_uncorrected_matrix(adata: AnnData, layer: str | None) -> Matrix | None:
    lineage = [layer]
    while (source := get_source(adata, "layers", lineage[-1])) and source.layer not in lineage:
        lineage.append(source.layer)
    array = adata.X if lineage[-1] is None else adata.layers.get(lineage[-1])
    return None if array is None else Matrix.from_array(array)


def _select_informative_genes(
    values: np.ndarray, detected: np.ndarray, *, select_detected: bool
) -> tuple[np.ndarray, str]:
    varies = np.ptp(values, axis=0) >= 1e-3
    if not varies.any():
        raise ValueError("None of these genes varies between cells, so there is no relative expression to draw.")
    detected = detected * varies
    if not select_detected or detected.sum() > len(values) * varies.sum() / 2:
        return values.compress(varies, 1), ""
    count = min(varies.sum(), max(50, np.count_nonzero(detected > len(values) / 2)))
    return values.take(np.argsort(-detected, kind="stable")[:count], 1), f"\n({count:,} best-detected genes)"


def _limit_luminance(color: str) -> str:
    """Darken ``color`` to ``_MAX_LUMINANCE``, so that a box without an outline is visible on white."""
    rgb = np.array(to_rgb(color))
    return to_hex(tuple(rgb * _MAX_LUMINANCE / max(rgb @ [0.3, 0.59, 0.11], _MAX_LUMINANCE)))


def _draw_boxes(ax: Axes, quantiles: np.ndarray, colors: list[str]) -> None:
    low, first, median, third, high = quantiles
    x = np.arange(len(median))
    half_width = 0.4 if len(x) <= 150 else 0.5
    for bottom, top, width, alpha in (
        (low, high, half_width / 4 if half_width < 0.5 else half_width, 0.3),
        (first, third, half_width, 1),
    ):
        corners = np.array([(x - width, bottom), (x + width, bottom), (x + width, top), (x - width, top)])
        boxes = PolyCollection(list(corners.transpose(2, 0, 1)), facecolors=colors, linewidths=0, alpha=alpha)
        boxes.set_antialiased(half_width < 0.5)
        ax.add_collection(boxes)
    median_segments = np.array([(x - half_width, median), (x + half_width, median)]).transpose(2, 0, 1)
    ax.add_collection(
        LineCollection(
            list(median_segments),
            colors="black",
            linewidths=1.5,
            capstyle="projecting" if half_width == 0.5 else "butt",
        )
    )
    ax.axhline(0, color="black", linewidth=0.6, linestyle=":")
    ax.autoscale_view()
    ax.set_xlim(-0.7, len(x) - 0.3)
    ax.grid(False)


def _label_groups(ax: Axes, codes: np.ndarray, names: list[str], colors: list[str]) -> None:
    present, starts, sizes = np.unique(codes, return_index=True, return_counts=True)
    if len(present) > _MAX_LABELED_GROUPS:
        return
    texts = [figures.escape_text(names[code]) for code in present]
    longest = max(map(len, texts))
    labels_overlap = longest > 80 * sizes.min() / len(codes)
    if labels_overlap and (longest > 8 or sizes.min() < len(codes) / 50):
        handles = [Patch(color=colors[code]) for code in present]
        legend_options: dict[str, Any] = {
            "loc": "center left",
            "bbox_to_anchor": (1, 0.5),
            "ncols": -(-len(texts) // 14),
        }
        ax.legend(handles, texts, frameon=False, fontsize="small", handlelength=1, **legend_options)
    else:
        ax.set_xticks(starts + (sizes - 1) / 2, texts, rotation=90 if labels_overlap else 0)
