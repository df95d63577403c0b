"""Slots, invariances, awkward input, support, merging and new cells."""

import numpy as np
import pandas as pd
import pytest
from helpers import FORMATS, assert_same, write_and_read
from scipy.stats import spearmanr

import scanpy_sam as sam
from scanpy_sam._anndata import Outputs
from scanpy_sam._methods.slingshot import storage
from scanpy_sam._methods.slingshot.api.placement import project_on_curves

FORK = {"1": ["1", "2", "5", "6", "7"], "2": ["1", "2", "3", "4"]}
ignore_root_warning = pytest.mark.filterwarnings("ignore:The direction is a guess")


def assert_valid_slots(adata, key="slingshot"):
    result, overall = storage.read_pseudotimes(adata, key), adata.obs[f"{key}_pseudotime"]
    is_outlier = np.asarray(adata.obs.get(f"{key}_outlier", np.zeros(adata.n_obs, bool)))
    np.testing.assert_array_equal(np.isfinite(result.pseudotime), result.weights > 0)
    np.testing.assert_array_equal(result.weights.max(axis=1), ~is_outlier)
    # CellRank's PseudotimeKernel wants one numeric column without NaN.
    assert overall.dtype == np.float64
    assert np.isfinite(overall).all()
    assert overall.min() >= 0
    assert (result.weights[np.arange(adata.n_obs), adata.obs[f"{key}_lineage"].cat.codes] > 0)[~is_outlier].all()


def test_slots(fitted):
    assert_valid_slots(fitted)
    assert sam.get.lineages(fitted) == FORK
    assert spearmanr(fitted.obs["slingshot_pseudotime"], fitted.obs["true_time"]).statistic > 0.98
    assert set(fitted.obs["slingshot_lineage"][fitted.obs["cluster"] == 4]) == {"2"}


def test_two_steps_equal_one_also_across_a_file(fork, fitted, tmp_path):
    sam.tl.slingshot_lineages(fork, "cluster", start="1")
    fork = write_and_read(fork, tmp_path, "h5ad")
    sam.tl.slingshot_curves(fork)
    assert_same(fork, fitted)


@pytest.mark.parametrize("file_format", FORMATS)
def test_named_lineages_and_odd_labels_survive_saving(fork, file_format, tmp_path):
    fork.obs["cluster"] = fork.obs["cluster"].replace({7: "T/NK"}).astype(str).astype("category")
    sam.tl.slingshot(fork, "cluster", lineages={"z/a": [1, 2, 5, 6, "T/NK"], "b": [1, 2, 3]}, n_bootstraps=3)
    assert_valid_slots(fork)
    again = write_and_read(fork, tmp_path, file_format)
    assert_same(again, fork)
    assert sam.get.lineages(again) == {"z/a": ["1", "2", "5", "6", "T/NK"], "b": ["1", "2", "3"]}
    assert set(fork.obs["slingshot_lineage"][fork.obs["cluster"] == "4"]) == {"b"}


def test_reruns_replace_only_their_outputs(fitted):
    fitted.obs["slingshot_pseudotime_9"] = 0.0
    sam.tl.slingshot(fitted, "cluster", start=4, key_added="other")
    sam.tl.slingshot(fitted, "cluster", lineages=[1, 2, 3, 4], key_added="slingshot")
    assert "slingshot_pseudotime_2" not in fitted.obs
    sam.tl.slingshot_lineages(fitted, "cluster", start=1, flavor="clusters")
    assert list(fitted.obs.filter(like="slingshot")) == ["slingshot_pseudotime_9"]
    assert_valid_slots(fitted, "other")


def test_default_embedding_is_cut_to_five_columns(simulated):
    adata = simulated("tree")
    for options, expected in [({}, 5), ({"use_rep": "X_pca"}, 8), ({"use_rep": "pca", "n_pcs": 3}, 3)]:
        sam.tl.slingshot_lineages(adata, "cluster", start=1, flavor="clusters", **options)
        assert adata.uns["slingshot"]["centers"].shape[1] == expected


