"""The explorer's actions, without widgets."""

import importlib
import io

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import assert_same, simulate_cell_types, to_dense, write_and_read

import scanpy_sam as sam
from scanpy_sam._explorer.session import Session

ODD = '<b>it\'s "x"</b> $a\\'


@pytest.fixture(scope="module")
def fitted():
    adata = simulate_cell_types(240, 200)
    adata.var_names = [ODD, *adata.var_names[1:]]
    sam.tl.sam(adata, n_comps=10)
    return adata


@pytest.fixture
def adata(fitted):
    return fitted.copy()


def select_first_type(adata):
    return (adata.obs["type"] == adata.obs["type"].iloc[0]).to_numpy()


def run_script(session, adata):
    variables = {"adata": adata}
    exec(session.code, variables)
    plt.close("all")
    return variables


def test_gene_colours_follow_the_matrix(adata):
    session = Session(adata, color=ODD)
    counts = to_dense(adata.X)
    assert np.corrcoef(session.picture.coloring.codes, counts[:, 0])[0, 1] > 0.999
    session.show(averaged=True)
    logs = np.log1p(counts[:, 0] / counts.sum(axis=1) * np.median(counts.sum(axis=1)))
    expected = (logs + logs[adata.obsp["distances"].indices.reshape(240, -1)].sum(axis=1)) / 20
    assert np.corrcoef(session.picture.coloring.codes, expected)[0, 1] > 0.999
    np.testing.assert_allclose(run_script(session, adata)["values"], expected, rtol=1e-4)


@pytest.mark.parametrize(
    "values",
    [[np.nan, 1.0, np.inf], [7, 7, 7], [True, False, True], ["a", None, " "], [None] * 3, [np.nan] * 3],
    ids=str,
)
def test_any_column_can_colour(adata, values):
    adata.obs["x"] = values * 80
    coloring = Session(adata, color="x").picture.coloring
    missing = [value in {None, " ", np.inf} or value != value for value in values]
    assert (coloring.codes == len(coloring.palette) - 1).tolist() == missing * 80


def test_genes_of_scaled_data_come_from_raw(adata):
    sc.pp.log1p(adata)
    adata.raw, logs = adata.copy(), to_dense(adata.X)
    adata.X = logs.copy()
    adata = adata[:, :50].copy()
    sc.pp.scale(adata)
    session = Session(adata)
    for position in (3, 150):
        gene = adata.raw.var_names[position]
        assert session.search_genes(gene).index[0] == gene
        session.show(color=gene, is_gene=True, averaged=False)
        np.testing.assert_allclose(run_script(session, adata)["values"], logs[:, position])
        session.show(averaged=True)
        assert run_script(session, adata)["values"].std() < logs[:, position].std()


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_genes_that_share_a_name_are_averaged(adata):
    adata.var_names = ["twin", "twin", *adata.var_names[2:]]
    session = Session(adata, color="Twin")
    np.testing.assert_allclose(run_script(session, adata)["values"], to_dense(adata.X)[:, :2].mean(axis=1))
    assert "mean of 2" in session.picture.coloring.title


def test_embeddings_keep_their_shape(adata):
    adata.obsm["spatial"] = pd.DataFrame({"x": np.arange(240.0), "y": np.arange(240) / 2}, index=adata.obs_names)
    adata.obsm["spatial"].iloc[5] = np.nan
    session = Session(adata, "spatial")
    np.testing.assert_allclose(session.picture.points[[0, 5, -1]], [[-1, -0.5], [np.nan, np.nan], [1, 0.5]])
    session.show(basis="sam", dimensions=(3, 2))
    assert np.corrcoef(session.picture.points[:, 0], adata.obsm["X_sam"][:, 3])[0, 1] > 0.9999
    session.rerun_sam(n_comps=3, umap=False)
    assert session.display.dimensions == (0, 1)


def test_genes_are_listed_by_weight_and_searched_as_text(adata):
    session = Session(adata)
    assert session.search_genes(limit=20).index.tolist() == adata.var.sort_values("sam_rank").index[:20].tolist()
    assert session.search_genes(" $A\\").index.tolist() == [ODD]
    assert session.search_genes(adata.var_names[1].upper()).index[0] == adata.var_names[1]
    assert session.search_genes("(").empty


def test_markers_of_a_selection_are_the_planted_ones(adata):
    session, cells = Session(adata), select_first_type(adata)
    session.select_cells(adata.obs_names[cells])
    session.find_markers()
    best = adata[:, session.markers.table["names"][:10]].to_df()
    assert (best[cells].mean() > 2 * best[~cells].mean()).all()
    pd.testing.assert_frame_equal(run_script(session, adata)["markers"], session.markers.table)


