"""The table of which comparisons were tested."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ... import _anndata
from .solver.comparisons import TESTED, Comparison


def describe_comparison(group: str, condition: str, comparison: Comparison) -> dict[str, Any]:
    """One row of the stored ``comparisons``."""
    n_reference_samples, n_samples = comparison.sizes
    return {
        "group": group,
        "condition": condition,
        "n_samples": n_samples,
        "n_reference_samples": n_reference_samples,
        "paired": comparison.blocks is not None,
        "status": comparison.status,
    }


def report_skipped(comparisons: pd.DataFrame, hint: str) -> None:
    """Log the comparisons that were not tested; raise ``ValueError`` with ``hint`` if none was."""
    skipped = comparisons[comparisons["status"] != TESTED]
    has_several = comparisons["condition"].nunique() > 1
    names = skipped["group"] + " in " + skipped["condition"] if has_several else skipped["group"]
    reasons = "; ".join(
        f"{status}: {_anndata.format_first_values(names[skipped['status'] == status])}"
        for status in skipped["status"].unique()
    )
    if len(skipped) == len(comparisons):
        raise ValueError(f"No group can be tested ({reasons}). {hint}")
    if len(skipped):
        _anndata.logger.warning("%d of %d comparisons are skipped (%s).", len(skipped), len(comparisons), reasons)


def encode_labels(table: pd.DataFrame, groups: list[str], conditions: list[str]) -> pd.DataFrame:
    """``table`` with categorical ``group`` and ``condition`` columns."""
    return table.assign(
        group=pd.Categorical(table["group"], np.array(groups, object)),
        condition=pd.Categorical(table["condition"], np.array(conditions, object)),
    )
