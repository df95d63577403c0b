"""Tables of gene trends and of their tests."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ... import _anndata
from ..._anndata import format_first_values, get_required_result, public_function
from . import storage
from .api import lineage_inputs
from .solver.curves import build_trend_basis
from .solver.effects import evaluate_spline

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def lineage_genes(
    adata: AnnData,
    test: str | None = None,
    *,
    group: Any = None,
    pval_cutoff: float | None = None,
    log2fc_min: float | None = None,
    key: str | None = None,
    gam_key: str = "gam",
) -> pd.DataFrame:
    """The result of :func:`~scanpy_sam.tl.lineage_genes` as a table, with each group's best gene first.

    Parameters
    ----------
    adata
        With a stored test.
    test
        Which test; by default the one that ran last.
    group
        ``'all'``, or after ``separately=True`` a lineage or a pair such as ``'1 vs 2'``; or several. By default, every
        group.
    pval_cutoff
        Keep adjusted p-values below this.
    log2fc_min
        Keep fold changes at least this large, of either sign.
    key
        The ``key_added`` of the test.
    gam_key
        The ``key_added`` of the fit.

    Returns
    -------
    One row for each group and fitted gene. ``attrs['note']`` says when the p-values are exploratory.

    ``group``, ``names``
        The lineages that were tested, and the gene.
    ``scores``
        −log10 of the p-value. It does not underflow, so it ranks even the strongest genes.
    ``logfoldchanges``, ``comparison``
        The log2 ratio of two fitted trends where they differ most clearly. It is positive if the gene is higher in the
        first curve of ``comparison`` than in the second; for a single curve, if it is higher than at the start.
    ``pvals``, ``pvals_adj``
        The p-value, and its Benjamini-Hochberg adjustment within the group. Nearly empty genes have 1.
    ``statistic``, ``df``, ``status``
        The scaled likelihood ratio, its mean under the null, and ``var['gam_status']``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 40)
    >>> sam.tl.fit_gam(adata, "true_time", weights="true_weights")
    >>> sam.tl.lineage_genes(adata, separately=True)
    >>> sam.get.lineage_genes(adata)["group"].unique().tolist()
    ['all', '1', '2']
    """
    fit = storage.read_fit(adata, gam_key)
    fit.require_same_pseudotime()
    key = _resolve_test_key(fit, test, key)
    record, genes = fit.tests[key], lineage_inputs.select_fitted_genes(fit, None)
    groups = list(map(str, record["groups"]))
    requested = groups if group is None else list(map(str, np.atleast_1d(group)))
    if not requested or not set(requested) <= set(groups):
        raise ValueError(
            f"group={group!r} is not among {format_first_values(groups, 20)}. Test with separately=True to get more."
        )
    values = np.asarray(get_required_result(adata, "varm", key, "sam.tl.lineage_genes(adata)"))[genes]
    values = values.reshape(len(genes), len(groups), -1)
    tables = []
    for name in requested:
        stored = dict(zip(storage.TEST_COLUMNS, values[:, groups.index(name)].T, strict=True))
        columns = {
            "group": name,
            "names": adata.var_names[genes],
            "scores": stored["scores"],
            "logfoldchanges": stored["logfoldchanges"],
            "pvals": 10 ** -stored["scores"],
            "pvals_adj": np.maximum(stored["pvals_adj"], 10 ** -stored["scores"]),
            "statistic": stored["statistic"],
            "df": stored["df"],
            "comparison": np.asarray(record["comparisons"])[stored["comparison"].astype(np.int64)],
            "status": fit.get_array("var", "status")[genes],
        }
        tables.append(pd.DataFrame(columns).sort_values("scores", ascending=False, kind="stable"))
    table = pd.concat(tables)
    if pval_cutoff is not None:
        _anndata.check_range("pval_cutoff", pval_cutoff, 0, 1)
        table = table[table["pvals_adj"].to_numpy() < pval_cutoff]
    if log2fc_min is not None:
        _anndata.check_range("log2fc_min", log2fc_min, 0)
        table = table[np.abs(table["logfoldchanges"].to_numpy()) >= log2fc_min]
    table = table.reset_index(drop=True)
    table.attrs = {"test": str(record["test"]), "note": storage.NOTE}
    return table


def _resolve_test_key(fit: storage.Fit, test: str | None, key: str | None) -> str:
    resolved = key or test or fit.record.get("latest")
    if key is None and (runs := [name for name, record in fit.tests.items() if record["test"] == test]):
        resolved = next((name for name in (f"{fit.key}_{test}", fit.record["latest"]) if name in runs), max(runs))
    if resolved not in fit.tests:
        argument = "" if test is None else f", test={test!r}"
        raise ValueError(
            f"This test is not stored. Run `sam.tl.lineage_genes(adata{argument})` first. "
            f"Keys present: {format_first_values(fit.tests) or 'none'}."
        )
    return str(resolved)


@public_function
def gene_trends(
    adata: AnnData,
    genes: Any = None,
    *,
    lineages: Any = None,
    n_points: int = 100,
    level: float = 0.95,
    gam_key: str = "gam",
) -> pd.DataFrame:
    """The trends of :func:`~scanpy_sam.tl.fit_gam`, with their confidence bands.

    Parameters
    ----------
    adata
        With a stored fit.
    genes
        Names, a mask or a Boolean column of ``var``; by default every fitted gene.
    lineages
        Only these, by name.
    n_points
        Evenly spaced pseudotimes on each curve, from its first cell to its last.
    level
        Coverage of the pointwise bands.
    gam_key
        The ``key_added`` of the fit.

    Returns
    -------
    Columns ``names``, ``group`` (the lineage), ``condition`` if the fit has any, ``pseudotime``, ``mean``, ``lower``
    and ``upper``. Values are counts at a size factor of 1 for the negative binomial, and logarithms for the Gaussian.
    Covariates are at their averages.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(300, 40)
    >>> sam.tl.fit_gam(adata, "true_time", weights="true_weights")
    >>> sam.get.gene_trends(adata, "gene0", n_points=10).shape
    (20, 6)
    """
    _anndata.check_min_integer("n_points", n_points, 2)
    fit = storage.read_fit(adata, gam_key)
    fit.require_same_pseudotime()
    curves, gene_indices, curve_indices = (
        fit.curves,
        lineage_inputs.select_fitted_genes(fit, genes),
        lineage_inputs.select_curves(fit, lineages),
    )
    times, band = evaluate_trends(fit, gene_indices, curve_indices, n_points, level)
    curve = np.tile(np.repeat(curve_indices, n_points), len(gene_indices))
    table = pd.DataFrame({"names": adata.var_names[gene_indices].repeat(times.size).to_numpy()})
    table["group"] = pd.Categorical.from_codes(curves.lineage[curve], fit.lineages)
    if fit.conditions:
        table["condition"] = pd.Categorical.from_codes(curves.condition[curve], fit.conditions)
    table["pseudotime"] = np.tile(times.ravel(), len(gene_indices))
    table[["mean", "lower", "upper"]] = band.reshape(3, -1).T
    return table


def evaluate_trends(
    fit: storage.Fit, genes: np.ndarray, curves: np.ndarray, n_points: int, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Curves × points pseudotimes, and the mean, lower and upper bound there as 3 × genes × curves × points."""
    _anndata.check_range("level", level, 0, 1)
    n_values = len(genes) * len(curves) * n_points
    _anndata.require_memory(150 * n_values, f"Evaluating {n_values:,} points", "Ask for fewer genes or points.")
    times = np.linspace(fit.curves.span[curves, 0], fit.curves.span[curves, 1], n_points, axis=1)
    values, covariance, params = fit.get_values(genes), fit.get_covariance(genes), fit.record["params"]
    mean, variance = np.zeros((2, len(genes), *times.shape))
    for index, curve in enumerate(curves):
        basis = build_trend_basis(fit.curves, curve, times[index], shared_trunk=bool(params.get("shared_trunk")))
        for other in np.flatnonzero(basis.any(axis=(0, 2))):
            part, part_variance = evaluate_spline(values[:, other], covariance[:, other], basis[:, other])
            mean[:, index] += part
            # Splines of different cells are independent, but the variance between samples is common to them.
            variance[:, index] += np.sqrt(part_variance) if "sample_key" in params else part_variance
    variance = variance**2 if "sample_key" in params else variance
    margin = ndtri(min((1 + level) / 2, 1 - 1e-15)) * np.sqrt(np.maximum(variance, 0))
    band = np.stack([mean, mean - margin, mean + margin])
    return times, np.exp(np.minimum(band, 300)) if fit.family == "nb" else band


def evaluate_log_trends(
    fit: storage.Fit, genes: np.ndarray, curves: np.ndarray, n_points: int, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """:func:`evaluate_trends`, with counts as ``log1p`` of those in a cell of average depth."""
    times, band = evaluate_trends(fit, genes, curves, n_points, level)
    return times, np.log1p(band * fit.mean_size_factor) if fit.family == "nb" else band
