"""From moments to gene weights, and from weights to the genes of the PCA."""

from __future__ import annotations

import numpy as np

from ...._matrix import GeneMoments
from ...._numerics.arithmetic import divide_or_zero
from ...._numerics.gene_statistics import compute_fano_factors
from .inputs import GeneSummary
from .settings import Settings


def compute_gene_scores(
    spatial: GeneMoments | None, moments: GeneMoments, genes: GeneSummary, k: int, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's dispersion and score, from the ``spatial`` moments of means over ``k`` cells, if there are any."""
    if settings.dispersion == "fano":
        dispersions = compute_fano_factors(spatial or moments) * genes.usable
        return dispersions, dispersions
    # A random graph gives a fraction of 1 / k. Subtracting all of that lets chance differences grow with iteration.
    fraction = np.minimum(divide_or_zero(spatial.within, moments.within), 1) if spatial else 0.6 / k
    total = np.maximum(fraction - 0.5 / k, 0) + settings.overdispersion * np.maximum(genes.overdispersion, 0)
    # The score saturates, so that the markers of subtle types count nearly as much as those of broad types.
    return fraction * genes.usable, total / (total + settings.half_saturation) * genes.usable


def compute_batch_dispersions(spatial: GeneMoments, moments: GeneMoments) -> np.ndarray:
    """Batches × genes: the variance of neighbourhood means over that of cells, up to the last batch with queries."""
    count = len(spatial.sizes)
    return divide_or_zero(
        spatial.squares * moments.sizes[:count, None], moments.squares[:count] * spatial.sizes[:, None]
    )


def saturate_scores(scores: np.ndarray, n_saturated: int) -> np.ndarray:
    """Scores over the mean of the ``n_saturated`` largest, capped at 1."""
    top = np.sort(scores[scores > 0])[-n_saturated:]
    return np.minimum(scores / top.mean(), 1) if len(top) else scores


def select_largest(values: np.ndarray, count: int) -> np.ndarray:
    """The ascending indices of the ``count`` largest values. Of equal values, the first are taken."""
    threshold = np.partition(values, -count)[-count]
    larger = np.flatnonzero(values > threshold)
    return np.sort(np.append(larger, np.flatnonzero(values == threshold)[: count - len(larger)]))


def select_weighted_genes(
    weights: np.ndarray, variances: np.ndarray, genes: GeneSummary, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """The ascending indices of the ``settings.n_genes`` genes of most variance after weighting, and their factors."""
    squares = weights**settings.weight_exponent
    if settings.scaling == "genes":
        squares = divide_or_zero(squares, variances + settings.variance_floor * genes.nonzero_square)
    weighted = squares * variances * genes.usable
    selected = select_largest(weighted, min(max((weighted > 0).sum(), 1), settings.n_genes or len(weighted)))
    return selected, np.sqrt(squares[selected])
