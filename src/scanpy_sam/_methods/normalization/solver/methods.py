"""One entry point for every method that turns counts into normalised logarithms."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ...._matrix import Block, Matrix, Transform
from ...._numerics.size_factors import SizeFactors, estimate_size_factors
from .loess import Cycle, normalize_cyclic_loess
from .quantile import MatchQuantiles, compute_mean_quantiles

Method = Literal["total", "housekeeping", "upper_quartile", "tmm", "deseq", "full_quantile", "loess", "none"]


@dataclass(frozen=True)
class Normalized:
    """Natural ``log1p`` values, computed as they are read; with each cell's divisor, if the method has one."""

    logs: Matrix
    divisors: np.ndarray | None = None
    note: str = ""


@dataclass(frozen=True)
class _PerKilobase(Transform):
    kilobases: np.ndarray = field(kw_only=True)

    def __call__(self, block: Block) -> Block:
        data = block.array() / self.kilobases if block.indices is None else block.data / self.kilobases[block.indices]
        return super().__call__(block.with_data(data.ravel()))


def divide_counts(counts: Matrix, divisors: np.ndarray, note: str = "") -> Normalized:
    """Counts over one divisor for each cell."""
    return Normalized(counts.with_transform(Transform(1 / divisors, log=True)), divisors, note)


def normalize_counts(
    counts: Matrix,
    method: Method,
    *,
    totals: np.ndarray | None = None,
    housekeeping: np.ndarray | None = None,
    target_sum: float | None = None,
    lengths: np.ndarray | None = None,
    cycle: Cycle = "fast",
) -> Normalized:
    """Normalise non-negative counts. ``target_sum`` and gene ``lengths``, in bases, apply to the scaling methods.

    The cells' ``totals``, if given, save one pass over the matrix for ``"total"``.
    """
    if method == "none":
        return Normalized(counts.with_transform(Transform(log=True)))
    if method == "full_quantile":
        return Normalized(counts.with_transform(MatchQuantiles(log=True, target=compute_mean_quantiles(counts))))
    if method == "loess":
        return Normalized(Matrix.from_array(normalize_cyclic_loess(counts, cycle)))
    if method == "total" and totals is not None:
        factors = SizeFactors(totals, np.ones(len(totals)))
    else:
        factors = estimate_size_factors(counts, method, genes=housekeeping)
    divisors = factors.divisors
    if target_sum is not None:
        divisors = np.where(factors.totals > 0, factors.effective_totals / target_sum, 1.0)
    result = divide_counts(counts, divisors, factors.note)
    if lengths is None:
        return result
    return replace(result, logs=counts.with_transform(_PerKilobase(1 / divisors, log=True, kilobases=lengths / 1000)))