def test_the_code_reproduces_the_work_and_adata_stays(adata, fitted):
    session = Session(adata)
    session.rerun_sam(n_neighbors=12, umap=False)
    session.cluster_cells("hdbknn")
    session.select_cells(~select_first_type(adata))
    session.rerun_selection(umap=False)
    session.cluster_cells("hdbknn", min_cluster_size=15)
    assert_same(adata, fitted)

    direct = fitted[~select_first_type(adata)].copy()
    sam.tl.sam(direct, n_neighbors=12, n_comps=10)
    np.testing.assert_array_equal(session.data.obsm["X_sam"], direct.obsm["X_sam"])
    session.show(color=None)  # Scanpy stores the colours of what it plots
    variables = run_script(session, adata)
    assert_same(variables["subset1"], session.to_adata())
    with pytest.raises(ValueError, match=r"would discard.*hdbknn"):
        session.leave_subset()
    session.leave_subset(discard=True)
    assert_same(variables["view"], session.to_adata())
    assert len(session.picture.points) == len(session.selection) == 240


def test_a_large_selection_is_written_compactly():
    rng = np.random.default_rng(0)
    adata = ad.AnnData(np.zeros((9001, 2)), obsm={"X_umap": rng.normal(size=(9001, 2))})
    fresh, cells, session = adata.copy(), rng.random(9001) < 0.5, Session(adata)
    session.select_cells(cells)
    session.save_label("picked", "yes")
    assert len(session.code) < 3000
    run_script(session, fresh)
    np.testing.assert_array_equal(fresh.obs["picked"].notna(), cells)


def test_a_rerun_keeps_the_options_of_the_fit(adata):
    adata.layers["counts"], adata.X = adata.X, np.zeros(adata.shape)
    adata.obs["batch"] = ["a", "b"] * 120
    sam.tl.sam(adata, layer="counts", batch_key="batch", mask_var=np.arange(200) < 150, metric="euclidean", n_comps=8)
    session = Session(adata)
    session.rerun_sam(umap=False)
    assert_same(session.to_adata(), adata)


def test_undo_and_failure_leave_the_state(adata):
    session = Session(adata)
    code = session.code
    with pytest.raises(ValueError, match="n_neighbors"):
        session.rerun_sam(n_neighbors=1)
    session.cluster_cells("hdbknn")
    session.select_cells(~select_first_type(adata))
    session.rerun_selection(umap=False)
    session.undo_step()
    assert (session.data.n_obs, session.display.color) == (240, "hdbknn")
    session.undo_step()
    assert session.code == code
    assert_same(session.to_adata(), adata)


def test_labels_from_nested_subsets_reach_the_right_cells(adata, fitted, tmp_path):
    session = Session(adata)
    for cells in (np.arange(40, 240), np.arange(0, 200, 2)):
        session.select_cells(cells)
        session.rerun_selection(umap=False)
    session.select_cells([0, 1])
    session.save_label("picked", ODD)
    session.select_cells([1, 2])
    with pytest.raises(ValueError, match="another label"):
        session.save_label("picked", "T/NK")
    session.save_label("picked", "T/NK", overwrite=True)
    session.cluster_cells("hdbknn")
    session.save_column("fine")
    assert adata.obs["picked"].dropna().to_dict() == dict(
        zip(adata.obs_names[40:46:2], [ODD, "T/NK", "T/NK"], strict=True)
    )
    assert adata.obs["fine"].dropna().to_dict() == session.data.obs["hdbknn"].to_dict()
    session.leave_subset(discard=True)
    session.leave_subset()
    assert session.data.obs["picked"].equals(adata.obs["picked"])
    assert_same(run_script(session, fitted.copy())["adata"], adata)
    assert write_and_read(adata, tmp_path, "h5ad").obs["picked"].count() == 3


def test_saving_results_asks_before_replacing(adata, fitted):
    session = Session(adata)
    session.cluster_cells("hdbknn")
    session.workspace.save_results(overwrite=False)
    saved = adata.copy()
    session.rerun_sam(n_neighbors=12, umap=False)
    with pytest.raises(ValueError, match=r"would replace.*X_sam"):
        session.workspace.save_results(overwrite=False)
    assert_same(adata, saved)
    session.workspace.save_results(overwrite=True)
    direct = sam.tl.hdbknn(fitted, copy=True)
    sam.tl.sam(direct, n_neighbors=12, n_comps=10)
    assert_same(adata, direct)
    assert_same(run_script(session, fitted.copy())["adata"], direct)


def test_saving_refuses_an_object_that_has_moved_on(adata):
    session = Session(adata)
    session.cluster_cells("hdbknn")
    sam.tl.markers(adata, "type")
    with pytest.raises(ValueError, match="other results"):
        session.workspace.save_results(overwrite=True)
    session.select_cells([0])
    adata.obs_names = adata.obs_names[::-1]
    with pytest.raises(ValueError, match="cells of adata have changed"):
        session.save_label("picked", "a")


