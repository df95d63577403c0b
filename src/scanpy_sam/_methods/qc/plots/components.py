"""Figures of the components of ``pp.qc_pca``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata
from ...._anndata import get_required_result, public_function
from ...._numerics.correlation import compute_correlations
from ...._plotting.figures import escape_text, return_plot
from ..columns import read_qc
from ..storage import get_qc_pca_keys
from .batches import Batches, get_panels

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes


def _read_result(adata: AnnData, key: str | None) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    keys, call = (
        get_qc_pca_keys(key),
        "sam.pp.qc_pca(adata)" if key is None else f"sam.pp.qc_pca(adata, key_added={key!r})",
    )
    scores, expression = (
        np.asarray(get_required_result(adata, "obsm", name, call)) for name in (keys.scores, keys.expression)
    )
    return scores, expression, get_required_result(adata, "uns", keys.record, call)


def _parse_components(components: Sequence[int], counts: tuple[int, int]) -> tuple[int, int]:
    if np.shape(components) != (2,):
        raise ValueError(f"components must be two numbers, such as (1, 2); got {components!r}.")
    for component, count in zip(components, counts, strict=True):
        _anndata.check_option("Each of components", component, range(1, count + 1))
    return int(components[0]) - 1, int(components[1]) - 1


def _format_qc_label(record: dict[str, Any], component: int) -> str:
    return f"QC PC{component + 1} ({record['variance_ratio'][component]:.0%})"


def _label_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), [escape_text(name) for name in names], size="small")
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.grid(False)


@public_function
def qc_pcs(
    adata: AnnData,
    batch_key: str | None = None,
    *,
    components: Sequence[int] | None = None,
    key: str | None = None,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Show the cells on two components of :func:`~scanpy_sam.pp.qc_pca`, the first of them by batch, and the loadings.

    Parameters
    ----------
    adata
        Cells by genes.
    batch_key
        Column of ``obs`` that colours the cells.
    components
        Two QC components, counted from 1; by default the first two.
    key
        The ``key_added`` of the run.
    ax
        Three axes to draw on.

    Returns
    -------
    The axes if the figure is not shown, or the figure if it is asked for.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 100)
    >>> sam.pp.qc_pca(adata)
    >>> len(sam.pl.qc_pcs(adata, "batch", show=False))
    3
    """
    scores, _, record = _read_result(adata, key)
    count, batches, loadings = scores.shape[1], Batches(adata, batch_key), record["loadings"]
    first, second = _parse_components((1, min(2, count)) if components is None else components, (count, count))
    axes = get_panels(ax, 3, (max(4.2, batches.width), max(3.8, 1 + 0.19 * len(loadings))))
    batches.draw_points(axes[0], scores[:, first], scores[:, second], legend=False)  # the boxes are the legend
    axes[0].set(xlabel=_format_qc_label(record, first), ylabel=_format_qc_label(record, second))
    batches.draw_boxes(axes[1], scores[:, first], _format_qc_label(record, first))
    for offset, component, color in ((-0.2, first, "0.15"), (0.2, second, "0.7")):
        rows = np.arange(len(loadings)) + offset
        axes[2].barh(rows, loadings.iloc[:, component], 0.4, color=color, label=f"QC PC{component + 1}")
    axes[2].axvline(0, color="black", linewidth=0.6)
    axes[2].set_xlabel("Loading")
    axes[2].legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), fontsize="small")
    _label_rows(axes[2], loadings.index)
    return return_plot(axes, show, return_fig=return_fig)


@public_function
def qc_association(
    adata: AnnData,
    batch_key: str | None = None,
    *,
    components: Sequence[int] | None = None,
    key: str | None = None,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot a QC component against one of expression, and the correlation of each metric with each of those.

    The components are those of :func:`~scanpy_sam.pp.qc_pca`; the correlations are over the cells now in ``adata``.

    Parameters
    ----------
    adata
        Cells by genes.
    batch_key
        Column of ``obs`` that colours the cells.
    components
        The expression component and the QC component to plot, counted from 1. By default the pair that
        correlates most.
    key
        The ``key_added`` of the run.
    ax
        Two axes to draw on.

    Returns
    -------
    The axes if the figure is not shown, or the figure if it is asked for.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 100)
    >>> sam.pp.qc_pca(adata)
    >>> len(sam.pl.qc_association(adata, "batch", show=False))
    2
    """
    scores, expression, record = _read_result(adata, key)
    if components is None:
        strength = np.abs(record["pc_correlation"].to_numpy().T)
        components = [int(position) + 1 for position in np.unravel_index(strength.argmax(), strength.shape)]
    x, y = _parse_components(components, (expression.shape[1], scores.shape[1]))
    batches, metrics = Batches(adata, batch_key), read_qc(adata, record["loadings"].index)
    method = record["params"]["method"]
    correlations = compute_correlations(
        np.column_stack([metrics, scores[:, y]]), expression, ranks=method == "spearman"
    )
    table = np.abs(correlations[:-1])
    left, right = axes = get_panels(ax, 2, (5.6, max(4.0, 1.2 + 0.21 * len(table))))
    batches.draw_points(left, expression[:, x], scores[:, y], legend=True)
    left.set(
        xlabel=f"Expression PC{x + 1}",
        ylabel=_format_qc_label(record, y),
        title=f"Correlation {correlations[-1, x]:.2f}",
    )
    image = right.imshow(table, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    right.figure.colorbar(image, ax=right, label=f"Absolute {method.capitalize()} correlation")
    if table.shape[1] <= 6:
        for (row, column), value in np.ndenumerate(table):
            color = "white" if value > 0.6 else "black"
            right.text(column, row, f"{value:.2f}", ha="center", va="center", size="x-small", color=color)
    ticks = np.arange(table.shape[1])[:: -(-table.shape[1] // 10)]
    right.set_xticks(ticks, [str(tick + 1) for tick in ticks])
    right.set_xlabel("Expression PC")
    _label_rows(right, metrics.columns)
    return return_plot(axes, show, return_fig=return_fig)