@ignore_root_warning
@pytest.mark.parametrize("scale", [1e-9, 3.7, 1e9])
@pytest.mark.parametrize(
    ("name", "start"), [("tree", None), ("two_tiny", None), ("unclustered", None), ("small", None), ("linear", 2)]
)
def test_scale_shift_and_cell_order_do_not_matter(name, start, scale, simulated):
    adata = simulated(name)
    other = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    other.obsm["X_pca"] = (other.obsm["X_pca"] + 100) * scale
    for each in (adata, other):
        sam.tl.slingshot(each, "cluster", start=start, n_bootstraps=4, flavor="clusters" if start else "r")
    other = other[adata.obs_names]
    assert sam.get.lineages(other) == sam.get.lineages(adata)
    assert_same(other.uns["slingshot"]["edges"], adata.uns["slingshot"]["edges"], rtol=1e-6)
    assert_same(other.obs["slingshot_lineage"], adata.obs["slingshot_lineage"])
    np.testing.assert_allclose(
        storage.read_pseudotimes(other).pseudotime / scale, storage.read_pseudotimes(adata).pseudotime, atol=1e-5
    )
    np.testing.assert_allclose(
        storage.read_pseudotimes(other).weights, storage.read_pseudotimes(adata).weights, atol=1e-5
    )


def test_threads_do_not_matter(fork, cells):
    values = np.tile(fork.obsm["X_pca"], (20, 1)) + np.random.default_rng(0).normal(0, 0.1, (6000, 2))
    adata = cells(values, np.tile(fork.obs["cluster"], 20))
    assert_same(*(sam.tl.slingshot(adata, "cluster", start=1, n_bootstraps=5, n_jobs=n, copy=True) for n in (1, 3)))


def test_unlabelled_cells_are_projected_and_leave_the_fit_alone(simulated):
    adata = simulated("unclustered")
    labelled = (adata.obs["cluster"] > 0).to_numpy()
    alone = sam.tl.slingshot(adata[labelled], "cluster", start=1, copy=True)
    adata.obs["missing"] = adata.obs["cluster"].where(labelled)
    for groupby in ("cluster", "missing"):
        sam.tl.slingshot(adata, groupby, start=1)
        assert_valid_slots(adata)
        assert_same(adata.obsm["slingshot_weights"][labelled], alone.obsm["slingshot_weights"])
        assert adata.obs[~labelled][["slingshot_pseudotime", "true_time"]].corr().iloc[0, 1] > 0.98


def test_constant_and_repeated_dimensions(fork):
    values = fork.obsm["X_pca"]
    expected = sam.tl.slingshot_lineages(fork, "cluster", start=1, flavor="r", copy=True).uns["slingshot"]["distances"]
    fork.obsm["X_pca"] = np.column_stack([values, np.full(300, 0.1), values.sum(axis=1)]).astype(np.float32)
    sam.tl.slingshot(fork, "cluster", start=1, flavor="r")
    np.testing.assert_allclose(fork.uns["slingshot"]["distances"], expected, rtol=1e-5)


@pytest.mark.parametrize("sizes", [[8, 20], [6, 28, 150]])
@pytest.mark.parametrize("seed", range(3))
def test_small_clusters_in_fifty_dimensions(seed, sizes, cells):
    rng = np.random.default_rng(seed)
    centers = 5 * np.array([(0, 0), (1, 0), (2, 0), (3, 1), (4, 2), (5, 3), (3, -1), (4, -2), (5, -3)])
    labels = np.repeat(np.arange(9), np.resize(sizes, 9))
    values = rng.normal(size=(len(labels), 50)) + np.pad(centers, [(0, 0), (0, 48)])[labels]
    adata = sam.tl.slingshot_lineages(cells(values, labels), "cluster", use_rep="X_pca", start=0, copy=True)
    assert sorted(map("".join, sam.get.lineages(adata).values())) == ["012345", "012678"]


def test_fifty_clusters(cells):
    rng = np.random.default_rng(0)
    time, arm = rng.random(3000), rng.integers(7, size=3000)
    values = 20 * time[:, None] * np.eye(7)[arm] + rng.normal(0, 0.3, (3000, 7))
    adata = cells(values, np.where(time < 1 / 8, 0, 7 * arm + (8 * time).astype(int)))
    sam.tl.slingshot(adata, "cluster", use_rep="X_pca", start=0)
    assert [len(path) for path in sam.get.lineages(adata).values()] == [8] * 7
    assert spearmanr(adata.obs["slingshot_pseudotime"], time).statistic > 0.98


