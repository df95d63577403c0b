"""The eight metrics of a normalised matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist

from ...._numerics.correlation import compute_correlations
from ...._numerics.order_statistics import compute_row_quantiles
from ...._numerics.pam import fit_pam
from ...._numerics.silhouette import compute_silhouette
from ...._numerics.svd import standardize_columns
from ...._parallel import compile_kernel, split_range
from ...normalization.solver import Adjustment

Definitions = Literal["scone", "slides"]

SIGNS = {
    "BIO_SIL": 1,
    "BATCH_SIL": -1,
    "PAM_SIL": 1,
    "EXP_QC_COR": -1,
    "EXP_UV_COR": -1,
    "EXP_WV_COR": 1,
    "RLE_MED": -1,
    "RLE_IQR": -1,
}
"""+1 where a high value is good."""

_MIN_RANGE = 1e-3
_BLOCK_ENTRIES = 2**17
_GRAM_GENES = 2048
_MIN_FLOAT32_OPERATIONS = 1e9
_QUARTILES = np.array([0.25, 0.5, 0.75])


@dataclass(frozen=True)
class ScoringInputs:
    """Annotations of the scored cells, by metric: codes for the silhouettes, and columns for the associations."""

    labels: dict[str, np.ndarray]
    factors: dict[str, np.ndarray]
    n_pcs: int
    n_clusters: Sequence[int]
    definitions: Definitions


@dataclass(frozen=True)
class ScoredSample:
    """The scaled values of the scored cells, in both memory orders."""

    by_cell: np.ndarray
    by_gene: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> ScoredSample:
        """Wrap cells × genes ``values``; as float32 if large, since rounding errors average out over many genes."""
        dtype = np.float32 if len(values) * values.size > _MIN_FLOAT32_OPERATIONS else np.float64
        return cls(values.astype(dtype, copy=False), np.ascontiguousarray(values.T, dtype))


def compute_metrics(sample: ScoredSample, model: Adjustment, scoring_inputs: ScoringInputs) -> dict[str, float]:
    """Return the metrics of ``sample`` after the adjustment ``model``, which is applied block by block."""
    dtype = sample.by_cell.dtype
    model = replace(model, unwanted=model.unwanted.astype(dtype), unwanted_effects=model.unwanted_effects.astype(dtype))
    gram, medians, varies = _scan_genes(sample.by_gene, model)
    components = _compute_components(gram, scoring_inputs.n_pcs)
    distances = cdist(components, components)
    metrics = {name: np.nanmean(compute_silhouette(distances, codes)) for name, codes in scoring_inputs.labels.items()}
    metrics["PAM_SIL"] = max(
        compute_silhouette(distances, fit_pam(distances, k).labels).mean() for k in scoring_inputs.n_clusters
    )
    association = _compute_r_squared if scoring_inputs.definitions == "scone" else _compute_max_spearman
    metrics |= {name: association(components, factors) for name, factors in scoring_inputs.factors.items()}
    lower, middle, upper = _compute_rle_quartiles(sample.by_cell, model, medians, varies)
    metrics["RLE_MED"] = np.mean(middle**2)
    metrics["RLE_IQR"] = (
        np.var(upper - lower, ddof=1) if scoring_inputs.definitions == "scone" else np.mean(upper - lower)
    )
    return {name: float(metrics[name]) for name in SIGNS if name in metrics}


@compile_kernel(fastmath=True)
def _standardize_rows(values: np.ndarray, standardized: np.ndarray, varies: np.ndarray) -> None:
    """Fill in whether each row varies, and its centred values at unit length (zero if it does not)."""
    for gene in range(len(values)):
        row, out, total, squares = values[gene], standardized[gene], 0.0, 0.0
        low = high = row[0]
        for i in range(len(row)):
            low, high = min(low, row[i]), max(high, row[i])
            if high - low >= _MIN_RANGE:
                break
        varies[gene] = high - low >= _MIN_RANGE
        for i in range(len(row)):
            total += row[i]
        mean = total / len(row)
        for i in range(len(row)):
            squares += (row[i] - mean) ** 2
        scale = 1 / np.sqrt(squares) if varies[gene] else 0.0
        for i in range(len(row)):
            out[i] = (row[i] - mean) * scale


def _scan_genes(by_gene: np.ndarray, model: Adjustment) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cells' cross products over standardised genes, each gene's median, and whether it varies."""
    (n_genes, n_cells), middle = by_gene.shape, by_gene.shape[1] // 2
    gram, medians, varies = np.zeros((n_cells, n_cells)), np.empty(n_genes, by_gene.dtype), np.empty(n_genes, bool)
    buffer = np.empty((min(n_genes, _GRAM_GENES), n_cells), by_gene.dtype)
    for chunk in split_range(n_genes, _GRAM_GENES):
        standardized = buffer[: chunk.stop - chunk.start]
        for rows in split_range(len(standardized), max(16, _BLOCK_ENTRIES // n_cells)):
            genes = slice(chunk.start + rows.start, chunk.start + rows.stop)
            values = model.adjust_transposed(by_gene[genes], genes)
            _standardize_rows(values, standardized[rows], varies[genes])
            values.partition(middle, axis=1)
            medians[genes] = (values[:, : (n_cells + 1) // 2].max(axis=1) + values[:, middle]) / 2
        gram += standardized.T @ standardized
    if not varies.any():
        raise ValueError("No gene varies between cells after this procedure.")
    return gram, medians, varies


def _compute_rle_quartiles(
    by_cell: np.ndarray, model: Adjustment, medians: np.ndarray, varies: np.ndarray
) -> np.ndarray:
    """Return the three quartiles of each cell's relative log expression."""
    quartiles = np.empty((3, len(by_cell)))
    for cells in split_range(len(by_cell), max(16, _BLOCK_ENTRIES // by_cell.shape[1])):
        values = model(by_cell[cells], cells)
        values -= medians
        values = values if varies.all() else values.compress(varies, 1)
        quartiles[:, cells] = compute_row_quantiles(values, _QUARTILES).T
    return quartiles


def _compute_components(gram: np.ndarray, n_pcs: int) -> np.ndarray:
    """The leading eigenvectors that carry variance, largest first."""
    n = len(gram)
    if n < 70 * n_pcs:
        values, vectors = scipy.linalg.eigh(gram, subset_by_index=(max(0, n - n_pcs), n - 1))
    else:
        start = np.random.default_rng(0).standard_normal(n)  # the converged result does not depend on it
        values, vectors = eigsh(gram, n_pcs, which="LA", v0=start, tol=1e-12)
    return np.ascontiguousarray(vectors[:, values > 1e-6 * values[-1]][:, ::-1])


def _compute_r_squared(components: np.ndarray, factors: np.ndarray) -> float:
    """The fraction of the components' pooled variance that the factors explain. Components are centred."""
    factors = standardize_columns(factors)
    fitted = factors @ np.linalg.lstsq(factors, components, rcond=1e-9)[0]
    return np.square(fitted).sum() / np.square(components).sum()


def _compute_max_spearman(components: np.ndarray, factors: np.ndarray) -> float:
    return np.square(compute_correlations(components, factors, ranks=True)).max()


def compute_overall_scores(
    metrics: np.ndarray, names: Sequence[str], weights: np.ndarray, definitions: Definitions
) -> np.ndarray:
    """Each procedure's weighted mean of its signed metrics, or of their ranks. Higher is better."""
    signed = metrics * [SIGNS[name] for name in names]
    if definitions == "scone":
        signed = np.column_stack([compute_ranks(column) for column in signed.T])
    return signed @ weights / weights.sum()


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Average ranks from 1. Values that differ only by rounding error tie."""
    ordered, tolerance = np.sort(values), 1e-14 + 1e-10 * np.abs(values)
    return (
        np.searchsorted(ordered, values - tolerance) + np.searchsorted(ordered, values + tolerance, side="right") + 1
    ) / 2
