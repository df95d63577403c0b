"""Comparing conditions along lineages, with samples as the replicates.

One trend per lineage is fitted to all conditions together. Each sample's deviation from it is summarized by a few
polynomial components: level, slope, curvature and cubic. Conditions are compared in each component against the
variance between samples, which is moderated across genes, and the p-values are combined.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial.legendre import legvander

from ...._matrix import Matrix
from ...._numerics.linear_model.moderation import moderate_variances
from ...._numerics.linear_model.random_effects import (
    SampleModel,
    build_sample_model,
    combine_log_pvalues,
    fit_sample_model,
)
from ...._numerics.order_statistics import compute_midrank_quantiles
from .blocks import Entries, GeneSummary, Pooled, map_genes
from .curves import Cells, Curves
from .design import Design, build_design
from .fit import has_enough_cells
from .hypotheses import choose_test_knots
from .inference import Fitted, Results, compute_null_means
from .newton import multiply_batched, multiply_rows, solve_batched
from .tails import compute_log_tail_probability

_N_COMPONENTS, _N_DENSITY_BINS = 4, 12
#: A sample contributes to a component if it has this many cells on the lineage for each polynomial term.
_MIN_CELLS_PER_TERM = 2


@dataclass(frozen=True)
class Component:
    """One polynomial on one lineage, and the samples that have enough cells to estimate its coefficient."""

    lineage: int
    degree: int
    #: For each of those samples, its index in ``Replicates.segments``.
    segments: np.ndarray
    model: SampleModel

    @property
    def n_terms(self) -> int:
        """The polynomials estimated jointly. The level is adjusted for the slope, as samples differ in time."""
        return max(self.degree + 1, 2)


@dataclass(frozen=True)
class Replicates:
    """The null model, with one curve per lineage and pools that lie within one sample."""

    design: Design
    #: The last covariates of ``design`` are the conditions' levels, which are not part of the null mean.
    n_condition_terms: int
    #: The pools of each combination of lineage and sample.
    segments: list[slice]
    #: Pools × components: Legendre polynomials of the pseudotime's quantile on its lineage.
    basis: np.ndarray
    #: Each pool's weight, which gives the conditions the same distribution of pseudotime.
    balance: np.ndarray
    #: Each pool's subject if the design is paired, else 0.
    blocks: np.ndarray
    components: list[Component]

    @property
    def lineages(self) -> list[int]:
        """The lineages on which conditions can be compared."""
        return sorted({component.lineage for component in self.components})


@dataclass(frozen=True)
class ComponentStatistics:
    """Genes × components, except ``tested``."""

    #: The sum of squares of the conditions.
    between: np.ndarray
    residual_variance: np.ndarray
    sampling_variance: np.ndarray
    tested: np.ndarray


def build_replicates(cells: Cells, curves: Curves, subjects: np.ndarray) -> Replicates:
    """The design for cells with the labels ``subjects``. A sample is one subject in one condition."""
    used = cells.curve >= 0
    lineages, curve = np.unique(curves.lineage, return_inverse=True)
    curve, condition = np.append(curve, -1)[cells.curve], curves.condition[cells.curve]
    samples = np.full(len(used), -1)
    keys = (condition * (subjects.max() + 1) + subjects)[used]
    _, first, samples[used] = np.unique(keys, return_index=True, return_inverse=True)
    first = np.flatnonzero(used)[first]
    # Covariates that vary within samples are adjusted for in the null model only.
    is_constant = (cells.covariates == cells.covariates[first[samples]])[used].all(axis=0)
    annotations = condition[first], subjects[first], cells.covariates[first][:, is_constant]

    quantile, balance = np.zeros((2, len(used)))
    for index in range(len(lineages)):
        rows = curve == index
        quantile[rows] = compute_midrank_quantiles(cells.time[rows], cells.time[rows])
        balance[rows] = _compute_matching_weights(quantile[rows], condition[rows])
    knots = choose_test_knots(cells.time[used], len(curves.knots), len(lineages))
    # Without these terms, covariates that are correlated with the condition would absorb part of its effect.
    indicators = condition[:, None] == np.unique(condition[used])[1:]
    covariates = np.hstack([cells.covariates, indicators])
    design = build_design(replace(cells, curve=curve, covariates=covariates), len(lineages), knots, strata=samples)
    pool_cell = np.empty(len(design.count), np.int64)
    pool_cell[design.pool[used]] = np.flatnonzero(used)
    starts = np.unique(curve[pool_cell] * len(first) + samples[pool_cell], return_index=True)[1]
    segment_curve, segment_sample = curve[pool_cell[starts]], samples[pool_cell[starts]]
    n_cells = np.add.reduceat(design.count, starts)

    components = []
    for index, lineage in enumerate(lineages):
        n_times = len(np.unique(cells.time[curve == index]))
        for degree in range(min(_N_COMPONENTS, n_times)):
            included = np.flatnonzero((segment_curve == index) & (n_cells >= _MIN_CELLS_PER_TERM * max(degree + 1, 2)))
            if model := build_sample_model(*(values[segment_sample[included]] for values in annotations)):
                components.append(Component(int(lineage), degree, included, model))
    full_model = build_sample_model(*annotations)
    return Replicates(
        design,
        n_condition_terms=indicators.shape[1],
        segments=list(map(slice, starts, [*starts[1:], len(pool_cell)])),
        basis=_evaluate_polynomials(np.bincount(design.pool[used], quantile[used]) / design.count),
        balance=np.bincount(design.pool[used], balance[used]) / design.count,
        blocks=full_model.blocks[samples[pool_cell]] if full_model else np.zeros(len(pool_cell), np.int64),
        components=components,
    )


def compute_component_statistics(
    matrix: Matrix, genes: np.ndarray, gene_summary: GeneSummary, fitted: Fitted, replicates: Replicates
) -> ComponentStatistics:
    """Make one pass over ``genes``."""

    def process_block(entries: Entries, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = Pooled.from_entries(entries, replicates.design)
        tested = has_enough_cells(y, fitted.family, fitted.min_cells) & (fitted.dispersion[indices] > 0)
        out = np.zeros((len(indices), len(replicates.components), 3))
        if tested.any():
            moments = _compute_scores(replicates, y.select_genes(tested), fitted, indices[tested])
            for index, component in enumerate(replicates.components):
                out[tested, index] = _fit_component(component, *moments)
        return out, tested

    parts = map_genes(process_block, matrix, genes, gene_summary, len(replicates.design.count), "Comparing samples")
    values, tested = map(np.concatenate, zip(*parts, strict=True))
    return ComponentStatistics(values[..., 0], values[..., 1], values[..., 2], tested)


def run_condition_tests(statistics: ComponentStatistics, replicates: Replicates, groups: list[list[int]]) -> Results:
    """Test each group of lineages, all of which are among ``replicates.lineages``."""
    tested, components = statistics.tested, replicates.components
    wald, log_p = np.zeros(statistics.between.shape), np.zeros(statistics.between.shape)
    for index, component in enumerate(components if tested.any() else []):
        variance, df = _moderate_component(statistics, index, component.model)
        wald[tested, index] = statistics.between[tested, index] / variance
        weights = np.ones((len(df), component.model.n_contrasts))
        log_p[tested, index] = compute_log_tail_probability(wald[tested, index], weights, df)
    lineage, degree, n_contrasts = np.array([(c.lineage, c.degree, c.model.n_contrasts) for c in components]).T
    masks = np.array([np.isin(lineage, group) for group in groups])
    # Smooth differences have most of their variance in the low degrees.
    combined = np.column_stack([combine_log_pvalues(log_p[:, mask], 1 / (1 + degree[mask])) for mask in masks])
    tested = np.broadcast_to(tested[:, None], combined.shape)
    return Results(wald @ masks.T, tested * (masks @ n_contrasts), np.where(tested, combined, 0), tested)


def compute_sample_covariance(
    statistics: ComponentStatistics, replicates: Replicates, cells: Cells, curves: Curves, subjects: np.ndarray
) -> np.ndarray:
    """Genes × curves × knots × knots: what the variance between samples adds to the covariance of the trends."""
    tested, n_knots = statistics.tested, len(curves.knots)
    out = np.zeros((len(tested), len(curves), n_knots, n_knots), np.float32)
    for index, component in enumerate(replicates.components if tested.any() else []):
        variance = _moderate_component(statistics, index, component.model)[0]
        excess = np.maximum(variance - statistics.sampling_variance[tested, index], 0)
        members = np.flatnonzero(curves.lineage == component.lineage)
        quantiles = compute_midrank_quantiles(curves.knots, cells.time[np.isin(cells.curve, members)])
        values = _evaluate_polynomials(quantiles)[:, component.degree]
        for curve in members:
            fractions = np.bincount(subjects[cells.curve == curve]) / np.count_nonzero(cells.curve == curve)
            out[tested, curve] += (excess * (fractions @ fractions))[:, None, None] * np.outer(values, values)
    return out


def _compute_matching_weights(quantiles: np.ndarray, conditions: np.ndarray) -> np.ndarray:
    """Weights that reduce each condition's density of pseudotime to the second highest one (Li and Greene 2013).

    Any error of the shared trend then affects the conditions equally, and cancels from their difference.
    """
    codes = np.unique(conditions, return_inverse=True)[1]
    counts = np.ones((codes.max() + 1, _N_DENSITY_BINS))
    np.add.at(counts, (codes, (quantiles * _N_DENSITY_BINS).astype(np.int64)), 1)
    densities, centers = (
        counts / counts.sum(axis=1, keepdims=True),
        (np.arange(_N_DENSITY_BINS) + 0.5) / _N_DENSITY_BINS,
    )
    densities = np.array([np.interp(quantiles, centers, density) for density in densities])
    return np.minimum(np.sort(densities, axis=0)[-2:][0] / densities[codes, np.arange(len(codes))], 1)


def _evaluate_polynomials(quantiles: np.ndarray) -> np.ndarray:
    return legvander(2 * quantiles - 1, _N_COMPONENTS - 1)


def _compute_scores(
    replicates: Replicates, y: Pooled, fitted: Fitted, genes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weighted score of the polynomials' coefficients, its derivative and its variance, for genes × segments.

    Scores are linear in the data, so they are unbiased for a sample of any depth and any number of cells.
    """
    count, blocks, dispersion = replicates.design.count, replicates.blocks, fitted.dispersion[genes]
    mean = compute_null_means(replicates.design, y, fitted, genes, replicates.n_condition_terms)
    if fitted.family == "gaussian":
        residuals, weights = (y.sums - count * mean) / dispersion[:, None], count / dispersion[:, None]
    else:
        # The level of each subject multiplies the effect of the condition, so it is part of the null mean.
        order = np.argsort(blocks, kind="stable")
        starts = np.unique(blocks[order], return_index=True)[1]
        observed, expected = (np.add.reduceat(sums[:, order], starts, axis=1) + 0.5 for sums in (y.sums, count * mean))
        mean = np.maximum(mean * (observed / expected)[:, blocks], 1e-12)
        shrinkage = 1 / (1 + dispersion[:, None] * mean)
        residuals, weights = (y.sums - count * mean) * shrinkage, count * mean * shrinkage
    basis = replicates.basis * replicates.balance[:, None]

    def sum_segments(values: np.ndarray, terms: np.ndarray) -> np.ndarray:
        flat = terms.reshape(len(terms), -1)
        sums = np.stack([values[:, pools] @ flat[pools] for pools in replicates.segments], axis=1)
        return sums.reshape(*sums.shape[:2], *terms.shape[1:])

    return (
        sum_segments(residuals, basis),
        sum_segments(weights, basis[:, :, None] * replicates.basis[:, None]),
        sum_segments(weights, basis[:, :, None] * basis[:, None]),
    )


