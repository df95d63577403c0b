"""Reading pseudotime for gene trends, and the expression and lineages that a stored fit refers to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._anndata import Source, get_source
from ...._anndata.annotations import Labels, read_labels, read_numeric, select_genes
from ...._anndata.expression import Expression, read_expression
from ...._anndata.validation import format_first_values, logger, warn_user
from ...._matrix import Matrix, Transform
from ...slingshot import storage as slingshot
from .. import storage

if TYPE_CHECKING:
    from anndata import AnnData

DPT = "dpt_pseudotime"
#: Slingshot gives the cells of a shared segment at least a quarter of their largest weight on each of its lineages.
_MIN_RELATIVE_WEIGHT = 0.2


@dataclass(frozen=True)
class Lineages:
    """Cells × lineages arrays, both 0 where a cell is off a lineage, and each lineage's column of ``obs``."""

    names: list[str]
    columns: list[str]
    times: np.ndarray
    weights: np.ndarray
    source: Source | None
    #: The column of ``obs`` whose labels, and so whose colours, are the lineages'.
    key: str | None

    @property
    def membership(self) -> np.ndarray:
        """Cells × lineages: whether the cell can still take the lineage."""
        return self.weights > _MIN_RELATIVE_WEIGHT * self.weights.max(axis=1, keepdims=True)


def read_lineages(
    adata: AnnData, pseudotime: str | Sequence[str] | None, weights: Any, lineage_key: str | None, slingshot_key: str
) -> Lineages:
    """The lineages that the user's arguments describe; Slingshot's if there are none."""
    if weights is not None and lineage_key is not None:
        raise ValueError("Pass weights or lineage_key, not both.")
    if pseudotime is None and slingshot.get_weights_key(slingshot_key) not in adata.obsm:
        if slingshot_key != slingshot.KEY or DPT not in adata.obs:
            raise ValueError(
                f"adata.obsm[{slingshot.get_weights_key(slingshot_key)!r}] is missing. Run `sam.tl.slingshot` "
                "first, or name a column of adata.obs with pseudotime=..."
            )
        logger.warning("adata has no Slingshot fit, so adata.obs['dpt_pseudotime'] is used.")
        pseudotime = DPT
    if pseudotime is None and lineage_key is None:
        fit = slingshot.read_pseudotimes(adata, slingshot_key)
        names, weights = fit.names, fit.weights if weights is None else weights
        columns = [slingshot.get_pseudotime_key(slingshot_key, index) for index in range(len(names))]
        key: str | None = slingshot.get_lineage_key(slingshot_key)
    else:
        key = lineage_key
        pseudotime = slingshot.get_pseudotime_key(slingshot_key) if pseudotime is None else pseudotime
        names = columns = [pseudotime] if isinstance(pseudotime, str) else list(pseudotime)
    if not columns or not all(isinstance(column, str) for column in columns):
        raise ValueError("pseudotime must name a column of adata.obs, or one for each lineage. Put the values there.")
    if lineage_key is not None:
        labels = read_labels(adata, lineage_key)
        names, weights = labels.names, labels.codes[:, None] == np.arange(len(labels.names))
    lineage_weights = np.ones((adata.n_obs, len(columns))) if weights is None else _read_weights(adata, weights)
    if len(columns) == 1 < lineage_weights.shape[1]:
        columns = columns * lineage_weights.shape[1]
    if len(columns) != lineage_weights.shape[1]:
        raise ValueError(
            f"There are {len(columns)} pseudotime columns for {lineage_weights.shape[1]} lineages. Give one each."
        )
    if len(set(names)) != len(columns):
        names = [str(index + 1) for index in range(len(columns))]
    times = np.column_stack([read_numeric(adata, column, allow_missing=True) for column in columns])
    lineage_weights = np.where(np.isnan(times), 0, lineage_weights)
    if not lineage_weights.any():
        raise ValueError(
            f"No cell has both a finite pseudotime in {format_first_values(set(columns))} and a weight above 0."
        )
    return Lineages(
        names,
        columns,
        np.where(lineage_weights > 0, times, 0),
        lineage_weights,
        get_source(adata, "obs", columns[0]),
        key,
    )


