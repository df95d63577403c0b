"""The scores of ``pp.scone``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import get_required_result, public_function
from ..._numerics.svd import compute_pca
from ..._plotting import figures
from . import storage
from .solver.metrics import SIGNS, compute_ranks

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _compute_percentiles(scores: pd.DataFrame) -> pd.DataFrame:
    """Return each procedure's percentile on each metric and on the score, from 0 (worst) to 1 (best)."""
    signs = {name: sign for name, sign in {**SIGNS, "score": 1}.items() if name in scores}
    columns = {
        name: (compute_ranks(sign * scores[name].to_numpy()) - 0.5) / len(scores) for name, sign in signs.items()
    }
    return pd.DataFrame(columns, index=scores.index)


def _get_confounded_mask(scores: pd.DataFrame) -> np.ndarray:
    return np.asarray(scores.get("confounded", np.zeros(len(scores))), bool)


def _label_procedures(ax: Axes, scores: pd.DataFrame, rows: np.ndarray) -> None:
    ax.set_yticks(
        range(len(rows)), [figures.escape_text(f"{scores.index[row]}  {row + 1:>3}") for row in rows], fontsize=9
    )
    for tick in np.flatnonzero(_get_confounded_mask(scores)[rows]):
        ax.get_yticklabels()[tick].set_color("0.55")
        ax.set_ylabel("Grey: confounded with the biology", color="0.55", fontsize=9)
    for gap in np.flatnonzero(np.diff(rows) > 1):
        ax.axhline(gap + 0.5, color="white", linewidth=3)


