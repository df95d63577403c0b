import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, load_shared_data, simulate_cell_types
from sklearn.neighbors import NearestNeighbors

import scanpy_sam as sam
from scanpy_sam._methods.integration.solver import integrate, integrate_batches
from scanpy_sam._methods.integration.solver.moments import match_local_moments
from scanpy_sam._parallel import limit_threads

N_DIMENSIONS = 20


def simulate_embedding(compositions, batch_sd=0.7, seed=0):
    """Return points, types and batches. ``compositions[b][t]`` cells of type t get a batch and a batch × type shift."""
    rng, counts = np.random.default_rng(seed), np.array(compositions)
    batches, types = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    shifts = batch_sd * (
        rng.normal(size=(len(counts), 1, N_DIMENSIONS)) + rng.normal(0, 0.5, (*counts.shape, N_DIMENSIONS))
    )
    points = 12 * np.eye(N_DIMENSIONS)[types] + shifts[batches, types] + rng.normal(size=(len(types), N_DIMENSIONS))
    return points.astype(np.float32), types, batches


def run_integration(points, batches, conditions=None, n_jobs=1):
    with limit_threads(n_jobs):
        return integrate_batches(points, batches, conditions, "euclidean", np.random.default_rng(0))


def compute_agreement(points, labels, metric="euclidean"):
    """Return the fraction of each cell's 10 neighbours that have its label."""
    indices, labels = NearestNeighbors(n_neighbors=10, metric=metric).fit(points).kneighbors()[1], np.asarray(labels)
    return (labels[indices] == labels[:, None]).mean(axis=1)


def compute_mixing(points, groups, metric="euclidean"):
    """Return the fraction of neighbours from other groups, over that under random mixing."""
    return (1 - compute_agreement(points, groups, metric).mean()) / (
        1 - (pd.Series(groups).value_counts(True) ** 2).sum()
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "compositions",
    [
        [[100, 100, 100, 0], [100, 100, 0, 100]],
        [[100, 300, 30, 15], [100, 30, 300, 0]],
        [[100, 100, 0, 0], [100, 0, 100, 0], [100, 100, 100, 20]],
        [[20, 20, 20, 10]] * 25,
    ],
)
def test_shared_types_mix_and_all_types_stay_separate(compositions, seed):
    points, types, batches = simulate_embedding(compositions, seed=seed)
    integrated = run_integration(points, batches)
    assert compute_mixing(points[types == 0], batches[types == 0]) < 0.65
    assert compute_mixing(integrated[types == 0], batches[types == 0]) > 0.85
    assert pd.Series(compute_agreement(integrated, types)).groupby(types).mean().min() > 0.95


@pytest.mark.parametrize("compositions", [[[200, 0], [0, 200]], [[100, 100, 0, 0], [0, 0, 100, 100]]])
def test_batches_without_a_shared_type_are_not_moved(compositions):
    points, _, batches = simulate_embedding(compositions)
    np.testing.assert_array_equal(run_integration(points, batches), points)


def test_a_later_batch_connects_two_disjoint_batches():
    points, types, batches = simulate_embedding([[150, 150, 0, 0], [0, 0, 140, 140], [60] * 4])
    integrated = run_integration(points, batches)
    assert min(compute_mixing(integrated[types == t], batches[types == t]) for t in range(4)) > 0.85


def test_random_batches_hardly_move_cells():
    points, _, batches = simulate_embedding([[100] * 3] * 3, batch_sd=0)
    assert np.linalg.norm(run_integration(points, batches) - points, axis=1).mean() < 0.1 * np.sqrt(N_DIMENSIONS)


