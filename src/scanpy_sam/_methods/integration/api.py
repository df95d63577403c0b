"""The ``condition_key`` of ``tl.sam``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ... import _anndata

if TYPE_CHECKING:
    from anndata import AnnData


def read_conditions(adata: AnnData, batch_key: str | None, condition_key: str | None) -> np.ndarray | None:
    """Return each cell's condition code, or ``None`` without ``condition_key``."""
    if condition_key is None:
        return None
    if batch_key is None:
        raise ValueError(
            f"condition_key={condition_key!r} names the differences that integration keeps, and nothing is integrated "
            "with batch_key=None. Pass batch_key too, or leave condition_key out."
        )
    conditions = _anndata.read_labels(adata, condition_key, allow_missing=False)
    batches = _anndata.read_labels(adata, batch_key, allow_missing=False)
    n_combinations = len(np.unique(conditions.codes.astype(np.int64) * len(batches.names) + batches.codes))
    if n_combinations == len(conditions.names) and len(batches.names) > 1:
        _anndata.warn_user(
            f"Each condition in adata.obs[{condition_key!r}] has one batch in adata.obs[{batch_key!r}], so batch "
            "effects cannot be estimated and no cell is moved. Leave condition_key out to merge the conditions."
        )
    return conditions.codes
