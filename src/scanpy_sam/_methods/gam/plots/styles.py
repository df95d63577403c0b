"""The colors of lineages and conditions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...._anndata import is_written_by
from ...._plotting import figures
from ...slingshot import storage as slingshot
from ...slingshot.plots.colors import get_lineage_colors

if TYPE_CHECKING:
    from anndata import AnnData


def get_stored_colors(adata: AnnData, key: str | None, names: list[str]) -> list[str]:
    """Scanpy's colors of the labels ``names`` of ``obs[key]``, or the default palette if it lacks any of them."""
    has_labels = isinstance(key, str) and key in adata.obs and adata.obs[key].notna().any()
    colors = figures.get_label_colors(adata, str(key)) if has_labels else {}
    return [colors[name] for name in names] if set(names) <= set(colors) else figures.get_palette(len(names))


def get_tree_colors(adata: AnnData, lineage_key: str | None, names: list[str]) -> list[str]:
    """The colors of all lineages, in order. Slingshot's are those of its own plots."""
    if isinstance(lineage_key, str) and is_written_by(adata, "obs", lineage_key, slingshot.STEP):
        return get_lineage_colors(adata, names, lineage_key.removesuffix(slingshot.get_lineage_key("")))
    return get_stored_colors(adata, lineage_key, names)
