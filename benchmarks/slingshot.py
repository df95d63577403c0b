"""Time tl.slingshot on a simulated tree of 4 lineages in 10 dimensions, beside pyslingshot-bio.

pip install --no-deps --target peer pyslingshot-bio
python benchmarks/slingshot.py --cells 10000 100000 1000000 --peer peer
"""

import argparse
import importlib.util
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy  # noqa: F401  (already loaded wherever this is used)
from anndata import AnnData
from scipy.stats import spearmanr

import scanpy_sam as sam

PARENTS = [-1, 0, 0, 1, 1, 2, 2]
LENGTH = 6.7


def sample_orthogonal_vector(rng, direction):
    """A random unit vector at a right angle to direction."""
    vector = rng.normal(size=len(direction))
    vector -= (vector @ direction) * direction
    return vector / np.linalg.norm(vector)


def simulate_tree(n_cells, n_dims=10):
    """Cells around seven bent edges, with two clusters on each and one across every branch point."""
    rng = np.random.default_rng(0)
    origins, depths = np.zeros((7, n_dims)), np.zeros(7)
    directions = np.tile(sample_orthogonal_vector(rng, np.zeros(n_dims)), (7, 1))
    for parent in range(3):
        side = sample_orthogonal_vector(rng, directions[parent])
        for edge, sign in ((2 * parent + 1, 1), (2 * parent + 2, -1)):
            origins[edge], depths[edge] = origins[parent] + LENGTH * directions[parent], depths[parent] + 1
            directions[edge] = (directions[parent] + 1.5 * sign * side) / np.hypot(1, 1.5)
    bends = np.array([sample_orthogonal_vector(rng, direction) for direction in directions])
    edge, along = rng.integers(7, size=n_cells), rng.random(n_cells)
    values = origins[edge] + LENGTH * along[:, None] * directions[edge] + rng.normal(0, 0.45, (n_cells, n_dims))
    values += 0.1 * LENGTH * np.sin(np.pi * along)[:, None] * bends[edge]
    cluster = np.where((edge > 0) & (along < 0.22), 2 * np.array(PARENTS)[edge] + 1, 2 * edge + (along > 0.5))
    obs = pd.DataFrame({"cluster": pd.Categorical(cluster), "time": depths[edge] + along}).rename(index=str)
    return AnnData(obs=obs, obsm={"X_tree": values})


def load_peer(directory):
    """The peer's core.py alone, since its package needs a plotting library to import."""
    spec = importlib.util.spec_from_file_location("peer", Path(directory) / "pyslingshot" / "core.py")
    sys.modules["peer"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def time_call(function, *args, **options):
    start = time.perf_counter()
    result = function(*args, **options)
    return time.perf_counter() - start, result


def compute_mean_spearman(pseudotimes, truth):
    return np.mean([spearmanr(column, truth, nan_policy="omit").statistic for column in np.asarray(pseudotimes).T])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[10_000])
    parser.add_argument("--peer", help="the directory that holds pyslingshot-bio; it runs on the first size")
    args = parser.parse_args()

    def run_slingshot(adata, **options):
        sam.tl.slingshot(adata, use_rep="X_tree", root_cell=adata.obs["time"].idxmin(), **options)

    run_slingshot(simulate_tree(500))  # loads the compiled kernels
    for n_cells in args.cells:
        adata = simulate_tree(n_cells)
        duration = time_call(run_slingshot, adata)[0]
        correlation = compute_mean_spearman(adata.obs.filter(like="pseudotime_"), adata.obs["time"])
        print(
            f"{n_cells:,} cells: {duration:.2f} s, {len(sam.get.lineages(adata))} lineages, rho {correlation:.4f}, "
            f"peak of the process {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"
        )
    adata = simulate_tree(args.cells[0])
    duration = time_call(sam.tl.slingshot, adata, "cluster", use_rep="X_tree", start=0, flavor="r")[0]
    print(f"{adata.n_obs:,} cells with flavor='r': {duration:.2f} s")
    if args.peer:
        labels = adata.obs["cluster"].to_numpy()
        duration, fit = time_call(load_peer(args.peer).slingshot, adata.obsm["X_tree"], labels, start_cluster=0)
        correlation = compute_mean_spearman(fit.pseudotime, adata.obs["time"])
        print(f"pyslingshot-bio: {duration:.1f} s, {len(fit.lineages)} lineages, Spearman {correlation:.4f}")


if __name__ == "__main__":
    main()
