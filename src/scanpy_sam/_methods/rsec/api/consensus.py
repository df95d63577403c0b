"""The second step of RSEC: one clustering from many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, get_args

import numpy as np
import pandas as pd

from .... import _anndata
from ...._anndata import public_function
from ...._anndata.clusters import read_clusters
from ...._parallel import limit_threads
from .. import storage
from ..solver.consensus import compute_confidence, compute_consensus, drop_redundant_clusters
from ..solver.tight import Cut
from .inputs import assign_all, read_geometry

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def rsec_consensus(
    adata: AnnData,
    clusterings: str | Sequence[str] | None = None,
    *,
    proportion: float = 0.7,
    min_size: int = 5,
    max_unassigned: float = 0.5,
    cut: Cut = "average",
    assign: bool = True,
    max_clusters: int | None = 200,
    max_cells: int = 5000,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    key: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Group the cells that most clusterings put together.

    Parameters
    ----------
    adata
        Annotated data.
    clusterings
        Columns of ``obs``, such as Leiden clusters at several resolutions, names of candidates, or the key of a
        table of labels in ``obsm``. By default all candidates of :func:`rsec_cluster_many`. Missing values and the
        label -1 mean unassigned.
    proportion
        Fraction of the clusterings that must join a cell with the others of its cluster, among those that assign both.
        With 1, a cluster is a set of cells that have the same label in every clustering.
    min_size
        Cells of smaller clusters are unassigned.
    max_unassigned
        Cells that this fraction of the clusterings leave out, or more, are unassigned.
    cut
        Whether ``proportion`` bounds each cell's ``"average"``, or every pair (``"maximum"``, ``"tight"``).
    assign
        In ``obs['rsec']``, give each unassigned cell the cluster that it is most often clustered with.
        ``False`` leaves it missing, as R does.
    max_clusters
        Beyond this many, small clusters that are often clustered with a larger one are unassigned.
        ``None``, or ``proportion=1``, keeps all.
    max_cells
        The result is exact up to this many distinct rows of labels. Beyond it, that many rows are clustered, and
        the others join the cluster whose ``proportion`` they reach.
    rng
        Seed or generator, for the choice of those rows.
    key
        The run to continue. By default the one under ``key_added`` if there is one, else ``"rsec"``.
    key_added
        Replaces ``rsec`` in every key written. By default ``key``.

    Returns
    -------
    A copy if ``copy=True``, else ``None``. An earlier merging under the same key is removed.

    ``obs['rsec_unmerged']``, ``obs['rsec']``
        Categorical clusters, largest first. In the first, unassigned cells are missing; merging changes the second.
    ``obs['rsec_uncertain']``
        Whether the consensus left the cell unassigned.
    ``obs['rsec_confidence']``
        From 0 to 1, how far the clusterings support each cell's label.
    ``obsm['rsec_clusterings']``
        The candidates, and any other columns that were used, as integer labels.
    ``uns['rsec']['consensus']``
        The settings, and the names of the clusterings used.

    Examples
    --------
    >>> import anndata as ad
    >>> import scanpy_sam as sam
    >>> adata = ad.AnnData(obs={"a": list("xxxxyyy"), "b": list("pppqqqq"), "c": list("uuuvwww")})
    >>> sam.tl.rsec_consensus(adata, ["a", "b", "c"], min_size=2)
    >>> adata.obs["rsec_unmerged"].tolist()
    ['0', '0', '0', nan, '1', '1', '1']
    """
    key_added = key if key_added is None else key_added
    out = storage.create_outputs(adata, key_added, copy)
    options = ConsensusOptions(proportion, min_size, max_unassigned, cut, max_clusters, max_cells)
    key = storage.resolve_key(adata, key, key_added)
    run = storage.read_run(adata, key)
    table, used = _collect_clusterings(adata, key, run, clusterings)
    with limit_threads(n_jobs):
        run = find_consensus(replace(run, clusterings=table), used, options, _anndata.create_generator(rng))
        assert run.labels is not None
        if assign:
            labels = assign_all(run.labels, run, read_geometry(adata, run, None)[0])
            run = replace(run, labels=labels, confidence=compute_confidence(table[used].to_numpy(), labels))
        elif run.labels is not None and run.labels.max() < 0:
            _anndata.logger.warning("No %d cells stay together, so all are unassigned.", min_size)
    return storage.write_run(adata, out, key_added, run)


