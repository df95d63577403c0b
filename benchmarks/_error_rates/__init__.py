"""Scenarios with a known answer, one module for each method. Each module's `run_scenarios()` yields `Result` rows."""

from dataclasses import dataclass
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp

DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"
ALPHA = 0.05


@dataclass(frozen=True)
class Result:
    test: str
    scenario: str
    #: The number of true null hypotheses, over all repeats.
    n_null: int
    #: The fraction of those with a p-value below ALPHA.
    false_positive_rate: float
    #: The mean number of those, in one repeat, with an adjusted p-value below ALPHA.
    false_discoveries: float
    #: The fraction of planted effects with an adjusted p-value below ALPHA; NaN if there are none.
    power: float


def summarize_tests(test, scenario, repeats):
    """Each of `repeats` is (pvals, pvals_adj, is_planted). A NaN p-value is a hypothesis that was not tested."""
    repeats = [np.broadcast_arrays(*map(np.atleast_1d, repeat)) for repeat in repeats]
    pvals, adjusted, is_planted = (np.concatenate(column) for column in zip(*repeats, strict=True))
    is_planted = is_planted.astype(bool)
    is_null = ~is_planted & ~np.isnan(pvals)
    return Result(
        test=test,
        scenario=scenario,
        n_null=int(is_null.sum()),
        false_positive_rate=np.mean(pvals[is_null] < ALPHA) if is_null.any() else np.nan,
        false_discoveries=np.sum(adjusted[is_null] < ALPHA) / len(repeats),
        power=np.mean(adjusted[is_planted] < ALPHA) if is_planted.any() else np.nan,
    )


def read_dataset(name):
    """Real data. A module stops where its data are missing, so it yields its simulations first."""
    path = DATA_DIRECTORY / f"{name}.h5ad"
    if not path.is_file():
        raise FileNotFoundError(path)
    return ad.read_h5ad(path)


def build_adata(counts, **obs):
    """Genes are named by their index."""
    obs = pd.DataFrame(obs, index=np.arange(counts.shape[0]).astype(str))
    return ad.AnnData(sp.csr_matrix(counts, dtype=np.float32), obs=obs)


def sample_counts(means, rng, theta=5):
    """Negative binomial counts."""
    return rng.poisson(rng.gamma(theta, means / theta))


def plant_effects(counts, is_first, n_planted, fold_change, rng):
    """Thin `n_planted` random genes binomially, alternately in the rows `is_first` and in the others.

    Genes with over 0.1% of all counts are not chosen, so that library sizes stay as they were.
    """
    counts, totals = sp.coo_matrix(counts), np.ravel(counts.sum(axis=0))
    is_candidate = (totals > np.quantile(totals[totals > 0], 0.5)) & (
        totals < max(1e-3, 3 / len(totals)) * totals.sum()
    )
    planted = rng.choice(np.flatnonzero(is_candidate), n_planted, replace=False)
    sides = np.full(len(totals), -1)
    sides[planted] = np.arange(n_planted) % 2
    is_thinned = sides[counts.col] == is_first[counts.row]
    counts.data = counts.data.copy()
    counts.data[is_thinned] = rng.binomial(counts.data[is_thinned].astype(int), 1 / fold_change)
    return counts.tocsr(), sides >= 0