def test_lineages_and_trends():
    adata = sam.datasets.branching(300, 100)
    sam.tl.sam(adata)
    session = Session(adata)
    session.find_lineages("cluster", "0")
    assert np.corrcoef(session.picture.coloring.codes, adata.obs["true_time"])[0, 1] > 0.8
    assert len(session.picture.curves) == len(sam.get.lineages(session.data))
    session.show_trends()
    assert adata.var.loc[session.ranking["names"][:10], "true_changing"].all()
    pd.testing.assert_frame_equal(sam.get.lineage_genes(run_script(session, adata)["view"]), session.ranking)
    assert_same(pd.read_csv(io.BytesIO(session.export_table("lineage_genes")))["names"], session.ranking["names"])
    session.show_trends(adata.var_names[0])
    assert session.report.figure.startswith(b"\x89PNG")
    assert not plt.get_fignums()


def test_merge_cutoff(adata):
    adata.obs["halves"] = [f"{label}{i % 2}" for i, label in enumerate(adata.obs["type"])]
    sam.tl.rsec_merge(adata, "halves")
    session = Session(adata)
    for cutoff, count in ((0.0, 6), (1.0, 1), (0.05, 3)):
        session.merge_clusters(cutoff)
        assert (session.merge_cutoff, len(session.picture.coloring.labels)) == (cutoff, count)


def test_scone_procedures():
    adata = sam.datasets.batches(90, 100)
    sam.pp.scone(adata, batch_key="batch", scalings=["total", "tmm"])
    sam.tl.sam(adata)
    session = Session(adata)
    worst = session.procedures.index[-1]
    session.use_procedure(worst, umap=False)
    sam.pp.scone_apply(adata, worst)
    sam.tl.sam(adata, layer="scone")
    assert_same(session.to_adata(), adata)


def test_scone_needs_no_qc_measures(adata):
    session = Session(adata)
    session.rank_procedures()
    sam.pp.scone(adata)
    pd.testing.assert_series_equal(session.procedures["score"], adata.uns["scone"]["scores"]["score"])


def test_results_under_other_keys_are_found_and_continued():
    adata = sam.datasets.branching(200, 100)
    sam.pp.scone(adata, scalings=["total", "tmm"], key_added="norm")
    sam.tl.sam(adata, n_neighbors=12, key_added="fit")
    sam.tl.rsec_merge(adata, "cluster", use_rep="X_fit", cutoff=0.0, key_added="types")
    sam.tl.slingshot(adata, "cluster", use_rep="X_fit", start="0", key_added="fates")
    adata.obsm["X_pca"] = np.zeros((200, 5))
    session = Session(adata)
    assert (session.display.basis, session.merge_cutoff) == ("X_fit", 0)
    assert len(session.picture.curves) == len(sam.get.lineages(adata, key="fates"))
    assert session.search_genes().index[0] == adata.var["fit_rank"].idxmin()
    session.show(color="gene0", is_gene=True, averaged=True)
    session.show_trends("gene0")
    session.use_procedure(procedure := session.procedures.index[-1], umap=False)
    session.find_lineages("cluster", "1")
    session.merge_clusters(1.0)
    sam.pp.scone_apply(adata, procedure, key="norm")
    sam.tl.sam(adata, n_neighbors=12, layer="norm", key_added="fit")
    sam.tl.slingshot(adata, "cluster", use_rep="X_fit", start="1", key_added="fates")
    sam.tl.rsec_merge(adata, cutoff=1.0, key="types")
    assert_same(session.to_adata(), adata)


def test_records_of_other_tools_are_not_taken_for_results(adata):
    sam.tl.markers(adata, "type")
    adata.uns["notes"] = {"merge": True, "consensus": "yes", "scores": [1, 2]}
    session = Session(adata)
    assert (len(session.procedures), session.merge_cutoff, session.keys.rsec) == (0, None, None)


def test_the_fit_on_display_is_the_one_in_use(adata):
    sam.tl.sam(adata, mask_var=adata.var["sam_rank"] > 3, key_added="late")
    session = Session(adata)
    for basis, ranks in ((None, "sam_rank"), ("X_late", "late_rank"), ("X_sam", "sam_rank")):
        session.show(basis=basis or session.display.basis)
        assert session.search_genes().index[0] == adata.var[ranks].idxmin()


