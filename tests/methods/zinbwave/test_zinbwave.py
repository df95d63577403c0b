import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import (
    FORMATS,
    REFERENCE,
    STORAGE,
    assert_same,
    convert_storage,
    read_reference,
    simulate_cell_types,
    write_and_read,
)
from scipy import linalg, special, stats
from sklearn.exceptions import ConvergenceWarning

import scanpy_sam as sam
from scanpy_sam._matrix import Matrix
from scanpy_sam._methods.zinbwave.solver import initialization
from scanpy_sam._methods.zinbwave.solver.counts import find_informative, load_counts
from scanpy_sam._methods.zinbwave.solver.layers import fill_residuals, fill_weights
from scanpy_sam._methods.zinbwave.solver.likelihood import compute_gamma_terms, compute_terms
from scanpy_sam._methods.zinbwave.solver.model import AxisParameters, Model, normalize_parameters

RUNS = json.loads((REFERENCE / "zinbwave/params.json").read_text())["runs"]
OPTIONS = {
    "k2": {},
    "k2_tight": {"tol": 1e-7},
    "k2_genewise": {"common_dispersion": False},
    "k2_covariates": {"covariates": ["z1", "z2"]},
    "k0_bio": {"n_comps": 0, "covariates": "bio", "epsilon": 1e12},
}


@pytest.fixture
def adata():
    counts = read_reference("counts/counts.csv.gz", index_col=0).iloc[:, :200]
    return ad.AnnData(counts.astype(np.float32), obs=read_reference("counts/cells.csv", index_col=0))


def simulate_counts(n_cells=250, n_genes=120, seed=0, gc_effect=0.0):
    """Counts from the model itself, with two factors, two batches and dispersions that differ."""
    rng = np.random.default_rng(seed)
    factors, batch = rng.normal(size=(n_cells, 2)), np.arange(n_cells) % 2
    gc, slope = rng.normal(size=n_genes), rng.normal(0, 1, n_cells)
    log_mu = rng.normal(3, 0.7, n_genes) + rng.normal(0, 0.3, (n_cells, 1)) + factors @ rng.normal(0, 0.4, (2, n_genes))
    log_mu += np.outer(batch, rng.normal(0, 1.2, n_genes)) + gc_effect * np.outer(slope, gc)
    theta, dropout = np.exp(rng.normal(1.5, 0.5, n_genes)), rng.random(log_mu.shape) < 0.25
    counts = rng.negative_binomial(theta, theta / (theta + np.exp(log_mu))) * ~dropout
    data = ad.AnnData(counts.astype(np.float32), obsm={"truth": factors}, layers={"dropout": dropout})
    data.obs["batch"], data.obs["slope"], data.var["gc"], data.var["theta"] = batch, slope, gc, theta
    return data


