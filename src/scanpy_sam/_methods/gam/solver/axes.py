"""The common axis along which lineages of different lengths are compared."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .curves import Cells, Curves

#: For each lineage, ascending pseudotimes and their coordinates on the axis along which lineages are compared.
Axes = dict[int, tuple[np.ndarray, np.ndarray]]

#: Two lineages have the same end unless the gap between their last cells has a lower probability than this.
_END_PVALUE = 1e-4


@dataclass(frozen=True)
class Extents:
    """The first and last pseudotime of each lineage. Those that differ by sampling alone are equal."""

    first: dict[int, float]
    last: dict[int, float]

    @classmethod
    def from_cells(cls, cells: Cells, curves: Curves, lineages: list[int]) -> Extents:
        """The extents of ``lineages``.

        Where cells are sparse, the last cell falls short of the end by a random amount. Stretching each lineage to its
        last cell would shift them against each other, and every steep gene would appear to differ.
        """
        lineage = np.append(curves.lineage, -1)[cells.curve]
        first = _merge_maxima({code: -cells.time[lineage == code] for code in lineages})
        last = _merge_maxima({code: cells.time[lineage == code] for code in lineages})
        return cls({code: -value for code, value in first.items()}, last)

    @property
    def are_equal(self) -> bool:
        """Whether all lineages have the same length."""
        return len(set(self.last.values())) == 1


def build_progress_axes(curves: Curves, extents: Extents) -> Axes:
    """Map each lineage's pseudotime to its progress from 0 to 1, such that shared segments stay aligned.

    Dividing by each lineage's length would put the same cells at different coordinates on a long and a short lineage,
    and a gene that changes before they part would appear to differ between them.
    """
    axes, origin = {}, curves.span.min()
    for lineage, last in extents.last.items():
        others = [other for other in extents.last if other != lineage]
        splits, ends = curves.splits[lineage, others], np.array([extents.last[other] for other in others])
        times, progress = [origin if (splits > origin).any() else extents.first[lineage]], [0.0]
        for split in np.unique(splits):
            joint_ends = np.append(ends[splits >= split], last)
            if times[-1] < split < joint_ends.min():
                fraction = (split - times[-1]) / (joint_ends.mean() - times[-1])
                progress.append(progress[-1] + (1 - progress[-1]) * fraction)
                times.append(split)
        axes[lineage] = np.array([*times, last]), np.array([*progress, 1.0])
    return axes


def _merge_maxima(times: dict[int, np.ndarray]) -> dict[int, float]:
    """Each lineage's maximum, or that of a longer lineage if the two can have the same distribution."""
    merged: dict[int, float] = {}
    longest = None
    for code in sorted(times, key=lambda code: -times[code].max()):
        if longest is None or not _has_same_maximum(times[longest], times[code]):
            longest = code
        merged[code] = float(times[longest].max())
    return {code: merged[code] for code in times}


def _has_same_maximum(longer: np.ndarray, shorter: np.ndarray) -> bool:
    """The exceedance test: among the last cells of both, each belongs to ``longer`` with a constant probability."""
    n_beyond = np.count_nonzero(longer > shorter.max())
    overlaps = longer.min() < shorter.max() and 10 * n_beyond < len(longer) + 10
    return bool(overlaps and (len(longer) / (len(longer) + len(shorter))) ** n_beyond > _END_PVALUE)
