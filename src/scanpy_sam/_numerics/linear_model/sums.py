"""Passes that reduce the matrix to :class:`Sums`."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..._matrix import Block, GeneMoments, Matrix, multiply_transposed
from ..._parallel import compile_kernel, split_range
from .fit import EMPTY, NEGLIGIBLE, Sums
from .voom import VoomWeights, add_multiple

_CHUNK_ENTRIES = 2**16
_LOG_COUNT_TABLE = np.log2(np.arange(2048) + 0.5)


@dataclass(frozen=True)
class Design:
    """Each cell's group as a code from 0 up, or -1 if excluded; and its ``covariates``, without an intercept."""

    codes: np.ndarray
    covariates: np.ndarray

    @classmethod
    def from_codes(cls, codes: np.ndarray, covariates: np.ndarray | None = None) -> Design:
        """Centre the covariates for precision, except indicators, whose zeros save time."""
        codes = np.asarray(codes, np.int64)
        values = np.zeros((len(codes), 0)) if covariates is None else np.array(covariates, np.float64, order="C")
        labeled_values = values[codes >= 0]
        values -= labeled_values.mean(axis=0) * labeled_values.all(axis=0)
        values[codes < 0] = 0
        values[:, np.ptp(labeled_values, axis=0) <= 1e-12 * np.abs(labeled_values).max(axis=0)] = (
            0  # constant up to rounding error
        )
        return cls(codes, values)

    @property
    def sizes(self) -> np.ndarray:
        """The number of cells in each group."""
        return np.bincount(self.codes[self.codes >= 0])

    @property
    def residual_df(self) -> int:
        """The number of cells minus the number of estimable effects."""
        return int(self.sizes.sum()) - len(self.sizes) - self._compute_rank_within(self.codes)

    @property
    def confounded(self) -> bool:
        """Whether the covariates can reproduce some difference between the groups."""
        return self._compute_rank_within(self.codes) < self._compute_rank_within(np.minimum(self.codes, 0))

    def sum_covariates(self, codes: np.ndarray) -> np.ndarray:
        """The sum of each covariate over the cells with each code."""
        totals = np.zeros((codes.max() + 2, self.covariates.shape[1]))
        np.add.at(totals, codes, self.covariates)  # excluded cells accumulate in the last row
        return totals[:-1]

    def _compute_rank_within(self, codes: np.ndarray) -> int:
        gram, totals = self.covariates.T @ self.covariates, self.sum_covariates(codes)
        scales = np.sqrt(np.maximum(np.diag(gram), EMPTY))
        gram -= totals.T @ (totals / np.bincount(codes[codes >= 0])[:, None])
        return int(np.count_nonzero(np.linalg.eigvalsh(gram / scales / scales[:, None]) > NEGLIGIBLE))


@dataclass(frozen=True)
class Weights:
    """A weight for each cell and gene.

    They are inverse variances, as in limma, unless they are ``probabilities`` that an entry is an observation at all,
    as ZINB-WaVE's are: then a weight of 0.3 adds only 0.3 to the degrees of freedom.
    """

    matrix: Matrix
    probabilities: bool = False

    def read_rows(self, rows: slice) -> Any:
        """The weights of consecutive cells, as an array or a CSR matrix."""
        part = self.matrix.stored[rows]
        part = part.compute(scheduler="synchronous") if self.matrix.storage == "dask" else part
        return part.tocsr() if sp.issparse(part) else np.asarray(part)


def compute_unweighted_sums(matrix: Matrix, design: Design, moments: GeneMoments) -> Sums:
    """Unweighted sums, which touch only stored entries. Covariates need one more pass."""
    z, sizes = design.covariates, moments.sizes.astype(np.float64)[:, None]
    return Sums(
        w=sizes,
        wy=sizes * moments.mean,
        wyy=(moments.squares + sizes * moments.mean**2).sum(axis=0),
        wz=design.sum_covariates(design.codes)[:, :, None],
        wzz=(z.T @ z)[np.tril_indices(z.shape[1])][:, None],
        wzy=multiply_transposed(matrix, z).T if z.shape[1] else np.zeros((0, matrix.shape[1])),
        n=sizes.sum(axis=0),
    )


