"""Time tl.markers beside Scanpy's t-test and R's limma-voom.

python benchmarks/markers.py t-test | voom
"""

import argparse
import logging
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse as sp
from anndata import AnnData

import scanpy_sam as sam

LIMMA = """
suppressMessages(library(limma)); a <- commandArgs(TRUE); cells <- as.integer(a[2]); genes <- as.integer(a[3])
y <- matrix(readBin(file.path(a[1], "counts"), integer(), cells * genes), genes)
design <- model.matrix(~ 0 + factor((seq_len(cells) - 1) %% 10))
pairs <- apply(combn(10, 2), 2, function(p) (1:10 == p[1]) - (1:10 == p[2]))
seconds <- system.time({
  fit <- eBayes(contrasts.fit(lmFit(voom(y, design), design), pairs))
  adjusted <- p.adjust(fit$p.value, "BH"); ranks <- apply(-abs(fit$t), 2, order)
})[3]
writeBin(as.vector(fit$t), file.path(a[1], "t")); cat(seconds)
"""


def simulate_counts(n_cells, n_genes, log_mean, log_sd):
    """Negative binomial counts of ten groups, in each of which 2% of the genes are up threefold."""
    rng = np.random.default_rng(0)
    means = rng.lognormal(log_mean, log_sd, n_genes) * np.where(rng.random((10, n_genes)) < 0.02, 3, 1)
    counts = np.empty((n_cells, n_genes), np.float32)
    for cell in range(n_cells):
        counts[cell] = rng.poisson(means[cell % 10] * rng.lognormal(0, 0.3) * rng.gamma(3, 1 / 3, n_genes))
    return counts


def build_adata(matrix):
    groups = pd.Categorical((np.arange(matrix.shape[0]) % 10).astype(str))
    return AnnData(matrix, obs=pd.DataFrame({"group": groups}, index=np.arange(len(groups)).astype(str)))


def time_call(name, call):
    start, cpu = time.perf_counter(), time.process_time()
    call()
    elapsed = time.perf_counter() - start
    print(f"{name}: {elapsed:.2f} s ({time.process_time() - cpu:.2f} s of CPU)", flush=True)
    return elapsed


def time_t_test(n_cells=100_000):
    block = AnnData(sp.csr_matrix(simulate_counts(2500, 20_000, -3.2, 1.8)))
    sc.pp.normalize_total(block)
    sc.pp.log1p(block)
    adata = build_adata(sp.vstack([block.X] * (n_cells // block.n_obs), format="csr"))
    print(f"{adata.n_obs:,} cells x {adata.n_vars:,} genes, {adata.X.nnz:,} non-zeros")
    for call in ("first", "second"):
        time_call(f"sam.tl.markers, {call} call", lambda: sam.tl.markers(adata, "group"))
    for call in ("first", "second"):
        time_call(f"Scanpy's t-test, {call} call", lambda: sc.tl.rank_genes_groups(adata, "group", method="t-test"))


def time_voom(n_cells=5000, n_genes=10_000):
    adata = build_adata(simulate_counts(n_cells, n_genes, 1.5, 1.3))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    first, _ = (
        time_call(
            f"sam.tl.markers, {call} call",
            lambda: sam.tl.markers(adata, "group", contrast="pairs", method="voom", check_rare=False),
        )
        for call in ("first", "second")
    )
    print(f"extra memory: {(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6:.2f} GB")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        adata.X.astype(np.int32).tofile(directory / "counts")
        (directory / "limma.R").write_text(LIMMA)
        limma = float(subprocess.check_output(["Rscript", directory / "limma.R", name, str(n_cells), str(n_genes)]))
        expected = np.fromfile(directory / "t").reshape(45, n_genes)
    print(f"limma: {limma:.1f} s, {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.1f} GB")
    table = adata.uns["markers"]["table"]
    error = np.abs(table["scores"] - np.take_along_axis(expected, table["genes"], axis=1)) / (
        1 + np.abs(table["scores"])
    )
    print(f"{limma / first:.0f} times faster; t statistics agree within {error.max():.1g}")


if __name__ == "__main__":
    cases = {"t-test": time_t_test, "voom": time_voom}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--cells", type=int)
    arguments = parser.parse_args()
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    cases[arguments.case](*filter(None, [arguments.cells]))
