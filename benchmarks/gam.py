"""Time tl.fit_gam and tl.lineage_genes beside pytradeseq and at scale.

python benchmarks/gam.py peer [paul15_tradeseq.h5ad] | large [cache.h5ad]
"""

import argparse
import logging
from pathlib import Path

import anndata as ad
import numpy as np
from measure import measured

import scanpy_sam as sam

TRUTH = {"pseudotime": "true_time", "weights": "true_weights"}


def measure_call(name, call):
    """Print the wall time and the peak of extra memory."""
    seconds, extra = measured(call)
    print(f"{name}: {seconds:.2f} s, {extra:.2f} GB extra", flush=True)
    return seconds


def compare_with_peer(path, n_peer_genes=600):
    """Without the real data, a simulation of its shape. The peer fits a random sample of the genes."""
    if path is None:
        adata, columns = sam.datasets.branching(2660, 3004), ["true_time"] * 2
        weights = adata.obsm["true_weights"]
    else:
        adata, columns = ad.read_h5ad(path), ["sling_lambda1", "sling_lambda2"]
        weights = adata.obs[["sling_w1", "sling_w2"]].to_numpy()
    ours = {}
    for call in ("first", "later"):
        fit = measure_call(f"fit_gam, {call} call", lambda: sam.tl.fit_gam(adata, columns, weights=weights))
        ours[call] = np.array(
            [fit, fit + measure_call(f"lineage_genes, {call} call", lambda: sam.tl.lineage_genes(adata))]
        )

    import pytradeseq

    counts = adata.X[:, np.random.default_rng(0).choice(adata.n_vars, n_peer_genes, replace=False)].toarray().T
    options = {"pseudotime": adata.obs[columns].to_numpy(), "cellWeights": weights, "verbose": False}
    offset, fits = np.log(np.asarray(adata.X.sum(axis=1)).ravel()), []
    fit = measure_call("pytradeseq.fitGAM", lambda: fits.append(pytradeseq.fitGAM(counts, offset=offset, **options)))
    test = measure_call("pytradeseq.associationTest", lambda: pytradeseq.associationTest(fits[0]))
    theirs = np.array([fit, fit + test]) * adata.n_vars / n_peer_genes
    print(f"pytradeseq, scaled to all genes (fit; fit and test): {theirs.round(1)} s")
    for call, seconds in ours.items():
        print(f"times faster, {call} call: {(theirs / seconds).round(1)}")


def time_large_data(path):
    """With a path, the first run only simulates and saves, so that the second measures a fresh process."""
    if path is not None and not path.exists():
        sam.datasets.branching(50_000, 10_000, n_lineages=4).write_h5ad(path)
        return
    adata = sam.datasets.branching(50_000, 10_000, n_lineages=4) if path is None else ad.read_h5ad(path)
    print(f"{adata.X.nnz:,} non-zeros")
    measure_call("fit_gam", lambda: sam.tl.fit_gam(adata, **TRUTH))
    measure_call("lineage_genes", lambda: sam.tl.lineage_genes(adata))
    rejected = sam.get.lineage_genes(adata).set_index("names")["pvals"] < 0.05
    print(adata.var["gam_status"].value_counts(), rejected.groupby(adata.var["true_pattern"], observed=True).mean())


if __name__ == "__main__":
    cases = {"peer": compare_with_peer, "large": time_large_data}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("path", type=Path, nargs="?")
    arguments = parser.parse_args()
    logging.getLogger("scanpy_sam").setLevel(logging.ERROR)
    cases[arguments.case](arguments.path)
