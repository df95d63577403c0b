"""Tests for genes that change along lineages, or differ between them."""

from __future__ import annotations

import math
from itertools import combinations
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from .... import _anndata
from ...._anndata import Outputs, check_key_available, is_written_by, logger, public_function
from ...._numerics.multiple_testing import adjust_benjamini_hochberg
from ...._parallel import limit_threads
from ...slingshot import storage as slingshot
from .. import storage
from ..solver import hypotheses
from ..solver.axes import Extents
from ..solver.effects import compute_effects
from ..solver.hypotheses import Comparison, Hypothesis, Test
from ..solver.inference import Results, run_tests
from ..solver.replicates import build_replicates, compute_component_statistics, run_condition_tests
from . import lineage_inputs
from .tested_model import TestedModel, read_tested_model

if TYPE_CHECKING:
    from anndata import AnnData

_BETWEEN_LINEAGES = ("end", "pattern", "early")


@public_function
def lineage_genes(
    adata: AnnData,
    test: Literal["association", "start_end", "end", "pattern", "early", "condition"] = "association",
    *,
    lineages: Any = None,
    separately: bool = False,
    window: tuple[float, float] | None = None,
    align: bool | None = None,
    gam_key: str = "gam",
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Test the trends of :func:`~scanpy_sam.tl.fit_gam`. Read the table with :func:`~scanpy_sam.get.lineage_genes`.

    The fitted matrix is read again. Normalised logarithms are tested as the counts behind them. If pseudotime was
    inferred from the same data, the p-values are exploratory.

    Parameters
    ----------
    adata
        With a fit, and the cells that it was made on.
    test
        ``'association'``
            Does the gene change along any lineage?
        ``'start_end'``
            Does it differ between a lineage's start and its end?
        ``'end'``
            Does it differ between the lineages' ends?
        ``'pattern'``
            Do the lineages differ anywhere, when they are stretched to the same length?
        ``'early'``
            Do they differ within ``window``?
        ``'condition'``
            Do the conditions differ along any lineage? The fit needs ``condition_key``. The replicates are the samples
            of its ``sample_key``.
    lineages
        Test only these, by name.
    separately
        Also test each lineage alone, or each pair for the tests between lineages. Each is a ``group`` of the table,
        beside ``'all'``.
    window
        For ``'early'``: the first and last pseudotime. By default, from the start to halfway between the branch point
        and the ends.
    align
        For ``'end'``, ``'pattern'`` and ``'early'``: first warp the lineages' time axes so that the genes which they
        share agree. By default, this is done for Slingshot's and DPT's pseudotimes, for other columns if they give one
        cell different times on two lineages, and for lineages that are stretched to the same length. With ``False``,
        ``'end'`` compares the lineages at their last cells, as tradeSeq does.
    gam_key
        The ``key_added`` of :func:`~scanpy_sam.tl.fit_gam`.
    key_added
        Replaces the key in ``varm``, so that several runs of one test can be kept.

    Returns
    -------
    ``None``, or the copy.

    ``varm['gam_<test>']``
        Six columns for each group: score, log2 fold change, adjusted p-value, statistic, degrees of freedom, and
        which comparison has that fold change.
    ``uns['gam']['tests']``
        The groups and comparisons of each test, and ``aligned`` if it was.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 40)
    >>> sam.tl.fit_gam(adata, "true_time", weights="true_weights")
    >>> sam.tl.lineage_genes(adata, "end")
    >>> top = sam.get.lineage_genes(adata)["names"][:5]
    >>> adata.var["true_pattern"][top].unique().tolist()
    ['branch']
    """
    _anndata.check_option("test", test, get_args(Test))
    Outputs(adata, storage.STEP, key_added, copy=copy)  # checks the name
    fit, out = storage.read_fit(adata, gam_key), storage.create_outputs(adata, gam_key, copy=copy)
    key = key_added or f"{gam_key}_{test}"
    if key in [f"{gam_key}_{name}" for name in storage.FIT_KEY_SUFFIXES["varm"]]:
        raise ValueError(f"key_added={key!r} would overwrite the fit. Choose another name.")
    check_key_available(adata, "varm", key_added, storage.STEP)
    if window is not None and test != "early":
        raise ValueError(f"window is for test='early'; got test={test!r}.")
    _anndata.check_option("align", align, (None, True, False))
    if align and test not in _BETWEEN_LINEAGES:
        raise ValueError(f"align is for test='end', 'pattern' and 'early'; got test={test!r}.")
    fit.copy_to_outputs(out)
    genes = lineage_inputs.select_fitted_genes(fit, None)
    if np.count_nonzero(fit.cells.curve >= 0) != fit.record["n_cells"]:
        raise storage.create_stale_error("the cells have changed")
    fit.require_same_pseudotime()
    selected, subjects = lineage_inputs.select_lineages(fit, lineages), fit.subjects

    with limit_threads(n_jobs):
        model, replicates = read_tested_model(fit, genes), None
        if test == "condition" and subjects is not None:
            replicates = build_replicates(model.cells, fit.curves, subjects)
            selected = lineage_inputs.select_replicated_lineages(fit.lineages, selected, replicates.lineages)
        groups = _build_groups(fit, test, selected, separately=separately)
        windows = [
            _resolve_window(fit, lineage_indices, window) if test == "early" else (-np.inf, np.inf)
            for lineage_indices in groups.values()
        ]
        has_common_end = align is None or bool(align)
        align = _should_align(fit, test, selected) if align is None else align
        profiles = model.compute_profiles(fit.curves.lineage) if align else None
        hypothesis_list = [
            hypotheses.build_hypothesis(
                test, model.cells, fit.curves, lineage_indices, span, profiles, has_common_end=has_common_end
            )
            for lineage_indices, span in zip(groups.values(), windows, strict=True)
        ]
        if replicates is None:
            results = run_tests(model.matrix, genes, model.gene_summary, model.fitted, hypothesis_list)
        else:
            statistics = compute_component_statistics(model.matrix, genes, model.gene_summary, model.fitted, replicates)
            results = run_condition_tests(statistics, replicates, list(groups.values()))
        table, comparisons = _build_table(fit, model, hypothesis_list, results)

    out.varm[key] = storage.expand_to_all_genes(table, genes, adata.n_vars)
    record: dict[str, Any] = {"test": test, "groups": list(groups), "comparisons": comparisons}
    record |= {"windows": np.array(windows)} if test == "early" else {}
    record |= {"aligned": True} if align else {}
    out.uns[gam_key] = fit.record | {"tests": fit.tests | {key: record}, "latest": key}
    if not fit.tests:
        logger.warning(storage.NOTE)
    return out.write(fit.source)


def _should_align(fit: storage.Fit, test: Test, lineages: list[int]) -> bool:
    """Whether the lineages lack a common time scale: pseudotime is inferred, or they have to be stretched."""
    if test not in _BETWEEN_LINEAGES:
        return False
    is_stretched = test != "early" and not Extents.from_cells(fit.cells, fit.curves, lineages).are_equal
    return is_stretched or _is_inferred(fit.adata, list(fit.record["pseudotime"]))


def _is_inferred(adata: AnnData, columns: list[str]) -> bool:
    """Whether pseudotimes are known to be distances, or show it by giving one cell different times."""
    if any(column == lineage_inputs.DPT or is_written_by(adata, "obs", column, slingshot.STEP) for column in columns):
        return True
    times = [_anndata.read_numeric(adata, column, allow_missing=True) for column in set(columns) if column in adata.obs]
    return len(times) > 1 and bool(np.any(np.fmax.reduce(times) > np.fmin.reduce(times)))


def _build_groups(
    fit: storage.Fit, test: Test, lineage_indices: list[int], *, separately: bool
) -> dict[str, list[int]]:
    """The lineages of each group of the table."""
    if not hypotheses.group_curves(test, fit.curves, lineage_indices):
        needs = {
            "condition": "two conditions on one lineage. Run `sam.tl.fit_gam(adata, condition_key=...)` first",
            **dict.fromkeys(_BETWEEN_LINEAGES, "two lineages (within one condition). For one, use 'association'"),
        }
        raise ValueError(f"test={test!r} needs {needs.get(test, 'a lineage whose cells differ in pseudotime')}.")
    groups = {"all": lineage_indices}
    for part in combinations(lineage_indices, 2 if test in _BETWEEN_LINEAGES else 1) if separately else ():
        if hypotheses.group_curves(test, fit.curves, list(part)):
            name = " vs ".join(fit.lineages[code] for code in part)
            groups[f"lineage {name}" if name in groups else name] = list(part)
    return groups


def _resolve_window(fit: storage.Fit, lineage_indices: list[int], window: Any) -> tuple[float, float]:
    if window is None:
        window = hypotheses.get_early_window(fit.curves, lineage_indices)
    if np.shape(window) != (2,) or np.asarray(window).dtype.kind not in "iuf" or not window[0] < window[1]:
        raise ValueError(f"window must be two pseudotimes, the earlier first; got {window!r}.")
    cells = fit.cells
    inside = (cells.time >= window[0]) & (cells.time <= window[1])
    for group in hypotheses.group_curves("early", fit.curves, lineage_indices):
        group_mask = inside & np.isin(cells.curve, group)
        if len(np.unique(cells.curve[group_mask])) > 1 and len(np.unique(cells.time[group_mask])) > 1:
            return float(window[0]), float(window[1])
    raise ValueError(
        f"Too few cells of two lineages lie between pseudotimes {window[0]:.3g} and {window[1]:.3g}. Pass a wider "
        f"window=(first, last); pseudotime runs from {fit.curves.span.min():.3g} to {fit.curves.span.max():.3g}."
    )


def _build_table(
    fit: storage.Fit, model: TestedModel, hypothesis_list: list[Hypothesis], results: Results
) -> tuple[np.ndarray, list[str]]:
    """The stored columns of every group side by side, and the names of the comparisons that they index."""
    columns: list[np.ndarray] = []
    names: list[str] = []
    for group, hypothesis in enumerate(hypothesis_list):
        effect, comparison_index = compute_effects(model.trends, model.cells, hypothesis.comparisons)
        log_p, tested = results.log_p[:, group], results.tested[:, group]
        values_by_column = {
            "scores": np.abs(log_p) / math.log(10),
            "logfoldchanges": np.where(tested, effect * math.log2(model.base), 0),
            "pvals_adj": np.nan_to_num(adjust_benjamini_hochberg(np.where(tested, np.exp(log_p), np.nan)), nan=1),
            "statistic": results.statistic[:, group],
            "df": results.df[:, group],
            "comparison": len(names) + comparison_index,
        }
        columns += [values_by_column[name] for name in storage.TEST_COLUMNS]
        names += [_format_comparison(fit, comparison) for comparison in hypothesis.comparisons]
    return np.column_stack(columns), names


def _format_comparison(fit: storage.Fit, comparison: Comparison) -> str:
    return " vs ".join(map(fit.get_curve_name, dict.fromkeys([comparison.first, comparison.second])))
