"""Metrics as a function of the corrupted fraction of the matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from ... import _anndata
from ..._anndata import public_function
from ..._plotting.figures import create_panels, escape_text, get_palette, return_plot

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes

_NON_METRIC_COLUMNS = ("fraction", "method", "replicate", "seed", "rng")
#: The legend is above the panel, because curves can pass through every corner.
_LEGEND: dict[str, Any] = {
    "loc": "lower left",
    "bbox_to_anchor": (0, 1),
    "alignment": "left",
    "frameon": False,
    "fontsize": "small",
    "title_fontsize": "small",
}


@public_function
def corruption(
    table: pd.DataFrame,
    metrics: str | Sequence[str] | None = None,
    *,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot metrics against the corrupted fraction of the matrix, with the area under each curve in the legend.

    See :doc:`/methods/metrics` for a loop that makes the table.

    Parameters
    ----------
    table
        A row for each run, with the ``fraction`` given to :func:`scanpy_sam.datasets.corrupt`, a column for each
        metric, and optionally ``method``. Replicates are drawn as their mean and standard deviation.
    metrics
        The columns to draw, one panel each. By default all numeric ones but ``replicate``, ``seed`` and ``rng``.
    ax
        One axes for each panel.

    Examples
    --------
    >>> import pandas as pd
    >>> import scanpy_sam as sam
    >>> table = pd.DataFrame({"fraction": [0, 0.5, 1], "ARI": [0.9, 0.8, 0.0]})
    >>> (ax,) = sam.pl.corruption(table, show=False)
    """
    names = _select_metric_columns(table, metrics)
    axes = create_panels(len(names), (3.4, 3.8), 2 if len(names) == 4 else 3) if ax is None else list(np.ravel([ax]))
    if len(axes) != len(names):
        raise ValueError(
            f"ax must hold {len(names)} axes, one for each of {_anndata.format_first_values(names)}; got {len(axes)}."
        )
    methods = list(table.groupby("method", sort=False, observed=True)) if "method" in table else [(None, table)]
    for panel, name in zip(axes, names, strict=True):
        for (method, runs), color in zip(methods, get_palette(len(methods)), strict=True):
            curve = runs.dropna(subset=name).groupby("fraction")[name].agg(["mean", "std"]).astype(float)
            if len(curve):
                area = f"{np.trapezoid(curve['mean'], curve.index):.2f}"
                label = area if method is None else f"{escape_text(method)}: {area}"
                style: dict[str, Any] = {"color": color, "marker": "o", "markersize": 3, "label": label}
                panel.errorbar(curve.index, curve["mean"], curve["std"].fillna(0), **style)
        panel.set(xlabel="Entries permuted", ylabel=escape_text(name))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        panel.spines[["top", "right"]].set_visible(False)
        panel.legend(title="Area under the curve", **_LEGEND)
    return return_plot(axes, show, return_fig=return_fig)


def _select_metric_columns(table: pd.DataFrame, metrics: str | Sequence[str] | None) -> list[str]:
    numeric_columns = table.select_dtypes("number").dropna(axis=1, how="all") if isinstance(table, pd.DataFrame) else {}
    available = [name for name in numeric_columns if name not in _NON_METRIC_COLUMNS]
    if "fraction" not in numeric_columns or not available or not table["fraction"].between(0, 1).all():
        raise ValueError(
            "table must be a DataFrame with a column 'fraction', from 0 to 1, and a numeric column for each metric."
        )
    names = available if metrics is None else [metrics] if isinstance(metrics, str) else list(metrics)
    for name in names or [None]:
        _anndata.check_option("Each of metrics", name, available)
    return names
