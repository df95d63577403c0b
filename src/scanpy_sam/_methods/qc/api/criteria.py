"""The metrics of ``pp.filter_cells_qc``, and the rule for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from .... import _anndata
from ...._matrix import Matrix, load_dense, multiply_right
from ..columns import classify_metric, find_filter_keys, find_role_key, is_percentage, read_qc
from ..solver.detection import compute_false_negative_area, count_detections, fit_false_negative_curves
from ..solver.failures import Metric
from ..solver.thresholds import KINDS, Rule, compute_min_depth

if TYPE_CHECKING:
    from anndata import AnnData

QcKeys = str | Iterable[str] | Mapping[str, str] | None

_GENE_LIST_RULES = {"breadth": Rule((-1,), 3, margin=0.25), "false_negative_area": Rule((1,), 3, margin=3)}
_SCONE_HARD = {"reads": 25_000.0, "aligned": 15.0, "breadth": 0.2, "false_negative_area": 10.0}


def read_metrics(adata: AnnData, qc_keys: QcKeys, *, scone: bool) -> dict[str, Metric]:
    """Read the columns ``qc_keys``; for ``None``, the recognised ones that mark damaged cells."""
    if qc_keys is None:
        qc_keys = find_filter_keys(adata.obs)
        if scone:  # one metric of depth, sequenced reads if possible, and the alignment rate
            depth_key = find_role_key(qc_keys, "reads") or find_role_key(qc_keys, "counts")
            qc_keys = [key for key in (depth_key, find_role_key(qc_keys, "aligned")) if key]
        if not qc_keys:
            return {}
    kinds = qc_keys if isinstance(qc_keys, Mapping) else {}
    metrics = {}
    for key, column in read_qc(adata, qc_keys, allow_missing=True).items():
        kind = kinds.get(key) or classify_metric(key)
        _anndata.check_option(f"qc_keys[{key!r}]", kind, KINDS)
        if KINDS[kind].log and (column < 0).any():
            raise ValueError(
                f"adata.obs[{key!r}] counts {kind}, but {(column < 0).sum():,} values are negative. "
                f"Correct them, or pass qc_keys={{{key!r}: 'low'}}."
            )
        full_scale = 100.0 if is_percentage(key) or (column > 1).any() else 1.0
        metrics[key] = Metric(column.to_numpy(), kind, full_scale=full_scale)
    return metrics


def list_absent_metrics(metrics: Mapping[str, Metric], *, scone: bool) -> list[str]:
    """Return those of Scanpy's two basic metrics that must be computed from the matrix."""
    if scone:
        return [] if any(metric.kind == "reads" for metric in metrics.values()) else ["total_counts"]
    roles = {"total_counts": "counts", "n_genes_by_counts": "genes"}
    return [key for key, role in roles.items() if not find_role_key(metrics, role)]


def compute_metrics(
    adata: AnnData, expression: _anndata.Expression, names: list[str], common_genes: Any, control_genes: Any
) -> dict[str, Metric]:
    """Compute the basic metrics in ``names``, and those of the two gene lists."""
    metrics, matrix = {}, expression.matrix
    if "total_counts" in names:
        metrics["total_counts"] = Metric(expression.library_sizes, "reads", "matrix")
    if "n_genes_by_counts" in names:
        metrics["n_genes_by_counts"] = Metric(count_detections(matrix)[0].astype(np.float64), "genes", "matrix")
    if common_genes is not None:
        genes = _anndata.select_genes(adata, common_genes, "common_genes", allow_unknown=True)
        metrics["breadth"] = Metric(count_detections(matrix, genes=genes)[0] / len(genes), "breadth", "matrix")
    if control_genes is not None:
        genes = _anndata.select_genes(adata, control_genes, "control_genes", allow_unknown=True)
        _anndata.require_memory(10.0 * adata.n_obs * len(genes), "The table of control genes", "Use fewer of them.")
        controls = load_dense(matrix, genes=genes)
        if controls.max() < 1:
            raise ValueError(f"None of the control_genes has a count in {expression.name}. Name well-expressed genes.")
        area = compute_false_negative_area(fit_false_negative_curves(controls))
        metrics["false_negative_area"] = Metric(area, "false_negative_area", "matrix")
    return metrics


