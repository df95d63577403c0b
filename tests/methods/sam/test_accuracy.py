import random
import warnings

import anndata as ad
import igraph
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import compute_purity, load_shared_data, simulate_cell_types
from scipy.linalg import subspace_angles
from sklearn.exceptions import ConvergenceWarning

import scanpy_sam as sam


def build_scanpy_graph(adata):
    other = adata.copy()
    sc.pp.normalize_total(other)
    sc.pp.log1p(other)
    sc.pp.highly_variable_genes(other, n_top_genes=2000)
    sc.pp.pca(other, n_comps=50)
    sc.pp.neighbors(other, n_neighbors=20, metric="cosine")
    return other


def compute_modularity(adata):
    random.seed(0)
    graph = igraph.Graph(adata.n_obs, np.transpose(adata.obsp["distances"].nonzero()).tolist()).simplify()
    return graph.community_leiden("modularity").modularity


@pytest.mark.parametrize("flavor", ["adaptive", "paper"])
@pytest.mark.parametrize("seed", range(3))
def test_planted_types_and_markers(flavor, seed):
    adata = simulate_cell_types(seed=seed, fold=3)
    sam.tl.sam(adata, flavor=flavor)
    weights, fit = adata.var["sam_weight"], adata.uns["sam"]
    assert compute_purity(adata, adata.obs["type"]).mean() > 0.95
    assert adata.var["marker"][adata.var["sam_rank"] < 60].mean() > 0.9
    assert weights.min() >= 0
    assert weights.max() == 1
    assert weights.iloc[np.argsort(adata.var["sam_rank"].to_numpy())].is_monotonic_decreasing
    assert fit["converged"]
    assert fit["structure"] > 2


@pytest.mark.parametrize(("n_cells", "depth_spread"), [(300, 0), (1200, 0), (800, 0.5)])
def test_noise_gives_a_warning_and_no_more_clusters_than_scanpy(n_cells, depth_spread):
    rng = np.random.default_rng(n_cells)
    rates = rng.gamma(0.5, 1, 4000) * rng.lognormal(0, depth_spread, (n_cells, 1))
    adata = ad.AnnData(sp.csr_matrix(rng.poisson(rates), dtype=np.float32))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        with pytest.warns(UserWarning, match="no structure above a permutation null"):
            sam.tl.sam(adata)
    assert not adata.uns["sam"]["above_null"]
    assert compute_modularity(adata) < compute_modularity(build_scanpy_graph(adata)) + 0.05


def test_types_that_differ_in_depth_are_still_structure():
    adata = simulate_cell_types(n_types=2)
    adata.X = np.random.default_rng(0).binomial(
        adata.X.toarray().astype(int), np.where(adata.obs[["type"]] == "0", 0.3, 1)
    )
    assert sam.tl.sam(adata, copy=True).uns["sam"]["structure"] > 2


@pytest.mark.parametrize(
    ("shape", "n_markers", "fold"), [((60, 120), 20, 5), ((300, 500), 30, 5), ((300, 500), 30, 2.5)]
)
def test_markers_that_are_the_best_expressed_genes_are_still_structure(shape, n_markers, fold):
    rates, types = np.ones(shape), np.arange(shape[0]) % 2
    rates[types == 0, :n_markers] *= fold
    adata = sam.tl.sam(ad.AnnData(np.random.default_rng(0).poisson(rates)), copy=True)
    assert adata.uns["sam"]["structure"] > 1.5
    assert compute_purity(adata, types).mean() > 0.95


def test_a_rare_population_survives_the_subsample():
    adata = simulate_cell_types(60_000, 300)
    counts, rng = adata.X.toarray(), np.random.default_rng(0)
    cells = rng.choice(60_000, 30, replace=False)
    markers = np.argsort(np.ravel(adata.X.mean(axis=0)))[20:50]
    counts[np.ix_(cells, markers)] = rng.poisson(4, (30, 30))
    adata.X = counts
    sam.tl.sam(adata)
    assert adata.uns["sam"]["n_working_cells"] < 13_000
    assert compute_purity(adata, np.isin(np.arange(60_000), cells))[cells].mean() > 0.9
    assert adata.var["sam_rank"].iloc[markers].median() < 100
    assert compute_purity(adata, adata.obs["type"]).mean() > 0.98


def test_every_start_reaches_the_same_weights(fitted):
    for init in ("random", "neighbors", "connectivities", fitted.obsp["distances"]):
        other = sam.tl.sam(fitted, init=init, copy=True)
        assert np.corrcoef(other.var["sam_weight"], fitted.var["sam_weight"])[0, 1] > 0.98
    assert other.uns["sam"]["changes"][0] < 0.1 < fitted.uns["sam"]["changes"][0]


def test_stopping_early_warns():
    with pytest.warns(ConvergenceWarning, match="1 iterations") as caught:
        fit = sam.tl.sam(simulate_cell_types(), max_iter=1, copy=True).uns["sam"]
    assert (fit["converged"], len(fit["changes"]), caught[0].filename) == (False, 1, __file__)


