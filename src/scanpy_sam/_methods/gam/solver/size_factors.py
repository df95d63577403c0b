"""Size factors from the genes that are constant along the lineages.

Library sizes rise and fall with the genes that change, so against them every constant gene seems to change too.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...._matrix import Matrix, compute_gene_moments, multiply_right
from .curves import assign_pseudotime_bins

#: With fewer genes, the library size is dominated by individual genes.
MIN_GENES = 20
_BINS_PER_CURVE, _CELLS_PER_BIN = 8, 20
#: However many genes change, the least variable genes with this fraction of the information are used, by iteration.
_INFORMATION_FRACTIONS = np.maximum(0.5 * 0.85 ** np.arange(20), 0.15)
#: Weighs genes as a negative binomial would, so that no abundant gene decides alone.
_TYPICAL_DISPERSION = 0.2


def estimate_stable_size_factors(counts: Matrix, totals: np.ndarray, curve: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Each cell's weighted sum over the stable genes, up to a factor; 0 for empty cells."""
    depth = totals / totals[curve >= 0].mean()
    scale = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
    scale = scale if counts.transform.row_scale is None else scale * counts.transform.row_scale
    moments = compute_gene_moments(
        counts.with_transform(replace(counts.transform, row_scale=scale)),
        assign_pseudotime_bins(curve, time, _BINS_PER_CURVE, _CELLS_PER_BIN),
    )
    mean = moments.pool_groups().mean[0]
    weights = 1 / (1 + _TYPICAL_DISPERSION * mean)
    is_detected = mean > 0
    weights[is_detected] *= _select_stable_genes(
        moments.sizes, moments.mean[:, is_detected], moments.squares[:, is_detected], weights[is_detected]
    )
    # The library size stands in for one count, for cells that have none in the stable genes.
    return multiply_right(counts, weights[:, None])[:, 0] + depth


def _select_stable_genes(sizes: np.ndarray, means: np.ndarray, squares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Alternate between the bins' factors and the genes that follow them within their noise."""
    df = len(sizes) - 1
    stable = np.ones(means.shape[1], bool)
    if not df:
        return stable
    factors = np.ones(len(sizes))
    for fraction in _INFORMATION_FRACTIONS:
        scaled = means / factors[:, None]
        level = sizes @ scaled / sizes.sum()
        noise = factors**-2 @ squares / max(sizes.sum() - len(sizes), 1) + 1e-9 * level**2
        mean_square = sizes @ (scaled - level) ** 2 / (df * noise)
        order = np.argsort(mean_square)
        cumulative_information = np.cumsum((weights * level)[order])
        threshold = max(
            1 + 3 * np.sqrt(2 / df),
            mean_square[order[np.searchsorted(cumulative_information, fraction * cumulative_information[-1])]],
        )
        stable = mean_square <= threshold
        factors = means @ (weights * stable) + 1 / sizes
        factors /= factors.mean()
    return stable
