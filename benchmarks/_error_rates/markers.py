"""tl.markers, on cells and on pseudobulk, for each kind of input."""

import numpy as np
import scanpy as sc
import scipy.sparse as sp

import scanpy_sam as sam

from . import build_adata, plant_effects, read_dataset, sample_counts, summarize_tests


def keep_counts(adata, rng):
    return {}


def log_normalize(adata, rng):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return {}


def make_fractional(adata, rng):
    """As after the removal of ambient RNA."""
    adata.X.data *= rng.uniform(0.75, 1, adata.X.nnz).astype(np.float32)
    return {"units": "counts"}


def correct_batches(adata, rng):
    log_normalize(adata, rng)
    adata.obs["batch"] = rng.choice(list("xy"), adata.n_obs)
    sam.pp.adjust(adata, batch_key="batch", key_added="corrected")
    return {"layer": "corrected"}


INPUTS = {
    "counts": keep_counts,
    "logarithms": log_normalize,
    "fractional counts": make_fractional,
    "corrected layer": correct_batches,
}


def run_markers(adata, is_planted, group=None, **options):
    """Genes that were not tested, which have score 0 and fold change 0, get a NaN p-value."""
    sam.tl.markers(adata, "group", **options)
    table = sam.get.markers(adata, group)
    pvals = table["pvals"].mask((table["scores"] == 0) & (table["logfoldchanges"] == 0))
    return pvals, table["pvals_adj"], np.broadcast_to(is_planted, adata.n_vars)[table["names"].astype(int)]


def simulate_depths(rng, relative_depth, n_shallow, n_cells=800, n_genes=2000):
    """Ten samples, of which those in group "a" are shallow. 200 genes differ 1.5-fold."""
    is_shallow = np.arange(n_cells) < n_shallow
    depths = np.where(is_shallow, relative_depth, 1) * rng.lognormal(0, 0.3, n_cells)
    counts = sample_counts(np.outer(depths, rng.lognormal(-0.5, 1.5, n_genes)), rng)
    counts, is_planted = plant_effects(counts, is_shallow, 200, 1.5, rng)
    samples = np.arange(n_cells) % 5 + 5 * is_shallow
    return build_adata(counts, group=np.where(is_shallow, "a", "b"), sample=samples), is_planted


def run_depth_scenario(rng, convert, relative_depth, n_shallow, **options):
    for _ in range(2):
        adata, is_planted = simulate_depths(rng, relative_depth, n_shallow)
        yield run_markers(adata, is_planted, reference="b", **convert(adata, rng), **options)


def run_pair_scenario(rng, **options):
    """Groups "a" and "b" express 500 genes equally, which a large third group lacks."""
    groups = np.repeat(list("abc"), [100, 200, 900])
    means = np.tile(rng.lognormal(-0.5, 1.2, 1500), (1200, 1))
    means[groups == "c", :500] *= 0.01
    adata = build_adata(sample_counts(means, rng), group=groups, sample=np.arange(1200) % 6)
    yield run_markers(adata, False, contrast="pairs", groups=["a", "b"], **options)


def run_paired_scenario(rng, n_donors):
    donors, is_treated = np.repeat(np.arange(n_donors), 20), np.arange(20 * n_donors) % 2 == 0
    means = rng.lognormal(0, 1, 1500) * rng.lognormal(0, 0.6, (n_donors, 1500))[donors]
    counts, is_planted = plant_effects(sample_counts(means, rng), is_treated, 150, 1.3, rng)
    adata = build_adata(counts, group=np.where(is_treated, "a", "b"), sample=donors)
    yield run_markers(adata, is_planted, reference="b", sample_key="sample")


def run_split_scenario(rng, counts, fraction, relative_depth=1.0, convert=keep_counts):
    """A random `fraction` of the cells is group "a". 300 genes differ twofold."""
    for _ in range(3):
        is_first = rng.random(counts.shape[0]) < fraction
        thinned, is_planted = plant_effects(counts, is_first, 300, 2, rng)
        probabilities = np.repeat(np.where(is_first, relative_depth, 1), np.diff(thinned.indptr))
        thinned.data = rng.binomial(thinned.data.astype(int), probabilities)
        thinned.eliminate_zeros()
        adata = build_adata(thinned, group=np.where(is_first, "a", "b"))
        yield run_markers(adata, is_planted, reference="b", **convert(adata, rng))


def run_scenarios():
    rng, cells, pseudobulk = np.random.default_rng(0), "`tl.markers`", "`tl.markers(sample_key=)`"
    yield summarize_tests(cells, "equal depth; counts", run_depth_scenario(rng, keep_counts, 1, 400))
    yield summarize_tests(cells, "equal depth, 30 of 800 cells", run_depth_scenario(rng, keep_counts, 1, 30))
    for name, convert in INPUTS.items():
        yield summarize_tests(cells, f"a fifth of the depth; {name}", run_depth_scenario(rng, convert, 0.2, 400))
    for name in ("counts", "fractional counts"):
        scenario = f"a fifth of the depth in 100 of 800 cells; {name}"
        yield summarize_tests(cells, scenario, run_depth_scenario(rng, INPUTS[name], 0.2, 100))
    yield summarize_tests(cells, "a pair with genes that the rest lack", run_pair_scenario(rng))
    for name, convert in INPUTS.items():
        repeats = run_depth_scenario(rng, convert, 0.2, 400, sample_key="sample")
        yield summarize_tests(pseudobulk, f"a fifth of the depth; {name}", repeats)
    repeats = run_depth_scenario(rng, keep_counts, 0.3, 50, sample_key="sample")
    yield summarize_tests(pseudobulk, "libraries 50 times as small", repeats)
    yield summarize_tests(
        pseudobulk, "a pair with genes that the rest lack", run_pair_scenario(rng, sample_key="sample")
    )
    yield summarize_tests(pseudobulk, "100 paired donors", run_paired_scenario(rng, 100))
    for name in ("pbmc_facs", "baron_mouse", "pollen"):
        adata = read_dataset(name)
        counts = sp.csr_matrix(adata.X)
        shuffled = build_adata(counts, group=rng.permutation(adata.obs["label"].to_numpy()))
        yield summarize_tests(cells, f"`{name}`, shuffled labels", [run_markers(shuffled, False)])
        yield summarize_tests(cells, f"`{name}`, shuffled labels, F", [run_markers(shuffled, False, contrast="F")])
        yield summarize_tests(cells, f"`{name}`, a random 30%", run_split_scenario(rng, counts, 0.3))
        repeats = run_split_scenario(rng, counts, 0.3, 0.2)
        yield summarize_tests(cells, f"`{name}`, a random 30% at a fifth of the depth", repeats)
