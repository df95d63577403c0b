"""What every figure shares: axes, showing, colours and literal text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.colors import to_hex

from .. import _anndata

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

A = TypeVar("A")

#: For cells without a label, and whatever else is background.
MISSING = "lightgray"


def get_axes(ax: Axes | None, figsize: tuple[float, float] | None = None, **subplot: Any) -> Axes:
    """The user's axes, or those of a new figure."""
    return ax if ax is not None else plt.subplots(figsize=figsize, layout="constrained", subplot_kw=subplot)[1]


def create_panels(count: int, size: tuple[float, float], n_columns: int = 4, **options: Any) -> list[Axes]:
    """``count`` axes of ``size`` inches each, in rows of a new figure."""
    n_columns = min(n_columns, count)
    n_rows = -(-count // n_columns)
    figsize = (size[0] * n_columns, size[1] * n_rows)
    grid = plt.subplots(n_rows, n_columns, figsize=figsize, layout="constrained", squeeze=False, **options)[1].ravel()
    for unused_axes in grid[count:]:
        unused_axes.remove()
    return list(grid[:count])


def return_plot(drawn: A, show: bool | None, *, return_fig: bool = False) -> Any:
    """End as Scanpy's plots do: return the figure if asked, else show it, else return the axes."""
    import scanpy as sc

    if return_fig:
        first: Any = next(iter(drawn.values())) if isinstance(drawn, dict) else np.ravel(np.array(drawn, object))[0]
        return first.figure
    if sc.settings.autoshow if show is None else show:
        plt.show()
        return None
    return drawn


def escape_text(text: Any) -> str:
    """A name from the user's data, such that Matplotlib neither reads it as mathematics nor hides it in a legend."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def get_scanpy_plots() -> Any:
    """Scanpy's Matplotlib plots. Under the ``ScanpyV2Preview`` preset, ``sc.pl`` itself draws with HoloViews."""
    import scanpy as sc

    return vars(sc.pl).get("legacy", sc.pl)


def get_palette(count: int) -> list[str]:
    """The colours that Scanpy would give ``count`` categories."""
    palettes = get_scanpy_plots().palettes
    cycle = plt.rcParams["axes.prop_cycle"].by_key().get("color", [])
    options: Sequence[Sequence[Any]] = (cycle, palettes.default_20, palettes.default_28, palettes.default_102)
    colors = next((option for option in options if len(option) >= count), options[-1])
    return [to_hex(colors[i % len(colors)]) for i in range(count)]


def get_label_colors(adata: AnnData, key: str | Sequence[str]) -> dict[str, str]:
    """The colour of each label of ``obs[key]``: Scanpy's stored one, or the one that it would choose."""
    labels = _anndata.read_labels(adata, key)
    if not isinstance(key, str):
        return dict(zip(labels.names, get_palette(len(labels.names)), strict=True))
    column = pd.Categorical(adata.obs[key])
    saved = adata.uns.get(f"{key}_colors", ())
    colors = saved if len(saved) >= len(column.categories) else get_palette(len(column.categories))
    codes, first = np.unique(labels.codes, return_index=True)
    return {labels.names[c]: to_hex(colors[column.codes[i]]) for c, i in zip(codes, first, strict=True) if c >= 0}


def choose_point_size(n_points: int) -> float:
    """A marker area that suits this many points."""
    return float(np.clip(20_000 / max(n_points, 1), 0.5, 40))
