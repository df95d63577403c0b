"""Counts along a tree of lineages, with the truth attached."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _anndata
from .._anndata import public_function
from . import _counts

_PATTERNS = ("flat", "trend", "transient", "branch")
_BRANCH_POINT_FRACTION = 0.2  # fraction of a branch that still belongs to the cluster on the branch point


@dataclass(frozen=True)
class _Segment:
    """A stretch of the tree between branch points, shared by ``lineages``."""

    lineages: range
    start: float
    stop: float
    parent: int


@public_function
def branching(
    n_cells: int = 1000, n_genes: int = 500, *, n_lineages: int = 2, rng: int | np.random.Generator | None = 0
) -> AnnData:
    """Simulate cells that differentiate along a binary tree.

    Every lineage runs from time 0 to 1. Counts are negative binomial. The expected library does not change along
    the tree, so flat genes stay flat after normalisation.

    Parameters
    ----------
    n_cells
        Number of cells.
    n_genes
        Number of genes, at least 20. Half of them change.
    n_lineages
        Number of leaves of the tree. More than four take more than five principal components to tell apart.

    Returns
    -------
    Raw counts as a float32 CSR matrix, with

    ``obs['true_time']``, ``obs['true_size_factor']``
        Time and relative depth of each cell.
    ``obs['true_lineage']``
        The cell's fate, ``'1'``, ``'2'``, …; drawn at random for cells that have not branched yet.
    ``obsm['true_weights']``
        Cells × lineages: 1 where the cell lies on the lineage, else 0.
    ``obs['cluster']``
        Stretches of the tree. The root is ``'0'``.
    ``var['true_pattern']``
        ``'flat'``; ``'trend'`` or ``'transient'``, which are equal in all lineages; or ``'branch'``.
    ``var['true_changing']``, ``var['true_differs']``
        Whether the gene changes with time, and whether it differs between lineages.
    ``uns['true_root']``, ``uns['true_lineages']``
        The root cluster, and the clusters of each lineage in order.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 50)
    >>> adata.uns["true_lineages"]["2"].tolist()
    ['0', '1', '2', '5', '6']
    """
    for name, value, minimum in (("n_cells", n_cells, 1), ("n_genes", n_genes, 20), ("n_lineages", n_lineages, 1)):
        _anndata.check_min_integer(name, value, minimum)
    _counts.check_simulation_memory(n_cells, n_genes, min(0.8, 3000 / n_genes))
    rng = _anndata.create_generator(rng)
    tree = _build_tree(n_lineages)
    start, stop = np.array([(segment.start, segment.stop) for segment in tree]).T
    member = np.array([[lineage in segment.lineages for lineage in range(n_lineages)] for segment in tree])

    segment = rng.choice(len(tree), n_cells, p=(stop - start) / (stop - start).sum())
    progress = rng.random(n_cells)
    time = start[segment] + progress * (stop - start)[segment]
    fate = member.argmax(axis=1)[segment] + rng.integers(member.sum(axis=1)[segment])
    size = rng.lognormal(0, 0.25, n_cells)
    cluster, paths = _assign_clusters(tree, segment, progress)

    # More branches need more genes to tell them apart.
    kinds = [0, 1, 0, 2] if n_lineages == 1 else [0, 1, 0, 2, 0, 1 if n_lineages == 2 else 3, 0, 3, 0, 3]
    pattern = rng.permutation(np.resize(kinds, n_genes))
    genes = _Genes(pattern, start, stop, member, rng)
    counts = _counts.sample_negative_binomial(
        lambda rows: genes.compute_means(time[rows], fate[rows]) * size[rows, None], n_cells, n_genes, rng
    )

    names = [str(lineage + 1) for lineage in range(n_lineages)]
    obs = {
        "true_time": time,
        "true_lineage": pd.Categorical.from_codes(fate, names),
        "true_size_factor": size,
        "cluster": pd.Categorical(cluster).rename_categories(str),
    }
    var = {
        "true_pattern": pd.Categorical.from_codes(pattern, _PATTERNS),
        "true_changing": pattern != 0,
        "true_differs": pattern == 3,
    }
    uns = {"true_root": "0", "true_lineages": dict(zip(names, paths, strict=True))}
    return _counts.build_adata(counts, obs, var, obsm={"true_weights": member[segment].astype(np.float64)}, uns=uns)


def _build_tree(n_lineages: int) -> list[_Segment]:
    """Halve the lineages until each is alone; parents come before their children."""
    tree: list[_Segment] = []

    def add_segment(lineages: range, start: float, parent: int) -> None:
        levels = (len(lineages) - 1).bit_length() + 1
        tree.append(_Segment(lineages, start, start + (1 - start) / levels, parent))
        if len(lineages) > 1:
            half, index = len(lineages) // 2, len(tree) - 1
            add_segment(lineages[:half], tree[index].stop, index)
            add_segment(lineages[half:], tree[index].stop, index)

    add_segment(range(n_lineages), 0.0, -1)
    return tree


def _assign_clusters(
    tree: list[_Segment], segment: np.ndarray, progress: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Cut each segment into clusters, so that one lies across every branch point."""
    cluster = np.empty(len(segment), np.int64)
    paths: list[list[int]] = []
    count = 0
    for index, part in enumerate(tree):
        is_leaf = len(part.lineages) == 1
        if part.parent < 0:
            before, cuts = [], [0, 0.25, 0.5, 0.75] if is_leaf else [0, 0.4, 0.8]
        else:
            before, cuts = (
                paths[part.parent],
                [_BRANCH_POINT_FRACTION, 0.6] if is_leaf else [_BRANCH_POINT_FRACTION, 0.5, 0.8],
            )
        paths.append([*before, *range(count, count + len(cuts))])
        count += len(cuts)
        is_in_segment = segment == index
        cluster[is_in_segment] = np.array(paths[-1])[
            len(before) - 1 + np.searchsorted(cuts, progress[is_in_segment], side="right")
        ]
    ends = [path for path, part in zip(paths, tree, strict=True) if len(part.lineages) == 1]
    return cluster, [np.array([str(label) for label in path], dtype=object) for path in ends]


