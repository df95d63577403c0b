"""Results saved in format 1 open, and serve as they did. Every later release must pass this with the same file."""

import gzip

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from contract.calls import GENE_SETS, PROCEDURE, get_outcome
from helpers import assert_same, write_and_read
from stored.make_file import FILE, GETTERS

import scanpy_sam as sam
from scanpy_sam._methods.gam.storage import read_fit
from scanpy_sam._numerics.splines import evaluate_basis

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "format_1.h5ad"
    path.write_bytes(gzip.decompress(FILE.with_name("format_1.h5ad.gz").read_bytes()))
    return ad.read_h5ad(path)


@pytest.fixture
def adata(saved):
    return saved.copy()


def test_it_holds_all_that_its_record_lists(saved):
    record = saved.uns["scanpy_sam"]
    assert record["format"] == 1
    assert len(record["outputs"]) > 50
    assert [(slot, key) for slot, key, *_ in record["outputs"] if key not in getattr(saved, slot)] == []


@pytest.mark.parametrize("name", GETTERS)
def test_a_getter_gives_what_it_gave(adata, name):
    expected, actual = adata.uns["expected"][name], GETTERS[name](adata)
    assert_same(actual[expected.columns] if hasattr(expected, "columns") else actual, expected, **CLOSE)


def test_every_plot_draws(adata):
    for name in sorted(adata.uns["plots"]):
        if name != "pl.explore":
            assert get_outcome(name, adata), name


def test_the_explorer_opens(adata):
    assert get_outcome("pl.explore", adata)


def test_scanpy_reads_the_graph_and_the_markers(adata):
    sc.tl.diffmap(adata, n_comps=3)
    assert np.isfinite(adata.obsm["X_diffmap"]).all()
    best = adata.uns["expected"]["markers"].query("group == '0'")
    assert sc.get.rank_genes_groups_df(adata, "0")["names"][:3].tolist() == best["names"].tolist()


def test_reference_cells_are_projected_to_their_coordinates(saved):
    query = ad.AnnData(saved.X.copy(), obs=saved.obs[[]], var=saved.var[[]], uns={"log1p": saved.uns["log1p"]})
    sam.tl.project(query, saved, labels="cluster", pseudotime=True)
    coordinates, time = saved.obsm["X_sam"], saved.obs["slingshot_pseudotime"]
    assert_same(query.obsm["X_sam"], coordinates, atol=1e-3 * np.abs(coordinates).max())
    assert query.obs["slingshot_pseudotime"].corr(time) > 0.98
    assert (query.obs["cluster"].astype(str) == saved.obs["cluster"].astype(str)).mean() > 0.5


def test_scone_applies_its_procedures(adata, saved):
    for procedure, layer in {saved.uns["scone"]["scores"].index[0]: "scone", PROCEDURE: "applied"}.items():
        sam.pp.scone_apply(adata, procedure, key_added="again")
        assert_same(adata.layers["again"], saved.layers[layer], **CLOSE)


def test_the_recipe_starts_again_from_the_kept_input(adata, saved):
    sam.pp.recipe_sam(adata)
    assert_same(adata.X, saved.X, **CLOSE)
    kept, stored = ({key: each.layers[key] for key in each.layers if key is not None} for each in (adata, saved))
    assert_same(kept, stored)  # anndata 0.13 lists the recomputed X as layers[None]; the kept input is exact


def test_gene_sets_score_the_same_on_the_weights(adata, saved):
    sam.tl.gsea(adata, GENE_SETS, n_permutations=20)
    assert_same(*(each.uns["gsea"]["results"].set_index("names")["es"].to_dict() for each in (adata, saved)), **CLOSE)


def test_rsec_merges_again_and_continues_from_candidates(adata, saved):
    sam.tl.rsec_merge(adata, assign=False)
    assert_same(adata.obs["rsec"], saved.obs["rsec"])
    sam.tl.rsec_consensus(adata, key="candidates")
    assert_same(adata.obs["candidates_unmerged"], saved.obs["rsec_unmerged"])


def test_slingshot_continues_from_a_tree(adata, saved):
    sam.tl.slingshot_curves(adata, key_added="tree")
    assert sam.get.lineages(adata, key="tree") == sam.get.lineages(saved)
    assert adata.obs["tree_pseudotime"].corr(saved.obs["slingshot_pseudotime"]) > 0.98


def test_genes_are_tested_on_the_stored_trends(adata, saved):
    sam.tl.lineage_genes(adata, "association", key_added="again")
    columns = [0, 2, 3, 4]  # all but the fold change and its comparison, which are relative to the start since 0.3.0
    assert_same(adata.varm["again"][:, columns], saved.varm["gam_association"][:, columns], **CLOSE)
    assert_same(adata.varm["gam_association"], saved.varm["gam_association"])
    # Each fold change is the stored trend at one of the test's 30 pseudotimes, relative to its start.
    fit, genes = read_fit(saved), np.arange(saved.n_vars)
    bases = np.array([evaluate_basis(np.linspace(*span, 30), fit.curves.knots) for span in fit.curves.span])
    trends = np.einsum("ctk,gck->gct", bases, fit.get_values(genes))[genes, adata.varm["again"][:, 5].astype(int)]
    errors = (trends[:, 1:] - trends[:, :1]) / np.log(2) - adata.varm["again"][:, [1]]
    assert np.abs(errors).min(axis=1).max() < CLOSE["atol"]


def test_trends_are_fitted_on_the_stored_lineages_and_replace_the_old_tests(adata, saved, monkeypatch):
    # The stored size factors were estimated with a constant fraction; since 0.3.0 it decreases by iteration.
    monkeypatch.setattr("scanpy_sam._methods.gam.solver.size_factors._INFORMATION_FRACTIONS", [0.3] * 20)
    sam.tl.fit_gam(adata)
    assert_same(adata.obsm["gam_cells"], saved.obsm["gam_cells"], **CLOSE)
    assert "gam_association" not in adata.varm


def test_the_stored_size_factors_reproduce_the_stored_trends(adata, saved):
    sam.tl.fit_gam(adata, size_factors=saved.obsm["gam_cells"][:, 2])
    assert_same(adata.obsm["gam_cells"], saved.obsm["gam_cells"], **CLOSE)
    assert_same(adata.varm["gam_coefficients"], saved.varm["gam_coefficients"], **CLOSE)


def test_it_can_be_saved_again(saved, tmp_path):
    assert_same(write_and_read(saved, tmp_path, "h5ad"), saved)


def test_a_newer_format_is_rejected(adata):
    adata.uns["scanpy_sam"]["format"] = 1000
    with pytest.raises(ValueError, match="Upgrade"):
        sam.get.gene_weights(adata)