def add_mito_metric(metrics: Mapping[str, Metric], matrix: Matrix, is_mito: np.ndarray) -> dict[str, Metric]:
    """Return ``metrics`` with the percentage of counts in the genes ``is_mito``, unless a column has it."""
    key = find_role_key(metrics, "mito")
    is_present = key is not None and (metrics[key].values > 0).any()
    if key is not None and is_present and metrics[key].full_scale == 100:
        return dict(metrics)
    mito_counts, totals = multiply_right(matrix, np.column_stack([is_mito, np.ones(len(is_mito))])).T
    percentages = 100 * mito_counts.astype(np.float64) / np.where(totals > 0, totals, 1)
    if key is not None and is_present:  # no value exceeds 1, so the counts tell a fraction from a percentage
        is_fraction = percentages.mean() > 10 * np.nanmean(metrics[key].values) or not percentages.any()
        return {**metrics, key: replace(metrics[key], full_scale=1.0 if is_fraction else 100.0)}
    # A column of zeros comes from the prefix of another species.
    return {**metrics, key or "pct_counts_mt": Metric(percentages, "contamination", "matrix")}


def _build_default_rule(metric: Metric, scone: bool, mixture: bool) -> Rule:
    rule = (KINDS | _GENE_LIST_RULES)[metric.kind]
    if scone:
        rule = replace(rule, z=1, margin=0, hard=_SCONE_HARD.get(metric.kind), flavor="scone", mixture=mixture)
    elif rule.log:
        rule = replace(rule, hard=compute_min_depth(metric.values) if metric.kind == "reads" else 1)
    if metric.kind in {"aligned", "contamination"}:
        divisor = 100 / metric.full_scale
        rule = replace(rule, margin=rule.margin / divisor, hard=rule.hard and rule.hard / divisor)
    return rule


def build_rules(
    metrics: Mapping[str, Metric],
    z: float | None,
    hard: Mapping[str, float] | None,
    sufficient: Mapping[str, float] | None,
    *,
    scone: bool,
    mixture: bool,
) -> dict[str, Rule]:
    """Return the rule for each metric, with the user's settings."""
    rules = {name: _build_default_rule(metric, scone, mixture) for name, metric in metrics.items()}
    if z is not None:
        _anndata.check_range("z", z, 0)
        rules = {name: replace(rule, z=z) for name, rule in rules.items()}
    for argument, bounds in (("sufficient", sufficient), ("hard", hard)):
        if not isinstance(bounds, Mapping | pd.Series | None):
            raise ValueError(f"{argument} maps metrics to values, as in {{'total_counts': 500}}; got {bounds!r}.")
        for key, bound in ({} if bounds is None else bounds).items():
            # Scanpy's names also stand for the columns of Seurat and scater.
            role = {"total_counts": "counts", "n_genes_by_counts": "genes", "pct_counts_mt": "mito"}.get(key)
            name = key if key in rules or role is None else find_role_key(rules, role) or key
            _anndata.check_option(f"Each key of {argument}", name, rules)
            _anndata.check_range(f"{argument}[{key!r}]", bound, -np.inf)
            rule, value = (
                rules[name],
                bound * metrics[name].full_scale / 100 if name != key and role == "mito" else bound,
            )
            if len(rule.sides) > 1:
                raise ValueError(
                    f"{argument}[{name!r}] needs to know which values are bad: "
                    f"pass qc_keys={{{name!r}: 'low', ...}}, or 'high'."
                )
            if argument == "hard":
                rules[name] = replace(rule, hard=value)
            else:  # it also overrides a default hard threshold
                select_looser = min if rule.sides == (-1,) else max
                rules[name] = replace(rule, sufficient=value, hard=rule.hard and select_looser(rule.hard, value))
    return rules
