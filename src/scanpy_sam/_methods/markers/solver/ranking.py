"""Marker tables: adjusted p-values, the order of the genes, and fold changes on Scanpy's scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...._numerics.multiple_testing import adjust_benjamini_hochberg
from ...._parallel import map_slices
from .fit import MarkerFit

Adjust = Literal["global", "per_contrast", "after_f"]


@dataclass(frozen=True)
class Ranking:
    """Contrasts × ranks. ``genes`` holds indices."""

    genes: np.ndarray
    scores: np.ndarray
    logfoldchanges: np.ndarray
    pvals: np.ndarray
    pvals_adj: np.ndarray


def rank_genes(
    fit: MarkerFit, contrasts: np.ndarray | None, *, adjust: Adjust, by_magnitude: bool, n_genes: int, min_cells: int
) -> Ranking:
    """Test, adjust, and keep each contrast's top ``n_genes``, by score or by its magnitude.

    A contrast with under ``min_cells`` cells on one side has little power, so it would raise all other globally
    adjusted p-values. Such contrasts are adjusted as a separate family.
    """
    tests = fit.run_tests(contrasts)
    if adjust == "per_contrast":
        adjusted = np.array([adjust_benjamini_hochberg(row) for row in tests.pvals])
    elif adjust == "after_f" and contrasts is not None:
        passed = adjust_benjamini_hochberg(fit.run_tests(None).pvals[0]) <= 0.05
        adjusted = np.ones_like(tests.pvals)
        adjusted[:, passed] = adjust_benjamini_hochberg(tests.pvals[:, passed])
    else:
        adjusted, is_small = np.empty_like(tests.pvals, np.float64), np.zeros(len(tests.pvals), bool)
        if contrasts is not None:
            is_small = np.minimum((contrasts > 0) @ fit.sizes, (contrasts < 0) @ fit.sizes) < min_cells
        for family in (is_small, ~is_small):
            adjusted[family] = adjust_benjamini_hochberg(tests.pvals[family])
    shape = (len(adjusted), min(n_genes, len(fit.tested)))
    table = Ranking(*(np.empty(shape, dtype) for dtype in (np.int32, np.float32, np.float32, np.float64, np.float64)))

    def fill_rows(rows: slice) -> None:
        scores = fit.expand_to_all_genes(tests.scores[rows], 0, np.float32)
        order = _argsort_descending(np.abs(scores) if by_magnitude else scores)[:, : shape[1]]
        table.genes[rows], table.scores[rows] = order, np.take_along_axis(scores, order, axis=1)
        for out, values, untested in (
            (table.logfoldchanges, tests.effects, 0),
            (table.pvals, tests.pvals, 1),
            (table.pvals_adj, adjusted, 1),
        ):
            out[rows] = np.take_along_axis(fit.expand_to_all_genes(values[rows], untested, np.float64), order, axis=1)

    map_slices(fill_rows, shape[0], 8)
    return table


def compute_scanpy_fold_changes(fit: MarkerFit, contrasts: np.ndarray, ranking: Ranking) -> np.ndarray:
    """In the order of ``ranking``: the log2 ratio of ``expm1`` of each side's mean ``log1p``, as Scanpy defines it.

    Other fits already estimate a log2 ratio, which is returned as it is.
    """
    if not fit.has_log1p_means:
        return ranking.logfoldchanges
    first, second = (
        np.expm1(np.log(2) * np.maximum(np.maximum(sign * contrasts, 0) @ fit.means, 0)) + 1e-9 for sign in (1, -1)
    )
    return np.take_along_axis(fit.expand_to_all_genes(np.log2(first / second), 0, np.float32), ranking.genes, axis=1)


def _argsort_descending(scores: np.ndarray) -> np.ndarray:
    """A stable ``argsort`` of each row of ``-scores`` (float32), by one vectorised sort of bits and indices."""
    bits = (0 - scores).view(np.int32).astype(np.int64)
    return np.sort(np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32 | np.arange(scores.shape[1])) & 0xFFFFFFFF
