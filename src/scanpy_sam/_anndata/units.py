"""Telling counts, linear values, logarithms and scaled values apart, from the non-zero values of sampled cells."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .._matrix import Scan

Cells = list[np.ndarray]

_BASES = (math.e, 2.0, 10.0)
#: log2 of counts per million stays below the first; no logarithm of expression reaches the second.
_MAX_LOG_CPM, MAX_LOG_VALUE = 20.0, 40.0
#: The relative error that float32 storage, and a logarithm taken and undone, stay well below.
_TOLERANCE = 1e-3
#: Centred values have as much negative as positive mass; batch-corrected logarithms have a small fraction.
_MIN_CENTERED_MASS_RATIO = 0.4
#: Medians of samples that were normalised separately differ by less; 10,000 and a million, by more.
_MAX_TARGET_RATIO = 10.0


@dataclass(frozen=True)
class Inference:
    """``units`` is ``"counts"``, ``"linear"``, ``"log"``, ``"scaled"`` or ``"ambiguous"``.

    ``base`` is set if the values prove it. ``underlying`` is set for logarithms that are not normalised to one scale,
    and names the units of the values that they are the logarithms of.
    """

    units: str
    base: float | None = None
    underlying: str | None = None


def _undo_log(cells: Cells, base: float) -> Cells:
    return cells if base == 1 else [np.expm1(np.minimum(cell, MAX_LOG_VALUE) * math.log(base)) for cell in cells]


def _compute_multiple_errors(cells: Cells, min_distinct: int) -> np.ndarray:
    """Cells × (linear, each base): how far a cell's smallest values are from whole multiples of the first.

    NaN for a cell with fewer than ``min_distinct`` different values.
    """
    lowest = np.full((len(cells), 4), np.nan)
    for row, cell in zip(lowest, cells, strict=True):
        distinct = np.unique(np.abs(cell))[:4]
        row[: len(distinct)] = distinct
    linear = np.stack([_undo_log([lowest], base)[0] for base in (1.0, *_BASES)], axis=1)
    multiples = linear / linear[..., :1]
    # Multiples far above the unit would pass as whole numbers by rounding alone.
    is_resolved = (multiples[..., 1] > 1.5) & (np.nanmax(multiples, axis=2) < 1e3)
    errors = np.where(is_resolved, np.nanmax(np.abs(multiples - multiples.round()), axis=2), np.inf)
    return np.where(np.isnan(lowest[:, min_distinct - 1, None]), np.nan, errors)


def _infer_log_base(cells: Cells, scan: Scan) -> float | None:
    """The base that gives scaled counts or equal totals: 1 if the values are such already, ``None`` if none does."""
    if scan.n_negative or not cells:
        return None
    errors = {}
    bases = (1.0,) if scan.maximum > MAX_LOG_VALUE else (1.0, *_BASES)
    for base, column in zip(bases, _compute_multiple_errors(cells, 2).T, strict=False):
        totals, measured = np.array([cell.sum() for cell in _undo_log(cells, base)]), column[~np.isnan(column)]
        total_range = np.ptp(totals) / totals.mean() if len(cells) >= 5 else np.inf
        errors[base] = min(total_range, np.median(measured) if len(measured) >= 3 else np.inf)
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _TOLERANCE else None


def _is_whole(cell: np.ndarray) -> bool:
    """Whether values are whole numbers, up to the error of a float32 logarithm that was undone."""
    return bool((np.abs(cell - cell.round()) <= 1e-5 * np.abs(cell)).all())


def _is_centered(values: np.ndarray) -> bool:
    return bool(-values[values < 0].sum() > _MIN_CENTERED_MASS_RATIO * values[values > 0].sum())


def _is_fractional_counts(cells: Cells) -> bool:
    """Whether values look like counts after ambient-RNA correction, or with multi-mapping reads shared out."""
    values = np.concatenate(cells)
    if (values == values.round()).mean() > 0.5:
        return True
    # Correction only subtracts, so the density drops just above 1 and 2. In normalised data each cell has its own unit.
    for width in (0.1, 0.25):
        below, above = (
            [np.count_nonzero((values > k - w) & (values <= k - w + width)) for k in (1, 2)] for w in (width, 0)
        )
        if below[0] > 4 * above[0] + 20 and below[1] > 2 * above[1] + 5:
            return True
    return False


def _compute_tail_ratio(cells: Cells) -> float:
    """Return the typical ratio of a cell's maximum to its median, which is greater for counts than for logarithms."""
    return float(np.median([cell.max() / np.median(cell) for cell in cells]))


