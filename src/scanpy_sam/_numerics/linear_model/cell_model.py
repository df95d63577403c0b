"""The default model of cells: the score test, on a scale on which sequencing depth does not shift the means."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import fdtrc

from ..._matrix import GeneMoments
from ..._parallel import map_slices
from .contrasts import Tests
from .counts import NormalizedValues, compute_thinned_rates, estimate_count_units
from .power_sums import compute_power_sums
from .score_test import Comparison, ScoreTest, compute_two_sided_pvalues
from .sums import Design

#: A shift of all t statistics by this much raises the error rate from 5% to 6%.
_MAX_MEDIAN_SHIFT = 0.3


@dataclass(frozen=True)
class CellModel:
    """Tests of the genes with indices ``genes``.

    ``test`` is on the harmonic scale where counts can be recovered. Otherwise it is on the log scale, and a contrast
    whose statistics are shifted as a whole, as by depth, uses ``linear_test``: linear means do not depend on depth.
    """

    test: ScoreTest
    linear_test: ScoreTest | None
    genes: np.ndarray
    moments: GeneMoments  # of the response, for all genes
    means: np.ndarray  # groups × tested genes: mean log2 expression
    is_centered: bool  # whether the logarithms have lost their origin, so that ratios of means are undefined

    def run_t_tests(self, contrasts: np.ndarray) -> Tests:
        """Test each row of ``contrasts``, of which only the signs count. Effects are log2 fold changes."""
        effects, scores, pvals = np.empty((3, len(contrasts), len(self.genes)))

        def compute_rows(rows: slice) -> None:
            for row in range(len(contrasts))[rows]:
                contrast = contrasts[row]
                comparison = ratios = self.test.compare_sides(contrast)
                if self.linear_test:
                    ratios = self.linear_test.compare_sides(contrast)
                log_means = self._compute_log_means(comparison, ratios, contrast)
                if self.linear_test and self._is_shifted(comparison.scores):
                    comparison = ratios
                effects[row], scores[row] = log_means[0] - log_means[1], comparison.scores
                pvals[row] = compute_two_sided_pvalues(comparison.scores, comparison.df)

        map_slices(compute_rows, len(contrasts), 2)
        return Tests(effects, scores, pvals)

    def run_f_test(self) -> Tests:
        """Test that all groups have the same mean. The effect is the log2 ratio of the highest to the lowest."""
        comparison = ratios = self.test.compare_all()
        n_groups = len(self.test.sizes)
        if self.linear_test:
            ratios = self.linear_test.compare_all()
        effects = np.ptp(self._compute_log_means(comparison, ratios, None), axis=0)
        contrasts = 2 * np.eye(n_groups) - 1
        if self.linear_test and any(self._is_shifted(self.test.compare_sides(row).scores) for row in contrasts):
            comparison = ratios
        pvals = fdtrc(n_groups - 1, comparison.df, comparison.scores)
        return Tests(effects[None], comparison.scores[None], pvals[None])

    def _is_shifted(self, scores: np.ndarray) -> bool:
        """Whether the median statistic of the more expressed half of the genes exceeds its bound plus its error."""
        levels = self.test.powers[0].sum(axis=0)
        selected = scores[levels >= np.median(levels)]
        return bool(abs(np.median(selected)) > max(_MAX_MEDIAN_SHIFT, 4 / np.sqrt(len(selected))))

    def _compute_log_means(self, logs: Comparison, ratios: Comparison, contrast: np.ndarray | None) -> np.ndarray:
        """log2 mean expression up to a constant. Half a count, spread over the smallest side, keeps it finite."""
        if self.is_centered:
            return logs.means
        test = self.linear_test or self.test
        sizes = test.sizes if contrast is None else [test.sizes[sign * contrast > 0].sum() for sign in (1, -1)]
        rates = np.maximum(ratios.means, 0) if self.linear_test else compute_thinned_rates(ratios.means)
        return np.log2(rates + 0.5 * np.average(test.count_units, weights=test.sizes) / min(sizes))


def is_centered(mean_logs: np.ndarray) -> bool:
    """Whether many genes' mean logarithms are negative: ``log1p`` is not, and a correction preserves the means."""
    return bool(np.mean(mean_logs < -1e-12) > 0.1)


def select_testable_genes(mask: np.ndarray) -> np.ndarray:
    """The indices in ``mask``; raise ``ValueError`` if there are none."""
    if not mask.any():
        raise ValueError("None of the genes is expressed in the labelled cells. Choose other genes, or another layer.")
    return np.flatnonzero(mask)


def fit_cell_model(
    values: NormalizedValues, codes: np.ndarray, covariates: np.ndarray | None = None, mask: np.ndarray | None = None
) -> CellModel:
    """Fit the expressed genes in ``mask``. ``codes`` uses every group from 0 up, and -1 excludes a cell."""
    design = Design.from_codes(codes, covariates)
    codes, sizes, linear_test = design.codes, design.sizes, None
    if values.count_units is None:
        values = replace(values, logs=replace(values.logs, factor=np.log2(values.log_base)), log_base=2.0)
        sums, units = compute_power_sums(values, codes, design.covariates, "log"), np.ones(len(sizes))
    else:
        probabilities = values.compute_thinning_probabilities(codes >= 0)
        sums = compute_power_sums(values, codes, design.covariates, "harmonic", probabilities)
        units = np.maximum(np.bincount(codes[codes >= 0], probabilities[codes >= 0]) / sizes, 1e-10)
    genes = select_testable_genes(sums.moments.detected.any(axis=0) & (True if mask is None else mask))
    if values.count_units is None:
        linear = compute_power_sums(values, codes, design.covariates, "linear")
        variances = linear.moments.squares / np.maximum(sizes - 1, 1)[:, None]
        linear_test = ScoreTest.from_sums(linear, design, genes, estimate_count_units(linear.moments.mean, variances))
    test = ScoreTest.from_sums(sums, design, genes, units)
    means = sums.mean_logs[:, genes]
    return CellModel(test, linear_test, genes, sums.moments, means, is_centered(sizes @ means))
