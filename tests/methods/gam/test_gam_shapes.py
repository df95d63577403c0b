"""Clusters of trends, and the rows of the heatmap."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import scanpy_sam as sam

TIME = np.linspace(0, 1, 400)


def fit_trends(effects, **options):
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"time": TIME, "lineage": np.arange(400) % 2}).rename(index=str)
    adata = AnnData(rng.poisson(np.exp(rng.uniform(1, 4, effects.shape[1]) + effects)), obs=obs)
    sam.tl.fit_gam(adata, "time", size_factors=np.ones(400), **options)
    return adata


def test_shapes_are_recovered_whatever_their_level_and_amplitude():
    shapes = np.column_stack([-TIME, np.exp(-30 * (TIME - 0.35) ** 2), np.exp(-30 * (TIME - 0.7) ** 2), TIME, 0 * TIME])
    adata = fit_trends(np.repeat(shapes, 15, axis=1) * np.resize([1, 2, 3], 75))
    with pytest.raises(ValueError, match="lineage_genes"):
        sam.tl.trend_clusters(adata)
    sam.tl.lineage_genes(adata)
    sam.tl.trend_clusters(adata, pval_cutoff=1e-4)
    assert adata.var["trend_cluster"].cat.codes.tolist() == np.repeat([0, 1, 2, 3, -1], 15).tolist()
    panels = sam.pl.trend_clusters(adata, show=False)
    assert panels[1].get_title() == "1 (15 genes)"
    assert panels[1].lines[0].get_ydata().argmax() / 49 == pytest.approx(0.35, abs=0.05)
    plt.close("all")
    sam.tl.trend_clusters(adata, adata.var_names[:15])
    assert adata.var["trend_cluster"].cat.categories.tolist() == ["0"]
    with pytest.raises(ValueError, match="exceeds the number of genes"):
        sam.tl.trend_clusters(adata, ["0", "1"], n_clusters=3)


def test_heatmap_rows_are_divided_among_lineages():
    is_first = np.arange(400) % 2 == 0
    effects = np.repeat(np.column_stack([4 * TIME * is_first, 0.7 * TIME * ~is_first]), 20, axis=1)
    adata = fit_trends(effects, lineage_key="lineage")
    sam.tl.lineage_genes(adata, "end")
    assert (sam.get.lineage_genes(adata)["names"][:10].astype(int) < 20).all()
    panel = sam.pl.trend_heatmap(adata, n_genes=10, show=False)[0]
    assert sum(int(label.get_text()) < 20 for label in panel.get_yticklabels()) == 5
    plt.close("all")
