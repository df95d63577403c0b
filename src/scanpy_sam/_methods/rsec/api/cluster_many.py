"""The first step of RSEC: candidate clusterings."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd
import scipy.sparse as sp

from .... import _anndata
from ...._anndata import Source, public_function
from ...._numerics.neighbors import METRICS, as_euclidean
from ...._parallel import get_thread_count, limit_threads
from .. import storage
from ..solver.candidates import (
    Candidates,
    Procedure,
    Setting,
    Similarity,
    choose_dimensions,
    choose_ks,
    choose_resolutions,
    cluster_graphs,
    cluster_many,
)
from ..solver.sketch import choose_landmarks
from ..solver.space import Method, Resampling, Space
from ..solver.tight import Cut

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def rsec_cluster_many(
    adata: AnnData,
    use_rep: str | None = None,
    *,
    n_pcs: int | Sequence[int] | None = None,
    k: int | Sequence[int] | None = None,
    method: Method | Sequence[Method] | None = None,
    resolution: float | Sequence[float] | None = None,
    metric: str | None = None,
    distances: str | np.ndarray | None = None,
    resampling: Resampling | None = "subsample",
    n_subsamples: int = 100,
    fraction: float = 0.7,
    similarity: Similarity = "profile",
    cut: Cut = "average",
    alpha: float | Sequence[float] = 0.1,
    sequential: bool = False,
    beta: float | Sequence[float] = 0.9,
    min_size: int = 5,
    min_silhouette: float | None = None,
    max_cells: int = 2500,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Cluster the cells many times, to get candidates for :func:`rsec_consensus`.

    By default, the candidates are Louvain communities of a neighbor graph at 16 resolutions. With ``k``, or any other
    option from ``distances`` to ``min_silhouette`` except ``min_size``, they follow R: for each combination of
    ``method``, ``n_pcs``, ``k``, ``alpha`` and ``beta``, many resamples of the cells are clustered, and the groups that
    stay together are kept.

    Parameters
    ----------
    adata
        Annotated data with an embedding, or with ``distances``.
    use_rep
        Key in ``obsm``. By default ``X_sam``, else ``X_pca``.
    n_pcs
        Numbers of leading columns. By default all; with resampling, also two lower numbers.
    k
        Numbers of base clusters; in a sequential search, those to start from. By default six values, which increase
        with the number of cells and of evident groups.
    method
        ``"louvain"``; or for resampling ``"kmeans"``, ``"pam"`` (the default with ``distances``) or ``function(x, k)``.
        The function gets the coordinates of some cells, or their square matrix of ``distances``, and returns a label
        for each; -1 leaves a cell unassigned.
    resolution
        Resolutions of ``"louvain"``. By default from 0.3 to at most 60, depending on the number of cells.
    metric
        ``"euclidean"``, ``"cosine"`` or ``"correlation"``. By default the embedding's own.
    distances
        Distances between all pairs of cells, or their key in ``obsp``, in place of an embedding. Merging still uses
        an embedding if there is one.
    resampling
        ``"subsample"``, ``"bootstrap"``, or ``None`` to cluster all cells once.
    n_subsamples
        Number of resamples.
    fraction
        Fraction of the cells in a subsample.
    similarity
        What the cut is applied to. ``"pairs"``: how often two cells are clustered together, as in R.
        ``"profile"``: how alike their rows of that matrix are, which keeps whole a population that every resample
        splits in another place.
    cut
        ``"average"``: each cell's mean similarity within its cluster is at least ``1 - alpha``. ``"maximum"``: that
        of every pair is. ``"tight"``: the same, for clusters grown from cells that are always together.
    alpha
        Lower values give tighter clusters.
    sequential
        Raise ``k`` until a cluster stays the same, remove it, and repeat on the other cells.
    beta
        The Jaccard index at which a cluster has stayed the same.
    min_size
        Cells of smaller clusters are unassigned.
    min_silhouette
        Cells with a lower silhouette width are unassigned.
    max_cells
        On larger data, only this many landmark cells are resampled, and the others follow their nearest landmarks.
        Silhouette widths use this many cells.
    key_added
        Replaces ``rsec`` in every key.

    Returns
    -------
    A copy if ``copy=True``, else ``None``. An earlier consensus and merging under the same key are removed.

    ``obsm['rsec_clusterings']``
        DataFrame of int32 labels, one column for each candidate. Unassigned cells have -1.
    ``uns['rsec']``
        ``'candidates'``: each one's settings, number of clusters, unassigned fraction and mean silhouette width.
        ``'params'``: the settings that they share.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scanpy_sam as sam
    >>> adata = sc.datasets.blobs(n_centers=3, n_observations=90)
    >>> adata.obsm["X_pca"] = adata.X
    >>> sam.tl.rsec_cluster_many(adata, n_pcs=10, k=[2, 3, 4], method="pam", resampling=None)
    >>> adata.uns["rsec"]["candidates"]["silhouette"].idxmax()
    'k=3'
    """
    out = storage.create_outputs(adata, key_added, copy)
    procedure = Procedure(resampling, n_subsamples, fraction, similarity, cut, min_size, min_silhouette)
    grid = Grid(n_pcs, k, method, alpha, beta if sequential else None, resolution)
    with limit_threads(n_jobs):
        run = find_candidates(
            adata, use_rep, metric, distances, grid, procedure, max_cells, _anndata.create_generator(rng)
        )
    return storage.write_run(adata, out, key_added, run)


