"""Genes that differ between conditions, within every cell type."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import Outputs, get_source, public_function
from ..._anndata.samples import MIN_SAMPLES, read_pseudobulk_expression, read_sample_design, read_summable_values
from ..._numerics.linear_model.pseudobulk import Libraries, sum_counts
from ..._numerics.multiple_testing import adjust_benjamini_hochberg
from ..._parallel import limit_threads, map_parallel
from .reporting import describe_comparison, encode_labels, report_skipped
from .solver.comparisons import TESTED, Comparison, build_comparison
from .solver.expression import GeneTests, compare_expression
from .storage import DIFFERENTIAL_EXPRESSION

if TYPE_CHECKING:
    from anndata import AnnData

Adjust = Literal["per_contrast", "global"]


@public_function
def differential_expression(
    adata: AnnData,
    groupby: str | None,
    *,
    condition_key: str,
    sample_key: str,
    reference: Any,
    covariates: str | Sequence[str] | None = None,
    groups: Any = None,
    min_cells: int = 10,
    min_samples: int = MIN_SAMPLES,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    mask_var: Any = None,
    adjust: Adjust = "per_contrast",
    check_rare: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find the genes that differ between conditions in each cell type, with samples as the replicates.

    The counts of each sample and cell type are summed, and tested by limma-voom. The matrix may be in memory, backed or
    a Dask array. See :doc:`/methods/conditions`.

    Parameters
    ----------
    adata
        Counts, or normalised values or logarithms from which they are recovered.
    groupby
        The column of ``obs`` that holds the cell types. ``None`` tests all cells as the one group ``'all'``.
    condition_key
        The column of ``obs`` that holds the conditions. Cells without one are excluded.
    sample_key
        The column of ``obs`` that names the biological replicates: donors, animals or cultures. If the same ones occur
        in both conditions, the test is paired.
    reference
        The condition with which each other one is compared.
    covariates
        Columns of ``obs``, numbers or labels, or keys of ``obsm``, to adjust for. They are averaged over each sample.
    groups
        Test only these cell types.
    min_cells
        A sample takes part in a cell type's test if it has this many cells of that type.
    min_samples
        A cell type is skipped, and reported, unless both conditions have this many such samples.
    layer, units
        The matrix and its units. By default the counts, wherever they are; without counts, ``X``.
    mask_var
        The genes to test: names, a mask, or a Boolean column of ``var``. By default all.
    adjust
        Benjamini–Hochberg within each cell type and condition (``"per_contrast"``), or over all (``"global"``).
    check_rare
        Remove the bias by which voom reads low counts as higher expression in smaller libraries. ``False`` gives
        limma's values exactly.
    key_added
        Replaces ``"differential_expression"``.

    Returns
    -------
    ``None``, or the copy, with ``uns['differential_expression']``:

    ``results``
        The table that :func:`~scanpy_sam.get.differential_expression` reads.
    ``comparisons``
        For each ``group`` and ``condition``: ``n_samples``, ``n_reference_samples``, ``paired``, and a ``status`` that
        is ``'tested'`` or the reason for skipping it.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> from anndata import AnnData
    >>> obs = {"type": list("AB") * 120, "donor": np.repeat(list("uvwx"), 60), "drug": [0, 0, 1, 1] * 60}
    >>> adata = AnnData(np.random.default_rng(0).poisson(5, (240, 100)), obs=obs)
    >>> adata.X[2::4, 7] *= 3
    >>> sam.tl.differential_expression(adata, "type", condition_key="drug", sample_key="donor", reference=0)
    >>> sam.get.differential_expression(adata, pval_cutoff=0.001)[["group", "names"]]
      group names
    0     A     7
    """
    out = Outputs(adata, DIFFERENTIAL_EXPRESSION, key_added, copy=copy)
    _anndata.check_min_integer("min_cells", min_cells, 1)
    _anndata.check_min_integer("min_samples", min_samples, MIN_SAMPLES)
    _anndata.check_option("adjust", adjust, get_args(Adjust))
    all_cells = _anndata.Labels("", np.zeros(adata.n_obs, np.int64), ["all"])
    labels = all_cells if groupby is None else _anndata.read_labels(adata, groupby)
    selected = list(range(len(labels.names))) if groups is None else labels.find_all(groups, "groups")
    if not selected:
        raise ValueError(f"groups={groups!r} selects no group. Pass None for all of them.")
    design = read_sample_design(adata, condition_key, sample_key, reference, covariates)
    libraries = Libraries.from_labels(np.where(np.isin(labels.codes, selected), labels.codes, -1), design.codes, 1)
    _anndata.require_memory(80 * len(libraries.groups) * adata.n_vars, "Pseudobulk", "Test fewer with groups=....")
    pairs = list(product(selected, range(1, len(design.condition_names))))

    with limit_threads(n_jobs):
        inherit = None if groupby is None else get_source(adata, "obs", labels.key)
        expression = read_pseudobulk_expression(adata, layer, units, inherit)
        mask = _anndata.read_gene_mask(adata, mask_var)
        counts, moments = sum_counts(read_summable_values(expression), libraries.codes)
        is_usable = (moments.sizes >= min_cells) & (counts @ mask > 0)

        def compare_pair(pair: tuple[int, int]) -> tuple[Comparison, GeneTests | None]:
            rows = np.flatnonzero(is_usable & (libraries.groups == pair[0]))
            samples = libraries.samples[rows]
            comparison = build_comparison(
                pair[1], design.conditions[samples], design.subjects[samples], design.covariates[samples], min_samples
            )
            if comparison.status != TESTED:
                return comparison, None
            return comparison, compare_expression(counts[rows[comparison.rows]], comparison, mask, check_rare)

        results = map_parallel(compare_pair, pairs, label="Cell types")

    rows, tables, gene_names = [], [], adata.var_names.to_numpy(object)
    for (group, condition), (comparison, tests) in zip(pairs, results, strict=True):
        names = {"group": labels.names[group], "condition": design.condition_names[condition]}
        rows.append(describe_comparison(**names, comparison=comparison))
        if tests is not None:
            tables.append(_build_table(names, tests, gene_names))
    comparisons = pd.DataFrame(rows)
    report_skipped(
        comparisons, f"Both conditions need min_samples={min_samples} samples with min_cells={min_cells} of its cells."
    )
    table = pd.concat(tables, ignore_index=True)
    if adjust == "global":
        table["pvals_adj"] = adjust_benjamini_hochberg(table["pvals"].to_numpy())
    out.uns[key_added or DIFFERENTIAL_EXPRESSION] = {
        "params": {
            "step": DIFFERENTIAL_EXPRESSION,
            "groupby": labels.key,
            "condition_key": condition_key,
            "sample_key": sample_key,
            "reference": design.condition_names[0],
            "covariates": np.array([] if covariates is None else covariates, object, ndmin=1),
            "min_cells": min_cells,
            "adjust": adjust,
        },
        "labels": _anndata.fingerprint_labels(adata, labels),
        "results": encode_labels(table, labels.names, design.condition_names[1:]),
        "comparisons": encode_labels(comparisons, labels.names, design.condition_names[1:]),
    }
    return out.write(expression.source)


def _build_table(names: dict[str, str], tests: GeneTests, gene_names: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(
        {
            **names,
            "names": gene_names[tests.genes],
            "scores": tests.scores,
            "logfoldchanges": tests.logfoldchanges,
            "pvals": tests.pvals,
            "pvals_adj": adjust_benjamini_hochberg(tests.pvals),
            "mean_log_cpm": tests.mean_log_cpm,
        }
    )
