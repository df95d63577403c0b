"""Slingshot's figures."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import assert_same, write_and_read
from matplotlib.colors import to_hex
from scipy import sparse
from scipy.spatial.distance import cdist

import scanpy_sam as sam

PLOTS = ["slingshot_tree", "slingshot_curves", "lineage_order"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def get_drawn_curves(ax):
    return [line.get_xydata() for line in ax.lines if len(line.get_xydata()) > 50]


@pytest.mark.parametrize("plot", PLOTS)
def test_plots_keep_colours_and_text_after_saving_and_subsetting(plot, fork, tmp_path):
    names = [r"$\nope$", "_2", "3", "4", "5", "6", "7"]
    fork.obs["cluster"] = pd.Categorical.from_codes(fork.obs["cluster"] - 1, names)
    fork.uns["cluster_colors"] = [f"#0000{i}0" for i in range(7)]
    sam.tl.slingshot(fork, "cluster", start=names[0], n_bootstraps=2)
    part = write_and_read(fork, tmp_path, "h5ad")[fork.obs["cluster"] != "5"].copy()
    before = part.copy()
    ax = getattr(sam.pl, plot)(part, show=False)
    ax.figure.canvas.draw()
    drawn = {to_hex(color) for points in ax.collections for color in points.get_facecolors()}
    assert drawn - {"#d3d3d3"} == set(fork.uns["cluster_colors"]) - {"#000040"}
    assert_same(part, before)


def test_tree_joins_the_centres(fitted):
    ax = sam.pl.slingshot_tree(fitted, show=False)
    assert len(ax.patches) == 6
    assert [text.get_text() for text in ax.texts] == [*"1234567", "1: 100%", "2: 100%"]
    np.testing.assert_allclose([text.get_position() for text in ax.texts[:7]], fitted.uns["slingshot"]["centers"])


def test_labels_do_not_overlap(fork):
    sam.tl.slingshot(fork, "cluster", start=1, n_bootstraps=2)
    fork.obsm["X_umap"] = np.random.default_rng(0).normal(size=(300, 2))
    ax = sam.pl.slingshot_tree(fork, "umap", show=False)
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 15


@pytest.mark.parametrize("plot", PLOTS)
def test_each_lineage_has_its_color(plot, fitted):
    fitted.uns["slingshot_lineage_colors"] = ["#123456", "#654321"]
    ax = getattr(sam.pl, plot)(fitted, show=False)
    colors = [line.get_color() for line in ax.lines] + [patch.get_edgecolor() for patch in ax.patches]
    assert {"#123456", "#654321"} <= set(map(to_hex, colors))


@pytest.mark.parametrize("plot", PLOTS)
def test_lineages_follow_renamed_clusters_and_raise_after_reclustering(plot, fitted):
    fitted.obs["cluster"] = fitted.obs["cluster"].map(dict(enumerate("gfedcba", 1)))
    assert sam.get.lineages(fitted) == {"1": list("gfcba"), "2": list("gfed")}
    ax = getattr(sam.pl, plot)(fitted, show=False)
    assert "g" in [text.get_text() for text in ax.findobj(plt.Text)]
    fitted.obs["cluster"] = np.roll(fitted.obs["cluster"], 20)
    for function in (sam.get.lineages, getattr(sam.pl, plot)):
        with pytest.raises(ValueError, match="stale"):
            function(fitted)


@pytest.mark.parametrize("basis", ["umap", "pca"])
def test_curves_follow_the_cells_in_another_or_a_changed_embedding(fitted, basis):
    original = get_drawn_curves(sam.pl.slingshot_curves(fitted, show=False))
    fitted.obsm[f"X_{basis}"] = 50 - fitted.obsm["X_pca"][:, ::-1]
    moved = get_drawn_curves(sam.pl.slingshot_curves(fitted, basis, color="slingshot_pseudotime_2", show=False))
    assert len(original) == len(moved) == 2
    for a, b in zip(original, moved, strict=True):
        assert np.median(cdist(50 - a[:, ::-1], b).min(axis=1)) < 0.3


def test_a_few_outliers_do_not_reverse_the_tip(cells):
    time = np.append(np.linspace(0, 10, 300), [10.5, 11, 11.5, 12])
    adata = cells(np.outer(time, [1, 0]), (time > 5).astype(int))
    adata.obsm["X_umap"] = np.column_stack([10 - np.abs(10 - time), -1.0 * (time > 10)])
    sam.tl.slingshot(adata, "cluster", start=0)
    [line] = get_drawn_curves(sam.pl.slingshot_curves(adata, "umap", show=False))
    assert (np.diff(line[:, 0]) > 0).all()
    assert line[-1, 0] > 9


@pytest.mark.parametrize("plot", PLOTS[:2])
def test_three_dimensions(plot, simulated):
    adata = sam.tl.slingshot(simulated("small"), "cluster", start=1, copy=True)
    figure = getattr(sam.pl, plot)(adata, projection="3d", return_fig=True)
    figure.canvas.draw()
    assert figure.axes[0].get_zlabel() == "PC3"


def test_order_follows_the_tree(fitted):
    ax = sam.pl.lineage_order(fitted, lineages=2, ax=plt.subplots()[1], show=False)
    assert [label.get_text() for label in ax.get_yticklabels()][:4] == ["1", "2", "3", "4"]
    assert (np.diff(ax.lines[0].get_xdata()) > 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"projection": "3d"}, "needs 3"), ({"color": "nope"}, "neither"), ({"lineages": 3}, "lineages must be")],
)
def test_bad_requests(fitted, options, message):
    with pytest.raises(ValueError, match=message):
        sam.pl.slingshot_curves(fitted, show=False, **options)


def test_colouring_by_a_gene(fork):
    counts = sparse.csr_matrix(np.arange(600.0).reshape(300, 2))
    adata = AnnData(counts, obs=fork.obs, var=pd.DataFrame(index=["Sox2", "Omp"]), obsm=fork.obsm)
    adata.layers["double"] = 2 * counts
    sam.tl.slingshot_lineages(adata, "cluster", start=1)
    for layer, largest in [(None, 599), ("double", 1198)]:
        ax = sam.pl.slingshot_tree(adata, color="OMP", layer=layer, show=False)
        assert ax.collections[0].norm.vmax == largest
