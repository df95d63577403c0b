"""The simulated cells on which every function and peer is timed."""

import anndata as ad
import numpy as np
import pandas as pd

import scanpy_sam as sam

N_GENES = 2000
PROGRAMME = [f"gene{j}" for j in range(50)]
GENE_SETS = {f"set{i}": [f"gene{j}" for j in range(i, N_GENES, 50)] for i in range(50)}
QC_KEYS = ["NREADS", "RALIGN", "PCT_INTRONIC_BASES"]


def simulate_cells(n_cells, seed=11):
    """Three lineages in three batches, with a gene programme. X holds logarithms, and a layer the counts."""
    adata, rng = sam.datasets.branching(n_cells, N_GENES, n_lineages=3, rng=seed), np.random.default_rng(seed)
    counts, batch = adata.X, rng.integers(3, size=n_cells)
    cell = np.repeat(np.arange(n_cells, dtype=np.int32), np.diff(counts.indptr))
    capture = rng.uniform(0.12, 0.18, (3, N_GENES))[batch[cell], counts.indices]
    listed = counts.indices < len(PROGRAMME)
    capture[listed] = rng.uniform(0, 1, n_cells)[cell[listed]]
    counts.data[:] = rng.binomial(counts.data.astype(np.int32), capture)
    counts.eliminate_zeros()
    adata.obs = adata.obs.assign(
        batch=pd.Categorical(batch.astype(str)),
        treatment=np.arange(n_cells) % 2,
        NREADS=1e6 * adata.obs["true_size_factor"],
        RALIGN=np.where(np.arange(n_cells) % 100, rng.normal(90, 2, n_cells), 30),
        PCT_INTRONIC_BASES=rng.uniform(0.1, 0.2, n_cells),
    )
    adata.var["flat"] = ~adata.var["true_changing"]
    adata.layers["counts"] = counts.copy()
    # As Scanpy would, but without compiling its kernel in each process.
    totals = np.asarray(counts.sum(axis=1)).ravel()
    counts.data[:] = np.log1p(counts.data * np.repeat(np.median(totals) / totals, np.diff(counts.indptr)))
    adata.uns["log1p"] = {"base": None}
    return adata


def copy_annotations(adata):
    """All but the matrices, in new containers."""
    slots = {slot: getattr(adata, slot).copy() for slot in ("obs", "var", "uns")}
    return slots | {slot: dict(getattr(adata, slot)) for slot in ("obsm", "varm", "obsp")}


class Cells:
    """One simulation in both kinds of storage, with the results of the steps that have been run on it."""

    def __init__(self, adata):
        sparse = {"logs": adata.X, "counts": adata.layers["counts"]}
        self.matrices = {"sparse": sparse, "dense": {units: matrix.toarray() for units, matrix in sparse.items()}}
        self.annotations, self.steps = copy_annotations(adata), set()

    def build_adata(self, reads, storage="sparse"):
        """A new object around the shared matrices. With counts in X, it has no trace of the logarithms."""
        matrices = self.matrices[storage]
        slots = {slot: value.copy() for slot, value in self.annotations.items()}
        if reads == "counts":
            del slots["uns"]["log1p"]
            return ad.AnnData(matrices["counts"], **slots)
        return ad.AnnData(matrices["logs"], layers={"counts": matrices["counts"]}, **slots)
