"""The gene rankings that ``tl.gsea`` tests: SAM's weights, or the signed statistics of a stored test."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ... import _anndata
from ..._anndata.samples import read_pseudobulk_expression, read_summable_values
from ..._matrix import load_dense
from ..._numerics.linear_model.blocks import build_indicators, select_blocks
from ..._numerics.linear_model.pseudobulk import Libraries, sum_counts
from ..conditions import storage as conditions_storage
from ..conditions.tables import select_rows
from ..gam.storage import read_fit as read_gam_fit
from ..gam.tables import lineage_genes
from ..markers.storage import MARKERS, read_markers
from ..markers.tables import markers, select_contrasts
from ..sam.storage import LINEAR_MEAN, read_fit
from .solver.correlated import Residuals

if TYPE_CHECKING:
    from anndata import AnnData

RankingName = Literal["sam", "markers", "differential_expression", "lineage_genes"]
#: This many cells estimate the variance of a set's mean with a relative standard error of 6%.
_MAX_CELLS = 500
#: Trends are removed from the residuals by a mean for each of this many pseudotime bins of each curve.
_N_TIME_BINS = 8


@dataclass(frozen=True)
class Ranking:
    """Genes from first to last. ``z_scores`` and ``residuals`` are ``None`` for SAM's weights, which are no test."""

    name: str
    genes: np.ndarray  # indices into var_names
    weights: np.ndarray  # non-negative
    means: np.ndarray
    z_scores: np.ndarray | None = None
    residuals: Residuals | None = None


@dataclass(frozen=True)
class _Replicates:
    """What a test was computed from. Each array has a row for each cell; ``groups`` is -1 for those without a part."""

    source: _anndata.Source | None
    groups: np.ndarray
    sampling_weights: np.ndarray
    covariates: np.ndarray
    sample_key: str | None
    min_cells: int = 1


def read_ranking(
    adata: AnnData, ranking: RankingName, key: str | None, group: Any, condition: Any, gam_key: str
) -> Ranking:
    """Read a stored ranking; for a test, also the residuals of its replicates from the matrix."""
    if condition is not None and ranking != "differential_expression":
        raise ValueError(f"condition={condition!r} needs ranking='differential_expression'; got ranking={ranking!r}.")
    if gam_key != "gam" and ranking != "lineage_genes":
        raise ValueError(f"gam_key={gam_key!r} needs ranking='lineage_genes'; got ranking={ranking!r}.")
    if ranking == "sam":
        if group is not None:
            raise ValueError(f"group={group!r} needs the ranking of a test, such as ranking='markers'.")
        keys, _ = read_fit(adata, key)
        weights = adata.var[keys.weight].to_numpy(np.float32)
        order = np.lexsort((adata.var[keys.rank].to_numpy(), -weights))[: (weights > 0).sum()]
        return Ranking(keys.weight, order, weights[order], adata.varm[keys.moments][order, LINEAR_MEAN])
    if ranking == "markers":
        table, replicates = _read_markers(adata, key, group)
    elif ranking == "differential_expression":
        table, replicates = _read_differential_expression(adata, key, group, condition)
    else:
        table, replicates = _read_lineage_genes(adata, key, group, gam_key)
    # Untested genes have score 0 and p-value 1. Genes that have since been dropped are not ranked either.
    indices = pd.Series(np.arange(adata.n_vars), adata.var_names)[~adata.var_names.duplicated()]
    table = table[(table["scores"] != 0) & table["names"].isin(indices.index)].drop_duplicates("names")
    table = table.sort_values("scores", ascending=False, kind="stable")
    genes, scores = indices[table["names"]].to_numpy(), table["scores"].to_numpy(np.float32)
    if len(genes) < 2:
        raise ValueError(f"ranking={ranking!r} has {len(genes)} tested genes that are in adata.var_names.")
    z_scores = -np.sign(scores) * ndtri(np.maximum(table["pvals"].to_numpy() / 2, 1e-300))
    means, residuals = _compute_residuals(adata, replicates, genes)
    return Ranking(f"{ranking}, {table['group'].iloc[0]}", genes, np.abs(scores), means, z_scores, residuals)


def _check_single(names: Any, argument: str) -> None:
    if len(names) > 1:
        raise ValueError(
            f"One ranking is tested at a time. Pass {argument}=, one of {_anndata.format_first_values(names, 20)}."
        )


