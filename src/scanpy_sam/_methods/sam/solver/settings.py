"""The two flavours, as settings of one solver. docs/methods/sam.md gives the reason for each difference.

``benchmarks/ablation.py`` measures what each constant of the default is worth.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Settings:
    """Everything that decides a fit, except for the data and the seed."""

    n_neighbors: int = 20
    n_saturated: int = 50
    scaling: Literal["genes", "cells"] = "genes"
    metric: str = "cosine"
    init: str = "dispersion"
    #: ``None`` is all components on small data.
    n_comps: int | None = 50
    max_iter: int = 15
    tol: float = 0.1
    #: Whether ``tol`` bounds the change relative to the norm of the weights, or its plain root mean square.
    relative_change: bool = True
    #: The fraction of a gene's variance that lies between neighbourhoods, or the Fano factor of neighbourhood means.
    dispersion: Literal["fraction", "fano"] = "fraction"
    #: The total of that fraction and the overdispersion term at which a gene has half of the largest score.
    half_saturation: float = 0.2
    #: Only this many genes enter the PCA. ``None`` is all.
    n_genes: int | None = 3000
    #: Components are scaled by their fraction of signal, or by the root of their eigenvalue.
    components: Literal["signal", "eigenvalue"] = "signal"
    #: Whether each gene's own noise is removed from the diagonal of the covariance.
    correct_diagonal: bool = True
    #: Whether all components count equally if the structure test is not significant.
    whiten_noise: bool = True
    #: The distance from the centre to the origin of cosine distance, in mean distances of a cell from the centre.
    offset: float = 0.5
    #: Whether the iteration may run on a subsample of the cells.
    subsample: bool = True
    #: Whether ``tol`` and the three settings below follow from the number of cells.
    size_dependent: bool = True
    #: What one robust standard deviation of overdispersion adds to a gene's spatial variance fraction.
    overdispersion: float = 0.0
    #: A gene's variance in the PCA is proportional to this power of its weight.
    weight_exponent: float = 1.0
    #: Added to each gene's variance before standardising, as a fraction of the median squared non-zero value.
    variance_floor: float = 0.0

    def adapt_to_size(self, n_cells: int) -> Settings:
        """Regularise by the sampling error of a gene's statistics, which is proportional to ``n_cells ** -0.5``.

        Few cells give noisy loadings, so the weights select genes more strictly, and rarely detected genes are not
        inflated. Many cells give precise variances, which reveal the markers of types that the graph lacks so far,
        and precise loadings, which depend less on the last digits of the weights.
        """
        if not self.size_dependent:
            return self
        error = compute_sampling_error(n_cells)
        return replace(
            self,
            size_dependent=False,
            tol=float(np.clip(0.1 / error, 0.1, 0.2)),
            overdispersion=min(0.015 / error, 0.15),
            weight_exponent=float(np.clip(1.25 * error, 1, 2)),
            variance_floor=float(np.clip(0.2 * error**2, 0.02, 0.2)),
        )


def compute_sampling_error(n_cells: int) -> float:
    """The sampling error of a mean or covariance, relative to that with 1,000 cells."""
    return (1000 / n_cells) ** 0.5


ADAPTIVE = Settings()
PAPER = Settings(
    metric="correlation",
    init="random",
    n_comps=None,
    tol=5e-3,
    relative_change=False,
    dispersion="fano",
    n_genes=None,
    components="eigenvalue",
    correct_diagonal=False,
    whiten_noise=False,
    offset=0,
    subsample=False,
    size_dependent=False,
)
FLAVORS = {"adaptive": ADAPTIVE, "paper": PAPER}
