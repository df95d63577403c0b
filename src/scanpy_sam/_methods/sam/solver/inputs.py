"""The solver's input, and what the first passes over it yield: gene statistics and a subsample of the cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...._matrix import Block, GeneMoments, Matrix, SparseRows, load_outliers, load_sparse_rows, summarize_matrix
from ...._numerics.arithmetic import divide_or_zero
from ...._numerics.gene_statistics import compute_excess_over_trend, compute_median_nonzero_square
from .settings import Settings

_MIN_SUBSAMPLE_CELLS, _MAX_SUBSAMPLE_CELLS = 4000, 20_000
#: Neighbours are found within batches, so each batch needs several neighbourhoods.
_MIN_CELLS_PER_BATCH = 200
#: The most outlying cells are added, as this fraction of the uniform subsample, so that rare types have neighbourhoods.
_OUTLIER_FRACTION = 0.05


@dataclass(frozen=True)
class Data:
    """``features`` feed the PCA and ``expression``, non-negative logarithms in ``base``, the dispersions."""

    features: Matrix
    expression: Matrix
    base: float
    mask: np.ndarray
    batches: np.ndarray


@dataclass(frozen=True)
class GeneSummary:
    """Statistics of each gene over all cells."""

    #: Whether the gene is in the mask, and varies within batches.
    usable: np.ndarray
    #: The robust z-score of the Fano factor among genes of similar mean.
    overdispersion: np.ndarray
    #: The median squared non-zero value, in the units of the features.
    nonzero_square: float
    linear_moments: GeneMoments
    feature_moments: GeneMoments


@dataclass(frozen=True)
class Subsample:
    """The cells on which the weights are iterated, with all genes: a uniform sample, then outliers."""

    rows: np.ndarray
    is_outlier: np.ndarray
    #: Of all cells, relative to the mean of their batch; ``None`` if the subsample has all cells.
    outlier_scores: np.ndarray | None
    batches: np.ndarray
    expression: SparseRows
    features: SparseRows
    expression_moments: GeneMoments
    feature_moments: GeneMoments


def get_subsample_size(n_cells: int, n_batches: int = 1) -> int:
    """The number of cells that the default flavour draws uniformly."""
    size = min(max(n_cells // 10, _MIN_CELLS_PER_BATCH * n_batches, _MIN_SUBSAMPLE_CELLS), _MAX_SUBSAMPLE_CELLS)
    return n_cells if n_cells <= 1.25 * size else size


def summarize_data(data: Data, settings: Settings, rng: np.random.Generator) -> tuple[GeneSummary, Subsample]:
    """Make one pass over each of the matrices of ``data``. A subsample of fewer than all cells takes a second."""
    n_cells, n_batches = len(data.batches), int(data.batches.max()) + 1
    size = get_subsample_size(n_cells, n_batches) if settings.subsample else n_cells
    rows = np.arange(n_cells) if size == n_cells else np.sort(rng.choice(n_cells, size, replace=False))
    expression = features = summarize_matrix(data.expression, data.base, data.batches, rows)
    if data.features is not data.expression:
        features = summarize_matrix(data.features, data.base, data.batches, rows)
    log_moments, linear_moments = expression.log_moments, expression.linear_moments
    usable = data.mask & (log_moments.within > 0)
    if not usable.any():
        raise ValueError("No gene varies between cells" + (" of a batch." if n_batches > 1 else "."))

    # On the linear scale the markers of rare cells stand out; the log scale withstands outliers.
    overdispersion = np.mean([compute_excess_over_trend(scale, usable) for scale in (log_moments, linear_moments)], 0)
    nonzero_square = compute_median_nonzero_square(log_moments, usable)
    unit_ratio = features.log_moments.within.sum() / log_moments.within.sum()
    summary = GeneSummary(usable, overdispersion, nonzero_square * unit_ratio, linear_moments, features.log_moments)
    values = expression.subsample, features.subsample
    if size == n_cells:
        return summary, Subsample(
            rows, np.zeros(size, bool), None, data.batches, *values, log_moments, features.log_moments
        )
    pooled = log_moments.pool_groups()
    std = np.sqrt(pooled.within + settings.variance_floor * nonzero_square) * usable
    return summary, _add_outliers(data, rows, *values, pooled.mean[0], std)


def _add_outliers(
    data: Data, rows: np.ndarray, expression: SparseRows, features: SparseRows, mean: np.ndarray, std: np.ndarray
) -> Subsample:
    """Extend the uniform sample ``rows``. Its own scores set the threshold, so that one pass finds and reads them."""
    n_batches, batches = int(data.batches.max()) + 1, data.batches[rows]
    scores = expression.compute_outlier_scores(mean, std)
    # Scores are compared within batches, or a deep or distant batch would supply all outliers.
    prior = scores.mean() or 1.0
    batch_means = (np.bincount(batches, scores, n_batches) + prior) / (np.bincount(batches, minlength=n_batches) + 1)
    threshold = np.quantile(scores / batch_means[batches], 1 - _OUTLIER_FRACTION * len(rows) / len(data.batches))
    thresholds = threshold * batch_means[data.batches]
    is_outlier = scores > thresholds[rows]
    thresholds[rows] = np.inf
    scores, outliers = load_outliers(data.expression, mean, std, thresholds)
    added = np.flatnonzero(scores > thresholds)
    rows, is_outlier = np.append(rows, added), np.append(is_outlier, np.ones(len(added), bool))
    expression, batches = expression.append_rows(outliers), data.batches[rows]
    moments = feature_moments = expression.compute_moments(batches, n_batches)
    if data.features is data.expression:
        features = expression
    else:
        features = features.append_rows(load_sparse_rows(data.features, added))
        feature_moments = features.compute_moments(batches, n_batches)
    scores /= batch_means[data.batches]
    return Subsample(rows, is_outlier, scores, batches, expression, features, moments, feature_moments)


def _compute_squared_norms(mask: np.ndarray, block: Block) -> np.ndarray:
    return block.with_data(block.data.astype(np.float64) ** 2).as_matrix() @ mask


def normalize_cell_norms(matrix: Matrix, mask: np.ndarray) -> Matrix:
    """The matrix with each cell scaled to unit length over the genes in ``mask``."""
    squares = np.concatenate(list(matrix.map(partial(_compute_squared_norms, mask.astype(np.float64)))))
    factor = divide_or_zero(matrix.transform.factor, np.sqrt(squares))
    return matrix.with_transform(replace(matrix.transform, factor=factor))
