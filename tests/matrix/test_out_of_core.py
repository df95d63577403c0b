import hashlib
import os
import shutil

import anndata as ad
import dask.array as da
import h5py
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
import zarr
from distributed import Client, LocalCluster
from helpers import assert_same, compute_purity, convert_storage, simulate_cell_types, write_and_read

import scanpy_sam as sam

# More cells than the subsample holds, so that every pass is made.
N_CELLS, N_GENES, CHUNK = 11_000, 200, 1500


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    for kind in ("csr", "dense", "csc"):
        (directory / kind).mkdir()
        for file_format in ("h5ad", "zarr"):
            write_and_read(convert_storage(simulate_cell_types(N_CELLS, N_GENES), kind), directory / kind, file_format)
    return directory


@pytest.fixture(scope="module")
def expected():
    adata = simulate_cell_types(N_CELLS, N_GENES)
    sam.tl.sam(adata)
    sam.tl.markers(adata, "type")
    return adata


def open_lazily(path, chunks=(CHUNK, N_GENES)):
    """As Scanpy's guide to Dask opens a file."""
    group = h5py.File(path, "r") if path.suffix == ".h5ad" else zarr.open(path, mode="r")
    adata = ad.AnnData(obs=ad.io.read_elem(group["obs"]), var=ad.io.read_elem(group["var"]))
    adata.X = ad.experimental.read_elem_lazy(group["X"], chunks=chunks)
    return adata


def assert_agrees(adata, expected):
    assert np.corrcoef(adata.var["sam_weight"], expected.var["sam_weight"])[0, 1] > 0.999
    assert (
        abs(compute_purity(adata, adata.obs["type"]).mean() - compute_purity(expected, adata.obs["type"]).mean())
        < 0.005
    )


OPENERS = {
    "backed": lambda directory: ad.read_h5ad(directory / "csr/saved.h5ad", backed="r"),
    "backed dense": lambda directory: ad.read_h5ad(directory / "dense/saved.h5ad", backed="r"),
    "dask h5ad": lambda directory: open_lazily(directory / "csr/saved.h5ad"),
    "dask zarr": lambda directory: open_lazily(directory / "csr/saved.zarr"),
    "dask tiles": lambda directory: open_lazily(directory / "dense/saved.zarr", (4000, 70)),
    "dask csc": lambda directory: open_lazily(directory / "csc/saved.zarr", (N_CELLS, 70)),
}


@pytest.mark.parametrize("kind", OPENERS)
def test_results_agree_with_memory(directory, expected, kind):
    adata = OPENERS[kind](directory)
    sam.tl.sam(adata)
    assert_agrees(adata, expected)
    sam.tl.markers(adata, "type")
    assert_same(sam.get.markers(adata), sam.get.markers(expected), rtol=1e-5, atol=1e-9)
    table = sam.pp.highly_variable_genes(adata, n_top_genes=60, inplace=False)
    assert table["highly_variable"][adata.var["marker"]].mean() > 0.95
    sam.tl.project(adata, expected, key_added="placed")
    np.testing.assert_allclose(adata.obsm["X_placed"], expected.obsm["X_sam"], atol=5e-3)


def test_lazy_logarithms(directory, expected):
    adata = open_lazily(directory / "csr/saved.h5ad")
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sam.tl.sam(adata)
    assert_agrees(adata, expected)


