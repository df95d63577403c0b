"""tl.differential_expression and tl.differential_abundance."""

import numpy as np
import pandas as pd
from anndata import AnnData

import scanpy_sam as sam

from . import build_adata, plant_effects, read_dataset, sample_counts, summarize_tests

DESIGN = {"condition_key": "condition", "sample_key": "donor", "reference": False}
EXPRESSION, ABUNDANCE = "`tl.differential_expression`", "`tl.differential_abundance`"


def run_expression(counts, rng, fold_change, **obs):
    counts, is_planted = plant_effects(counts, np.asarray(obs["condition"]), 100, fold_change, rng)
    adata = build_adata(counts, **obs)
    sam.tl.differential_expression(adata, "type" if "type" in obs else None, **DESIGN)
    table = sam.get.differential_expression(adata)
    return table["pvals"], table["pvals_adj"], is_planted[table["names"].astype(int)]


def simulate_expression(rng, n_samples, *, paired):
    samples = np.repeat(np.arange(n_samples), rng.integers(15, 100, n_samples))
    donors = samples // 2 if paired else samples
    means = rng.lognormal(-0.5, 1.3, 1500) * rng.lognormal(0, rng.uniform(0.05, 0.3, 1500), (n_samples, 1500))[samples]
    means *= rng.lognormal(0, 0.5 * paired, (n_samples, 1500))[donors]
    return run_expression(sample_counts(means, rng), rng, 2, condition=samples % 2 == 1, donor=donors)


def run_abundance(obs, planted):
    adata = AnnData(obs=obs.set_axis(np.arange(len(obs)).astype(str)))
    sam.tl.differential_abundance(adata, "type", **DESIGN)
    table = sam.get.differential_abundance(adata)
    return table["pvals"], table["pvals_adj"], table["group"].isin(planted)


def simulate_abundance(rng, n_samples, n_types, fold_change, *, paired=False):
    """Types differ 30-fold in abundance and 3-fold in variability. The most abundant one expands."""
    abundance = np.geomspace(30, 1, n_types) * rng.lognormal(0, rng.uniform(0.15, 0.45, n_types), (n_samples, n_types))
    donors = np.arange(n_samples) // 2 if paired else np.arange(n_samples)
    abundance *= rng.lognormal(0, 0.6 * paired, (n_samples, n_types))[donors]
    abundance[1::2, 0] *= fold_change
    counts = rng.multinomial(rng.integers(300, 1200, n_samples), abundance / abundance.sum(axis=1, keepdims=True))
    samples, types = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), n_types)
    obs = pd.DataFrame({"type": types, "condition": samples % 2 == 1, "donor": donors[samples]})
    return run_abundance(obs, ["0"] if fold_change > 1 else [])


def split_donors(donors, rng):
    return np.isin(donors, rng.permutation(np.unique(donors))[:4])


def run_scenarios():
    rng = np.random.default_rng(0)
    for name, n_samples, paired in (("3 + 3 samples", 6, False), ("6 + 6 samples", 12, False), ("6 pairs", 12, True)):
        yield summarize_tests(EXPRESSION, name, [simulate_expression(rng, n_samples, paired=paired) for _ in range(3)])
    for name, n_samples, n_types, fold_change, paired in (
        ("3 + 3 samples, 15 types", 6, 15, 1, False),
        ("6 + 6 samples, 4 types", 12, 4, 1, False),
        ("6 + 6 samples, 10 types", 12, 10, 1, False),
        ("6 + 6 samples, 10 types, the largest tripled", 12, 10, 3, False),
        ("6 pairs, 10 types, the largest tripled", 12, 10, 3, True),
    ):
        repeats = [
            simulate_abundance(rng, n_samples, n_types, fold_change, paired=paired) for _ in range(800 // n_types)
        ]
        yield summarize_tests(ABUNDANCE, name, repeats)

    adata = read_dataset("kang_pbmc")
    adata = adata[(adata.obs["condition"] == "ctrl").to_numpy()]
    counts, obs = adata.X, {"type": adata.obs["label"].to_numpy(str), "donor": adata.obs["donor"].to_numpy(str)}
    scenario = "`kang_pbmc`, control donors split 4 + 4"
    repeats = [run_expression(counts, rng, 3, condition=split_donors(obs["donor"], rng), **obs) for _ in range(8)]
    yield summarize_tests(EXPRESSION, scenario, repeats)
    repeats = [run_expression(counts, rng, 2, condition=rng.random(adata.n_obs) < 0.5, **obs) for _ in range(2)]
    yield summarize_tests(EXPRESSION, "`kang_pbmc`, each control donor's cells split, paired", repeats)
    splits = (pd.DataFrame(obs | {"condition": split_donors(obs["donor"], rng)}) for _ in range(60))
    yield summarize_tests(ABUNDANCE, scenario, [run_abundance(split, []) for split in splits])
