"""One color for each lineage, in every plot."""

from __future__ import annotations

from typing import TYPE_CHECKING

from matplotlib.colors import to_hex

from ...._plotting import figures
from .. import storage

if TYPE_CHECKING:
    from collections.abc import Sequence

    from anndata import AnnData


def get_lineage_colors(adata: AnnData, names: Sequence[str], key: str = storage.KEY) -> list[str]:
    """The color of each of ``names``, which are all lineages of the run ``key`` in their stored order.

    These are the colors of ``sc.pl.umap(adata, color="slingshot_lineage")``, so ``uns['slingshot_lineage_colors']``
    overrides them.
    """
    stored_colors = adata.uns.get(f"{storage.get_lineage_key(key)}_colors", ())
    if len(stored_colors) < len(names):
        return figures.get_palette(len(names))
    return [to_hex(color) for color in stored_colors[: len(names)]]
