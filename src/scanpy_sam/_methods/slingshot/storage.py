"""Where Slingshot's results are kept, and how later steps read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._anndata.outputs import Outputs, check_key_available, get_required_result
from ..._anndata.provenance import is_written_by

if TYPE_CHECKING:
    from anndata import AnnData

STEP = "slingshot"
KEY = "slingshot"


def get_pseudotime_key(key: str = KEY, index: int | None = None) -> str:
    """The ``obs`` column of the lineage at ``index`` (from 0), or the one that covers every cell."""
    return f"{key}_pseudotime" if index is None else f"{key}_pseudotime_{index + 1}"


def get_lineage_key(key: str = KEY) -> str:
    """The ``obs`` column that names each cell's closest lineage."""
    return f"{key}_lineage"


def get_weights_key(key: str = KEY) -> str:
    """The ``obsm`` array of cells × lineages."""
    return f"{key}_weights"


def get_probabilities_key(key: str = KEY) -> str:
    """The ``obsm`` array of fate probabilities, cells × lineages."""
    return f"{key}_fate_probabilities"


def get_segment_key(key: str = KEY) -> str:
    """The ``obs`` column of tree segments, which replace clusters in a call without ``groupby``."""
    return f"{key}_segment"


def get_geodesic_key(key: str = KEY) -> str:
    """The ``obs`` column of graph distances from the root."""
    return f"{key}_geodesic"


def get_outlier_key(key: str = KEY) -> str:
    """The ``obs`` column that flags outliers and foreign populations."""
    return f"{key}_outlier"


def get_scales(record: dict[str, Any]) -> np.ndarray:
    """The factor on each column of the embedding in all distances of the fit."""
    return np.asarray(record.get("scales", np.ones(int(record["params"]["n_pcs"]))))


def create_outputs(adata: AnnData, key_added: str | None, *, copy: bool) -> Outputs:
    """Where a call stages its results. Spelling out the default key is a rerun of leaving it out."""
    run = None if key_added == KEY else key_added
    out = Outputs(adata, STEP, run, copy=copy)
    check_key_available(adata, "uns", run, STEP)
    return out


def read_record(adata: AnnData, key: str = KEY, *, curves: bool = False) -> dict[str, Any]:
    """``uns[key]``, which holds the tree, and with ``curves`` must hold the curves too."""
    record = get_required_result(adata, "uns", key, "sam.tl.slingshot(adata, root_cell=...)")
    if not hasattr(record, "keys") or "clusters" not in record:
        raise ValueError(f"adata.uns[{key!r}] holds no lineages. Run `sam.tl.slingshot(adata, root_cell=...)` first.")
    if curves and "curves" not in record:
        raise ValueError(f"adata.uns[{key!r}] holds lineages but no curves. Run `sam.tl.slingshot_curves` first.")
    return record


def is_removed_pseudotime(adata: AnnData, column: str) -> bool:
    """Whether ``column`` is named as a pseudotime of a stored run, which did not write it."""
    key = column.rpartition("_pseudotime")[0]
    return is_written_by(adata, "uns", key, STEP) and not is_written_by(adata, "obs", column, STEP)


def get_paths(record: dict[str, Any]) -> dict[str, list[str]]:
    """Each lineage's clusters from root to end, by name and in the order of the weights' columns."""
    return {str(name): list(map(str, record["lineages"][str(i + 1)])) for i, name in enumerate(record["names"])}


@dataclass(frozen=True)
class Pseudotimes:
    """Cells × lineages arrays. ``pseudotime`` is NaN exactly where ``weights`` is 0."""

    names: list[str]
    pseudotime: np.ndarray
    weights: np.ndarray


def read_pseudotimes(adata: AnnData, key: str = KEY) -> Pseudotimes:
    """The pseudotimes and weights of a fit, or of cells that were projected on one."""
    weights = np.asarray(
        get_required_result(adata, "obsm", get_weights_key(key), "sam.tl.slingshot(adata, root_cell=...)"), np.float64
    )
    indices = range(weights.shape[1])
    columns = [
        get_required_result(adata, "obs", get_pseudotime_key(key, i), "sam.tl.slingshot(adata, root_cell=...)")
        for i in indices
    ]
    names = adata.uns.get(key, {}).get("names", [i + 1 for i in indices])
    return Pseudotimes(list(map(str, names)), np.column_stack(columns).astype(np.float64), weights)