class _Genes:
    """Each gene's expected count as a function of time and fate."""

    def __init__(
        self, pattern: np.ndarray, start: np.ndarray, stop: np.ndarray, member: np.ndarray, rng: np.random.Generator
    ) -> None:
        n = len(pattern)
        base = rng.lognormal(0, 0.7, n)
        self.base = base * min(3.0, 3000 / n) / base.mean()
        self.pattern = pattern
        self.peak = rng.uniform(0.2, 0.8, n)
        self.effect = rng.uniform(1.5, 2.5, n)
        branch = np.zeros(n, np.int64)
        for kind in (1, 2, 3):
            # Signs alternate within a pattern and branch, so that no gene's change is lost in rebalancing the library.
            order = np.arange(np.sum(pattern == kind))
            self.effect[pattern == kind] *= 1 - 2 * (order % 2)
            if kind == 3:
                branch[pattern == kind] = 1 + order // 2 % max(1, len(start) - 1)
        self.start, self.length, self.member = start[branch], (stop - start)[branch], member[branch].T

    def compute_means(self, time: np.ndarray, fate: np.ndarray) -> np.ndarray:
        t = time[:, None]
        trend, transient, branch = (self.pattern == kind for kind in (1, 2, 3))
        shape = np.zeros((len(time), len(self.base)))
        shape[:, trend] = np.tanh(3 * (t - self.peak[trend])) / 2
        shape[:, transient] = np.exp(-(((t - self.peak[transient]) / 0.25) ** 2)) - 0.5
        ramp = np.clip((t - self.start[branch]) / self.length[branch], 0, 1)
        shape[:, branch] = ramp * self.member[:, branch][fate]
        mean = self.base * np.exp(shape * self.effect)
        for group in (trend | transient, branch):
            if group.any():
                mean[:, group] *= self.base[group].sum() / mean[:, group].sum(axis=1, keepdims=True)
        return mean
