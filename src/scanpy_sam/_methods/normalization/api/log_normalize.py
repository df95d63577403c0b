"""Normalising between cells."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd

from .... import _anndata, _matrix
from ...._anndata import Outputs, public_function
from ...._anndata.counts import read_counts
from ...._numerics.size_factors import Scaling
from ...._parallel import limit_threads
from .. import storage
from ..solver.methods import Cycle, normalize_counts
from .inputs import build_log_layer_source, require_dense

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def log_normalize(
    adata: AnnData,
    method: Literal["total", "housekeeping", "upper_quartile", "tmm", "deseq", "full_quantile", "loess"] = "total",
    *,
    housekeeping: Any = None,
    gene_lengths: Any = None,
    target_sum: float | None = None,
    cycle: Literal["fast", "pairs", "affy"] = "fast",
    layer: str | None = None,
    units: _anndata.Units = "auto",
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Normalise counts between cells, and store ``log1p`` of the result in a layer.

    Where zeros leave R's upper-quartile or DESeq factors undefined, genes are pooled, and a message says how.

    Parameters
    ----------
    adata
        Counts, or linear values such as TPM.
    method
        ``"total"``, ``"housekeeping"``, ``"upper_quartile"``, ``"tmm"`` and ``"deseq"`` divide each cell by one size
        factor. ``"full_quantile"`` gives every cell the mean distribution; tied counts stay tied and zeros stay zero.
        ``"loess"`` removes each cell's trend against mean expression.
    housekeeping
        The genes of ``method="housekeeping"``: names, a mask, or a Boolean ``var`` column.
    gene_lengths
        Lengths in bases, as a ``var`` column or one number for each gene. Scaled counts are then per kilobase.
    target_sum
        The effective library size after scaling; by default the mean. ``1e6`` gives CPM, or RPKM with lengths.
    cycle
        Loess against the mean cell (``"fast"``), or between all pairs of cells, in turn or at once, as in limma.
    layer, units
        The matrix to read, and what it holds. By default the counts are looked for.
    key_added
        Write ``layers[key_added]`` and ``obs[f'{key_added}_size_factor']`` instead.

    Returns
    -------
    ``None``, or the copy, with

    ``layers['normalized']``
        Natural logarithms, float32. Sparse if the input is, except for loess, which may also be negative.
    ``obs['size_factor']``
        For the scaling methods, what each cell's counts were divided by.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(60, 100)
    >>> sam.pp.log_normalize(adata, method="tmm")
    >>> round(float(adata.obs["size_factor"].mean()), 6)
    1.0
    """
    out, key = Outputs(adata, "log_normalize", key_added, copy=copy), key_added or storage.NORMALIZED
    _check_options(method, housekeeping, gene_lengths, target_sum, cycle)
    mask = None
    if housekeeping is not None:
        mask = np.isin(
            np.arange(adata.n_vars), _anndata.select_genes(adata, housekeeping, "housekeeping", allow_unknown=True)
        )
    lengths = None if gene_lengths is None else _read_gene_lengths(adata, gene_lengths)
    if method == "loess":
        require_dense(adata, "The result of loess")
    with limit_threads(n_jobs):
        expression = read_counts(adata, layer, units)
        source = build_log_layer_source(expression, key)
        if not expression.matrix.is_sparse:
            require_dense(adata, "The normalised layer")
        options: dict[str, Any] = {"housekeeping": mask, "target_sum": target_sum, "lengths": lengths, "cycle": cycle}
        result = normalize_counts(expression.matrix, method, totals=expression.library_sizes, **options)
        # Scaling alone loses nothing in the precision of the layer.
        logs = result.logs if result.divisors is None else replace(result.logs, dtype=np.float32)
        out.layers[key] = logs.stored if method == "loess" else _matrix.build_layer(logs)
    if result.note:
        _anndata.logger.warning("%s", result.note)
    if result.divisors is not None:
        out.obs[storage.get_size_factor_key(key_added)] = result.divisors
        out.sources["obs", storage.get_size_factor_key(key_added)] = expression.source
    return out.write(source)


def _check_options(method: str, housekeeping: Any, gene_lengths: Any, target_sum: float | None, cycle: str) -> None:
    scalings = get_args(Scaling)
    _anndata.check_option("method", method, (*scalings, "full_quantile", "loess"))
    _anndata.check_option("cycle", cycle, get_args(Cycle))
    if (method == "housekeeping") != (housekeeping is not None):
        raise ValueError("method='housekeeping' and the genes in housekeeping=... go together: pass both or neither.")
    if method not in scalings and (gene_lengths is not None or target_sum is not None):
        raise ValueError(
            f"gene_lengths and target_sum apply to the scaling methods, not to {method!r}. Leave them out."
        )
    if method != "loess" and cycle != "fast":
        raise ValueError(f"cycle applies to method='loess', not to {method!r}. Leave it out.")
    if target_sum is not None:
        _anndata.check_range("target_sum", target_sum, 1e-6, 1e15)


def _read_gene_lengths(adata: AnnData, gene_lengths: Any) -> np.ndarray:
    if isinstance(gene_lengths, str):
        if gene_lengths not in adata.var:
            raise ValueError(
                f"adata.var[{gene_lengths!r}] is missing. "
                f"Columns present: {_anndata.format_first_values(adata.var.columns)}."
            )
        gene_lengths = adata.var[gene_lengths]
    elif isinstance(gene_lengths, dict | pd.Series):
        gene_lengths = pd.Series(gene_lengths)
        if not (gene_lengths.index.equals(adata.var_names) or isinstance(gene_lengths.index, pd.RangeIndex)):
            gene_lengths = gene_lengths[~gene_lengths.index.duplicated()].reindex(adata.var_names)
    if np.shape(gene_lengths) != (adata.n_vars,):
        raise ValueError(
            f"gene_lengths must hold one number for each of {adata.n_vars:,} genes, not {np.shape(gene_lengths)}."
        )
    lengths = pd.to_numeric(pd.Series(gene_lengths).astype(object), errors="coerce").to_numpy(
        np.float64, na_value=np.nan
    )
    is_invalid = ~(np.isfinite(lengths) & (lengths > 0))
    if is_invalid.any():
        raise ValueError(
            f"gene_lengths is missing or not positive for {is_invalid.sum():,} genes: "
            f"{_anndata.format_first_values(adata.var_names[is_invalid])}. Give their lengths, or drop them."
        )
    return lengths
