"""The cells under Slingshot's tree and curves, drawn by Scanpy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse

from .... import _anndata
from ...._plotting import figures
from ..api import inputs

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes

_EXPRESSION_OPTIONS = frozenset({"layer", "use_raw", "gene_symbols"})  # Scanpy's options that choose a gene's values


def read_view(
    adata: AnnData, basis: str, projection: str, dimensions: Sequence[int] | None
) -> tuple[str, list[int], np.ndarray]:
    """The embedding's key, the columns to draw, and their values."""
    _anndata.check_option("projection", projection, ("2d", "3d"))
    embedding, count = _anndata.read_embedding(adata, basis), int(projection[0])
    columns, width = list(range(count)) if dimensions is None else inputs.as_list(dimensions), embedding.values.shape[1]
    if len(columns) != count or not all(types.is_integer(column) and 0 <= column < width for column in columns):
        raise ValueError(
            f"projection={projection!r} needs {count} of the {width} columns of adata.obsm[{embedding.key!r}], counted "
            f"from 0; got {columns}. Change basis, projection or dimensions."
        )
    return embedding.key, columns, embedding.values[:, columns]


def draw_cells(
    adata: AnnData,
    basis: str,
    columns: list[int],
    points: np.ndarray,
    color: str | None,
    groupby: str,
    ax: Axes | None,
    options: dict[str, Any],
) -> Axes:
    """Scanpy's scatter plot, drawn from a temporary AnnData: ``adata`` is not modified, and labels are escaped."""
    from anndata import AnnData

    color = groupby if color is None else color
    if not isinstance(color, str) or "components" in options:
        raise ValueError("This plot has one panel. Give color one name, and choose columns with dimensions=...")
    if ax is not None and (ax.name == "3d") != (len(columns) == 3):
        raise ValueError("ax and projection disagree. Pass 3D axes with projection='3d', and plain axes without.")
    expression_options = {name: value for name, value in options.items() if name in _EXPRESSION_OPTIONS}
    values, colors = _read_color_values(adata, color, groupby, expression_options)
    plot_data = AnnData(obs=pd.DataFrame({"color": values}).rename(index=str), obsm={"X_view": points}, uns=colors)
    ax = figures.get_axes(ax, projection="3d" if len(columns) == 3 else None)
    defaults = {"title": figures.escape_text(color), "size": 2 * figures.choose_point_size(adata.n_obs)}
    options = defaults | {name: value for name, value in options.items() if name not in expression_options}
    figures.get_scanpy_plots().embedding(
        plot_data, "view", color="color", projection=f"{len(columns)}d", ax=ax, show=False, **options
    )
    stem = {"X_pca": "PC", "X_tsne": "tSNE", "X_diffmap": "DC"}.get(basis, basis.removeprefix("X_").upper())
    ax.set(**{f"{axis}label": figures.escape_text(f"{stem}{c + 1}") for axis, c in zip("xyz", columns, strict=False)})
    if len(columns) == 3:
        ax.computed_zorder = False  # type: ignore[attr-defined]  # keeps the lineages in front of the cells
    return ax


def _read_color_values(
    adata: AnnData, color: str, groupby: str, expression_options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The values to colour by, and for labels their colours. Clusters are labels even if they are numbers."""
    if color not in adata.obs:
        return _read_gene_values(adata, color, **expression_options), {}
    if color != groupby and types.is_any_real_numeric_dtype(adata.obs[color]):
        return _anndata.read_numeric(adata, color, allow_missing=True), {}
    matches, colors = _anndata.read_labels(adata, color), figures.get_label_colors(adata, color)
    values = pd.Categorical.from_codes(matches.codes, list(map(figures.escape_text, matches.names)))
    return values, {"color_colors": [colors[name] for name in matches.names]}


def _read_gene_values(
    adata: AnnData, name: str, layer: str | None = None, use_raw: bool | None = None, gene_symbols: str | None = None
) -> np.ndarray:
    """A gene's values, from where Scanpy's plots take them."""
    source = _anndata.read_raw(adata) if adata.raw is not None and layer is None and use_raw is not False else adata
    matches = _anndata.match_genes(source if gene_symbols is None else source.var[gene_symbols], [name])
    if not (positions := next(iter(matches.values()), [])):
        raise ValueError(f"color={name!r} is neither a column of adata.obs nor a gene.")
    _anndata.check_option("layer", layer, {None, *adata.layers})
    column = (source.X if layer is None else adata.layers[layer])[:, positions[:1]]
    column = column.compute() if hasattr(column, "compute") else column
    return np.ravel(column.toarray() if sparse.issparse(column) else column)