@ignore_root_warning
@pytest.mark.filterwarnings("ignore:The cells form one population")
@pytest.mark.parametrize("seed", range(60))
def test_any_small_input_gives_valid_slots(seed, cells):
    rng = np.random.default_rng(seed)
    n_cells, n_dims = rng.choice([1, 2, 3, 5, 12, 40, 200]), rng.choice([1, 2, 6])
    values = rng.normal(size=(n_cells, n_dims))
    values = [values, values.round(), values * 0 + 0.1, values**5][seed % 4]
    adata = cells(values, rng.integers(rng.choice([1, 2, 5, 12]), size=n_cells))
    options = {"omega": bool(rng.integers(2)), "merge": bool(rng.integers(2)), "n_bootstraps": 2}
    start = adata.obs["cluster"].iloc[0]
    options = [options | {"flavor": "r"}, options | {"start": start}, {"start": start}][seed % 3]
    sam.tl.slingshot(adata, "cluster", use_rep="X_pca", extend=rng.choice(["line", "none", "pc1"]), **options)
    assert_valid_slots(adata)


def test_a_guessed_direction_is_announced(fork):
    with pytest.warns(UserWarning, match="direction is a guess"):
        sam.tl.slingshot_lineages(fork, "cluster", end=[4, 7], flavor="r")
    assert sam.get.lineages(fork) == FORK


