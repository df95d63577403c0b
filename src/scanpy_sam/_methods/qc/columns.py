"""QC metrics in ``obs``: those of Scanpy, Seurat and scater, or of an aligner and Picard."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from anndata import AnnData

#: The metrics that mark damaged cells, with their names in order of preference: Scanpy's, Seurat's, scater's, others.
_ROLES = {
    "reads": [r"n_?reads"],
    "aligned": [r"ralign"],
    "counts": [r"total_counts", r"ncount_rna", r"sum", r"n_?counts?|n_?umis?|ncount_(originalexp|spatial)"],
    "genes": [
        r"n_genes_by_counts",
        r"nfeature_rna",
        r"detected|total_features(_by_counts)?",
        r"n_?genes?|nfeature_(originalexp|spatial)",
    ],
    "mito": [
        r"pct_counts_(mt|mito\w*)",
        r"(pct|percent|frac|fraction)[_.]?(mt|mito\w*)",
        r"subsets_(mt|mito\w*)_percent",
        r"(mt|mito)[_.]?(pct|percent|frac|fraction|ratio)",
    ],
    "spike_ins": [r"pct_counts_ercc", r"(pct|percent)[_.]?ercc", r"(altexps|subsets)_ercc\w*_percent"],
}
_ROLE_PATTERNS = {role: "|".join(patterns) for role, patterns in _ROLES.items()}
_QC_COLUMN_PATTERN = re.compile(
    r"naligned|total_dup|primer|insert_sz(_std)?|complexity|ndupr|pct_\w+_bases"
    r"|median_(cv_coverage|\w*prime_bias)|log1p_(total_counts|n_genes_by_counts)|pct_counts_.+",
    re.IGNORECASE,
)

# What a name says about which values are bad. The first match counts.
_KINDS = {
    "reads": f"{_ROLE_PATTERNS['reads']}|{_ROLE_PATTERNS['counts']}|naligned",
    "genes": _ROLE_PATTERNS["genes"],
    "log_reads": r"log1p_total_counts",
    "log_genes": r"log1p_n_genes_by_counts",
    "aligned": _ROLE_PATTERNS["aligned"],
    "contamination": f"{_ROLE_PATTERNS['mito']}|{_ROLE_PATTERNS['spike_ins']}|primer|pct_(ribosomal|intergenic)_bases",
    "low": r"pct_(mrna|coding|utr)_bases|complexity",
    "high": r"pct_counts_(hb|in_top_\d+_genes)|pct_intronic_bases|median_cv_coverage",
}


def classify_metric(key: str) -> str:
    """Return the kind of metric that a column's name suggests, as a key of ``solver.thresholds.KINDS``."""
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, str(key), re.IGNORECASE)), "both")


def is_percentage(key: str) -> bool:
    """Whether the column is one of Scanpy's or scater's, which are never fractions."""
    return str(key).startswith(("pct_counts_", "subsets_", "altexps_"))


def find_role_key(keys: Iterable[str], role: str) -> str | None:
    """Return the one of ``keys`` with the preferred name for a role such as ``"counts"`` or ``"mito"``."""
    keys = list(keys)
    return next((key for name in _ROLES[role] for key in keys if re.fullmatch(name, str(key), re.IGNORECASE)), None)


def _list_numeric_keys(obs: pd.DataFrame) -> list[str]:
    return [key for key, dtype in obs.dtypes.items() if dtype.kind in "iuf"]


def find_filter_keys(obs: pd.DataFrame) -> list[str]:
    """Return at most one numeric column for each metric that marks damaged cells, in the order of ``obs``."""
    keys = _list_numeric_keys(obs)
    if not {"sum", "detected"} <= set(keys):  # only the pair identifies scater's columns
        keys = [key for key in keys if str(key).lower() not in {"sum", "detected"}]
    selected = {find_role_key(keys, role) for role in _ROLES}
    return [key for key in keys if key in selected]


def find_qc_keys(adata: AnnData) -> list[str]:
    """Return the numeric columns with a recognised QC name. A metric's ``log1p_`` column replaces it."""
    filter_keys = find_filter_keys(adata.obs)
    keys = [
        key for key in _list_numeric_keys(adata.obs) if key in filter_keys or _QC_COLUMN_PATTERN.fullmatch(str(key))
    ]
    return [key for key in keys if f"log1p_{key}" not in keys]


def read_qc(adata: AnnData, qc_keys: str | Iterable[str] | None, *, allow_missing: bool = False) -> pd.DataFrame:
    """Return the metrics as a float64 table, cells by keys. ``None`` takes :func:`find_qc_keys`."""
    if qc_keys is None:
        qc_keys = find_qc_keys(adata)
    keys = list(dict.fromkeys([qc_keys] if isinstance(qc_keys, str) else qc_keys))
    if not keys:
        raise ValueError(
            "No QC metrics were given or found in adata.obs. Name their columns with qc_keys=[...], or run "
            "sc.pp.calculate_qc_metrics(adata, inplace=True) first."
        )
    if unknown := [key for key in keys if key not in adata.obs.columns]:
        raise ValueError(
            f"adata.obs lacks {len(unknown)} of the QC metrics: {unknown}. Its numeric columns are "
            f"{list(adata.obs.select_dtypes('number').columns)}; "
            "sc.pp.calculate_qc_metrics(adata, inplace=True) adds Scanpy's."
        )
    return pd.DataFrame({key: _read_metric(adata.obs[key], allow_missing) for key in keys}, index=adata.obs_names)


def _read_metric(column: pd.Series, allow_missing: bool) -> np.ndarray:
    slot = f"adata.obs[{column.name!r}]"
    if not pd.api.types.is_numeric_dtype(column):
        raise ValueError(
            f"A QC metric must be numeric, but {slot} has dtype {column.dtype}. Convert it with pd.to_numeric, "
            "or leave it out of qc_keys."
        )
    values = column.to_numpy(np.float64, na_value=np.nan, copy=True)
    missing = ~np.isfinite(values)
    if missing.any() and not allow_missing:
        raise ValueError(
            f"{slot} is missing or infinite for {missing.sum()} of {len(values)} cells. Drop those cells, as with "
            "sam.pp.filter_cells_qc(adata, qc_keys, missing='drop'), or leave the metric out of qc_keys."
        )
    values[missing] = np.nan
    return values
