"""Projection of query cells into a fitted SAM embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ... import _anndata
from ..._anndata import Outputs, is_replaceable, is_written_by, public_function
from ..._numerics.neighbors import find_neighbors
from ..._parallel import limit_threads
from ..integration.solver import align_to_reference
from ..sam.storage import PROJECTION, SamKeys, read_fit
from .inputs import compute_linear_coordinates, find_missing_genes, match_query_genes, read_query_expression
from .solver import LabelTransfer, interpolate_corrections, interpolate_layout, transfer_labels

if TYPE_CHECKING:
    from anndata import AnnData

_UNKNOWN_LABEL = "unknown"
#: With ``align=None``, a batch is aligned if its squared shifts are at least five times their sampling noise.
_MIN_SIGNAL_FRACTION = 0.8


@public_function
def project(
    query: AnnData,
    reference: AnnData,
    *,
    labels: str | Sequence[str] | None = None,
    unknown_rate: float = 0.01,
    pseudotime: bool | str = False,
    layer: str | None = None,
    units: _anndata.Units = "auto",
    batch_key: str | None = None,
    align: bool | None = None,
    n_neighbors: int = 15,
    max_missing: float = 0.5,
    key: str | None = None,
    key_added: str | None = None,
    rng: int | np.random.Generator | None = 0,
    device: Any = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Map the cells of ``query`` into the SAM embedding and UMAP of ``reference``, and transfer annotations.

    Genes are matched by name, in any order or letter case. A gene that ``query`` lacks is imputed with its mean in
    the reference. If the reference was fitted with ``batch_key``, cells are mapped into its integrated embedding.
    See :doc:`/methods/projection`.

    Parameters
    ----------
    query
        Counts, linear values or logarithms; in memory, backed or Dask.
    reference
        With a fit of :func:`scanpy_sam.tl.sam`. Its matrix is not read, so a backed file will do.
    labels
        Columns of ``reference.obs`` to transfer, by a vote of the nearest labelled reference cells.
    unknown_rate
        Cells that lie far from the reference are labelled ``"unknown"``. This is the false-positive rate of that
        test: the expected fraction of such labels among cells like the reference's. With 0, every cell gets a label.
    pseudotime
        Project the cells onto the reference's Slingshot curves: ``True``, or the ``key_added`` of that fit.
    layer, units
        The query's matrix. By default the layer that the reference used, if the query has one of that name.
    batch_key
        A column of ``query.obs``, whose batches are aligned separately. By default the query is one batch.
    align
        Whether to remove batch effects between the query and the reference, in the populations that they share. By
        default, only if these effects clearly exceed sampling noise.
    n_neighbors
        The number of reference cells that vote, and from which coordinates are interpolated.
    max_missing
        Raise ``ValueError`` if the query lacks more than this fraction of the fit's gene weight.
    key
        The ``key_added`` of the reference's SAM fit.
    key_added
        With ``"x"``, the outputs are ``X_x``, ``X_x_umap``, ``x_<label>``, ``x_pseudotime`` and so on.

    Returns
    -------
    ``None``, or a copy of ``query``, with the following. If the query has a label column or a UMAP that this function
    did not write, it is kept, and the output's name ends in ``_projected``.

    ``obsm['X_sam']``
        The cells' coordinates (float32).
    ``obsm['X_umap']``
        Their positions in the reference's UMAP, if it has one.
    ``obs[<label>]``, ``obs['<label>_confidence']``, ``obs['<label>_pvalue']``
        The label, or ``"unknown"``; its fraction of the vote, or 0; and the p-value of the test for unknown cells.
    ``obs['slingshot_pseudotime']`` and the other cell slots of :func:`scanpy_sam.tl.slingshot`
        With ``pseudotime``.
    ``uns['projection']``
        The ``missing_genes``, their fraction ``missing_weight``, whether any cell was ``aligned``, and
        ``unknown_rate``.

    Examples
    --------
    >>> import scanpy_sam as sam
    >>> adata = sam.datasets.branching(400, 300)
    >>> reference, query = adata[:300].copy(), adata[300:].copy()
    >>> sam.tl.sam(reference)
    >>> sam.tl.project(query, reference)
    >>> query.obsm["X_sam"].shape
    (100, 50)
    """
    out = Outputs(query, "project", key_added, copy=copy)
    _anndata.check_min_integer("n_neighbors", n_neighbors, 1)
    _anndata.check_range("max_missing", max_missing, 0, 1)
    _anndata.check_range("unknown_rate", unknown_rate, 0, 1)
    keys, fit = read_fit(reference, key)
    if is_written_by(reference, "obsm", keys.embedding, "project"):
        raise ValueError("The reference's fit is stale: it was itself projected since. Run `sam.tl.sam(reference)`.")
    label_keys = [labels] if isinstance(labels, str) else labels or ()
    columns = [_anndata.read_labels(reference, label_key) for label_key in label_keys]
    batches = np.zeros(query.n_obs, np.int64)
    if batch_key is not None:
        batches = _anndata.read_labels(query, batch_key, allow_missing=False).codes
    gene_indices = match_query_genes(query, reference)
    is_missing, missing_weight = find_missing_genes(reference, keys, fit, gene_indices, max_missing)
    embedding, generator = _anndata.read_embedding(reference, keys.embedding), _anndata.create_generator(rng)
    points, metric, prefix = embedding.values.astype(np.float32), embedding.metric, f"{key_added}_" if key_added else ""

    with limit_threads(n_jobs), _anndata.use_device(device):
        expression = read_query_expression(query, reference, fit, embedding.source, layer, units)
        unaligned = compute_linear_coordinates(expression, gene_indices, reference, keys, fit, embedding.source)
        if "batch_key" in fit["params"] and keys.correction in reference.obsm:
            corrections = _anndata.read_embedding(reference, keys.correction).values.astype(np.float32)
            nearest = find_neighbors(points - corrections, n_neighbors, metric, queries=unaligned)
            unaligned += interpolate_corrections(corrections, nearest)
        coordinates = unaligned
        if align or align is None:
            threshold = 0 if align else _MIN_SIGNAL_FRACTION
            coordinates = align_to_reference(
                unaligned, batches, points, metric, generator, min_signal_fraction=threshold
            )
        for column in columns:
            rows = column.codes >= 0
            transfer = transfer_labels(points[rows], column.codes[rows], coordinates, n_neighbors, metric, generator)
            _stage_labels(out, _get_output_key(query, "obs", prefix + column.key), column.names, transfer, unknown_rate)
        if (layout := _read_umap(reference)) is not None:
            nearest = find_neighbors(points, n_neighbors, metric, queries=coordinates)
            umap_key = _get_output_key(query, "obsm", f"X_{prefix}umap")
            out.obsm[umap_key] = interpolate_layout(layout, nearest)
            out.sources["obsm", umap_key] = replace(expression.source, metric="euclidean")
        if pseudotime:
            _transfer_pseudotime(reference, keys.embedding, coordinates, pseudotime, key_added, out)

    embedding_key = SamKeys.from_key(key_added or key).embedding
    if is_written_by(query, "obsm", embedding_key, "sam"):
        _anndata.logger.warning("obsm[%r] of the query's own fit is replaced; key_added=... keeps both.", embedding_key)
    out.obsm[embedding_key] = coordinates
    out.uns[prefix + PROJECTION] = {
        "missing_genes": np.array(reference.var_names[is_missing], dtype=object),
        "missing_weight": missing_weight,
        "aligned": not np.array_equal(coordinates, unaligned),
        "unknown_rate": float(unknown_rate),
    }
    return out.write(replace(expression.source, metric=metric))


