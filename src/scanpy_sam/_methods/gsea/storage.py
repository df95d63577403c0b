"""Keys of ``tl.gsea``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..._anndata.outputs import get_required_result

if TYPE_CHECKING:
    from anndata import AnnData

GSEA = "gsea"


def read_gsea(adata: AnnData, key: str | None) -> dict[str, Any]:
    """The record of the analysis made with ``key_added=key``."""
    option = "" if key in {None, GSEA} else f", key_added={key!r}"
    return get_required_result(adata, "uns", key or GSEA, f"sam.tl.gsea(adata, gene_sets{option})")