def compute_agreement(a, b):
    """The smallest canonical correlation."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    return np.cos(linalg.subspace_angles(a - a.mean(axis=0), b - b.mean(axis=0))).min()


def compute_scipy_log_likelihood(y, log_mu, logit_pi, theta):
    pi, pmf = special.expit(logit_pi), stats.nbinom.logpmf(y, theta, theta / (theta + np.exp(log_mu)))
    return np.where(y == 0, np.log(pi + (1 - pi) * np.exp(np.where(y == 0, pmf, 0))), np.log1p(-pi) + pmf)


def read_r_model(run):
    cells, genes = read_reference(f"zinbwave/{run}_cells.csv"), read_reference(f"zinbwave/{run}_genes.csv.gz")

    def stack_predictors(table, name):
        return np.stack([table.filter(like=f"{name}_{part}") for part in ("mu", "pi")])

    return Model(
        AxisParameters(
            np.ones((120, 1)), stack_predictors(cells, "gamma"), cells[["W1", "W2"]].to_numpy()[None], 200 / 120
        ),
        AxisParameters(np.ones((200, 1)), stack_predictors(genes, "beta"), stack_predictors(genes, "alpha"), 1.0),
        genes["zeta"].to_numpy(),
    )


@pytest.mark.parametrize("run", OPTIONS)
def test_fit_agrees_with_r(adata, run):
    sam.tl.zinbwave(adata, **{"n_comps": 2} | OPTIONS[run])
    fit, expected = adata.uns["zinbwave_fit"], RUNS[run]["penalised_loglik"]
    assert fit["converged"]
    assert fit["log_likelihood"] - fit["penalty"] >= expected - 1e-4 * abs(expected)
    if run != "k0_bio":
        assert (
            compute_agreement(adata.obsm["X_zinbwave"], read_reference(f"zinbwave/{run}_cells.csv")[["W1", "W2"]])
            >= 0.99
        )
        zeta = read_reference(f"zinbwave/{run}_genes.csv.gz")["zeta"]
        assert np.abs(np.log(adata.var["zinbwave_theta"].to_numpy()) - zeta).mean() < 0.03


def test_weights_and_residuals_agree_with_r(adata):
    sam.tl.zinbwave(adata, 2, weights=True, residuals=True)
    errors = np.abs(
        adata.layers["zinbwave_weights"] - read_reference("zinbwave/k2_weights.csv.gz", index_col=0).to_numpy()
    )
    assert errors[adata.X == 0].mean() <= 0.005
    assert not errors[adata.X > 0].any()
    expected = read_reference("zinbwave/k2_deviance_residuals_g40.csv.gz", index_col=0).to_numpy()
    assert np.median(np.abs(adata.layers["zinbwave_residuals"][:, :40] - expected)) < 0.03


def test_closed_forms_equal_r_at_its_parameters(adata):
    model, out, everywhere = read_r_model("k2"), np.empty(adata.shape), (np.arange(120), np.arange(200))
    fill_weights(adata.X, model, out, everywhere)
    np.testing.assert_allclose(out, read_reference("zinbwave/k2_weights.csv.gz", index_col=0), rtol=1e-6)
    fill_residuals(adata.X, model, out, everywhere)
    expected = read_reference("zinbwave/k2_deviance_residuals_g40.csv.gz", index_col=0)
    np.testing.assert_allclose(out[:, :40], expected, rtol=1e-6)
    assert read_r_model("k2_genewise").compute_penalty(200 / 199) == pytest.approx(
        RUNS["k2_genewise"]["penalty"], rel=1e-6
    )


def test_derivatives_equal_finite_differences():
    rng = np.random.default_rng(0)
    y, point, h = rng.poisson(1.0, (1, 50)) ** 2, rng.normal(size=(3, 1, 50)), 1e-4

    def compute_value(*axes):
        log_mu, logit_pi, log_theta = point + h * sum(axes, np.zeros(3))[:, None, None]
        return compute_scipy_log_likelihood(y, log_mu, logit_pi, np.exp(log_theta)) - compute_gamma_terms(
            y, np.exp(log_theta)
        )

    predictors, (mu, pi, zeta) = np.float32([point[0] - point[2], point[1]]), np.eye(3)
    actual, slope, bend, *derivatives = compute_terms(y, np.exp(point[2]), predictors)
    gradients, curvatures = derivatives[:2], derivatives[2:]
    np.testing.assert_allclose(actual, compute_value(), rtol=1e-6)
    for actual, a in zip([*gradients, slope], [mu, pi, zeta], strict=True):
        np.testing.assert_allclose(actual, (compute_value(a) - compute_value(-a)) / (2 * h), rtol=1e-6, atol=1e-6)
    for actual, (a, b) in zip([*curvatures, -bend], [(mu, mu), (mu, pi), (pi, pi), (zeta, zeta)], strict=True):
        expected = (compute_value(a, b) - compute_value(a, -b) - compute_value(-a, b) + compute_value(-a, -b)) / (
            4 * h * h
        )
        np.testing.assert_allclose(actual, -expected, atol=1e-4)


def test_single_precision_holds_for_extreme_counts():
    axes = [0, 1, 50, 1e6], [-20, -3, 0, 4, 14], [-25, -1, 0.5, 25], [-9, 0, 3, 11]
    y, log_mu, logit_pi, log_theta = np.meshgrid(*axes)
    actual = compute_terms(y, np.exp(log_theta), np.float32([log_mu - log_theta, logit_pi]))[0]
    nb = -np.exp(log_theta) * np.logaddexp(0, log_mu - log_theta) - y * np.logaddexp(0, log_theta - log_mu)
    expected = np.where(y == 0, np.logaddexp(logit_pi, nb), nb) - np.logaddexp(0, logit_pi)
    np.testing.assert_allclose(actual, expected, rtol=5e-6, atol=1e-6)


def test_units_of_a_covariate_do_not_break_the_fit():
    data = simulate_counts()
    data.obs["nanoseconds"] = 1e18 * data.obs["batch"]
    sam.tl.zinbwave(data, 2, covariates="nanoseconds")
    assert compute_agreement(data.obsm["X_zinbwave"], data.obsm["truth"]) > 0.97


@pytest.mark.parametrize("orthogonal", [False, True])
def test_rebalancing_keeps_predictions(orthogonal):
    rng = np.random.default_rng(1)

    def simulate_axis(n, n_covariates, n_coefficients, copies):
        design = np.c_[np.ones(n), rng.normal(size=(n, n_covariates - 1))]
        return AxisParameters(design, rng.normal(size=(2, n, n_coefficients)), rng.normal(1, 1, (copies, n, 3)), 20 / n)

    before = Model(simulate_axis(30, 3, 2, 1), simulate_axis(20, 2, 3, 2), np.zeros(20))
    after = normalize_parameters(before, orthogonal=orthogonal)
    np.testing.assert_allclose(
        after.cells.build_left_factor() @ after.genes.build_right_factor(),
        before.cells.build_left_factor() @ before.genes.build_right_factor(),
    )
    assert after.cells.compute_penalty().sum() < before.cells.compute_penalty().sum()


def test_stored_parameters_give_the_stored_likelihood():
    data = simulate_counts(gc_effect=0.3)
    sam.tl.zinbwave(data, 2, covariates="batch", gene_covariates="gc", common_dispersion=False)
    x, v = (np.c_[np.ones(len(c)), c - c.mean()] for c in (data.obs["batch"], data.var["gc"]))
    predictors = [
        np.c_[x, data.obsm["X_zinbwave"]] @ data.varm[key].T + data.obsm[key] @ v.T
        for key in ("zinbwave_mu", "zinbwave_pi")
    ]
    expected = compute_scipy_log_likelihood(data.X, *predictors, data.var["zinbwave_theta"].to_numpy()).sum()
    assert data.uns["zinbwave_fit"]["log_likelihood"] == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_recovers_what_was_planted(seed):
    data = simulate_counts(seed=seed, gc_effect=0.5)
    sam.tl.zinbwave(data, 2, batch_key="batch", gene_covariates="gc", common_dispersion=False, weights=True)
    assert compute_agreement(data.obsm["X_zinbwave"], data.obsm["truth"]) > 0.97
    assert np.abs(np.corrcoef(data.obs["batch"], data.obsm["X_zinbwave"].T)[0, 1:]).max() < 0.25
    assert np.corrcoef(data.obsm["zinbwave_mu"][:, 1], data.obs["slope"])[0, 1] > 0.95
    assert np.corrcoef(np.log(data.var[["theta", "zinbwave_theta"]]).T)[0, 1] > 0.9
    assert data.layers["zinbwave_weights"][data.layers["dropout"]].mean() < 0.1
    assert (np.diff(data.uns["zinbwave_fit"]["trace"]) > 0).all()


def test_start_from_a_sample_of_cells(monkeypatch):
    monkeypatch.setattr(initialization, "_MAX_SAMPLE_SIZE", 60)
    data = simulate_counts()
    first, again = (sam.tl.zinbwave(data, 2, batch_key="batch", n_jobs=n, copy=True) for n in (1, 3))
    assert_same(first, again)
    assert compute_agreement(first.obsm["X_zinbwave"], data.obsm["truth"]) > 0.97


@pytest.mark.parametrize("common", [True, False])
def test_genes_outside_the_mask_get_real_weights(common):
    data, mask = simulate_counts(), np.arange(120) < 80
    options = {"batch_key": "batch", "common_dispersion": common}
    subset = sam.tl.zinbwave(data[:, mask], 2, copy=True, **options)
    everything = sam.tl.zinbwave(data, 2, weights=True, copy=True, **options)
    sam.tl.zinbwave(data, 2, mask_var=mask, weights=True, **options)
    np.testing.assert_allclose(data.obsm["X_zinbwave"], subset.obsm["X_zinbwave"], atol=1e-5)
    errors = np.abs(data.layers["zinbwave_weights"] - everything.layers["zinbwave_weights"])
    assert errors[(data.X == 0) & ~mask].mean() < 0.02
    theta = np.log(data.var.loc[~mask, ["theta", "zinbwave_theta"]])
    assert np.ptp(theta["zinbwave_theta"]) < 1e-12 if common else theta.corr().iloc[0, 1] > 0.9


def test_low_counts_separate_cell_types():
    data = simulate_cell_types(150, 200)
    sam.tl.zinbwave(data, 2)
    assert compute_agreement(data.obsm["X_zinbwave"], pd.get_dummies(data.obs["type"], drop_first=True)) > 0.9


def test_storage_does_not_matter(tmp_path):
    data = simulate_counts(40, 30)
    expected = sam.tl.zinbwave(data, 2, weights=True, copy=True)
    for kind in STORAGE:
        assert_same(sam.tl.zinbwave(convert_storage(data, kind), 2, weights=True, copy=True), expected)
    data.write_h5ad(tmp_path / "counts.h5ad")
    backed = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    sam.tl.zinbwave(backed, 2)
    np.testing.assert_array_equal(backed.obsm["X_zinbwave"], expected.obsm["X_zinbwave"])


@pytest.mark.parametrize("file_format", FORMATS)
def test_results_survive_saving(tmp_path, file_format):
    data = simulate_counts(40, 30)
    data.obs["type"] = pd.Categorical(["B", "T/NK"] * 20)
    sam.tl.zinbwave(data, 2, batch_key="type", weights=True, residuals=True)
    assert_same(write_and_read(data, tmp_path, file_format), data)


def test_reruns_and_key_added():
    data = simulate_counts(40, 30)
    sam.tl.zinbwave(data, 2, weights=True)
    sam.tl.zinbwave(data, 1, weights=True, key_added="other")
    sam.tl.zinbwave(data, 0)
    assert "zinbwave_weights" not in data.layers
    assert "X_zinbwave" not in data.obsm
    assert data.obsm["other"].shape == (40, 1)
    assert "other_weights" in data.layers


def test_finds_counts_and_refuses_logs():
    data = simulate_counts(40, 30)
    expected = sam.tl.zinbwave(data, 2, copy=True).obsm["X_zinbwave"]
    counts = data.X.copy()
    sc.pp.normalize_total(data)
    sc.pp.log1p(data)
    with pytest.raises(ValueError, match="needs counts"):
        sam.tl.zinbwave(data, 2)
    data.layers["counts"] = counts
    sam.tl.zinbwave(data, 2)
    np.testing.assert_array_equal(data.obsm["X_zinbwave"], expected)


@pytest.mark.parametrize("common", [True, False])
def test_degenerate_input_gives_finite_results(common):
    data = simulate_counts(14, 40)
    x = data.X
    x[:, 0], x[:, 1], x[:, 2], x[3, 2], x[4, 3] = 0, 7, 0, 1, 5e7
    x[0], x[1] = 0, x[2]
    data.obs["constant"], data.obs["huge"], data.obs["twin"] = 0.1, 1e7 * data.obs["slope"], data.obs["batch"]
    options = {"covariates": ["constant", "huge", "twin"], "batch_key": "batch", "common_dispersion": common}
    with pytest.warns(UserWarning, match="1 cells have no counts"):
        sam.tl.zinbwave(data, 3, weights=True, residuals=True, **options)
    for slot in (data.obsm, data.varm, data.layers):
        assert all(np.isfinite(values).all() for values in slot.values())
    assert not data.var["zinbwave_fitted"].iloc[0]
    assert (data.layers["zinbwave_weights"][:, 0] == 1).all()


def test_binary_and_constant_matrices():
    data = simulate_cell_types(90, 120, fold=12)
    data.X = (data.X > 2).astype(np.float32)
    sam.tl.zinbwave(data, 2)
    assert compute_agreement(data.obsm["X_zinbwave"], pd.get_dummies(data.obs["type"], drop_first=True)) > 0.8
    flat = sam.tl.zinbwave(ad.AnnData(np.full((12, 15), 3.0)), copy=True)
    assert np.abs(flat.obsm["X_zinbwave"]).max() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_comps": -1}, "n_comps"),
        ({"n_comps": 30}, "room for 29 factors"),
        ({"epsilon": 0}, "epsilon"),
        ({"weights": "w"}, "weights"),
        ({"covariates": "absent"}, r"obs\['absent'\] is missing"),
        ({"gene_covariates": "absent"}, r"var\['absent'\] is missing"),
        ({"batch_key": "slope"}, "too many to be batches"),
        ({"mask_var": ["0"]}, "2 genes"),
    ],
)
def test_bad_options_change_nothing(options, message):
    data = simulate_counts(40, 30)
    before = data.copy()
    with pytest.raises(ValueError, match=message):
        sam.tl.zinbwave(data, **options)
    assert_same(data, before)


def test_oversized_input_is_refused():
    with pytest.raises(ValueError, match="GB of memory"):
        sam.tl.zinbwave(ad.AnnData(sp.eye(400_000, format="csr")), weights=True)


def test_warns_when_max_iter_is_reached():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        sam.tl.zinbwave(simulate_counts(40, 30), 2, max_iter=1)


@pytest.mark.parametrize("kind", ["dense", "unsorted"])
def test_tiles_equal_the_dense_counts(kind):
    rng = np.random.default_rng(0)
    dense = rng.poisson(0.3, (70, 50)).astype(np.float32)
    matrix, gene_mask = Matrix.from_array(convert_storage(ad.AnnData(dense), kind).X, np.float32), np.arange(50) < 4
    cell_mask, n_detected = find_informative(matrix, gene_mask)
    np.testing.assert_array_equal(cell_mask, dense[:, :4].any(axis=1))
    counts, expected = load_counts(matrix, cell_mask, np.arange(2, 50), n_detected, np.uint16), dense[cell_mask, 2:]
    for rows in (slice(None), slice(5, 9), np.array([3, 4, 20])):
        np.testing.assert_array_equal(counts[rows, 7:30], expected[rows, 7:30])
        np.testing.assert_array_equal(counts.T[rows, 7:30], expected.T[rows, 7:30])