def test_a_translation_larger_than_the_distance_between_types_is_removed():
    points, types, batches = simulate_embedding([[100] * 3] * 2)
    points[batches == 1, -1] += 60
    integrated = run_integration(points, batches)
    assert compute_mixing(integrated, batches) > 0.85
    assert compute_agreement(integrated, types).mean() > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_a_translation_along_a_direction_of_within_batch_variation_is_removed(seed):
    points, types, batches = simulate_embedding([[85] * 4] * 2, batch_sd=0.3, seed=seed)
    points -= 8 * np.eye(N_DIMENSIONS, dtype=np.float32)[types]
    points[:, -1] = 3 * points[:, -1] + 18 * batches
    integrated = run_integration(points, batches)
    assert compute_mixing(points, batches) < 0.1
    assert compute_mixing(integrated, batches) > 0.8
    assert compute_agreement(integrated, types).mean() > compute_agreement(points, types).mean() - 0.05


def test_tiny_batches_that_differ_only_in_composition_hardly_move():
    compositions = np.random.default_rng(0).multinomial(30, np.random.default_rng(1).dirichlet(np.ones(8), 18))
    points, types, batches = simulate_embedding(compositions, batch_sd=0)
    points -= 7 * np.eye(N_DIMENSIONS, dtype=np.float32)[types]
    assert np.linalg.norm(run_integration(points, batches) - points, axis=1).mean() < 0.1 * np.sqrt(N_DIMENSIONS)


@pytest.mark.parametrize("n_affected", [40, 300])
def test_a_shift_of_one_type_is_kept_without_conditions(n_affected):
    points, types, batches = simulate_embedding([[n_affected, 60, 60, 60]] * 6, batch_sd=0.15)
    is_affected = (types == 0) & (batches % 2 == 1)
    points[is_affected, -1] += 10
    assert compute_agreement(run_integration(points, batches), is_affected)[is_affected].mean() > 0.95


@pytest.mark.parametrize("design", ["nested", "crossed", "unbalanced"])
def test_condition_effects_are_kept_and_batch_effects_removed(design):
    points, types, batches = simulate_embedding([[80] * 3] * 6)
    probabilities = {"nested": batches % 2, "crossed": 0.5, "unbalanced": 0.25 + batches % 2 / 2}[design]
    conditions = (np.random.default_rng(0).random(len(types)) < probabilities).astype(int)
    points[(types == 0) & (conditions == 1), -1] += 8
    integrated = run_integration(points, batches, conditions)
    means = pd.DataFrame(integrated).groupby([types, conditions]).mean()
    assert means.loc[0].diff().iloc[1, -1] == pytest.approx(8, abs=1.5)
    assert compute_mixing(integrated[types > 0], conditions[types > 0]) > 0.85
    rows = (types == 0) & (conditions == 1)
    assert compute_mixing(integrated[rows], batches[rows]) > 0.8


def test_cells_outside_the_sample_are_corrected_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(integrate, "_MAX_SAMPLE_SIZE", 150)
    points, _, batches = simulate_embedding([[150] * 3] * 6)
    integrated = run_integration(points, batches)
    assert compute_mixing(integrated, batches) > 0.9
    np.testing.assert_array_equal(run_integration(points, batches, n_jobs=3), integrated)


def test_covariances_are_matched():
    points, types, batches = simulate_embedding([[300, 300]] * 2, batch_sd=0)
    points[batches == 1, -1] *= 3
    ones = np.ones(2)
    matched = match_local_moments(points, batches, np.ones(len(points)), 5 * ones, ones, np.random.default_rng(0))
    assert matched[batches == 1, -1].std() / matched[batches == 0, -1].std() < 2
    assert compute_agreement(matched, types).mean() == 1


@pytest.mark.parametrize("n_cells", [1, 2, 5])
def test_tiny_and_constant_batches_give_finite_results(n_cells):
    points, _, batches = simulate_embedding([[50, 50], [n_cells, 0], [10, 10], [30, 30]])
    points[batches == 2] = points[0]
    for conditions in (None, batches % 2, np.arange(len(batches)) % 3):
        assert np.isfinite(run_integration(points, batches, conditions)).all()


