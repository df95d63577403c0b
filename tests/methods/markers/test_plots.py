"""The marker heatmap, and Scanpy's getters and plots on our results."""

from copy import deepcopy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import FORMATS, assert_same, simulate_cell_types, write_and_read

import scanpy_sam as sam

NAMES = np.array(["c10", "c9", "T/NK", "c1"])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def adata():
    """The first and last types share their markers, and so do the middle two."""
    data = simulate_cell_types(160, 200, n_types=4)
    codes, counts = data.obs["type"].cat.codes.to_numpy(), data.X.toarray()
    counts[np.isin(codes, [0, 3]), 100:150] += 8
    data.X, data.obs["type"] = counts, NAMES[codes]
    sc.pp.normalize_total(data)
    sc.pp.log1p(data)
    return data


def get_texts(labels):
    return [label.get_text() for label in labels]


def test_scanpy_reads_the_same_table(adata):
    sam.tl.markers(adata, "type")
    scanpy_table = sc.get.rank_genes_groups_df(adata, None).drop(columns="logfoldchanges")
    expected = sam.get.markers(adata)[scanpy_table.columns]
    pd.testing.assert_frame_equal(scanpy_table, expected, check_dtype=False, check_categorical=False)
    sc.tl.filter_rank_genes_groups(adata, min_fold_change=0.5, max_out_group_fraction=1)
    assert sc.get.rank_genes_groups_df(adata, "c9", key="rank_genes_groups_filtered")["names"].notna().any()


@pytest.mark.parametrize("plot", ["dotplot", "matrixplot", "heatmap", "stacked_violin", "tracksplot", "violin", ""])
def test_scanpy_plots(adata, plot):
    adata.strings_to_categoricals()
    sam.tl.markers(adata, "type")
    getattr(sc.pl, f"rank_genes_groups_{plot}".strip("_"))(adata, n_genes=2, show=False)
    assert plt.gcf().axes
    assert "X_pca" not in adata.obsm
    assert adata.uns["dendrogram_type"]["method"] == "limma"


@pytest.mark.parametrize("form", ["text", "reversed", "missing", "h5ad"])
def test_scanpy_orders_groups_by_our_dendrogram(adata, form, tmp_path):
    if form in {"reversed", "missing"}:
        adata.obs["type"] = pd.Categorical(adata.obs["type"], NAMES[::-1])
    if form == "missing":
        adata.obs.loc[adata.obs_names[:7], "type"] = np.nan
    sam.tl.markers(adata, "type")
    adata = write_and_read(adata, tmp_path, form) if form in FORMATS else adata
    axes = sc.pl.rank_genes_groups_dotplot(adata, n_genes=2, values_to_plot="scores", show=False)
    order = get_texts(axes["mainplot_ax"].get_yticklabels())
    assert order == get_texts(sam.pl.marker_heatmap(adata, show=False).get_xticklabels())
    assert {"c10", "c1"} in (set(order[:2]), set(order[2:]))


def test_a_stored_dendrogram_is_used_and_kept(adata):
    adata.obs["type"] = pd.Categorical(adata.obs["type"], NAMES)
    adata.obsm["other"] = np.array([[1, 0, 0], [1, 0.1, 0], [0, 0, 1], [0, 0.2, 1]])[adata.obs["type"].cat.codes]
    sc.tl.dendrogram(adata, "type", use_rep="other")
    before = adata.uns["dendrogram_type"]
    sam.tl.markers(adata, "type", contrast="dendrogram")
    assert set(sam.get.markers(adata)["group"][0].split(" vs ")) == {"c10, c9", "T/NK, c1"}
    assert adata.uns["dendrogram_type"] is before


def test_heatmap_shows_the_means_of_the_best_genes(adata):
    sam.tl.markers(adata, "type", contrast="pairs")
    ax = sam.pl.marker_heatmap(adata, groups="c1 vs c9", n_genes=6, scale=False, show=False)
    genes, groups = get_texts(ax.get_yticklabels()), get_texts(ax.get_xticklabels())
    assert set(genes) == set(sam.get.markers(adata, "c1 vs c9", n_genes=6)["names"])
    means = adata.to_df().groupby(adata.obs["type"], observed=True).mean() / np.log(2)
    np.testing.assert_allclose(ax.images[0].get_array(), means.loc[groups, genes].T, rtol=1e-5)


@pytest.mark.parametrize("contrast", ["one_vs_all", "pairs", "dendrogram", "F"])
def test_heatmap_of_75_groups(contrast):
    adata = simulate_cell_types(750, 230, n_types=75, n_markers=3, fold=10)
    sam.tl.markers(adata, "type", contrast=contrast)
    figure = sam.pl.marker_heatmap(adata, return_fig=True)
    n_rows, n_groups = figure.axes[0].images[0].get_array().shape
    assert n_groups == 75
    assert 40 <= n_rows <= 150
    assert figure.get_size_inches().max() < 20


