"""tl.differential_expression, its table and its plot."""

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from anndata import AnnData
from helpers import assert_same, load_shared_data, read_reference

import scanpy_sam as sam

DESIGN = {"condition_key": "condition", "sample_key": "donor", "reference": "control"}


def simulate_study(*, paired=True, n_donors=8, donor_std=0.5, seed=0):
    """Types A and B in 16 samples. In A, treatment doubles the first 30 of 600 genes."""
    rng = np.random.default_rng(seed)
    sample = np.repeat(np.arange(2 * n_donors), 40)
    is_treated, donor, is_a = sample % 2 == 1, sample // 2 if paired else sample, np.arange(len(sample)) % 2 == 0
    means = rng.lognormal(0.5, 0.8, 600) * rng.lognormal(0, donor_std, (2 * n_donors, 600))[donor]
    means[is_treated & is_a, :30] *= 2
    obs = {"type": np.where(is_a, "A", "B"), "condition": np.where(is_treated, "treated", "control"), "donor": donor}
    return AnnData(sp.csr_matrix(rng.poisson(rng.gamma(5, means / 5)), dtype=np.float32), obs=obs)


def run_test(adata, groupby="type", **options):
    sam.tl.differential_expression(adata, groupby, **DESIGN | options)
    table = sam.get.differential_expression(adata)
    return table.assign(is_planted=(table["group"] == "A") & (table["names"].astype(int) < 30))


@pytest.mark.parametrize(("paired", "donor_std"), [(True, 0.5), (False, 0.2)])
def test_planted_genes_are_found_at_the_nominal_error_rate(paired, donor_std):
    adata = simulate_study(paired=paired, donor_std=donor_std)
    table = run_test(adata)
    planted, null = table[table["is_planted"]], table[~table["is_planted"]]
    assert (planted["pvals_adj"] < 0.05).sum() >= 27
    assert planted["logfoldchanges"].median() == pytest.approx(1, abs=0.1)
    assert 0.03 < (null["pvals"] < 0.05).mean() < 0.07
    assert adata.uns["differential_expression"]["comparisons"]["paired"].tolist() == [paired, paired]


def test_without_the_correction_it_equals_the_edger_and_voom_workflow():
    obs = read_reference("limma_designs/cells.csv", index_col=0)
    cluster = read_reference("limma/clusters.csv", index_col=0)["cluster"]
    adata = AnnData(read_reference("counts/counts.csv.gz", index_col=0).astype(float), obs=obs)
    adata.obs["condition"] = cluster.where(cluster.isin([1, 2]))
    options = {"sample_key": "donor", "reference": 1, "min_cells": 1, "check_rare": False}
    sam.tl.differential_expression(adata, None, condition_key="condition", **options)
    sam.tl.markers(adata, "condition", **options)  # which test_limma.py compares with R
    actual = sam.get.differential_expression(adata).set_index("names")
    expected = sam.get.markers(adata).set_index("names").loc[actual.index]
    assert len(actual) > 100
    for column in ("scores", "logfoldchanges", "pvals", "pvals_adj"):
        np.testing.assert_allclose(actual[column], expected[column], rtol=1e-6)


def test_pairing_equals_a_covariate_for_the_donor():
    adata = simulate_study()
    adata.obs["sample"], adata.obs["name"] = np.arange(adata.n_obs) // 40, adata.obs["donor"].astype(str)
    adata.obs["sex"] = np.where(adata.obs["donor"] < 3, "f", "m")  # aliased with the donors
    expected = run_test(adata, sample_key="sample", covariates="name")
    pd.testing.assert_frame_equal(run_test(adata), expected, rtol=1e-6)
    pd.testing.assert_frame_equal(run_test(adata, covariates="sex"), expected, rtol=1e-6)


