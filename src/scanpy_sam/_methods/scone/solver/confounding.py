"""Detection of regressions that remove biological variation.

Removing a factor always improves the metrics that count association with it, and these outnumber the metrics of
biological variation. A technical factor explains as much variance within cell types as overall. A factor that differs
only between cell types, such as RNA content, explains much variance overall and little within them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
from scipy.spatial.distance import cdist

from ...._numerics.pam import fit_pam
from ...._numerics.regression import build_indicators
from ...._numerics.svd import compute_truncated_svd, standardize_columns
from .procedures import Procedure

_N_PCS, _N_CLUSTERS, _MIN_CLUSTER_SIZE = 10, 8, 10
#: The minimum ratio of the variance fraction that a step explains within groups to the fraction overall.
#: Labelled groups must not lose separation, while clusters absorb part of a technical factor.
_LABEL_RATIO, _CLUSTER_RATIO = 1.0, 0.7
#: The absolute tolerance on that variance fraction.
_TOLERANCE = 0.02
#: Cluster separations in standard deviations: distinct above the first, segments of a gradient below the second.
_MIN_CLUSTER_SEPARATION, _MAX_GRADIENT_SEPARATION = 5.0, 4.0
#: A factor varies within clusters if each has this fraction of its total variance.
_MIN_WITHIN_VARIANCE_FRACTION = 0.8
#: A gradient is dominant if the next singular value is below the first ratio; or below the second and at noise level.
_SINGULAR_VALUE_RATIOS = 0.45, 0.6
#: The noise level, as a multiple of the last singular value.
_NOISE_RATIO = 1.2


def _compute_basis(columns: np.ndarray, removed: np.ndarray | None = None) -> np.ndarray:
    """An orthonormal basis of the centred columns, without what the basis ``removed`` already spans."""
    columns = standardize_columns(columns)
    svd = compute_truncated_svd(columns if removed is None else _project_out(columns, removed), columns.shape[1])
    return svd.u[:, svd.s > 1e-4 * np.sqrt(len(columns))]


def _project_out(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


def _sum_within_squares(values: np.ndarray, codes: np.ndarray) -> float:
    """The sum of squares about the means of the groups."""
    groups = build_indicators(codes[codes >= 0])
    return float(np.square(_project_out(values[codes >= 0], groups / np.sqrt(groups.sum(axis=0)))).sum())


def _compute_explained_fraction(points: np.ndarray, removed: np.ndarray, codes: np.ndarray) -> float:
    """Return the adjusted R² of the ``removed`` directions on the within-group sum of squares."""
    before, after, removed_df = (
        _sum_within_squares(values, codes) for values in (points, _project_out(points, removed), removed)
    )
    df = np.count_nonzero(codes >= 0) - len(np.unique(codes[codes >= 0]))
    return 1 - after / before * df / (df - removed_df) if before > 0 and df - removed_df > 1 else 0.0


def _iter_clusterings(points: np.ndarray, cluster_counts: Sequence[int]) -> Iterator[tuple[list[np.ndarray], float]]:
    """For each number of clusters: their masks, and the standard deviations between the closest two."""

    def compute_separation(first: np.ndarray, second: np.ndarray) -> float:
        line = first.mean(axis=0) - second.mean(axis=0)
        return line @ line / max(np.sqrt(((first @ line).var() + (second @ line).var()) / 2), 1e-12)

    distances = cdist(points, points)
    for n_clusters in cluster_counts:
        codes = fit_pam(distances, n_clusters).labels
        masks = [codes == code for code in np.unique(codes)]
        yield masks, min((compute_separation(points[a], points[b]) for a, b in combinations(masks, 2)), default=0.0)


def _varies_within_clusters(points: np.ndarray, removed: np.ndarray) -> bool:
    """Whether distinct clusters remain, and the ``removed`` directions vary within every one as they do overall."""
    residuals = _project_out(points, removed)
    explained = points - residuals
    min_variance = _MIN_WITHIN_VARIANCE_FRACTION * explained.var(axis=0).sum()
    return any(
        separation > _MIN_CLUSTER_SEPARATION
        and all(m.sum() >= _MIN_CLUSTER_SIZE and explained[m].var(axis=0).sum() > min_variance for m in masks)
        for masks, separation in _iter_clusterings(residuals, range(2, min(4, len(points) // _MIN_CLUSTER_SIZE) + 1))
    )


def _is_dominant_gradient(points: np.ndarray, removed: np.ndarray) -> bool:
    """Whether the ``removed`` directions contain a continuous gradient that dominates the variance."""
    explained = compute_truncated_svd(points - _project_out(points, removed), 1)
    # The logarithm adds quadratic and cubic components to a strong gradient.
    residuals = _project_out(points, _compute_basis(np.hstack([removed, explained.u**2, explained.u**3])))
    if np.linalg.norm(residuals, 2) >= np.clip(
        _NOISE_RATIO * np.linalg.norm(points[:, -1]), *np.multiply(explained.s[0], _SINGULAR_VALUE_RATIOS)
    ):
        return False
    return all(
        separation < _MAX_GRADIENT_SEPARATION for _, separation in _iter_clusterings(points @ explained.v, [2, 3])
    )


class _ResidualEmbedding:
    """The leading components of a sample once some ``columns`` are removed, and its groups: known, or clusters."""

    def __init__(self, sample: np.ndarray, columns: np.ndarray, bio: np.ndarray | None) -> None:
        self._removed, self._has_labels = _compute_basis(columns), bio is not None
        values = sample.astype(np.float32)
        if self._removed.size:
            values = _project_out(values, self._removed.astype(np.float32))
        svd = compute_truncated_svd(standardize_columns(values), _N_PCS, rough=True)
        self._points = svd.scores.astype(np.float64)
        if bio is None:
            # Partial whitening keeps one strong gradient from being split into many clusters.
            whitened = svd.u * np.sqrt(svd.s)
            bio = fit_pam(
                cdist(whitened, whitened), int(np.clip(len(sample) // _MIN_CLUSTER_SIZE, 1, _N_CLUSTERS))
            ).labels
        self._codes = bio

    def is_confounded_with(self, columns: np.ndarray, *, batches: bool = False) -> bool:
        """Whether ``columns`` explain too little variance within the groups, relative to overall."""
        removed = _compute_basis(columns, self._removed)
        overall, within = (
            _compute_explained_fraction(self._points, removed, c) for c in (np.minimum(self._codes, 0), self._codes)
        )
        required_ratio = _LABEL_RATIO if self._has_labels else _CLUSTER_RATIO
        if batches and not self._has_labels:  # a strong batch effect forms clusters, and is constant within them
            required_ratio *= _sum_within_squares(removed, self._codes) / max(removed.shape[1], 1)
        if within >= required_ratio * overall - _TOLERANCE:
            return False
        # A strong technical factor also forms clusters; its residuals distinguish it from biological variation.
        return (
            self._has_labels
            or batches
            or not any(f(self._points, removed) for f in (_is_dominant_gradient, _varies_within_clusters))
        )


def find_confounded_procedures(
    sample: np.ndarray,
    bio: np.ndarray | None,
    procedures: Sequence[Procedure],
    build_terms: Callable[[Procedure], np.ndarray],
) -> set[Procedure]:
    """The procedures of one scaling whose columns ``build_terms(procedure)`` are confounded.

    Procedures with the groups in their model estimate effects within groups, and always pass.
    """

    @cache
    def get_view(previous: Procedure) -> _ResidualEmbedding:
        return _ResidualEmbedding(sample, build_terms(previous), bio)

    @cache
    def is_safe(procedure: Procedure) -> bool:
        if procedure.bio or not procedure.adjusts:
            return True
        # Either step may come last, since strong factors mask within-group batch effects, and vice versa.
        earlier = [replace(procedure, factors="none", k=0), replace(procedure, batch="no_batch")]
        return any(
            previous != procedure
            and is_safe(previous)
            and not get_view(previous).is_confounded_with(build_terms(procedure), batches=batches)
            for previous, batches in zip(earlier, (False, True), strict=True)
        )

    return {procedure for procedure in procedures if not is_safe(procedure)}
