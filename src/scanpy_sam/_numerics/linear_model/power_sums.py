"""The pass that reduces cells to the sufficient statistics of the score test."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from ..._matrix import Block, GeneMoments, Transform
from ..._parallel import compile_kernel
from .counts import NormalizedValues, transform_counts

Scale = Literal["harmonic", "log", "linear"]
_N_SUMS = 5


@dataclass(frozen=True)
class PowerSums:
    """Sums over the cells of each group of a response, which is expression on one ``scale``."""

    scale: Scale
    powers: np.ndarray  # 3 × groups × genes: of the response, its square and its cube
    products: np.ndarray  # groups × covariates × genes: of the response times each covariate
    moments: GeneMoments  # of the response
    mean_logs: np.ndarray  # groups × genes, in base 2


def compute_power_sums(
    values: NormalizedValues,
    codes: np.ndarray,
    covariates: np.ndarray,
    scale: Scale,
    probabilities: np.ndarray | None = None,
) -> PowerSums:
    """Make one pass over the stored entries. The harmonic scale needs each cell's thinning ``probabilities``."""
    sizes, n_genes = np.bincount(codes[codes >= 0]), values.stored.shape[1]
    sums, products = np.zeros((len(sizes), n_genes, _N_SUMS)), np.zeros((len(sizes), covariates.shape[1], n_genes))
    summarize_block = partial(
        _summarize_block, values.linear, values.logs, values.count_units, probabilities, codes, covariates, scale
    )
    for groups in values.stored.map(summarize_block, label="Fitting"):
        for group, group_sums, group_products in groups:
            sums[group] += group_sums
            products[group] += group_products
    return PowerSums(
        scale=scale,
        powers=np.ascontiguousarray(sums[..., [0, 1, 3]].transpose(2, 0, 1)),
        products=products,
        moments=GeneMoments.from_sums(sizes, sums[..., :3]),
        mean_logs=sums[..., 4] * (np.log2(values.log_base) / sizes[:, None]),
    )


def _summarize_block(
    to_linear: Transform,
    to_logs: Transform,
    count_units: np.ndarray | None,
    probabilities: np.ndarray | None,
    codes: np.ndarray,
    covariates: np.ndarray,
    scale: Scale,
    block: Block,
) -> list[tuple[int, np.ndarray, np.ndarray]]:
    if count_units is None or probabilities is None:
        logs = to_logs(block)
        response = logs if scale == "log" else to_linear(block)
    else:
        # NumPy vectorizes exp and log, unlike expm1 and log1p. Their rounding error is far below one count.
        if to_linear.unlog and not to_logs.log:
            logs, linear = block, block.with_data(np.exp(block.data * np.float32(np.log(to_linear.unlog))) - 1)
        else:
            linear = to_linear(block)
            logs = linear.with_data(np.log(1 + linear.data))
        response = transform_counts(linear, count_units, probabilities)
    codes, covariates, results = codes[block.rows], covariates[block.rows], []
    for group in np.unique(codes[codes >= 0]):  # one group at a time, so that its sums stay in the cache
        sums, products = np.zeros((block.n_genes, _N_SUMS)), np.zeros((block.n_genes, covariates.shape[1]))
        _add_power_sums(*response.parts, logs.data, covariates, np.flatnonzero(codes == group), sums, products)
        results.append((group, sums, products.T))
    return results


@compile_kernel
def _add_power_sums(
    indptr: np.ndarray,
    indices: np.ndarray | None,
    data: np.ndarray,
    logs: np.ndarray,
    covariates: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
    products: np.ndarray,
) -> None:
    for row in rows:
        first, last = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
        for p in range(first, last):
            gene = p - first if indices is None else indices[p]
            value = np.float64(data[p])
            sums[gene, 0] += value
            sums[gene, 1] += value * value
            sums[gene, 2] += value != 0
            sums[gene, 3] += value * value * value
            sums[gene, 4] += logs[p]
        for column in range(covariates.shape[1]):
            covariate = covariates[row, column]
            if covariate != 0:
                for p in range(first, last):
                    products[p - first if indices is None else indices[p], column] += covariate * data[p]
