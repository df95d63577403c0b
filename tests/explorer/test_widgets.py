"""The controls, driven from Python."""

import asyncio

import numpy as np
import pytest
from helpers import assert_same

import scanpy_sam as sam

pytest.importorskip("jscatter")


@pytest.fixture(scope="module")
def fitted():
    adata = sam.datasets.batches(150, 100)
    sam.tl.sam(adata)
    return adata


@pytest.fixture
def explorer(fitted):
    explorer = sam.pl.explore(fitted.copy())
    explorer.panels["Sam"].umap.value = False
    return explorer


def press_button(widget, label):
    if getattr(widget, "description", None) == label:
        assert not widget.disabled
        widget.click()
        return True
    return any(press_button(child, label) for child in getattr(widget, "children", ()))


def send_acknowledgement(explorer):
    """Answer as the browser does when it has drawn."""
    explorer.canvas.bridge.drawn = explorer.canvas.bridge.sent


def test_the_last_of_several_quick_choices_is_drawn(explorer):
    send_acknowledgement(explorer)
    for index in range(3):
        explorer.panels["Colour"].genes.index = index
    assert explorer.canvas.bridge.sent == 1
    send_acknowledgement(explorer)
    np.testing.assert_array_equal(explorer.canvas.plot.points[:, 2], explorer.session.picture.coloring.codes)


def test_a_lost_acknowledgement_does_not_freeze_the_plot(explorer, monkeypatch):
    monkeypatch.setattr("scanpy_sam._explorer.widgets.canvas._ACKNOWLEDGEMENT_TIMEOUT", 0)
    send_acknowledgement(explorer)

    async def pick_genes_without_acknowledgement():
        for index in range(2):
            explorer.panels["Colour"].genes.index = index
        assert not np.array_equal(explorer.canvas.plot.points[:, 2], explorer.session.picture.coloring.codes)
        for _ in range(20):
            await asyncio.sleep(0)

    asyncio.run(pick_genes_without_acknowledgement())
    np.testing.assert_array_equal(explorer.canvas.plot.points[:, 2], explorer.session.picture.coloring.codes)
    assert explorer.canvas.bridge.sent == 4  # the first attempt and three retries


def test_a_lasso_around_cells_that_have_gone_is_ignored(explorer):
    send_acknowledgement(explorer)
    explorer.canvas.plot.selection = np.arange(50, 150, dtype=np.uint32)
    assert press_button(explorer, "Rerun SAM on these cells")
    explorer.canvas.plot.selection = np.arange(10, dtype=np.uint32)
    send_acknowledgement(explorer)
    assert len(explorer.selection) == len(explorer.canvas.plot.selection) == 0
    assert len(explorer.canvas.plot.points) == 100


def test_settings_clusters_and_scone(explorer, fitted):
    panels = explorer.panels
    panels["Sam"].controls["n_neighbors"].value = 11
    panels["Scone"].batch.value = "batch"
    for label in (
        "HDBSCAN",
        "Rerun SAM",
        "Run RSEC",
        "Run scone",
        "Biplot",
        "Apply and rerun SAM",
        "Show the hierarchy",
    ):
        assert press_button(explorer, label)
        assert "#b00020" not in explorer.status.value, explorer.status.value
    panels["Clusters"].cutoff.value = 0.5
    assert "sam.tl.sam(view, n_neighbors=11, layer='scone')" in explorer.script.value
    assert explorer.to_adata().uns["rsec"]["merge"]["cutoff"] == 0.5
    assert_same(explorer.session.workspace.adata, fitted)
    panels["Save"].overwrite.value = True
    assert press_button(explorer, "Save results to adata")
    assert_same(explorer.session.workspace.adata, explorer.to_adata())


def test_leiden(explorer):
    pytest.importorskip("igraph")
    counts = []
    for resolution in (0.2, 5):
        explorer.panels["Clusters"].resolution.value = resolution
        assert press_button(explorer, "Leiden")
        counts.append(len(explorer.panels["Lineages"].root.options))
    assert counts[0] < counts[1] == explorer.to_adata().obs["leiden"].nunique()


def test_errors_show_as_text(explorer):
    explorer.selection = [0, 1, 2]
    explorer.panels["Selection"].column.value = "<b></b>"
    assert press_button(explorer, "Save label to adata")
    assert "&lt;b&gt;&lt;/b&gt;" in explorer.status.value


def test_the_hierarchy_is_cut_at_each_level_and_keeps_unassigned_cells(fitted):
    adata = fitted.copy()
    adata.obs["halves"] = (adata.obs["bio"].astype(str) + np.array(["a", "b"] * 75)).mask(np.arange(150) < 5)
    sam.tl.rsec_merge(adata, "halves", cutoff=0.123, assign=False)
    explorer = sam.pl.explore(adata)
    panel = explorer.panels["Clusters"]
    assert (panel.cutoff.value, panel.cutoff.readout, panel.level.label) == (0.123, True, "custom")
    for control, value, options in (
        (panel.cutoff, 0.0, {"cutoff": 0.0}),
        (panel.level, "subtypes", {"level": "subtypes"}),
        (panel.count, 2, {"level": 2}),
    ):
        control.value = value
        expected = sam.tl.rsec_merge(adata, **options, assign=False, copy=True).obs["rsec"]
        assert_same(explorer.to_adata().obs["rsec"], expected)
        assert expected.isna().sum() >= 5
    assert not panel.cutoff.readout


def test_confounded_procedures_are_marked(fitted):
    adata = fitted.copy()
    sam.pp.scone(adata, batch_key="batch", scalings=["total"], qc_keys=None)
    scores = adata.uns["scone"]["scores"]
    scores["confounded"] = np.arange(len(scores)) > 0
    options = sam.pl.explore(adata).panels["Scone"].procedures.options
    assert ["[confounded]" in label for label, _ in options] == scores["confounded"].tolist()