def _fit_component(
    component: Component, scores: np.ndarray, information: np.ndarray, score_variance: np.ndarray
) -> np.ndarray:
    """Genes × the first three fields of :class:`ComponentStatistics`."""
    n_terms = component.n_terms
    information = information[:, component.segments, :n_terms, :n_terms]
    information = information + 1e-6 * information[..., :1, :1] * np.eye(n_terms)  # a sample may have one pseudotime
    inverse = np.linalg.inv(information)[..., component.degree, :]
    estimates = multiply_rows(inverse, scores[:, component.segments, :n_terms])
    score_variance = score_variance[:, component.segments, :n_terms, :n_terms]
    score_variance = score_variance + 1e-6 * score_variance[..., :1, :1] * np.eye(n_terms)
    fit = fit_sample_model(
        component.model, estimates, multiply_rows(multiply_batched(score_variance, inverse), inverse)
    )
    between = multiply_rows(solve_batched(fit.unscaled_covariance, fit.effects), fit.effects)
    return np.column_stack([between, fit.residual_variance, fit.sampling_variance])


def _moderate_component(
    statistics: ComponentStatistics, index: int, model: SampleModel
) -> tuple[np.ndarray, np.ndarray]:
    """The tested genes' posterior residual variance and its degrees of freedom."""
    sampling_variance = statistics.sampling_variance[statistics.tested, index]
    ratio = np.maximum(statistics.residual_variance[statistics.tested, index] / sampling_variance, 1e-8)
    moderation = moderate_variances(ratio, model.residual_df, trend=np.log(sampling_variance))
    return moderation.variance * sampling_variance, moderation.df
