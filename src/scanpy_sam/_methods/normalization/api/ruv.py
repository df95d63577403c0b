"""Removing unknown unwanted variation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .... import _anndata
from ...._anndata import Outputs, public_function
from ...._anndata.counts import read_values
from ...._numerics.regression import Corrected, Groups, regress_out_gene_covariates
from ...._numerics.size_factors import estimate_size_factors
from ...._parallel import limit_threads
from .. import storage
from ..solver.adjust import Regressions
from ..solver.methods import Method, normalize_counts
from ..solver.ruv import fit_ruvg, fit_ruvr, fit_ruvs, select_empirical_controls
from .inputs import build_log_layer_source, read_covariates, read_groups, require_dense

if TYPE_CHECKING:
    from anndata import AnnData

_MAX_EMPIRICAL_CONTROLS = 2000


@public_function
def ruv(
    adata: AnnData,
    method: Literal["g", "r", "s"] = "g",
    *,
    n_comps: int = 1,
    negative_controls: Any = None,
    bio_key: str | None = None,
    replicate_key: str | None = None,
    batch_key: str | None = None,
    covariates: str | Sequence[str] | None = None,
    gene_covariates: str | Sequence[str] | None = None,
    scale: bool | None = None,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate factors of unwanted variation, and subtract them from the logarithms.

    Parameters
    ----------
    adata
        Counts, of which ``log1p`` is taken, or logarithms.
    method
        Find the factors in control genes (``"g"``), in the deviance residuals of a negative binomial regression on
        ``bio_key`` (``"r"``), or in the differences between replicate cells (``"s"``).
    n_comps
        Number of factors.
    negative_controls
        Genes without biological variation: names, a mask, or a Boolean ``var`` column. ``"empirical"`` takes
        well-detected genes that differ least between the groups of ``bio_key``. The default is ``"empirical"`` for
        ``"g"``, and all genes for ``"r"`` and ``"s"``.
    bio_key
        ``obs`` column of biological groups. Cells without one are corrected too.
    replicate_key
        For ``"s"``, the ``obs`` column whose cells are replicates of each other; by default ``bio_key``.
    batch_key, covariates
        Known unwanted variation among cells, removed first as by :func:`adjust`, keeping ``bio_key``.
    gene_covariates
        ``var`` columns, such as GC content. Each cell's own linear trend on them is removed first.
    scale
        Whether counts are divided by upper-quartile factors before logging. By default only for ``"r"``: the factors
        of the other two methods take up sequencing depth.
    layer, units
        The matrix to correct, and what it holds. ``"r"`` also looks for the counts behind a layer of logarithms.
    key_added
        Replaces ``'ruv'`` in all keys.

    Returns
    -------
    ``None``, or the copy, with

    ``layers['ruv']``
        Corrected logarithms: dense, float32, and possibly negative.
    ``obsm['X_ruv']``
        The unwanted factors, cells × ``n_comps``.
    ``var['ruv_control']``
        The genes that were used as controls.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(60, 100)
    >>> sam.pp.ruv(adata, method="g", negative_controls="negative_control", n_comps=3)
    >>> adata.obsm["X_ruv"].shape
    (60, 3)
    """
    out, key = Outputs(adata, "ruv", key_added, copy=copy), key_added or storage.RUV
    _anndata.check_option("method", method, ("g", "r", "s"))
    _anndata.check_option("scale", scale, (None, True, False))
    _anndata.check_min_integer("n_comps", n_comps, 1)
    groups, known_covariates = read_groups(adata, bio_key, batch_key), read_covariates(adata, covariates)
    gene_design = _anndata.build_design(adata, gene_covariates, axis="var").to_numpy()
    controls = _read_controls(adata, method, negative_controls, groups)
    replicates = _read_replicates(adata, method, replicate_key or bio_key, is_explicit=replicate_key is not None)
    if method == "r" and groups.bio is None:
        raise ValueError(
            "method='r' needs bio_key with two or more groups; otherwise the residuals contain biological variation."
        )
    n_read = _MAX_EMPIRICAL_CONTROLS if controls is None else len(controls)
    require_dense(adata, "The work of RUV", 16 if method == "s" else max(4, 8 * min(1, n_read / max(adata.n_vars, 1))))
    with limit_threads(n_jobs):
        expression = read_values(adata, layer, units)
        source, is_log = build_log_layer_source(expression, key), expression.source.units == "log"
        if scale and is_log:
            raise ValueError(f"scale=True applies to counts, and {expression.name} holds logarithms. Leave it out.")
        if controls is None:
            assert groups.bio is not None
            test_logs = expression.matrix if is_log else normalize_counts(expression.matrix, "upper_quartile").logs
            controls = select_empirical_controls(test_logs, groups.bio, _MAX_EMPIRICAL_CONTROLS)
        scaling: Method = "upper_quartile" if (method == "r" if scale is None else scale) else "none"
        logs = Corrected.from_matrix(expression.matrix if is_log else normalize_counts(expression.matrix, scaling).logs)
        logs = _remove_covariates(logs, groups, known_covariates, gene_design)
        if method == "g":
            result = fit_ruvg(logs, controls, n_comps)
        elif method == "s":
            result = fit_ruvs(logs, replicates, controls, n_comps)
        else:
            is_counts = expression.source.units == "counts"
            counts = (
                expression if is_counts else _anndata.read_expression(adata, need="counts", inherit=expression.source)
            ).matrix
            depth = estimate_size_factors(counts, "upper_quartile").effective_totals
            result = fit_ruvr(logs, counts, depth, groups, known_covariates, controls, n_comps)
        out.layers[key] = result.corrected.build_layer()
    out.obsm[storage.get_factors_key(key)] = result.factors
    out.var[storage.get_control_key(key)] = np.isin(np.arange(adata.n_vars), controls)
    out.sources["layers", key] = source
    return out.write(expression.source)


def _read_controls(adata: AnnData, method: str, negative_controls: Any, groups: Groups) -> np.ndarray | None:
    """Return the indices of the control genes, or ``None`` to select them empirically."""
    if negative_controls is None and method != "g":
        return np.arange(adata.n_vars)
    if negative_controls is not None and not (
        isinstance(negative_controls, str) and negative_controls == "empirical" and negative_controls not in adata.var
    ):
        return np.sort(_anndata.select_genes(adata, negative_controls, "negative_controls", allow_unknown=True))
    if groups.bio is None or groups.bio.max() < 1:
        raise ValueError(
            "Name the control genes with negative_controls=..., or pass bio_key with at least two groups, so that "
            "the genes that differ least between them can serve."
        )
    return None


def _read_replicates(adata: AnnData, method: str, key: str | None, *, is_explicit: bool) -> np.ndarray:
    if method != "s":
        if is_explicit:
            raise ValueError(f"replicate_key applies to method='s', not to {method!r}. Leave it out.")
        return np.empty(0, int)
    if key is None:
        raise ValueError("method='s' needs to know which cells are replicates. Pass replicate_key or bio_key.")
    labels = _anndata.read_labels(adata, key)
    if labels.sizes.max() < 2:
        raise ValueError(f"No two cells share a label in adata.obs[{key!r}], so there are no replicates.")
    return labels.codes


def _remove_covariates(
    logs: Corrected, groups: Groups, known_covariates: np.ndarray, gene_design: np.ndarray
) -> Corrected:
    if gene_design.shape[1]:
        logs = regress_out_gene_covariates(logs, gene_design)
    if groups.batch is None and not known_covariates.shape[1]:
        return logs
    model = Regressions(logs, groups, known_covariates).fit()
    return logs.subtract_product(model.unwanted, model.unwanted_effects)
