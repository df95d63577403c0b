"""Comparing where the samples' cells lie on a tree of lineages: how far along each lineage, and on which one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.special import stdtr

from ...._numerics.linear_model.random_effects import build_sample_model, combine_log_pvalues, fit_sample_model
from ...._numerics.order_statistics import compute_midrank_quantiles

N_BINS = 50
_N_EM_ITERATIONS = 100
#: The weights of the mean and of the spread of pseudotime in the progression test.
_COMPONENT_WEIGHTS = np.array([0.8, 0.2])


@dataclass(frozen=True)
class Estimates:
    """Lineages × samples estimates and their sampling variances, which are infinite where a sample has no cells."""

    values: np.ndarray
    variances: np.ndarray


@dataclass(frozen=True)
class LineageSummary:
    """Where each sample's cells lie."""

    #: The lineage's fraction of the cells that have passed a branch point.
    fate: Estimates
    #: The mean quantile of pseudotime on the lineage, and its mean second Legendre polynomial.
    progression: Estimates
    spread: Estimates
    #: Lineages × samples × bins: weighted numbers of cells; and lineages × (bins + 1) pseudotimes.
    histograms: np.ndarray
    edges: np.ndarray


@dataclass(frozen=True)
class Contrasts:
    """Lineages × conditions: each condition minus the first. NaN where there are too few samples."""

    differences: np.ndarray
    log_p: np.ndarray


def summarize_samples(times: np.ndarray, is_member: np.ndarray, samples: np.ndarray, n_samples: int) -> LineageSummary:
    """Summarize cells × lineages ``times`` and ``is_member``. Cells whose sample is -1 are excluded.

    A sample's shared cells are divided among the lineages as its committed cells are. Otherwise a change of fate would
    appear as a change of progression, and the reverse.
    """
    is_member = is_member & (samples >= 0)[:, None]
    used = is_member.any(axis=1)
    times, is_member, samples, n_lineages = times[used], is_member[used], samples[used], times.shape[1]
    fate = _estimate_fate_fractions(is_member, samples, n_samples)
    responsibilities = is_member * (fate.values.T[samples] + 1e-9)
    responsibilities /= responsibilities.sum(axis=1, keepdims=True)

    means, variances = np.zeros((2, n_lineages, n_samples)), np.full((2, n_lineages, n_samples), np.inf)
    histograms, edges = np.zeros((n_lineages, n_samples, N_BINS)), np.zeros((n_lineages, N_BINS + 1))
    for lineage in np.flatnonzero(is_member.any(axis=0)):
        rows = is_member[:, lineage]
        time, weight, sample = times[rows, lineage], responsibilities[rows, lineage], samples[rows]
        totals, squares = (np.bincount(sample, values, n_samples) for values in (weight, weight**2))
        has_cells = totals >= 1
        quantiles = compute_midrank_quantiles(time, time)
        for index, values in enumerate((quantiles, legvander(2 * quantiles - 1, 2)[:, 2])):
            means[index, lineage] = np.bincount(sample, weight * values, n_samples) / np.maximum(totals, 1)
            variances[index, lineage, has_cells] = (values.var() + 1e-12) * squares[has_cells] / totals[has_cells] ** 2
        edges[lineage] = np.histogram_bin_edges(time, N_BINS)
        bins = np.searchsorted(edges[lineage, 1:-1], time, "right")
        histograms[lineage] = np.bincount(sample * N_BINS + bins, weight, n_samples * N_BINS).reshape(n_samples, -1)
    return LineageSummary(fate, Estimates(means[0], variances[0]), Estimates(means[1], variances[1]), histograms, edges)


def compare_conditions(
    summary: LineageSummary, conditions: np.ndarray, subjects: np.ndarray, covariates: np.ndarray
) -> dict[str, Contrasts]:
    """The tests ``"progression"`` and, for several lineages, ``"fate"``. Arguments have one row for each sample."""
    progression, spread, fate = (
        _compare_estimates(estimates, conditions, subjects, covariates)
        for estimates in (summary.progression, summary.spread, summary.fate)
    )
    log_p, is_tested = progression.log_p.copy(), ~np.isnan(progression.log_p)
    log_p[is_tested] = combine_log_pvalues(np.dstack([log_p, spread.log_p])[is_tested], _COMPONENT_WEIGHTS)
    return {"progression": Contrasts(progression.differences, log_p)} | ({"fate": fate} if len(log_p) > 1 else {})


def _estimate_fate_fractions(is_member: np.ndarray, samples: np.ndarray, n_samples: int) -> Estimates:
    """Multinomial fractions by EM, for cells that are known to belong to one of several lineages."""
    is_committed, n_lineages = ~is_member.all(axis=1), is_member.shape[1]
    packed = np.ascontiguousarray(np.packbits(is_member[is_committed], axis=1))
    _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    patterns = is_member[is_committed][first].astype(np.float64)
    counts = np.zeros((n_samples, len(patterns)))
    np.add.at(counts, (samples[is_committed], pattern), 1)
    totals = counts.sum(axis=1, keepdims=True)
    fractions = np.full((n_samples, n_lineages), 1 / n_lineages)
    for _ in range(_N_EM_ITERATIONS):
        expected = fractions * (counts / np.maximum(fractions @ patterns.T, 1e-300) @ patterns)
        fractions = np.where(totals > 0, expected / np.maximum(totals, 1), fractions)
    pooled = (totals * fractions).sum(axis=0) / max(totals.sum(), 1)
    variances = np.where((totals > 0) & (pooled > 0), (pooled * (1 - pooled) + 1e-12) / np.maximum(totals, 1), np.inf)
    return Estimates(fractions.T, variances.T)


def _compare_estimates(
    estimates: Estimates, conditions: np.ndarray, subjects: np.ndarray, covariates: np.ndarray
) -> Contrasts:
    differences, log_p = np.full((2, len(estimates.values), conditions.max() + 1), np.nan)
    for lineage, (values, variances) in enumerate(zip(estimates.values, estimates.variances, strict=True)):
        included = np.isfinite(variances)
        included &= np.bincount(conditions, included)[conditions] > 1
        model = build_sample_model(conditions[included], subjects[included], covariates[included])
        if model is None or model.conditions[0] != 0:
            continue
        fit = fit_sample_model(model, values[None, included], variances[None, included])
        # Samples can have equal values by chance, since cells are counted; that is no evidence of zero variance.
        variance = fit.residual_variance[0] if fit.residual_variance[0] > 1e-20 else fit.sampling_variance[0]
        scores = fit.effects[0] / np.sqrt(variance * np.diag(fit.unscaled_covariance[0]))
        differences[lineage, model.conditions[1:]] = fit.effects[0]
        log_p[lineage, model.conditions[1:]] = np.log(np.maximum(2 * stdtr(model.residual_df, -np.abs(scores)), 1e-300))
    return Contrasts(differences, log_p)
