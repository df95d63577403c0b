"""Cell types whose abundance differs between conditions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import Outputs, public_function
from ..._anndata.samples import MIN_SAMPLES, read_sample_design
from ..._numerics.multiple_testing import adjust_benjamini_hochberg
from ..._parallel import limit_threads
from .reporting import describe_comparison, encode_labels, report_skipped
from .solver.abundance import compare_abundance
from .solver.comparisons import TESTED, Comparison, build_comparison
from .storage import DIFFERENTIAL_ABUNDANCE

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def differential_abundance(
    adata: AnnData,
    groupby: str,
    *,
    condition_key: str,
    sample_key: str,
    reference: Any,
    covariates: str | Sequence[str] | None = None,
    min_samples: int = MIN_SAMPLES,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find the cell types that are more or less abundant in a condition, with samples as the replicates.

    Each type is measured against a baseline of types that do not change, so one type that expands does not make the
    others significant. Only ``obs`` is read. See :doc:`/methods/conditions`.

    Parameters
    ----------
    adata
        With labelled cells.
    groupby
        The column of ``obs`` that holds the cell types. Cells without a label are excluded.
    condition_key, sample_key, reference, covariates
        The design, as in :func:`~scanpy_sam.tl.differential_expression`.
    min_samples
        A condition needs this many samples. A cell type that occurs in fewer samples of the two conditions together
        is skipped, and reported.
    key_added
        Replaces ``"differential_abundance"``.

    Returns
    -------
    ``None``, or the copy, with ``uns['differential_abundance']``:

    ``results``
        The table that :func:`~scanpy_sam.get.differential_abundance` reads.
    ``comparisons``
        What was tested or skipped, as in :func:`~scanpy_sam.tl.differential_expression`.
    ``samples``, ``counts``
        Each sample's ``subject`` and ``condition``, and its number of cells of each type.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> rng = np.random.default_rng(0)
    >>> types = np.r_[rng.choice(list("ABCDE"), 2000), rng.choice(list("AAAABCDE"), 2000)]
    >>> adata = AnnData(obs={"type": types, "mouse": np.arange(4000) // 500, "drug": np.arange(4000) // 2000})
    >>> sam.tl.differential_abundance(adata, "type", condition_key="drug", sample_key="mouse", reference=0)
    >>> sam.get.differential_abundance(adata, pval_cutoff=0.01)["group"].tolist()
    ['A']
    """
    out = Outputs(adata, DIFFERENTIAL_ABUNDANCE, key_added, copy=copy)
    _anndata.check_min_integer("min_samples", min_samples, MIN_SAMPLES)
    labels = _anndata.read_labels(adata, groupby)
    design = read_sample_design(adata, condition_key, sample_key, reference, covariates)
    n_groups, is_counted = len(labels.names), (labels.codes >= 0) & (design.codes >= 0)
    _anndata.require_memory(200 * design.n_samples * n_groups, "The table of cell counts", "Use fewer groups.")
    counts = np.zeros((design.n_samples, n_groups), np.int64)
    np.add.at(counts, (design.codes[is_counted], labels.codes[is_counted]), 1)
    conditions = np.where(counts.any(axis=1), design.conditions, -1)

    rows, tables = [], []
    for code, condition in enumerate(design.condition_names[1:], 1):
        comparison = build_comparison(code, conditions, design.subjects, design.covariates, min_samples)
        statuses = np.full(n_groups, comparison.status, object)
        if comparison.status == TESTED:
            statuses[np.count_nonzero(counts[comparison.rows], axis=0) < min_samples] = "too few samples"
        if np.count_nonzero(statuses == TESTED) == 1:
            statuses[statuses == TESTED] = "no other group to compare with"
        for group, status in zip(labels.names, statuses, strict=True):
            rows.append(describe_comparison(group, condition, replace(comparison, status=status)))
        if (statuses == TESTED).any():
            tables.append(
                _build_table(counts[comparison.rows], comparison, statuses == TESTED, labels.names, condition)
            )
    comparisons = pd.DataFrame(rows)
    report_skipped(comparisons, f"At least two groups must occur in min_samples={min_samples} samples.")
    out.uns[key_added or DIFFERENTIAL_ABUNDANCE] = {
        "params": {
            "step": DIFFERENTIAL_ABUNDANCE,
            "groupby": labels.key,
            "condition_key": condition_key,
            "sample_key": sample_key,
            "reference": design.condition_names[0],
        },
        "labels": _anndata.fingerprint_labels(adata, labels),
        "results": encode_labels(pd.concat(tables, ignore_index=True), labels.names, design.condition_names[1:]),
        "comparisons": encode_labels(comparisons, labels.names, design.condition_names[1:]),
        "samples": pd.DataFrame(
            {
                "subject": np.array(design.subject_names, object)[design.subjects],
                "condition": pd.Categorical.from_codes(design.conditions, np.array(design.condition_names, object)),
            }
        ),
        "counts": counts,
    }
    return out.write()


def _build_table(
    counts: np.ndarray, comparison: Comparison, is_tested: np.ndarray, groups: list[str], condition: str
) -> pd.DataFrame:
    with limit_threads(1):
        tests = compare_abundance(counts[:, is_tested].astype(np.float64), comparison)
    proportions = counts[:, is_tested] / counts.sum(axis=1, keepdims=True)
    table = pd.DataFrame(
        {
            "group": np.array(groups, object)[is_tested],
            "condition": condition,
            "scores": tests.scores,
            "logfoldchanges": tests.logfoldchanges,
            "pvals": tests.pvals,
            "pvals_adj": adjust_benjamini_hochberg(tests.pvals),
            "proportion": proportions[comparison.sides == 1].mean(axis=0),
            "proportion_reference": proportions[comparison.sides == 0].mean(axis=0),
            "is_baseline": tests.is_baseline,
        }
    )
    return table.sort_values("pvals", kind="stable")
