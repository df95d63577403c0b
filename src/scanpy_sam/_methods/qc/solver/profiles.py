"""Clusters of a sample of cells by composition alone, and their mean expression profiles."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from ...._matrix import Block, Matrix
from ...._numerics.kmeans import find_nearest_centers, fit_kmeans
from ...._numerics.svd import compute_truncated_svd

_N_GENES, _N_COMPS = 500, 20
#: Cells are overclustered, so that a rare type gets a cluster; clusters without markers are merged afterwards.
_MAX_CLUSTERS, _CELLS_PER_CLUSTER = 24, 25
#: The negative binomial inverse dispersion of the Pearson residuals.
_THETA = 10


@dataclass(frozen=True)
class Profile:
    """The pooled counts of some cells, with the sums from which their variance between cells follows."""

    #: By gene: the sums over cells of ``x``, ``x ** 2`` and ``x * total``.
    sums: np.ndarray
    #: The sum over cells of ``total ** 2``.
    total_squares: float

    def __add__(self, other: Profile) -> Profile:
        return Profile(self.sums + other.sums, self.total_squares + other.total_squares)

    @property
    def total(self) -> float:
        """The pooled count of all genes."""
        return float(self.sums[0].sum())

    @property
    def fractions(self) -> np.ndarray:
        """Each gene's fraction of the pooled counts."""
        return self.sums[0] / self.total

    @property
    def variances(self) -> np.ndarray:
        """The sandwich variance of :attr:`fractions`, and at least the Poisson variance."""
        fractions = self.fractions
        squares = self.sums[1] - 2 * fractions * self.sums[2] + fractions**2 * self.total_squares
        return np.maximum(squares, self.sums[0]) / self.total**2

    def compute_log_ratios(self, background: np.ndarray) -> np.ndarray:
        """Return the log ratios to the fractions ``background``, soft-thresholded at two Poisson standard errors.

        Without the threshold, a small cluster would fit its own cells' noise, and keep them.
        """
        expected = background * self.total + 1e-9
        excess = self.sums[0] - expected
        shrunk = expected + np.sign(excess) * np.maximum(np.abs(excess) - 2 * np.sqrt(expected + 1), 0)
        return np.log(shrunk / expected * (expected.sum() / shrunk.sum()))


def _take_sparse_rows(cells: np.ndarray, block: Block) -> Block:
    first, last = np.searchsorted(cells, (block.rows.start, block.rows.stop))
    rows = Block.from_array(block.as_matrix()[cells[first:last] - block.start], np.float32)
    return rows.drop_zeros() if rows.indices is None else rows


def load_sample(matrix: Matrix, cells: np.ndarray, gene_mask: np.ndarray, depths: np.ndarray) -> sp.csr_matrix:
    """Return the rows ``cells`` without the genes outside ``gene_mask``, scaled to the totals ``depths``."""
    sample = Block.stack(list(matrix.map(partial(_take_sparse_rows, cells), label="Reading"))).array()
    sample.data *= gene_mask[sample.indices]
    sample.eliminate_zeros()
    sample.sort_indices()
    totals = np.ravel(sample.sum(axis=1, dtype=np.float64))
    sample.data *= np.repeat((depths / np.maximum(totals, 1e-30)).astype(np.float32), np.diff(sample.indptr))
    return sample


def compute_profiles(sample: sp.csr_matrix, labels: np.ndarray) -> list[Profile]:
    """Return the profile of each label from 0 up."""
    totals, squared = np.ravel(sample.sum(axis=1, dtype=np.float64)), sample.power(2)
    profiles = []
    for label in range(labels.max() + 1):
        cells = np.flatnonzero(labels == label)
        rows, ones = sample[cells].T, np.ones(len(cells))
        sums = np.array([rows @ ones, squared[cells].T @ ones, rows @ totals[cells]])
        profiles.append(Profile(sums, float(totals[cells] @ totals[cells])))
    return profiles


def compute_dispersion(counts: sp.csr_matrix) -> float:
    """Return the median over cells of Pearson's statistic per gene, in the top genes: 1 for one multinomial."""
    gene_totals = np.ravel(counts.sum(axis=0))
    values = counts[:, np.argsort(-gene_totals, kind="stable")[: min(100, np.count_nonzero(gene_totals))]].toarray()
    totals = values.sum(axis=1, keepdims=True) + 1e-9
    expected = totals * (values / totals).mean(axis=0) + 1e-9
    return float(np.median(((values - expected) ** 2 / expected).mean(axis=1)))


def cluster_cells(sample: sp.csr_matrix, rng: np.random.Generator) -> np.ndarray:
    """Return cluster labels from 0 up: k-means on Pearson residuals, then one multinomial reassignment."""
    totals = np.ravel(sample.sum(axis=1)) + np.float32(1e-9)
    fractions = sample.data / np.repeat(totals, np.diff(sample.indptr))
    means = np.bincount(sample.indices, fractions, sample.shape[1]) / len(totals) + 1e-30
    # The multinomial deviance, with equal weights so that cells of low depth contribute their markers.
    deviances = np.bincount(sample.indices, fractions * np.log(fractions), len(means))
    deviances -= len(totals) * means * np.log(means)
    genes = np.sort(np.argsort(-deviances, kind="stable")[:_N_GENES])
    expected = np.outer(totals, means[genes].astype(np.float32)) + np.float32(1e-9)
    residuals = np.arcsinh((sample[:, genes].toarray() - expected) / np.sqrt(expected + expected**2 / _THETA))
    residuals -= residuals.mean(axis=0)
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True) + np.float32(1e-9)
    points = compute_truncated_svd(residuals, _N_COMPS, rough=True).scores
    n_clusters = int(np.clip(len(points) // _CELLS_PER_CLUSTER, 2, _MAX_CLUSTERS))
    labels = np.unique(find_nearest_centers(points, fit_kmeans(points, n_clusters, rng)), return_inverse=True)[1]
    profiles = [profile for profile in compute_profiles(sample, labels) if profile.total > 0]
    background = sum(profiles[1:], profiles[0]).fractions
    log_ratios = np.column_stack([profile.compute_log_ratios(background) for profile in profiles])
    return np.unique((sample @ log_ratios.astype(np.float32)).argmax(axis=1), return_inverse=True)[1]
