"""The notebook explorer. Only ``widgets`` needs the ``explore`` extra; the state and the actions are plain Python."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from .. import _anndata
from .._anndata import public_function
from .session import Session

if TYPE_CHECKING:
    from anndata import AnnData

    from .widgets import Explorer

__all__ = ["explore"]


def list_missing_packages() -> list[str]:
    """The modules of the ``explore`` extra that are not installed."""
    return [name for name in ("anywidget", "ipywidgets", "jscatter") if find_spec(name) is None]


@public_function
def explore(
    adata: AnnData,
    basis: str | None = None,
    *,
    color: str | None = None,
    layer: str | None = None,
    height: int = 480,
) -> Explorer:
    """Explore cells in a notebook: colour them, lasso them, rerun SAM, cluster, and follow lineages.

    The explorer works on a copy, and shows the code of each action. ``adata`` changes only when you press a button
    that says *Save*. It needs the ``explore`` extra. See :doc:`/explorer`.

    Parameters
    ----------
    adata
        With at least one embedding. Its matrices are shared, not copied.
    basis
        The embedding to start with. By default UMAP, t-SNE, SAM's or PCA, whichever is found first.
    color
        The ``obs`` column or gene to start with. By default a column of clusters.
    layer
        The matrix of gene colours and markers. By default the one that SAM read, else ``X``.
    height
        Of the plot, in pixels.

    Returns
    -------
    A widget, which shows when it ends a cell. It has

    ``code``
        A script that reproduces the work so far from ``adata``.
    ``selection``
        The names of the selected cells. Assign names or a mask to select others.
    ``to_adata()``
        A copy of the cells on display, with their results.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> explorer = sam.pl.explore(adata, color="cluster")
    >>> explorer.code.splitlines()[-1]
    "sc.pl.embedding(view, 'X_sam', color='cluster')"
    """
    if missing := list_missing_packages():
        raise ImportError(
            f"sam.pl.explore needs the 'explore' extra, and cannot find {', '.join(missing)}. In your clone of "
            'scanpy_sam, run `pip install ".[explore]"`; or run `pip install jupyter-scatter`. Then restart Jupyter.'
        )
    from .widgets import Explorer

    _anndata.check_min_integer("height", height, 200)
    return Explorer(Session(adata, basis, color=color, layer=layer), int(height))
