"""Which cells fail which QC metric."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import pdtr

from .populations import AMBIENT, MIN_POPULATION_SIZE, UNASSIGNED
from .thresholds import Rule, compute_robust_threshold, compute_thresholds

#: The Poisson probability below which a mitochondrial count is too low for the depth of its cell.
_DEPLETION_LEVEL = 1e-2
#: A nucleus has lost both depth and mitochondrial fraction: their product is below this fraction of the reference's.
_MAX_MITO_COUNT_RATIO = 1 / 12


@dataclass(frozen=True)
class Metric:
    """One value for each cell, NaN where it is missing; and whether it was read from ``obs`` or computed."""

    values: np.ndarray
    kind: str
    source: str = "obs"
    #: The value that stands for 100%, if the metric is a proportion.
    full_scale: float = 100.0


@dataclass(frozen=True)
class QcFailures:
    """A mask of cells for each reason, and by metric the thresholds: batches × populations × (low, high)."""

    masks: Mapping[str, np.ndarray]
    thresholds: Mapping[str, np.ndarray]

    @property
    def keep(self) -> np.ndarray:
        """The mask of cells that fail nothing."""
        return ~np.any(list(self.masks.values()), axis=0)


def find_hard_failures(metrics: Mapping[str, Metric], rules: Mapping[str, Rule]) -> np.ndarray:
    """Return the mask of cells that are beyond a ``hard`` threshold."""
    is_failed = np.zeros(len(next(iter(metrics.values())).values), bool)
    for name, rule in rules.items():
        if rule.hard is not None:
            is_failed |= rule.sides[0] * (metrics[name].values - rule.hard) > 0
    return is_failed


def _find_stripped_nuclei(
    fractions: np.ndarray, depths: np.ndarray, rule: Rule, is_reference: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the mask of cells that lack mitochondrial counts and depth, and the threshold on ``fractions``."""
    median, median_depth = np.median(fractions[is_reference]), np.median(depths[is_reference])
    logs = np.log(fractions[is_reference] + 0.5 / depths[is_reference])
    threshold = np.exp(compute_robust_threshold(logs, Rule((-1,), rule.z, margin=np.log(6), scale="better_side")))
    is_depleted = (fractions < threshold) & (depths < median_depth)
    is_depleted &= fractions * depths < _MAX_MITO_COUNT_RATIO * median * median_depth
    is_depleted[is_depleted] = (
        pdtr((fractions * depths)[is_depleted] + 1e-3, median * depths[is_depleted]) < _DEPLETION_LEVEL
    )
    return is_depleted, float(min(threshold, median))


def apply_thresholds(
    metrics: Mapping[str, Metric],
    rules: Mapping[str, Rule],
    batches: np.ndarray,
    populations: np.ndarray,
    *,
    depth_key: str | None,
    mito_key: str | None,
) -> QcFailures:
    """Compare each cell with the cells of its batch and population, given as codes.

    Empty droplets fail the metric ``depth_key``. With ``mito_key`` too, stripped nuclei fail for its low values.
    """
    shape = (int(batches.max()) + 1, max(int(populations.max()), AMBIENT) + 1)
    masks, thresholds = {}, {}
    for name, rule in rules.items():
        values = metrics[name].values
        bounds = thresholds[name] = compute_thresholds(values, rule, batches, populations, shape)
        if name == depth_key and (is_empty := populations == AMBIENT).any():
            ceiling = min(values[is_empty].max() + 1, np.inf if rule.sufficient is None else rule.sufficient)
            bounds[:, AMBIENT, 0] = np.maximum(bounds[:, AMBIENT, 0], ceiling)
        low, high = bounds[batches, populations].T
        masks[f"low {name}"], masks[f"high {name}"] = values < low, values > high
    if depth_key and mito_key and rules[mito_key].sufficient is None and np.isfinite(rules[mito_key].z):
        mito, depths, rule = metrics[mito_key], metrics[depth_key].values, rules[mito_key]
        fractions = mito.values / mito.full_scale
        is_usable = ~masks[f"high {mito_key}"] & ~masks[f"low {depth_key}"] & (fractions >= 0) & (depths > 0)
        for batch in np.unique(batches):
            cells = np.flatnonzero(batches == batch)
            for population in np.unique(populations[cells]):
                is_member = populations[cells] == population
                is_reference = is_usable[cells] & (is_member | (population == UNASSIGNED))
                if population != AMBIENT and is_reference.sum() >= 4 * MIN_POPULATION_SIZE:
                    is_nucleus, threshold = _find_stripped_nuclei(fractions[cells], depths[cells], rule, is_reference)
                    masks[f"low {mito_key}"][cells[is_nucleus & is_member]] = True
                    thresholds[mito_key][batch, population, 0] = threshold * mito.full_scale
    return QcFailures(masks, thresholds)


def add_missing_values(failures: QcFailures, metrics: Mapping[str, Metric]) -> QcFailures:
    """Return ``failures`` with one more reason for each metric: that its value is missing."""
    missing = {f"missing {name}": np.isnan(metric.values) for name, metric in metrics.items()}
    return replace(failures, masks={**failures.masks, **missing})
