"""What the simulations share. A seed's counts depend on the blocks and on the order of the draws, so both are fixed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .. import _anndata
from .._matrix import Block
from .._parallel import split_range

_DISPERSION = 0.2


def check_simulation_memory(n_cells: int, n_genes: int, density: float) -> None:
    """Refuse a simulation that will not fit, given about what fraction of its counts is not zero."""
    what = f"Simulating {n_cells:,} cells × {n_genes:,} genes"
    _anndata.require_memory(16 * density * n_cells * n_genes, what, "Ask for fewer.")


def _to_csr(counts: np.ndarray) -> sp.csr_matrix:
    return Block.from_array(counts, np.float32).drop_zeros().array()


def sample_poisson(means: np.ndarray, n_cells: int, rng: np.random.Generator) -> sp.csr_matrix:
    """Counts about one mean for each gene."""
    sizes = [(rows.stop - rows.start, len(means)) for rows in split_range(n_cells, 2**20 // len(means))]
    return sp.vstack([_to_csr(rng.poisson(means, size)) for size in sizes], format="csr")


def sample_negative_binomial(
    means: Callable[[slice], np.ndarray], n_cells: int, n_genes: int, rng: np.random.Generator
) -> sp.csr_matrix:
    """Overdispersed counts about the ``means`` of each block of cells."""

    def sample_block(rows: slice) -> sp.csr_matrix:
        rates = means(rows) * _DISPERSION
        rates *= rng.standard_gamma(1 / _DISPERSION, rates.shape)
        return _to_csr(rng.poisson(rates))

    return sp.vstack([sample_block(rows) for rows in split_range(n_cells, 2**22 // n_genes)], format="csr")


def build_adata(counts: sp.csr_matrix, obs: dict[str, Any], var: dict[str, Any], **slots: Any) -> AnnData:
    """The counts, with numbered cells and genes."""
    cells, genes = [f"cell{i}" for i in range(counts.shape[0])], [f"gene{j}" for j in range(counts.shape[1])]
    return AnnData(counts, obs=pd.DataFrame(obs or None, index=cells), var=pd.DataFrame(var, index=genes), **slots)