def _read_weights(adata: AnnData, weights: Any) -> np.ndarray:
    if isinstance(weights, str):
        if weights not in adata.obsm:
            raise ValueError(
                f"adata.obsm[{weights!r}] is missing. Arrays present: {format_first_values(adata.obsm) or 'none'}."
            )
        weights = adata.obsm[weights]
    lineage_weights = np.asarray(weights.toarray() if hasattr(weights, "toarray") else weights, np.float64)
    if lineage_weights.ndim != 2 or len(lineage_weights) != adata.n_obs:
        raise ValueError(
            f"weights must have a row for each of the {adata.n_obs:,} cells; its shape is {lineage_weights.shape}."
        )
    if n_invalid := np.count_nonzero(~np.isfinite(lineage_weights) | (lineage_weights < 0)):
        raise ValueError(f"weights has {n_invalid:,} negative, NaN or infinite values. Use 0 for cells off a lineage.")
    return lineage_weights


def select_lineages(fit: storage.Fit, requested: Any) -> list[int]:
    """The indices of the lineages that the user named; all that have cells for ``None``."""
    present = np.unique(fit.curves.lineage)
    if requested is None:
        return present.tolist()
    names = [fit.lineages[code] for code in present]
    try:
        indices = Labels("", present, names).find_all(requested, "lineages")
    except ValueError:
        indices = []
    if not indices:
        raise ValueError(f"lineages={requested!r} must name lineages of the fit: {format_first_values(names, 20)}.")
    return present[indices].tolist()


def select_replicated_lineages(names: list[str], requested: list[int], replicated: list[int]) -> list[int]:
    """Those of the ``requested`` lineages that have enough samples to compare conditions; the others are reported."""
    if skipped := [names[code] for code in requested if code not in replicated]:
        message = (
            f"Conditions cannot be compared on the lineages {format_first_values(skipped)}: each needs cells from at "
            "least 2 samples in two conditions, and residual degrees of freedom after the covariates."
        )
        if len(skipped) == len(requested):
            raise ValueError(message)
        warn_user(f"{message} They are skipped.")
    return [code for code in requested if code in replicated]


def select_curves(fit: storage.Fit, requested: Any) -> np.ndarray:
    """The indices of the curves on :func:`select_lineages`."""
    return np.concatenate([np.flatnonzero(fit.curves.lineage == code) for code in select_lineages(fit, requested)])


def select_fitted_genes(fit: storage.Fit, requested: Any) -> np.ndarray:
    """The indices of the genes that the user named; all that were fitted for ``None``."""
    fitted = ~np.isnan(fit.get_array("var", "mean"))
    indices = np.flatnonzero(fitted) if requested is None else select_genes(fit.adata, requested, "genes")
    if not len(indices) or not fitted[indices].all():
        missing = format_first_values(fit.adata.var_names[indices[~fitted[indices]]]) or "the genes of adata"
        raise ValueError(f"No trend was fitted for {missing}. Run `sam.tl.fit_gam(adata, genes=...)` with them.")
    return indices


def build_response(array: Any, family: str, units: str | None, size: np.ndarray) -> Matrix:
    """The response of the model: counts, or logarithms."""
    if family == "nb":
        return Matrix.from_array(array, np.float32)
    if units == "log":
        return Matrix.from_array(array)
    return Matrix.from_array(array).with_transform(
        Transform(np.divide(1, size, out=np.zeros(len(size)), where=size > 0), log=True)
    )


def read_fitted_expression(fit: storage.Fit) -> Expression:
    """The matrix of a stored fit. Counts that have moved to another layer since are read there."""
    adata, source = fit.adata, fit.source
    try:
        expression = read_expression(adata, source.layer, need="any", inherit=source, out_of_core=True)
        if source.units == source.looked_like == "counts" != expression.source.looked_like:
            expression = read_expression(adata, need="counts", out_of_core=True)
    except ValueError as error:
        raise storage.create_stale_error("the matrix has been changed or removed") from error
    if source.units == "linear" and source.looked_like != "log" == expression.source.looked_like:
        raise storage.create_stale_error("the matrix has been log-transformed")
    return expression


def read_fitted_response(fit: storage.Fit) -> Matrix:
    """The :func:`build_response` of a stored fit."""
    return build_response(read_fitted_expression(fit).matrix.stored, fit.family, fit.source.units, fit.cells.size)
