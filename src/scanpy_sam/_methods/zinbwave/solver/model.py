"""The model's parameters, their penalty, and reparametrisations that lower it and keep the predictions."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...._numerics.svd import compute_signs

# The ridge on the intercepts of the two predictors. That of logit(pi) keeps genes without zeros finite.
INTERCEPT_RIDGE = (0.0, 1e-3)


@dataclass(frozen=True)
class AxisParameters:
    """The parameters of one matrix axis. The first axis of ``coefficients`` and ``latent`` is (mu, pi).

    Each predictor is ``cells.design @ genes.coefficients.T + cells.coefficients @ genes.design.T + cells.latent @
    genes.latent.T``.
    """

    design: np.ndarray
    """Known covariates, an intercept first: X for the cells, V for the genes."""
    coefficients: np.ndarray
    """Of the other axis's design: gamma for the cells, beta for the genes."""
    latent: np.ndarray
    """W for the cells, with a first axis of length one because the predictors share it; alpha for the genes."""
    ridge: float

    def __len__(self) -> int:
        return len(self.design)

    def take_rows(self, rows: slice | np.ndarray) -> AxisParameters:
        """Return the parameters of ``rows``."""
        return AxisParameters(self.design[rows], self.coefficients[:, rows], self.latent[:, rows], self.ridge)

    def build_left_factor(self) -> np.ndarray:
        """The left factor of the predictors: ``a.left() @ b.right()`` has a row for each row of a."""
        return self._concatenate_terms(self.coefficients, self.latent, self.design)

    def build_right_factor(self) -> np.ndarray:
        """The right factor. The terms that the other axis's parameters multiply come first."""
        return np.ascontiguousarray(
            self._concatenate_terms(self.design, self.latent, self.coefficients).transpose(0, 2, 1)
        )

    def _concatenate_terms(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate([np.broadcast_to(part, (2, *part.shape[-2:])) for part in parts], axis=2)

    def pack_parameters(self) -> np.ndarray:
        """One vector of parameters for each row."""
        return np.hstack([*self.coefficients, *self.latent])

    def unpack_parameters(self, packed: np.ndarray) -> AxisParameters:
        """Return the same axis with the parameters ``packed``."""
        cut = 2 * self.coefficients.shape[2]
        coefficients = np.stack(np.split(packed[:, :cut], 2, axis=1))
        latent = np.stack(np.split(packed[:, cut:], len(self.latent), axis=1))
        return AxisParameters(self.design, coefficients, latent, self.ridge)

    def get_predictor_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of each predictor's parameters in the packed vector."""
        m, k = self.coefficients.shape[2], self.latent.shape[2]
        second = 2 * m + k * (len(self.latent) - 1)
        return np.r_[:m, 2 * m : 2 * m + k], np.r_[m : 2 * m, second : second + k]

    def build_ridges(self) -> np.ndarray:
        """The ridge of each packed parameter."""
        m = self.coefficients.shape[2]
        ridges = np.full(2 * m + len(self.latent) * self.latent.shape[2], self.ridge)
        ridges[[0, m]] = INTERCEPT_RIDGE
        return ridges

    def compute_penalty(self) -> np.ndarray:
        """Return the ridge penalty of each row."""
        return np.square(self.pack_parameters()) @ self.build_ridges() / 2


@dataclass(frozen=True)
class Model:
    """All parameters. ``log_theta`` has one entry for each gene, even if they are all equal."""

    cells: AxisParameters
    genes: AxisParameters
    log_theta: np.ndarray

    def compute_penalty(self, dispersion_ridge: float | None) -> float:
        """Return the total penalty that is subtracted from the log-likelihood."""
        dispersion_penalty = (dispersion_ridge or 0) * np.square(self.log_theta - self.log_theta.mean()).sum() / 2
        return float(self.cells.compute_penalty().sum() + self.genes.compute_penalty().sum() + dispersion_penalty)


def normalize_parameters(model: Model, *, orthogonal: bool = False) -> Model:
    """Make the same predictions with centred parameters, and with factors and loadings of least penalty.

    Alternating between cells and genes converges slowly in these directions, which involve both axes.
    ``orthogonal`` also projects the covariates out of the factors. That is for initialisation only: later it would
    raise the penalty, and remove biological differences between batches.
    """
    cells, genes = _transfer_means(model.cells, model.genes, orthogonal)
    genes, cells = _transfer_means(genes, cells, orthogonal)
    # A constant can pass between the two axes' intercepts. For mu it is free: let those of the cells average 0.
    coefficients, other = cells.coefficients.copy(), genes.coefficients.copy()
    shift = np.array(
        [coefficients[0, :, 0].mean(), (coefficients[1, :, 0].sum() - other[1, :, 0].sum()) / (len(cells) + len(genes))]
    )
    coefficients[:, :, 0] -= shift[:, None]
    other[:, :, 0] += shift[:, None]
    factors, loadings = _orthogonalize_factors(cells, genes)
    return Model(
        replace(cells, coefficients=coefficients, latent=factors),
        replace(genes, coefficients=other, latent=loadings),
        model.log_theta,
    )


def compute_pseudoinverse(design: np.ndarray) -> np.ndarray:
    """The matrix that gives least-squares coefficients on a design, whatever the scales and rank of its columns."""
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1
    return np.linalg.pinv(design / norms, rcond=1e-8) / norms[:, None]


def _transfer_means(
    axis: AxisParameters, other: AxisParameters, orthogonal: bool
) -> tuple[AxisParameters, AxisParameters]:
    """Center the parameters of ``axis``, and add the means to the coefficients of ``other``."""
    coefficients, other_coefficients = axis.coefficients.copy(), other.coefficients.copy()
    means = coefficients[:, :, 1:].mean(axis=1, keepdims=True)
    coefficients[:, :, 1:] -= means
    other_coefficients[:, :, 0] += (means * other.design[:, 1:]).sum(axis=2)
    design = axis.design if orthogonal else axis.design[:, :1]
    explained = compute_pseudoinverse(design) @ axis.latent
    other_coefficients[:, :, : design.shape[1]] += other.latent @ explained.transpose(0, 2, 1)
    return replace(axis, coefficients=coefficients, latent=axis.latent - design @ explained), replace(
        other, coefficients=other_coefficients
    )


def _orthogonalize_factors(cells: AxisParameters, genes: AxisParameters) -> tuple[np.ndarray, np.ndarray]:
    """Orthogonal factors, strongest first, scaled against the loadings for the lowest penalty."""
    if not cells.latent.size:
        return cells.latent, genes.latent
    cell_basis, cell_triangle = np.linalg.qr(cells.latent[0])
    gene_basis, gene_triangle = np.linalg.qr(np.concatenate(genes.latent))
    left, singular, right = np.linalg.svd(cell_triangle @ gene_triangle.T)
    factors, loadings = cell_basis @ left, gene_basis @ right.T
    scale = np.sqrt(singular) * compute_signs(loadings)
    ratio = (genes.ridge / cells.ridge) ** 0.25
    return (factors * scale * ratio)[None], (loadings * scale / ratio).reshape(genes.latent.shape)
