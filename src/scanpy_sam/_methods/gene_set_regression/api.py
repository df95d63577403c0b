"""Regression of the cell cycle, or another gene programme, defined by a list of its genes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ... import _anndata
from ..._anndata import Outputs, public_function
from ..._numerics.regression import Corrected
from ..._parallel import limit_threads
from ..normalization.api.inputs import build_log_layer_source, require_dense
from .solver.components import fit_gene_set
from .storage import REGRESSED, get_scores_key

if TYPE_CHECKING:
    from anndata import AnnData


@public_function
def regress_gene_set(
    adata: AnnData,
    genes: Any,
    *,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Remove a programme, such as the cell cycle, from all genes, given a list of some of its genes.

    Continue with ``sam.tl.sam(adata, layer="regressed")``. No earlier fit is needed. If the listed genes share no
    component, it warns and removes nothing. See :doc:`/methods/regress_gene_set`.

    Parameters
    ----------
    adata
        Counts, linear values or logarithms, in memory. The matrix is not changed.
    genes
        Names, a Boolean ``var`` column or a mask. Names that are not in the data are reported and skipped.
    layer, units
        The matrix, and its units; by default ``X``, and inferred from its values.
    key_added
        Replaces ``"regressed"`` in the names of the outputs.

    Returns
    -------
    ``None``, or the copy, with

    ``layers['regressed']``
        Logarithms without the programme; dense, float32. Each gene keeps its mean.
    ``obsm['regressed_programme']``
        Each cell's scores on the removed components, if there are any.
    ``uns['regressed']``
        The ``genes`` that were found, each component's ``enrichment``, and ``n_groups``, the number of clusters
        within which slopes were fitted.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scanpy_sam as sam
    >>> adata = sc.datasets.pbmc68k_reduced().raw.to_adata()
    >>> sam.pp.regress_gene_set(adata, adata.var_names.str.startswith("HLA-D"))
    >>> sam.tl.sam(adata, layer="regressed")
    """
    out, key = Outputs(adata, "regress_gene_set", key_added, copy=copy), key_added or REGRESSED
    set_genes = _anndata.select_genes(adata, genes, "genes", allow_unknown=True)
    generator = _anndata.create_generator(rng)
    require_dense(adata, "The regressed layer")
    with limit_threads(n_jobs):
        expression = _anndata.read_expression(adata, layer, units, need="log", dtype=np.float32)
        source = build_log_layer_source(expression, key)
        fit = fit_gene_set(expression.matrix, set_genes, generator)
        scores = fit.scores.astype(np.float32)
        out.layers[key] = Corrected(expression.matrix, scores, fit.effects.astype(np.float32)).build_layer()
    if scores.shape[1]:
        out.obsm[get_scores_key(key)] = scores
    else:
        _anndata.warn_user(
            f"The {len(set_genes):,} listed genes share no component more than other genes do, so nothing was removed: "
            f"adata.layers[{key!r}] contains the uncorrected logarithms."
        )
    out.uns[key] = {
        "genes": adata.var_names[set_genes].tolist(),
        "enrichment": fit.enrichment,
        "n_groups": fit.n_groups,
    }
    return out.write(source)