def _read_umap(reference: AnnData) -> np.ndarray | None:
    """Return the reference's UMAP, under Scanpy's key with or without ``X_``, if it has a finite one."""
    key = next((key for key in ("X_umap", "umap") if key in reference.obsm), None)
    layout = None if key is None else np.asarray(reference.obsm[key], np.float32)
    return layout if layout is not None and np.isfinite(layout).all() else None


def _get_output_key(query: AnnData, slot: str, key: str) -> str:
    """Return ``key``, or ``<key>_projected`` if ``query`` has a value there that is not an unedited projection."""
    is_projection = is_written_by(query, slot, key, "project") and is_replaceable(query, slot, key)
    return key if is_projection or key not in getattr(query, slot) else f"{key}_projected"


def _stage_labels(out: Outputs, key: str, names: Sequence[str], transfer: LabelTransfer, unknown_rate: float) -> None:
    is_unknown = transfer.pvalues <= unknown_rate
    categories = list(names)
    codes = transfer.codes
    if is_unknown.any():
        categories = list(dict.fromkeys([*names, _UNKNOWN_LABEL]))
        codes = np.where(is_unknown, categories.index(_UNKNOWN_LABEL), codes)
    out.obs[key] = pd.Categorical.from_codes(codes, categories)
    out.obs[f"{key}_confidence"] = np.where(is_unknown, 0, transfer.vote_fractions)
    out.obs[f"{key}_pvalue"] = transfer.pvalues


def _transfer_pseudotime(
    reference: AnnData,
    embedding: str,
    coordinates: np.ndarray,
    pseudotime: bool | str,
    key_added: str | None,
    out: Outputs,
) -> None:
    from ..slingshot.api.placement import get_fitted_embedding_key, project_on_curves
    from ..slingshot.storage import KEY

    key = pseudotime if isinstance(pseudotime, str) else KEY
    if (fitted := get_fitted_embedding_key(reference, key=key)) != embedding:
        raise ValueError(
            f"The reference's curves lie in obsm[{fitted!r}], and new cells can be placed only in {embedding!r}. "
            "Run `sam.tl.slingshot(reference, ...)` on that."
        )
    project_on_curves(reference, coordinates, out, key=key, key_added=key_added)
