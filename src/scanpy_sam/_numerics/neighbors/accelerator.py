"""The neighbour search and the connectivities on a PyTorch device. Importing this needs the ``gpu`` extra."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch

from ..._dispatch import Implementations
from ..._matrix.accelerator.device import Device, download_array
from . import graph, search

#: Scores are first reduced to the maxima of groups of this size, since a maximum is much cheaper than a selection.
_GROUP_SIZE = 32
#: The search is exact if its scores fill at most this many dense temporaries.
_MAX_EXACT_TILES = 32
_RECALL, _N_TRIAL_QUERIES, _N_KMEANS_ITERATIONS = 0.99, 2000, 5
_N_NEWTON_STEPS = 24


def _as_points(coordinates: torch.Tensor) -> torch.Tensor:
    """Append ``-|p|² / 2``. The inner product with a query that ends in 1 then decreases with their distance."""
    return torch.cat([coordinates, -0.5 * coordinates.square().sum(1, keepdim=True)], 1)


def _search_exact(device: Device, queries: torch.Tensor, points: torch.Tensor, k: int) -> torch.Tensor:
    """For each query, the ``k`` points of largest inner product."""
    n_groups = -(-len(points) // _GROUP_SIZE)
    parts = queries.split(max(device.dense_entries // len(points), 1))
    if k == 1:
        return torch.cat([(part @ points.T).argmax(1, keepdim=True) for part in parts])
    if n_groups < 4 * k:
        return torch.cat([(part @ points.T).topk(k).indices for part in parts])
    padding = points.new_zeros(n_groups * _GROUP_SIZE - len(points), points.shape[1])
    padding[:, -1] = -1e30
    padded, steps = torch.cat([points, padding]), torch.arange(_GROUP_SIZE, device=device.name) * n_groups
    nearest = []
    for part in parts:
        scores = part @ padded.T
        # The k best points lie in the k groups of largest maxima.
        groups = scores.view(len(part), _GROUP_SIZE, n_groups).amax(1).topk(k, sorted=False).indices
        candidates = (groups[:, :, None] + steps).flatten(1)
        nearest.append(candidates.gather(1, scores.gather(1, candidates).topk(k).indices))
    return torch.cat(nearest)


def _fit_centroids(device: Device, points: torch.Tensor, n_lists: int) -> torch.Tensor:
    rows = np.random.default_rng(0).choice(len(points), min(len(points), 64 * n_lists), replace=False)
    sample = points[device.upload_array(rows)]
    centroids = sample[:n_lists].clone()
    sample[:, -1] = 1
    for _ in range(_N_KMEANS_ITERATIONS):
        labels = _search_exact(device, sample, centroids, 1)
        # A product, unlike an indexed addition, sums in a fixed order.
        sums = (labels == torch.arange(len(centroids), device=device.name)).T.float() @ sample
        sums = sums[sums[:, -1] > 0]
        centroids = _as_points(sums[:, :-1] / sums[:, -1:])
    return centroids


def _split_by_label(labels: torch.Tensor, n_labels: int) -> tuple[torch.Tensor, ...]:
    return labels.argsort(stable=True).split(labels.bincount(minlength=n_labels).tolist())


def _search_approximate(device: Device, queries: torch.Tensor, points: torch.Tensor, k: int) -> torch.Tensor:
    """An inverted file in which the queries of one centroid probe the same lists, so that each takes one product.

    The number of probes is the smallest that gives ``_RECALL`` on a sample of the queries.
    """
    centroids = _fit_centroids(device, points, max(int(math.sqrt(len(points)) / 3), 2))
    as_queries = torch.cat([points[:, :-1], points.new_ones(len(points), 1)], 1)
    point_labels, query_labels = (_search_exact(device, each, centroids, 1)[:, 0] for each in (as_queries, queries))
    ranking = (centroids[:, :-1] @ centroids[:, :-1].T + centroids[:, -1]).argsort(1, descending=True)
    trial = slice(None, None, max(len(queries) // _N_TRIAL_QUERIES, 1))
    ranks = ranking.argsort(1)[
        query_labels[trial, None], point_labels[_search_exact(device, queries[trial], points, k)]
    ]
    n_probes = int(np.quantile(download_array(ranks), _RECALL, method="higher")) + 1
    members = _split_by_label(point_labels, len(centroids))
    sizes = np.array([len(each) for each in members])
    nearest = torch.empty(len(queries), k, dtype=torch.int64, device=device.name)
    for rows, lists in zip(_split_by_label(query_labels, len(centroids)), download_array(ranking), strict=True):
        if len(rows):
            n_lists = max(n_probes, int(np.searchsorted(np.cumsum(sizes[lists]), k)) + 1)
            candidates = torch.cat([members[index] for index in lists[:n_lists]])
            nearest[rows] = candidates[_search_exact(device, queries[rows], points[candidates], k)]
    return nearest


def _search_indices(device: Device, points: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    targets = device.upload_array(points)
    sources = targets if queries is points else device.upload_array(queries)
    # Centring and scaling keep float32 products accurate wherever the data lie.
    center = targets.mean(0)
    scale = float((targets - center).abs().max()) or 1.0
    right = _as_points(((targets - center) / scale).float())
    left = torch.cat([((sources - center) / scale).float(), right.new_ones(len(sources), 1)], 1)
    is_small = len(points) * len(queries) <= _MAX_EXACT_TILES * device.dense_entries or len(queries) <= _N_TRIAL_QUERIES
    nearest = (_search_exact if is_small else _search_approximate)(device, left, right, min(k, len(points)))
    return download_array(nearest.int())


def _compute_memberships(distances: torch.Tensor) -> torch.Tensor:
    """See :mod:`.graph`. All rows take their Newton steps together."""
    target = math.log2(distances.shape[1] + 1)
    nearest = distances.where(distances > 0, math.inf).amin(1, keepdim=True)
    gaps, means = (distances - nearest).clamp_(min=0), distances.sum(1, keepdim=True) / (distances.shape[1] + 1)
    rate, limit = torch.zeros_like(means), (1e3 / means).where(means > 0, 0)
    for _ in range(_N_NEWTON_STEPS):
        memberships = (gaps * -rate).exp_()
        total, slope = memberships.sum(1, keepdim=True), (gaps * memberships).sum(1, keepdim=True)
        is_active = (total - target >= 1e-5) & (slope > 0) & (rate < limit)
        if not is_active.any():
            break
        rate = (rate + total / slope * (total / target).log()).minimum(limit).where(is_active, rate)
    return memberships


def _compute_connectivities(device: Device, neighbors: search.Neighbors) -> sp.csr_matrix:
    n_cells = len(neighbors.indices)
    memberships = _compute_memberships(device.upload_array(neighbors.distances)[:, 1:]).float()
    is_edge = memberships > 0
    rows, columns = is_edge.nonzero()[:, 0], device.upload_array(neighbors.indices)[:, 1:][is_edge].long()
    keys, inverse = torch.cat([rows * n_cells + columns, columns * n_cells + rows]).unique(return_inverse=True)
    # The union is 1 - (1 - a) (1 - b). A sum of two terms does not depend on their order.
    logs = memberships.new_zeros(len(keys)).index_add_(0, inverse, (-memberships[is_edge]).log1p_().repeat(2))
    indptr = torch.searchsorted(keys, torch.arange(n_cells + 1, device=device.name) * n_cells)
    parts = logs.expm1_().neg_(), (keys % n_cells).int(), indptr
    return sp.csr_matrix(tuple(map(download_array, parts)), shape=(n_cells, n_cells))


def bind_searches(device: Device) -> Implementations:
    """Map the search and the connectivities on the host to their implementations on ``device``."""
    return {
        search.search_indices: partial(_search_indices, device),
        graph.compute_connectivities: partial(_compute_connectivities, device),
    }
