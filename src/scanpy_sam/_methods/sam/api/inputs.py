"""The matrices that SAM runs on."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...._anndata import Source, get_source
from ...._anndata.annotations import read_gene_mask, read_labels
from ...._anndata.expression import Expression, Units, read_expression
from ...._anndata.validation import logger, require_memory, warn_user
from ..solver import MAX_PCA_ENTRIES, Data, SamFit, Settings, get_subsample_size, normalize_cell_norms

if TYPE_CHECKING:
    from anndata import AnnData


def _read_log_expression(adata: AnnData, layer: str | None, units: Units = "auto") -> Expression:
    return read_expression(adata, layer, units, need="log", dtype=np.float32, out_of_core=True)


def _find_non_negative_ancestor(adata: AnnData, expression: Expression) -> Expression:
    """``expression``, or the nearest ancestor of a corrected layer that has no negative values."""
    seen = {expression.source.layer}
    while (
        expression.scan.n_negative
        and (source := get_source(adata, "layers", expression.source.layer))
        and source.layer not in seen
    ):
        seen.add(source.layer)
        logger.warning("%s has negative values, so dispersions come from its parent.", expression.name)
        expression = _read_log_expression(adata, source.layer)
    return expression


def read_sam_data(
    adata: AnnData,
    settings: Settings,
    *,
    layer: str | None,
    units: Units,
    dispersion_layer: str | None = None,
    batch_key: str | None = None,
    mask_var: Any = None,
) -> tuple[Data, Source]:
    """Check and gather what the solver needs, and the source of its embedding."""
    if adata.n_obs < 3:
        raise ValueError(f"SAM needs at least 3 cells, and adata has {adata.n_obs}.")
    mask = read_gene_mask(adata, mask_var)
    batches = np.zeros(adata.n_obs, np.int64)
    if batch_key is not None:
        batches = read_labels(adata, batch_key, allow_missing=False).codes
        hint = f"Is adata.obs[{batch_key!r}] a column of batches?"
        require_memory(160 * (batches.max() + 1) * adata.n_vars, f"Scoring {batches.max() + 1:,} batches", hint)
    if not settings.subsample:
        description = f"flavor='paper', which holds {adata.n_obs:,} cells × {mask.sum():,} genes as a dense matrix,"
        require_memory(
            8 * adata.n_obs * mask.sum(), description, "Use the default flavor, or fewer genes with mask_var=..."
        )
    features = _read_log_expression(adata, layer, units)
    if features.matrix.storage != "memory":
        n_loaded_cells = get_subsample_size(adata.n_obs, batches.max() + 1) if settings.subsample else adata.n_obs
        # The subsample is in memory twice while its blocks are merged. The PCA's copy has 8 bytes for each entry.
        n_entries = features.scan.n_nonzero
        size = 16 * n_entries * n_loaded_cells / adata.n_obs + 8 * min(n_entries, MAX_PCA_ENTRIES) + 2000 * adata.n_obs
        description = f"SAM on {adata.n_obs:,} cells, of which it holds {n_loaded_cells:,},"
        require_memory(size, description, "Run it on a subset of the cells.")
    non_negative = (
        _find_non_negative_ancestor(adata, features)
        if dispersion_layer in {None, layer}
        else _read_log_expression(adata, dispersion_layer)
    )
    non_negative.check_non_negative(
        "Dispersions need expression that is not scaled or corrected: run this before `sc.pp.scale`, "
        "or on `adata.raw.to_adata()`, or name such a layer (`sam.tl.sam` takes it as dispersion_layer=...)."
    )
    matrix = normalize_cell_norms(features.matrix, mask) if settings.scaling == "cells" else features.matrix
    return Data(matrix, non_negative.matrix, non_negative.base, mask, batches), replace(
        features.source, metric=settings.metric
    )


def warn_of_noise(fit: SamFit) -> None:
    """Warn if the structure test is not significant."""
    if not fit.structure.is_significant:
        warn_user(
            "The data show no structure above a permutation null: the leading eigenvalue is "
            f"{fit.structure.ratio:.2f} times that of the null (p = {fit.structure.pvalue:.2g}). "
            "Gene weights and any clusters are likely to be noise."
        )
