"""Fitting the model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._parallel import show_progress
from .counts import SparseCounts
from .initialization import initialize_genes, initialize_model
from .likelihood import CountTable
from .model import Model, normalize_parameters
from .steps import update_cells, update_dispersion, update_genes

# Over-relaxation after the first iterations reduces their number to about a third.
_N_UNRELAXED_ITERATIONS, _RELAXATION = 3, 1.6
_MAX_EXTENSION_ITERATIONS = 12


@dataclass(frozen=True)
class Fit:
    """A fitted model. ``dispersion_ridge`` is ``None`` if the genes share one dispersion."""

    model: Model
    dispersion_ridge: float | None
    log_likelihood: float
    trace: np.ndarray
    """The penalised log-likelihood after each iteration."""
    converged: bool

    @property
    def penalty(self) -> float:
        """The penalty of the final parameters."""
        return self.model.compute_penalty(self.dispersion_ridge)


def fit_model(
    counts: SparseCounts,
    cell_design: np.ndarray,
    gene_design: np.ndarray,
    *,
    n_comps: int,
    epsilon: float,
    common_dispersion: bool,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
) -> Fit:
    """Maximise the penalised likelihood. No cell or gene may be all zero, and each design begins with an intercept."""
    ridge = None if common_dispersion else epsilon / (counts.shape[1] - 1)
    table = CountTable(counts, pooled=common_dispersion)
    next_model = initialize_model(counts, cell_design, gene_design, n_comps, epsilon, rng)
    for _ in range(2):
        next_model, _ = update_genes(counts, next_model)
    trace: list[float] = []
    # An iterator has no length, so the progress bar does not show max_iter as the total.
    for iteration in show_progress(iter(range(max_iter)), "ZINB-WaVE"):
        relaxation = 1.0 if iteration < _N_UNRELAXED_ITERATIONS else _RELAXATION
        model, totals = update_genes(counts, update_cells(counts, next_model, relaxation), relaxation)
        model = normalize_parameters(model)
        next_model, log_likelihood = update_dispersion(model, totals, table, ridge)
        trace.append(log_likelihood - model.compute_penalty(ridge))
        if converged := _has_converged(trace, tol):
            break
    return Fit(model, ridge, log_likelihood, np.array(trace), converged)


def _has_converged(trace: list[float], tol: float) -> bool:
    return len(trace) > _N_UNRELAXED_ITERATIONS and abs(trace[-1] - trace[-2]) <= tol * abs(trace[-2])


def fit_additional_genes(counts: SparseCounts, gene_design: np.ndarray, fitted: Fit, tol: float) -> Model:
    """Fit further genes of the same cells, which keep their parameters."""
    cells, mean, ridge = fitted.model.cells, fitted.model.log_theta.mean(), fitted.dispersion_ridge
    genes = initialize_genes(counts, cells, gene_design, fitted.model.genes.ridge)
    model, table = Model(cells, genes, np.full(len(genes), mean)), CountTable(counts, pooled=ridge is None)
    trace: list[float] = []
    for iteration in show_progress(range(_MAX_EXTENSION_ITERATIONS), "Other genes"):
        model, totals = update_genes(counts, model)
        updated, log_likelihood = update_dispersion(model, totals, table, ridge, mean)
        trace.append(log_likelihood - model.genes.compute_penalty().sum())
        if ridge is not None and iteration:  # a common dispersion stays
            model = updated
        if _has_converged(trace, tol):
            break
    return model
