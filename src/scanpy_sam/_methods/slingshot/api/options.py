"""The options of the tree, and the choice between the cell graph and the spanning tree of clusters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata

if TYPE_CHECKING:
    from collections.abc import Sequence

_CELL_GRAPH_OPTIONS = ("root_cell", "root_genes", "time_key", "end_cells", "end_genes")


@dataclass(frozen=True)
class TreeOptions:
    """The arguments of ``tl.slingshot_lineages``, with ``start`` and ``end`` as lists."""

    groupby: str | None
    root_cell: Any
    root_genes: Any
    time_key: str | None
    end_cells: Any
    end_genes: Any
    use_rep: str | None
    n_pcs: int | None
    start: list[Any]
    end: list[Any]
    flavor: str | None
    omega: float | bool | None
    distance: Any
    lineages: Any
    merge: float | bool
    n_bootstraps: int
    bootstrap_n_pcs: Sequence[int] | None
    rng: int | np.random.Generator | None

    def list_cell_graph_options(self) -> list[str]:
        """The given arguments that only the cell graph takes."""
        return [name for name in _CELL_GRAPH_OPTIONS if getattr(self, name) is not None]

    def list_cluster_tree_options(self) -> list[str]:
        """The given arguments that only the spanning tree of clusters takes."""
        is_given = {
            "several labels in start": len(self.start) > 1,
            "omega": not _is_off(self.omega),
            "distance": not (isinstance(self.distance, str) and self.distance == "scaled"),
            "lineages": self.lineages is not None,
            "merge": not _is_off(self.merge),
            "n_bootstraps": self.n_bootstraps != 0,
            "bootstrap_n_pcs": self.bootstrap_n_pcs is not None,
        }
        return [name for name, value in is_given.items() if value]


def _is_off(value: Any) -> bool:
    return value is None or value is False or value is np.False_


def resolve_flavor(options: TreeOptions) -> str:
    """Return the flavor that ``options`` select, or raise ``ValueError`` if they conflict or give no root."""
    _anndata.check_option("flavor", options.flavor, (None, "cells", "clusters", "r"))
    cell_options, cluster_options = options.list_cell_graph_options(), options.list_cluster_tree_options()
    flavor = options.flavor or ("clusters" if cluster_options else "cells")
    if conflicts := cluster_options if flavor == "cells" else cell_options:
        reason = f"flavor={flavor!r}" if options.flavor else ", ".join(cluster_options)
        raise ValueError(f"{', '.join(conflicts)} cannot be combined with {reason}. Leave out one or the other.")
    if options.groupby is None and (flavor != "cells" or options.start or options.end):
        arguments = "start and end" if flavor == "cells" else ", ".join(cluster_options) or f"flavor={flavor!r}"
        raise ValueError(f"groupby must name an obs column of clusters in order to use {arguments}.")
    n_roots = bool(options.start) + (options.root_cell is not None) + (options.root_genes is not None)
    if n_roots > 1:
        raise ValueError("Give the root once: as root_cell, root_genes or start.")
    if not n_roots and options.time_key is None and options.lineages is None and flavor != "r":
        raise ValueError(
            "No root is given, and expression does not determine the direction of time. "
            "Pass root_cell=..., root_genes=[...] or time_key=..., or with groupby, start=..."
        )
    return flavor
