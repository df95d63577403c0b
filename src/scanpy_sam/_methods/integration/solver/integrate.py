"""Progressive integration of all batches, and alignment of new batches to a fixed reference."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...._numerics.neighbors import find_neighbors
from ...._parallel import map_parallel
from .conditions import position_conditions
from .matching import BatchMatch, expand_weights, find_partners, match_batch
from .moments import match_local_moments
from .profiles import Profiles, build_averaging_matrix, compute_profiles

#: Shifts are estimated on samples. All batches share the total, within the bounds for one batch.
_TOTAL_SAMPLE_SIZE, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 20_000, 1000, 3000
#: Within the same bounds, the reference sample has this many times the cells of the batch that is matched to it.
_REFERENCE_SIZE_RATIO = 8
#: A cell outside the sample gets the mean result of this many sampled cells.
_N_INTERPOLATION_NEIGHBORS = 3
#: A reference outweighs any query in the pooled moments by this factor for each cell.
_REFERENCE_WEIGHT = 1e6


@dataclass(frozen=True)
class _Batch:
    """The rows of one batch in random order, of which the first ``sample_size`` are its sample."""

    code: int
    rows: np.ndarray
    sample_size: int


def _split_batches(batches: np.ndarray, rng: np.random.Generator) -> list[_Batch]:
    """Return the batches in descending order of size."""
    order = rng.permutation(len(batches))
    sizes = np.bincount(batches)
    rows = np.split(order[np.argsort(batches[order], kind="stable")], np.cumsum(sizes)[:-1])
    sample_size = int(np.clip(_TOTAL_SAMPLE_SIZE // len(sizes), _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
    return [_Batch(code, rows[code], sample_size) for code in np.argsort(-sizes, kind="stable").tolist()]


def _interpolate_values(points: np.ndarray, sample_values: np.ndarray, metric: str) -> np.ndarray:
    """Extend ``sample_values``, which belong to the first rows of ``points``, to all rows."""
    n_sampled = len(sample_values)
    if n_sampled == len(points):
        return sample_values
    indices = find_neighbors(points[:n_sampled], _N_INTERPOLATION_NEIGHBORS, metric, queries=points[n_sampled:]).indices
    return np.concatenate([sample_values, build_averaging_matrix(indices, n_sampled) @ sample_values])


def _match_all_cells(points: np.ndarray, reference: Profiles, metric: str, batch: _Batch) -> BatchMatch:
    """Match the sample of ``batch``, and return the result for all of ``batch.rows``."""
    values = points[batch.rows]
    sample = values[: batch.sample_size]
    match = match_batch(compute_profiles(sample, np.zeros(len(sample), int), metric), reference)
    columns = _interpolate_values(values, np.column_stack([match.shifts, match.weights]).astype(np.float32), metric)
    return replace(match, shifts=columns[:, :-1], weights=columns[:, -1])


def _compute_reference_weights(
    reference: Profiles, points: np.ndarray, weights: np.ndarray, metric: str, rng: np.random.Generator
) -> np.ndarray:
    """Return the weight of each reference cell: that of its partners among the shifted ``points``, if reciprocal."""
    rows = rng.permutation(len(points))[: max(len(reference.coordinates), _MIN_SAMPLE_SIZE)]
    profiles = compute_profiles(points[rows], np.zeros(len(rows), int), metric)
    partners = find_partners(reference, reference.coordinates, profiles)
    return expand_weights(reference, partners.reciprocity) * (partners.averaging_matrix @ weights[rows])


def _integrate_condition(points: np.ndarray, batches: np.ndarray, metric: str, rng: np.random.Generator) -> np.ndarray:
    """Match batches to a growing reference, from the largest to the smallest; then match local moments."""
    batches = np.unique(batches, return_inverse=True)[1]
    pending = _split_batches(batches, rng)
    merged, retried_codes = [pending.pop(0)], set()
    points, weights = points.copy(), np.zeros(len(points), np.float32)
    max_shifts = np.zeros(len(pending) + 1)
    while pending:
        # The reference grows by half in each iteration, so it is rebuilt O(log(n_batches)) times.
        group_size = max(len(merged) // 2, 1)
        group, pending = pending[:group_size], pending[group_size:]
        rows = rng.permutation(np.concatenate([batch.rows for batch in merged]))
        sample = rows[: min(max(_REFERENCE_SIZE_RATIO * len(group[0].rows), _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)]
        reference = compute_profiles(points[sample], batches[sample], metric)
        matches = map_parallel(partial(_match_all_cells, points, reference, metric), group)
        for batch, match in zip(group, matches, strict=True):
            if not match.is_matched and pending and batch.code not in retried_codes:
                # A batch that is merged later may share populations with both this batch and the reference.
                retried_codes.add(batch.code)
                pending.append(batch)
                continue
            points[batch.rows] += match.shifts
            weights[batch.rows], max_shifts[batch.code] = match.weights, match.median_shift
            merged.append(batch)
        group_rows = np.concatenate([batch.rows for batch in group])
        if weights[group_rows].any():
            sample_weights = _compute_reference_weights(reference, points[group_rows], weights[group_rows], metric, rng)
            rows = np.concatenate([sample, rows[len(sample) :][weights[rows[len(sample) :]] == 0]])
            weights[rows] = np.maximum(weights[rows], _interpolate_values(points[rows], sample_weights, metric))
    # Residual shifts are bounded by the batch effect that matching found. Batches that resemble the reference still
    # move towards the pooled mean, so they get the mean bound.
    max_shifts = np.maximum(max_shifts, max_shifts.sum() / max(len(max_shifts) - 1, 1))
    return match_local_moments(points, batches, weights, max_shifts, np.ones(len(max_shifts)), rng)


def integrate_batches(
    embedding: np.ndarray, batches: np.ndarray, conditions: np.ndarray | None, metric: str, rng: np.random.Generator
) -> np.ndarray:
    """Return ``embedding`` without the differences between ``batches``, and with those between ``conditions``."""
    if not batches.any():
        return embedding
    if conditions is None or not conditions.any():
        return _integrate_condition(embedding, batches, metric, rng)
    integrated = np.empty_like(embedding)
    for condition in np.unique(conditions):
        rows = conditions == condition
        integrated[rows] = _integrate_condition(embedding[rows], batches[rows], metric, rng)
    return position_conditions(embedding, integrated, batches.astype(np.int64), conditions, rng)


def align_to_reference(
    points: np.ndarray,
    batches: np.ndarray,
    reference_points: np.ndarray,
    metric: str,
    rng: np.random.Generator,
    *,
    min_signal_fraction: float = 0.0,
) -> np.ndarray:
    """Return ``points`` with each of their ``batches`` aligned to ``reference_points``, which do not move.

    A batch is not changed if less than ``min_signal_fraction`` of its squared shifts exceeds sampling noise.
    """
    sample = reference_points[rng.permutation(len(reference_points))[:_MAX_SAMPLE_SIZE]]
    reference = compute_profiles(sample, np.zeros(len(sample), int), metric)
    group = _split_batches(batches, rng)
    matches = map_parallel(partial(_match_all_cells, points, reference, metric), group)
    points, weights, max_shifts = points.copy(), np.zeros(len(points), np.float32), np.zeros(len(group) + 1)
    for batch, match in zip(group, matches, strict=True):
        if match.signal_fraction >= min_signal_fraction:
            points[batch.rows] += match.shifts
            weights[batch.rows], max_shifts[batch.code] = match.weights, match.median_shift
    if not weights.any():
        return points
    return match_local_moments(
        np.vstack([points, sample]),
        np.concatenate([batches, np.full(len(sample), len(group))]),
        np.concatenate([weights, _compute_reference_weights(reference, points, weights, metric, rng)]),
        max_shifts,
        np.append(np.ones(len(group)), _REFERENCE_WEIGHT),
        rng,
    )[: len(points)]
