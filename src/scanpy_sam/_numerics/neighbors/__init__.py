"""Nearest neighbours, and the graphs and votes built on them."""

from .graph import build_distance_matrix, compute_connectivities
from .labels import count_votes
from .search import METRICS, Neighbors, as_euclidean, find_neighbor_indices, find_neighbors, measure_neighbors

__all__ = [
    "METRICS",
    "Neighbors",
    "as_euclidean",
    "build_distance_matrix",
    "compute_connectivities",
    "count_votes",
    "find_neighbor_indices",
    "find_neighbors",
    "measure_neighbors",
]
