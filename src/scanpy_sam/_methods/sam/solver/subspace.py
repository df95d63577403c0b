"""Principal components of weighted genes, by a subspace iteration that continues from the previous components."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._matrix import GeneMoments, SparseRows
from ...._numerics.arithmetic import divide_or_zero
from ...._numerics.svd import compute_signs, compute_truncated_svd
from ...._parallel import map_slices, multiply_matrices

#: A gene's noise variance is at least this fraction of its total (the bound against Heywood cases).
_MIN_NOISE_FRACTION = 0.2
#: This fraction of the median noise variance stays on the diagonal, which keeps the eigenvalues of noise positive.
_KEPT_NOISE_FRACTION = 0.7
_TASK_CELLS = 2048


@dataclass(frozen=True)
class Components:
    """Orthonormal ``directions`` in weighted gene space, with descending ``eigenvalues``.

    The cells' scores are ``basis_scores @ rotation``. Most steps can rotate a smaller matrix instead of forming them.
    """

    directions: np.ndarray
    eigenvalues: np.ndarray
    #: Of the scores. They differ from the eigenvalues if the diagonal of the covariance was corrected.
    variances: np.ndarray
    basis_scores: np.ndarray
    rotation: np.ndarray

    def compute_scores(self, scales: np.ndarray) -> np.ndarray:
        """The scores on the first ``len(scales)`` components, each multiplied by its scale."""
        return multiply_matrices(self.basis_scores, self.rotation[:, : len(scales)] * scales)


def orthonormalize_columns(vectors: np.ndarray) -> np.ndarray:
    """An orthonormal float32 basis of the columns. Columns beyond their rank are zero."""
    precise = vectors.astype(np.float64)
    gram = precise.T @ precise  # in single precision, it would lose directions below 1e-3 of the largest
    scale = divide_or_zero(1.0, np.sqrt(np.diag(gram)))
    values, rotation = np.linalg.eigh(gram * scale * scale[:, None])
    transform = scale[:, None] * rotation * divide_or_zero(1.0, np.sqrt(values * (values > 1e-10)))
    return vectors @ transform.astype(np.float32)


class WeightedMatrixOperator:
    """Cells × genes, centred within batches and scaled by gene. Neither is applied to the stored values."""

    def __init__(self, values: SparseRows, scale: np.ndarray, batches: np.ndarray, moments: GeneMoments) -> None:
        self.values, self._batches = values, batches
        self._scale, self._means = scale.astype(np.float32)[:, None], moments.mean.astype(np.float32)
        self.gene_variances = moments.within * scale**2

    def _project(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells' centred scores on ``directions``, and their covariance."""
        loadings = directions * self._scale
        scores, batch_means = self.values.multiply(loadings), self._means @ loadings

        def center_scores(rows: slice) -> np.ndarray:
            part = scores[rows]
            part -= batch_means[self._batches[rows]]
            return part.T @ part

        products = map_slices(center_scores, len(scores), _TASK_CELLS)
        return scores, np.sum(products, axis=0, dtype=np.float64) / len(scores)

    def start_from_directions(self, directions: np.ndarray, noise: np.ndarray | None = None) -> Components:
        """The best components within the span of orthonormal ``directions``, for ``covariance - diag(noise)``."""
        scores, covariance = self._project(directions)
        corrected = covariance if noise is None else covariance - (directions * noise[:, None]).T @ directions
        eigenvalues, rotation = np.linalg.eigh(corrected)
        eigenvalues, rotation = eigenvalues[::-1], rotation[:, ::-1].astype(np.float32)
        directions = directions @ rotation
        signs = compute_signs(directions)
        variances = np.einsum("ij,ij->j", rotation, covariance @ rotation)
        is_nonzero = np.minimum(eigenvalues, variances) > 1e-7 * eigenvalues[0]
        return Components(
            directions * signs, eigenvalues * is_nonzero, variances * is_nonzero, scores, rotation * signs
        )

    def start_from_scores(self, scores: np.ndarray, rotation: np.ndarray) -> Components:
        """One step from any ``scores @ rotation`` that are centred within batches."""
        product = self.values.multiply_transposed(scores) * self._scale
        return self.start_from_directions(orthonormalize_columns(product @ rotation))

    def start_at_random(self, n_vectors: int, rng: np.random.Generator) -> Components:
        """Components within a random subspace."""
        vectors = rng.standard_normal((self.values.shape[1], n_vectors), dtype=np.float32)
        return self.start_from_directions(orthonormalize_columns(vectors))

    def refine_components(self, components: Components, n_steps: int, *, correct_diagonal: bool) -> Components:
        """Subspace iteration.

        Weighting gives genes unequal noise, so that single genes outrank weak signals as components. As in principal
        axis factoring, ``correct_diagonal`` subtracts the variance of each gene that the components do not explain.
        """
        n_cells, n_vectors = components.basis_scores.shape
        # With nearly as many components as cells or genes, they would explain the noise as well.
        correct_diagonal &= min(self.values.shape) > 4 * n_vectors
        for _ in range(n_steps):
            product = self.values.multiply_transposed(components.basis_scores) @ components.rotation
            product *= self._scale / np.float32(n_cells)
            noise = None
            if correct_diagonal:
                explained = product**2 @ divide_or_zero(1.0, components.variances)
                noise = np.maximum(self.gene_variances - explained, _MIN_NOISE_FRACTION * self.gene_variances)
                noise = (noise - _KEPT_NOISE_FRACTION * np.median(noise)).astype(np.float32)
                product -= noise[:, None] * components.directions
            components = self.start_from_directions(orthonormalize_columns(product), noise)
        return components

    def decompose_exactly(self, n_comps: int) -> Components:
        """The components of the dense matrix."""
        centred = (self.values.to_dense().astype(np.float64) - self._means[self._batches]) * self._scale.T
        svd = compute_truncated_svd(centred, n_comps)
        variances, identity = svd.s**2 / len(centred), np.eye(n_comps, dtype=np.float32)
        return Components(svd.v.astype(np.float32), variances, variances, svd.scores.astype(np.float32), identity)
