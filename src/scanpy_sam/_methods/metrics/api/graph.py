"""Metrics of one neighbour graph, and the difference between two."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from .... import _anndata, _matrix
from ...._anndata import get_source, public_function
from ...._numerics.gene_statistics import compute_fano_factors
from ...._parallel import limit_threads
from ...sam.api.inputs import read_sam_data
from ...sam.solver import FLAVORS
from ...sam.storage import SamKeys
from ..solver import network
from .labels import read_labels

if TYPE_CHECKING:
    from anndata import AnnData


def _read_edges(data: Any, neighbors_key: str | None) -> sp.csr_matrix:
    edges = _anndata.read_graph(data, neighbors_key)
    if not edges.nnz:
        raise ValueError("The graph has no edges between different cells. Build one with `sam.tl.sam(adata)`.")
    return edges


@public_function
def nacc(data: Any, *, neighbors_key: str | None = None, n_jobs: int | None = None) -> float:
    """The network-average clustering coefficient: how often a cell's neighbours are neighbours of each other.

    Edges keep their direction and lose their weight. See :doc:`/methods/metrics`.

    Parameters
    ----------
    data
        An AnnData with a neighbour graph, or a cells × cells matrix whose non-zero entries are the edges.
    neighbors_key
        The graph's ``key_added``, or a key of ``obsp``.

    Returns
    -------
    A number from 0 to 1.

    Examples
    --------
    >>> import numpy as np
    >>> import scanpy_sam as sam
    >>> sam.metrics.nacc(np.ones((4, 4)))
    1.0
    """
    edges = _read_edges(data, neighbors_key)
    with limit_threads(n_jobs):
        return float(network.compute_clustering_coefficients(edges).mean())


@public_function
def modularity(
    data: Any,
    labels: Any = None,
    *,
    neighbors_key: str | None = None,
    rng: int | np.random.Generator | None = 0,
) -> float:
    """The fraction of edges that lie within groups, minus the fraction expected by chance.

    Edges lose their direction and their weight. See :doc:`/methods/metrics`.

    Parameters
    ----------
    data
        An AnnData with a neighbour graph, or a cells × cells matrix whose non-zero entries are the edges.
    labels
        A column of ``obs``, or one label for each cell. A cell without a label is a group of its own. By default
        Louvain's method looks for the partition of highest modularity.
    neighbors_key
        The graph's ``key_added``, or a key of ``obsp``.

    Returns
    -------
    A number from -0.5 to 1. Neighbour graphs of pure noise reach 0.2 to 0.3.

    Examples
    --------
    >>> import numpy as np
    >>> import scanpy_sam as sam
    >>> two_cliques = np.kron(np.eye(2), np.ones((5, 5)))
    >>> sam.metrics.modularity(two_cliques)
    0.5
    """
    undirected_graph = network.symmetrize_graph(_read_edges(data, neighbors_key))
    if labels is None:
        return network.compute_modularity(
            undirected_graph, network.find_communities(undirected_graph, _anndata.create_generator(rng))
        )
    groups = read_labels(data, labels, "labels", undirected_graph.shape[0])
    singleton_codes = len(groups.names) + np.arange(len(groups.codes))
    return network.compute_modularity(undirected_graph, np.where(groups.codes < 0, singleton_codes, groups.codes))


@public_function
def spatial_dispersion(
    adata: AnnData,
    graph: Any = None,
    *,
    neighbors_key: str | None = None,
    n_genes: int = 100,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    n_jobs: int | None = None,
) -> float:
    """How unevenly genes are expressed along a graph: the norm of the largest Fano factors of neighbourhood means.

    A neighbourhood includes the cell itself. The value grows with the scale of the logarithms, so compare graphs on
    one matrix. See :doc:`/methods/metrics`.

    Parameters
    ----------
    adata
        The expression. Counts are read normalised and log-transformed.
    graph
        A cells × cells matrix, or another AnnData of the same cells. By default the graph of ``adata``.
    neighbors_key
        The graph's ``key_added``, or a key of ``obsp``.
    n_genes
        How many of the largest dispersions count.
    layer, units
        By default the matrix that SAM's graph came from, else ``X``. For a corrected layer, its parent is read.

    Returns
    -------
    A number from 0 up.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> sam.metrics.spatial_dispersion(adata) > 1
    True
    """
    _anndata.check_min_integer("n_genes", n_genes, 1)
    edges = _read_edges(adata if graph is None else graph, neighbors_key)
    _require_same_cells(adata, graph, adata.n_obs, edges.shape[0])
    source = get_source(adata, "obsp", SamKeys.from_key(neighbors_key).distances) if graph is None else None
    with limit_threads(n_jobs):
        expression = _anndata.read_expression(
            adata, layer, units, need="log", inherit=source, dtype=np.float32, out_of_core=True
        )
        log_matrix = expression.matrix
        if expression.scan.n_negative:
            log_matrix = read_sam_data(adata, FLAVORS["adaptive"], layer=expression.source.layer, units="log")[
                0
            ].expression
        if log_matrix.storage != "memory":
            size = 16 * expression.scan.n_nonzero if log_matrix.is_sparse else 8 * adata.n_obs * adata.n_vars
            _anndata.require_memory(size, "Reading the whole matrix", "Measure a subset of the genes.")
        neighborhoods = _anndata.add_self_edges(edges)[network.order_by_locality(edges)]
        dispersions = compute_fano_factors(
            _matrix.compute_neighborhood_moments(
                _matrix.load_rows(log_matrix), neighborhoods.indptr, neighborhoods.indices
            )
        )
    return float(np.linalg.norm(np.sort(dispersions)[-n_genes:]))


@public_function
def adjacency_error(
    first: Any, second: Any = None, *, neighbors_key: str | None = None, second_key: str | None = None
) -> float:
    """The fraction of directed edges in which two graphs of the same cells differ.

    Parameters
    ----------
    first, second
        Each an AnnData with a neighbour graph, or a cells × cells matrix. Without ``second``, both graphs are in
        ``first``.
    neighbors_key, second_key
        The ``key_added`` or ``obsp`` key of each graph. With two AnnData objects, ``neighbors_key`` serves for both.

    Returns
    -------
    0 for equal graphs, and 1 if they share no edge.

    Examples
    --------
    >>> import numpy as np
    >>> import scanpy_sam as sam
    >>> ring = np.roll(np.eye(5), 1, axis=1)
    >>> sam.metrics.adjacency_error(ring, ring), sam.metrics.adjacency_error(ring, ring.T)
    (0.0, 1.0)
    """
    if second is None and (not hasattr(first, "obsp") or neighbors_key == second_key):
        raise ValueError("Two graphs are needed. Pass a second one, or name another graph of adata with second_key=...")
    first_edges = _read_edges(first, neighbors_key)
    second_edges = (
        _read_edges(first, second_key) if second is None else _read_edges(second, second_key or neighbors_key)
    )
    _require_same_cells(first, second, first_edges.shape[0], second_edges.shape[0])
    return float((first_edges != second_edges).nnz / (first_edges.nnz + second_edges.nnz))


def _require_same_cells(first: Any, second: Any, n_first: int, n_second: int) -> None:
    if n_first != n_second:
        raise ValueError(f"Both arguments must cover the same cells; they have {n_first:,} and {n_second:,}.")
    if hasattr(first, "obs_names") and hasattr(second, "obs_names") and list(first.obs_names) != list(second.obs_names):
        raise ValueError("The two objects differ in their obs_names. Align them first: `second[first.obs_names]`.")
