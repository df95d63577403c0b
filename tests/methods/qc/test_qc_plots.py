import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import simulate_cell_types, write_and_read

import scanpy_sam as sam

PLOTS = ["zero_inflation", "qc_by_batch", "qc_pcs", "qc_association"]


@pytest.fixture
def adata():
    data = sam.datasets.batches(120, 100)
    sam.pp.qc_pca(data, ["NREADS", "RALIGN", "TOTAL_DUP"])
    yield data
    plt.close("all")


def test_poisson_counts_lie_on_the_curve():
    data = simulate_cell_types(600, 200, fold=1)
    axes = sam.pl.zero_inflation(data, show=False)
    means, zeros = axes[2].collections[0].get_offsets().T
    np.testing.assert_allclose(zeros, (data.X.toarray() == 0).mean(axis=0))
    assert np.abs(zeros - np.interp(means, *axes[2].lines[0].get_data())).mean() < 0.015
    sc.pp.normalize_total(data)
    sc.pp.log1p(data)
    assert len(sam.pl.zero_inflation(data, show=False)) == 2
    plt.close("all")


def test_boxes_show_each_batch(adata):
    ax = plt.subplots()[1]
    sam.pl.qc_by_batch(adata, "batch", "RALIGN", ax=ax, show=False)
    medians = [line.get_ydata()[0] for line in ax.lines if len(set(line.get_xdata())) == 2]
    np.testing.assert_allclose(medians, adata.obs.groupby("batch", observed=True)["RALIGN"].median())


def test_figures_follow_reloading_and_subsetting(adata, tmp_path):
    image = sam.pl.qc_association(adata, show=False)[1].images[0].get_array()
    np.testing.assert_allclose(image, adata.uns["qc_pca_fit"]["correlation"].abs())
    part = write_and_read(adata, tmp_path, "h5ad")[:50, :30]
    points = sam.pl.qc_pcs(part, "batch", components=(2, 3), show=False)[0].collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(points, axis=0), np.sort(part.obsm["X_qc_pca"][:, 1:], axis=0))
    r = np.corrcoef(part.obsm["qc_pca_expression"][:, 1], part.obsm["X_qc_pca"][:, 0])[0, 1]
    assert sam.pl.qc_association(part, components=(2, 1), show=False)[0].get_title() == f"Correlation {r:.2f}"


@pytest.mark.parametrize("name", PLOTS)
def test_awkward_labels_stay_text(adata, name):
    adata.obs = adata.obs[["RALIGN"]].assign(
        **{"$b^^$": pd.Categorical([r"$\bad$", "_hidden", None] * 39 + ["one"] + [None] * 2)}
    )
    sam.pp.qc_pca(adata)
    figure = getattr(sam.pl, name)(adata, "$b^^$", return_fig=True)
    figure.draw_without_rendering()
    texts = {text.get_text().strip() for text in figure.findobj(plt.Text)}
    assert {r"\$\bad\$", "_hidden", "one", "NA"} <= texts


def test_errors_name_the_remedy(adata):
    with pytest.raises(ValueError, match=r"sam\.pp\.qc_pca"):
        sam.pl.qc_pcs(adata, key="other")
    with pytest.raises(ValueError, match="components"):
        sam.pl.qc_association(adata, components=(1, 4))
    with pytest.raises(ValueError, match="3 axes"):
        sam.pl.qc_pcs(adata, ax=plt.subplots()[1])


def test_association_starts_at_the_strongest_pair(adata):
    adata.obs["RALIGN"] = adata.obsm["qc_pca_expression"][:, 3]
    sam.pp.qc_pca(adata, "RALIGN")
    left = sam.pl.qc_association(adata, show=False)[0]
    assert (left.get_xlabel(), left.get_title()) == ("Expression PC4", "Correlation 1.00")


def test_batches_are_labeled_once():
    adata = sam.datasets.batches(60, 40)
    figure = sam.pl.qc_by_batch(adata, return_fig=True)
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == list(adata.obs["batch"].cat.categories)
    assert not any(ax.get_xticklabels() for ax in figure.axes)
