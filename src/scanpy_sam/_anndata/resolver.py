"""Reading one stored matrix: its genes, its checks and its units."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from .._matrix import Matrix, Scan, compute_gene_moments, scan_matrix
from .._matrix.derived import RowFunction, derive_array, select_columns, undo_log1p, zero_columns
from .._matrix.integrity import check_storage
from .._matrix.stored import to_canonical
from .annotations import read_rna_mask, select_genes
from .checksums import is_in_memory
from .context import get_call
from .locations import Location, find_raw_columns, is_named_as_counts, read_raw
from .provenance import Source, get_source
from .units import MAX_LOG_VALUE, Cells, Inference, find_mixed_units, has_equal_totals, infer_units

if TYPE_CHECKING:
    from anndata import AnnData

_N_SAMPLED_CELLS = 96
#: The arguments by which a user asks for features of any modality.
_FEATURE_ARGUMENTS = ("mask_var", "genes", "gene", "var_names", "color")


@dataclass(frozen=True)
class StoredMatrix:
    """A checked matrix over the genes of the object. ``notes`` are logged if it is the one that is used."""

    matrix: Matrix
    source: Source
    scan: Scan
    notes: tuple[str, ...] = ()


def _derive(matrix: Matrix, function: RowFunction, n_genes: int | None = None) -> Matrix:
    return replace(matrix, stored=derive_array(matrix.stored, function, n_genes or matrix.shape[1]))


def _scan(matrix: Matrix, location: Location) -> Scan:
    # Scanning needs no more precision than is stored.
    scan = scan_matrix(replace(matrix, dtype=np.float32) if matrix.stored.dtype == np.float32 else matrix)
    if scan.n_non_finite:
        raise ValueError(
            f"{location} has {scan.n_non_finite:,} NaN or infinite values. "
            "Drop those cells or genes, or replace the values, for example with `np.nan_to_num`."
        )
    return scan


def _open_matrix(adata: AnnData, location: Location, dtype: DTypeLike) -> Matrix:
    array = location.get_array(adata)
    if array is None or 0 in adata.shape:
        raise ValueError(f"{location} is empty ({adata.n_obs} cells, {adata.n_vars} genes): pass expression data.")
    if getattr(array.dtype, "kind", "f") not in "biuf":
        raise ValueError(f"{location} must hold numbers, and holds {array.dtype}. Convert it with `.astype(float)`.")
    if not is_in_memory(array):
        check_storage(array, str(location))
    return Matrix.from_array(array, dtype)


def _sample_cells(matrix: Matrix, totals: np.ndarray | None, first_cells: Cells) -> Cells:
    """The non-zero values of evenly spaced cells, and of those whose ``totals`` suggest other units."""
    n_cells, lazy = matrix.shape[0], matrix.storage != "memory"
    rows = [] if lazy and totals is not None else [np.linspace(0, n_cells - 1, 16 if lazy else _N_SAMPLED_CELLS)]
    if totals is not None:
        is_whole, order = (totals == totals.round()) & (totals != 0), np.argsort(totals, kind="stable")
        order = order[totals[order] != 0]
        # A Dask array is read in whole chunks, which is worth it only if the totals give cause.
        low, high = np.percentile(totals[order], [1, 99]) if len(order) else (1, 1)
        is_uneven = 0.01 < is_whole.mean() < 0.99 or high > 10 * low
        if matrix.storage != "dask" or is_uneven:
            groups = [np.flatnonzero(is_whole), np.flatnonzero(~is_whole), order[:8], order[-8:]]
            rows += [group[np.linspace(0, len(group) - 1, 16).astype(int)] for group in groups if len(group)]
    indices = np.unique(np.concatenate([[], *rows])).astype(int)
    indices = indices[indices >= len(first_cells)]
    if not len(indices):
        blocks = []
    elif matrix.storage == "backed":
        blocks = [matrix.stored[index : index + 1] for index in indices]
    else:
        blocks = [matrix.stored[indices].compute() if lazy else matrix.stored[indices]]
    cells = list(first_cells)
    for block in map(to_canonical, blocks):
        cells += np.split(block.data, block.indptr[1:-1]) if sp.issparse(block) else list(block)
    # Copies of one cell would pass for cells that were normalised to one total.
    distinct = {values.tobytes(): values for cell in cells if len(values := cell[cell != 0].astype(np.float64))}
    return list(distinct.values())


def _has_unit_variances(matrix: Matrix, var: Any) -> bool:
    """Whether genes were divided by their standard deviations, which ``sc.pp.scale`` leaves in ``var['std']``."""
    if "std" not in var and matrix.storage != "memory":
        return False
    moments = compute_gene_moments(matrix)
    expressed = (moments.detected[0] >= min(10, matrix.shape[0] / 4)) & (moments.within > 0)
    if not expressed.any():
        return False
    log_std = np.log(moments.squares[0][expressed] / max(matrix.shape[0] - 1, 1)) / 2
    if "std" in var and var["std"].dtype.kind == "f":
        recorded = np.log(np.maximum(var["std"].to_numpy(np.float64)[expressed], 1e-30))
        # The column outlives the scaled values if the user restores X. Those then vary as it says.
        return bool(np.median(np.abs(log_std)) < np.median(np.abs(log_std - recorded)))
    return bool((np.abs(log_std) < 0.01).mean() > 0.25)


def _infer(adata: AnnData, location: Location, matrix: Matrix, scan: Scan, var: Any, *, strict: bool) -> Inference:
    if not scan.n_fractional:
        return Inference("counts")
    cells = _sample_cells(matrix, scan.totals, scan.sample)
    inference = infer_units(
        cells, scan, marked_as_log="log1p" in adata.uns, named_as_counts=is_named_as_counts(location.layer)
    )
    if strict and (mixed := find_mixed_units(cells, inference)):
        raise ValueError(
            f"The cells of {location} are in different units: {' and '.join(mixed)}. This happens when objects are "
            "concatenated after different processing. Concatenate their counts, or name a layer that all of them share."
        )
    if strict and inference.base is None and inference.units != "scaled":
        is_marked = "std" in var and not location.raw
        if _has_unit_variances(matrix, var if is_marked else ()):
            return Inference("scaled")
    return inference


def _read_requested_features(adata: AnnData) -> np.ndarray:
    """The RNA features, and any others that the call names."""
    mask = read_rna_mask(adata)
    for name in _FEATURE_ARGUMENTS:
        if not isinstance(selection := get_call().arguments.get(name), Iterator | None):
            with suppress(ValueError, TypeError):  # the function reports it, if it is meant as genes
                mask[select_genes(adata, selection, name)] = True
    return mask


def read_stored_matrix(
    adata: AnnData, location: Location, units: str, dtype: DTypeLike, inherit: Source | None = None
) -> StoredMatrix:
    """The matrix at ``location`` with its units, which may be ``"ambiguous"`` or ``"scaled"``.

    Counts or normalised logarithms of RNA take one pass. Other features read as zeros unless the call names them.
    """
    owner = read_raw(adata) if location.raw else adata
    whole, is_rna, notes = _open_matrix(adata, location, dtype), read_rna_mask(owner), []
    matrix = whole if is_rna.all() else _derive(whole, partial(zero_columns, is_rna))
    scan = _scan(matrix, location)
    recorded = get_source(adata, "layers", location.layer) if location.layer else None
    if recorded and recorded.units == "log" and scan.maximum > MAX_LOG_VALUE and not scan.n_negative:
        recorded = None  # other values are under our key, which format 1 has no checksum to show
    inference = _infer(adata, location, matrix, scan, owner.var, strict=units == "auto" and not recorded)
    looked_like = inference.units
    if inherit and (Location.from_source(inherit), inherit.looked_like) != (location, looked_like):
        inherit = None
    prior = recorded or inherit or Source()
    resolved, base = units if units != "auto" else prior.units or inference.units, inference.base

    underlying = inference.underlying
    if base and base != 1 and not underlying and not is_rna.all():
        # Normalised by totals that included the other features.
        underlying = "linear" if has_equal_totals(_sample_cells(whole, None, []), base) else None
    is_converted = bool(underlying and base and not recorded and units in {"auto", underlying})
    is_converted &= prior.units in {None, underlying} or units == underlying
    if not is_rna.all():
        notes.append(f"{np.count_nonzero(~is_rna):,} features of {location} are not RNA, and are left out by default.")
    if is_converted:
        notes.append(f"{location} holds logarithms of values that are not normalised, so the logarithm is undone.")
        convert = partial(undo_log1p, float(base or 0), underlying == "counts")
        whole, matrix, resolved = _derive(whole, convert), _derive(matrix, convert), str(underlying)
        scan = _scan(matrix, location)

    # The library sizes stay those of all RNA features.
    selected = matrix
    if not is_rna.all() and ((requested := _read_requested_features(owner)) != is_rna).any():
        selected = _derive(whole, partial(zero_columns, requested))
    columns = find_raw_columns(adata) if location.raw else None
    if columns is not None and not np.array_equal(columns, np.arange(owner.n_vars)):
        selected = _derive(selected, partial(select_columns, columns), adata.n_vars)
    if selected is not matrix:
        scan = replace(_scan(selected, location), totals=scan.totals)

    source = Source(location.layer, resolved, looked_like=looked_like, raw=location.raw)
    if resolved in {"log", "scaled"}:
        marker = adata.uns.get("log1p")
        stated_base = (recorded and recorded.base) or (base != 1 and base) or (marker or {}).get("base")
        source = replace(source, base=float(stated_base or prior.base or math.e))
        if not stated_base and marker is None and resolved == "log":
            notes.append(
                f"The base of the logarithms in {location} cannot be inferred, and is taken to be {source.base:.3g}. "
                "Fold changes depend on it: for base 2, set `adata.uns['log1p'] = {'base': 2}`."
            )
    return StoredMatrix(selected, source, scan, tuple(notes))