def _follows_depth(cells: Cells) -> bool:
    """Whether values rise with the number of detected genes, and cannot be normalised logarithms in any base."""
    n_detected, means = np.array([(len(cell), cell.mean()) for cell in cells]).T
    if len(cells) < 20 or not np.ptp(n_detected) or not np.ptp(means):
        return False
    low, high = np.percentile([cell.sum() for cell in _undo_log(cells, 2)], [10, 90])
    is_linear = high > _MAX_TARGET_RATIO * low or _compute_tail_ratio(cells) > 5
    return bool(is_linear and np.corrcoef(n_detected, means)[0, 1] > 0.2)


def _scales_with_totals(cells: Cells) -> bool:
    """Whether the totals differ and each cell's median follows its total, as in counts too deep to have zeros."""
    totals, medians = np.log([(cell.sum(), np.median(cell)) for cell in cells]).T
    if len(cells) < 20 or not np.ptp(medians) or np.ptp(np.percentile(totals, [10, 90])) < math.log(1.75):
        return False
    return bool(np.corrcoef(totals, medians)[0, 1] > 0.8)


def _find_log_base_of_fractional_counts(cells: Cells) -> float | None:
    """The base in which the values are logarithms of fractional counts that are not normalised, if any."""
    values = np.concatenate(cells)
    # In base 2, every whole number is the logarithm of a count.
    for base in _BASES if (values == values.round()).mean() <= 0.5 else ():
        linear = _undo_log(cells, base)
        is_reduced = max(cell.min() for cell in linear) <= 1 + _TOLERANCE
        if is_reduced and _is_fractional_counts(linear) and not len(_find_target_sums(linear)):
            return base
    return None


def _find_target_sums(cells: Cells) -> np.ndarray:
    """The totals to which the cells with fractional values were normalised, in ascending order; empty if none."""
    totals = np.sort([cell.sum() for cell in cells if not _is_whole(cell)])
    # Dropping rare genes after normalisation lowers each total a little.
    groups = np.split(totals, np.flatnonzero(np.diff(totals) > 0.05 * totals[1:]) + 1)
    shared = [group for group in groups if len(group) >= 4 and np.ptp(group) < 0.02 * group[0]]
    return np.array([group[-1] for group in shared] if sum(map(len, shared)) >= 0.9 * len(totals) else [])


def _find_log_base_of_counts(cells: Cells) -> float | None:
    """The base in which the values are logarithms of counts whose totals differ, if any."""
    for base in _BASES if cells else ():
        if all(_is_whole(_undo_log([cell], base)[0]) for cell in cells):
            totals = [cell.sum() for cell in _undo_log(cells, base)]
            return base if np.ptp(totals) > _TOLERANCE * max(totals) else None
    return None