@dataclass(frozen=True)
class Grid:
    """The user's values for each setting: one, several, or ``None``."""

    n_pcs: Any
    k: Any
    method: Any
    alpha: Any
    beta: Any
    resolution: Any


def find_candidates(
    adata: AnnData,
    use_rep: str | None,
    metric: str | None,
    distances: str | np.ndarray | None,
    grid: Grid,
    procedure: Procedure,
    max_cells: int,
    rng: np.random.Generator,
) -> storage.Run:
    """Check the settings and run the step. Call it inside ``limit_threads``."""
    _check_settings(adata, grid, procedure, max_cells)
    if _uses_louvain(grid, procedure, distances):
        return _find_graph_candidates(adata, use_rep, metric, grid, procedure, max_cells, rng)
    methods = ["kmeans" if distances is None else "pam"] if grid.method is None else _list_values("method", grid.method)
    source: Source | None
    if distances is None:
        spaces, params, source = _build_spaces(adata, use_rep, grid.n_pcs, metric, all_columns=False)
    elif "kmeans" in methods or any(option is not None for option in (grid.n_pcs, metric)):
        raise ValueError("With distances, leave out n_pcs and metric, and use method='pam' or a function.")
    else:
        params, source = {"use_rep": use_rep and _anndata.read_embedding(adata, use_rep).key}, None
        spaces = {0: Space(precomputed=_read_distances(adata, distances))}
    n_clustered, widest = min(adata.n_obs, max_cells), spaces[max(spaces)]
    _anndata.require_memory(
        n_clustered**2 * (12 * len(spaces) + 24 * min(get_thread_count(), 18)),
        f"Clustering {n_clustered:,} cells against each other",
        "Lower max_cells, so that only that many landmark cells are clustered.",
    )
    landmarks = choose_landmarks(widest, max_cells, rng)
    ks = choose_ks(widest.select_cells(landmarks), rng) if grid.k is None else _list_values("k", grid.k)
    # A plain clustering has no cut, so its alphas would all give the same candidate.
    alphas = _list_values("alpha", grid.alpha) if procedure.resampling else [np.nan]
    settings = [
        Setting(*point) for point in itertools.product(methods, spaces, ks, alphas, _list_values("beta", grid.beta))
    ]
    result = cluster_many(spaces, settings, procedure, landmarks, rng)
    params |= asdict(procedure) | {"max_cells": max_cells}
    return _build_run(adata, params, _tabulate_settings(settings), result, source)


