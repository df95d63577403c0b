"""From display options to the arrays of the plot, and the code that draws the same."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from . import picture
from .copies import is_in_memory
from .results import Keys, has_lineages
from .script import format_call, format_literal, run_lines
from .settings import get_declared_units

if TYPE_CHECKING:
    from anndata import AnnData


@dataclass(frozen=True)
class DisplayOptions:
    """What to draw. ``color`` is a column of ``obs``, or a gene if ``is_gene``."""

    basis: str
    dimensions: tuple[int, int] = (0, 1)
    color: str | None = None
    is_gene: bool = False
    averaged: bool = False
    curves: bool = False


@dataclass(frozen=True)
class Picture:
    """The coordinates, colours and lineage curves of the cells on display, with their code."""

    points: np.ndarray
    coloring: picture.Coloring
    curves: list[picture.Curve]
    code: list[str]


def draw_picture(adata: AnnData, variable: str, display: DisplayOptions, keys: Keys, layer: str | None) -> Picture:
    """Evaluate ``display`` on ``adata``, which the code calls ``variable``."""
    points = picture.compute_coordinates(adata, display.basis, display.dimensions)
    has_curves = display.curves and has_lineages(adata, keys.slingshot)
    curves = picture.compute_curves(adata, keys.slingshot, points) if has_curves else []
    if display.is_gene and display.color is not None:
        coloring, line = _build_gene_coloring(adata, variable, display.color, display.averaged, keys, layer)
        columns = f"np.asarray({variable}.obsm[{format_literal(display.basis)}])[:, {list(display.dimensions)}]"
        return Picture(points, coloring, curves, [line, f"plt.figure().gca().scatter(*{columns}.T, c=values, s=4)"])
    if display.color is None:
        coloring = picture.build_uniform_coloring(len(points))
    else:
        coloring = picture.build_column_coloring(adata, display.color)
    function = "sam.pl.slingshot_curves" if curves else "sc.pl.embedding"
    dimensions = None if display.dimensions == (0, 1) else display.dimensions
    key = keys.slingshot if curves else None
    code = format_call(function, variable, display.basis, key=key, color=display.color, dimensions=dimensions)
    return Picture(points, coloring, curves, [code])


def _build_gene_coloring(
    adata: AnnData, variable: str, gene: str, averaged: bool, keys: Keys, layer: str | None
) -> tuple[picture.Coloring, str]:
    data, units = variable, get_declared_units(adata, keys.sam, layer)
    names, raw, origin = adata.var_names, adata.raw, layer or "X"
    is_scaled = layer is None and {"mean", "std"} <= set(adata.var)  # written by sc.pp.scale
    if raw is not None and gene in raw.var_names and (is_scaled or gene not in names):
        data, layer, units, names, origin = f"{data}.raw.to_adata()", None, None, raw.var_names, "raw"
    reader = "to_df()" if layer is None else f"to_df({format_literal(layer)})"
    reader = reader if is_in_memory(adata) else f"to_memory().{reader}"
    if averaged:
        table = format_call("sam.get.smoothed", data, [gene], layer=layer, units=units, neighbors_key=keys.neighbors)
    elif names.has_duplicates:
        table = f"pd.concat([{data}[:, [i]].{reader} for i in {np.flatnonzero(names == gene).tolist()}], axis=1)"
    else:
        table = f"{data}[:, {format_literal([gene])}].{reader}"
    line = f"values = {table}.to_numpy(float).mean(axis=1)"
    title = f"{gene} ({'log, averaged over neighbours' if averaged else origin})"
    if (count := np.count_nonzero(names == gene)) > 1:
        title += f", mean of {count} genes of this name"
    return picture.build_value_coloring(title, run_lines([line], {variable: adata})["values"]), line