def compute_dense_sums(
    matrix: Matrix,
    design: Design,
    genes: np.ndarray,
    *,
    weights: Weights | None = None,
    log_millions: np.ndarray | None = None,
    voom: VoomWeights | None = None,
) -> Sums:
    """Sums of ``genes`` to which zero entries also contribute, in one pass.

    Given log2 of each cell's library size in millions, the matrix holds counts and is read as voom's log2 CPM.
    """
    column = np.full(matrix.shape[1], len(genes), np.uint32)
    column[genes] = np.arange(len(genes))
    summarize_block = partial(_compute_block_sums, design, genes, column, weights, log_millions, voom)
    return reduce(operator.iadd, matrix.map(summarize_block, label="Fitting"))


def _compute_block_sums(
    design: Design,
    genes: np.ndarray,
    column: np.ndarray,
    weights: Weights | None,
    log_millions: np.ndarray | None,
    voom: VoomWeights | None,
    block: Block,
) -> Sums:
    codes, z = design.codes[block.rows], design.covariates[block.rows]
    cells = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]  # by group, so its sums stay in the cache
    sums = Sums.create_zeros(design.codes.max() + 1, z.shape[1], len(genes), weighted=bool(weights or voom))
    block_weights = weights.read_rows(block.rows) if weights else None
    offsets = np.zeros(block.n_cells) if log_millions is None else log_millions[block.rows]
    step = max(8, _CHUNK_ENTRIES // len(genes))
    values, scratch = np.empty((step, len(genes) + 1)), np.ones((step, len(genes)))
    for chunk in split_range(len(cells), step):
        rows = cells[chunk]
        _read_rows(*block.parts, rows, column, log_millions is not None, offsets, values)
        w = scratch[: len(rows)]
        if voom:
            voom.fill_weights(codes[rows], z[rows], offsets[rows], w)
        if weights and block_weights is not None:
            part = (block_weights[rows].toarray() if sp.issparse(block_weights) else block_weights[rows])[
                :, genes
            ].astype(np.float64)
            np.multiply(part, w if voom else 1, out=w)
            sums.n[:] += (part if weights.probabilities else part > 0).sum(axis=0)
        _add_rows(values, w, codes[rows], z[rows], sums.w, sums.wy, sums.wyy, sums.wz, sums.wzz, sums.wzy)
    if not weights:
        sums.n[:] = len(cells)
    return sums


@compile_kernel
def _read_rows(
    indptr: np.ndarray,
    indices: np.ndarray | None,
    data: np.ndarray,
    rows: np.ndarray,
    column: np.ndarray,
    counts: bool,
    offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each row's values, or log2(count + 0.5), minus its offset. Unselected genes go to the last column."""
    for r in range(len(rows)):
        output_row, offset, first = out[r], offsets[rows[r]], np.uint64(indptr[rows[r]])
        for g in range(len(output_row)):
            output_row[g] = (-1.0 if counts else 0.0) - offset
        for p in range(first, np.uint64(indptr[rows[r] + 1])):
            value = np.float64(data[p])
            if counts:
                integer = np.uint32(min(abs(value), len(_LOG_COUNT_TABLE) - 1))
                value = _LOG_COUNT_TABLE[integer] if integer == value else np.log2(value + 0.5)
            output_row[column[p - first if indices is None else indices[p]]] = value - offset


@compile_kernel
def _add_rows(
    values: np.ndarray,
    weights: np.ndarray,
    codes: np.ndarray,
    z: np.ndarray,
    w: np.ndarray,
    wy: np.ndarray,
    wyy: np.ndarray,
    wz: np.ndarray,
    wzz: np.ndarray,
    wzy: np.ndarray,
) -> None:
    weighted = np.empty(len(wyy))
    for r in range(len(codes)):
        y, weight, group = values[r], weights[r], codes[r]
        for g in range(len(wyy)):
            weighted[g] = weight[g] * y[g]
            wyy[g] += weighted[g] * y[g]
        add_multiple(w[group], 1.0, weight)
        add_multiple(wy[group], 1.0, weighted)
        for a in range(z.shape[1]):
            if z[r, a] == 0:
                continue
            add_multiple(wz[group, a], z[r, a], weight)
            add_multiple(wzy[a], z[r, a], weighted)
            for b in range(a + 1):
                if z[r, b] != 0:
                    add_multiple(wzz[a * (a + 1) // 2 + b], z[r, a] * z[r, b], weight)
