"""tl.gsea on the signed scores of tests, whose gene sets are correlated."""

import numpy as np
import pytest
from anndata import AnnData
from scipy.stats import ttest_ind

import scanpy_sam as sam

N_SETS, SET_SIZE = 40, 15
SETS = {f"set{index}": (index * SET_SIZE + np.arange(SET_SIZE)).astype(str) for index in range(N_SETS)}
DESIGN = {"condition_key": "condition", "sample_key": "donor", "reference": 0}


def simulate_programs(by_donor):
    """Each set shares a random factor. With condition or time, set0 rises and set1 falls."""
    rng, donors = np.random.default_rng(0), np.arange(320) % 16
    factors = rng.normal(0, 0.15, (16, N_SETS))[donors] if by_donor else rng.normal(0, 0.4, (320, N_SETS))
    factors[:, :2] += np.outer(donors % 2, [0.8, -0.8])
    counts = rng.poisson(rng.lognormal(1, 0.5, N_SETS * SET_SIZE) * np.exp(np.repeat(factors, SET_SIZE, axis=1)))
    return AnnData(counts, obs={"condition": donors % 2, "donor": donors, "time": (donors % 2 + rng.random(320)) / 2})


def compute_bottom_leading_edge(table, members):
    """The ``members`` after the trough of the weighted running sum, by the definition of GSEA."""
    table = table[table["scores"] != 0].set_index("names")
    is_signed = (table["scores"] < 0).any()
    scores = (table["scores"] * (1 if is_signed else np.sign(table["logfoldchanges"]))).sort_values(ascending=False)
    is_member, weights = scores.index.isin(members), scores.abs().to_numpy()
    steps = np.where(is_member, weights / weights[is_member].sum(), -1 / np.sum(~is_member))
    return set(scores.index[steps.cumsum().argmin() + 1 :]) & set(members)


@pytest.mark.parametrize("ranking", ["markers", "differential_expression", "lineage_genes"])
def test_planted_sets_are_found_and_correlated_null_sets_are_not(ranking):
    adata = simulate_programs(by_donor=ranking == "differential_expression")
    if ranking == "markers":
        sam.tl.markers(adata, "condition", reference=0)
    elif ranking == "differential_expression":
        sam.tl.differential_expression(adata, None, **DESIGN)
    else:
        sam.tl.fit_gam(adata, "time")
        sam.tl.lineage_genes(adata)
    sam.tl.gsea(adata, SETS, ranking=ranking)
    table = adata.uns["gsea"]["results"].set_index("names")
    assert set(table.index[:2]) == {"set0", "set1"}
    assert table.loc["set0", "scores"] > 2 > -2 > table.loc["set1", "scores"]
    leading_edge = set(table.loc["set1", "leading_edge"].split(";"))
    assert leading_edge == compute_bottom_leading_edge(getattr(sam.get, ranking)(adata), SETS["set1"])
    assert len(leading_edge) >= 0.8 * SET_SIZE
    assert (table["pvals"][2:] < 0.05).sum() <= 4
    # A test that takes the genes as independent rejects many of the same sets.
    genes = getattr(sam.get, ranking)(adata).set_index("names")["logfoldchanges"].drop([*SETS["set0"], *SETS["set1"]])
    assert np.mean([ttest_ind(genes[names], genes).pvalue < 0.05 for names in list(SETS.values())[2:]]) > 0.25
    assert sam.pl.gsea(adata, show=False).get_xlim()[0] < table["scores"].min()
    assert sam.pl.gsea(adata, "set1", show=False).lines[0].get_ydata().min() == pytest.approx(
        table["es"]["set1"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("marker_options", "options", "message"),
    [
        ({}, {}, "Pass group="),
        ({"n_genes": 10}, {"group": 0}, "without n_genes"),
        ({"contrast": "F"}, {}, "signed score"),
        ({}, {"condition": 1}, "needs ranking='differential_expression'"),
        ({}, {"gam_key": "other"}, "needs ranking='lineage_genes'"),
        ({}, {"ranking": "differential_expression"}, "sam.tl.differential_expression"),
    ],
)
def test_an_ambiguous_or_incomplete_ranking_raises(marker_options, options, message):
    adata = simulate_programs(by_donor=False)
    sam.tl.markers(adata, "condition", **marker_options)
    with pytest.raises(ValueError, match=message):
        sam.tl.gsea(adata, SETS, **{"ranking": "markers"} | options)
