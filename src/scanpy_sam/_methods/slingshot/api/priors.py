"""Reading what the user knows: the root, terminal states and sampling times."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api import types

from .... import _anndata
from ...._matrix.passes import load_dense
from .inputs import as_list

if TYPE_CHECKING:
    from anndata import AnnData

    from ...._anndata import Embedding

#: More distinct sampling times than this are pooled into quantile bins.
_MAX_STAGES = 12


def find_cell(adata: AnnData, cell: Any, argument: str) -> int:
    """The row of ``cell``: a name in ``obs_names``, or an integer position."""
    if types.is_integer(cell):
        if not 0 <= cell < adata.n_obs:
            raise ValueError(f"{argument}={cell} is not a position among the {adata.n_obs:,} cells of adata.")
        return int(cell)
    rows = np.flatnonzero(adata.obs_names == cell) if isinstance(cell, str) else np.zeros(0, np.int64)
    if len(rows) != 1:
        raise ValueError(
            f"{argument} must name one cell of adata.obs_names, or give its position; {cell!r} matches {len(rows)}."
        )
    return int(rows[0])


def read_stages(adata: AnnData, time_key: str | None) -> np.ndarray:
    """The rank of each cell's sampling time, from 0; NaN where it is missing."""
    if time_key is None:
        return np.full(adata.n_obs, np.nan)
    column = adata.obs.get(time_key) if isinstance(time_key, str) else None
    if column is None:
        raise ValueError(f"time_key={time_key!r} is not a column of adata.obs.")
    times = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if (np.isnan(times) & column.notna()).any():
        if not (isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered):
            raise ValueError(
                f"time_key={time_key!r} must be numeric or an ordered categorical, and has the unordered labels "
                f"{_anndata.format_first_values(column.dropna().unique())}. "
                "Order them with pd.Categorical(..., categories=[...], ordered=True)."
            )
        times = np.where(column.notna(), column.cat.codes, np.nan)
    is_finite = np.isfinite(times)
    boundaries = np.unique(times[is_finite])
    if len(boundaries) < 2:
        raise ValueError(f"time_key={time_key!r} needs at least 2 distinct times, and has {len(boundaries)}.")
    if len(boundaries) > _MAX_STAGES:
        boundaries = np.unique(np.quantile(times[is_finite], np.arange(_MAX_STAGES) / _MAX_STAGES, method="lower"))
    return np.where(is_finite, np.searchsorted(boundaries, times, "right") - 1, np.nan)


def score_genes(adata: AnnData, gene_lists: list[Any], argument: str, embedding: Embedding) -> list[np.ndarray]:
    """For each list, each cell's mean standardized log expression, in the matrix behind ``embedding``."""
    if not gene_lists:
        return []
    selections = [_anndata.select_genes(adata, genes, argument) for genes in gene_lists]
    genes = np.unique(np.concatenate(selections))
    expression = _anndata.read_expression(adata, need="log", inherit=embedding.source, out_of_core=True)
    values = load_dense(expression.matrix, genes=genes)
    is_variable = np.ptp(values, axis=0) > 0
    values /= np.where(is_variable, values.std(axis=0), 1)
    columns = [np.searchsorted(genes, selection) for selection in selections]
    for selection, column in zip(selections, columns, strict=True):
        if not is_variable[column].any():
            raise ValueError(
                f"{argument} has only genes that are constant in {expression.name}: "
                f"{_anndata.format_first_values(adata.var_names[selection])}. Name expressed genes."
            )
    return [values[:, column].mean(axis=1) for column in columns]


def read_end_scores(
    adata: AnnData, end_cells: Any, end_genes: Any, embedding: Embedding
) -> tuple[list[np.ndarray], list[str | None]]:
    """For each known terminal state, a score that is highest there, and its name if the user gave one."""
    cells, genes = (
        [(str(name), item) for name, item in value.items()]
        if isinstance(value, Mapping)
        else [(None, item) for item in as_list(value)]
        for value in (end_cells, end_genes)
    )
    values = embedding.values
    scores = [-np.linalg.norm(values - values[find_cell(adata, cell, "end_cells")], axis=1) for _, cell in cells]
    scores += score_genes(adata, [item for _, item in genes], "end_genes", embedding)
    return scores, [name for name, _ in cells + genes]
