"""Whether cells are one population without a trajectory."""

from __future__ import annotations

import numpy as np

from ...._numerics.neighbors import find_neighbors

_N_COMPONENTS = 5
_N_NEIGHBORS = 5
#: Cells whose first principal component has this many times the variance of the second lie along a line.
_MIN_ELONGATION = 4.0
#: In nats. The corners of a uniform square give 0.2, and a fork of three arms about 1.
_MIN_ENTROPY_DEFICIT = 0.25


def is_one_population(points: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether ``points`` are neither elongated nor more concentrated than an elliptical distribution.

    The null sample turns each whitened cell in a random direction. That keeps the covariance, and the heavy tails that
    uneven depth causes. The entropies are compared by the nearest-neighbor estimate of Kozachenko and Leonenko (1987).
    """
    centered = points - points.mean(axis=0)
    variances, axes = np.linalg.eigh(centered.T @ centered / len(points))
    components = np.flatnonzero(variances > 1e-12 * variances[-1])[::-1][:_N_COMPONENTS]
    if not len(components):
        return True
    if len(components) == 1 or variances[-1] > _MIN_ELONGATION * variances[-2]:
        return False
    whitened = centered @ axes[:, components] / np.sqrt(variances[components])
    null_sample = rng.normal(size=whitened.shape)
    null_sample *= (np.linalg.norm(whitened, axis=1) / np.linalg.norm(null_sample, axis=1))[:, None]
    deficit = _estimate_entropy(null_sample) - _estimate_entropy(whitened)
    # The standard error of the deficit is about 1 / sqrt(n).
    return bool(deficit < max(_MIN_ENTROPY_DEFICIT, 3 / np.sqrt(len(points))))


def _estimate_entropy(points: np.ndarray) -> float:
    """The differential entropy, up to a constant that depends on the shape of ``points``."""
    return points.shape[1] * float(np.log(find_neighbors(points, _N_NEIGHBORS + 1).distances[:, -1] + 1e-9).mean())