def _uses_louvain(grid: Grid, procedure: Procedure, distances: str | np.ndarray | None) -> bool:
    """Whether the candidates are Louvain communities: by default, unless an option of resampling is passed."""
    methods = [] if grid.method is None else _list_values("method", grid.method)
    has_resampling_options = (
        any(option is not None for option in (grid.k, grid.beta, distances))
        or _list_values("alpha", grid.alpha) != [0.1]
        or procedure != Procedure(min_size=procedure.min_size)
        or any(method != "louvain" for method in methods)
    )
    if has_resampling_options and ("louvain" in methods or grid.resolution is not None):
        raise ValueError(
            "method='louvain' and resolution cannot be combined with other methods, nor with k, distances or the other "
            "options of resampling. To combine candidates, pass their columns to `sam.tl.rsec_consensus`."
        )
    return not has_resampling_options


def _find_graph_candidates(
    adata: AnnData,
    use_rep: str | None,
    metric: str | None,
    grid: Grid,
    procedure: Procedure,
    max_cells: int,
    rng: np.random.Generator,
) -> storage.Run:
    resolutions = (
        choose_resolutions(adata.n_obs) if grid.resolution is None else _list_values("resolution", grid.resolution)
    )
    for resolution in resolutions:
        _anndata.check_range("resolution", resolution, 0)
    _anndata.require_memory(12 * min(adata.n_obs, max_cells) ** 2, "The silhouette widths", "Lower max_cells.")
    spaces, params, source = _build_spaces(adata, use_rep, grid.n_pcs, metric, all_columns=True)
    settings = list(itertools.product(spaces, map(float, resolutions)))
    result = cluster_graphs(spaces, settings, procedure, max_cells, rng)
    table = pd.DataFrame(settings, columns=["n_pcs", "resolution"]).assign(method="louvain", alpha=np.nan, beta=np.nan)
    table = table[["method", "n_pcs", "resolution", "alpha", "beta"]]
    params |= asdict(replace(procedure, resampling=None)) | {"max_cells": max_cells}
    return replace(_build_run(adata, params, table, result, source), space=spaces[max(spaces)])


def _list_values(name: str, value: Any) -> list[Any]:
    values = list(dict.fromkeys(value)) if pd.api.types.is_list_like(value) else [value]
    if not values:
        raise ValueError(f"{name} is empty: give one value or several.")
    return values


def _check_settings(adata: AnnData, grid: Grid, procedure: Procedure, max_cells: int) -> None:
    if adata.n_obs < 2:
        raise ValueError(f"Clustering needs at least 2 cells, and adata has {adata.n_obs}.")
    _anndata.check_option("resampling", procedure.resampling, (*get_args(Resampling), None))
    _anndata.check_option("similarity", procedure.similarity, get_args(Similarity))
    _anndata.check_option("cut", procedure.cut, get_args(Cut))
    _anndata.check_min_integer("n_subsamples", procedure.n_subsamples, 1)
    _anndata.check_min_integer("min_size", procedure.min_size, 1)
    _anndata.check_min_integer("max_cells", max_cells, 10)
    _anndata.check_range("fraction", procedure.fraction, 0.01, 1)
    if procedure.min_silhouette is not None:
        _anndata.check_range("min_silhouette", procedure.min_silhouette, -1, 1)
    for alpha in _list_values("alpha", grid.alpha):
        _anndata.check_range("alpha", alpha, 0, 1)
    for beta in () if grid.beta is None else _list_values("beta", grid.beta):
        _anndata.check_range("beta", beta, 0, 1)
    for method in () if grid.method is None else _list_values("method", grid.method):
        if not callable(method):
            _anndata.check_option("method, unless it is a function,", method, ("louvain", "kmeans", "pam"))
    for k in () if grid.k is None else _list_values("k", grid.k):
        _anndata.check_min_integer("k", k, 1)
        if k > min(adata.n_obs, max_cells):
            raise ValueError(f"k={k} exceeds the {min(adata.n_obs, max_cells):,} cells that are clustered. Lower k.")


