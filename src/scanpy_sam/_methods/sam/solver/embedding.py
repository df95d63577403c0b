"""From principal components to coordinates, for the subsample and for all cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._matrix import load_sparse_genes, project_cells
from ...._numerics.arithmetic import divide_or_zero
from ...._parallel import map_slices
from .inputs import Data, GeneSummary, Subsample
from .settings import Settings, compute_sampling_error
from .subspace import Components, WeightedMatrixOperator

#: The final PCA uses all cells if their selected genes have at most this many non-zero entries (0.6 GB).
MAX_PCA_ENTRIES = 8e7
#: Otherwise it uses a sample, of which this fraction are the most outlying cells, so that rare types stay visible.
_OUTLIER_FRACTION = 0.1
N_FINAL_STEPS = 3


@dataclass(frozen=True)
class Manifold:
    """``embedding = (features - means) @ loadings + origin``, before any alignment of batches."""

    embedding: np.ndarray
    loadings: np.ndarray
    origin: np.ndarray
    means: np.ndarray
    #: The eigenvalues of the components, and the total variance of the weighted genes.
    variances: np.ndarray
    total_variance: float
    #: Of each column of the embedding.
    std: np.ndarray


def compute_component_scales(components: Components, n_comps: int, settings: Settings, *, whiten: bool) -> np.ndarray:
    """The factor for the scores on each of the first ``n_comps`` components."""
    eigenvalues, n_cells = components.eigenvalues, len(components.basis_scores)
    kept = eigenvalues[:n_comps]
    if settings.components == "eigenvalue":
        return np.sqrt(kept * n_cells / (n_cells - 1)).astype(np.float32)
    # The first component that is not kept marks the noise. With few cells or genes, the last ones lie far below it.
    edge = min(n_comps, max(min(n_cells // 4, len(components.directions) // 2), 10))
    has_edge = len(eigenvalues) > edge and eigenvalues[edge] > 0
    noise = eigenvalues[edge] if has_edge else kept[kept > 0].min(initial=1) / 2
    ratio = np.maximum(kept / noise, 1)
    # The eigenvalues of noise spread in proportion to the sampling error, so an excess counts by its size beside that.
    std = (0.05 + (ratio - 1) / (ratio - 1 + compute_sampling_error(n_cells))) * ratio ** (1 / 6)
    if whiten:
        # The leading components of noise lead by chance. Favouring them would leave a space of few dimensions, in
        # which any cloud of points falls apart into clusters.
        std[:] = 1
    return divide_or_zero(std, np.sqrt(components.variances[:n_comps])).astype(np.float32)


def center_embedding(embedding: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Centre ``embedding`` in place, but for the offset of cosine distance. Return that shift and each column's SD."""
    n_cells = len(embedding)
    sums = map_slices(lambda rows: embedding[rows].sum(axis=0, dtype=np.float64), n_cells, 4096)
    shift = -(np.sum(sums, axis=0) / n_cells).astype(np.float32)

    def center_rows(rows: slice) -> tuple[np.ndarray, float]:
        embedding[rows] += shift
        squares = np.square(embedding[rows])
        return squares.sum(axis=0, dtype=np.float64), np.sqrt(squares.sum(axis=1)).sum(dtype=np.float64)

    squares, norms = zip(*map_slices(center_rows, n_cells, 4096), strict=True)
    if settings.metric == "cosine":
        # At the centre itself, every direction would be noise.
        offset = np.float32(settings.offset * sum(norms) / n_cells)
        embedding[:, -1] += offset
        shift[-1] += offset
    return shift, np.sqrt(np.sum(squares, axis=0) / n_cells)


def select_pca_cells(
    summary: GeneSummary, subsample: Subsample, genes: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """The ascending cells of the final PCA, or ``None`` for all."""
    moments = summary.feature_moments
    n_cells = int(moments.sizes.sum())
    fraction = max(MAX_PCA_ENTRIES / max(moments.detected[:, genes].sum(), 1), len(subsample.rows) / n_cells)
    if fraction >= 1 or (scores := subsample.outlier_scores) is None:
        return None
    is_outlier = scores > np.quantile(scores, 1 - _OUTLIER_FRACTION * fraction)
    return np.flatnonzero(is_outlier | (rng.random(n_cells) < (1 - _OUTLIER_FRACTION) * fraction))


def refine_on_cells(
    data: Data,
    summary: GeneSummary,
    genes: np.ndarray,
    scale: np.ndarray,
    directions: np.ndarray,
    rows: np.ndarray | None,
    settings: Settings,
) -> Components:
    """The components of ``rows``, or all cells, starting from the ``directions`` of the subsample, in one pass."""
    values = load_sparse_genes(data.features, genes, rows)
    batches, moments = data.batches if rows is None else data.batches[rows], summary.feature_moments.select_genes(genes)
    if rows is not None:
        moments = values.compute_moments(batches, len(moments.sizes))
    operator = WeightedMatrixOperator(values, scale, batches, moments)
    start = operator.start_from_directions(directions)
    return operator.refine_components(start, N_FINAL_STEPS, correct_diagonal=settings.correct_diagonal)


def build_manifold(
    data: Data,
    summary: GeneSummary,
    genes: np.ndarray,
    scale: np.ndarray,
    components: Components,
    component_scales: np.ndarray,
    settings: Settings,
    *,
    has_all_scores: bool,
) -> Manifold:
    """Embed all cells. Unless ``components`` has the scores of all cells, this makes one pass."""
    moments, n_comps, n_cells = summary.feature_moments, len(component_scales), len(data.batches)
    loadings = np.zeros((len(data.mask), n_comps), np.float32)
    loadings[genes] = components.directions[:, :n_comps] * scale[:, None] * component_scales
    if has_all_scores:
        # The components were found within batches. The embedding keeps what lies between them, for the integration.
        embedding = components.compute_scores(component_scales)
        batch_means = (moments.mean[:, genes] @ loadings[genes]).astype(np.float32)
        map_slices(
            lambda rows: np.add(embedding[rows], batch_means[data.batches[rows]], out=embedding[rows]), n_cells, 4096
        )
    else:
        embedding = project_cells(data.features, genes, loadings[genes])
    shift, std = center_embedding(embedding, settings)
    means = moments.pool_groups().mean[0]
    origin = (means[genes] @ loadings[genes] + shift).astype(np.float32)
    bessel_factor = n_cells / (n_cells - 1)
    total_variance = float(moments.within[genes] @ scale**2) * bessel_factor
    variances = components.eigenvalues[:n_comps] * bessel_factor
    return Manifold(embedding, loadings, origin, means, variances, total_variance, std)
