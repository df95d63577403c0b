"""The thresholds beyond which a QC metric fails a cell."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from .bimodality import compute_dip_pvalue, fit_upper_component
from .populations import AMBIENT, MIN_POPULATION_SIZE, UNASSIGNED, compute_weighted_median

_MAD_TO_STD = 1.4826
#: The standard deviations from the median of a normal distribution to its lowest quintile.
_QUINTILE_Z = 0.8416
_DIP_LEVEL = 0.05
#: A smaller batch gets no median and scale of its own.
_MIN_BATCH_SIZE = 20


@dataclass(frozen=True)
class Rule:
    """How the thresholds of one metric are set. ``hard`` and ``sufficient`` are in the units of the metric."""

    #: The failing side or sides: -1 for low values, 1 for high ones.
    sides: tuple[int, ...]
    #: The distance of the threshold from the median, in robust standard deviations.
    z: float
    #: Whether to work on ``log1p`` of the values.
    log: bool = False
    #: On that scale, the minimum distance of the threshold from the median. Without it, clean data lose their tails.
    margin: float = 0.0
    #: A second minimum distance, as a fraction of the median.
    relative_margin: float = 0.0
    #: The scale is the MAD; or at most that of the better half, where frequent failures would mask each other; or at
    #: least that of the worse half, for a metric that may be skewed.
    scale: Literal["mad", "better_side", "worse_side"] = "mad"
    #: Whether the metric depends on the cell type, and so is compared within populations.
    by_population: bool = False
    #: Added to ``z`` within a population. The depths of a cell type have a longer lower tail than their scale implies.
    population_z_offset: float = 0.0
    #: A cell of any population passes up to this fraction of the distance from its batch's median to its threshold.
    batch_tolerance: float = 0.5
    #: Whether the better of two modes is the reference, even if it has fewer cells.
    prefer_better_mode: bool = False
    #: A cell beyond this always fails.
    hard: float | None = None
    #: A cell that reaches this never fails.
    sufficient: float | None = None
    flavor: Literal["robust", "scone"] = "robust"
    #: With ``flavor="scone"``: whether a bimodal metric is also compared with its better normal component.
    mixture: bool = True


def compute_min_depth(depths: np.ndarray) -> float:
    """Return the depth below which a barcode is no cell: a twentieth of the count-weighted median, within 1 to 100."""
    depths = depths[depths > 0]
    if not len(depths):
        return 1.0
    return float(np.clip(compute_weighted_median(depths, depths) / 20, min(1, depths.min()), 100))


def compute_robust_threshold(values: np.ndarray, rule: Rule) -> float:
    """Return a lower threshold that a minority of outliers hardly moves."""
    median = np.median(values)
    scale = _MAD_TO_STD * np.median(np.abs(values - median))
    if rule.scale == "better_side":
        scale = min(scale, _MAD_TO_STD * (np.quantile(values, 0.75) - median))
    elif rule.scale == "worse_side":
        scale = max(scale, (median - np.quantile(values, 0.2)) / _QUINTILE_Z) or values.std()
    threshold = float(median - max(rule.z * scale, rule.margin, rule.relative_margin * abs(median)))
    if rule.prefer_better_mode and len(values) >= _MIN_BATCH_SIZE:
        worse, better = _split_modes(values)
        if len(values) / 5 <= len(better) <= len(values) * 2 / 3:
            candidate = compute_robust_threshold(better, replace(rule, prefer_better_mode=False))
            if np.quantile(worse, 0.9) < candidate and np.median(worse) < np.median(better) - 3 * rule.margin:
                return max(threshold, candidate)
    return threshold


def _split_modes(values: np.ndarray) -> list[np.ndarray]:
    """Return the lower and upper part of ``values`` with the least within-part sum of squares (Otsu's method)."""
    ordered, sizes = np.sort(values), np.arange(1, len(values))
    between = np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (sizes * sizes[::-1])
    return np.split(ordered, [between.argmax() + 1])


def _compute_scone_threshold(values: np.ndarray, rule: Rule) -> float:
    """Return the strictest of the lower thresholds of scone's ``metric_sample_filter``."""
    median = np.median(values)
    estimates = [(median, _MAD_TO_STD * np.median(np.abs(values - median)))]
    if len(values) > 1:
        estimates.append((values.mean(), values.std(ddof=1)))
    if rule.mixture and np.ptp(values) > 0 and compute_dip_pvalue(values) < _DIP_LEVEL:
        estimates.append(fit_upper_component(values))
    return float(max(center - rule.z * scale for center, scale in estimates))


def _compute_stratified_thresholds(
    values: np.ndarray, rule: Rule, batches: np.ndarray, populations: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return lower thresholds, batches × populations. A small stratum gets its population's, shifted by batch."""
    estimate = compute_robust_threshold if rule.flavor == "robust" else _compute_scone_threshold
    thresholds, offsets = np.full(shape, estimate(values, rule)), np.zeros(shape[0])
    members = np.split(np.argsort(batches, kind="stable"), np.cumsum(np.bincount(batches))[:-1])
    large_batches = {batch: cells for batch, cells in enumerate(members) if _MIN_BATCH_SIZE <= len(cells) < len(values)}
    median = np.median(values)
    for batch, cells in large_batches.items():
        thresholds[batch], offsets[batch] = estimate(values[cells], rule), np.median(values[cells]) - median
    rule = replace(rule, z=rule.z + rule.population_z_offset)
    for population in np.unique(populations[populations != UNASSIGNED]) if rule.by_population else ():
        is_member = populations == population
        if is_member.sum() < MIN_POPULATION_SIZE:
            continue
        thresholds[:, population] = estimate(values[is_member] - offsets[batches[is_member]], rule) + offsets
        for batch, cells in large_batches.items():
            if len(stratum := cells[is_member[cells]]) >= _MIN_BATCH_SIZE:
                thresholds[batch, population] = estimate(values[stratum], rule)
    ceilings = (1 - rule.batch_tolerance) * (median + offsets) + rule.batch_tolerance * thresholds[:, UNASSIGNED]
    return np.minimum(thresholds, ceilings[:, None]) if rule.by_population and rule.flavor == "robust" else thresholds


def compute_thresholds(
    values: np.ndarray, rule: Rule, batches: np.ndarray, populations: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return the lowest and highest passing value, as an array of ``(*shape, 2)``: batches × populations × 2.

    Missing values, empty droplets and cells beyond ``rule.hard`` take no part in the estimates.
    """
    bounds = np.full((*shape, 2), (-np.inf, np.inf))
    for side in rule.sides:
        hard, sufficient = (None if bound is None else -side * bound for bound in (rule.hard, rule.sufficient))
        is_used = ~np.isnan(values) & (populations != AMBIENT)
        if hard is not None and rule.flavor == "robust":
            is_used &= -side * values >= hard
        thresholds = np.full(shape, -np.inf)
        if is_used.any() and np.isfinite(rule.z):
            oriented = -side * (np.log1p(values[is_used]) if rule.log else values[is_used])
            thresholds = _compute_stratified_thresholds(oriented, rule, batches[is_used], populations[is_used], shape)
            thresholds = -side * np.expm1(-side * thresholds) if rule.log else thresholds
            # A cell on the threshold passes, whatever the rounding.
            thresholds -= 1e-12 * np.abs(thresholds)
        thresholds = thresholds if sufficient is None else np.minimum(thresholds, sufficient)
        bounds[:, :, int(side > 0)] = -side * (thresholds if hard is None else np.maximum(thresholds, hard))
    return bounds


_READS = Rule(
    (-1,),
    3,
    log=True,
    margin=np.log(4),
    scale="better_side",
    by_population=True,
    population_z_offset=1,
    batch_tolerance=0.75,
)
_GENES = replace(_READS, scale="mad")
#: The rule for each kind of metric. Margins are in percentage points, and are rescaled for fractions.
KINDS = {
    "reads": _READS,
    "genes": _GENES,
    "log_reads": replace(_READS, log=False),
    "log_genes": replace(_GENES, log=False),
    "aligned": Rule((-1,), 3, margin=15, scale="better_side", hard=15),
    "contamination": Rule(
        (1,), 3, margin=10, relative_margin=0.6, scale="better_side", by_population=True, prefer_better_mode=True
    ),
    "low": Rule((-1,), 5, scale="worse_side"),
    "high": Rule((1,), 5, scale="worse_side"),
    "both": Rule((-1, 1), 5, scale="worse_side"),
}