def test_a_covariate_removes_an_unbalanced_batch_effect():
    adata, rng = simulate_study(paired=False, donor_std=0.1), np.random.default_rng(1)
    in_batch = adata.obs["donor"].isin([1, 3, 5, 7, 9, 11, 0, 2]).to_numpy()
    adata.obs["batch"] = np.where(in_batch, "x", "y")
    probabilities = np.where(in_batch[:, None], rng.uniform(0.3, 1, 600), rng.uniform(0.3, 1, 600))
    adata.X = rng.binomial(adata.X.toarray().astype(int), probabilities)
    adjusted, unadjusted = (run_test(adata, covariates=keys).query("~is_planted") for keys in ("batch", None))
    assert (adjusted["pvals"] < 0.05).mean() < 0.07 < (unadjusted["pvals"] < 0.05).mean()


def test_logarithms_give_the_results_of_their_counts():
    adata = simulate_study()
    expected = run_test(adata)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    pd.testing.assert_frame_equal(run_test(adata), expected, rtol=1e-6)


def test_a_third_condition_changes_no_other_comparison():
    adata = simulate_study()
    expected = run_test(adata[(adata.obs["donor"] < 5) | (adata.obs["condition"] == "control")].copy())
    adata.obs.loc[(adata.obs["donor"] >= 5) & (adata.obs["condition"] == "treated"), "condition"] = "other"
    assert set(run_test(adata)["condition"]) == {"treated", "other"}
    actual = sam.get.differential_expression(adata, condition="treated")
    np.testing.assert_array_equal(actual["pvals"], expected["pvals"])


def test_groups_with_too_few_samples_are_skipped_and_reported(caplog):
    adata = simulate_study()
    adata.obs.loc[(adata.obs["donor"] == 0) & (adata.obs["type"] == "B"), "type"] = "C"
    table = run_test(adata)
    assert set(table["group"]) == {"A", "B"}
    assert table.attrs["skipped"] == ["C"]
    assert "too few samples: 'C'" in caplog.text
    with pytest.raises(ValueError, match="not tested: too few samples"):
        sam.get.differential_expression(adata, "C")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_key": "condition"}, "at least 2 samples"),
        ({"covariates": "condition"}, "confounded"),
        ({"reference": "absent"}, "not a label"),
        ({"condition_key": "constant"}, "one condition"),
        ({"sample_key": "incomplete"}, "missing values"),
        ({"min_cells": 100}, "No group can be tested"),
        ({"groupby": "condition"}, "No group can be tested"),
        ({"min_samples": 1}, "min_samples"),
    ],
)
def test_untestable_designs_raise_and_change_nothing(options, message):
    adata = simulate_study(n_donors=3)
    adata.obs["constant"], adata.obs["incomplete"] = "x", adata.obs["donor"].where(adata.obs["donor"] > 0)
    before = adata.copy()
    with pytest.raises(ValueError, match=message):
        run_test(adata, **options)
    assert_same(adata, before)


def test_table_and_plot_follow_renamed_groups_and_raise_after_reclustering():
    adata = simulate_study()
    expected = run_test(adata).query("group == 'A' and pvals_adj < 0.01 and logfoldchanges > 0.5").head(5)
    adata.obs["type"] = adata.obs["type"].map({"A": "$T$", "B": "A"})
    actual = sam.get.differential_expression(adata, "$T$", pval_cutoff=0.01, log2fc_min=0.5, n_genes=5)
    assert actual["names"].tolist() == expected["names"].tolist()
    ax = sam.pl.volcano(adata, "$T$", n_genes=2, show=False)
    assert ax.get_title() == r"\$T\$"
    assert [text.get_text() for text in ax.texts][-2:] == expected["names"].tolist()[:2]
    assert sum(len(points.get_offsets()) for points in ax.collections) == len(
        sam.get.differential_expression(adata, "$T$")
    )
    adata.obs["type"] = np.arange(adata.n_obs) % 3
    with pytest.raises(ValueError, match="stale"):
        sam.get.differential_expression(adata)


def test_interferon_induces_isg15_in_every_tested_type():
    adata = load_shared_data("kang_pbmc")
    sam.tl.differential_expression(adata, "label", **DESIGN | {"reference": "ctrl"})
    table = sam.get.differential_expression(adata).query("names == 'ISG15'")
    assert len(table) == 9
    assert ((table["pvals_adj"] < 1e-6) & (table["logfoldchanges"] > 2)).all()