@pytest.mark.parametrize("options", [{}, {"shrink": 0}])
def test_time_runs_both_ways_from_a_root_in_mid_tree(simulated, options):
    adata = sam.tl.slingshot(simulated("linear"), "cluster", start=2, flavor="clusters", copy=True, **options)
    obs = adata.obs
    assert_valid_slots(adata)
    assert obs["slingshot_pseudotime_1"].corr(obs["true_time"], "spearman") > 0.95
    assert obs["slingshot_pseudotime_2"].corr(obs["true_time"], "spearman") < -0.9
    away = (obs["true_time"] - obs["true_time"][obs["cluster"] == 2].median()).abs()
    assert obs["slingshot_pseudotime"].corr(away, "spearman") > 0.95
    assert (
        np.nanmax(
            np.abs(
                storage.read_pseudotimes(project_query(adata, adata)).pseudotime
                - storage.read_pseudotimes(adata).pseudotime
            )
        )
        < 1e-6
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_root_on_a_noisy_line(seed, cells):
    rng = np.random.default_rng(seed)
    time = rng.uniform(-0.5 - rng.integers(1, 4), 0.5 + rng.integers(1, 4), 500)
    labels = np.rint(time).astype(int)
    if seed % 4 == 0:  # a root of one cell
        labels = np.sign(time).astype(int) * np.ceil(np.abs(time) / 1.25).astype(int)
        labels[np.abs(time).argmin()] = 0
    adata = cells(np.outer(time, np.eye(5)[0]) + rng.normal(0, 0.2, (500, 5)), labels + 10)
    sam.tl.slingshot(adata, "cluster", start=10, distance="euclidean")
    assert spearmanr(adata.obs["slingshot_pseudotime"], np.abs(time)).statistic > 0.88


def test_branches_on_one_side_of_a_root_in_mid_tree_stay_tied(simulated):
    adata = sam.tl.slingshot(simulated("tree"), "cluster", use_rep="X_pca", start=2, copy=True)
    times = storage.read_pseudotimes(adata).pseudotime
    for path, time in zip(sam.get.lineages(adata).values(), times.T, strict=True):
        medians = pd.Series(time).groupby(adata.obs["cluster"].astype(str).to_numpy()).median()
        assert medians[path].is_monotonic_increasing
    shared = times[adata.obs["cluster"] == 3][:, [path[1] == "3" for path in sam.get.lineages(adata).values()]]
    assert np.nanmean(np.abs(shared[:, 0] - shared[:, 1])) < 0.02 * np.nanmax(times)


def test_a_short_arm_does_not_wind_through_a_round_end(cells):
    rng = np.random.default_rng(0)
    radius, angle = 2 * np.sqrt(rng.random(600)), rng.uniform(0, 2 * np.pi, 600)
    disc = radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    values = np.vstack([disc, np.column_stack([rng.uniform(-10, -2, 600), rng.normal(0, 0.3, 600)])])
    adata = cells(values, np.digitize(values[:, 0], [-7, -4.5, -2, 0]))
    sam.tl.slingshot(adata, "cluster", start=3, flavor="clusters")
    assert spearmanr(adata.obs["slingshot_pseudotime_2"], values[:, 0], nan_policy="omit").statistic > 0.9


def test_a_curl_that_is_kept_is_announced(simulated, caplog):
    sam.tl.slingshot(simulated("linear"), "cluster", start=2, uncurl=False)
    assert "lineage '2' deviates" in caplog.text


def test_one_root_for_each_tree(fork, cells):
    values, labels = fork.obsm["X_pca"], fork.obs["cluster"].to_numpy()
    adata = cells(np.vstack([values, values + 100]), np.append(labels, labels + 10))
    sam.tl.slingshot(adata, "cluster", start=[1, 14], omega=10)
    assert sorted(path[0] for path in sam.get.lineages(adata).values()) == ["1", "1", "14", "14"]
    assert_valid_slots(adata)


def test_lineages_that_meet_again_keep_apart_between(cells):
    rng = np.random.default_rng(0)
    time, side = rng.uniform(-1, 4.1, 1000), rng.choice([-1, 1], 1000)
    bulge = np.sin(time.clip(0, np.pi))
    values = np.column_stack([3 * time, 3 * side * bulge]) + rng.normal(0, 0.2, (1000, 2))
    adata = cells(values, np.select([time < 0.2, time > 2.9, side > 0], ["a", "d", "b"], "c"))
    sam.tl.slingshot(adata, "cluster", lineages=[["a", "b", "d"], ["a", "c", "d"]])
    upper, lower = (curve["points"][:, 1] for curve in adata.uns["slingshot"]["curves"].values())
    assert upper.max() > 2 > -2 > lower.min()


def test_given_distances(fork):
    order = [1, 3, 2, 4, 7, 6, 5]
    table = pd.DataFrame(np.abs(np.subtract.outer(range(7), range(7))), order, order)
    sam.tl.slingshot_lineages(fork, "cluster", start=1, distance=table)
    assert sam.get.lineages(fork) == {"1": list(map(str, order))}
    sam.tl.slingshot_lineages(fork, "cluster", start=1, distance=lambda a, b: np.abs(a.mean(0) - b.mean(0)).max())
    centers = fork.uns["slingshot"]["centers"]
    np.testing.assert_allclose(fork.uns["slingshot"]["distances"], np.abs(centers[:, None] - centers).max(axis=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 0}, "not a label"),
        ({"start": [1, 4]}, "in one tree"),
        ({"start": 1, "end": 1}, "both a start and an end"),
        ({"start": None, "end": range(1, 8), "flavor": "r"}, "every cluster"),
        ({"start": None}, "No root"),
        ({"omega": -1}, "omega"),
        ({"n_pcs": 3}, "n_pcs"),
        ({"lineages": [[1, 2, 1]]}, "repeats"),
        ({"lineages": [[1, 2], []]}, "none empty"),
        ({"lineages": [[1, 2]], "start": 1}, "fixes the whole tree"),
        ({"distance": "cosine"}, "distance must be one of"),
        ({"distance": np.ones((3, 3))}, "7 × 7"),
        ({"distance": np.tri(7)}, "symmetric"),
        ({"distance": lambda a, b: np.nan}, "finite"),
        ({"distance": np.ones((7, 7)), "n_bootstraps": 2}, "cannot be bootstrapped"),
        ({"bootstrap_n_pcs": [2]}, "n_bootstraps"),
        ({"bootstrap_n_pcs": [3], "n_bootstraps": 2}, "bootstrap_n_pcs"),
        ({"shrink": 2}, "shrink"),
    ],
)
def test_bad_input_raises_and_changes_nothing(fitted, options, message):
    before = fitted.copy()
    with pytest.raises(ValueError, match=message):
        sam.tl.slingshot(fitted, "cluster", **({} if "lineages" in options else {"start": 1}) | options)
    assert_same(fitted, before)


def test_curves_need_the_clusters_of_the_tree(fork, fitted):
    with pytest.raises(ValueError, match="is missing"):
        sam.tl.slingshot_curves(fork)
    assert_valid_slots(sam.tl.slingshot_curves(fitted[::2], copy=True))
    with pytest.raises(ValueError, match="no cells are left in '4'"):
        sam.tl.slingshot_curves(fitted[fitted.obs["cluster"] != 4].copy())
    fitted.obs["cluster"] = np.roll(fitted.obs["cluster"], 20)
    with pytest.raises(ValueError, match="stale"):
        sam.tl.slingshot_curves(fitted)


