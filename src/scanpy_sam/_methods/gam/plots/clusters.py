"""The mean trend of each cluster of genes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .... import _anndata
from ...._anndata import public_function
from ...._plotting import figures
from .. import storage
from ..api import lineage_inputs
from ..solver.shapes import standardize_trends
from ..tables import evaluate_log_trends
from .trends import MAX_PANELS, add_legend, build_curve_handles, draw_trends

if TYPE_CHECKING:
    from anndata import AnnData

_N_POINTS = 50


@public_function
def trend_clusters(
    adata: AnnData,
    *,
    lineages: Any = None,
    ncols: int = 4,
    key: str = "trend_cluster",
    gam_key: str = "gam",
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Draw the mean standardised trend of each cluster of genes, with a band for the middle half of its genes.

    Parameters
    ----------
    adata
        With the result of :func:`~scanpy_sam.tl.trend_clusters`.
    lineages
        Only these, by name.
    ncols
        Panels in a row.
    key
        The ``key_added`` of that call, or another column of labels in ``var``.
    gam_key
        The ``key_added`` of the fit.

    Returns
    -------
    Unless shown: a list of axes, or the figure.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 40)
    >>> sam.tl.fit_gam(adata, "true_time", weights="true_weights")
    >>> sam.tl.trend_clusters(adata, "true_changing", n_clusters=3)
    >>> len(sam.pl.trend_clusters(adata, show=False))
    3
    """
    _anndata.check_min_integer("ncols", ncols, 1)
    _anndata.get_required_result(adata, "var", key, "sam.tl.trend_clusters(adata)")
    fit, labels = storage.read_fit(adata, gam_key), _anndata.read_labels(adata, key, axis="var")
    fit.require_same_pseudotime()
    if len(labels.names) > MAX_PANELS:
        raise ValueError(f"key={key!r} has {len(labels.names):,} labels, and a figure takes {MAX_PANELS} panels.")
    curves = lineage_inputs.select_curves(fit, lineages)
    handles, panels = build_curve_handles(fit, curves), figures.create_panels(len(labels.names), (3.4, 2.7), ncols)
    for code, (name, panel) in enumerate(zip(labels.names, panels, strict=True)):
        genes = lineage_inputs.select_fitted_genes(fit, labels.codes == code)
        times, band = evaluate_log_trends(fit, genes, curves, _N_POINTS, 0.5)
        shapes = standardize_trends(band[0])
        draw_trends(
            panel, times, shapes.mean(axis=0), np.quantile(shapes, [0.25, 0.75], axis=0).swapaxes(0, 1), handles
        )
        panel.set(title=f"{figures.escape_text(name)} ({len(genes):,} genes)", xlabel="pseudotime")
        if code % ncols == 0:
            panel.set_ylabel("standardised log expression")
    add_legend(panels[0], handles, "lineage", None)
    return figures.return_plot(panels, show, return_fig=return_fig)
