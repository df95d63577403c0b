"""Loops over the entries of a :class:`Block`."""

from __future__ import annotations

import numpy as np

from .._parallel import compile_kernel
from .simd import gather_weighted_sum, scatter_scaled_row

_SQRT_HALF_BITS, _LOG_2 = int(np.float32(0.5**0.5).view(np.int32)), np.float32(np.log(2))


@compile_kernel(fastmath=True)
def scan_rows(indptr: np.ndarray, data: np.ndarray, totals: np.ndarray) -> tuple[int, int, int, int]:
    """Fill in row sums; count the non-zero, non-finite, negative and fractional entries."""
    nonzero = non_finite = negative = fractional = 0
    for i in range(len(totals)):
        row = data[indptr[i] : indptr[i + 1]]
        total = 0.0
        for p in range(len(row)):
            value = row[p]
            total += value
            nonzero += value != 0
            non_finite += not abs(value) < np.inf
            negative += value < 0
            fractional += value != np.floor(value)
        totals[i] = total
    return nonzero, non_finite, negative, fractional


@compile_kernel
def add_moments(
    indptr: np.ndarray, indices: np.ndarray | None, data: np.ndarray, groups: np.ndarray, out: np.ndarray
) -> None:
    """Add each entry's value, square and detection to ``out[group, gene]``."""
    for i in range(len(groups)):
        if groups[i] < 0:
            continue
        sums, first = out[groups[i]], np.uint64(indptr[i])
        for p in range(first, np.uint64(indptr[i + 1])):
            gene = p - first if indices is None else indices[p]
            value = np.float64(data[p])
            sums[gene, 0] += value
            sums[gene, 1] += value * value
            sums[gene, 2] += value != 0


@compile_kernel
def gather_columns(
    indptr: np.ndarray,
    indices: np.ndarray | None,
    data: np.ndarray,
    rows: np.ndarray,
    column: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write ``rows`` into zeroed ``out``, each gene at its ``column``; other genes have column -1."""
    width = out.shape[1]
    line = np.zeros(width + 1, out.dtype)  # its first element takes the other genes, which saves a branch
    for r in range(len(rows)):
        first = np.uint64(indptr[rows[r]])
        for p in range(first, np.uint64(indptr[rows[r] + 1])):
            gene = p - first if indices is None else indices[p]
            line[np.uint32(column[gene] + 1)] = data[p]
        target, source = out[r], line[1:]
        for c in range(width):
            target[c] = source[c]
            source[c] = 0


@compile_kernel
def compress_columns(
    indptr: np.ndarray,
    indices: np.ndarray | None,
    data: np.ndarray,
    column: np.ndarray,
    out_indptr: np.ndarray,
    out_indices: np.ndarray,
    out_data: np.ndarray,
) -> None:
    """Write the non-zero entries of the genes whose ``column`` is not -1 as CSR. The outputs need one spare entry."""
    n_written = np.uint64(0)
    for i in range(len(indptr) - 1):
        first = np.uint64(indptr[i])
        for p in range(first, np.uint64(indptr[i + 1])):
            index, value = column[p - first if indices is None else indices[p]], data[p]
            out_indices[n_written], out_data[n_written] = index, value
            n_written += np.uint64((index >= 0) & (value != 0))
        out_indptr[i + 1] = n_written


@compile_kernel
def scale_and_log(indptr: np.ndarray, data: np.ndarray, row_scale: np.ndarray, out: np.ndarray) -> None:
    """``log1p(data * row_scale)`` of non-negative float32 values, to a relative error of 4e-7.

    NumPy's ``log1p`` is vectorised only for AVX-512, and takes ten times as long elsewhere. With ``1 + x = m * 2**e``
    and ``s = (m - 1) / (m + 1)``, ``log(m)`` is the series ``2 * (s + s**3 / 3 + ...)``.
    """
    one = np.float32(1)
    for i in range(len(row_scale)):
        scale = row_scale[i]
        for p in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            x = data[p] * scale
            rounded = one + x
            bits = np.float32(rounded).view(np.int32)
            exponent = np.int32(bits - _SQRT_HALF_BITS) >> 23
            mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
            s = (mantissa - one) / (mantissa + one)
            square = s * s
            series = np.float32(2 / 5) + square * (np.float32(2 / 7) + square * np.float32(2 / 9))
            series = s * (np.float32(2) + square * (np.float32(2 / 3) + square * series))
            rounding_error = (x - (rounded - one)) / rounded
            out[p] = np.float32(np.int32(exponent)) * _LOG_2 + (series + rounding_error)


@compile_kernel
def accumulate_outlier_scores(
    indptr: np.ndarray,
    indices: np.ndarray | None,
    data: np.ndarray,
    upper_thresholds: np.ndarray,
    precision: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add ``precision * max(x - x_min - upper_threshold, 0) ** 2`` over each row; ``x_min`` is its unit value."""
    for i in range(len(out)):
        first, last = np.uint64(indptr[i]), np.uint64(indptr[i + 1])
        # One molecule is no outlier, however large normalisation makes it in a shallow cell.
        minimum = np.float32(np.inf)
        for p in range(first, last):
            if 0 < data[p] < minimum:
                minimum = data[p]
        for p in range(first, last):
            gene = p - first if indices is None else indices[p]
            excess = data[p] - minimum - upper_thresholds[gene]
            if excess > 0:
                out[i] += excess * excess * precision[gene]


@compile_kernel
def multiply_rows(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, right: np.ndarray, out: np.ndarray
) -> None:
    """``out = rows @ right``, for float32 CSR rows and tables of ``LANES`` columns."""
    for i in range(len(out)):
        gather_weighted_sum(indices, data, indptr[i], indptr[i + 1], right, out, i)


@compile_kernel
def add_transposed_product(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, left: np.ndarray, out: np.ndarray
) -> None:
    """``out += rows.T @ left``, for float32 CSR rows and tables of ``LANES`` columns."""
    for i in range(len(left)):
        scatter_scaled_row(indices, data, indptr[i], indptr[i + 1], left, i, out)
