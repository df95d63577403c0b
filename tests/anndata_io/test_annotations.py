"""Labels that are renamed or combined, covariates, gene symbols and pandas objects."""

import numpy as np
import pandas as pd
import pytest
from helpers import simulate_cell_types, write_and_read

from scanpy_sam import _anndata

NEW_NAMES = {"0": "T", "1": "0", "2": "B"}


@pytest.fixture
def adata():
    adata = simulate_cell_types(60, 70)
    adata.uns["labels"] = _anndata.fingerprint_labels(adata, _anndata.read_labels(adata, "type"))
    return adata


def match_types(adata):
    return _anndata.match_labels(adata, adata.uns["labels"], key="type", names=["0", "1", "2"], call="step()")


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_labels_follow_a_mapping_after_subsetting_and_saving(adata, tmp_path, file_format):
    codes = adata.obs["type"].cat.codes.to_numpy()
    adata.obs["type"] = adata.obs["type"].astype(str).map(NEW_NAMES)
    match = match_types(write_and_read(adata[::-2], tmp_path, file_format))
    assert match.renamed == NEW_NAMES
    np.testing.assert_array_equal(match.codes, codes[::-2])


def test_a_dropped_label_does_not_take_a_name_in_use(adata):
    adata.rename_categories("type", list(NEW_NAMES.values()))
    match = match_types(adata[adata.obs["type"] != "T"])
    assert (match.names, list(match.present)) == (["0 (dropped)", "0", "B"], [False, True, True])


@pytest.mark.parametrize("regroup", [lambda codes: np.roll(codes, 1), lambda codes: codes.clip(max=1), np.argsort])
def test_regrouped_cells_raise(adata, regroup):
    adata.obs["type"] = regroup(adata.obs["type"].cat.codes.to_numpy())
    with pytest.raises(ValueError, match=r"stale.*step\(\)"):
        match_types(adata[5:])


@pytest.mark.parametrize("column", [[-1, 0, 1], [-1.0, 0.0, 1.0], ["-1", "0", "1"]])
def test_minus_one_is_unassigned(adata, column):
    adata.obs["cluster"] = column * 20
    labels = _anndata.read_labels(adata, "cluster")
    assert (labels.names, list(labels.codes[:3])) == (["0", "1"], [-1, 0, 1])


def test_several_columns_give_their_combinations(adata):
    adata.obs["a"], adata.obs["b"] = ["x", "x", "y", "y"] * 15, [1, 2, 2, None] * 15
    labels = _anndata.read_labels(adata, ["a", "b"])
    assert (labels.names, list(labels.codes[:4])) == (["x, 1", "x, 2", "y, 2"], [0, 1, 2, -1])


def test_a_covariate_of_few_whole_numbers_is_reported(adata, caplog):
    adata.obs["age"], adata.obs["run"] = np.arange(60), np.arange(60) % 4
    assert _anndata.build_design(adata, ["age", "run"]).shape[1] == 2
    assert ["'run'" in message and "astype('category')" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("column", ["feature_name", "gene_symbols"])
def test_symbols_are_found_behind_ids(adata, column):
    adata.var[column] = pd.Categorical(adata.var_names)
    adata.var_names = [f"ENSG{index}" for index in range(70)]
    assert list(_anndata.select_genes(adata, ["gene5", "ENSG2"], "genes")) == [5, 2]


def test_a_series_is_aligned_by_index_or_raises(adata):
    values = pd.Series(np.arange(60), adata.obs_names)
    assert list(_anndata.align_to_axis(adata[10:], values.iloc[::-1], "obs", "values")) == list(range(10, 60))
    assert list(_anndata.align_to_axis(adata, pd.Series(range(60)).iloc[::-1], "obs", "values")) == list(range(60))
    with pytest.raises(ValueError, match=r"index of values lacks 1 .*'cell3'"):
        _anndata.align_to_axis(adata, values.rename({"cell3": "other"}), "obs", "values")
