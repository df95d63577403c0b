"""Preranked gene set enrichment (Subramanian et al. 2005). A set is ascending indices into descending weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...._parallel import map_parallel

# A stratum must hold many genes beside those of a set.
_MAX_STRATA, _MIN_STRATUM_SIZE = 20, 200
#: The standard deviation of the normalised scores of matched random sets, which is about that in plain GSEA.
_NULL_SCORE_STD = 0.2


@dataclass(frozen=True)
class Enrichment:
    """One value for each set."""

    scores: np.ndarray
    normalized: np.ndarray
    pvals: np.ndarray
    fdr: np.ndarray


def compute_running_score(weights: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The running sum at every gene."""
    steps = np.full(len(weights), -1 / (len(weights) - len(ranks)))
    steps[ranks] = weights[ranks] / weights[ranks].sum()
    return np.cumsum(steps)


def _compute_running_sum_at_hits(weights: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The running sum at the set's genes, for each set along the last axis."""
    size, sums = ranks.shape[-1], weights.take(ranks)
    np.cumsum(sums, axis=-1, out=sums)
    sums /= sums[..., -1:].copy()
    sums -= np.subtract(ranks, np.arange(size), dtype=sums.dtype) / (len(weights) - size)
    return sums


def get_leading_edge(weights: np.ndarray, ranks: np.ndarray, *, is_top: bool) -> np.ndarray:
    """The ``ranks`` from the top of the ranking to the peak of the running sum, or from the bottom to its trough."""
    if not is_top:
        last = len(weights) - 1
        return last - get_leading_edge(weights[::-1], last - ranks[::-1], is_top=True)
    return ranks[: _compute_running_sum_at_hits(weights, ranks).argmax() + 1]


def compute_score(weights: np.ndarray, ranks: np.ndarray) -> float:
    """The running sum's largest deviation from zero."""
    hit_sums = _compute_running_sum_at_hits(weights, ranks)
    return max((hit_sums - weights[ranks] / weights[ranks].sum()).min(), hit_sums.max(), key=abs)


def assign_expression_strata(means: np.ndarray) -> np.ndarray:
    """Codes of groups of genes with similar means."""
    # Where means differ little, they do so because markers are switched on, and matching would hide just those.
    low, high = np.quantile(means, (0.05, 0.95))
    by_range = np.floor(np.log(high / low)) ** 2 if low > 0 else _MAX_STRATA
    count = int(np.clip(min(len(means) // _MIN_STRATUM_SIZE, by_range), 1, _MAX_STRATA))
    tails = list(np.arange(count - 1, 0, -1) / count)
    # The last group spans the widest range, and housekeeping genes crowd its top, so it is halved while it can be.
    while tails and tails[-1] * len(means) >= 2 * _MIN_STRATUM_SIZE:
        tails.append(tails[-1] / 2)
    return np.searchsorted(np.quantile(means, 1 - np.array(tails)), means)


def compute_enrichment(
    weights: np.ndarray, sets: list[np.ndarray], strata: np.ndarray, n_permutations: int, rng: np.random.Generator
) -> Enrichment:
    """Test sets against random ones that take as many genes from each of the ``strata``."""
    counts = np.array([np.bincount(strata[ranks], minlength=strata.max() + 1) for ranks in sets])
    # All sets share the draws: each takes the first few genes of each stratum.
    max_counts = counts.max(axis=0)
    draws = np.hstack(
        [_sample_genes(np.flatnonzero(strata == code), n, n_permutations, rng) for code, n in enumerate(max_counts)]
    )
    draw_index, weights32 = np.concatenate([np.arange(n) for n in max_counts]), weights.astype(np.float32)

    def compute_null_scores(stratum_counts: np.ndarray) -> np.ndarray:
        ranks = draws.compress(draw_index < np.repeat(stratum_counts, max_counts), axis=1)
        ranks.sort(axis=1)
        return _compute_running_sum_at_hits(weights32, ranks).max(axis=1)

    null = np.array(map_parallel(compute_null_scores, counts, label="Gene sets"))
    scores = np.array([compute_score(weights, ranks) for ranks in sets])
    enriched = scores > 0
    # A random set may be the set itself, and must then tie with it.
    pvals = (1 + (null >= scores[:, None] - 1e-5).sum(axis=1)) / (n_permutations + 1)
    null_means = np.maximum(null.mean(axis=1), 1e-12)
    # Matched sets of highly weighted genes all score nearly 1, which leaves a ratio to their mean no room to rise.
    unit = np.maximum(null.std(axis=1), 1e-3) / _NULL_SCORE_STD if strata.any() else null_means
    normalized = np.maximum(1 + (scores - null_means) / unit, 0) * enriched
    fdr = _estimate_false_discovery_rates(normalized, 1 + (null - null_means[:, None]) / unit[:, None])
    return Enrichment(scores, normalized, np.where(enriched, pvals, 1), np.where(enriched, fdr, 1))


def _sample_genes(genes: np.ndarray, size: int, n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """Samples of the genes without replacement, one in each row."""
    rows, pool = np.arange(n_samples), np.tile(genes.astype(np.int32), (n_samples, 1))
    for i in range(size):  # the first steps of a shuffle
        other = rng.integers(i, len(genes), n_samples)
        pool[:, i], pool[rows, other] = pool[rows, other], pool[:, i].copy()
    return pool[:, :size].copy()


def _estimate_false_discovery_rates(observed: np.ndarray, null: np.ndarray) -> np.ndarray:
    """For each set, the fraction of null scores at least as high, over that fraction of observed scores."""

    def compute_tail_fraction(values: np.ndarray) -> np.ndarray:
        return 1 - np.searchsorted(np.sort(values, axis=None), observed) / values.size

    return np.minimum(compute_tail_fraction(null) / compute_tail_fraction(observed), 1)
