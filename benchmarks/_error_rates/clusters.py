"""RSEC's test of a split, after SAM and clustering on the same cells."""

import numpy as np

import scanpy_sam as sam

from . import build_adata, sample_counts, summarize_tests

N_CELLS, N_GENES, N_REPEATS = 300, 500, 40


def run_root_test(rng, n_programs, n_in_type):
    """The p-values of the root, which decide whether the data are split at all."""
    loadings = rng.normal(0, 0.5, (n_programs, N_GENES)) * (rng.random((n_programs, N_GENES)) < 0.1)
    means = np.exp(rng.normal(0.5, 1, N_GENES) + rng.normal(size=(N_CELLS, n_programs)) @ loadings)
    means[:n_in_type, :20] *= 3
    adata = build_adata(sample_counts(means * rng.lognormal(0, 0.3, (N_CELLS, 1)), rng))
    sam.tl.sam(adata)
    sam.tl.rsec(adata)
    nodes = adata.uns["rsec"]["merge"]["nodes"]
    return (*nodes.loc[0, ["pvals", "pvals_adj"]], n_in_type > 0) if len(nodes) else (1.0, 1.0, n_in_type > 0)


def run_scenarios():
    rng = np.random.default_rng(0)
    for scenario, n_programs, n_in_type, n_repeats in [
        ("One population of 300 cells with 1 continuous programme", 1, 0, N_REPEATS),
        ("One population of 300 cells with 3 continuous programmes", 3, 0, N_REPEATS),
        ("15 of 300 cells have 20 genes at threefold", 1, 15, N_REPEATS // 2),
    ]:
        repeats = [run_root_test(rng, n_programs, n_in_type) for _ in range(n_repeats)]
        yield summarize_tests("`tl.rsec`", scenario, repeats)
