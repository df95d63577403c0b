"""Keys and stored layout of ``tl.markers``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ..._anndata import Labels, fingerprint_labels, match_labels, provenance
from ..._anndata.dendrogram import get_dendrogram_key
from ..._anndata.outputs import Outputs, get_required_result
from ..._anndata.rename_categories import are_storable_columns

if TYPE_CHECKING:
    from anndata import AnnData

#: ``uns`` keys. With ``key_added``, one entry of that name holds what both would.
MARKERS, RANK_GENES_GROUPS = "markers", "rank_genes_groups"
#: The ``method`` that marks an entry in one of Scanpy's layouts as ours.
METHOD = "limma"
STATISTICS = ("scores", "logfoldchanges", "pvals", "pvals_adj")
EXPLORATORY = (
    "P-values are exploratory if the groups were found in these same data, as clusters are: "
    "they rank genes, and overstate the evidence that the groups differ."
)


@dataclass(frozen=True)
class MarkerTable:
    """``uns['markers']['table']``. It names its own genes and groups, so subsetting does not disturb it."""

    gene_names: np.ndarray
    group_names: np.ndarray
    group_sizes: np.ndarray
    group_order: np.ndarray  # from left to right in the dendrogram, if the call used one
    means: np.ndarray  # groups × genes: fitted log2 expression
    detected: np.ndarray  # groups × genes: the number of cells that express the gene
    contrast_names: np.ndarray
    contrasts: np.ndarray  # contrasts × groups: the coefficients, all zero for the F test
    genes: np.ndarray  # contrasts × ranks, as are the fields below: indices into gene_names
    scores: np.ndarray
    logfoldchanges: np.ndarray
    pvals: np.ndarray
    pvals_adj: np.ndarray

    def compute_detection_rates(self, rows: np.ndarray | slice, sign: int) -> np.ndarray:
        """Contrasts × genes: the fraction of the cells on the side with this ``sign`` that express the gene."""
        side = (sign * self.contrasts[rows] > 0).astype(np.float32)
        return side @ self.detected.astype(np.float32) / (side @ self.group_sizes)[:, None]

    def to_scanpy_layout(self, fold_changes: np.ndarray) -> dict[str, Any]:
        """The table as ``sc.tl.rank_genes_groups(pts=True)`` stores it, with these ``fold_changes``."""
        columns = {"names": self.gene_names[self.genes]} | {name: getattr(self, name) for name in STATISTICS}
        layout: dict[str, Any] = {
            name: np.rec.fromarrays(list(values), dtype=[(group, values.dtype) for group in self.contrast_names])
            for name, values in (columns | {"logfoldchanges": fold_changes}).items()
        }
        # Scanpy joins these tables on gene names, and anndata stores their columns as paths.
        if (genes := pd.Index(self.gene_names)).is_unique and are_storable_columns(self.contrast_names):
            for name, sign in (("pts", 1), ("pts_rest", -1)):
                rates = self.compute_detection_rates(slice(None), sign)
                layout[name] = pd.DataFrame(rates.T, genes, self.contrast_names)
        return layout


def format_table_names(contrast: str, contrasts: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """The names of a table's contrasts."""
    if contrast == "one_vs_all":
        return np.array(groups, object)[contrasts.argmax(axis=1)]
    return np.array(["F"] if contrast == "F" else format_contrast_names(contrasts, groups), object)


def format_contrast_names(contrasts: np.ndarray, groups: Sequence[str]) -> list[str]:
    """Names such as ``'A vs B, C'``: the groups with positive coefficients, then those with negative ones."""
    names = np.array(groups, object)
    return [f"{', '.join(names[row > 0])} vs {', '.join(names[row < 0])}" for row in contrasts]


def read_markers(adata: AnnData, key: str | None) -> tuple[MarkerTable, Mapping[str, Any]]:
    """The stored table, with its groups under their current names, and its ``params``."""
    call = "sam.tl.markers(adata, groupby)" if key is None else f"sam.tl.markers(adata, groupby, key_added={key!r})"
    entry = get_required_result(adata, "uns", key or MARKERS, call)
    if not isinstance(entry, Mapping) or "table" not in entry:
        raise ValueError(f"adata.uns[{key or MARKERS!r}] is not a result of sam.tl.markers. Run `{call}` first.")
    arrays = {field.name: np.asarray(entry["table"][field.name]) for field in fields(MarkerTable)}
    texts = {name: values.astype(object) for name, values in arrays.items() if name.endswith("_names")}
    table, params = MarkerTable(**arrays | texts), entry["params"]
    match = match_labels(
        adata,
        entry.get("labels"),
        key=params.get("labels_key", params["groupby"]),
        names=list(table.group_names),
        call=call,
    )
    names = format_table_names(params["contrast"], table.contrasts, match.names)
    return replace(table, group_names=np.array(match.names, object), contrast_names=names), params


def is_marker_entry(entry: Any) -> bool:
    """Whether ``tl.markers`` wrote this ranking or dendrogram, and Scanpy has not replaced it since."""
    return isinstance(entry, Mapping) and entry.get("params", entry).get("method") == METHOD


def stage_results(
    out: Outputs,
    adata: AnnData,
    table: MarkerTable,
    scanpy_fold_changes: np.ndarray | None,
    params: dict[str, Any],
    tree: dict[str, Any],
    labels: Labels,
    key: str | None,
) -> None:
    """Stage the table, its ``tree`` if that is new, and for one against all what Scanpy's plots read."""
    groupby, text_key, ranked = params["groupby"], f"{key or MARKERS}_groups", {}
    if is_marker_entry(tree):
        out.uns[get_dendrogram_key(key or groupby)] = tree
    if groupby == text_key and provenance.is_written_by(adata, "obs", groupby, MARKERS):
        out.obs[groupby] = adata.obs[groupby]  # a rerun would otherwise remove its own groups
    if scanpy_fold_changes is not None:
        ranked = {"params": params, **table.to_scanpy_layout(scanpy_fold_changes)}
    if ranked and set(pd.Categorical(adata.obs[groupby]).categories) != set(table.group_names):
        # Scanpy's plots fail on such labels, and the user's column is not ours to change. So they get a copy as text.
        leaves = [str(name).strip() for name in tree["categories_ordered"]]
        order = np.array(leaves, object)[np.argsort(tree["categories_idx_ordered"])]
        out.obs[text_key] = pd.Categorical.from_codes(labels.codes, table.group_names).reorder_categories(order)
        ranked["params"] = params | {"groupby": text_key}
        for name in (text_key, key) if key else (text_key,):
            out.uns[get_dendrogram_key(name)] = tree | {
                "groupby": [text_key],
                "categories_ordered": leaves,
                "method": METHOD,
            }
    out.uns[key or MARKERS] = {
        "params": params,
        "table": vars(table),
        "labels": fingerprint_labels(adata, labels),
        **(ranked if key else {}),
    }
    if ranked and not key:
        out.uns[RANK_GENES_GROUPS] = ranked
