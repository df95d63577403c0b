"""What the plot shows: positions, colours and lineage curves, as arrays."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.colors import to_hex
from pandas.api import types

from .. import _anndata
from .._methods.slingshot import storage as slingshot
from .._plotting import figures

if TYPE_CHECKING:
    from anndata import AnnData

_CLUSTERS = ("rsec", "leiden", "hdbknn", "louvain")
_MAX_LABELS, _N_SHADES = 1000, 128


@dataclass(frozen=True)
class Coloring:
    """Each cell's index into ``palette``, whose last colour is for missing values."""

    title: str
    codes: np.ndarray
    palette: list[str]
    #: Either the name of each other colour,
    labels: list[str] | None = None
    #: or the values of the first and the last.
    limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class Curve:
    """A lineage's polyline in the plot, with the colour that it has in every figure."""

    name: str
    color: str
    points: np.ndarray


def build_uniform_coloring(n_cells: int) -> Coloring:
    """One colour for all."""
    return Coloring("", np.zeros(n_cells, np.int64), [*figures.get_palette(1), to_hex(figures.MISSING)])


def build_value_coloring(title: str, values: np.ndarray) -> Coloring:
    """Shades of viridis. The top thousandth saturates, so that one outlier does not hide the rest."""
    is_finite = np.isfinite(values)
    low, high, maximum = (
        np.quantile(values[is_finite], [0, 0.999, 1], method="higher") if is_finite.any() else (0, 0, 0)
    )
    high = high if high > low else maximum
    shades = np.clip((values - low) / ((high - low) or 1), 0, 1) * (_N_SHADES - 1)
    palette = [*map(to_hex, mpl.colormaps["viridis"](np.linspace(0, 1, _N_SHADES))), to_hex(figures.MISSING)]
    codes = np.where(is_finite, shades.round(), _N_SHADES).astype(np.int64)
    return Coloring(title, codes, palette, limits=(float(low), float(high)))


def build_column_coloring(adata: AnnData, key: str) -> Coloring:
    """Shades for numbers, and Scanpy's colours for labels."""
    if types.is_any_real_numeric_dtype(adata.obs[key]):
        return build_value_coloring(key, _anndata.read_numeric(adata, key, allow_missing=True))
    if (count := adata.obs[key].nunique()) > _MAX_LABELS:
        raise ValueError(f"adata.obs[{key!r}] has {count:,} different labels, too many to tell apart by colour.")
    if not count:
        return Coloring(key, np.zeros(adata.n_obs, np.int64), [to_hex(figures.MISSING)], labels=[])
    labels, colors = _anndata.read_labels(adata, key), figures.get_label_colors(adata, key)
    palette = [*(colors[name] for name in labels.names), to_hex(figures.MISSING)]
    return Coloring(key, labels.codes % len(palette), palette, labels=labels.names)


def list_embeddings(adata: AnnData, of_sam: str = "X_sam") -> list[str]:
    """The keys of ``obsm`` that can be drawn, the likeliest first."""
    preferred = ("X_umap", "umap", "X_tsne", of_sam, "X_pca", "pca")
    keys = [key for key, values in adata.obsm.items() if _is_drawable(values)]
    return sorted(keys, key=lambda key: ((*preferred, key).index(key), not key.startswith("X_")))


def _is_drawable(values: object) -> bool:
    if not isinstance(values, np.ndarray | pd.DataFrame) or values.ndim != 2 or values.shape[1] < 2:
        return False
    return np.asarray(values[:1]).dtype.kind in "iuf"


def list_label_columns(adata: AnnData) -> list[str]:
    """The columns of ``obs`` that could be clusters or batches, the likeliest first."""
    keys = [
        key
        for key, values in adata.obs.items()
        if isinstance(key, str)
        and not types.is_float_dtype(values)
        and 0 < values.iloc[: 5 * _MAX_LABELS].astype(str).nunique() <= _MAX_LABELS / 5
    ]
    return sorted(keys, key=lambda key: ((*_CLUSTERS, key).index(key), adata.obs[key].dtype != "category"))


def compute_coordinates(adata: AnnData, basis: str, dimensions: tuple[int, int]) -> np.ndarray:
    """Two columns of an embedding, centred and scaled alike to within ±1. Cells without a position are NaN."""
    points = np.asarray(adata.obsm[basis])[:, list(dimensions)].astype(np.float64)
    is_finite = np.isfinite(points).all(axis=1)
    points[~is_finite] = np.nan
    low, high = (points[is_finite].min(axis=0), points[is_finite].max(axis=0)) if is_finite.any() else np.zeros((2, 2))
    return (2 * points - low - high) / ((high - low).max() or 1)


def compute_curves(adata: AnnData, key: str | None, points: np.ndarray) -> list[Curve]:
    """For each lineage, the smoothed position of its cells along pseudotime."""
    from .._methods.slingshot.plots.colors import get_lineage_colors
    from .._methods.slingshot.solver.projection import PaddedCoordinates
    from .._methods.slingshot.solver.smoother import smooth_lineage

    key = key or slingshot.KEY
    cells, is_finite = slingshot.read_pseudotimes(adata, key), np.isfinite(points[:, 0])
    coordinates, colors = PaddedCoordinates(points[is_finite]), get_lineage_colors(adata, cells.names, key=key)
    lineages = zip(cells.names, colors, cells.pseudotime[is_finite].T, cells.weights[is_finite].T, strict=True)
    curves = [
        Curve(name, color, smooth_lineage(coordinates, time, weights))
        for name, color, time, weights in lineages
        if np.count_nonzero(weights) > 1
    ]
    return [curve for curve in curves if np.isfinite(curve.points).all()]
