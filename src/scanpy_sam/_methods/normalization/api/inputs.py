"""Inputs common to the normalising functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pandas.api.types import is_numeric_dtype

from .... import _anndata
from ...._anndata import Source
from ...._numerics.regression import Groups

if TYPE_CHECKING:
    from anndata import AnnData

#: Batches are confounded with the groups if their means explain more than this fraction of a group's contrast.
MAX_CONFOUNDING = 0.5
_MAX_LEVELS = 2000


def read_groups(adata: AnnData, bio_key: str | None, batch_key: str | None) -> Groups:
    """Read the biological groups, which may have missing values, and the batches. A constant column is ignored."""
    bio = None if bio_key is None else _anndata.read_labels(adata, bio_key)
    batch = None if batch_key is None else _anndata.read_labels(adata, batch_key, allow_missing=False)
    _check_level_counts({labels.key: len(labels.names) for labels in (bio, batch) if labels}, adata.n_obs)
    return Groups(
        adata.n_obs,
        bio.codes if bio and np.ptp(bio.codes) else None,
        batch.codes if batch and len(batch.names) > 1 else None,
    )


def read_covariates(adata: AnnData, keys: str | Sequence[str] | None) -> np.ndarray:
    """Cells × covariates, with indicators for labels."""
    names = [keys] if isinstance(keys, str) else [] if keys is None else list(keys)
    categorical_keys = [key for key in names if key in adata.obs and not is_numeric_dtype(adata.obs[key])]
    _check_level_counts({key: adata.obs[key].nunique() for key in categorical_keys}, adata.n_obs)
    return _anndata.build_design(adata, names).to_numpy()


def _check_level_counts(levels: dict[str, int], n_cells: int) -> None:
    for key, n_levels in levels.items():
        if n_levels > _MAX_LEVELS:
            raise ValueError(
                f"adata.obs[{key!r}] has {n_levels:,} labels, and a regression takes at most {_MAX_LEVELS:,}. "
                "Use coarser labels; pass a continuous variable as a numeric covariate."
            )
    _anndata.require_memory(48 * n_cells * sum(levels.values()), "The regression's design", "Use coarser labels.")


def build_log_layer_source(expression: _anndata.Expression, key: str) -> Source:
    """Return the provenance of a log layer computed from ``expression``; raise if ``key`` is the input layer."""
    if expression.source.layer == key:
        raise ValueError(f"The result would overwrite its input, {expression.name}. Choose another key_added.")
    return replace(expression.source, units="log", base=expression.source.base or math.e, looked_like=None)


def require_dense(adata: AnnData, what: str, bytes_per_entry: float = 4) -> None:
    """Raise ``ValueError`` if a dense cells × genes result would exceed the available memory."""
    _anndata.require_memory(
        bytes_per_entry * adata.n_obs * adata.n_vars,
        f"{what} is dense, and for {adata.n_obs:,} cells and {adata.n_vars:,} genes",
        "Keep fewer genes first, for example with `sam.pp.filter_genes_detected`.",
    )
