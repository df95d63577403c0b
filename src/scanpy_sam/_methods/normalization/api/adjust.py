"""Regressing out known unwanted variation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .... import _anndata
from ...._anndata import Outputs, public_function
from ...._anndata.counts import read_values
from ...._matrix import build_dense_layer
from ...._numerics.regression import Corrected
from ...._numerics.standardized_pca import compute_standardized_pca
from ...._parallel import limit_threads
from ...qc.columns import read_qc
from .. import storage
from ..solver.adjust import Regressions
from .inputs import build_log_layer_source, read_covariates, read_groups, require_dense

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def adjust(
    adata: AnnData,
    *,
    batch_key: str | None = None,
    bio_key: str | None = None,
    qc_keys: str | Sequence[str] | None = None,
    n_qc_pcs: int | None = None,
    covariates: str | Sequence[str] | None = None,
    combat: bool = False,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Regress each gene on batch, QC principal components or given factors, and subtract their effects.

    Parameters
    ----------
    adata
        Logarithms. Counts are scaled to the mean total and logged as they are read.
    batch_key
        ``obs`` column of batches. All are moved to the first.
    bio_key
        ``obs`` column of biological groups, which are fitted too and never subtracted. Where batches nest within
        groups, each batch is moved to the mean of its group's batches, so the groups stay apart.
    qc_keys
        ``obs`` columns of QC metrics.
    n_qc_pcs
        How many of their principal components to remove; 2 if only ``qc_keys`` is given. Without ``qc_keys``, the
        recognised metrics in ``obs`` are used.
    covariates
        Further factors to remove: ``obs`` columns, or ``obsm`` keys such as ``"X_ruv"``.
    combat
        Remove the batches with ComBat, which shrinks their effects across genes and also evens out their variances.
    layer, units
        The matrix to read, and what it holds.
    key_added
        Write ``layers[key_added]`` instead.

    Returns
    -------
    ``None``, or the copy, with

    ``layers['adjusted']``
        Logarithms in the input's base: dense, float32, and possibly negative.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(60, 100, nested=True)
    >>> sam.pp.log_normalize(adata, method="tmm")
    >>> sam.pp.adjust(adata, layer="normalized", batch_key="batch", bio_key="bio", n_qc_pcs=2)
    >>> adata.layers["adjusted"].shape
    (60, 100)
    """
    out, key = Outputs(adata, "adjust", key_added, copy=copy), key_added or storage.ADJUSTED
    if combat and batch_key is None:
        raise ValueError("combat=True removes batches. Name their column with batch_key=...")
    groups = read_groups(adata, bio_key, batch_key)
    factors = np.hstack([_compute_qc_pcs(adata, qc_keys, n_qc_pcs), read_covariates(adata, covariates)])
    if batch_key is None and not factors.shape[1]:
        raise ValueError("There is nothing to adjust for. Pass batch_key, qc_keys or covariates that vary.")
    require_dense(adata, "The adjusted layer")
    with limit_threads(n_jobs):
        expression = read_values(adata, layer, units)
        source = build_log_layer_source(expression, key)
        logs = _anndata.apply_log_normalization(expression, "mean").matrix
        model = Regressions(Corrected.from_matrix(logs), groups, factors).fit(batch="combat" if combat else "batch")
        out.layers[key] = build_dense_layer(logs, model)
    if groups.batch is not None and not groups.build_batch_columns().shape[1]:
        _anndata.warn_user(f"No two batches share a group of {bio_key!r}, so batch effects are not identifiable.")
    return out.write(source)


def _compute_qc_pcs(adata: AnnData, qc_keys: str | Sequence[str] | None, n_qc_pcs: int | None) -> np.ndarray:
    if n_qc_pcs is not None:
        _anndata.check_min_integer("n_qc_pcs", n_qc_pcs, 0)
    if n_qc_pcs == 0 or (qc_keys is None and n_qc_pcs is None):
        return np.empty((adata.n_obs, 0))
    scores = compute_standardized_pca(read_qc(adata, qc_keys).to_numpy()).scores
    if n_qc_pcs is not None and n_qc_pcs > scores.shape[1]:
        raise ValueError(f"n_qc_pcs={n_qc_pcs}, but the QC metrics have {scores.shape[1]} components. Lower it.")
    return scores[:, : n_qc_pcs or 2]
