"""``pp.filter_genes_detected`` and ``pp.filter_cells_qc``."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .... import _anndata
from ...._anndata import Outputs, public_function
from ...._anndata.counts import read_counts
from ...._matrix import Matrix, Transform, select_native_dtype
from ...._parallel import limit_threads
from ..columns import find_role_key
from ..mitochondria import find_mitochondrial_genes
from ..solver.detection import count_detections
from ..solver.failures import Metric, add_missing_values, apply_thresholds, find_hard_failures
from ..solver.populations import UNASSIGNED, Populations, find_populations
from ..storage import CELL_FILTER
from . import criteria, record


@public_function
def filter_genes_detected(
    adata: AnnData,
    *,
    min_counts: float = 1,
    min_cells: int = 3,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    inplace: bool = True,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | tuple[np.ndarray, np.ndarray] | None:
    """Keep the genes that have at least ``min_counts`` in each of at least ``min_cells`` cells.

    The defaults suit any protocol. Deeply sequenced plates allow higher values: the olfactory study used 20 reads
    in 40 cells, which would leave few genes of droplet data.

    Parameters
    ----------
    adata
        Cells by genes.
    min_counts
        The count at which a gene is detected in a cell. A zero never is.
    min_cells
        The number of cells that must detect it.
    layer, units
        Where the counts are, and whether they are counts. By default they are looked for; TPM and the like pass too.
    inplace
        Drop the genes, or else only return a mask.

    Returns
    -------
    ``None``, or the copy; only the call is recorded. With ``inplace=False``, as in Scanpy, the mask of genes to keep
    and the number of cells that detect each gene.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 100)
    >>> sam.pp.filter_genes_detected(adata, min_counts=20, min_cells=40)
    >>> bool((adata.X >= 20).sum(axis=0).min() >= 40)
    True
    """
    _check_target(adata, inplace, copy)
    _anndata.check_range("min_counts", min_counts, 0)
    _anndata.check_min_integer("min_cells", min_cells, 0)
    with limit_threads(n_jobs):
        expression = read_counts(adata, layer, units, out_of_core=True)
        n_cells = count_detections(expression.matrix, min_counts)[1]
    is_detected = n_cells >= min_cells
    keep = is_detected | ~_anndata.read_gene_mask(adata, None)  # features other than RNA stay
    if not inplace:
        return keep, n_cells
    if not is_detected.any():
        raise ValueError(
            f"No gene of {expression.name} has {min_counts} counts in {min_cells} cells; the best has them in "
            f"{n_cells.max()}. Lower min_counts or min_cells."
        )
    _anndata.logger.info("Dropping %d of %d genes.", (~keep).sum(), len(keep))
    result = adata if keep.all() and not (copy or adata.is_view) else adata[:, keep].copy()
    Outputs(result, "filter_genes_detected").write()
    return _return_or_replace_adata(adata, result, copy)


@public_function
def filter_cells_qc(
    adata: AnnData,
    qc_keys: criteria.QcKeys = None,
    *,
    flavor: Literal["robust", "scone"] = "robust",
    batch_key: str | None = None,
    common_genes: Any = None,
    control_genes: Any = None,
    z: float | None = None,
    hard: Mapping[str, float] | None = None,
    sufficient: Mapping[str, float] | None = None,
    mixture: bool = True,
    missing: Literal["raise", "keep", "drop"] = "raise",
    layer: str | None = None,
    units: _anndata.Units = "auto",
    inplace: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | tuple[np.ndarray, pd.Series] | None:
    """Drop dying cells, stripped nuclei, empty droplets and failed wells, and record the reason for each.

    A cell fails if it is an outlier among similar cells, and much worse than their median. So a cell type with little
    RNA or many mitochondria stays. A cluster counts as a type only if it has markers of its own: damaged cells are
    compared with the intact cells whose markers they carry.

    Parameters
    ----------
    adata
        Cells by genes.
    qc_keys
        The columns of ``obs`` to test. By default the total counts, the detected genes, the mitochondrial and ERCC
        percentages, ``NREADS`` and ``RALIGN``, under the names of Scanpy, Seurat or scater; the first three are
        computed if absent. Recognised names tell which values are bad; others fail on both sides. To set that, map
        each column to ``'reads'``, ``'genes'``, ``'aligned'``, ``'contamination'``, ``'low'``, ``'high'`` or
        ``'both'``.
    flavor
        ``'scone'`` gives the rules and defaults of R's ``metric_sample_filter``. They are made for plates, and drop
        about a sixth of good cells for each metric unless ``z`` is raised.
    batch_key
        Column of ``obs``; each batch of 20 cells or more gets thresholds of its own. Use it if depths differ by design.
    common_genes
        Genes that most cells express. Adds the metric ``breadth``: the fraction of them that a cell detects.
    control_genes
        Housekeeping genes. Adds the metric ``false_negative_area``, which grows as a cell misses well-expressed ones.
    z
        How many MADs from the median a threshold lies. By default 3, or 5 for ``'low'``, ``'high'`` and ``'both'``;
        with ``flavor='scone'``, 1. ``np.inf`` leaves only the hard thresholds.
    hard, sufficient
        By metric, the value beyond which a cell always fails, and the value that is always good enough.
        The same value in both fixes the threshold.
    mixture
        With ``flavor='scone'``: whether a bimodal metric is also compared with its better mode.
    missing
        What to do with a cell that lacks a metric and passes the others.
    layer, units
        Where the counts are, and whether they are counts, should they be needed.
    inplace
        Drop the cells, or else only return a mask and the reasons.
    key_added
        Replaces ``qc_filter``.

    Returns
    -------
    ``None``, or the copy, with

    ``uns['qc_filter']['dropped']``
        The dropped cells, with their ``population`` and a ``reason`` such as ``'low total_counts'``.
    ``uns['qc_filter']['limits']``
        For each ``measure``, ``batch`` and ``population``: the ``low`` and ``high`` thresholds, and ``n_failed``.
    ``uns['qc_filter']['metrics']``
        The metrics that were used, and whether each was read from ``obs`` or computed from the matrix.

    A further call appends to these tables, whose column ``run`` counts the calls.

    With ``inplace=False``, the mask of cells to keep and a Series of every cell's reason, empty if it passes.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.batches(120, 100, unwanted=0)
    >>> adata.obs.loc["cell7", "RALIGN"] = 30.0
    >>> keep, reasons = sam.pp.filter_cells_qc(adata, inplace=False)
    >>> reasons[~keep].to_dict()
    {'cell7': 'low RALIGN'}
    """
    _check_target(adata, inplace, copy)
    _anndata.check_option("flavor", flavor, ("robust", "scone"))
    _anndata.check_option("missing", missing, ("raise", "keep", "drop"))
    if not adata.n_obs:
        raise ValueError("adata has no cells to filter.")
    scone = flavor == "scone"
    batches = _anndata.Labels("", np.zeros(adata.n_obs, np.int64), ["all"])
    if batch_key is not None:
        batches = _anndata.read_labels(adata, batch_key, allow_missing=False)
    metrics = criteria.read_metrics(adata, qc_keys, scone=scone)
    absent = criteria.list_absent_metrics(metrics, scone=scone) if qc_keys is None else []
    populations = Populations(np.full(adata.n_obs, UNASSIGNED), np.empty((0, 0), np.int64))
    with limit_threads(n_jobs):
        if absent or layer is not None or common_genes is not None or control_genes is not None:
            expression = read_counts(adata, layer, units, out_of_core=True)
            metrics |= criteria.compute_metrics(adata, expression, absent, common_genes, control_genes)
            matrix: Matrix | None = select_native_dtype(expression.matrix)
        else:
            matrix = None if scone else _try_read_linear_values(adata, units)
        is_mito = find_mitochondrial_genes(adata.var)
        if qc_keys is None and not scone and matrix is not None and is_mito.any():
            metrics = criteria.add_mito_metric(metrics, matrix, is_mito)
        rules = criteria.build_rules(metrics, z, hard, sufficient, scone=scone, mixture=mixture)
        depth_key, mito_key = (None, None) if scone else _find_depth_and_mito_keys(metrics)
        if matrix is not None and depth_key is not None and z != np.inf:
            mito_fractions = np.zeros(adata.n_obs)
            if mito_key is not None:
                mito_fractions = np.nan_to_num(metrics[mito_key].values / metrics[mito_key].full_scale).clip(0, 1)
            depths, is_eligible = np.nan_to_num(metrics[depth_key].values), ~find_hard_failures(metrics, rules)
            populations = find_populations(matrix, ~is_mito, depths, mito_fractions, batches.codes, is_eligible)
    failures = apply_thresholds(
        metrics, rules, batches.codes, populations.codes, depth_key=depth_key, mito_key=mito_key
    )
    if missing == "drop":
        failures = add_missing_values(failures, metrics)
    elif missing == "raise":
        _check_complete(metrics, failures.keep)
    keep, reasons = failures.keep, record.list_reasons(failures, adata.obs_names)
    _anndata.logger.warning(
        "QC metrics: %s.", _describe_metrics(metrics, int(is_mito.sum()), qc_keys is None and not scone)
    )
    if not inplace:
        return keep, reasons
    summary, key = record.summarize_failures(failures), key_added or CELL_FILTER
    if not keep.any():
        raise ValueError(f"No cell would be left: {summary}. Loosen hard=... or z=..., or use flavor='robust'.")
    result = adata if keep.all() and not (copy or adata.is_view) else adata[keep].copy()
    out = Outputs(result, "filter_cells_qc", key_added)
    tables = record.build_tables(
        failures, metrics, reasons, batches, record.label_populations(populations, adata.var_names)
    )
    earlier = adata.uns.get(key)
    out.uns[key] = {
        **record.append_run(earlier if isinstance(earlier, Mapping) else {}, tables),
        "params": {"flavor": flavor, "batch_key": batch_key},
    }
    out.write()
    if summary:
        _anndata.logger.warning(
            "Dropping %d of %d cells: %s. See adata.uns[%r].", (~keep).sum(), len(keep), summary, key
        )
    return _return_or_replace_adata(adata, result, copy)


def _try_read_linear_values(adata: AnnData, units: _anndata.Units) -> Matrix | None:
    """Return the counts, or else logarithms read as linear values; ``None`` if there are neither."""
    with suppress(ValueError):
        return select_native_dtype(read_counts(adata, None, units, out_of_core=True).matrix)
    with suppress(ValueError):
        expression = _anndata.read_expression(adata, None, units, need="any", out_of_core=True)
        if expression.source.units == "log" and not expression.scan.n_negative:
            return expression.matrix.with_transform(Transform(unlog=expression.base))
    return None


def _find_depth_and_mito_keys(metrics: Mapping[str, Metric]) -> tuple[str | None, str | None]:
    depth_keys, contamination_keys = (
        [name for name, metric in metrics.items() if metric.kind == kind] for kind in ("reads", "contamination")
    )
    depth_key = find_role_key(depth_keys, "counts") or next(iter(depth_keys), None)
    return depth_key, find_role_key(contamination_keys, "mito")


def _check_complete(metrics: Mapping[str, Metric], keep: np.ndarray) -> None:
    for name, metric in metrics.items():
        if n_missing := np.count_nonzero(np.isnan(metric.values) & keep):
            raise ValueError(
                f"adata.obs[{name!r}] is missing or infinite for {n_missing:,} cells that pass otherwise. "
                "Pass missing='keep' to test them by the other metrics, or missing='drop'."
            )


def _describe_metrics(metrics: Mapping[str, Metric], n_mito_genes: int, expects_mito: bool) -> str:
    mito_key = find_role_key(metrics, "mito")
    suffixes = {name: f" (from {n_mito_genes} genes)" if name == mito_key else " (computed)" for name in metrics}
    text = ", ".join(f"{name}{suffixes[name] if metric.source == 'matrix' else ''}" for name, metric in metrics.items())
    if expects_mito and mito_key is None:
        return f"{text}; no mitochondrial fraction, for lack of counts in genes named or marked by adata.var['mt']"
    return text


def _check_target(adata: AnnData, inplace: bool, copy: bool) -> None:
    if copy and not inplace:
        raise ValueError("inplace=False returns a mask, and copy=True a filtered copy. Choose one.")
    if inplace and adata.isbacked:
        raise ValueError(
            "Nothing can be dropped from a backed AnnData. Get the mask with inplace=False, "
            "and load what it keeps with `.to_memory()`."
        )


def _return_or_replace_adata(adata: AnnData, result: AnnData, copy: bool) -> AnnData | None:
    if copy:
        return result
    # The constructor adopts every slot of result, including the record, so the update is atomic.
    if result is not adata:
        AnnData.__init__(adata, result)
    return None