def _read_markers(adata: AnnData, key: str | None, group: Any) -> tuple[pd.DataFrame, _Replicates]:
    stored, params = read_markers(adata, key)
    if params["contrast"] == "F" or stored.genes.shape[1] < len(stored.gene_names):
        raise ValueError(
            "The ranking needs a signed score for all genes. Run sam.tl.markers without n_genes or contrast='F'."
        )
    rows = select_contrasts(stored, params["groupby"], group, "group")
    _check_single(stored.contrast_names[rows], "group")
    labels = _anndata.read_labels(adata, params.get("labels_key", params["groupby"]))
    signs = dict(zip(stored.group_names, np.sign(stored.contrasts[rows[0]]), strict=True))
    sides = np.array([*(signs.get(name, 0) for name in labels.names), 0])[labels.codes]
    # A side's part in the variance of the difference is inversely proportional to its size.
    sampling_weights = np.where(sides > 0, np.sum(sides < 0), np.sum(sides > 0)) ** 2.0
    replicates = _Replicates(
        source=_anndata.get_source(adata, "uns", key or MARKERS),
        groups=np.where(sides != 0, labels.codes, -1),
        sampling_weights=sampling_weights,
        covariates=_anndata.build_design(adata, list(params["covariates"])).to_numpy(),
        sample_key=params.get("sample_key"),
        min_cells=params.get("min_cells", 1),
    )
    return markers(adata, stored.contrast_names[rows[0]], key=key), replicates


def _read_differential_expression(
    adata: AnnData, key: str | None, group: Any, condition: Any
) -> tuple[pd.DataFrame, _Replicates]:
    step = conditions_storage.DIFFERENTIAL_EXPRESSION
    record = conditions_storage.read_record(adata, step, key)
    table, params = select_rows(record, group, condition), record["params"]
    for column in ("group", "condition"):
        _check_single(table[column].cat.categories, column)
    conditions = _anndata.read_labels(adata, params["condition_key"])
    is_included = np.isin(
        conditions.codes, conditions.find_all([params["reference"], table["condition"][0]], "condition")
    )
    if params["groupby"]:
        labels = _anndata.read_labels(adata, params["groupby"])
        is_included &= labels.codes == labels.find(table["group"][0], "group")
    replicates = _Replicates(
        source=_anndata.get_source(adata, "uns", key or step),
        groups=np.where(is_included, conditions.codes, -1),
        sampling_weights=np.ones(adata.n_obs),
        covariates=_anndata.build_design(adata, list(params["covariates"])).to_numpy(),
        sample_key=params["sample_key"],
        min_cells=params["min_cells"],
    )
    return table, replicates


def _read_lineage_genes(adata: AnnData, key: str | None, group: Any, gam_key: str) -> tuple[pd.DataFrame, _Replicates]:
    table = lineage_genes(adata, group="all" if group is None else group, key=key, gam_key=gam_key)
    _check_single(table["group"].unique(), "group")
    fit = read_gam_fit(adata, gam_key)
    cells = fit.cells
    sample_key = fit.record["params"].get("sample_key") if table.attrs["test"] == "condition" else None
    if sample_key is None:
        quantiles = pd.Series(cells.time).groupby(cells.curve).rank(pct=True).fillna(1).to_numpy()
        groups = cells.curve * _N_TIME_BINS + np.ceil(quantiles * _N_TIME_BINS).astype(np.int64) - 1
    else:
        groups = fit.curves.condition[cells.curve]
    replicates = _Replicates(
        fit.source, np.where(cells.curve >= 0, groups, -1), np.ones(adata.n_obs), cells.covariates, sample_key
    )
    return table.assign(scores=np.sign(table["logfoldchanges"].fillna(0)) * table["scores"]), replicates


def _compute_residuals(adata: AnnData, replicates: _Replicates, genes: np.ndarray) -> tuple[np.ndarray, Residuals]:
    """The mean expression of ``genes``, and their residuals over libraries or over evenly spaced cells."""
    if replicates.sample_key is None:
        expression = _anndata.read_expression(adata, need="log", inherit=replicates.source, out_of_core=True)
        cumulative = np.cumsum(replicates.sampling_weights * (replicates.groups >= 0))
        rows = np.unique(np.searchsorted(cumulative, (np.arange(_MAX_CELLS) + 0.5) / _MAX_CELLS * cumulative[-1]))
        logs, groups, covariates = (
            load_dense(expression.matrix, rows, genes),
            replicates.groups[rows],
            replicates.covariates[rows],
        )
        means, weights = np.expm1(np.clip(logs * np.log(expression.base), 0, 40)).mean(axis=0), np.ones(len(rows))
    else:
        subjects = _anndata.read_labels(adata, replicates.sample_key).codes
        libraries = Libraries.from_labels(replicates.groups, subjects, replicates.min_cells)
        expression = read_pseudobulk_expression(adata, None, "auto", replicates.source)
        counts = sum_counts(read_summable_values(expression), libraries.codes)[0][:, genes]
        totals, covariates = counts.sum(axis=1) + 1, libraries.average_covariates(replicates.covariates)
        logs, groups = np.log((counts + 0.5) / totals[:, None]), np.unique(libraries.groups, return_inverse=True)[1]
        # The precision of a library is between a constant (biological variance) and its size (sampling variance).
        means, weights = counts.mean(axis=0), np.sqrt(totals / totals.mean())
        if (blocks := select_blocks(groups, libraries.samples, covariates)) is not None:
            covariates = np.hstack([covariates, build_indicators(blocks)])
    residuals = Residuals.from_regression(logs, np.hstack([groups[:, None] == np.unique(groups), covariates]), weights)
    if residuals.df < 1:
        raise ValueError("adata has too few of the test's replicates left to estimate the correlation between genes.")
    return means, residuals
