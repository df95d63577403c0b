"""Arrows that keep their shape in two and three dimensions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.patches import FancyArrowPatch
from mpl_toolkits.mplot3d.proj3d import proj_transform

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Arrow3D(FancyArrowPatch):
    """A flat arrow between two points in space, which follows the view as it turns."""

    def __init__(self, tail: np.ndarray, head: np.ndarray, **style: Any) -> None:
        super().__init__((0, 0), (0, 0), **style)
        self._ends = np.column_stack([tail, head])

    def do_3d_projection(self) -> float:
        view: Any = self.axes
        x, y, depth = proj_transform(*self._ends, view.M)
        self.set_positions((x[0], y[0]), (x[1], y[1]))
        return float(np.min(depth))


def draw_arrow(ax: Axes, tail: np.ndarray, head: np.ndarray, **style: Any) -> None:
    """Draw an arrow from ``tail`` to ``head``."""
    kind: Any = _Arrow3D if len(tail) == 3 else FancyArrowPatch
    ax.add_artist(kind(tail, head, **{"arrowstyle": "-|>", "mutation_scale": 16, "shrinkA": 0, "shrinkB": 0} | style))