@public_function
def scone_ranking(
    adata: AnnData,
    n_procedures: int = 15,
    *,
    key: str = storage.SCONE,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure | None:
    """Draw the best procedures' metrics, coloured by their percentile among all procedures.

    Plain total-count scaling and the highest score are always shown for comparison. Confounded procedures are grey.

    Parameters
    ----------
    adata
        After :func:`~scanpy_sam.pp.scone`.
    n_procedures
        How many of the best to show.
    key
        The ``key_added`` of that call.

    Returns
    -------
    The axes unless they are shown, or the figure with ``return_fig=True``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(60, 100)
    >>> sam.pp.scone(adata, batch_key="batch")
    >>> ax = sam.pl.scone_ranking(adata, show=False)
    """
    _anndata.check_min_integer("n_procedures", n_procedures, 1)
    scores = get_required_result(adata, "uns", key, "sam.pp.scone(adata)")["scores"]
    is_always_shown = scores.index.isin(["total,no_uv,no_bio,no_batch", scores["score"].idxmax()])
    rows = np.flatnonzero((np.arange(len(scores)) < n_procedures) | is_always_shown)
    percentiles = _compute_percentiles(scores).iloc[rows]
    ax = figures.get_axes(ax, (4.5 + 0.65 * percentiles.shape[1], min(60, 1.6 + 0.27 * len(rows))))
    image = ax.imshow(percentiles, cmap="viridis", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    for (row, column), value in np.ndenumerate(scores[percentiles.columns].iloc[rows].to_numpy()):
        color = "black" if percentiles.iat[row, column] > 0.55 else "white"
        text = (
            f"{value:.1f}" if abs(value) >= 10 else f"{value:z.3f}" if not 1e-12 < abs(value) < 1e-3 else f"{value:.0e}"
        )
        ax.text(column, row, text, ha="center", va="center", fontsize=8, color=color)
    names = [f"{name} {'↑' if SIGNS.get(name, 1) > 0 else '↓'}" for name in percentiles.columns]
    ax.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor", fontsize=9)
    _label_procedures(ax, scores, rows)
    ax.axvline(len(names) - 1.5, color="white", linewidth=3)
    ax.grid(False)
    bar = ax.figure.colorbar(image, ax=ax, ticks=[0, 1], label=f"Among {len(scores)} procedures", fraction=0.04)
    bar.set_ticklabels(["worst", "best"])
    return figures.return_plot(ax, show, return_fig=return_fig)


@public_function
def scone_biplot(
    adata: AnnData,
    color: str = "score",
    *,
    key: str = storage.SCONE,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Axes | Figure | None:
    """Draw the procedures on the first two principal components of their ranks on the metrics.

    Each arrow points to where its metric is better. The best procedure is circled, and confounded ones are crossed.

    Parameters
    ----------
    adata
        After :func:`~scanpy_sam.pp.scone`.
    color
        A column of the scores: ``"score"``, a metric, or a step such as ``"scaling"`` or ``"batch"``.
    key
        The ``key_added`` of that call.

    Returns
    -------
    The axes unless they are shown, or the figure with ``return_fig=True``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(60, 100)
    >>> sam.pp.scone(adata, batch_key="batch")
    >>> ax = sam.pl.scone_biplot(adata, color="scaling", show=False)
    """
    scores = get_required_result(adata, "uns", key, "sam.pp.scone(adata)")["scores"]
    _anndata.check_option("color", color, scores.columns)
    if len(scores) < 2:
        raise ValueError("A biplot needs at least two procedures, and one was scored. Use `sam.pl.scone_ranking`.")
    percentiles = _compute_percentiles(scores).drop(columns="score")
    svd = compute_pca(percentiles.to_numpy(), 2)
    points, variance_ratios = svd.scores, svd.s**2 / max(percentiles.var().sum() * (len(scores) - 1), 1e-12)
    ax = figures.get_axes(ax, (7, 5.2))
    _draw_points(ax, points, scores[color])
    ax.scatter(points[0, 0], points[0, 1], s=170, facecolors="none", edgecolors="crimson", linewidths=1.5, zorder=4)
    if (crossed := _get_confounded_mask(scores)).any():
        ax.scatter(points[crossed, 0], points[crossed, 1], s=45, marker="x", color="0.2", linewidths=0.5)
    radius = np.abs(points).max() or 1.0
    _draw_arrows(ax, svd.v * svd.s, list(percentiles.columns), radius)
    ax.set(xlabel=f"PC1 ({variance_ratios[0]:.0%})", ylabel=f"PC2 ({variance_ratios[1]:.0%})")
    subtitle = "\nCrossed procedures are confounded with the biology" if crossed.any() else ""
    ax.set_title(figures.escape_text(f"Best: {scores.index[0]}{subtitle}"), fontsize="medium")
    ax.grid(False)
    return figures.return_plot(ax, show, return_fig=return_fig)


def _draw_points(ax: Axes, points: np.ndarray, values: pd.Series) -> None:
    if pd.api.types.is_float_dtype(values):
        collection = ax.scatter(points[:, 0], points[:, 1], c=values, cmap="viridis", s=30, linewidths=0)
        ax.figure.colorbar(collection, ax=ax, label=str(values.name))
        return
    levels = pd.Categorical(values).remove_unused_categories()
    for code, color in enumerate(figures.get_palette(len(levels.categories))):
        label = figures.escape_text(levels.categories[code])
        x, y = points[levels.codes == code].T
        ax.scatter(x, y, color=color, s=30, linewidths=0, label=label)
    ax.legend(title=str(values.name), frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def _draw_arrows(ax: Axes, loadings: np.ndarray, names: list[str], radius: float) -> None:
    tips = loadings * radius / max(np.linalg.norm(loadings, axis=1).max(), 1e-12)
    ax.set(xlim=(-1.65 * radius, 1.65 * radius), ylim=(-1.3 * radius, 1.3 * radius))
    for side in (1, -1):
        indices = [i for i in np.argsort(tips[:, 1]) if tips[i].any() and (tips[i, 0] >= 0) == (side > 0)]
        heights = tips[indices, 1] * 1.06
        # Metrics that agree point the same way, so their names are moved apart.
        gaps = 0.1 * radius * np.arange(len(indices))
        lifted, lowered = np.maximum.accumulate(heights - gaps), np.minimum.accumulate((heights - gaps)[::-1])[::-1]
        for i, height in zip(indices, (lifted + lowered) / 2 + gaps, strict=True):
            ax.annotate("", tuple(tips[i]), (0, 0), arrowprops={"arrowstyle": "->", "color": "0.3", "shrinkA": 0})
            box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
            x, align = tips[i, 0] + side * 0.03 * radius, "left" if side > 0 else "right"
            ax.text(x, height, names[i], ha=align, va="center", fontsize=8, bbox=box)
