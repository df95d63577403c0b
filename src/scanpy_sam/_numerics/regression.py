"""Designs of biological groups and batches, least squares from cross products, and low-rank corrections."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._matrix import Matrix, build_dense_layer, load_dense, multiply_right, multiply_transposed
from .._parallel import split_range
from .svd import standardize_columns


@dataclass(frozen=True)
class Groups:
    """Each cell's biological group and batch, as codes. Either may be absent; a missing group is -1."""

    n_cells: int
    bio: np.ndarray | None = None
    batch: np.ndarray | None = None

    def build_kept_columns(self) -> np.ndarray:
        """Return the intercept and the indicators of the biological groups."""
        if self.bio is None:
            return np.ones((self.n_cells, 1))
        # One level for all unlabelled cells would connect batches that have no group in common.
        component_offset = 0 if self.batch is None else self._find_batch_components()[self.batch]
        levels = np.where(self.bio < 0, self.bio.max() + 1 + component_offset, self.bio)
        return np.column_stack([np.ones(self.n_cells), build_indicators(levels)[:, 1:]])

    def build_batch_columns(self) -> np.ndarray:
        """Return the batch contrasts that are estimable given the biological groups.

        Batches linked by common groups form a connected component. With one component, the first batch is the
        baseline. With more, as when batches nest within groups, the effects sum to zero in each component.
        """
        if self.batch is None:
            return np.empty((self.n_cells, 0))
        components, identity = self._find_batch_components(), np.eye(self.batch.max() + 1)
        if components.max() == 0:
            first = 0 if self.bio is None else np.where(self.bio < 0, self.n_cells, self.bio).argmin()
            return np.delete(identity, self.batch[first], axis=1)[self.batch]
        members = [np.flatnonzero(components == component) for component in range(components.max() + 1)]
        return np.hstack([identity[:, batches[1:]] - identity[:, batches[:1]] for batches in members])[self.batch]

    def compute_confounding(self) -> float:
        """Return the largest fraction of a group's contrast with the other cells that batch means explain."""
        if self.bio is None or self.batch is None:
            return 0.0
        table = self._count_cells()
        table = table[table.any(axis=1)][:, table.any(axis=0)]
        if len(table) < 2:
            return 0.0
        sizes = table.sum(axis=1)
        expected = sizes**2 / sizes.sum()
        return float((((table**2 / table.sum(axis=0)).sum(axis=1) - expected) / (sizes - expected)).max())

    def _count_cells(self) -> np.ndarray:
        assert self.bio is not None and self.batch is not None
        table = np.zeros((self.bio.max() + 1, self.batch.max() + 1))
        np.add.at(table, (self.bio[self.bio >= 0], self.batch[self.bio >= 0]), 1)
        return table

    def _find_batch_components(self) -> np.ndarray:
        assert self.batch is not None
        if self.bio is None:
            return np.zeros(self.batch.max() + 1, int)
        from scipy.sparse.csgraph import connected_components

        table = sparse.csr_matrix(self._count_cells())
        return connected_components(table.T @ table, directed=False)[1]


def build_indicators(codes: np.ndarray) -> np.ndarray:
    """One 0/1 column for each code that occurs."""
    return (codes[:, None] == np.unique(codes)).astype(np.float64)


def find_independent_columns(gram: np.ndarray) -> np.ndarray:
    """Return the indices of the columns that are linearly independent of earlier ones, given their Gram matrix."""
    factor = np.zeros_like(gram)
    for j in range(len(gram)):
        residual = gram[j:, j] - factor[j:, :j] @ factor[j, :j]
        if residual[0] > 1e-10 * gram[j, j]:
            factor[j:, j] = residual / np.sqrt(residual[0])
    return np.flatnonzero(factor.diagonal())


def solve_normal_equations(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """Return least-squares coefficients. A column that depends on earlier ones gets 0, so kept terms go first."""
    used = find_independent_columns(gram)
    scale = np.sqrt(gram.diagonal()[used])[:, None]
    fitted = np.zeros_like(cross)
    fitted[used] = (np.linalg.inv(gram[np.ix_(used, used)] / scale / scale.T) / scale / scale.T) @ cross[used]
    return fitted


def require_residual_df(gram: np.ndarray, n_cells: int) -> None:
    """Raise ``ValueError`` if the model has no residual degrees of freedom."""
    if len(gram) >= n_cells and len(find_independent_columns(gram)) >= n_cells:
        raise ValueError(
            f"The model has as many terms as there are cells ({n_cells}), so nothing would be left of the data. "
            "Remove fewer factors, or use coarser batches."
        )


@dataclass(frozen=True)
class Corrected:
    """The matrix ``logs - left @ right``, which is formed only when it is stored."""

    logs: Matrix
    left: np.ndarray
    right: np.ndarray

    @classmethod
    def from_matrix(cls, logs: Matrix) -> Corrected:
        """Wrap ``logs`` with a correction of rank 0."""
        return cls(logs, np.empty((logs.shape[0], 0)), np.empty((0, logs.shape[1])))

    def subtract_product(self, left: np.ndarray, right: np.ndarray) -> Corrected:
        """Subtract another product."""
        return Corrected(self.logs, np.hstack([self.left, left]), np.vstack([self.right, right]))

    def multiply_transposed(self, columns: np.ndarray) -> np.ndarray:
        """``columns.T @ self``."""
        return multiply_transposed(self.logs, columns).T - (columns.T @ self.left) @ self.right

    def multiply_right(self, columns: np.ndarray) -> np.ndarray:
        """``self @ columns``."""
        return multiply_right(self.logs, columns) - self.left @ (self.right @ columns)

    def load_genes(self, genes: np.ndarray) -> np.ndarray:
        """Return the columns ``genes`` as a new dense array."""
        values = load_dense(self.logs, genes=genes)
        if len(self.right):
            for rows in split_range(len(values), 1024):
                values[rows] -= self.left[rows] @ self.right[:, genes]
        return values

    def build_layer(self) -> np.ndarray:
        """Return all genes as a dense float32 array."""
        return build_dense_layer(self.logs, lambda values, rows: values - np.dot(self.left[rows], self.right))


def regress_out_gene_covariates(logs: Corrected, covariates: np.ndarray) -> Corrected:
    """Remove from each cell the linear trend of its deviations from the mean cell on ``covariates``, such as GC."""
    is_expressed = logs.multiply_transposed(np.ones((len(logs.left), 1)))[0] != 0
    if not is_expressed.any():
        return logs
    centered = np.zeros(covariates.shape)
    centered[is_expressed] = standardize_columns(covariates[is_expressed])
    slopes = logs.multiply_right(solve_normal_equations(centered.T @ centered, centered.T).T)
    return logs.subtract_product(slopes - slopes.mean(axis=0), centered.T)
