"""A simulated droplet atlas of 20,000 genes, about 2,250 of them detected in a cell.

Six broad types split into four subtypes each, which differ in 80 genes. Eight continuous programmes run through all
types and say nothing about them.
"""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from scanpy_sam._parallel import compile_kernel, imap_parallel, limit_threads, split_range

N_GENES, N_TYPES, DEPTH, BLOCK = 20_000, 24, 4000, 1000


@compile_kernel
def _draw_counts(rates, depths, rng, indptr, indices, data):
    """Poisson counts, as the arrivals of one process that runs through a cell's genes."""
    filled = 0
    for i in range(len(rates)):
        spacing = rates[i].sum() / depths[i]
        wait = rng.standard_exponential() * spacing
        for gene in range(rates.shape[1]):
            wait -= rates[i, gene]
            if wait < 0:
                indices[filled], data[filled] = gene, 0
                while wait < 0:
                    data[filled] += 1
                    wait += rng.standard_exponential() * spacing
                filled += 1
        indptr[i + 1] = filled


def _draw_effects(rng, count, n_genes, mean, sd):
    effects = np.zeros((count, N_GENES), np.float32)
    for row in effects:
        row[rng.permutation(N_GENES)[:n_genes]] = rng.normal(mean, sd, n_genes)
    return effects


def simulate_blocks(n_cells, seed):
    """The table of true types, and an iterator over CSR blocks of counts."""
    rng = np.random.default_rng(seed)
    broad = _draw_effects(rng, 6, 400, 0, 1.2)[np.arange(N_TYPES) % 6]
    log_rates = rng.normal(0, 1.9, N_GENES).astype(np.float32) + broad + _draw_effects(rng, N_TYPES, 80, 0.6, 0.9)
    programmes = _draw_effects(rng, 8, 150, 0, 0.35)
    types = rng.choice(N_TYPES, n_cells, p=rng.dirichlet(np.full(N_TYPES, 1.5)))

    def simulate_block(rows):
        block_rng, n = np.random.default_rng([seed, rows.start]), rows.stop - rows.start
        rates = np.exp(log_rates[types[rows]] + block_rng.standard_normal((n, 8), dtype=np.float32) @ programmes)
        indptr, indices, data = np.zeros(n + 1, np.int32), np.empty(rates.size, np.int32), np.empty(rates.size, "f4")
        _draw_counts(rates, DEPTH * block_rng.lognormal(0, 0.35, n), block_rng, indptr, indices, data)
        return sp.csr_matrix((data[: indptr[-1]].copy(), indices[: indptr[-1]].copy(), indptr), shape=rates.shape)

    return pd.DataFrame({"label": types}, index=np.arange(n_cells).astype(str)), imap_parallel(
        simulate_block, split_range(n_cells, BLOCK)
    )


def simulate_atlas(n_cells, seed=0):
    with limit_threads():
        obs, parts = simulate_blocks(n_cells, seed)
        return ad.AnnData(sp.vstack(list(parts), format="csr"), obs=obs)


def write_atlas(path, n_cells, seed=0):
    """Write an h5ad file block by block, with 64-bit offsets."""
    obs, parts = simulate_blocks(n_cells, seed)
    ad.settings.allow_write_nullable_strings = True
    ad.AnnData(obs=obs, var=pd.DataFrame(index=np.arange(N_GENES).astype(str))).write_h5ad(path)
    with limit_threads(), h5py.File(path, "r+") as file:
        file.pop("X", None)
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": (n_cells, N_GENES)})
        for name, dtype in (("data", "f4"), ("indices", "i4")):
            group.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(2**20,))
        lengths = [[0]]
        for part in parts:
            lengths.append(np.diff(part.indptr))
            for name in ("data", "indices"):
                group[name].resize((len(group[name]) + part.nnz,))
                group[name][-part.nnz :] = getattr(part, name)
        group["indptr"] = np.cumsum(np.concatenate(lengths), dtype=np.int64)