@pytest.mark.filterwarnings("ignore:SAM did not")
@pytest.mark.parametrize("options", [{}, {"max_iter": 5, "tol": 0}, {"batch_key": "batch"}])
def test_the_number_of_passes_is_fixed(options):
    adata, reads = convert_storage(simulate_cell_types(N_CELLS, N_GENES), "dense"), []
    adata.obs["batch"] = np.arange(N_CELLS) % 3
    meta = np.empty((0, 0), np.float32)
    adata.X = da.from_array(adata.X, (N_CELLS // 2, -1)).map_blocks(lambda x: reads.append(len(x)) or x, meta=meta)
    sam.tl.sam(adata, **options)
    assert sum(reads) == 4 * N_CELLS


def test_the_file_is_never_written(directory, tmp_path):
    path = shutil.copy(directory / "csr/saved.h5ad", tmp_path)
    adata = ad.read_h5ad(path, backed="r+")
    adata.file._file.flush()
    before = hashlib.sha256((tmp_path / "saved.h5ad").read_bytes()).digest()
    sam.tl.sam(adata)
    sam.pp.highly_variable_genes(adata)
    adata.file._file.flush()
    assert hashlib.sha256((tmp_path / "saved.h5ad").read_bytes()).digest() == before


def test_later_steps_run_from_disk(tmp_path):
    results = []
    write_and_read(sam.datasets.branching(500, 200), tmp_path, "h5ad")
    for backed in (None, "r"):
        adata = ad.read_h5ad(tmp_path / "saved.h5ad", backed=backed)
        sam.tl.sam(adata)
        sam.tl.rsec(adata)
        sam.tl.slingshot(adata, "cluster", start=adata.uns["true_root"])
        sam.tl.fit_gam(adata, mask_var=adata.var_names[:20])
        sam.tl.lineage_genes(adata)
        results.append({"obs": adata.obs, "genes": sam.get.lineage_genes(adata)})
    assert_same(*results, rtol=1e-5, atol=1e-9)


def test_a_cluster_gives_the_same_result_when_a_worker_ends(directory, expected, tmp_path):
    def terminate_worker(chunk, block_id=None):
        visits = tmp_path / "visits"
        if block_id[0] == 3:
            with visits.open("a") as file:
                file.write(".")
            if visits.stat().st_size == 3:
                os._exit(1)
        return chunk

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(processes=True, **options) as cluster, Client(cluster):
        whole, interrupted = open_lazily(directory / "csr/saved.zarr"), open_lazily(directory / "csr/saved.zarr")
        sam.tl.sam(whole)
        sam.tl.markers(whole, "type")
        interrupted.X = interrupted.X.map_blocks(terminate_worker, meta=sp.csr_matrix((0, 0), dtype=np.float32))
        sam.tl.sam(interrupted)
    assert (tmp_path / "visits").stat().st_size >= 5  # four passes, and the repeat of the third
    assert_agrees(whole, expected)
    assert_same(sam.get.markers(whole), sam.get.markers(expected), rtol=1e-5, atol=1e-9)
    np.testing.assert_array_equal(interrupted.obsm["X_sam"], whole.obsm["X_sam"])


@pytest.mark.parametrize("array", ["data", "indices"])
@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"broken"), lambda path: path.unlink()])
def test_a_damaged_chunk_is_named(directory, tmp_path, array, damage):
    path = shutil.copytree(directory / "csr/saved.zarr", tmp_path / "damaged.zarr")
    damage(max((p for p in (path / "X" / array).rglob("[0-9]*") if p.is_file()), key=lambda p: p.name))
    adata = open_lazily(path)
    with pytest.raises(OSError, match="could not be read"):
        sam.tl.sam(adata)
    assert not adata.obsm


def test_a_truncated_file_is_named(directory, tmp_path):
    path = shutil.copy(directory / "csr/saved.h5ad", tmp_path)
    adata = ad.read_h5ad(path, backed="r")
    os.truncate(path, os.path.getsize(path) // 3)
    with pytest.raises(OSError, match="truncated"):
        sam.tl.sam(adata)


def test_what_cannot_work_is_rejected_with_a_hint(directory):
    with pytest.raises(ValueError, match="tocsr"):
        sam.tl.sam(ad.read_h5ad(directory / "csc/saved.h5ad", backed="r"))
    with pytest.raises(ValueError, match="to_memory"):
        sam.pp.recipe_sam(OPENERS["backed"](directory))
    with pytest.raises(ValueError, match="copy=False"):
        sam.tl.sam(OPENERS["backed"](directory), copy=True)
    with pytest.raises(ValueError, match="cut by genes"):
        sam.tl.sam(ad.AnnData(da.ones((100_000, 20_000), chunks=(-1, 100))))
