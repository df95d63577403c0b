"""Size factors: one divisor per cell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from .._matrix import Block, Matrix, load_dense, multiply_right, scan_matrix, select_native_dtype
from .size_factor_kernels import compute_margins, compute_trimmed_log_ratios, compute_upper_quartiles

Scaling = Literal["total", "housekeeping", "upper_quartile", "tmm", "deseq"]

_MIN_COMPLETE_GENES = 20
_POOL_COUNTS = 20
"""The expected count of a low-depth cell in one pool of genes."""


@dataclass(frozen=True)
class SizeFactors:
    """Library sizes, and the factors that correct them for composition (geometric mean 1, as in edgeR).

    ``note`` describes the fallback, if the method's standard definition was undefined for the data.
    """

    totals: np.ndarray
    composition: np.ndarray
    note: str = ""

    @property
    def effective_totals(self) -> np.ndarray:
        """Library size times composition factor; its logarithm is a count model's offset."""
        return self.totals * self.composition

    @property
    def divisors(self) -> np.ndarray:
        """Effective totals scaled to mean 1, as in scone. Empty cells get 1."""
        effective, is_nonempty = self.effective_totals, self.totals > 0
        return (
            np.where(is_nonempty, effective / effective[is_nonempty].mean(), 1.0)
            if is_nonempty.any()
            else np.ones(len(is_nonempty))
        )


def estimate_size_factors(counts: Any, method: Scaling = "total", *, genes: np.ndarray | None = None) -> SizeFactors:
    """Estimate size factors of non-negative cells × genes counts, given as an array or a :class:`Matrix`.

    ``genes`` masks the housekeeping genes. Empty cells and all-zero genes take no part.
    """
    counts = select_native_dtype(counts if isinstance(counts, Matrix) else Matrix.from_array(counts))
    if method == "total":
        return SizeFactors(scan_matrix(counts).totals, np.ones(counts.shape[0]))
    margins = _Margins.from_counts(counts)
    is_nonempty = margins.cells > 0
    if is_nonempty.sum() < 2:
        return SizeFactors(margins.cells, np.ones(len(is_nonempty)))
    if method == "housekeeping":
        assert genes is not None
        sizes, note = _estimate_housekeeping_sizes(counts, margins, genes)
    else:
        sizes, note = {
            "upper_quartile": _estimate_quartile_sizes,
            "tmm": _estimate_tmm_sizes,
            "deseq": _estimate_deseq_sizes,
        }[method](counts, margins)
    logs = np.log(sizes[is_nonempty] / margins.cells[is_nonempty])
    composition = np.ones(len(is_nonempty))
    composition[is_nonempty] = np.exp(logs - logs.mean())
    return SizeFactors(margins.cells, composition, note)


def _map_cells(counts: Matrix, function: Callable[[Block], np.ndarray]) -> np.ndarray:
    return np.concatenate(list(counts.map(function, label="Size factors")))


@dataclass(frozen=True)
class _Margins:
    """Each cell's total, each gene's total, and the number of cells that detect each gene."""

    cells: np.ndarray
    genes: np.ndarray
    detected: np.ndarray

    @classmethod
    def from_counts(cls, counts: Matrix) -> _Margins:
        cells, genes = [], np.zeros((2, counts.shape[1]))
        for totals, sums in counts.map(lambda block: compute_margins(*block.parts, block.n_genes)):
            cells.append(totals)
            genes += sums
        return cls(np.concatenate(cells), genes[0], genes[1])


