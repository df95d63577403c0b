"""Time normalisation beside edgeR and limma, and time scone's grid.

    python benchmarks/normalize.py [peers] [scone] [large] [winner]

`winner` needs the labelled data in ../shared/data, and `peers` Rscript with edgeR and limma. The first call in a
process is timed apart, since it loads the compiled kernels; later calls and R's TMM are the best of three.
"""

import logging
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse as sp

import scanpy_sam as sam

R_SCRIPT = """
suppressMessages(library(edgeR)); a <- commandArgs(TRUE); n <- as.integer(a[2:3])
y <- matrix(readBin(a[1], "double", n[1] * n[2]), n[2])
tmm <- min(sapply(1:3, function(i) system.time(f <<- calcNormFactors(y, method="TMM"))[3]))
logs <- log2(y + 1); loess <- system.time(x <- normalizeCyclicLoess(logs, method="fast"))[3]
writeBin(c(tmm, loess, f, x), a[1])
"""
ANNOTATIONS = {
    "qc_keys": "auto",
    "bio_key": "bio",
    "batch_key": "batch",
    "negative_controls": "negative_control",
    "positive_controls": "positive_control",
}
DATA = Path(__file__).parents[2] / "shared" / "data"
LABELED_DATASETS = [
    "fluidigm",
    "fletcher_96_qc",
    "fletcher_747_zinbwave",
    "darmanis",
    "pollen",
    "deng",
    "hsmm",
    "baron_mouse",
]
LABELED_DATASETS += ["pbmc_facs", "paul15_tradeseq", "mca_bladder", "cellbench_3cl", "cellbench_rnamix"]


