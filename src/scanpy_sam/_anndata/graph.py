"""Finding a neighbour graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from .lazy import load_value


def read_graph(data: Any, neighbors_key: str | None = None) -> sp.csr_matrix:
    """The directed edges, as ones, without a cell's edge to itself.

    ``data`` is a square matrix, or an AnnData in which ``neighbors_key`` names a ``uns`` record or an ``obsp`` entry.
    """
    if hasattr(data, "obsp"):
        key = neighbors_key or "neighbors"
        record = data.uns.get(key)
        slot = (record.get("distances_key") if isinstance(record, dict) else None) or neighbors_key or "distances"
        if slot not in data.obsp:
            raise ValueError(
                f"adata has no neighbour graph {key!r}. Run `sam.tl.sam(adata)` or `sc.pp.neighbors(adata)` first; "
                "a graph made with key_added='x' is found with neighbors_key='x'."
            )
        data = load_value(data.obsp[slot])
    if len(shape := np.shape(data)) != 2 or shape[0] != shape[1]:
        raise ValueError(f"A graph must be a cells × cells matrix; got shape {shape}.")
    entries = sp.coo_matrix(data)
    kept = (entries.row != entries.col) & (entries.data != 0)
    edges = sp.csr_matrix((np.ones(kept.sum(), np.float32), (entries.row[kept], entries.col[kept])), shape=shape)
    edges.data[:] = 1
    return edges


def add_self_edges(edges: sp.csr_matrix) -> sp.csr_matrix:
    """Neighbourhoods: each cell and its neighbours."""
    return edges + sp.identity(edges.shape[0], np.float32, format="csr")
