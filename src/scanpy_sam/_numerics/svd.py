"""Leading singular vectors of a dense matrix."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from .._parallel import map_slices, multiply_matrices

#: Up to this many rows or columns, decomposing the Gram matrix is faster than iterating.
_GRAM_LIMIT = 1000
#: An approximate decomposition takes this many steps, each with a few more vectors than are requested.
_N_KRYLOV_STEPS, _N_OVERSAMPLES = 6, 5


@dataclass(frozen=True)
class Svd:
    """``a ≈ (u * s) @ v.T``, largest first. Each column of ``v`` has its largest entry positive."""

    u: np.ndarray
    s: np.ndarray
    v: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """The principal components, if ``a`` was centred."""
        return self.u * self.s


def compute_signs(vectors: np.ndarray) -> np.ndarray:
    """For each column, the sign that makes its largest entry positive."""
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=0)[None], axis=0)[0]
    return np.where(largest < 0, -1, 1).astype(vectors.dtype)


def _compute_gram(a: np.ndarray) -> np.ndarray:
    """``a.T @ a``. BLAS does half the work if both factors are the same array, so a tall one is cut into rows."""
    if len(a) < 4 * a.shape[1]:
        return multiply_matrices(a.T, a)
    return np.sum(map_slices(lambda rows: a[rows].T @ a[rows], len(a), max(1024, len(a) // 4 + 1)), axis=0)


def _compute_right_vectors(a: np.ndarray, k: int) -> np.ndarray:
    """The first ``k`` right singular vectors of a matrix that is taller than wide."""
    width = a.shape[1]
    if width <= _GRAM_LIMIT or 8 * k > width:
        return scipy.linalg.eigh(_compute_gram(a).astype(np.float64), subset_by_index=(width - k, width - 1))[1][
            :, ::-1
        ]
    from scipy.sparse.linalg import LinearOperator, eigsh

    operator = LinearOperator((width, width), lambda x: a.T @ (a @ x.astype(a.dtype)), dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(width)  # the converged result does not depend on it
    return eigsh(operator, k, v0=start, tol=100 * np.finfo(a.dtype).eps)[1][:, ::-1]


def _approximate_right_vectors(a: np.ndarray, k: int) -> np.ndarray:
    """:func:`_compute_right_vectors` within a block Krylov space of fixed size (Musco and Musco 2015)."""
    size = k + _N_OVERSAMPLES
    if a.shape[1] <= max(_GRAM_LIMIT // 2, 2 * _N_KRYLOV_STEPS * size):
        return _compute_right_vectors(a, k)
    basis = np.empty((a.shape[1], 0), a.dtype)
    images = [np.random.default_rng(0).standard_normal((len(a), size), np.float32).astype(a.dtype)]
    for _ in range(_N_KRYLOV_STEPS):
        # Decomposing the whole keeps the new block orthogonal to the rest, even beyond the rank of the matrix.
        whole = np.hstack([basis, multiply_matrices(a.T, images[-1])])
        block = scipy.linalg.qr(whole, mode="economic", overwrite_a=True, check_finite=False)[0][:, -size:]
        basis = np.hstack([basis, block])
        images.append(multiply_matrices(a, block))
    return basis @ _compute_right_vectors(np.hstack(images[1:]), k).astype(a.dtype)


def compute_truncated_svd(a: np.ndarray, k: int, *, rough: bool = False) -> Svd:
    """The first ``min(k, *a.shape)`` singular triplets, to the precision of ``a``. Beyond its rank they are zero.

    ``rough`` is many times faster on a large matrix. It finds the components that stand out from the noise, and
    returns mixtures of those that do not.
    """
    k = min(k, *a.shape)
    if k == 0 or not a.any():
        return Svd(np.zeros((a.shape[0], k), a.dtype), np.zeros(k, a.dtype), np.zeros((a.shape[1], k), a.dtype))
    tall = a if a.shape[0] >= a.shape[1] else a.T
    right = np.ascontiguousarray((_approximate_right_vectors if rough else _compute_right_vectors)(tall, k), a.dtype)
    left = multiply_matrices(tall, right)
    s = np.linalg.norm(left, axis=0)
    real = s > s[0] * np.sqrt(np.finfo(a.dtype).eps)
    s, left, right = s * real, np.divide(left, s, out=np.zeros_like(left), where=real), right * real
    u, v = (left, right) if tall is a else (right, left)
    flip = compute_signs(v)
    return Svd(u * flip, s, v * flip)


def standardize_columns(a: np.ndarray, *, scale: bool = True) -> np.ndarray:
    """A copy with columns centred and, with ``scale``, of unit variance (n − 1). Constant columns become zero."""
    centred = a - a.mean(axis=0, dtype=np.float64).astype(a.dtype)
    low, high = a.min(axis=0), a.max(axis=0)
    centred[:, high - low <= 1e-12 * np.maximum(-low, high)] = 0
    if scale:
        sd = np.sqrt(np.einsum("ij,ij->j", centred, centred) / max(len(a) - 1, 1))
        centred /= np.where(sd > 0, sd, 1)
    return centred


def compute_pca(a: np.ndarray, n_comps: int, *, scale: bool = False) -> Svd:
    """Principal components of the columns of a float array."""
    return compute_truncated_svd(standardize_columns(a, scale=scale), n_comps)
