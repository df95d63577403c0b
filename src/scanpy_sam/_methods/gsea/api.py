"""Gene sets that are enriched among the top-ranked genes."""

from __future__ import annotations

from itertools import chain
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ... import _anndata
from ..._anndata import Outputs, public_function
from ..._parallel import limit_threads
from .gene_sets import read_gene_sets
from .rankings import RankingName, read_ranking
from .solver.correlated import compute_correlated_enrichment
from .solver.enrichment import Enrichment, assign_expression_strata, compute_enrichment, get_leading_edge
from .storage import GSEA

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from os import PathLike

    from anndata import AnnData


@public_function
def gsea(
    adata: AnnData,
    gene_sets: str | PathLike[str] | Mapping[str, Iterable[str]],
    *,
    ranking: RankingName = "sam",
    group: Any = None,
    condition: Any = None,
    min_size: int = 5,
    max_size: int = 500,
    n_permutations: int = 1000,
    match_expression: bool = True,
    key: str | None = None,
    gam_key: str = "gam",
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find the gene sets that are enriched in SAM's weights, or in the result of a test.

    Genes that were not weighted or tested are not ranked. Names are matched whatever their case, and those that match
    nothing are reported. See :doc:`/methods/gsea`.

    Parameters
    ----------
    adata
        With the result that ``ranking`` names.
    gene_sets
        The path of a GMT file, or ``{name: genes}``.
    ranking
        ``"sam"``: the gene weights, by one-sided preranked GSEA. ``"markers"``, ``"differential_expression"`` or
        ``"lineage_genes"``: that function's signed scores, by a two-sided test that allows for the correlation between
        a set's genes. It reads the matrix that was tested.
    group, condition
        The ranking to test, where the result has several; as in its ``get`` function.
    min_size, max_size
        Sets with fewer or more ranked genes are reported and skipped.
    n_permutations
        With ``ranking="sam"``, the number of random sets that each set is compared with.
    match_expression
        Compare a set with genes of similar mean expression. Without this, as in plain GSEA, most sets of
        well-expressed genes are significant.
    key
        The ``key_added`` of the result that is ranked.
    gam_key
        With ``ranking="lineage_genes"``, the ``key_added`` of the fit.
    key_added
        Replaces ``"gsea"``.

    Returns
    -------
    ``None``, or the copy, with ``uns['gsea']``:

    ``results``
        A table of ``names``, ``scores``, ``es``, ``pvals``, ``pvals_adj`` (the FDR), ``n_genes`` (ranked),
        ``n_unmatched`` and ``leading_edge`` (joined by ``;``), most enriched first. ``scores`` is the normalised
        enrichment for SAM's weights; for a test it is a t statistic, negative for a set at the bottom of the ranking.
    ``unmatched``, ``skipped``
        The genes that are not in ``var_names``, and the sets that were not tested.
    ``ranking``, ``params``
        What :func:`scanpy_sam.pl.gsea` draws, and the options.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(200, 300)
    >>> sam.tl.sam(adata)
    >>> names = sam.get.gene_weights(adata)["names"]
    >>> sam.tl.gsea(adata, {"any": names[::10], "heavy": names[:20]})
    >>> adata.uns["gsea"]["results"]["names"].tolist()
    ['heavy', 'any']
    """
    out = Outputs(adata, "gsea", key_added, copy=copy)
    _anndata.check_min_integer("min_size", min_size, 1)
    _anndata.check_min_integer("max_size", max_size, min_size)
    _anndata.check_min_integer("n_permutations", n_permutations, 10)
    _anndata.check_option("match_expression", match_expression, (True, False))
    _anndata.check_option("ranking", ranking, get_args(RankingName))
    sets, generator = read_gene_sets(gene_sets, adata.var_names), _anndata.create_generator(rng)
    with limit_threads(n_jobs):
        ranked = read_ranking(adata, ranking, key, group, condition, gam_key)
    order, weights = ranked.genes, ranked.weights

    ranks, unmatched = _rank_sets(adata, sets, order)
    tested = {name: hits for name, hits in ranks.items() if min_size <= len(hits) <= min(max_size, len(order) - 1)}
    skipped = [name for name in sets if name not in tested]
    if not tested:
        sizes = [len(hits) for hits in ranks.values()]
        raise ValueError(
            f"No gene set has from {min_size} to {max_size} of the {len(order):,} ranked genes; they have {min(sizes)} "
            f"to {max(sizes)}, and {len(unmatched):,} names are not in adata.var_names. Change min_size or max_size."
        )
    n_bytes = n_permutations * (8 * len(order) + 24 * len(tested))
    _anndata.require_memory(n_bytes, f"Testing {len(tested):,} gene sets", "Pass fewer sets, or lower n_permutations.")
    strata = assign_expression_strata(ranked.means) if match_expression else np.zeros_like(order)
    rows = np.repeat(np.arange(len(tested)), [len(hits) for hits in tested.values()])
    members = sp.csr_matrix(
        (np.ones(len(rows), bool), (rows, np.concatenate(list(tested.values())))), (len(tested), len(order))
    )
    with limit_threads(n_jobs):
        if ranked.z_scores is None or ranked.residuals is None:
            enrichment = compute_enrichment(
                weights.astype(np.float64), list(tested.values()), strata, n_permutations, generator
            )
        else:
            enrichment = compute_correlated_enrichment(
                weights.astype(np.float64), ranked.z_scores, members, strata, ranked.residuals
            )
    if skipped:
        message = "%d of the %d gene sets have fewer than %d or more than %d ranked genes, and are skipped: %s."
        _anndata.logger.warning(
            message, len(skipped), len(sets), min_size, max_size, _anndata.format_first_values(skipped)
        )

    missing = set(unmatched)
    n_unmatched = [len(missing.intersection(sets[name])) for name in tested]
    out.uns[key_added or GSEA] = {
        "params": {
            "ranking": ranking,
            "weights": ranked.name,
            "min_size": min_size,
            "max_size": max_size,
            "n_permutations": n_permutations,
            "match_expression": match_expression,
        },
        "results": _build_table(enrichment, tested, n_unmatched, weights, adata.var_names.to_numpy()[order]),
        "unmatched": np.array(unmatched, object),
        "skipped": np.array(skipped, object),
        "ranking": {
            "weights": weights,
            "sets": list(tested),
            "members": members,
        },
    }
    return out.write()


def _rank_sets(
    adata: AnnData, sets: dict[str, list[str]], order: np.ndarray
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The ascending ranks of each set's genes in ``order``, and the names that match no gene."""
    matches = _anndata.match_genes(adata, dict.fromkeys(chain.from_iterable(sets.values())))
    unmatched = [name for name, indices in matches.items() if not indices]
    message = f"{len(unmatched):,} of the {len(matches):,} genes in gene_sets are not in adata.var_names"
    if len(unmatched) == len(matches):
        raise ValueError(
            f"{message}: the sets have {_anndata.format_first_values(unmatched, 3) or 'none'}, and adata has "
            f"{_anndata.format_first_values(adata.var_names, 3)}. Use the same kind of names, such as symbols, in both."
        )
    if unmatched:
        _anndata.logger.warning("%s, and are left out: %s.", message, _anndata.format_first_values(unmatched))
    gene_ranks = np.full(adata.n_vars, -1)
    gene_ranks[order] = np.arange(len(order))
    set_ranks = {
        name: np.unique(gene_ranks[[p for gene in genes for p in matches[gene]]]) for name, genes in sets.items()
    }
    return {name: hits[hits >= 0] for name, hits in set_ranks.items()}, unmatched


def _build_table(
    enrichment: Enrichment,
    tested: dict[str, np.ndarray],
    n_unmatched: list[int],
    weights: np.ndarray,
    names: np.ndarray,
) -> pd.DataFrame:
    edges = [
        ";".join(map(str, names[get_leading_edge(weights, ranks, is_top=score >= 0)])) if is_enriched else ""
        for ranks, score, is_enriched in zip(
            tested.values(), enrichment.normalized, (enrichment.scores > 0) | (enrichment.normalized != 0), strict=True
        )
    ]
    table = pd.DataFrame(
        {
            "names": list(tested),
            "scores": enrichment.normalized,
            "es": enrichment.scores,
            "pvals": enrichment.pvals,
            "pvals_adj": enrichment.fdr,
            "n_genes": [len(ranks) for ranks in tested.values()],
            "n_unmatched": n_unmatched,
            "leading_edge": edges,
        }
    )
    return table.iloc[np.lexsort((-table["es"], -table["scores"].abs()))].reset_index(drop=True)
