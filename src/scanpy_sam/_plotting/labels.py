"""Text labels that move apart until they do not overlap."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D, IdentityTransform
from mpl_toolkits.mplot3d.proj3d import proj_transform

from .figures import escape_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.text import Text

_N_CANDIDATES = 600
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))
#: Candidate offsets in font sizes, on a spiral of ascending radius.
_SPIRAL = 0.5 * np.sqrt(np.arange(_N_CANDIDATES)) * np.exp(1j * _GOLDEN_ANGLE * np.arange(_N_CANDIDATES))


class LabelLayout(Artist):
    """Labels of points, in descending priority. Offsets are computed at each draw, so they follow size and view."""

    zorder = 4

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._labels: list[tuple[np.ndarray, Text, Affine2D]] = []
        self.set_in_layout(False)
        ax.add_artist(self)

    def add_label(self, point: np.ndarray, text: str, **style: Any) -> None:
        """Add the literal ``text``, centred on ``point`` if there is room."""
        ax: Any = self.axes
        offset = Affine2D()
        style = {"ha": "center", "va": "center", "zorder": 5, "transform": ax.transData + offset} | style
        self._labels.append((point, ax.text(*point, s=escape_text(text), **style), offset))

    def draw(self, renderer: Any) -> None:
        """Move each label to its nearest free position, and draw a line to it if it no longer covers its point."""
        ax: Any = self.axes
        centers, half_sizes = np.zeros((2, len(self._labels), 2))
        for index, (point, text, offset) in enumerate(self._labels):
            anchor = ax.transData.transform(point if len(point) == 2 else proj_transform(*point, ax.M)[:2])
            font_size = renderer.points_to_pixels(text.get_fontsize())
            half_sizes[index] = np.divide(text.get_window_extent(renderer).size, 2) + 0.35 * font_size
            candidates = anchor + font_size * np.column_stack([_SPIRAL.real, _SPIRAL.imag])
            overlaps = half_sizes[:index] + half_sizes[index] - np.abs(candidates[:, None] - centers[:index])
            is_outside = (np.abs(candidates - ax.bbox.get_points().mean(axis=0)) > ax.bbox.size / 2).any(axis=1)
            centers[index] = candidates[np.lexsort([is_outside, overlaps.clip(0).prod(axis=2).sum(axis=1)])[0]]
            offset.clear().translate(*(centers[index] - anchor))
            if (np.abs(centers[index] - anchor) > half_sizes[index]).any():
                ends = np.column_stack([anchor, centers[index]])
                Line2D(ends[0], ends[1], color="gray", linewidth=0.6, transform=IdentityTransform()).draw(renderer)
