"""Agreement with R's slingshot, and with known lineages."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import REFERENCE, SHARED, load_shared_data, read_reference
from scipy.stats import spearmanr

import scanpy_sam as sam
from scanpy_sam._methods.slingshot import storage
from scanpy_sam._methods.slingshot.solver.curves import evaluate_shrink_profile
from scanpy_sam._methods.slingshot.solver.projection import PaddedCoordinates, project_on_polyline
from scanpy_sam._methods.slingshot.solver.smoother import fit_smoothing_spline
from scanpy_sam._parallel import limit_threads

pytestmark = pytest.mark.filterwarnings("ignore:The direction is a guess")
PARAMS = json.loads((REFERENCE / "slingshot/params.json").read_text())
# In these two, unlabelled cells switch R's reweighting off; `unclustered/dropped` stands for them.
RUNS = [name for name, run in PARAMS["runs"].items() if "lineages" in run]
RUNS = [name for name in RUNS if name not in {"unclustered/start", "unclustered/noreweight"}]
ARGUMENTS = {"start.clus": "start", "end.clus": "end", "maxit": "max_iter", "thresh": "tol", "dist.method": "distance"}
VALUES = {"n": "none", "simple": "euclidean", "scaled.diag": "diagonal"}
# Pseudotime error on average and at most, as a fraction of the lineage; weight error; fraction of other memberships.
TOLERANCE = [0.002, 0.01, 0.005, 0.005]
# Lineages leave this root in exactly opposite directions, which cancel in their average. The stub that remains points
# one of two ways, and noise of 1e-4 in the coordinates flips it. R's is the other one.
UNSTABLE = pytest.param("outlier/start", marks=pytest.mark.xfail(strict=True, reason="0.068 of a lineage from R"))


def format_lineages(adata):
    return [">".join(path) for path in sam.get.lineages(adata).values()]


@pytest.mark.parametrize("name", [UNSTABLE if name in UNSTABLE.values else name for name in RUNS])
def test_runs_agree_with_r(name, simulated):
    run, adata = PARAMS["runs"][name], simulated(name.split("/")[0])
    if name == "linear/one_cluster":
        adata.obs["cluster"] = 1
    options = {
        ARGUMENTS.get(key, key): VALUES.get(str(value), value)
        for key, value in dict(run["args"]).items()
        if key != "approx_points"
    }
    sam.tl.slingshot(adata, "cluster", use_rep="X_pca", flavor="r", **options)
    assert sorted(format_lineages(adata)) == sorted(run["lineages"])

    ours, order = storage.read_pseudotimes(adata), [format_lineages(adata).index(chain) for chain in run["lineages"]]
    labelled = np.ix_(adata.obs["cluster"] > 0, order)
    time, weights = ours.pseudotime[labelled], ours.weights[labelled]
    table = read_reference(f"slingshot/{run['files']['result']}")
    r_weights = table.filter(like="w_").to_numpy()
    r_time = np.where(r_weights > 0, table.filter(like="pt_"), np.nan)
    if name == "linear/one_cluster":
        time = time.max() - time  # the direction is arbitrary, and R's is the other one
    error = np.abs(time - r_time) / np.nanmax(r_time, axis=0)
    moved = np.mean((weights > 0) != (r_weights > 0))
    actual = [np.nanmean(error), np.nanmax(error), np.abs(weights - r_weights).mean(), moved]
    np.testing.assert_array_less(actual, TOLERANCE)


def test_rs_outcome_with_a_far_cluster_is_one_of_ours(simulated):
    table, errors = read_reference("slingshot/outlier/start.csv.gz"), []
    expected = np.where(table.filter(like="w_") > 0, table.filter(like="pt_"), np.nan)
    for seed in range(10):
        adata = simulated("outlier")
        adata.obsm["X_pca"] += np.random.default_rng(seed).normal(0, 1e-4, adata.obsm["X_pca"].shape)
        sam.tl.slingshot(adata, "cluster", start=1, flavor="r")
        errors.append(np.abs(storage.read_pseudotimes(adata).pseudotime - expected) / np.nanmax(expected, axis=0))
    best = min(errors, key=np.nanmax)
    np.testing.assert_array_less([np.nanmean(best), np.nanmax(best)], TOLERANCE[:2])


def test_a_far_cluster_leaves_the_lineages_and_the_order_of_cells_as_in_r(simulated):
    run, adata = PARAMS["runs"]["outlier/start"], simulated("outlier")
    sam.tl.slingshot(adata, "cluster", use_rep="X_pca", start=1, flavor="r")
    assert format_lineages(adata) == run["lineages"]
    expected = read_reference(f"slingshot/{run['files']['result']}").filter(like="pt_").to_numpy()
    for ours, theirs in zip(storage.read_pseudotimes(adata).pseudotime.T, expected.T, strict=True):
        assert pd.Series(ours).corr(pd.Series(theirs)) > 0.99


@pytest.mark.parametrize(("distance", "file"), [("scaled", "dist_full"), ("diagonal", "dist_diag")])
@pytest.mark.parametrize("name", ["linear", "tree", "tiny", "outlier", "unclustered"])
def test_cluster_distances(name, distance, file, simulated):
    adata = simulated(name)
    sam.tl.slingshot_lineages(adata, "cluster", use_rep="X_pca", start=1, distance=distance, flavor="r")
    expected = read_reference(f"slingshot/{name}/{file}.csv", index_col=0)
    np.testing.assert_allclose(adata.uns["slingshot"]["distances"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"), [("two_tiny", ["1>2>3>4>7", "1>2>5>6>8"]), ("singleton", ["1>2>3>4>7", "1>2>5>6"])]
)
def test_tiny_clusters_on_which_r_fails(name, expected, simulated):
    assert format_lineages(sam.tl.slingshot(simulated(name), "cluster", start=1, copy=True, flavor="r")) == expected


def test_projection(fork):
    vertices = read_reference("slingshot/blocks/projection_vertices.csv", index_col=0).to_numpy()
    expected = read_reference("slingshot/blocks/projection.csv.gz")
    actual = project_on_polyline(PaddedCoordinates(fork.obsm["X_pca"]), vertices, 2)
    np.testing.assert_allclose(actual.compute_arc_lengths(), expected["lambda"], atol=1e-6)
    np.testing.assert_allclose(actual.squared_distance, expected["sq_dist"], atol=1e-6)


@pytest.mark.parametrize("n_dims", [1, 5, 7, 23])
def test_projection_equals_trying_every_segment(n_dims):
    rng = np.random.default_rng(n_dims)
    values, vertices = rng.normal(3, 2, (3000, n_dims)), rng.normal(3, 1, (9, n_dims))
    steps, offsets = np.diff(vertices, axis=0), values[:, None] - vertices[:-1]
    fractions = ((offsets * steps).sum(axis=2) / (steps**2).sum(axis=1)).clip(0, 1)
    expected = ((offsets - fractions[:, :, None] * steps) ** 2).sum(axis=2).min(axis=1)
    np.testing.assert_allclose(
        project_on_polyline(PaddedCoordinates(values), vertices).squared_distance, expected, atol=1e-10
    )


def test_smoother_and_shrinkage():
    x, y, w, expected = read_reference("slingshot/blocks/smoother.csv.gz")[["x", "y", "w", "fit"]].to_numpy().T
    np.testing.assert_allclose(
        fit_smoothing_spline(PaddedCoordinates(y[:, None]), x, w, 5)(x)[:, 0], expected, atol=2e-3
    )
    profile = read_reference("slingshot/blocks/shrink_profile.csv")
    np.testing.assert_allclose(evaluate_shrink_profile(profile["u"].to_numpy()), profile["weight"], atol=5e-4)


@pytest.mark.parametrize("n_pcs", [3, 4, 5])
def test_olfactory_lineages(n_pcs):
    adata = load_shared_data("fletcher_747_zinbwave")
    adata = adata[~adata.obs["rsec_consensus"].astype(str).isin(["-1", "4"])].copy()
    centered = adata.obsm["X_zinbwave"] - adata.obsm["X_zinbwave"].mean(axis=0)
    adata.obsm["X_pca"] = centered @ np.linalg.svd(centered, full_matrices=False)[2].T
    sam.tl.slingshot(adata, "rsec_consensus", n_pcs=n_pcs, start=1, flavor="r")
    assert format_lineages(adata) == ["1>2>6>5", "1>2>7", "1>3"]


def test_olfactory_workshop_lineages():
    adata = load_shared_data("fletcher_604_log")
    sam.tl.slingshot(adata, "label", use_rep="X_pca_published", start="m10", flavor="r")
    assert format_lineages(adata) == ["m10>m17>m1>m12>m3>m15>m16>m19", "m10>m17>m1>m9>m8>m7"]


def test_myeloid_pseudotime():
    adata = load_shared_data("paul15_tradeseq")
    sam.tl.slingshot(adata, "sling_cluster", use_rep="X_umap_published", start=1, flavor="r")
    expected = pd.read_csv(SHARED / "paul15_tradeseq_slingshot.csv", index_col=0)
    assert format_lineages(adata) == list(expected)
    for ours, theirs in zip(storage.read_pseudotimes(adata).pseudotime.T, expected.to_numpy().T, strict=True):
        assert spearmanr(ours, theirs, nan_policy="omit").statistic > 0.999


@pytest.mark.parametrize("n_lineages", [1, 2, 3, 4])
def test_simulated_counts(n_lineages):
    adata = sam.datasets.branching(n_lineages=n_lineages)
    logs = np.log1p(adata.X.toarray() / adata.obs[["true_size_factor"]].to_numpy())
    with limit_threads(1):
        adata.obsm["X_pca"] = logs @ np.linalg.eigh(np.cov(logs.T))[1][:, ::-1][:, :10]
    sam.tl.slingshot(adata, "cluster", start=adata.uns["true_root"], merge=True)
    assert sorted(format_lineages(adata)) == sorted(">".join(path) for path in adata.uns["true_lineages"].values())
    assert spearmanr(adata.obs["slingshot_pseudotime"], adata.obs["true_time"]).statistic > 0.97
