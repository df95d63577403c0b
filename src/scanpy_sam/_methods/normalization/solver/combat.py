"""ComBat (Johnson, Li and Rabinovic 2007): batch means and variances, shrunk across genes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Combat:
    """Batches × genes corrections: a residual ``r`` becomes ``r * scale + shift``."""

    scale: np.ndarray
    shift: np.ndarray


def fit_combat(effects: np.ndarray, squares: np.ndarray, sizes: np.ndarray) -> Combat:
    """Shrink a regression's batch ``effects``, given each batch's residual sums of ``squares`` and its size.

    The effects must be centred, weighting batches by size. Genes without residuals lose their whole effect.
    """
    varies = squares.sum(axis=0) > 1e-12 * sizes.sum()
    if sizes.min() < 2:
        raise ValueError(
            f"ComBat needs two cells in every batch, but {np.count_nonzero(sizes < 2)} have only one. "
            "Drop those cells, or remove the batches by regression, with combat=False."
        )
    if varies.sum() < 2:
        raise ValueError("ComBat needs at least two genes that vary within batches.")
    n = sizes[:, None]
    variance = squares[:, varies].sum(axis=0) / sizes.sum()
    location, within = effects[:, varies] / np.sqrt(variance), squares[:, varies] / variance
    batch_variance = within / (n - 1)
    prior_mean, tau2 = location.mean(axis=1, keepdims=True), location.var(axis=1, ddof=1, keepdims=True)
    mean, variance_of_variances = (
        batch_variance.mean(axis=1, keepdims=True),
        batch_variance.var(axis=1, ddof=1, keepdims=True),
    )
    if not mean.all():
        raise ValueError("ComBat needs variation within every batch, but the cells of one are identical.")
    shape = 2 + mean**2 / np.maximum(variance_of_variances, 1e-12)
    rate = mean * (shape - 1)
    for _ in range(200):
        shrunk = (n * tau2 * location + batch_variance * prior_mean) / (n * tau2 + batch_variance)
        previous, batch_variance = (
            batch_variance,
            (rate + (within + n * (location - shrunk) ** 2) / 2) / (n / 2 + shape - 1),
        )
        if np.abs(batch_variance / np.maximum(previous, 1e-300) - 1).max() < 1e-8:
            break
    scale, shift = np.ones_like(effects), np.zeros_like(effects)
    scale[:, varies] = batch_variance**-0.5
    shift[:, varies] = (location - shrunk) * np.sqrt(variance / batch_variance)
    return Combat(scale, shift)
