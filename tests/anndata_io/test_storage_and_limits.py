"""Damaged files, and the limits of a job."""

import os

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from helpers import simulate_cell_types, to_dense

from scanpy_sam import _anndata, _parallel
from scanpy_sam._anndata import memory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNTS = to_dense(simulate_cell_types(200, 120).X)


def read_totals(array):
    adata = array if isinstance(array, ad.AnnData) else ad.AnnData(array)
    return _anndata.read_expression(adata, need="counts", out_of_core=True).library_sizes


def write_zarr(directory, values, chunks):
    group = zarr.open_group(directory / "data.zarr", mode="w", zarr_format=2)
    ad.io.write_elem(group, "X", values, dataset_kwargs={"chunks": chunks})
    return group["X"]


def read_lazily(element):
    pytest.importorskip("dask")
    return ad.experimental.read_elem_lazy(element)


@pytest.mark.parametrize(("chunks", "name"), [((50, 120), "0.0"), ((50, 40), "3.1"), ((200, 40), "0.1")])
@pytest.mark.parametrize("open_array", [read_lazily, lambda array: array, lambda array: read_lazily(array)[10:] * 2])
def test_a_missing_dense_chunk_raises(tmp_path, chunks, name, open_array):
    array = write_zarr(tmp_path, COUNTS, chunks)
    (tmp_path / "data.zarr/X" / name).unlink()
    with pytest.raises(OSError, match=r"chunk at cell .* is missing"):
        read_totals(open_array(array))


@pytest.mark.parametrize("block", [np.s_[45:105], np.s_[:, 80:], np.s_[100:, 30:]])
def test_true_zeros_that_zarr_does_not_store_are_no_damage(tmp_path, block):
    values = COUNTS.copy()
    values[block] = 0
    np.testing.assert_array_equal(read_totals(read_lazily(write_zarr(tmp_path, values, (50, 40)))), values.sum(axis=1))


@pytest.mark.parametrize("name", ["indptr/0", "indptr/1", "indptr/3", "data/20", "indices/20"])
@pytest.mark.parametrize("open_array", [read_lazily, ad.io.sparse_dataset])
def test_a_missing_sparse_chunk_raises(tmp_path, name, open_array):
    group = write_zarr(tmp_path, sp.csr_matrix(COUNTS[:, :20] + 1), (64,))
    (tmp_path / "data.zarr/X" / name).unlink()
    with pytest.raises(OSError, match="missing"):
        read_totals(open_array(group))


def test_a_cell_of_stored_zeros_is_no_damage(tmp_path):
    values = sp.csr_matrix(COUNTS)
    values.data[values.indptr[7] : values.indptr[8]] = 0
    totals = read_totals(ad.io.sparse_dataset(write_zarr(tmp_path, values, (32,))))
    np.testing.assert_array_equal(totals, to_dense(values).sum(axis=1))


@pytest.mark.parametrize("is_dask", [False, True])
def test_a_dense_file_that_is_truncated_while_open_raises(tmp_path, is_dask):
    ad.AnnData(COUNTS).write_h5ad(path := tmp_path / "data.h5ad")
    adata = ad.read_h5ad(path, backed="r")
    data = read_lazily(adata.X) if is_dask else adata
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(OSError, match="truncated"):
        read_totals(data)


def test_an_error_in_the_users_graph_is_left_as_it_is(tmp_path):
    def fail_on_block(block):
        raise KeyError("the user's own")

    array = read_lazily(write_zarr(tmp_path, COUNTS, (50, 120))).map_blocks(fail_on_block, meta=COUNTS[:0, :0])
    with pytest.raises(KeyError, match="user's own"):
        read_totals(array)


@pytest.mark.parametrize(
    ("slurm", "omp", "expected"), [("", "", 16), ("4", "", 4), ("8", "2,1", 2), ("64", "0", 16), ("x", " 3", 3)]
)
def test_default_threads_respect_the_job(monkeypatch, slurm, omp, expected):
    monkeypatch.setattr(_parallel.joblib, "cpu_count", lambda: 16)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    with _parallel.limit_threads():
        assert _parallel.get_thread_count() == expected
    with _parallel.limit_threads(5):
        assert _parallel.get_thread_count() == 5


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/task",
            {
                "job/task/memory.max": "max",
                "job/memory.max": "5000",
                "job/memory.current": "3000",
                "job/memory.stat": "anon 2000\ninactive_file 1000",
            },
        ),
        (
            "4:cpu:/\n3:memory:/docker/abc",
            {"memory/memory.limit_in_bytes": "4000", "memory/memory.usage_in_bytes": "1000"},
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_memory_guard_respects_control_groups(monkeypatch, tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    _anndata.require_memory(3000, "This", "")
    with pytest.raises(ValueError, match="memory"):
        _anndata.require_memory(3001, "This", "")


def test_the_memory_guard_respects_the_address_space_limit(monkeypatch):
    resource = pytest.importorskip("resource")
    limit = memory.psutil.Process().memory_info().vms + 10**8
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    assert memory.get_available_memory() == pytest.approx(10**8, rel=0.5)
