"""Newton steps on the cells, the genes or the dispersions, each with the others held fixed."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ...._parallel import get_thread_count, imap_parallel, map_parallel, split_range
from .counts import SparseCounts
from .likelihood import MU, MU_MU, MU_PI, PI, PI_PI, THETA_HESSIAN, VALUE, CountTable, compute_terms
from .model import AxisParameters, Model
from .newton import solve_newton_steps

# A tile is small enough to stay in the cache, and large enough for its time to be spent outside the GIL.
_TILE_ENTRIES = 2**16
_MAX_BACKTRACKS = 6
# The largest change of a predictor in one step, as a root mean square over a row.
_MAX_STEP = 2.0
# Less than this is lost in the rounding of a row's log-likelihood.
_MIN_GAIN = 1e-4
_LOG_THETA_RANGE = (np.log(1e-4), np.log(1e5))


def _get_block_size(n_terms: int) -> int:
    return int(np.clip(2**17 // n_terms**2, 128, 512))


def estimate_step_memory(n_terms: int) -> float:
    """The bytes that the threads need for a step, with this many factors and covariates."""
    return get_thread_count() * n_terms**2 * (80.0 * _get_block_size(n_terms) + 8000)


class _Regressions:
    """With one axis fixed, each row of the other is an independent penalised regression.

    A row's *totals* are its log-likelihood and, for a gene, the two derivatives in ``log(theta)``.
    """

    def __init__(self, counts: SparseCounts, model: Model, *, on_genes: bool) -> None:
        self._axis, other = (model.genes, model.cells) if on_genes else (model.cells, model.genes)
        theta = np.broadcast_to(np.exp(model.log_theta).astype(np.float32), counts.shape)
        self._counts, self._theta = (counts.T, theta.T) if on_genes else (counts, theta)
        self._on_genes, self._log_theta = on_genes, model.log_theta
        self._n_totals = 1 + (THETA_HESSIAN if on_genes else VALUE)
        self._right = other.build_right_factor().astype(np.float32)
        if not on_genes:
            self._right[0, -model.cells.design.shape[1]] -= self._log_theta  # the intercepts of log(mu / theta)
        self._indices = self._axis.get_predictor_indices()
        design = self._right[:, : len(self._indices[0])]
        # Products of covariates in large units would overflow.
        scale = np.abs(design).max(axis=(0, 2), initial=1)
        self._design, self._scale = design / scale[:, None], np.empty(len(self._axis.build_ridges()))
        self._scale[np.array(self._indices)] = scale
        self._gram = self._design @ self._design.transpose(0, 2, 1) / len(other)
        self._pairs = np.triu_indices(len(scale))
        self._assembly = self._build_assembly_matrix()

    def take_step(self, relaxation: float) -> tuple[AxisParameters, np.ndarray]:
        """Return the updated axis and its totals."""
        blocks = split_range(len(self._axis), _get_block_size(len(self._indices[0])))
        # The threads share the blocks or, if those are few, the tiles of each block.
        apply = map_parallel if len(blocks) >= 2 * get_thread_count() else map
        packed, totals = zip(*apply(lambda block: self._update_block(block, relaxation), blocks), strict=True)
        return self._axis.unpack_parameters(np.vstack(packed)), np.hstack(totals)

    def _update_block(self, block: slice, relaxation: float) -> tuple[np.ndarray, np.ndarray]:
        """Packed parameters and totals after one step, with backtracking line search."""
        axis = self._axis.take_rows(block)
        totals, sums = self._evaluate_rows(block, axis, derivatives=True)
        step, gain = self._compute_steps(axis, sums, relaxation)
        packed, value, pending = axis.pack_parameters(), totals[VALUE] - axis.compute_penalty(), np.arange(len(axis))
        for _ in range(_MAX_BACKTRACKS):
            trial = axis.take_rows(pending).unpack_parameters(packed[pending] + step[pending])
            trial_totals, _ = self._evaluate_rows(block if len(pending) == len(axis) else block.start + pending, trial)
            better = trial_totals[VALUE] - trial.compute_penalty() > value[pending]
            packed[pending[better]] += step[pending[better]]
            totals[:, pending[better]] = trial_totals[:, better]
            step, gain = step / 3, gain / 3
            if not len(pending := pending[~better & (gain[pending] > _MIN_GAIN)]):
                break
        return packed, totals

    def _evaluate_rows(
        self, rows: slice | np.ndarray, axis: AxisParameters, *, derivatives: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The totals of some rows at the parameters ``axis``, and optionally :meth:`_sum_derivatives`."""
        left = axis.build_left_factor().astype(np.float32)
        if self._on_genes:
            left[0, :, 0] -= self._log_theta[rows]

        def evaluate_tile(columns: slice) -> tuple[np.ndarray, np.ndarray]:
            terms_by_entry = compute_terms(
                self._counts[rows, columns], self._theta[rows, columns], left @ self._right[:, :, columns]
            )
            totals = terms_by_entry[: self._n_totals] @ np.ones(terms_by_entry.shape[2], np.float32)
            return totals.astype(np.float64), self._sum_derivatives(
                terms_by_entry, columns
            ) if derivatives else np.empty(0)

        tiles = imap_parallel(evaluate_tile, split_range(self._counts.shape[1], _TILE_ENTRIES // max(len(axis), 32)))
        totals, sums = next(tiles)
        for more_totals, more_sums in tiles:
            totals += more_totals
            sums += more_sums
        return totals, sums

    def _sum_derivatives(self, terms_by_entry: np.ndarray, columns: slice) -> np.ndarray:
        """Each gradient times the design, and each curvature times the products of its terms, summed along rows."""
        (mu, pi), (i, j) = self._design[:, :, columns], self._pairs
        if self._on_genes:  # the two predictors have the same design
            products = [mu[i] * mu[j]] * 3
        else:
            products = [mu[i] * mu[j], pi[i] * pi[j], (mu[:, None] * pi).reshape(len(mu) ** 2, -1)]
        sums, offset = np.empty((self._assembly.shape[1], terms_by_entry.shape[1]), np.float32), 0
        for factor, term in zip([mu, pi, *products], (MU, PI, MU_MU, PI_PI, MU_PI), strict=True):
            np.matmul(factor, terms_by_entry[term].T, out=sums[offset : (offset := offset + len(factor))])
        return sums

    def _build_assembly_matrix(self) -> sp.csr_matrix:
        """The matrix that scatters :meth:`_sum_derivatives` into a flattened Newton system."""
        (mu, pi), (i, j), n = self._indices, self._pairs, len(self._scale)
        a, b = np.indices((len(mu), len(mu))).reshape(2, -1)
        first, second = np.r_[np.full(2 * len(mu), n), mu[i], pi[i], mu[a]], np.r_[mu, pi, mu[j], pi[j], pi[b]]
        triangle = np.empty((len(mu), len(mu)), np.intp)
        triangle[i, j] = triangle[j, i] = np.arange(len(i))
        n_unmixed = 2 * (len(mu) + len(i))
        source = np.r_[:n_unmixed, n_unmixed + (triangle[a, b] if self._on_genes else np.arange(len(a)))]
        # A cell's factor acts on both predictors, so its mixed curvature counts twice.
        multiplicities = np.r_[np.ones(n_unmixed), 1 + (mu[a] == pi[b])].astype(np.float32)
        targets = np.maximum(first, second) * n + np.minimum(first, second)
        return sp.csr_matrix((multiplicities, (targets, source)), shape=((n + 1) * n, source.max() + 1))

    def _compute_steps(
        self, axis: AxisParameters, sums: np.ndarray, relaxation: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's step, and its first-order predicted gain."""
        n, ridges = len(self._scale), axis.build_ridges()
        systems = (self._assembly @ sums).reshape(n + 1, n, -1)
        gradient, diagonal = systems[n], np.einsum("iir->ir", systems[:n])
        gradient -= (ridges / self._scale * axis.pack_parameters()).T
        diagonal += (ridges / self._scale**2 + 1e-9)[:, None] + 1e-6 * diagonal
        step = relaxation * solve_newton_steps(systems).T.astype(np.float64)
        mean_square_change = [
            ((step[:, p] @ self._gram[k]) * step[:, p]).sum(axis=1) for k, p in enumerate(self._indices)
        ]
        step /= np.sqrt(np.maximum(1, np.maximum(*mean_square_change) / _MAX_STEP**2))[:, None]
        return step / self._scale, (step * gradient.T).sum(axis=1)


def update_cells(counts: SparseCounts, model: Model, relaxation: float = 1.0) -> Model:
    """Take one Newton step, times ``relaxation``, for every cell."""
    return replace(model, cells=_Regressions(counts, model, on_genes=False).take_step(relaxation)[0])


def update_genes(counts: SparseCounts, model: Model, relaxation: float = 1.0) -> tuple[Model, np.ndarray]:
    """Take one Newton step for every gene. Also return the totals that :func:`update_dispersion` needs."""
    genes, totals = _Regressions(counts, model, on_genes=True).take_step(relaxation)
    return replace(model, genes=genes), totals


def update_dispersion(
    model: Model, totals: np.ndarray, table: CountTable, ridge: float | None, mean: float | None = None
) -> tuple[Model, float]:
    """Take one bounded Newton step on ``log_theta``. Also return the log-likelihood before the step.

    ``ridge`` shrinks each gene's value to ``mean``, by default their mean; with ``None`` there is one value for all.
    """
    log_theta = model.log_theta
    if ridge is None:
        totals, log_theta, ridge = totals.sum(axis=1, keepdims=True), log_theta[:1], 0.0
    value, gradient, curvature = totals + table.compute_terms(log_theta)
    # Far from the optimum the curvature may have the wrong sign; this bounds the step at 1.
    curvature = np.maximum(-curvature, np.abs(gradient)) + 1e-9
    target, precision = curvature * log_theta + gradient, curvature + ridge
    if mean is None:
        mean = (target / precision).sum() / (curvature / precision).sum()
    log_theta = np.clip((target + ridge * mean) / precision, *_LOG_THETA_RANGE)
    return replace(model, log_theta=np.full(len(model.genes), log_theta)), float(value.sum())
