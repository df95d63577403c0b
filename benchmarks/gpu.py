"""SAM on a CUDA device, from counts to connectivities, beside the host path. Needs PyTorch and CuPy.

The matrix starts on the card (as rapids-singlecell leaves it) or on the host. Each time is the median of later calls.
"""

import argparse
import logging
import statistics
import time

import anndata as ad
import cupy
import numpy as np
import torch
from atlas import simulate_atlas
from cupyx.scipy.sparse import csr_matrix

import scanpy_sam as sam


def time_sam(matrix, obs, device, n_repeats):
    seconds = []
    for _ in range(n_repeats):
        adata, start = ad.AnnData(matrix, obs=obs), time.perf_counter()
        sam.tl.sam(adata, device=device)
        seconds.append(time.perf_counter() - start)
    labels = obs["label"].to_numpy()
    is_same = labels[adata.obsp["distances"].indices.reshape(adata.n_obs, -1)] == labels[:, None]
    purity = np.mean([is_same[labels == label].mean() for label in np.unique(labels)])
    return seconds[0], statistics.median(seconds[1:] or seconds), purity, adata.var["sam_weight"]


def upload_matrix(matrix):
    parts = tuple(map(cupy.asarray, (matrix.data, matrix.indices, matrix.indptr)))
    return csr_matrix(parts, shape=matrix.shape)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", type=int, default=[100_000, 1_000_000])
    logging.disable(logging.WARNING)
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for n_cells in parser.parse_args().cells:
        atlas = simulate_atlas(n_cells, seed=7)
        print(f"{n_cells:,} cells, {atlas.X.nnz:,} non-zeros", flush=True)
        host_weights = None
        for route, device in (("host", None), ("host matrix", "cuda"), ("matrix on the card", "cuda")):
            torch.cuda.empty_cache()
            matrix = upload_matrix(atlas.X) if "card" in route else atlas.X
            first, later, purity, weights = time_sam(matrix, atlas.obs, device, 4 if device else 2)
            host_weights = weights if host_weights is None else host_weights
            print(
                f"  {route:20} first {first:6.2f} s, later {later:6.2f} s, purity {purity:.3f}, "
                f"correlation of weights {weights.corr(host_weights):.4f}",
                flush=True,
            )
        del matrix
        cupy.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main()
