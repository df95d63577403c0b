"""The PyTorch path: on CPU tensors, and on CUDA where there is one."""

import sys
from dataclasses import astuple
from types import SimpleNamespace

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import STORAGE, assert_same, compute_purity, convert_storage, list_devices, simulate_cell_types, to_dense
from sklearn.neighbors import NearestNeighbors

import scanpy_sam as sam
from scanpy_sam import _matrix
from scanpy_sam._anndata import use_device
from scanpy_sam._matrix import Matrix, Transform
from scanpy_sam._numerics import neighbors


@pytest.fixture(params=list_devices())
def device(request, monkeypatch):
    """Small tiles make every pass take several. A tensor that is created without its device lands on "meta"."""
    torch = pytest.importorskip("torch")
    for name in ("_HOST_TILE_ENTRIES", "_CUDA_TILE_ENTRIES"):
        monkeypatch.setattr(f"scanpy_sam._matrix.accelerator.device.{name}", 2**16)
    with torch.device("meta"):
        yield request.param


@pytest.fixture(scope="module")
def counts():
    """More cells than the subsample holds, so that every pass is made."""
    adata = simulate_cell_types(6000, 200, n_types=5, n_markers=10, fold=3.0)
    adata.obs["batch"] = np.arange(adata.n_obs) % 3
    return adata


@pytest.fixture(scope="module")
def expected(counts):
    return sam.tl.sam(counts, copy=True)


def assert_agrees(actual, expected):
    assert np.corrcoef(actual.var["sam_weight"], expected.var["sam_weight"])[0, 1] >= 0.99
    assert abs(np.diff([compute_purity(each, each.obs["type"]).mean() for each in (actual, expected)])) <= 0.01
    for slot in ("obs", "var", "obsm", "varm", "obsp", "uns"):
        assert set(getattr(actual, slot)) == set(getattr(expected, slot))
    assert isinstance(actual.obsm["X_sam"], np.ndarray)
    assert isinstance(actual.obsp["connectivities"], sp.csr_matrix)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["dense", "csr", "wide_indices", "unsorted"])
