import numpy as np
import pytest
import scanpy as sc
from helpers import simulate_cell_types, to_dense

import scanpy_sam as sam


def test_gene_weights(fitted):
    table = sam.get.gene_weights(fitted)
    assert table["scores"].is_monotonic_decreasing
    np.testing.assert_array_equal(table["scores"], fitted.var["sam_weight"][table["names"]])
    with pytest.raises(ValueError, match=r"Run `sam\.tl\.sam\(adata\)`"):
        sam.get.gene_weights(simulate_cell_types())


def test_smoothed_is_the_neighbourhood_mean(fitted):
    logs = simulate_cell_types()
    sc.pp.normalize_total(logs)
    expected = ((to_dense(fitted.obsp["distances"]) > 0) + np.eye(300)) @ np.log1p(to_dense(logs.X)) / 20
    np.testing.assert_allclose(sam.get.smoothed(fitted), expected, atol=1e-5)
    some = sam.get.smoothed(fitted, ["gene7 ", "", "GENE2"])
    assert list(some) == ["Gene7", "Gene2"]
    np.testing.assert_allclose(some, expected[:, [7, 2]], atol=1e-5)


def test_smoothed_reads_graphs_of_older_scanpy(fitted):
    expected = sam.get.smoothed(fitted, "Gene1")
    del fitted.uns["neighbors"]["distances_key"]
    np.testing.assert_array_equal(sam.get.smoothed(fitted, "Gene1"), expected)


def test_plots_show_the_stored_values(fitted):
    fitted.var_names = [f"${name}^$" for name in fitted.var_names]
    ax = sam.pl.weights(fitted, n_genes=3, show=False)
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), np.sort(fitted.var["sam_weight"])[::-1])
    assert len(ax.texts) == 3
    changes = fitted.uns["sam"]["changes"]
    np.testing.assert_array_equal(sam.pl.convergence(fitted, show=False).lines[0].get_ydata(), changes)
    assert len(sam.pl.assembly(fitted, color="type", show=False)) == len(changes)
    with pytest.raises(ValueError, match="stale"):
        sam.pl.assembly(fitted[:100], show=False)


def test_the_plotted_dispersions_are_scanpys(fitted):
    logs = simulate_cell_types()
    sc.pp.normalize_total(logs)
    sc.pp.log1p(logs)
    sc.pp.highly_variable_genes(logs)
    points = np.ma.concatenate([c.get_offsets() for c in sam.pl.weights_vs_dispersion(fitted, show=False).collections])
    quantiles = [0.1, 0.5, 0.9]
    expected = logs.var["dispersions_norm"].quantile(quantiles)
    np.testing.assert_allclose(np.quantile(points[:, 0].compressed(), quantiles), expected, atol=0.03)
