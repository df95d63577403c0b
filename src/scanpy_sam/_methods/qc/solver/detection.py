"""How often genes are detected, and how many a cell misses."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy.special import expit

from ...._matrix import Block, Matrix, select_native_dtype
from ...._parallel import compile_kernel, map_slices

#: Below this, a control gene counts as missed.
_DETECTION_THRESHOLD = 0.01
_AREA_RANGE = 15.0
_MAX_ITERATIONS = 25


@compile_kernel
def _count_entries(
    indptr: np.ndarray, indices: np.ndarray | None, data: np.ndarray, minimum: float, gene_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    by_cell, by_gene = np.zeros(len(indptr) - 1, np.int64), np.zeros(len(gene_mask), np.int64)
    for row in range(len(by_cell)):
        values, total = data[indptr[row] : indptr[row + 1]], 0
        for index in range(len(values)):
            gene = np.uint32(index if indices is None else indices[np.uint64(indptr[row] + index)])
            is_detected = (values[index] > 0) & (values[index] >= minimum) & gene_mask[gene]
            by_gene[gene] += is_detected
            total += is_detected
        by_cell[row] = total
    return by_cell, by_gene


def _count_block_detections(minimum: float, gene_mask: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray]:
    return _count_entries(*block.parts, minimum, gene_mask)


def count_detections(
    matrix: Matrix, minimum: float = 0, genes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each cell and for each gene, the number of positive entries in ``genes`` that reach ``minimum``."""
    gene_mask = np.zeros(matrix.shape[1], bool)
    gene_mask[slice(None) if genes is None else genes] = True
    by_cell, by_gene = zip(
        *select_native_dtype(matrix).map(partial(_count_block_detections, float(minimum), gene_mask)), strict=True
    )
    return np.concatenate(by_cell), np.sum(by_gene, axis=0)


def compute_poisson_zero_fractions(means: np.ndarray, library_sizes: np.ndarray) -> np.ndarray:
    """The fraction of zeros that sampling alone gives genes of these means, in cells of these sizes."""
    sizes = np.quantile(library_sizes, (np.arange(500) + 0.5) / 500) / library_sizes.mean()
    return np.exp(-np.outer(means, sizes)).mean(axis=1)


def _fit_logistic(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The intercept and slope of each row of ``y`` on ``x``, with the start and stopping rule of R's ``glm``.

    A row that does not converge gets a flat curve at its mean.
    """
    rate = y.mean(axis=1)
    with np.errstate(divide="ignore"):
        result = np.column_stack([np.log(rate) - np.log1p(-rate), np.zeros(len(y))])
    active = np.flatnonzero((rate > 0) & (rate < 1) & (np.ptp(x) > 0))
    sign = np.where(y[active], 1.0, -1.0)
    eta, previous = sign * np.log(3), np.inf
    for _ in range(_MAX_ITERATIONS):
        bounded = np.clip(eta, -30, 30)
        weights = expit(bounded) * expit(-bounded)
        target = weights * eta + sign * expit(-sign * bounded)
        center = weights @ x / weights.sum(axis=1)
        centered = x - center[:, None]
        slope = (target * centered).sum(axis=1) / (weights * centered**2).sum(axis=1)
        intercept = target.sum(axis=1) / weights.sum(axis=1) - slope * center
        eta = intercept[:, None] + slope[:, None] * x
        deviance = 2 * np.logaddexp(0, -sign * eta).sum(axis=1)
        converged = np.abs(deviance - previous) < 1e-8 * (deviance + 0.1)
        result[active[converged]] = np.column_stack([intercept, slope])[converged]
        active, sign, eta, previous = active[~converged], sign[~converged], eta[~converged], deviance[~converged]
    return result


def fit_false_negative_curves(controls: np.ndarray) -> np.ndarray:
    """For each cell, the logistic curve of missing a control gene on the log of its median where it is detected.

    Genes that no cell detects are left out; there must be another.
    """
    missed = controls < _DETECTION_THRESHOLD
    detected_genes = np.flatnonzero(~missed.all(axis=0))
    level = np.log([float(np.median(controls[~missed[:, gene], gene])) for gene in detected_genes])
    return np.vstack(
        map_slices(
            lambda rows: _fit_logistic(level, missed[rows][:, detected_genes]),
            len(missed),
            2**17 // len(detected_genes),
        )
    )


def compute_false_negative_area(curves: np.ndarray) -> np.ndarray:
    """The area under each curve, for log expression from 0 to 15."""
    intercept, slope = curves.T
    area = _AREA_RANGE * expit(intercept)
    sloped = np.abs(slope) > 1e-9
    start, slope = intercept[sloped], slope[sloped]
    area[sloped] = (np.logaddexp(0, start + _AREA_RANGE * slope) - np.logaddexp(0, start)) / slope
    return area
