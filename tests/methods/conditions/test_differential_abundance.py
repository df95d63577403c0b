"""tl.differential_abundance, its table and its plot."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy.stats import ttest_ind

import scanpy_sam as sam

DESIGN = {"condition_key": "condition", "sample_key": "donor", "reference": 0}


def build_adata(counts, donors=None):
    """Cells with these samples × types counts. Odd samples are in condition 1."""
    samples, types = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    obs = {"type": types, "condition": samples % 2, "donor": samples if donors is None else donors[samples]}
    return AnnData(obs=pd.DataFrame(obs, index=np.arange(len(types)).astype(str)))


def simulate_counts(rng, fold_change, n_types=8, donor_std=0.0):
    abundance = np.linspace(1, 4, n_types) * rng.lognormal(0, 0.2, (12, n_types))
    abundance *= np.repeat(rng.lognormal(0, donor_std, (6, n_types)), 2, axis=0)
    abundance[1::2, -1] *= fold_change
    return rng.multinomial(400, abundance / abundance.sum(axis=1, keepdims=True))


def run_test(adata, **options):
    sam.tl.differential_abundance(adata, "type", **DESIGN | options)
    return sam.get.differential_abundance(adata)


@pytest.mark.parametrize("fold_change", [1, 5])
def test_one_expanding_type_leaves_the_others_at_the_nominal_rate(fold_change):
    rng = np.random.default_rng(0)
    table = pd.concat([run_test(build_adata(simulate_counts(rng, fold_change))) for _ in range(50)])
    assert 0.02 < (table.query("group != '7'")["pvals"] < 0.05).mean() < 0.085
    assert table.query("group == '7'")["logfoldchanges"].mean() == pytest.approx(np.log2(fold_change), abs=0.12)
    assert (table.query("group == '7'")["pvals_adj"] < 0.05).mean() == pytest.approx(float(fold_change > 1), abs=0.1)


def test_pairing_removes_the_variation_between_donors():
    counts = simulate_counts(np.random.default_rng(1), 2.5, donor_std=0.9)
    paired, unpaired = (run_test(build_adata(counts, donors)) for donors in (np.arange(12) // 2, None))
    assert paired.query("pvals_adj < 0.05")["group"].tolist() == ["7"]
    assert unpaired["pvals_adj"].min() > 0.05


def test_two_types_give_the_t_test_of_their_log_ratio():
    counts = 10 * simulate_counts(np.random.default_rng(2), 1.3, n_types=2)
    log_ratios = np.log2(counts[:, 1] / counts[:, 0])
    row = run_test(build_adata(counts)).set_index("group").loc["1"]
    assert row["scores"] == pytest.approx(ttest_ind(log_ratios[1::2], log_ratios[::2]).statistic, rel=0.01)
    assert row["pvals"] == pytest.approx(ttest_ind(log_ratios[1::2], log_ratios[::2]).pvalue, rel=0.05)
    assert row["proportion"] == pytest.approx(counts[1::2, 1].mean() / 4000)


def test_a_covariate_explains_a_difference():
    rng = np.random.default_rng(3)
    age = np.arange(12) % 2 + rng.normal(0, 0.4, 12)
    counts = simulate_counts(rng, 1)
    counts[:, 0] = counts[:, 0] * np.exp(1.5 * age)
    adata = build_adata(counts)
    adata.obs["age"] = age[adata.obs["donor"]]
    adjusted, unadjusted = (run_test(adata, covariates=keys).set_index("group") for keys in ("age", None))
    assert unadjusted.loc["0", "pvals"] < 0.05 < adjusted.loc["0", "pvals"]


def test_a_type_of_one_sample_is_skipped_and_one_of_one_condition_is_found():
    counts = simulate_counts(np.random.default_rng(4), 1)
    counts[1:, 0] = counts[::2, 1] = 0
    table = run_test(build_adata(counts))
    assert table.attrs["skipped"] == ["0"]
    assert table.query("pvals_adj < 0.01 and logfoldchanges > 3")["group"].tolist() == ["1"]
    with pytest.raises(ValueError, match="no other group"):
        run_test(build_adata(counts[:, 2:3]))


def test_plot_draws_each_sample_and_marks_significant_types():
    counts = simulate_counts(np.random.default_rng(5), 5)
    adata = build_adata(counts, np.arange(12) // 2)
    run_test(adata)
    ax = sam.pl.composition(adata, groups=[7, 0], fdr=0.01, show=False)
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 1], counts[::2, [7, 0]].ravel() / 4)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["7", "0"]
    assert len(ax.texts) == 1
    assert len(ax.lines) == 12
