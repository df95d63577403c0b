"""Whether conditions differ in progression along lineages, or in the choice among them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import Outputs, check_key_available, format_first_values, public_function
from ..._anndata.samples import read_sample_design
from ..._numerics.multiple_testing import adjust_benjamini_hochberg
from ..._parallel import limit_threads
from ..gam.api.lineage_inputs import read_lineages
from .solver.lineage_abundance import Contrasts, compare_conditions, summarize_samples

if TYPE_CHECKING:
    from anndata import AnnData

STEP = "lineage_abundance"


@public_function
def lineage_abundance(
    adata: AnnData,
    *,
    condition_key: str,
    sample_key: str,
    reference: Any = None,
    covariates: str | Sequence[str] | None = None,
    pseudotime: str | Sequence[str] | None = None,
    weights: str | np.ndarray | None = None,
    lineage_key: str | None = None,
    slingshot_key: str = "slingshot",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Test whether conditions differ in how far their cells have progressed, or in which lineage they take.

    Samples are the replicates. Read the table with :func:`~scanpy_sam.get.lineage_abundance`, and draw it with
    :func:`~scanpy_sam.pl.lineage_density`.

    Parameters
    ----------
    adata
        With lineages that were inferred from all conditions together.
    condition_key
        The column of ``obs`` with the conditions.
    sample_key
        The column of ``obs`` that names each cell's sample or donor. The design is paired if a label occurs in several
        conditions.
    reference
        The condition that the others are compared with; by default the first.
    covariates
        Columns of ``obs`` to adjust for, such as sex or batch. They are averaged over each sample's cells.
    pseudotime, weights, lineage_key, slingshot_key
        The lineages, as in :func:`~scanpy_sam.tl.fit_gam`; by default those of :func:`~scanpy_sam.tl.slingshot`.
    key_added
        Replaces ``'lineage_abundance'`` in ``uns``.

    Returns
    -------
    ``None``, or the copy.

    ``uns['lineage_abundance']``
        ``results`` is the table. ``histograms`` (lineages × samples × bins, with ``edges``) and ``fate_fractions``
        (lineages × samples) describe the ``samples``.

    Examples
    --------
    >>> import numpy as np, scanpy_sam as sam
    >>> adata = sam.datasets.branching(600, 20)
    >>> adata.obs["mouse"], adata.obs["drug"] = np.arange(600) % 6, np.arange(600) % 2
    >>> lineages = {"pseudotime": "true_time", "weights": "true_weights"}
    >>> sam.tl.lineage_abundance(adata, condition_key="drug", sample_key="mouse", reference=0, **lineages)
    >>> sam.get.lineage_abundance(adata)["test"].tolist()
    ['progression', 'progression', 'fate', 'fate']
    """
    out = Outputs(adata, STEP, None if key_added == STEP else key_added, copy=copy)
    check_key_available(adata, "uns", key_added, STEP)
    lineages = read_lineages(adata, pseudotime, weights, lineage_key, slingshot_key)
    samples = read_sample_design(adata, condition_key, sample_key, reference, covariates)
    with limit_threads():
        summary = summarize_samples(lineages.times, lineages.membership, samples.codes, samples.n_samples)
        tests = compare_conditions(summary, samples.conditions, samples.subjects, samples.covariates)
    tables = [_build_table(test, result, lineages.names, samples.condition_names) for test, result in tests.items()]
    table = pd.concat(tables, ignore_index=True)
    if len(skipped := table[table["pvals"].isna()]):
        comparisons = format_first_values(skipped["test"] + " of " + skipped["group"] + " in " + skipped["condition"])
        message = (
            f"Too few samples to test {comparisons}: the reference and the condition each need 2 samples with cells on "
            "the lineage (for fate, past a branch point), and residual degrees of freedom after the covariates."
        )
        if len(skipped) == len(table):
            raise ValueError(message)
        _anndata.warn_user(f"{message} Their p-values are NaN.")
    out.uns[key_added or STEP] = {
        "params": {"step": STEP, "condition_key": condition_key, "sample_key": sample_key},
        "results": {column: table[column].tolist() for column in table},
        "lineages": lineages.names,
        "conditions": samples.condition_names,
        "samples": {"condition": samples.conditions, "name": [samples.subject_names[i] for i in samples.subjects]},
        "histograms": summary.histograms,
        "edges": summary.edges,
        "fate_fractions": np.where(np.isfinite(summary.fate.variances), summary.fate.values, np.nan),
    }
    return out.write()


def read_record(adata: AnnData, key: str) -> Mapping[str, Any]:
    """The record under ``key``."""
    call = "sam.tl.lineage_abundance(adata, condition_key=..., sample_key=...)"
    record = _anndata.get_required_result(adata, "uns", key, call)
    if not isinstance(record, Mapping) or record.get("params", {}).get("step") != STEP:
        raise ValueError(f"adata.uns[{key!r}] is not a result of sam.tl.{STEP}. Run `{call}` first.")
    return record


def _build_table(test: str, contrasts: Contrasts, lineages: list[str], conditions: list[str]) -> pd.DataFrame:
    pvalues = np.exp(contrasts.log_p[:, 1:]).ravel()
    columns = {
        "test": test,
        "group": np.repeat(lineages, len(conditions) - 1),
        "condition": np.tile(conditions[1:], len(lineages)),
        "difference": contrasts.differences[:, 1:].ravel(),
        "pvals": pvalues,
        "pvals_adj": adjust_benjamini_hochberg(pvalues),
    }
    return pd.DataFrame(columns)