def test_sam_keeps_a_condition_effect_and_stores_its_correction():
    rng = np.random.default_rng(0)
    types, donors = np.arange(720) % 3, np.arange(720) // 120
    rates = rng.gamma(1, 1.5, 500) * rng.lognormal(0, 0.3, (6, 500))[donors]
    rates[:, :90] *= 1 + 3 * (types[:, None] == np.arange(90) % 3)
    is_affected = (types == 0) & (donors < 3)
    rates[is_affected, 100:160] += 4
    adata = ad.AnnData(rng.poisson(rates).astype(np.float32))
    adata.obs["donor"], adata.obs["disease"] = donors, donors < 3
    sam.tl.sam(adata, batch_key="donor", condition_key="disease")
    embedding = adata.obsm["X_sam"]
    assert compute_agreement(embedding, is_affected, "cosine")[is_affected].mean() > 0.95
    assert compute_mixing(embedding[is_affected], donors[is_affected], "cosine") > 0.8
    assert adata.uns["sam"]["params"]["condition_key"] == "disease"
    query = sam.tl.project(ad.AnnData(adata.X), adata, copy=True)
    assert_same(query.obsm["X_sam"], embedding, atol=0.01 * np.abs(embedding).max())
    sam.tl.sam(adata)
    assert "sam_batch_correction" not in adata.obsm


def test_invalid_conditions():
    adata = simulate_cell_types(120, 200)
    adata.obs["batch"], adata.obs["incomplete"] = np.arange(120) % 2, ["a", "b", None] * 40
    with pytest.raises(ValueError, match="batch_key=None"):
        sam.tl.sam(adata, condition_key="batch")
    with pytest.raises(ValueError, match="40 missing values"):
        sam.tl.sam(adata, batch_key="batch", condition_key="incomplete")
    assert not adata.obsm
    with pytest.warns(UserWarning, match="has one batch"):
        sam.tl.sam(adata, batch_key="batch", condition_key="batch")
    assert not adata.obsm["sam_batch_correction"].any()


def test_five_pancreas_protocols_mix():
    adata = load_shared_data("panc8_subset")
    sam.tl.sam(adata, batch_key="batch")
    embedding, is_alpha = adata.obsm["X_sam"], (adata.obs["label"] == "alpha").to_numpy()
    assert compute_agreement(embedding, adata.obs["label"], "cosine").mean() > 0.9
    assert compute_mixing(embedding[is_alpha], adata.obs["batch"][is_alpha].astype(str), "cosine") > 0.7


def test_schistosome_time_points_mix_within_populations():
    parts = [load_shared_data(f"schistosome_{age}_weeks") for age in ("2_5", "3_5")]
    adata = ad.concat(parts, label="time_point", index_unique="-")
    sam.tl.sam(adata, batch_key="time_point")
    embedding, is_late = adata.obsm["X_sam"], (adata.obs["time_point"] == "1").to_numpy()
    assert compute_mixing(embedding, is_late, "cosine") > 0.8
    search = NearestNeighbors(n_neighbors=10, metric="cosine").fit(embedding[~is_late])
    indices = search.kneighbors(embedding[is_late])[1]
    for marker in ("Smp_005350", "Smp_051920", "Smp_041540"):  # cabp, nanos-2 and eled
        is_expressed = adata[:, marker].to_df().to_numpy().ravel() > 10
        neighbor_fractions = is_expressed[~is_late][indices].mean(axis=1)
        positive, negative = (neighbor_fractions[is_expressed[is_late] == value].mean() for value in (True, False))
        assert positive > 1.5 * negative


def test_tiny_olfactory_batches_keep_their_purity():
    adata = load_shared_data("fletcher_1000")
    adata = adata[adata.obs["label"].notna()].copy()
    sam.tl.sam(adata, batch_key="batch")
    embedding, labels = adata.obsm["X_sam"], adata.obs["label"].astype(str)
    uncorrected = compute_agreement(embedding - adata.obsm["sam_batch_correction"], labels, "cosine").mean()
    assert compute_agreement(embedding, labels, "cosine").mean() > uncorrected - 0.02