def infer_units(cells: Cells, scan: Scan, *, marked_as_log: bool, named_as_counts: bool) -> Inference:
    """Infer the units of a matrix that has fractional values. Scaling without centring is not seen here."""
    if scan.n_negative > 0.01 * scan.n_nonzero:
        return Inference("scaled" if cells and _is_centered(np.concatenate(cells)) else "log")
    if not scan.n_negative and scan.maximum <= MAX_LOG_VALUE and (base := _find_log_base_of_counts(cells)):
        return Inference("log", base, "counts")
    base = _infer_log_base(cells, scan)
    if base and base != 1:
        return Inference("log", base, "linear" if len(_find_target_sums(_undo_log(cells, base))) > 1 else None)
    if cells and not scan.n_negative and not len(_find_target_sums(cells)):
        can_be_log = scan.maximum <= MAX_LOG_VALUE
        if base is None and can_be_log and (log_base := _find_log_base_of_fractional_counts(cells)):
            return Inference("log", log_base, "linear")
        # Scaled counts pass as corrected ones only if no cell was scaled up.
        is_reduced = base is None or max(cell.min() for cell in cells) <= 1
        if is_reduced and _is_fractional_counts(cells):
            return Inference("counts")
        if base is None:
            # uns['log1p'] describes X, and says nothing of a layer of counts or of values too large for logarithms.
            if (named_as_counts or not (marked_as_log and can_be_log)) and _follows_depth(cells):
                return Inference("counts")
            if (named_as_counts and scan.maximum > _MAX_LOG_CPM) or (not can_be_log and _scales_with_totals(cells)):
                return Inference("counts")
    if base == 1 or scan.maximum > MAX_LOG_VALUE:
        return Inference("linear", base)
    return Inference("log" if marked_as_log or 1 <= scan.maximum <= _MAX_LOG_CPM else "ambiguous")


def has_equal_totals(cells: Cells, base: float) -> bool:
    """Whether logarithms in ``base`` are of values that were normalised to a total over these same genes."""
    return len(_find_target_sums(_undo_log(cells, base))) > 0


def _classify_cell(cell: np.ndarray, errors: np.ndarray) -> str | None:
    """The units that one cell's values prove, given its row of :func:`_compute_multiple_errors`."""
    if _is_centered(cell):
        return "scaled values"
    if cell.min() < 0:
        return None
    if _is_whole(cell):
        return "counts" if np.ptp(cell) else None
    if cell.max() > MAX_LOG_VALUE:
        return "linear values"
    fitting = [base for base, error in zip((1.0, *_BASES), errors, strict=True) if error < _TOLERANCE / 10]
    if len(fitting) != 1:
        return None
    return "linear values" if fitting[0] == 1 else f"logarithms in base {fitting[0]:.3g}"


def find_mixed_units(cells: Cells, inference: Inference) -> list[str]:
    """The different units that groups of cells are in; empty if there is no evidence of more than one."""
    cells = [cell for cell in cells if len(cell) >= 10]
    kinds = list(map(_classify_cell, cells, _compute_multiple_errors(cells, 3)))
    proven = sorted(kind for kind, count in Counter(kinds).items() if kind and count >= 2)
    if inference.units == "log" and proven == ["scaled values"]:  # shallow cells of corrected logarithms
        return []
    # Normalisation leaves some cells whole by chance, so counts beside linear values are judged by their totals below.
    if len(set(proven) - {"counts"}) + ("counts" in proven and "linear values" not in proven) > 1:
        return proven
    others = [cell for cell, kind in zip(cells, kinds, strict=True) if kind is None and not _is_whole(cell)]
    if proven == ["counts"] and len(others) >= 10 and _resembles_logarithms(others):
        return [*proven, "logarithms"]
    linear = _undo_log(cells, inference.base or 1)
    targets = _find_target_sums(linear) if inference.base else np.empty(0)
    if len(targets) and targets[-1] > _MAX_TARGET_RATIO * targets[0]:
        return [f"values normalised to {target:,.0f}" for target in targets[[0, -1]]]
    totals = [cell.sum() for cell in linear if _is_whole(cell) and cell.min() < 1.5]
    if len(targets) and sum(np.abs(np.log(total / targets)).min() > 0.2 for total in totals) >= 2:
        return ["counts that are not normalised", f"values normalised to {targets[0]:,.0f}"]
    return []


def _resembles_logarithms(cells: Cells) -> bool:
    """Whether cells that prove no base are logarithms all the same, such as rounded ones."""
    if min(cell.min() for cell in cells) < 0:
        return False
    if max(cell.max() for cell in cells) > _MAX_LOG_CPM or np.median([len(np.unique(cell)) for cell in cells]) < 4:
        return False
    return not (_compute_tail_ratio(cells) > 8 or _is_fractional_counts(cells))
