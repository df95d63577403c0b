"""Shared by the QC figures: cells drawn by batch, on several panels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .... import _anndata
from ...._plotting.figures import MISSING, choose_point_size, create_panels, escape_text, get_label_colors

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

DEFAULT_COLOR = "#4c72b0"
_MAX_TICKS, _MAX_LEGEND_ENTRIES = 40, 24


class Batches:
    """Cells in coloured groups: the labels of a column, with one more for unlabelled cells, or else one group."""

    def __init__(self, adata: AnnData, key: str | None) -> None:
        if not adata.n_obs:
            raise ValueError("adata has no cells to draw.")
        self.key = key
        self.codes, self.names, self.colors = np.zeros(adata.n_obs, np.int64), ["all cells"], [DEFAULT_COLOR]
        if key is None:
            return
        labels = _anndata.read_labels(adata, key)
        if len(labels.names) > 1000:
            raise ValueError(f"adata.obs[{key!r}] has {len(labels.names):,} labels, too many to draw as batches.")
        colors = get_label_colors(adata, key)
        self.codes = np.where(labels.codes < 0, len(labels.names), labels.codes)
        self.names, self.colors = [escape_text(name) for name in labels.names], [colors[name] for name in labels.names]
        if (labels.codes < 0).any():
            self.names, self.colors = [*self.names, "NA"], [*self.colors, MISSING]

    @property
    def width(self) -> float:
        """Inches for a panel of boxes."""
        return float(np.clip(1.2 + 0.17 * len(self.names), 3.2, 6))

    def draw_boxes(self, ax: Axes, values: np.ndarray, label: str) -> None:
        """One box for each group."""
        is_finite = np.isfinite(values)
        groups = [values[is_finite & (self.codes == code)] for code in range(len(self.names))]
        fliers = {"marker": ".", "markersize": 5 if len(values) < 5000 else 2, "markeredgewidth": 0}
        artists = ax.boxplot(
            groups,
            widths=0.7,
            patch_artist=True,
            showcaps=False,
            manage_ticks=False,
            boxprops={"linewidth": 0.6},
            whiskerprops={"linewidth": 0.6},
            medianprops={"color": "black"},
            flierprops=fliers | {"markerfacecolor": "0.3", "rasterized": True},
        )
        for box, color in zip(artists["boxes"], self.colors, strict=True):
            box.set_facecolor(color)
        step = -(-len(self.names) // _MAX_TICKS)
        rotate_labels = sum(map(len, self.names)) > 24
        ax.set_xticks(
            np.arange(1, len(groups) + 1)[::step], self.names[::step], rotation=90 * rotate_labels, size="small"
        )
        ax.set(xlim=(0.4, len(groups) + 0.6), xlabel=escape_text(self.key or ""), ylabel=label)
        ax.grid(False)

    def label_once(self, axes: Sequence[Axes], n_columns: int) -> None:
        """Replace the tick labels of a grid of box plots by one legend; with many groups, keep the last row's."""
        has_legend = self.key is not None and len(self.names) <= _MAX_LEGEND_ENTRIES
        for ax in axes if has_legend else axes[:-n_columns]:
            ax.set_xlabel("")
            ax.tick_params(bottom=False, labelbottom=False)
        if has_legend:
            handles = [Patch(facecolor=color) for color in self.colors]
            title, n_legend_columns = escape_text(f"{self.key}, from left to right"), 1 if len(axes) > n_columns else 3
            options: dict[str, Any] = {"loc": "outside right upper", "frameon": False, "fontsize": "small"}
            axes[0].figure.legend(
                handles, self.names, title=title, ncols=min(n_legend_columns, -(-len(handles) // 8)), **options
            )

    def draw_points(self, ax: Axes, x: np.ndarray, y: np.ndarray, *, legend: bool) -> None:
        """Points in shuffled order, so that no group hides the others."""
        order = np.random.default_rng(0).permutation(len(x))
        colors = to_rgba_array(self.colors)[self.codes[order]] if self.key else DEFAULT_COLOR
        ax.scatter(x[order], y[order], s=min(choose_point_size(len(x)), 16), c=colors, linewidths=0, rasterized=True)
        ax.grid(False)
        if legend and self.key and len(self.names) <= _MAX_LEGEND_ENTRIES:
            handles = [Line2D([], [], marker="o", linestyle="", color=color) for color in self.colors]
            options: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
            columns = -(-len(handles) // 12)
            ax.legend(
                handles,
                self.names,
                title=escape_text(self.key),
                ncols=columns,
                fontsize="small",
                handlelength=1,
                handletextpad=0.4,
                columnspacing=0.5,
                **options,
            )


def get_panels(
    ax: Axes | Sequence[Axes] | None, count: int, size: tuple[float, float], n_columns: int = 4
) -> list[Axes]:
    if ax is None:
        return create_panels(count, size, n_columns)
    axes = list(np.ravel(np.array(ax, object)))
    if len(axes) != count:
        raise ValueError(f"This figure has {count} panels, so ax must hold {count} axes; got {len(axes)}.")
    return axes
