"""tl.gsea on the rankings of tests, with gene sets whose genes are correlated."""

import numpy as np

import scanpy_sam as sam

from . import DATA_DIRECTORY, build_adata, read_dataset, sample_counts, summarize_tests

N_SETS, SET_SIZE, N_PLANTED = 50, 30, 5
SETS = {f"set{index}": (index * SET_SIZE + np.arange(SET_SIZE)).astype(str) for index in range(N_SETS)}
DESIGN = {"condition_key": "condition", "sample_key": "donor", "reference": False}


def run_gsea(adata, gene_sets, ranking, group=None):
    sam.tl.gsea(adata, gene_sets, ranking=ranking, group=group)
    table = adata.uns["gsea"]["results"]
    return table["pvals"], table["pvals_adj"], table["names"].isin(list(SETS)[:N_PLANTED])


def simulate_programs(rng, ranking):
    """Each set has a factor that varies between the replicates. The first sets also follow the tested variable."""
    time, donors = rng.random(480), np.arange(480) % 12
    is_treated = donors % 2 == 1
    is_pooled = ranking == "differential_expression"
    factors = rng.normal(0, 0.1, (12, N_SETS))[donors] if is_pooled else rng.normal(0, 0.3, (480, N_SETS))
    factors[:, :N_PLANTED] += np.outer(
        2 * time if ranking == "lineage_genes" else is_treated, [0.3, -0.3, 0.3, -0.3, 0.3]
    )
    means = rng.lognormal(0, 1, N_SETS * SET_SIZE) * np.exp(np.repeat(factors, SET_SIZE, axis=1))
    adata = build_adata(sample_counts(means, rng), condition=is_treated, donor=donors, time=time)
    if ranking == "markers":
        sam.tl.markers(adata, "condition", reference=False)
    elif is_pooled:
        sam.tl.differential_expression(adata, None, **DESIGN)
    else:
        sam.tl.fit_gam(adata, "time")
        sam.tl.lineage_genes(adata)
    return run_gsea(adata, SETS, ranking)


def run_scenarios():
    rng = np.random.default_rng(0)
    for ranking, n_repeats in (("markers", 15), ("differential_expression", 15), ("lineage_genes", 6)):
        repeats = [simulate_programs(rng, ranking) for _ in range(n_repeats)]
        yield summarize_tests(f"`tl.gsea` of `{ranking}`", "correlated sets", repeats)

    adata, hallmarks = read_dataset("kang_pbmc"), DATA_DIRECTORY / "genesets" / "h.all.v7.5.1.symbols.gmt"
    adata = adata[((adata.obs["condition"] == "ctrl") & (adata.obs["label"] == "CD14 Mono")).to_numpy()].copy()
    cell_repeats, donor_repeats = [], []
    for _ in range(15):
        adata.obs["condition"] = rng.random(adata.n_obs) < 0.3
        sam.tl.markers(adata, "condition", reference=False)
        cell_repeats.append(run_gsea(adata, hallmarks, "markers"))
        adata.obs["condition"] = adata.obs["donor"].isin(rng.permutation(np.unique(adata.obs["donor"]))[:4])
        sam.tl.differential_expression(adata, None, **DESIGN)
        donor_repeats.append(run_gsea(adata, hallmarks, "differential_expression"))
    scenario = "hallmark sets, `kang_pbmc` control monocytes"
    yield summarize_tests("`tl.gsea` of `markers`", f"{scenario}, a random 30%", cell_repeats)
    yield summarize_tests("`tl.gsea` of `differential_expression`", f"{scenario}, donors split 4 + 4", donor_repeats)