def test_support_over_cells_shows_an_ambiguous_edge(cells):
    # Three clusters of one shape on an equilateral triangle, and a fourth that clearly follows the first.
    blob = np.random.default_rng(0).normal(size=(200, 2))
    blob = np.linalg.svd(blob - blob.mean(axis=0), full_matrices=False)[0] * 14
    centers = [(0, 0), (5, 0), (2.5, 4.33), (-4, -3)]
    adata = cells(np.vstack([blob + center for center in centers]), np.repeat(list("abcd"), 200))
    sam.tl.slingshot_lineages(adata, "cluster", start="d", n_bootstraps=100)
    support = adata.uns["slingshot"]["edges"].set_index("target")["support_cells"]
    assert support["a"] == 1
    assert support[["b", "c"]].between(0.5, 0.85).all()


def test_support_over_dimensions_shows_a_branch_that_one_more_reveals(cells):
    centers = np.array([(0, 0, 0), (4, 0, 0), (8, 0, 0), (6, 0, 8)])
    values = np.repeat(centers, 100, axis=0) + np.random.default_rng(0).normal(0, 0.5, (400, 3))
    values[300:, 0] -= 0.5
    adata = cells(values, np.repeat(list("abcd"), 100))
    sam.tl.slingshot_lineages(adata, "cluster", start="a", n_pcs=2, n_bootstraps=20)
    record = adata.uns["slingshot"]
    assert record["support"].to_numpy().tolist() == [["1", 0.5, 1, 0.5]]
    assert record["lineages_by_n_pcs"].to_numpy().tolist() == [[2, "a > b > d > c"], [3, "a > b > c"], [3, "a > b > d"]]


def test_merging_drops_a_split_through_noise_and_keeps_true_branches(fork):
    values, tip = fork.obsm["X_pca"], (fork.obs["cluster"] == 4).to_numpy()
    fork.obs.loc[tip & (values[:, 1] > np.median(values[tip, 1])), "cluster"] = 8
    options = {"start": 1, "distance": lambda a, b: np.linalg.norm(a.mean(0) - b.mean(0)) + 9 * (len(a) + len(b) < 50)}
    assert len(sam.get.lineages(sam.tl.slingshot(fork, "cluster", copy=True, **options))) == 3
    assert len(sam.get.lineages(sam.tl.slingshot(fork, "cluster", end=[4, 8], merge=True, copy=True, **options))) == 3
    sam.tl.slingshot(fork, "cluster", merge=True, **options)
    assert [path[:3] for path in sam.get.lineages(fork).values()] == [["1", "2", "5"], ["1", "2", "3"]]
    assert set(fork.uns["slingshot"]["merged"].loc["0", ["cluster", "into"]]) == {"4", "8"}
    assert (fork.obsm["slingshot_weights"][tip] == [0, 1]).all()


@pytest.mark.parametrize(("name", "start"), [("tree", 1), ("linear", 2), ("outlier", 1)])
def test_merging_leaves_real_lineages(name, start, simulated):
    adata = simulated(name)
    sam.tl.slingshot_lineages(adata, "cluster", use_rep="X_pca", start=start, merge=True)
    assert "merged" not in adata.uns["slingshot"]


def project_query(reference, query):
    out = Outputs(query, "project", copy=True)
    project_on_curves(reference, query.obsm["X_pca"], out)
    return out.write()


def test_fitted_cells_are_projected_to_their_pseudotimes(fork, fitted, tmp_path):
    again, before = (
        storage.read_pseudotimes(project_query(write_and_read(fitted[::3], tmp_path, "h5ad"), fork)),
        storage.read_pseudotimes(fitted),
    )
    assert np.nanmax(np.abs(again.pseudotime - before.pseudotime)) < 1e-6
    assert np.mean((again.weights > 0) == (before.weights > 0)) > 0.97
    assert np.abs(again.weights - before.weights).mean() < 0.03


def test_new_cells_get_their_true_time_and_branch(simulated):
    adata = simulated("tree")
    reference = sam.tl.slingshot(adata[::2], "cluster", use_rep="X_pca", start=1, copy=True)
    query = project_query(reference, adata[1::2].copy())
    assert_valid_slots(query)
    assert spearmanr(query.obs["slingshot_pseudotime"], query.obs["true_time"]).statistic > 0.98
    for name, path in sam.get.lineages(reference).items():
        assert set(query.obs["slingshot_lineage"][query.obs["cluster"] == int(path[-1])]) == {name}


def test_curves_of_a_changed_embedding_take_no_cells(fork, fitted):
    fitted.obsm["X_pca"] = -fitted.obsm["X_pca"]
    with pytest.raises(ValueError, match="stale"):
        project_query(fitted, fork)