@dataclass(frozen=True)
class ConsensusOptions:
    """The checked settings of this step."""

    proportion: float
    min_size: int
    max_unassigned: float = 0.5
    cut: Cut = "average"
    max_clusters: int | None = 200
    max_cells: int = 5000

    def __post_init__(self) -> None:
        _anndata.check_range("proportion", self.proportion, 0, 1)
        _anndata.check_range("max_unassigned", self.max_unassigned, 0, 1)
        _anndata.check_min_integer("min_size", self.min_size, 1)
        _anndata.check_min_integer("max_cells", self.max_cells, 10)
        _anndata.check_min_integer("max_clusters", 1 if self.max_clusters is None else self.max_clusters, 1)
        _anndata.check_option("cut", self.cut, get_args(Cut))


def find_consensus(
    run: storage.Run, used: list[str], options: ConsensusOptions, rng: np.random.Generator
) -> storage.Run:
    """Run the step on the ``used`` columns of ``run.clusterings``. Call it inside ``limit_threads``."""
    assert run.clusterings is not None
    votes = run.clusterings[used].to_numpy()
    n_rows = min(len(votes), options.max_cells)
    _anndata.require_memory(8 * n_rows**2, f"The co-clustering of {n_rows:,} cells", "Lower max_cells.")
    settings = asdict(options)
    max_clusters = settings.pop("max_clusters")
    labels = compute_consensus(votes, **settings, rng=rng)
    if max_clusters is not None and options.proportion < 1:
        labels = drop_redundant_clusters(votes, labels, max_clusters)
    record = run.get_sections(storage.PARAMS, storage.CANDIDATES) | {
        storage.CONSENSUS: asdict(options) | {"clusterings": used}
    }
    support = compute_confidence(votes, labels)
    return replace(
        run,
        record=record,
        consensus=storage.to_categorical(labels),
        labels=labels,
        confidence=support,
        is_uncertain=labels < 0,
    )


def _collect_clusterings(
    adata: AnnData, key: str, run: storage.Run, names: str | Sequence[str] | None
) -> tuple[pd.DataFrame, list[str]]:
    """The table to store, which keeps every candidate, and the names of the columns to use."""
    stored = {} if run.clusterings is None else {name: column.to_numpy() for name, column in run.clusterings.items()}
    candidate_names = run.record[storage.CANDIDATES].index if storage.CANDIDATES in run.record else ()
    candidates = {name: stored[name] for name in candidate_names if name in stored}
    used = {} if names is not None else candidates or dict(storage.read_votes(adata, key).items())
    for name in [names] if isinstance(names, str) else () if names is None else names:
        if name in stored and name not in adata.obs:
            used[name] = stored[name]
        elif name in adata.obsm and name not in adata.obs:
            used |= _read_label_table(adata, name)
        else:
            used[name] = read_clusters(adata, name).codes
    if not used:
        raise ValueError("clusterings is empty: name columns of adata.obs, or leave it out to use the candidates.")
    columns = {name: np.asarray(codes, np.int32) for name, codes in (candidates | used).items()}
    return pd.DataFrame(columns, adata.obs_names), list(used)


def _read_label_table(adata: AnnData, key: str) -> dict[str, np.ndarray]:
    from anndata import AnnData

    table = pd.DataFrame(adata.obsm[key]).rename(columns=lambda column: f"{key}:{column}")
    if (table.select_dtypes("floating") % 1 > 0).any(axis=None):
        raise ValueError(f"adata.obsm[{key!r}] holds fractions, not labels. To cluster it, use `sam.tl.rsec`.")
    container = AnnData(obs=table.set_axis(pd.RangeIndex(len(table)).astype(str)))
    return {name: read_clusters(container, name).codes for name in table}
