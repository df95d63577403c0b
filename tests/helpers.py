"""Storage kinds, round trips and data for all tests."""

import warnings
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

REFERENCE = Path(__file__).parent / "reference"
SHARED = Path(__file__).parents[2] / "shared" / "data"
FORMATS = ("h5ad", "zarr")


def _to_wide_indices(x):
    csr = sp.csr_matrix(x)
    csr.indices, csr.indptr = csr.indices.astype(np.int64), csr.indptr.astype(np.int64)
    return csr


def _to_unsorted_indices(x):
    mirrored = sp.csr_matrix(x[:, ::-1])
    return sp.csr_matrix((mirrored.data, x.shape[1] - 1 - mirrored.indices, mirrored.indptr), shape=x.shape)


def _to_read_only(x):
    csr = sp.csr_matrix(x)
    for array in (csr.data, csr.indices, csr.indptr):
        array.flags.writeable = False
    return csr


#: Each turns a dense array into one way of storing it.
STORAGE = {
    "dense": np.array,
    "fortran": np.asfortranarray,
    "float64": lambda x: x.astype(np.float64),
    "csr": sp.csr_matrix,
    "csc": sp.csc_matrix,
    "csr_array": sp.csr_array,
    "wide_indices": _to_wide_indices,
    "unsorted": _to_unsorted_indices,
    "read_only": _to_read_only,
}


def list_devices():
    """The PyTorch devices to test: "cpu", which skips without PyTorch, and "cuda" where there is one."""
    return ["cpu", "cuda"] if find_spec("torch") and import_module("torch").cuda.is_available() else ["cpu"]


def to_dense(x):
    return x.toarray() if sp.issparse(x) else np.asarray(x)


def convert_storage(adata, kind):
    """A copy of adata with X in one of STORAGE."""
    out = adata.copy()
    out.X = None
    out.X = STORAGE[kind](to_dense(adata.X))
    return out


def write_and_read(adata, directory, file_format):
    path = Path(directory) / f"saved.{file_format}"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="zarr|anndata")
        getattr(adata.copy(), f"write_{file_format}")(path)
        return getattr(ad, f"read_{file_format}")(path)


def read_reference(name, **options):
    """A table of R's results, from tests/reference."""
    return pd.read_csv(REFERENCE / name, **options)


@cache
def read_reference_counts():
    """The counts that R was given: 120 cells in 6 batches, nested in 3 groups, and 400 genes. Copy before changing."""
    counts, cells, qc, genes = (
        read_reference(f"counts/{name}", index_col=0)
        for name in ("counts.csv.gz", "cells.csv", "qc.csv.gz", "genes.csv.gz")
    )
    obs = cells.join(qc).join(read_reference("scone/other_batches.csv", index_col=0))
    return ad.AnnData(counts.to_numpy(np.float32), obs=obs, var=genes.astype(bool), uns={"qc_keys": list(qc)})


def load_shared_data(name):
    """A real labelled data set; the test is skipped where these are not installed."""
    path = SHARED / f"{name}.h5ad"
    if not path.exists():
        pytest.skip(f"the real data set {name} is not distributed with the project")
    return ad.read_h5ad(path)


def simulate_cell_types(n_cells=300, n_genes=600, n_types=3, n_markers=20, fold=4.0, seed=0):
    """Sparse counts of a few cell types: obs['type'] and var['marker'] hold the truth."""
    rng = np.random.default_rng(seed)
    types = rng.permutation(n_cells) % n_types
    rate = np.tile(rng.gamma(0.8, 1.5, n_genes) + 0.02, (n_types, 1))
    for t in range(n_types):
        markers = slice(t * n_markers, (t + 1) * n_markers)
        rate[:, markers] = rng.uniform(0.5, 2, n_markers)
        rate[t, markers] *= fold
    counts = rng.poisson(rate[types] * rng.lognormal(0, 0.25, (n_cells, 1)))
    obs = pd.DataFrame({"type": pd.Categorical(types.astype(str))}, index=[f"cell{i}" for i in range(n_cells)])
    var = pd.DataFrame({"marker": np.arange(n_genes) < n_types * n_markers}, index=[f"Gene{i}" for i in range(n_genes)])
    return ad.AnnData(sp.csr_matrix(counts, dtype=np.float32), obs=obs, var=var)


def assert_same(left, right, *, rtol=0.0, atol=0.0, path="adata"):
    """Deep equality of two AnnData objects or stored values, whatever their storage."""
    if isinstance(left, ad.AnnData):
        for slot in ("X", "obs", "var", "obsm", "varm", "obsp", "layers", "uns"):
            assert_same(getattr(left, slot), getattr(right, slot), rtol=rtol, atol=atol, path=f"{path}.{slot}")
    elif isinstance(left, Mapping) and "format" in left and {"outputs", "calls"} & set(left):
        # The record of calls differs with the arguments, and the checksums with rounding.
        assert_same(left.get("outputs"), right.get("outputs"), path=f"{path}['outputs']")
    elif isinstance(left, Mapping | pd.DataFrame):
        assert set(left) == set(right), path
        if isinstance(left, pd.DataFrame):
            assert_same(left.index, right.index, path=f"{path}.index")
        for key in left:
            assert_same(left[key], right[key], rtol=rtol, atol=atol, path=f"{path}[{key!r}]")
    else:
        a, b = to_dense(left), to_dense(right)
        assert a.shape == b.shape, path
        if a.dtype.names:
            for name in a.dtype.names:
                assert_same(a[name], b[name], rtol=rtol, atol=atol, path=f"{path}[{name!r}]")
        elif a.dtype.kind in "fiu" and b.dtype.kind in "fiu":
            np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, err_msg=path)
        else:
            a, b = ([None if pd.isna(value) else value for value in x.ravel().tolist()] for x in (a, b))
            assert a == b, path


def compute_purity(adata, labels, key="distances"):
    """For each cell, the fraction of its neighbours that have its label."""
    labels = np.asarray(labels)
    return (labels[adata.obsp[key].indices.reshape(adata.n_obs, -1)] == labels[:, None]).mean(axis=1)