@pytest.mark.parametrize("form", ["integers", "integer categories", "unused", "spaces"])
@pytest.mark.parametrize("key", [None, "mine"])
def test_scanpy_plots_any_labels(adata, form, key):
    codes = pd.Categorical(adata.obs["type"], NAMES).codes
    numbers = np.array([10, 9, 2, 1])[codes]
    adata.obs["type"] = {
        "integers": numbers,
        "integer categories": pd.Categorical(numbers),
        "unused": pd.Categorical(NAMES[codes], ["none", *NAMES]),
        "spaces": [f"{name} " for name in NAMES[codes]],
    }[form]
    before = adata.obs["type"].copy()
    sam.tl.markers(adata, "type", key_added=key)
    pd.testing.assert_series_equal(adata.obs["type"], before)
    options = {"key": key, "dendrogram": f"dendrogram_{key}"} if key else {}
    axes = sc.pl.rank_genes_groups_dotplot(adata, n_genes=2, show=False, **options)
    order, text = get_texts(axes["mainplot_ax"].get_yticklabels()), before.astype(str).str.strip()
    assert set(text[np.isin(codes, [0, 3])]) in (set(order[:2]), set(order[2:]))
    assert "X_pca" not in adata.obsm
    sam.tl.markers(adata, f"{key or 'markers'}_groups", contrast="F", key_added=key)
    assert list(adata.obs[f"{key or 'markers'}_groups"]) == list(text)


@pytest.mark.parametrize("reference", ["rest", "c1"])
def test_scanpy_slot_has_scanpy_fold_changes_and_detection_rates(adata, reference):
    adata.obs["type"] = pd.Categorical(adata.obs["type"]).rename_categories({"T/NK": "T"})
    sam.tl.markers(adata, "type", reference=reference)
    sc.tl.rank_genes_groups(adata, "type", reference=reference, pts=True, method="t-test", key_added="scanpy")
    actual, expected = (
        sc.get.rank_genes_groups_df(adata, "c9", key=key).set_index("names").sort_index()
        for key in ("rank_genes_groups", "scanpy")
    )
    for column in expected.filter(regex="logfoldchanges|pct_nz"):
        np.testing.assert_allclose(actual[column], expected[column], atol=1e-4)
    assert {"pct_nz_group", "pct_nz_reference"} <= set(actual)


@pytest.mark.parametrize("names", [["B", "T", "NK", "Mono"], ["B", "T/NK", "$x$", "c1"]])
@pytest.mark.parametrize("labels", ["text", "integers"])
def test_results_and_scanpy_plots_follow_renamed_groups(adata, names, labels, tmp_path):
    codes = pd.Categorical(adata.obs["type"], NAMES).codes
    adata.obs["type"] = pd.Categorical(codes if labels == "integers" else codes.astype(str))
    sam.tl.markers(adata, "type")
    sam.tl.markers(adata, "type", contrast="pairs", key_added="pairs")
    expected = sam.get.markers(adata, 1)
    order = [names[int(code)] for code in get_texts(sam.pl.marker_heatmap(adata, show=False).get_xticklabels())]
    adata = write_and_read(adata, tmp_path, "h5ad")
    adata.rename_categories("type", names)
    adata = write_and_read(adata, tmp_path, "zarr")
    assert sam.get.markers(adata, names[1])["names"].tolist() == expected["names"].tolist()
    assert sc.get.rank_genes_groups_df(adata, names[1])["names"].tolist() == expected["names"].tolist()
    assert sam.get.markers(adata, key="pairs")["group"][0] == f"B vs {names[1]}"
    assert (
        get_texts(sc.pl.rank_genes_groups_dotplot(adata, n_genes=2, show=False)["mainplot_ax"].get_yticklabels())
        == order
    )
    sam.tl.markers(adata, "type")
    adata.obs["type"] = pd.Categorical(np.arange(adata.n_obs) % 4).rename_categories(names)
    for read in (sam.get.markers, sam.pl.marker_heatmap):
        with pytest.raises(ValueError, match="stale"):
            read(adata)


def test_rename_categories_leaves_foreign_entries_unchanged(adata):
    adata.obs["type"] = pd.Categorical(adata.obs["type"])
    names = list(adata.obs["type"].cat.categories)
    tree = {"groupby": ["type"], "categories_ordered": names, "dendrogram_info": {"ivl": names}}
    table = pd.DataFrame([range(len(names))], columns=names)
    foreign = {
        "scanpy_tree": tree,
        "other_tree": tree | {"method": "ward"},
        "incomplete_tree": {"method": "limma", "dendrogram_info": {}},
        "other_ranking": {"params": {"labels_key": "type"}, "names": table},
        "limma_ranking": {"params": {"labels_key": "type", "method": "limma"}, "names": table},
        "arrays": {"params": {"labels_key": np.array(names), "method": np.array(names)}, "names": names},
    }
    adata.uns.update(deepcopy(foreign))
    adata.rename_categories("type", [f"new {name}" for name in names])
    assert_same({name: adata.uns[name] for name in foreign}, foreign)
