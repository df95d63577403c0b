"""Whether genes covary more than noise does: parallel analysis with random signs (Hong, Sheng and Dobriban 2020).

On the linear scale, the mean of a normalised count does not depend on the library size, and its variance does. Flipping
the signs of residuals keeps the magnitude of every entry, and so each cell's and each gene's noise, and removes all
covariance.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from ...._numerics.arithmetic import divide_or_zero
from ...._parallel import map_parallel
from .genes import select_largest
from .inputs import GeneSummary, Subsample

SIGNIFICANCE_LEVEL = 0.001
#: The most overdispersed genes are tested first, since others add noise. The markers of subtle types are no more
#: overdispersed than noisy genes are, so the second number of genes is tested if the first shows nothing.
_GENE_COUNTS, _MAX_CELLS = (400, 1600), 5000
#: The second number of null matrices is drawn only if the first gives no significant result.
_N_NULL_MATRICES = (3, 16)
_N_LANCZOS_STEPS, _MIN_GENES_TO_CENTER = 10, 10


@dataclass(frozen=True)
class StructureTest:
    """The leading eigenvalue over its mean under the null, and the one-sided p-value."""

    ratio: float
    pvalue: float

    @property
    def is_significant(self) -> bool:
        """Whether the p-value is below ``SIGNIFICANCE_LEVEL``."""
        return self.pvalue < SIGNIFICANCE_LEVEL


def _compute_residuals(values: np.ndarray, batches: np.ndarray, *, weighted: bool) -> np.ndarray:
    """Centre the genes within batches, and give genes, and then cells, equal norms. ``values`` is overwritten.

    Shallow cells make the means of sparse genes noisy, and all deep cells share that error. With ``weighted``, the
    means are estimated again with each cell's precision.
    """
    indicators = sparse.csr_matrix((np.ones(len(batches), np.float32), (batches, np.arange(len(batches)))))
    sizes, is_expressed = np.maximum(np.bincount(batches), 1).astype(np.float32)[:, None], values.any(axis=1)
    values -= (indicators @ values / sizes)[batches]
    values *= divide_or_zero(1.0, np.sqrt(np.einsum("ij,ij->j", values, values))).astype(np.float32)
    # Otherwise the noisiest cell would be the leading component, in the data and under the null alike.
    scales = divide_or_zero(is_expressed, np.sqrt(np.einsum("ij,ij->i", values, values))).astype(np.float32)[:, None]
    values *= scales
    if weighted:
        errors = divide_or_zero(indicators @ (scales * values), indicators @ scales**2).astype(np.float32)
        values -= scales * errors[batches]
    if values.shape[1] >= _MIN_GENES_TO_CENTER:
        # Counts are skewed, so selecting and scaling genes shifts all residuals of a shallow cell alike.
        values -= values.mean(axis=1, keepdims=True)
    values -= (indicators @ values / sizes)[batches]
    return values


def _estimate_leading_eigenvalue(values: np.ndarray, start: np.ndarray) -> float:
    """The largest eigenvalue of ``values.T @ values`` within a Krylov space of ``start`` (Lanczos)."""
    basis, products = [start / np.linalg.norm(start)], []
    while True:
        products.append((values @ basis[-1].astype(np.float32) @ values).astype(np.float64))
        vectors = np.array(basis)
        residual = products[-1] - vectors @ products[-1] @ vectors
        if len(basis) == _N_LANCZOS_STEPS or np.linalg.norm(residual) <= 1e-5 * np.linalg.norm(products[-1]):
            return float(np.linalg.eigvalsh(vectors @ np.array(products).T)[-1])
        basis.append(residual / np.linalg.norm(residual))


def run_parallel_analysis(
    subsample: Subsample, summary: GeneSummary, base: float, rng: np.random.Generator
) -> StructureTest:
    """Test ever more genes until one test is significant. The p-value has Bonferroni's correction for their number."""
    overdispersion = np.where(summary.usable, summary.overdispersion, -np.inf)
    gene_counts, results = np.unique(np.minimum(_GENE_COUNTS, summary.usable.sum())), []
    for n_genes in gene_counts:
        genes = select_largest(overdispersion, n_genes)
        results.append(_test_genes(subsample, summary, genes, base, len(gene_counts), rng))
        if results[-1].is_significant:
            break
    return min(results, key=lambda result: result.pvalue)


def _test_genes(
    subsample: Subsample, summary: GeneSummary, genes: np.ndarray, base: float, n_tests: int, rng: np.random.Generator
) -> StructureTest:
    """Compare the leading eigenvalue of ``genes`` with those of the same residuals under random signs."""
    rows = np.sort(rng.permutation(len(subsample.rows))[:_MAX_CELLS])
    values, batches = subsample.expression.to_dense(genes)[rows], subsample.batches[rows]
    values *= np.float32(np.log(base))
    np.exp(np.minimum(values, 20, out=values), out=values)
    values -= 1
    residuals = _compute_residuals(values, batches, weighted=len(genes) > _GENE_COUNTS[0])
    # Equal totals make genes anticorrelated, by as much as their fractions of the total; this cancels the effect.
    means = summary.linear_moments.pool_groups().mean[0]
    residuals *= np.sqrt(np.maximum(1 - means[genes] / means.sum(), 0)).astype(np.float32)
    # Centring leaves the same sum of squares in fewer dimensions than the null matrices have.
    rank_correction = len(rows) / max(len(rows) - len(np.unique(batches)), 1) * len(genes) / max(len(genes) - 1, 1)

    def estimate_eigenvalue(task: tuple[int, bool]) -> float:
        task_rng, matrix = np.random.default_rng(task[0]), residuals
        if task[1]:
            bits = np.unpackbits(task_rng.integers(256, size=-(-residuals.size // 8), dtype=np.uint8))
            matrix = residuals * (1 - 2 * bits[: residuals.size].view(np.int8)).reshape(residuals.shape)
        return _estimate_leading_eigenvalue(matrix, task_rng.standard_normal(len(genes)))

    eigenvalues: list[float] = []
    tasks = [(seed, index > 0) for index, seed in enumerate(rng.integers(2**63, size=1 + sum(_N_NULL_MATRICES)))]
    for stop in 1 + np.cumsum(_N_NULL_MATRICES):
        eigenvalues += map_parallel(estimate_eigenvalue, tasks[len(eigenvalues) : stop])
        result = _compare_with_null(eigenvalues[0], np.array(eigenvalues[1:]) * rank_correction, n_tests)
        if result.is_significant:
            break
    return result


def _compare_with_null(observed: float, null: np.ndarray, n_tests: int) -> StructureTest:
    """The p-value of a new draw from a normal distribution with unknown mean and variance, on the log scale."""
    if observed <= 0 or null.min() <= 0:
        return StructureTest(1.0, 1.0)
    logs = np.log(null)
    statistic = (np.log(observed) - logs.mean()) / (max(logs.std(ddof=1), 1e-4) * np.sqrt(1 + 1 / len(null)))
    pvalue = min(n_tests * float(special.stdtr(len(null) - 1, -statistic)), 1.0)
    return StructureTest(observed / float(null.mean()), pvalue)
