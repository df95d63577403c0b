"""The recipes of docs/interoperability.md, checked against the formats that the other tools read."""

import re
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from helpers import assert_same

PAGE = (Path(__file__).parents[1] / "docs" / "interoperability.md").read_text("utf-8")


def execute_first_block(heading, namespace):
    exec(re.search(rf"# {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], namespace)
    return namespace


def compute_log_normalized(adata):
    counts = adata.X.toarray()
    totals = counts.sum(axis=1, keepdims=True)
    return np.log1p(counts / totals * np.median(totals))


@pytest.fixture(scope="module")
def namespace():
    return execute_first_block("Handing results to other tools", {})


@pytest.fixture
def adata(namespace, tmp_path, monkeypatch):
    """The page's analysis, in a temporary working directory. No recipe may modify it."""
    monkeypatch.chdir(tmp_path)
    original = namespace["adata"].copy()
    yield original
    assert_same(namespace["adata"], original)


def test_cellrank_gets_a_symmetric_graph_finite_times_and_distinct_terminal_states(namespace, adata):
    execute_first_block("CellRank", namespace)
    graph = namespace["cellrank_input"].obsp["connectivities"]
    assert isinstance(graph, sp.csr_matrix)
    assert abs(graph - graph.T).max() < 1e-6
    assert np.isfinite(namespace["cellrank_input"].obs["slingshot_pseudotime"]).all()
    states = [adata.obs.loc[cells] for cells in namespace["terminal_cells"].values()]
    assert sorted(fate for state in states for fate in state["true_lineage"].unique()) == ["1", "2"]
    assert min(state["true_time"].min() for state in states) > 0.75


def test_samap_gets_logarithms_weights_and_the_graph(namespace, adata):
    data = execute_first_block("SAMap 3", namespace)["prepare_for_samap"](namespace["adata"])
    assert isinstance(data.X, sp.csr_matrix)
    assert_same(data.X, compute_log_normalized(adata) / np.log(2), rtol=1e-5)
    assert_same(data.var["weights"], adata.var["sam_weight"])
    assert_same(data.obsp["connectivities"], adata.obsp["connectivities"])
    assert data.obs["rsec"].notna().all()
    assert data.uns["run_args"]["preprocessing"] == "StandardScaler"


def test_cellxgene_gets_logarithms_and_finite_layouts(namespace, adata):
    execute_first_block("cellxgene", namespace)
    viewer = ad.read_h5ad("cellxgene.h5ad")
    assert (viewer.X.format, viewer.X.dtype) == ("csc", np.float32)
    assert_same(viewer.X, compute_log_normalized(adata), rtol=1e-5)
    assert_same(dict(viewer.obsm), {"X_sam": adata.obsm["X_sam"][:, :2]})
    assert_same(viewer.obs, adata.obs)
    with h5py.File("cellxgene.h5ad") as file:
        assert {file[f"{axis}/_index"].attrs["encoding-type"] for axis in ("obs", "var")} == {"string-array"}


def test_r_gets_genes_in_rows_and_aligned_tables(namespace, adata):
    execute_first_block("R", namespace)
    assert_same(scipy.io.mmread("counts.mtx", spmatrix=False), adata.X.T)
    cells, genes, embedding, weights = (
        pd.read_csv(f"{name}.csv", index_col=0) for name in ("cells", "genes", "embedding", "weights")
    )
    assert_same(genes.index, adata.var_names)
    for table in (cells, embedding, weights):
        assert_same(table.index, adata.obs_names)
    assert_same(embedding.to_numpy(), adata.obsm["X_sam"], rtol=1e-6)
    pseudotimes = cells[[f"slingshot_pseudotime_{index + 1}" for index in range(weights.shape[1])]]
    assert_same(pseudotimes.notna().to_numpy(), weights.to_numpy() > 0)
