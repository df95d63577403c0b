"""Keys of SAM and of the functions around it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..._anndata.outputs import get_required_result

if TYPE_CHECKING:
    from anndata import AnnData

#: The columns of ``varm[keys.moments]``.
MEAN, LINEAR_MEAN, LINEAR_VARIANCE, IN_MASK = range(4)
RECIPE, RECIPE_MASK = "recipe_sam", "sam_mask"
HVG = "hvg"
PROJECTION = "projection"


@dataclass(frozen=True)
class SamKeys:
    """Where one fit is stored."""

    weight: str
    dispersion: str
    rank: str
    embedding: str
    correction: str
    loadings: str
    moments: str
    distances: str
    connectivities: str
    neighbors: str
    fit: str

    @classmethod
    def from_key(cls, key: str | None) -> SamKeys:
        """The keys for a ``key_added``."""
        name, graph = key or "sam", f"{key}_" if key else ""
        return cls(
            weight=f"{name}_weight",
            dispersion=f"{name}_dispersion",
            rank=f"{name}_rank",
            embedding=f"X_{name}",
            correction=f"{name}_batch_correction",
            loadings=f"{name}_loadings",
            moments=f"{name}_moments",
            distances=f"{graph}distances",
            connectivities=f"{graph}connectivities",
            neighbors=key or "neighbors",
            fit=f"{key}_fit" if key else "sam",
        )


def read_fit(adata: AnnData, key: str | None) -> tuple[SamKeys, dict[str, Any]]:
    """The keys and the record of the fit made with ``key_added=key``."""
    if key in {None, "sam"}:
        # key_added="sam" shares its columns with the default, and puts Scanpy's record in uns['sam'].
        key = "sam" if "distances_key" in adata.uns.get("sam", ()) else None
    keys = SamKeys.from_key(key)
    call = f"sam.tl.sam(adata, key_added={key!r})" if key else "sam.tl.sam(adata)"
    for slot, name in (("var", keys.weight), ("varm", keys.loadings), ("obsm", keys.embedding)):
        get_required_result(adata, slot, name, call)
    return keys, get_required_result(adata, "uns", keys.fit, call)