def _sum_genes(counts: Matrix, margins: _Margins, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's counts in some genes, and what its library size predicts."""
    observed = multiply_right(replace(counts, dtype=np.float64), genes[:, None]).ravel()
    return observed, margins.cells * (observed.sum() / margins.cells.sum())


def _estimate_housekeeping_sizes(counts: Matrix, margins: _Margins, genes: np.ndarray) -> tuple[np.ndarray, str]:
    observed, expected = _sum_genes(counts, margins, genes)
    if not observed.any():
        raise ValueError("The housekeeping genes have no counts in any cell. Choose genes that are expressed.")
    n_undetected = np.count_nonzero((observed == 0) & (expected > 0))
    note = f"{n_undetected} cells have no counts in the housekeeping genes, so their library sizes set their factors."
    return np.where(observed > 0, observed, expected), note if n_undetected else ""


def _compute_quartiles(counts: Matrix, margins: _Margins) -> np.ndarray:
    n_genes = int(np.count_nonzero(margins.genes))
    return _map_cells(counts, lambda block: compute_upper_quartiles(block.indptr, block.data, n_genes))


def _estimate_quartile_sizes(counts: Matrix, margins: _Margins) -> tuple[np.ndarray, str]:
    quartiles = _compute_quartiles(counts, margins)
    undefined = np.count_nonzero((quartiles == 0) & (margins.cells > 0))
    if not undefined:
        return quartiles, ""
    # The quartile of the non-zero counts would be 1 or 2 in nearly every shallow cell, whatever its depth.
    low, high = np.quantile(margins.genes[margins.genes > 0], [0.55, 0.95], method="nearest")
    observed, expected = _sum_genes(counts, margins, (margins.genes >= low) & (margins.genes <= high))
    return margins.cells * (observed + 1) / (expected + 1), (
        f"The upper quartile is zero in {undefined} cells, so every cell is scaled by its counts in the genes around "
        "the upper quartile of the average cell (percentiles 55 to 95)."
    )


def _estimate_deseq_sizes(counts: Matrix, margins: _Margins) -> tuple[np.ndarray, str]:
    is_nonempty = margins.cells > 0
    complete = np.flatnonzero(margins.detected == is_nonempty.sum())
    # In droplet data, the one or two genes seen in every cell would make all factors reflect their expression.
    if len(complete) < min(_MIN_COMPLETE_GENES, np.count_nonzero(margins.genes) / 1000):
        return _estimate_pooled_sizes(counts, margins, len(complete))

    def load_complete_genes(block: Block) -> np.ndarray:
        values = block.array()[:, complete].astype(np.float64)
        return values.toarray() if sparse.issparse(values) else values

    reference = np.exp(
        counts.sum(lambda block: np.log(load_complete_genes(block)[is_nonempty[block.rows]]).sum(axis=0))
        / is_nonempty.sum()
    )
    sizes = _map_cells(counts, lambda block: np.median(load_complete_genes(block) / reference, axis=1))
    note = f"The factors rest on the few genes ({len(complete)}) that are detected in every cell."
    return sizes, note if len(complete) < min(_MIN_COMPLETE_GENES, len(margins.genes) / 2) else ""


def _estimate_pooled_sizes(counts: Matrix, margins: _Margins, n_complete: int) -> tuple[np.ndarray, str]:
    """The median of ratios over pools of similarly expressed genes, each detectable in low-depth cells."""
    n_detected = np.count_nonzero(margins.genes)
    # The largest genes would fill many pools and dominate the median.
    order = np.argsort(-margins.genes, kind="stable")[n_detected // 100 : n_detected]
    mass = margins.genes[order]
    low_depth = np.quantile(margins.cells[margins.cells > 0], 0.1) * mass.sum() / margins.genes.sum()
    start = (np.cumsum(mass) - mass) / mass.sum()
    pools = np.unique(np.floor(start * max(1, low_depth // _POOL_COUNTS)), return_inverse=True)[1]
    members = sparse.csr_matrix((np.ones(len(order)), (order, pools)), shape=(len(margins.genes), pools[-1] + 1))
    fractions = margins.genes @ members / margins.genes.sum()

    def compute_median_ratios(block: Block) -> np.ndarray:
        pooled = block.array() @ members
        pooled = pooled.toarray() if sparse.issparse(pooled) else pooled
        # Half a count on each side shrinks nearly empty cells towards their library size.
        return np.median((pooled + 0.5) / (np.outer(margins.cells[block.rows], fractions) + 0.5), axis=1)

    return margins.cells * _map_cells(counts, compute_median_ratios), (
        f"Too few genes ({n_complete}) are detected in every cell, so the median ratio is taken over {len(fractions)} "
        "pools of similarly expressed genes, without the top 1% of genes."
    )


def _select_tmm_reference(counts: Matrix, margins: _Margins) -> int:
    is_nonempty = np.flatnonzero(margins.cells)
    fractions = _compute_quartiles(counts, margins)[is_nonempty] / margins.cells[is_nonempty]
    if np.median(fractions) > 0:
        return int(is_nonempty[np.abs(fractions - fractions.mean()).argmin()])
    roots = _map_cells(
        counts,
        lambda block: compute_margins(*block.with_data(np.sqrt(block.data, dtype=np.float64)).parts, block.n_genes)[0],
    )
    return int(np.argmax(roots >= roots.max() * (1 - 1e-12)))


def _estimate_tmm_sizes(counts: Matrix, margins: _Margins) -> tuple[np.ndarray, str]:
    cell = _select_tmm_reference(counts, margins)
    profile, totals = load_dense(counts, slice(cell, cell + 1))[0].astype(np.float64), margins.cells
    ratios = _map_cells(
        counts, lambda block: compute_trimmed_log_ratios(*block.parts, totals[block.rows], profile, totals[cell])
    )
    return totals * 2**ratios, ""