def test_backed_data(adata, tmp_path):
    adata.raw = adata
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    sessions = [Session(data, color=ODD) for data in (adata, backed)]
    np.testing.assert_array_equal(*(session.picture.coloring.codes for session in sessions))
    for session in sessions:
        session.select_cells(~select_first_type(adata))
        session.find_markers()
        session.rerun_selection(umap=False)
    np.testing.assert_allclose(*(session.data.var["sam_weight"] for session in sessions), atol=1e-4)
    backed.file.close()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda s: Session(ad.AnnData(np.ones((3, 3)))), "no embedding"),
        (lambda s: Session(s.data, color="nothing"), "neither a column"),
        (lambda s: Session(s.data, layer="nothing"), "layer"),
        (lambda s: s.show(basis="umap"), "basis"),
        (lambda s: s.show(dimensions=(0, 10)), "only 10 columns"),
        (lambda s: s.select_cells(["nobody"]), "not on display"),
        (lambda s: s.select_cells([240]), "240 cells"),
        (lambda s: s.rerun_selection(), "at least 3"),
        (lambda s: s.save_label("a/b", "x"), "without '/'"),
        (lambda s: s.save_label("a", " "), "Type a label"),
        (lambda s: s.save_label("type", "x"), "Name another column"),
        (lambda s: (s.cluster_cells("hdbknn"), s.show(color="hdbknn_outlier"), s.save_column("type")), "exists"),
        (lambda s: s.show_trends(), "no lineages"),
        (lambda s: s.leave_subset(), "All cells"),
        (lambda s: s.undo_step(), "nothing to undo"),
    ],
)
def test_bad_input(adata, fitted, action, message):
    session = Session(adata)
    session.select_cells([0, 1])
    with pytest.raises(ValueError, match=message):
        action(session)
    assert_same(adata, fitted)


def test_a_missing_extra_says_how_to_install_it(adata, monkeypatch):
    monkeypatch.setattr(importlib.import_module("scanpy_sam._explorer"), "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install.*\[explore\]"):
        sam.pl.explore(adata)


@pytest.fixture(scope="module")
def with_lineages():
    adata = sam.datasets.branching(300, 100)
    sam.tl.sam(adata)
    sam.tl.hdbknn(adata)
    return adata


def list_lineage_keys(adata):
    slots = (adata.obs, adata.var, adata.obsm, adata.varm, adata.uns)
    return [key for slot in slots for key in slot if key.startswith(("slingshot", "gam"))]


@pytest.mark.parametrize(
    "change",
    [
        lambda session: session.cluster_cells("hdbknn", min_cluster_size=5, smooth=False),
        lambda session: session.rerun_sam(n_neighbors=12, umap=False),
        lambda session: (session.select_cells(np.arange(200)), session.rerun_selection(umap=False)),
    ],
    ids=["clusters", "embedding", "subset"],
)
def test_outdated_lineages_and_their_genes_are_removed(with_lineages, change):
    session = Session(with_lineages.copy())
    session.find_lineages("hdbknn", "0")
    session.show_trends()
    session.rank_procedures()  # an unrelated step
    assert session.has_lineages and len(session.ranking)
    change(session)
    assert (session.has_lineages, session.ranking, session.picture.curves) == (False, None, [])
    assert list_lineage_keys(session.data) == []
    assert list_lineage_keys(run_script(session, with_lineages.copy())[session.name]) == []


def test_lineages_from_a_cell_equal_the_direct_call_under_any_key():
    adata = sam.datasets.branching(300, 100)
    root = adata.obs["true_time"].idxmin()
    expected = sam.tl.slingshot(sam.tl.sam(adata, copy=True), root_cell=root, copy=True)
    sam.tl.sam(adata, key_added="fit")
    session = Session(adata)
    session.select_cells([root])
    session.find_lineages_from_selection()
    assert_same(session.data.obs["slingshot_pseudotime"], expected.obs["slingshot_pseudotime"])
    session.show_trends()
    session.workspace.save_results(overwrite=False)
    pd.testing.assert_frame_equal(sam.get.lineage_genes(adata), session.ranking)


def test_a_nested_subset_does_not_replace_its_parents_column(adata):
    session = Session(adata)
    for n_cells in (200, 100):
        session.select_cells(np.arange(n_cells))
        session.rerun_selection(umap=False)
        session.cluster_cells("hdbknn")
    with pytest.raises(ValueError, match="exists"):
        session.save_column("hdbknn")
    assert "hdbknn" not in adata.obs
    session.save_column("hdbknn", overwrite=True)
    assert adata.obs["hdbknn"].count() == 100


def test_saving_to_a_view_is_refused(adata):
    session = Session(adata[:200])
    session.cluster_cells("hdbknn")
    session.select_cells([0])
    for save in (
        lambda: session.workspace.save_results(overwrite=True),
        lambda: session.save_column("fine"),
        lambda: session.save_label("picked", "a"),
    ):
        with pytest.raises(ValueError, match="is a view"):
            save()
    assert session.to_adata().obs["hdbknn"].count() == 200