def simulate_batches(compositions, fold):
    """100 cells of each listed type in each batch. Batches scale every gene, and the last 30 genes far more."""
    rng = np.random.default_rng(0)
    rates = np.tile(rng.gamma(0.8, 1.5, 1200) + 0.02, (4, 1))
    for t in range(4):
        rates[:, t * 40 : (t + 1) * 40] = rng.uniform(0.5, 2, 40)
        rates[t, t * 40 : (t + 1) * 40] *= fold
    effects = rng.lognormal(0, 0.5, (len(compositions), 1200))
    effects[0, -30:] *= 8
    types = np.concatenate([np.repeat(types, 100) for types in compositions])
    batches = np.repeat(range(len(compositions)), [100 * len(types) for types in compositions])
    obs = pd.DataFrame({"type": types, "batch": batches}, index=np.arange(len(types)).astype(str))
    return ad.AnnData(rng.poisson(rates[types] * effects[batches]), obs=obs)


@pytest.mark.parametrize("fold", [2.5, 4])
@pytest.mark.parametrize("compositions", [[[0, 1, 2], [0, 1]], [[0, 1, 2], [0, 1, 3]], [[0, 1], [0, 2], [0, 1, 2]]])
def test_batches_mix_and_unshared_types_stay_apart(compositions, fold):
    adata = simulate_batches(compositions, fold)
    assert compute_purity(sam.tl.sam(adata, copy=True), adata.obs["batch"]).mean() > 0.95
    sam.tl.sam(adata, batch_key="batch")
    assert pd.Series(compute_purity(adata, adata.obs["type"])).groupby(adata.obs["type"].to_numpy()).mean().min() > 0.95
    assert compute_purity(adata, adata.obs["batch"])[adata.obs["type"] == 0].mean() < 0.62
    assert adata.var["sam_rank"].iloc[-30:].median() > 300


@pytest.mark.skipif(not hasattr(sc.pp, "harmony_integrate"), reason="Scanpy has Harmony from 1.13 on")
def test_harmony_plugs_in():
    adata = simulate_batches([[0, 1, 2], [0, 1, 2]], 4)
    adata.obs["donor"] = adata.obs["batch"].astype(str).astype("category")
    sam.tl.sam(adata, batch_key="donor")
    sc.pp.harmony_integrate(adata, "obs.donor", use="obsm.X_sam", out="obsm.X_harmony", rng=0)
    sc.pp.neighbors(adata, use="obsm.X_harmony", metric="cosine")
    assert compute_purity(adata, adata.obs["type"]).mean() > 0.95
    assert compute_purity(adata, adata.obs["batch"]).mean() < 0.6


def test_a_real_type_that_one_batch_lacks_stays_apart():
    adata = load_shared_data("pbmc_facs")
    adata.obs["batch"] = np.arange(adata.n_obs) % 2
    killers = adata.obs["label"].str.contains("NK")
    adata = adata[~(killers & (adata.obs["batch"] == 0))].copy()
    sam.tl.sam(adata, batch_key="batch")
    assert compute_purity(adata, adata.obs["label"])[killers[adata.obs_names]].mean() > 0.95


def test_cell_lines_across_protocols():
    adata = load_shared_data("cellbench_3cl")
    sam.tl.sam(adata, batch_key="batch")
    assert compute_purity(adata, adata.obs["label"]).mean() > 0.95
    assert compute_purity(adata, adata.obs["batch"]).mean() <= 0.6


@pytest.mark.parametrize("name", ["darmanis", "pbmc_facs"])
def test_real_labels_are_purer_than_with_scanpy(name):
    adata = load_shared_data(name)
    theirs = compute_purity(build_scanpy_graph(adata), adata.obs["label"]).mean()
    assert compute_purity(sam.tl.sam(adata, copy=True), adata.obs["label"]).mean() > theirs + 0.02


def test_schistosome_epsilon_populations_are_separate():
    """Tarashansky et al. (2019), figure 2: astf marks one of two large populations of otherwise similar cells."""
    adata = load_shared_data("schistosome_2_5_weeks")
    sam.tl.sam(adata)
    astf = np.log1p(adata[:, "Smp_142120"].to_df().to_numpy()[:, 0])
    assert np.corrcoef(astf, (adata.obsp["distances"] > 0) @ astf)[0, 1] > 0.8


def test_a_sampled_pca_agrees_with_that_of_all_cells(monkeypatch):
    adata = simulate_cell_types(12_000, 300, fold=3)
    expected = sam.tl.sam(adata, copy=True)
    monkeypatch.setattr("scanpy_sam._methods.sam.solver.embedding.MAX_PCA_ENTRIES", 500_000)
    sam.tl.sam(adata)
    assert not np.array_equal(adata.obsm["X_sam"], expected.obsm["X_sam"])
    leading = [fit.obsm["X_sam"][:, :2] for fit in (adata, expected)]
    assert subspace_angles(*leading).max() < 0.05
    np.testing.assert_allclose(adata.uns["sam"]["embedding_std"], adata.obsm["X_sam"].std(axis=0), rtol=1e-3)