def test_passes_equal_numpy(device, kind, seed):
    rng = np.random.default_rng(seed)
    stored = rng.poisson(0.7, (700, 400)).astype(np.float32) * (rng.random((700, 1)) < 0.9)  # with empty cells
    scale, groups, rows = rng.uniform(0.5, 2, 700), rng.integers(3, size=700), np.flatnonzero(rng.random(700) < 0.3)
    genes, right = rng.permutation(400)[:50], rng.normal(size=(50, 7))
    logs, matrix = np.log1p(stored * scale[:, None]), Matrix.from_array(STORAGE[kind](stored), np.float32)
    close = {"rtol": 1e-4, "atol": 1e-4}
    with use_device(device):
        scan, matrix = _matrix.scan_matrix(matrix), matrix.with_transform(Transform(scale, log=True))
        summary = _matrix.summarize_matrix(matrix, np.e, groups, rows)
        assert_same(_matrix.project_cells(matrix, genes, right), logs[:, genes] @ right, **close)
        selected = _matrix.load_sparse_genes(matrix, genes, rows)
        std, thresholds = logs.std(axis=0) / 3, np.full(700, 50.0)
        scores, outliers = _matrix.load_outliers(matrix, logs.mean(axis=0), std, thresholds)
        partial = _matrix.compute_gene_moments(matrix, groups - 1)
    assert astuple(scan)[1:6] == (stored.max(), np.count_nonzero(stored), 0, 0, 0)
    assert_same(scan.totals, stored.sum(axis=1))
    assert_same(scan.sample[5], stored[5][stored[5] != 0])
    for moments, values in ((summary.log_moments, logs), (summary.linear_moments, np.expm1(logs))):
        assert_same(moments.mean, np.array([values[groups == g].mean(axis=0) for g in range(3)]), **close)
        assert_same(moments.squares[1], values[groups == 1].var(axis=0) * (groups == 1).sum(), **close)
        assert_same(moments.detected[2], (values[groups == 2] > 0).sum(axis=0))
    assert_same(partial.mean, summary.log_moments.mean[1:], **close)
    assert_same(summary.subsample.to_dense(), logs[rows], **close)
    left = rng.normal(size=(len(rows), 7))
    assert_same(selected.multiply_transposed(left), logs[rows][:, genes].T @ left, **close)
    minima = np.where(logs > 0, logs, np.inf).min(axis=1, keepdims=True)
    assert_same(scores, (np.maximum((logs - minima - logs.mean(axis=0)) / std - 2, 0) ** 2).sum(axis=1), **close)
    assert_same(outliers.to_dense(), logs[scores > thresholds], **close)
    members = rng.integers(len(rows), size=(40, 5))
    spatial = summary.subsample.compute_neighborhood_moments(np.arange(41) * 5, members.ravel(), np.arange(40) // 20)
    assert_same(spatial.squares[1], logs[rows][members[20:]].mean(axis=1).var(axis=0) * 20, **close)


@pytest.mark.parametrize(("n_cells", "min_recall"), [(30, 1), (3000, 0.9999), (9000, 0.98)])
def test_neighbors_and_connectivities(device, n_cells, min_recall):
    rng = np.random.default_rng(0)
    points = (rng.normal(size=(n_cells, 8)) + 3 * rng.normal(size=(20, 8))[rng.integers(20, size=n_cells)]) + 100
    points[1:4] = points[0]  # duplicates
    with use_device(device):
        nearest = neighbors.find_neighbors(points, 15)
        connectivities = neighbors.compute_connectivities(nearest)
    radii = NearestNeighbors(n_neighbors=15).fit(points).kneighbors(points)[0][:, -1:]
    assert (nearest.distances <= radii + 1e-6).mean() >= min_recall
    assert (nearest.indices[:, 0] == np.arange(n_cells)).all()
    assert abs(connectivities - neighbors.compute_connectivities(nearest)).max() < 1e-4
    assert (connectivities != connectivities.T).nnz == 0


@pytest.mark.parametrize("kind", ["csr", "dense", "backed", "dask"])
def test_sam_agrees_with_the_host(device, kind, counts, expected, tmp_path):
    adata = convert_storage(counts, "dense" if kind == "dense" else "csr")
    if kind == "backed":
        ad.settings.allow_write_nullable_strings = True
        adata.write_h5ad(tmp_path / "counts.h5ad")
        adata = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    elif kind == "dask":
        adata.X = pytest.importorskip("dask.array").from_array(adata.X, chunks=(700, -1), asarray=False)
    sam.tl.sam(adata, device=device)
    assert_agrees(adata, expected)


@pytest.mark.parametrize("options", [{"batch_key": "batch"}, {"scaling": "cells"}, {"flavor": "paper"}], ids=str)
def test_options_agree_with_the_host(device, counts, options):
    adata = counts[:600].copy() if "flavor" in options else counts
    assert_agrees(*(sam.tl.sam(adata, **options, device=name, copy=True) for name in (device, None)))


def test_sixty_thousand_genes(device):
    adata = simulate_cell_types(150, 60_000, n_markers=300)
    assert_agrees(*(sam.tl.sam(adata, device=name, copy=True) for name in (device, None)))


def test_a_cached_matrix_gives_the_same_as_a_streamed_one(device, counts, monkeypatch):
    from scanpy_sam._matrix.accelerator.device import Device
    from scanpy_sam._matrix.accelerator.reader import TileReader

    upload_block, uploads, results = TileReader._upload_block, [], []
    monkeypatch.setattr(TileReader, "_upload_block", lambda *args: uploads.append(None) or upload_block(*args))
    for cache_bytes in (2**30, 2**20):
        target = Device(sys.modules["torch"].device(device), 2**16, cache_bytes)
        monkeypatch.setattr(Device, "from_name", lambda _, target=target: target)
        results.append((sam.tl.sam(counts, device=device, copy=True), len(uploads)))
    (cached, n_tiles), (streamed, n_uploads) = results
    assert n_tiles == -(-counts.X.nnz // 2**16) and n_uploads >= 4 * n_tiles
    assert_same(cached.obsm["X_sam"], streamed.obsm["X_sam"], atol=1e-4)


def test_gene_selection_and_projection_agree_with_the_host(device, counts, expected):
    tables = [sam.pp.highly_variable_genes(counts, n_top_genes=50, inplace=False, device=d) for d in (device, None)]
    assert_same(*(table[["highly_variable", "means"]] for table in tables), rtol=1e-5)
    actual, host = (sam.tl.project(counts[:500], expected, labels="type", device=d, copy=True) for d in (device, None))
    assert_same(actual.obsm["X_sam"], host.obsm["X_sam"], atol=1e-3)
    assert (actual.obs["type_projected"] == host.obs["type_projected"]).mean() > 0.99


@pytest.mark.parametrize("is_sparse", [True, False])
def test_cupy_matrices(is_sparse, counts, expected):
    cupy = pytest.importorskip("cupy")
    from cupyx.scipy.sparse import csr_matrix

    adata = ad.AnnData(csr_matrix(counts.X) if is_sparse else cupy.asarray(to_dense(counts.X)), obs=counts.obs)
    with pytest.raises(ValueError, match="device='cuda'"):
        sam.tl.sam(adata)
    sam.tl.sam(adata, device="cuda")
    adata.var["marker"] = counts.var["marker"].to_numpy()
    assert_agrees(adata, expected)
    assert_same(adata.X.get(), counts.X)


def test_dlpack_tiles_share_the_matrix_memory(counts):
    """NumPy arrays stand in for CuPy's, since both export DLPack."""
    pytest.importorskip("torch")
    from scanpy_sam._matrix.accelerator.device import Device
    from scanpy_sam._matrix.accelerator.reader import TileReader
    from scanpy_sam._matrix.cupy_rows import CupyRows

    tiles = list(TileReader(Device.from_name("cpu")).iter_tiles(Matrix(CupyRows(counts.X), "backed")))
    assert all(np.shares_memory(tile.data.numpy(), counts.X.data) for tile in tiles)
    assert all(np.shares_memory(tile.indices.numpy(), counts.X.indices) for tile in tiles)
    assert_same(np.vstack([dense.numpy() for tile in tiles for _, dense in tile.iter_dense()]), counts.X)


def test_global_settings_are_left_alone(counts):
    torch = pytest.importorskip("torch")

    def get_settings():
        modes = torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
        return *modes, torch.get_float32_matmul_precision(), torch.get_default_dtype(), torch.get_rng_state().tolist()

    before = get_settings()
    sam.tl.sam(counts[:200], device="cpu", copy=True)
    assert get_settings() == before


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta", 1.5])
def test_a_missing_device_changes_nothing(name, counts):
    pytest.importorskip("torch")
    adata = counts[:100].copy()
    with pytest.raises(ValueError, match=r"device=.* is not available"):
        sam.tl.sam(adata, device=name)
    assert_same(adata, counts[:100])


def test_too_little_device_memory_changes_nothing(counts, monkeypatch):
    torch = pytest.importorskip("torch")

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB")

    monkeypatch.setattr("scanpy_sam._numerics.neighbors.accelerator._compute_memberships", raise_out_of_memory)
    adata = counts[:100].copy()
    with pytest.raises(MemoryError, match=r"too little free memory.*2\.00 GiB"):
        sam.tl.sam(adata, device="cpu")
    assert_same(adata, counts[:100])


def test_without_pytorch_only_a_device_fails(counts, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    adata = counts[:100].copy()
    with pytest.raises(ImportError, match=r"needs PyTorch.*\[gpu\]"):
        sam.tl.sam(adata, device="cuda")
    assert_same(adata, counts[:100])
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=type(None)))  # SciPy looks the class up
    sam.tl.sam(adata)
    assert "X_sam" in adata.obsm
