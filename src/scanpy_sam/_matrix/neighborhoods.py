"""Moments of neighbourhood means, without forming the averaged matrix."""

from __future__ import annotations

import numpy as np

from .._parallel import compile_kernel, imap_parallel, split_range
from .block import Block
from .passes import GeneMoments


@compile_kernel(fastmath=True)
def _accumulate_neighborhood_means(
    indptr: np.ndarray,
    indices: np.ndarray | None,
    data: np.ndarray,
    bounds: np.ndarray,
    members: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
    total: np.ndarray,
) -> None:
    for i in range(len(bounds) - 1):
        for member in range(bounds[i], bounds[i + 1]):
            first, last = indptr[members[member]], indptr[members[member] + 1]
            values = data[first:last]
            if indices is None:
                for gene in range(len(values)):
                    total[gene] += values[gene]
            else:
                genes = indices[first:last]
                for p in range(len(values)):
                    total[genes[p]] += values[p]
        weight = 1.0 / max(bounds[i + 1] - bounds[i], 1)
        for gene in range(len(total)):
            mean = total[gene] * weight
            sums[gene] += mean
            squares[gene] += mean * mean
            total[gene] = 0


def compute_neighborhood_moments(
    block: Block, bounds: np.ndarray, members: np.ndarray, groups: np.ndarray | None = None
) -> GeneMoments:
    """Moments, over neighbourhoods, of each gene's mean in a neighbourhood. ``detected`` is not counted.

    Neighbourhood ``i`` is the rows ``members[bounds[i]:bounds[i + 1]]``. ``groups`` codes them, in ascending order.
    """
    bounds, members = np.array(bounds, np.int64), np.array(members, np.int64)
    sizes = np.array([len(bounds) - 1]) if groups is None else np.bincount(groups)
    pieces = [
        (group, bounds[start + part.start : start + part.stop + 1])
        for group, (start, size) in enumerate(zip(np.cumsum(sizes) - sizes, sizes, strict=True))
        for part in split_range(int(size), 64)
    ]

    def sum_piece(piece: tuple[int, np.ndarray]) -> tuple[int, np.ndarray]:
        out = np.zeros((2, block.n_genes))
        _accumulate_neighborhood_means(
            *block.parts, piece[1], members, out[0], out[1], np.zeros(block.n_genes, np.float32)
        )
        return piece[0], out

    sums = np.zeros((len(sizes), 3, block.n_genes))
    for group, part in imap_parallel(sum_piece, pieces):
        sums[group, :2] += part
    return GeneMoments.from_sums(sizes, sums.transpose(0, 2, 1))
