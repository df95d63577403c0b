"""Figures of gene set enrichment."""

from __future__ import annotations

from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.patches import Patch

from ... import _anndata
from ..._anndata import public_function
from ..._plotting.figures import MISSING, escape_text, get_axes, return_plot
from .solver.enrichment import compute_running_score
from .storage import read_gsea

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.axes import Axes


@public_function
def gsea(
    adata: AnnData,
    gene_set: str | None = None,
    *,
    n_sets: int = 15,
    fdr: float = 0.25,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> Any:
    """Plot the most enriched gene sets, or the running score of one.

    Parameters
    ----------
    adata
        With a result of :func:`scanpy_sam.tl.gsea`.
    gene_set
        Draw this set's running score down the ranking, with a tick for each of its genes.
    n_sets
        Otherwise, the number of bars.
    fdr
        Bars of sets with a higher false discovery rate are grey.
    key
        The ``key_added`` of the analysis.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> sam.tl.gsea(adata, {"first": adata.var_names[:20], "last": adata.var_names[-20:]})
    >>> ax = sam.pl.gsea(adata, show=False)
    >>> ax = sam.pl.gsea(adata, "first", show=False)
    """
    _anndata.check_min_integer("n_sets", n_sets, 1)
    _anndata.check_range("fdr", fdr, 0, 1)
    record = read_gsea(adata, key)
    table, params = record["results"], record["params"]
    is_sam = params.get("ranking", "sam") == "sam"
    if gene_set is None:
        ax = _draw_bars(table.iloc[:n_sets].sort_values("scores", ascending=False, kind="stable"), fdr, ax)
        ax.set_xlabel("Normalised enrichment score" if is_sam else escape_text(f"t statistic ({params['weights']})"))
    else:
        _anndata.check_option("gene_set", gene_set, table["names"])
        ax = _draw_running_score(
            record["ranking"], table[table["names"] == gene_set].iloc[0], "NES" if is_sam else "t", ax
        )
        ax.set_xlabel(
            "Genes by SAM weight, highest first" if is_sam else escape_text(f"Gene rank ({params['weights']})")
        )
    ax.spines[["top", "right"]].set_visible(False)
    return return_plot(ax, show, return_fig=return_fig)


def _format_fdr(value: float) -> str:
    return "FDR < 0.001" if value < 0.001 else f"FDR {value:.2g}"


def _draw_bars(table: pd.DataFrame, fdr: float, ax: Axes | None) -> Axes:
    names = [escape_text(fill(name, 50)) for name in table["names"]]
    lines = sum(name.count("\n") + 1 for name in names)
    ax = get_axes(ax, (4.5 + 0.075 * min(max(map(len, names)), 50), 1.2 + 0.25 * lines))
    bars = ax.barh(range(len(table)), table["scores"], color=np.where(table["pvals_adj"] <= fdr, "C0", MISSING))
    ax.bar_label(bars, [_format_fdr(value) for value in table["pvals_adj"]], padding=3, fontsize="x-small")
    ax.set_yticks(range(len(table)), names, fontsize="small")
    low, high = min(table["scores"].min(), 0), max(table["scores"].max(), 1)
    margin = (0.4 if low < 0 else 0.3) * (high - low)  # for the labels
    ax.set_xlim(low - margin * (low < 0), high + margin)
    ax.set_ylim(len(table) - 0.4, -0.6)
    handles = [Patch(color="C0", label=f"FDR ≤ {fdr:g}"), Patch(color=MISSING, label="Above")]
    ax.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize="small")
    ax.grid(False)
    return ax


def _draw_running_score(ranking: dict[str, Any], row: pd.Series, score_name: str, ax: Axes | None) -> Axes:
    ranks = ranking["members"][[list(ranking["sets"]).index(row["names"])]].indices
    running = compute_running_score(ranking["weights"], ranks)
    ax = get_axes(ax, (5.5, 3.6))
    ax.plot(running)
    ax.axhline(0, color=MISSING, linewidth=0.8, zorder=0)
    ax.vlines(ranks, 0, 0.07, color="black", linewidth=0.5, transform=ax.get_xaxis_transform())
    ax.set_ylim(bottom=running.min() - 0.12 * np.ptp(running))
    ax.set(ylabel="Running enrichment score", xlim=(0, len(running)))
    summary = f"{score_name} {row['scores']:.2f}, {_format_fdr(row['pvals_adj'])}, {len(ranks)} genes"
    ax.set_title(f"{escape_text(fill(row['names'], 50))}\n{summary}", fontsize="medium")
    return ax
