"""Lineages from the cell graph, against planted trees and plain reference calculations."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import assert_same, load_shared_data, write_and_read
from scipy.sparse.csgraph import connected_components

import scanpy_sam as sam
from scanpy_sam._anndata import Outputs
from scanpy_sam._methods.slingshot.api.placement import project_on_curves
from scanpy_sam._methods.slingshot.solver import landmarks
from scanpy_sam._methods.slingshot.solver.merge_tree import build_merge_tree


def create_adata(values, **obs):
    return ad.AnnData(obs=pd.DataFrame(obs).rename(index=str), obsm={"X_pca": values})


def simulate_fork(n_cells=450, seed=0):
    """A trunk from time 0 to 1, then the arms 'left' and 'right' until time 2. Cell 0 is the earliest."""
    rng = np.random.default_rng(seed)
    arm = np.resize(["trunk", "left", "right"], n_cells)
    time = np.append(0, rng.random(n_cells - 1)) + (arm != "trunk")
    values = rng.normal(0, 0.06, (n_cells, 5))
    values[:, 0] += np.minimum(time, 0.5 + time / 2)
    values[:, 1] += (time - 1) * np.select([arm == "left", arm == "right"], [0.8, -0.8])
    return create_adata(values, arm=arm, time=time)


def append_cells(adata, values):
    added = create_adata(values, arm=["added"] * len(values), time=np.nan)
    return ad.concat([adata, added], index_unique="-")


def get_terminal_labels(adata, column="arm"):
    times = adata.obs.filter(regex=r"slingshot_pseudotime_\d")
    return [adata.obs.loc[times[name].nlargest(10).index, column].mode()[0] for name in times]


def assert_fork_recovered(adata):
    assert sorted(get_terminal_labels(adata)) == ["left", "right"]
    assert adata.obs["slingshot_pseudotime"].corr(adata.obs["time"], "spearman") > 0.97


@pytest.fixture(scope="module")
def fitted_fork():
    return sam.tl.slingshot(simulate_fork(), root_cell="0", copy=True)


@pytest.mark.parametrize("seed", range(5))
def test_join_levels_equal_a_search_over_superlevel_sets(seed):
    rng = np.random.default_rng(seed)
    adjacency = (rng.random((30, 30)) < 0.02) | np.eye(30, k=1, dtype=bool)
    adjacency, levels, vertex = adjacency | adjacency.T, rng.random(30).round(1), int(rng.integers(30))
    expected = np.zeros(30)
    for level in np.unique(levels[levels <= levels[vertex]]):
        is_above = levels >= level
        components = connected_components(adjacency & np.outer(is_above, is_above))[1]
        expected[components == components[vertex]] = level
    actual = build_merge_tree(sp.csr_matrix(adjacency), levels).compute_join_levels(vertex)
    np.testing.assert_array_equal(actual, expected)


def test_a_root_cell_gives_the_planted_fork(fitted_fork):
    assert_fork_recovered(fitted_fork)
    obs, probabilities = fitted_fork.obs, fitted_fork.obsm["slingshot_fate_probabilities"]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (fitted_fork.obsm["slingshot_weights"][obs["time"] < 0.6] > 0.5).all()
    for index, arm in enumerate(get_terminal_labels(fitted_fork)):
        assert probabilities[(obs["arm"] == arm) & (obs["time"] > 1.5), index].min() > 0.95
    assert fitted_fork.uns["slingshot"]["support"]["support"].min() > 0.9
    assert not obs["slingshot_outlier"].any()
    for path in sam.get.lineages(fitted_fork).values():
        assert obs.groupby("slingshot_segment", observed=True)["time"].mean()[path].is_monotonic_increasing


def test_two_steps_equal_one_across_a_file(fitted_fork, tmp_path):
    adata = write_and_read(
        sam.tl.slingshot_lineages(simulate_fork(), root_cell=0, n_jobs=1, copy=True), tmp_path, "h5ad"
    )
    sam.tl.slingshot_curves(adata)
    assert_same(
        adata.obs.filter(like="slingshot").sort_index(axis=1),
        fitted_fork.obs.filter(like="slingshot").sort_index(axis=1),
    )


def test_scale_and_cell_order_do_not_matter(fitted_fork):
    adata = simulate_fork()[::-1].copy()
    adata.obsm["X_pca"] = 1024 * adata.obsm["X_pca"]
    sam.tl.slingshot(adata, root_cell="0")
    np.testing.assert_allclose(
        adata.obs["slingshot_pseudotime"][::-1] / 1024, fitted_fork.obs["slingshot_pseudotime"], atol=1e-6
    )


def test_cells_beyond_the_landmarks_and_projected_cells_get_their_fate(monkeypatch):
    monkeypatch.setattr(landmarks, "MAX_LANDMARKS", 400)
    reference, query = sam.tl.slingshot(simulate_fork(3000), root_cell=0, copy=True), simulate_fork(seed=1)
    assert_fork_recovered(reference)
    out = Outputs(query, "project")
    project_on_curves(reference, query.obsm["X_pca"], out)
    out.write()
    assert_fork_recovered(query)
    assert get_terminal_labels(query) == get_terminal_labels(reference)


def test_marker_genes_give_the_root_and_name_a_fate():
    fork = simulate_fork()
    time, is_left = fork.obs["time"].to_numpy(), (fork.obs["arm"] == "left").to_numpy()
    counts = np.random.default_rng(0).poisson(
        np.column_stack([8 * np.exp(-2 * time), is_left * time**3, 50 + 0 * time])
    )
    adata = ad.AnnData(counts.astype(np.float32), fork.obs, pd.DataFrame(index=["Sox2", "Omp", "Actb"]), obsm=fork.obsm)
    sam.tl.slingshot(adata, root_genes=["sox2"], end_genes={"neurons": "Omp"})
    assert_fork_recovered(adata)
    assert dict(zip(sam.get.lineages(adata), get_terminal_labels(adata), strict=True))["neurons"] == "left"


def test_a_known_terminal_cell_adds_a_fate_that_is_too_short_to_be_found():
    values = np.random.default_rng(1).normal([0.5, 0, 0.3, 0, 0], 0.04, (8, 5))
    adata = append_cells(simulate_fork(), values)
    assert len(sam.get.lineages(sam.tl.slingshot(adata, root_cell=0, copy=True))) == 2
    sam.tl.slingshot(adata, root_cell=0, end_cells={"rare": adata.obs_names[-1]})
    assert len(sam.get.lineages(adata)) == 3
    assert (adata.obs["slingshot_lineage"][-8:] == "rare").mean() > 0.7


def test_sampling_times_order_stages_that_distance_alone_would_not():
    # The last stage is nearer to the first than to the one before it.
    centers = np.array([(0, 0), (3, 0), (4, 3), (-0.5, 2.5)])
    day = np.repeat(np.arange(4), 40)
    adata = create_adata(
        np.pad(centers, [(0, 0), (0, 3)])[day] + np.random.default_rng(0).normal(0, 0.15, (160, 5)), day=day
    )
    assert len(sam.get.lineages(sam.tl.slingshot(adata, root_cell=0, copy=True))) == 2
    sam.tl.slingshot(adata, time_key="day")
    assert get_terminal_labels(adata, "day") == [3]
    assert adata.obs.groupby("day")["slingshot_pseudotime"].median().is_monotonic_increasing


@pytest.mark.parametrize("kind", ["population", "scattered"])
def test_foreign_cells_are_reported_and_on_no_lineage(kind):
    rng = np.random.default_rng(0)
    values = rng.normal([0.7, 0, 2, 0, 0], 0.06, (60, 5)) if kind == "population" else rng.normal(0, 4, (6, 5))
    adata = append_cells(simulate_fork(), values)
    sam.tl.slingshot(adata, root_cell=0)
    assert_fork_recovered(adata)
    is_added = (adata.obs["arm"] == "added").to_numpy()
    np.testing.assert_array_equal(adata.obs["slingshot_outlier"], is_added)
    assert not adata.obsm["slingshot_weights"][is_added].any()
    assert np.isfinite(adata.obs["slingshot_pseudotime"]).all()


def test_gaps_are_crossed():
    adata = simulate_fork(600)
    adata = adata[~adata.obs["time"].between(0.3, 0.7) & ~adata.obs["time"].between(1.4, 1.7)].copy()
    sam.tl.slingshot(adata, root_cell=0)
    assert_fork_recovered(adata)
    assert not adata.obs["slingshot_outlier"].any()


@pytest.mark.parametrize("n_dims", [2, 10])
def test_one_population_has_no_supported_lineage(n_dims):
    adata = create_adata(np.random.default_rng(0).normal(size=(500, n_dims)), time=np.zeros(500))
    with pytest.warns(UserWarning, match="one population"):
        sam.tl.slingshot(adata, root_cell=0)
    assert adata.uns["slingshot"]["support"]["support"].tolist() == [0]


def test_one_mislabelled_cell_does_not_change_the_tree():
    adata = simulate_fork()
    adata.obs["cluster"] = adata.obs["arm"].astype(object)
    adata.obs.loc[adata.obs["time"].idxmax(), "cluster"] = "trunk"
    sam.tl.slingshot(adata, "cluster", start="trunk")
    assert_fork_recovered(adata)
    assert list(sam.get.lineages(adata).values()) == [["trunk", "left"], ["trunk", "right"]]


def test_a_curve_does_not_reverse_in_a_wide_terminal_population():
    rng = np.random.default_rng(0)
    values = np.vstack(
        [np.column_stack([np.linspace(-8, -1, 200), rng.normal(0, 0.2, 200)]), rng.normal(size=(400, 2))]
    )
    adata = create_adata(values, time=values[:, 0])
    sam.tl.slingshot(adata, root_cell=0)
    assert (np.diff(adata.uns["slingshot"]["curves"]["1"]["points"][:, 0]) >= 0).all()
    assert adata.obs["slingshot_pseudotime"].corr(adata.obs["time"], "spearman") > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No root"),
        ({"groupby": "arm"}, "No root"),
        ({"root_cell": "nope"}, "root_cell must name one cell"),
        ({"root_cell": 450}, "not a position"),
        ({"root_cell": 0, "root_genes": ["a"]}, "root once"),
        ({"start": "trunk"}, "groupby must name"),
        ({"time_key": "arm"}, "ordered categorical"),
        ({"time_key": "nope"}, "not a column"),
        ({"groupby": "arm", "root_cell": 0, "omega": True}, "root_cell cannot be combined with omega"),
        ({"root_cell": 0, "flavor": "paga"}, "flavor must be"),
    ],
)
def test_bad_input_raises_and_changes_nothing(options, message):
    adata = simulate_fork()
    with pytest.raises(ValueError, match=message):
        sam.tl.slingshot(adata, **options)
    assert_same(adata, simulate_fork())


def test_embryo_stages_are_ordered():
    adata = load_shared_data("deng")
    sam.tl.sam(adata)
    sam.tl.slingshot(adata, "label", start="zygote")
    assert adata.obs["slingshot_pseudotime"].corr(adata.obs["time"], "spearman") >= 0.85