def _build_spaces(
    adata: AnnData, use_rep: str | None, n_pcs: Any, metric: str | None, *, all_columns: bool
) -> tuple[dict[int, Space], dict[str, Any], Source]:
    widths = [] if n_pcs is None else _list_values("n_pcs", n_pcs)
    for width in widths:
        _anndata.check_min_integer("n_pcs", width, 1)
    embedding = _anndata.read_embedding(adata, use_rep, max(widths, default=None))
    metric = metric or embedding.metric
    _anndata.check_option("metric", metric, METRICS)
    n_columns = embedding.values.shape[1]
    widths = widths or ([n_columns] if all_columns else choose_dimensions(n_columns, adata.n_obs))
    if min(widths) < (min_dimensions := METRICS.index(metric) + 1):
        raise ValueError(
            f"The {metric} distance needs at least {min_dimensions} dimensions; got {min(widths)}. Raise n_pcs."
        )
    spaces = {
        int(n): Space(as_euclidean(embedding.values[:, :n], metric), angular=metric != "euclidean") for n in widths
    }
    return spaces, {"use_rep": embedding.key, "n_pcs": max(spaces), "metric": metric}, embedding.source


def _read_distances(adata: AnnData, distances: str | np.ndarray) -> np.ndarray:
    name, n = f"adata.obsp[{distances!r}]" if isinstance(distances, str) else "distances", adata.n_obs
    if isinstance(distances, str) and distances not in adata.obsp:
        raise ValueError(f"{name} is missing. Keys present: {_anndata.format_first_values(adata.obsp) or 'none'}.")
    values: Any = adata.obsp[distances] if isinstance(distances, str) else distances
    if np.shape(values) != (n, n):
        raise ValueError(f"{name} must have a row and a column for each of the {n:,} cells; got {np.shape(values)}.")
    if sp.issparse(values) and values.nnz < n * (n - 1) / 2:
        raise ValueError(f"{name} is a neighbour graph, which lacks most distances. Pass all of them, or use_rep.")
    _anndata.require_memory(24 * n**2, f"Reading the distances between {n:,} cells", "Use an embedding instead.")
    values = np.asarray(values.toarray() if sp.issparse(values) else values, np.float64)
    tolerance = 1e-6 * np.abs(values).max()
    if not np.isfinite(tolerance) or max(-values.min(), *values.diagonal(), (values - values.T).max()) > tolerance:
        raise ValueError(f"{name} must be finite, non-negative and symmetric, with zeros on its diagonal.")
    symmetric = np.ascontiguousarray(np.maximum((values + values.T) / 2, 0))
    np.fill_diagonal(symmetric, 0)
    return symmetric


def _tabulate_settings(settings: list[Setting]) -> pd.DataFrame:
    names: dict[Any, str] = {}
    for method in dict.fromkeys(setting.method for setting in settings):
        name = method if isinstance(method, str) else re.sub(r"\W", "", getattr(method, "__name__", "function"))
        names[method] = f"{name}{len(names) + 1}" if name in names.values() else name
    rows = [(names[s.method], s.n_pcs, s.k, float(s.alpha), np.nan if s.beta is None else s.beta) for s in settings]
    return pd.DataFrame(rows, columns=["method", "n_pcs", "k", "alpha", "beta"])


def _build_run(
    adata: AnnData, params: dict[str, Any], table: pd.DataFrame, candidates: Candidates, source: Source | None
) -> storage.Run:
    """Name each candidate after the settings that vary in ``table``, and add its statistics."""
    varying = [column for column in table if table[column].nunique() > 1] or [table.columns[2]]
    titles = [",".join(f"{column}={table[column][i]}" for column in varying) for i in table.index]
    n_clusters = candidates.labels.max(axis=0) + 1
    table = table.astype({"method": object}).set_axis(pd.Index(titles, dtype=object))
    table = table.assign(
        k=table.get("k", n_clusters),
        n_clusters=n_clusters,
        unassigned=(candidates.labels < 0).mean(axis=0),
        silhouette=candidates.silhouettes,
    )
    clusterings = pd.DataFrame(candidates.labels, adata.obs_names, table.index, np.int32)
    return storage.Run({storage.PARAMS: params, storage.CANDIDATES: table}, clusterings, source=source)
