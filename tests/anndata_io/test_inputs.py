import math

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import simulate_cell_types, to_dense

from scanpy_sam import _anndata, _matrix
from scanpy_sam._anndata import Outputs, Source

COUNTS = to_dense(simulate_cell_types(80, 200).X)
SCALED = COUNTS / COUNTS.sum(axis=1, keepdims=True) * np.median(COUNTS.sum(axis=1))
SMOOTH = np.random.default_rng(0).random((80, 200))


@pytest.mark.parametrize(
    ("values", "uns", "units", "base"),
    [
        (COUNTS, {}, "counts", None),
        (COUNTS.astype(np.uint8), {"log1p": {"base": None}}, "counts", None),
        (SCALED, {"log1p": {"base": None}}, "linear", None),
        (SCALED[:, 100:] / 10, {}, "linear", None),
        (SMOOTH * 500, {}, "linear", None),
        (np.log1p(SCALED), {}, "log", math.e),
        (np.log1p(SCALED)[:, :100], {"log1p": {"base": 2}}, "log", math.e),
        (np.log2(1 + SCALED), {}, "log", 2),
        (np.log2(1 + COUNTS), {}, "counts", None),
        (np.log10(1 + SCALED), {}, "log", 10),
        (SMOOTH * 30, {"log1p": {"base": 2}}, "log", 2),
        (SMOOTH - 0.2, {}, "log", math.e),
    ],
)
def test_units_follow_the_values(values, uns, units, base):
    source = _anndata.read_expression(ad.AnnData(values, uns=uns), need="log").source
    assert (source.units, source.base) == (units, base)


def test_ambiguous_units_are_refused_until_named():
    adata = ad.AnnData(SMOOTH * 30)
    with pytest.raises(ValueError, match="units="):
        _anndata.read_expression(adata, need="log")
    named = _anndata.read_expression(adata, units="linear", need="log").source
    assert _anndata.read_expression(adata, need="log", inherit=named).source.units == "linear"


def test_inherited_units_lapse_when_the_matrix_changes():
    earlier = _anndata.read_expression(ad.AnnData(COUNTS), need="log").source
    assert _anndata.read_expression(ad.AnnData(np.log1p(SCALED)), need="log", inherit=earlier).source.units == "log"


def test_counts_are_logged_as_they_are_read(caplog):
    adata = ad.AnnData(COUNTS.copy())
    result = _anndata.read_expression(adata, need="log")
    np.testing.assert_allclose(_matrix.load_dense(result.to_log2()), np.log2(1 + SCALED), rtol=1e-5)
    np.testing.assert_array_equal(adata.X, COUNTS)
    assert "holds counts" in caplog.text


def test_count_models_find_the_counts():
    adata = ad.AnnData(np.log1p(SCALED), layers={"spliced": COUNTS})
    with pytest.raises(ValueError, match="needs counts"):
        _anndata.read_expression(adata, need="counts")
    adata.layers["raw_counts"] = COUNTS
    assert _anndata.read_expression(adata, need="counts").source.layer == "raw_counts"
    out = Outputs(adata, "test")
    out.layers["mine"] = np.log1p(COUNTS)
    out.write(Source("spliced", "log"))
    assert _anndata.read_expression(adata, need="counts", inherit=Source("mine")).source.layer == "spliced"


@pytest.mark.parametrize(("value", "message"), [(np.nan, "2 NaN"), (np.inf, "2 NaN or infinite"), (-1, "2 negative")])
def test_bad_values_are_counted(value, message):
    values = COUNTS.copy()
    values[3, :2] = value
    with pytest.raises(ValueError, match=rf"adata\.X has {message}"):
        _anndata.read_expression(ad.AnnData(values), need="log")


@pytest.mark.parametrize(
    "column",
    [
        [3, 10, 3, np.nan],
        ["3", "10", " 3", ""],
        pd.array([3, 10, 3, None], dtype="Int64"),
        pd.Categorical(["3", "10", "3", None], categories=["T/NK", "3", "10"]),
    ],
)
def test_labels_are_values(column):
    adata = ad.AnnData(np.ones((4, 1)))
    adata.obs["c"] = column
    result = _anndata.read_labels(adata, "c")
    assert [result.names[code] for code in result.codes[:3]] == ["3", "10", "3"]
    assert result.codes[3] == -1
    assert result.find(3, "start") == result.find("3", "start") == result.codes[0]
    with pytest.raises(ValueError, match="start=0 is not a label"):
        result.find(0, "start")


def test_gene_lists_as_typed():
    adata = ad.AnnData(np.ones((2, 4)), var=pd.DataFrame({"flag": [0, 1, 0, 1]}, ["Actb", "Gapdh", "h2", "H2"]) > 0)
    assert list(_anndata.select_genes(adata, [" GAPDH\t", "", None, np.nan, "actb", "Actb", "H2"], "genes")) == [
        1,
        0,
        3,
    ]
    assert list(_anndata.read_gene_mask(adata, "flag")) == [False, True, False, True]
    assert list(_anndata.select_genes(adata, ["Actb", "Xist"], "genes", allow_unknown=True)) == [0]
    with pytest.raises(ValueError, match=r"1 of the 2 genes.*'Xist'"):
        _anndata.select_genes(adata, ["Actb", "Xist"], "genes")
    with pytest.raises(ValueError, match="could be any of"):
        _anndata.match_genes(["Abc", "ABC"], ["abc"])


def test_default_embedding():
    adata = ad.AnnData(COUNTS)
    with pytest.raises(ValueError, match=r"sam\.tl\.sam.*sc\.pp\.pca"):
        _anndata.read_embedding(adata)
    adata.obsm["X_pca"] = adata.obsm["X_sam"] = COUNTS[:, :3]
    assert _anndata.read_embedding(adata).key == "X_sam"


def test_oversized_work_is_refused():
    with pytest.raises(ValueError, match=r"GB of memory.*Use fewer"):
        _anndata.require_memory(1e18, "This", "Use fewer.")


def test_a_table_is_not_taken_for_its_column_names():
    adata = simulate_cell_types(20, 200)
    with pytest.raises(ValueError, match="got a DataFrame"):
        _anndata.select_genes(adata, pd.DataFrame({adata.var_names[0]: adata.var_names[1:4]}), "mask_var")
