"""Genes along lineages, and the abundance of cells on them."""

import numpy as np
import scanpy as sc

import scanpy_sam as sam

from . import build_adata, plant_effects, read_dataset, sample_counts, summarize_tests

N_GENES = 500
IS_PLANTED = np.arange(N_GENES) % 10 == 0
BETWEEN_LINEAGES = ("end", "pattern", "early")


def run_gene_tests(adata, tests, is_planted, **options):
    sam.tl.fit_gam(adata, **options)
    for test in tests:
        sam.tl.lineage_genes(adata, test)
        table = sam.get.lineage_genes(adata).set_index("names").loc[adata.var_names]
        yield table["pvals"].where(table["status"] == "fitted"), table["pvals_adj"], is_planted


def summarize_gene_tests(tests, scenario, repeats):
    for test, results in zip(tests, zip(*repeats, strict=True), strict=True):
        yield summarize_tests(f"tl.lineage_genes, {test}", scenario, results)


def simulate_lineages(rng, depth, *, step=4, skew=3, gradient=0, lengths=(1, 1)):
    """Half of the genes have a step that both lineages share. Planted genes change 2.7-fold on the first only."""
    time, lineage = rng.beta(1, skew, (600, 1)), rng.integers(2, size=(600, 1))
    steps = rng.choice([-step, 0, 0, step], N_GENES) / (1 + np.exp(-15 * (time - rng.uniform(0.2, 0.8, N_GENES))))
    planted = IS_PLANTED * rng.choice([-1, 1], N_GENES) * np.minimum(2 * time, 1) * (lineage == 0)
    size = depth * rng.lognormal(0, 0.3, time.shape) * np.exp(-gradient * time * (1 + lineage))
    counts = sample_counts(np.exp(steps + planted) * size * rng.lognormal(0, 1, N_GENES), rng, 10)
    return build_adata(counts, time=(time * np.array(lengths)[lineage])[:, 0], lineage=lineage[:, 0])


def log_normalize(adata):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata


def run_lineage_scenarios(rng):
    options = {"pseudotime": "time", "lineage_key": "lineage"}
    for scenario, tests, simulate in [
        ("steep shared trends, sparse tips, shallow", BETWEEN_LINEAGES, lambda: simulate_lineages(rng, 0.3)),
        ("steep shared trends, sparse tips, deep", BETWEEN_LINEAGES, lambda: simulate_lineages(rng, 100)),
        ("the same, unequal lengths", BETWEEN_LINEAGES[:2], lambda: simulate_lineages(rng, 100, lengths=(1, 0.6))),
        (
            "logarithms, depth gradient",
            ("association", "start_end", *BETWEEN_LINEAGES),
            lambda: log_normalize(simulate_lineages(rng, 2, step=0, skew=1, gradient=1)),
        ),
    ]:
        repeats = [list(run_gene_tests(simulate(), tests, IS_PLANTED, **options)) for _ in range(3)]
        yield from summarize_gene_tests(tests, scenario, repeats)

    tests, repeats = ("association", *BETWEEN_LINEAGES), []
    for n_lineages in (2, 3):
        adata = sam.datasets.branching(1000, 800, n_lineages=n_lineages, rng=rng)
        sam.tl.sam(adata)
        sam.tl.slingshot(adata, root_cell=adata.obs["true_time"].idxmin())
        results = list(run_gene_tests(adata, tests, adata.var["true_differs"]))
        repeats.append([(*results[0][:2], adata.var["true_changing"]), *results[1:]])
    yield from summarize_gene_tests(tests, "pseudotime from tl.sam and tl.slingshot", repeats)


def simulate_samples(rng, n_samples=8, subject_sd=0.0, shift=0):
    """Samples differ in size, level and slope. With `subject_sd`, each donor has both conditions."""
    sample = np.repeat(np.arange(n_samples), rng.integers(50, 250, n_samples))
    is_treated = sample[:, None] % 2
    time = rng.beta(1 + shift * is_treated, 1 + shift * (1 - is_treated))
    level, slope = (rng.normal(0, 0.2, (2, n_samples, N_GENES)) * rng.lognormal(0, 0.4, N_GENES))[:, sample]
    log_means = rng.normal(0.5, 1, N_GENES) + level + time * slope + np.sin(3 * time) * rng.normal(0, 0.5, N_GENES)
    log_means += rng.normal(0, subject_sd, (n_samples, N_GENES))[sample // 2]
    log_means += IS_PLANTED * rng.choice([-2, 2], N_GENES) * time * is_treated
    donor = sample // 2 if subject_sd else sample
    return build_adata(sample_counts(np.exp(log_means), rng), time=time[:, 0], condition=sample % 2, donor=donor)


def simulate_fork(rng, progression, fate, n_samples=8):
    """Cells before pseudotime 0.4 are on both lineages."""
    sample = np.repeat(np.arange(n_samples), rng.integers(100, 500, n_samples))
    effects = rng.normal(0, 0.2, (2, n_samples))[:, sample] + np.outer([progression, fate], sample % 2)
    time, is_second = rng.beta(np.exp(effects[0]), 1), rng.logistic(size=len(sample)) < effects[1]
    adata = build_adata(np.ones((len(sample), 1)), time=time, condition=sample % 2, donor=sample)
    adata.obsm["weights"] = np.column_stack([~is_second, is_second]) | (time[:, None] < 0.4)
    return adata


def run_abundance_scenarios(rng, design):
    for scenario, effects in [("progression", (0.8, 0)), ("fate", (0, 1))]:
        tables = []
        for _ in range(300):
            sam.tl.lineage_abundance(adata := simulate_fork(rng, *effects), weights="weights", **design)
            tables.append(sam.get.lineage_abundance(adata).set_index("test"))
        for test in ("progression", "fate"):
            repeats = [(table.loc[test, "pvals"], table.loc[test, "pvals_adj"], test == scenario) for table in tables]
            yield summarize_tests(f"tl.lineage_abundance, {test}", f"4 + 4 samples, only {scenario} changes", repeats)


def run_scenarios():
    rng, design = (
        np.random.default_rng(2027),
        {"pseudotime": "time", "condition_key": "condition", "sample_key": "donor"},
    )
    yield from run_lineage_scenarios(rng)
    for scenario, options in [
        ("4 + 4 samples", {}),
        ("2 + 2 samples", {"n_samples": 4}),
        ("4 paired donors", {"subject_sd": 0.7}),
        ("4 + 4 samples that differ in progression", {"shift": 1}),
    ]:
        repeats = [
            list(run_gene_tests(simulate_samples(rng, **options), ["condition"], IS_PLANTED, **design))
            for _ in range(3)
        ]
        yield from summarize_gene_tests(["condition"], scenario, repeats)
    yield from run_abundance_scenarios(rng, design)

    adata, repeats = read_dataset("kang_pbmc"), []
    obs = adata.obs[is_included := (adata.obs["label"].str.startswith("CD4") & (adata.obs["condition"] == "ctrl"))]
    counts = adata.X[is_included.to_numpy()]
    counts = counts[:, np.ravel((counts > 0).mean(axis=0)) > 0.1]
    for _ in range(4):
        condition = obs["donor"].isin(rng.permutation(obs["donor"].unique().tolist())[:4]).to_numpy()
        thinned, is_planted = plant_effects(counts, condition, 40, 2, rng)
        split = build_adata(thinned, time=rng.random(len(obs)), condition=condition, donor=obs["donor"].to_numpy())
        repeats.append(list(run_gene_tests(split, ["condition"], is_planted, **design)))
    yield from summarize_gene_tests(["condition"], "Kang CD4 T cells, random splits of 8 control donors", repeats)