def time_call(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def simulate_plates():
    """636 cells and 9,133 genes, in 14 batches nested in 7 groups, with about a quarter zeros."""
    adata = sam.datasets.batches(636, 9133, n_groups=7, n_batches=14, nested=True)
    counts, rng = adata.X.toarray(), np.random.default_rng(0)
    counts = np.round(counts * rng.uniform(2, 4, counts.shape)).astype(np.float32)
    adata.X = counts * (rng.random(counts.shape) > 3 / (3 + counts.mean(axis=0) ** 0.8))
    return adata


def compare_with_r():
    adata = simulate_plates()
    with tempfile.TemporaryDirectory() as directory:
        path, script = Path(directory) / "values", Path(directory) / "peers.R"
        adata.X.astype(np.float64).tofile(path)
        script.write_text(R_SCRIPT)
        subprocess.run(["Rscript", script, path, *map(str, adata.shape)], check=True)
        times, factors, logs = np.split(np.fromfile(path), [2, 2 + adata.n_obs])
    for method, peer in zip(("tmm", "loess"), times, strict=True):
        first, *later = (time_call(lambda m=method: sam.pp.log_normalize(adata, m)) for _ in range(4))
        if method == "tmm":
            effective = factors * adata.X.sum(axis=1, dtype=np.float64)
            error = np.abs(adata.obs["size_factor"] * effective.mean() / effective - 1).max()
        else:
            error = np.abs(adata.layers["normalized"].ravel() / np.log(2) - logs).max()
        print(
            f"{method}: R {peer:.2f} s; first call {first:.3f} s ({peer / first:.1f}x); "
            f"later {min(later):.3f} s ({peer / min(later):.1f}x); largest difference {error:.1e}"
        )


def time_scone():
    """Batches are reassigned across the groups, so that the test for confounding excludes none of the 172."""
    adata = simulate_plates()
    adata.obs["batch"] = pd.Categorical(np.random.default_rng(0).permutation(adata.obs["batch"].astype(str)))
    options = {"scalings": ["none", "deseq", "tmm", "full_quantile"], "adjust_bio": True}
    sam.pp.scone(adata.copy(), **ANNOTATIONS, scalings=options["scalings"], n_ruv=0, n_qc_pcs=0, adjust_batch=False)
    for allow_confounded in (False, True):
        seconds = time_call(sam.pp.scone, adata, **ANNOTATIONS, **options, allow_confounded=allow_confounded)
        print(
            f"scone, {allow_confounded=}: {len(adata.uns['scone']['scores'])} procedures in {seconds:.1f} s", flush=True
        )


def time_large_scone():
    """50,000 shallow cells: 5,000 simulated ones, each thinned ten times."""
    small, rng = sam.datasets.batches(5000, 5000), np.random.default_rng(0)
    parts = [small.X.copy() for _ in range(10)]
    for part in parts:
        part.data = rng.poisson(part.data * 0.015).astype(np.float32)
        part.eliminate_zeros()
        part.data, part.indices = part.data.copy(), part.indices.copy()
    obs = small.obs.iloc[np.tile(np.arange(small.n_obs), 10)].reset_index(drop=True).rename(index=str)
    adata = ad.AnnData(sp.vstack(parts, format="csr"), obs=obs, var=small.var)
    del parts, small
    seconds_elapsed = time_call(sam.pp.scone, adata, **ANNOTATIONS)
    record, peak = adata.uns["scone"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"scone: {len(record['scores'])} procedures on {adata.shape}, {adata.X.nnz / np.prod(adata.shape):.0%} "
        f"non-zero, in {seconds_elapsed:.1f} s; peak {peak:.1f} GB; best {record['procedure']}"
    )


def read_labeled_data(name, rng):
    """At most 500 cells and 4,000 genes, with QC measures, and with housekeeping genes if enough are named."""
    adata = ad.read_h5ad(DATA / f"{name}.h5ad")
    adata = adata[np.sort(rng.permutation(adata.n_obs)[:500])].copy()
    if "NREADS" not in adata.obs:
        sc.pp.calculate_qc_metrics(adata, percent_top=[50], inplace=True)
    sam.pp.filter_genes_detected(adata, min_cells=10)
    adata = adata[:, np.sort(rng.permutation(adata.n_vars)[:4000])].copy()
    listed = adata.var_names.str.upper().isin((DATA / "genesets/scone_housekeeping.tsv").read_text().split())
    return adata, {
        "batch_key": "batch" if "batch" in adata.obs else None,
        "negative_controls": listed if listed.sum() > 20 else None,
    }


def compute_purity(adata, procedure):
    """After SAM, the fraction of a cell's labelled neighbours that have its label, averaged over labels of 10 cells."""
    sam.pp.scone_apply(adata, procedure)
    sam.tl.sam(adata, layer="scone")
    codes = pd.Categorical(adata.obs["label"]).codes
    near = codes[adata.obsp["distances"].indices.reshape(adata.n_obs, -1)]
    fractions = pd.Series((near == codes[:, None]).sum(axis=1) / (near >= 0).sum(axis=1).clip(1))
    by_label = fractions[codes >= 0].groupby(codes[codes >= 0])
    return by_label.mean()[by_label.size() >= 10].mean()


def compare_top_procedures():
    """The purity of the winner and of the highest score, with and without the labels as bio_key."""
    rows = {}
    for name in LABELED_DATASETS:
        adata, options = read_labeled_data(name, np.random.default_rng(2))
        row = rows[name] = {}
        for case, bio_key in {"labels": "label", "none": None}.items():
            sam.pp.scone(adata, "auto", bio_key, **options, scalings=["total", "full_quantile"])
            score = adata.uns["scone"]["scores"]["score"]
            row |= {
                f"{case}, top": compute_purity(adata, score.idxmax()),
                f"{case}, winner": compute_purity(adata, score.index[0]),
            }
        row["total"] = compute_purity(adata, "total,no_uv,no_bio,no_batch")
    table = pd.DataFrame(rows).T
    print(pd.concat([table, table.mean().to_frame("mean").T]).round(2).to_string())


if __name__ == "__main__":
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    for case in sys.argv[1:] or ["peers", "scone", "large"]:
        {"peers": compare_with_r, "scone": time_scone, "large": time_large_scone, "winner": compare_top_procedures}[
            case
        ]()
