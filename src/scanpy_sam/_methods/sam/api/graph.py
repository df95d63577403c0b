"""The neighbour graph: the one that SAM starts from, and the search for the final one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from .... import _anndata
from ...._numerics import neighbors
from ...._parallel import get_thread_count
from ..solver import Settings

if TYPE_CHECKING:
    from anndata import AnnData

_TRANSFORMERS = ("pynndescent", "sklearn")


def read_initial_graph(adata: AnnData, init: Any) -> Any:
    """``"dispersion"``, ``"random"``, or the graph that ``init`` names or is, in which each cell lists itself."""
    if not isinstance(init, str):
        edges = _anndata.read_graph(init)
    elif init in {"dispersion", "random"}:
        return init
    elif init in adata.uns or init in adata.obsp:
        edges = _anndata.read_graph(adata, init)
    else:
        raise ValueError(f"init must be 'dispersion', 'random', the key of a graph in adata or a matrix; got {init!r}.")
    if edges.shape[0] != adata.n_obs:
        raise ValueError(f"init is a graph of {edges.shape[0]:,} cells, and adata has {adata.n_obs:,}.")
    return _anndata.add_self_edges(edges)


def check_transformer(transformer: Any) -> None:
    """Raise unless ``transformer`` is ``None``, a supported name or an object with ``fit_transform``."""
    is_instance = hasattr(transformer, "fit_transform") and not isinstance(transformer, type)
    if not (transformer is None or is_instance or (isinstance(transformer, str) and transformer in _TRANSFORMERS)):
        raise ValueError(
            "transformer must be None, 'pynndescent', 'sklearn', or an instance with the interface of "
            f"sklearn.neighbors.KNeighborsTransformer; got {transformer!r}."
        )


def _create_transformer(name: str, k: int, rng: np.random.Generator) -> Any:
    if name == "sklearn":
        from sklearn.neighbors import KNeighborsTransformer

        return KNeighborsTransformer(n_neighbors=k - 1, n_jobs=get_thread_count())
    from pynndescent import PyNNDescentTransformer

    # On several threads, its result depends on their number.
    return PyNNDescentTransformer(n_neighbors=k, random_state=int(rng.integers(2**31)), n_jobs=1)


def find_cell_neighbors(
    embedding: np.ndarray, settings: Settings, transformer: Any, rng: np.random.Generator
) -> neighbors.Neighbors:
    """Each cell's nearest cells, itself first. As in Scanpy, a transformer instance has its own ``n_neighbors``."""
    k = settings.n_neighbors
    if transformer is None:
        return neighbors.find_neighbors(embedding, k, settings.metric)
    if isinstance(transformer, str):
        transformer = _create_transformer(transformer, k, rng)
    else:
        k = getattr(transformer, "n_neighbors", k)
    # In these coordinates, Euclidean and cosine distance both rank neighbours as the requested metric does.
    graph, n_cells = transformer.fit_transform(neighbors.as_euclidean(embedding, settings.metric)), len(embedding)
    if not sp.issparse(graph) or graph.shape != (n_cells, n_cells):
        raise ValueError(
            f"transformer.fit_transform must return a sparse matrix of {n_cells:,} × {n_cells:,} distances."
        )
    entries = graph.tocoo()
    rows, columns, distances = (
        values[entries.row != entries.col] for values in (entries.row, entries.col, entries.data)
    )
    counts = np.bincount(rows, minlength=n_cells)
    if counts.min() < max(k - 1, 1):
        raise ValueError(
            f"transformer returned only {counts.min()} other cells for cell {counts.argmin()}, and n_neighbors={k} "
            f"needs {max(k - 1, 1)}."
        )
    nearest = columns[np.lexsort((distances, rows))][(np.cumsum(counts) - counts)[:, None] + np.arange(max(k - 1, 1))]
    return neighbors.measure_neighbors(embedding, np.column_stack([np.arange(n_cells), nearest]), settings.metric)
